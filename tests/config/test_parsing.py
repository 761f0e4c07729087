"""Reading config files, merging them with flags, and refusing wrong ones."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from vitpe.config.parsing import read_config
from vitpe.utils.settings import deep_merge, flatten


def printed_config(cli, *flags):
    return yaml.safe_load(cli("train", *flags, "--print_config").out)


def test_flags_win_over_the_file_key_by_key(cli):
    flags = ("--optim.lr", "1e-4", "--config", "quickstart", "--model.args.depth", 2, "--size=32x48")
    config = printed_config(cli, *flags)
    assert config["optim"]["lr"] == 1e-4
    assert config["optim"]["name"] == "muon"
    assert config["size"] == "32x48"
    assert config["model"]["args"]["depth"] == 2
    assert config["model"]["args"]["patch_size"] == 4


def test_a_printed_config_reads_back_the_same(cli):
    Path("a.yaml").write_text(cli("train", "--config", "quickstart.yaml", "--print_config").out)
    assert printed_config(cli, "--config", "a.yaml") == printed_config(cli, "--config", "quickstart")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_type_it(cli, encoding):
    lines = [
        "size: 032",
        "optim.lr: 1e-3",
        "data:",
        "  # dataset: x",
        "model: {args: {init_values: 1e-5}}",
        "trainer:",
        "  max_time: 00:01:30:00",
    ]
    Path("a.yaml").write_text("\n".join(lines) + "\n", encoding=encoding, newline="\r\n")
    config = printed_config(cli, "--config", "a.yaml")
    assert config["size"] == 32
    assert config["optim"]["lr"] == 1e-3
    assert config["model"]["args"] == {"init_values": 1e-5}
    assert config["trainer"]["max_time"] == "00:01:30:00"


@given(st.dictionaries(st.sampled_from(["a", "b.c", "b.d", "e.f.g"]), st.integers()), st.integers())
def test_dotted_keys_nest_and_later_layers_win(tmp_path_factory, settings, last):
    path = tmp_path_factory.getbasetemp() / "layers.yaml"
    path.write_text(json.dumps(settings))
    assert dict(flatten(deep_merge(read_config(path), {"b": {"c": last}}))) == settings | {"b.c": last}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optim:\n  learning_rate: 1\n", "Unknown key optim.learning_rate"),
        ("lr: 1\n", "Did you mean optim.lr"),
        ("optim:\n  lr: null\n", "optim.lr"),
        ("optim: 3\n", "optim is a section"),
        ("size: 8\noptim: {lr: 1}\noptim: {warmup: 0}\n", "line 3: 'optim' is set twice"),
        ("optim:\n\tlr: 1\n", "line 2"),
        ("optim:\n  lr:\xa01\n", "line 2 has a no-break space"),
        ("size: 8\noptim:\n\xa0\xa0lr: 1\n", "line 3 has a no-break space"),
        ("", "holds no settings"),
        ("trainer:\n  callbacks:\n    - class_path: os.system\n", "Unknown key trainer.callbacks"),
        ("model:\n  args:\n    act_layer: {class_path: os.system}\n", "model.args"),
        ("size: !!python/object/apply:os.getcwd []\n", "python/object"),
        ("size: " + "[" * 50 + "]" * 50, "nested past the limit"),
    ],
)
def test_a_wrong_config_gets_one_line_that_names_the_cause(cli, text, message):
    Path("a.yaml").write_text(text, encoding="utf-8")
    refusal = cli.refusal("train", "--config", "a.yaml")
    assert message in refusal
    assert refusal.count("\n") == 1


@pytest.mark.parametrize(
    ("key", "value", "expected_type"),
    [
        ("optim.lr", "fast", "float"),
        ("optim.name", "sgd", "'adamw', 'muon'"),
        ("trainer.devices", "many", "'auto'"),
        ("data.mean", "0.5", "list[float]"),
    ],
)
def test_a_wrong_value_gets_one_short_line_with_its_key_and_type(cli, key, value, expected_type):
    Path("a.yaml").write_text(f"{key}: {value}")
    for flags in (("--config", "a.yaml"), (f"--{key}", value)):
        refusal = cli.refusal("train", *flags)
        assert key in refusal
        assert f"value: {value}" in refusal
        assert expected_type in refusal
        assert refusal.count("\n") == 1
        assert len(refusal) < 240


def test_a_no_break_space_inside_a_value_or_a_comment_is_text(tmp_path):
    (tmp_path / "a.yaml").write_text("# note:\xa0pasted\ndata:\n  dataset: my\xa0images\n", encoding="utf-8")
    assert read_config(tmp_path / "a.yaml") == {"data": {"dataset": "my\xa0images"}}

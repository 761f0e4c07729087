import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import read_checkpoint, write_stripes, write_tree
from vitpe.cli.main import COMMANDS, main
from vitpe.config.parsing import SHIPPED, read_config
from vitpe.utils.settings import deep_merge, flatten

ROOT = Path(__file__).parents[2]
QUICKSTART = ("train", "--config", "quickstart.yaml")


def printed(cli, *flags):
    return yaml.safe_load(cli("train", *flags, "--print_config").out)


def test_the_top_level_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vitpe", "--help"], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0
    assert all(command in done.stdout for command in COMMANDS)
    assert "torch" not in done.stderr


def test_the_version_is_the_packages(cli):
    stated = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version").out == f"vitpe {stated}\n"


def test_train_py_reports_a_mistake_without_a_traceback():
    done = subprocess.run([sys.executable, ROOT / "train.py", "--optim.lrr", "1"], capture_output=True, text=True)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("error: Unknown key optim.lrr. Did you mean optim.lr")
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_shows_an_example(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0
    text = capsys.readouterr().out
    assert f"\n  vitpe {command} " in text and text.partition("other options")[0].count("\n") <= 35


@pytest.mark.parametrize("flag", ["--help", "--help_all"])
@pytest.mark.parametrize(("command", "rate"), [("train", "0.001"), ("finetune", "3e-05")])
def test_a_help_shows_its_commands_own_defaults(command, rate, flag, capsys):
    with pytest.raises(SystemExit):
        main([command, flag])
    assert re.search(r"--optim.lr\s.*?default:\s+(.*?)\)", capsys.readouterr().out, re.DOTALL)[1] == rate


@pytest.mark.parametrize(
    "name", sorted(path.name for path in SHIPPED.glob("*.yaml") if "variants:" not in path.read_text())
)
def test_each_shipped_config_takes_a_step(cli, name, stripes, trained):
    small = ["--data.dataset", stripes, "--data.batch_size", 2, "--data.limit_val", 2, "--trainer.compile", "false"]
    small += ["--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--sweep.methods", "[timm]", "--out", "run"]
    if name.startswith("finetune"):
        cli("finetune", trained, "--config", name, "--size", 24, *small)
    else:
        cli("train", "--config", name, *small)
    assert read_checkpoint("run/last.ckpt")["global_step"] == 1
    shutil.rmtree("run")


def test_flags_win_over_the_file_key_by_key(cli):
    config = printed(cli, "--optim.lr", "1e-4", "--config", "quickstart", "--model.args.depth", 2, "--size=32x48")
    assert (config["optim"]["lr"], config["optim"]["name"], config["size"]) == (1e-4, "muon", "32x48")
    assert (config["model"]["args"]["depth"], config["model"]["args"]["patch_size"]) == (2, 4)


def test_a_printed_config_reads_back_the_same(cli):
    Path("a.yaml").write_text(cli(*QUICKSTART, "--print_config").out)
    assert printed(cli, "--config", "a.yaml") == printed(cli, "--config", "quickstart")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_type_it(cli, encoding):
    text = "size: 032\r\noptim.lr: 1e-3\r\ndata:\r\n  # dataset: x\r\nmodel: {args: {init_values: 1e-5}}\r\n"
    Path("a.yaml").write_text(text + "trainer:\r\n  max_time: 00:01:30:00\r\n", encoding=encoding, newline="")
    config = printed(cli, "--config", "a.yaml")
    assert (config["size"], config["optim"]["lr"], config["model"]["args"]) == (32, 1e-3, {"init_values": 1e-5})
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
        ("optim:\n  lr: fast\n", "optim.lr cannot be fast"),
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


def test_a_no_break_space_inside_a_value_or_a_comment_is_text(tmp_path):
    (tmp_path / "a.yaml").write_text("# note:\xa0pasted\ndata:\n  dataset: my\xa0images\n", encoding="utf-8")
    assert read_config(tmp_path / "a.yaml") == {"data": {"dataset": "my\xa0images"}}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--trainer.max_epoch", 3), "Did you mean trainer.max_epochs"),
        (("--model.name", "vit_smol_patch16_224"), "Did you mean vit_small_patch16_224"),
        (("--model.position", "learned"), "learned_1d"),
        (("--size", 30), "28 or 32"),
        (("--size", "big"), "HEIGHTxWIDTH"),
        (("--sweep.sizes", "[30]"), "28 or 32"),
        (("--data.dataset", "photos"), "no folder 'photos'"),
        (("--data.dataset", "cifar-10"), "Did you mean cifar10"),
        (("--data.batch_size", 0), "data.batch_size is 0"),
        (("--data.mean", "[124,116,104]"), "0 to 1"),
        (("--optim.lr", "nan"), "optim.lr"),
        (("--trainer.accelerator", "gpu"), "no device"),
        (("--trainer.precision", "8"), "bf16-mixed"),
        (("--trainer.devices", 0), "Give a count"),
        (("--config", "vit_huge.yaml"), "vit_small.yaml"),
        (("--tune", "head"), "vitpe finetune"),
    ],
)
def test_a_mistake_is_refused_before_any_data_is_read(cli, flags, message, monkeypatch):
    monkeypatch.setattr("vitpe.data.readers.dataset.read_dataset", lambda config: pytest.fail("read the data"))
    assert message in cli.refusal(*QUICKSTART, *flags)
    assert not Path("runs").exists()


def test_nothing_is_overwritten(cli, trained):
    before = {path: path.read_bytes() for path in trained.iterdir()}
    assert "--resume" in cli.refusal(*QUICKSTART, "--out", trained)
    assert "already holds" in cli.refusal("eval", trained, "--out", trained)
    assert "is a file" in cli.refusal("export", trained, "--out", trained / "metrics.csv")
    cli("export", trained, "--out", "once")
    assert "already holds" in cli.refusal("export", trained, "--out", "once")
    assert before == {path: path.read_bytes() for path in trained.iterdir()}


def test_training_needs_labels_and_two_classes(cli):
    write_tree(".", "flat/1.png", "flat/2.png", "one/a/1.png", "one/a/2.png")
    assert "no labels" in cli.refusal(*QUICKSTART, "--data.dataset", "flat")
    assert "one class" in cli.refusal(*QUICKSTART, "--data.dataset", "one")


def test_predict_takes_files_and_folders(cli, trained, stripes):
    lines = cli("predict", trained, stripes / "val/down/0.png", stripes / "val/across", "--top", 1).out.splitlines()
    assert len(lines) == 21
    assert sum(f": {Path(line.partition(': ')[0]).parent.name} " in line for line in lines) >= 17
    assert cli("predict", trained, stripes / "val/down/0.png", "--size", 24).out.count("%") == 3


def test_predict_names_a_bad_file_and_does_the_rest(cli, trained, stripes):
    Path("empty.jpg").touch()
    outcome = cli.attempt("predict", trained, "empty.jpg", stripes / "val/down/0.png")
    assert (outcome.status, len(outcome.out.splitlines())) == (2, 1)
    assert "empty.jpg" in outcome.err


def test_check_counts_and_names_every_bad_file(cli):
    write_stripes(Path("set"), classes=("[red]a", "b\x1b[2J"), counts=(("train", 4), ("val", 1)))
    assert "Every file can be read" in cli("check", "set").out
    Path("set/train/[red]a/empty.jpg").touch()
    Path("set/val/[red]a/half.png").write_bytes(Path("set/val/[red]a/0.png").read_bytes()[:300])
    outcome = cli.attempt("check", "set")
    assert outcome.status == 1
    assert all(
        words in outcome.out for words in ("train: 8 images, 2 classes, all 16x16", "[red]a/empty.jpg", "half.png")
    )
    assert "\x1b[2J" not in outcome.out

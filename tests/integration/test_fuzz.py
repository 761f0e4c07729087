"""Whatever is in a file that vitpe parses itself, the outcome is a value or a UserError."""

import copy
import io
import json
import os
import shutil
import tarfile
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import vitpe
from tests.support.builders import read_checkpoint, write_tree
from tests.support.mishaps import interrupt_at
from vitpe.adaptation.state import read_job
from vitpe.config.parsing import read_settings
from vitpe.config.resolve import resolve_run
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_training_dataset
from vitpe.errors import UserError
from vitpe.training.metrics_file import MetricsFile

fuzzing = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 40)), phases=[Phase.generate])
SCALARS = st.sampled_from([None, True, 0, -1, 3, 10**30, 0.5, float("nan"), float("inf"), "", "a", "16x", "~x/y", "\0"])
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.sampled_from(["a", "data"]), SCALARS, max_size=1)
PIECES = st.binary(max_size=4) | st.sampled_from([*(bytes([byte]) for byte in b',;\t"\n\r :[{&*-#\0'), b"\xef\xbb\xbf"])


@st.composite
def mangled(draw, content):
    """With a few stretches replaced."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        content = content[:start] + draw(PIECES) + content[start + draw(st.sampled_from([0, 1, 5, len(content)])) :]
    return content


@st.composite
def miswritten(draw, tree):
    """With one value, at any depth, replaced or left out."""

    def places(node):
        for key, value in node.items():
            yield node, key
            yield from places(value) if isinstance(value, dict) else ()

    found = list(places(tree := copy.deepcopy(tree)))
    node, key = found[draw(st.integers(0, 10**6)) % len(found)]
    node[key] = draw(VALUES)
    if draw(st.integers(0, 7)) == 0:
        del node[key]
    return tree


@contextmanager
def value_or_refusal():
    with tempfile.TemporaryDirectory() as folder, suppress(UserError):
        yield Path(folder)


def assert_runs(model):
    assert model(torch.zeros(1, model.channels, *model.size)).isfinite().all()
    assert model.preprocessing.normalize(torch.zeros(1, model.channels, 1, 1)).isfinite().all()


@fuzzing
@given(data=st.data())
def test_configs(trained, data):
    text = (trained / "config.yaml").read_bytes()
    content = data.draw(mangled(text) | miswritten(yaml.safe_load(text)).map(lambda tree: yaml.dump(tree).encode()))
    with value_or_refusal() as folder:
        (folder / "a.yaml").write_bytes(content)
        config, _ = resolve_run(read_settings(folder / "a.yaml"), will_run=False)
        (folder / "b.yaml").write_text(config.to_yaml())
        assert resolve_run(read_settings(folder / "b.yaml"), will_run=False)[0].to_yaml() == config.to_yaml()


@fuzzing
@given(data=st.data())
def test_the_description_in_a_checkpoint(trained, data):
    checkpoint = read_checkpoint(trained / "best.ckpt")
    description = checkpoint["vitpe"]
    part = data.draw(st.sampled_from([list(description), ["model"], ["images"]]))
    changed = data.draw(miswritten({key: description[key] for key in part}))
    with value_or_refusal() as folder:
        rest = {key: value for key, value in description.items() if key not in part}
        torch.save(checkpoint | {"vitpe": rest | changed}, folder / "a.ckpt")
        assert_runs(vitpe.load(folder / "a.ckpt"))


@pytest.fixture(scope="module", params=["timm", "transformers"])
def exported(request, trained, tmp_path_factory):
    return vitpe.export(trained, tmp_path_factory.mktemp("fuzz") / "a", request.param).path


@fuzzing
@given(data=st.data())
def test_the_description_of_an_export(exported, data):
    file = data.draw(st.sampled_from(sorted(exported.glob("*.json"))))
    tree = json.loads(file.read_text())
    tree.get("vitpe", {}).update(recipe=None)
    changed = data.draw(miswritten(tree))
    with value_or_refusal() as folder:
        shutil.copytree(exported, folder / "a")
        (folder / "a" / file.name).write_text(json.dumps(changed))
        assert_runs(vitpe.load(folder / "a"))


TABLES = {
    "labels.csv": "file,label\n" + "".join(f"{at}.png,{'ab'[at % 2]}\n" for at in range(4)),
    "images.txt": "".join(f"{at}.png {at % 2}\n" for at in range(4)),
    "metadata.jsonl": "".join(json.dumps({"file_name": f"{at}.png", "label": "ab"[at % 2]}) + "\n" for at in range(4)),
}


def assert_coherent(splits):
    for split in filter(None, (splits.train, splits.val)):
        assert len(split.images) == len(split.labels) and 0 <= split.labels.min() <= split.labels.max() < len(
            splits.classes
        )


@fuzzing
@given(name=st.sampled_from(sorted(TABLES)), data=st.data())
def test_label_tables(name, data):
    content = data.draw(mangled(TABLES[name].encode()))
    with value_or_refusal() as folder:
        write_tree(folder / "images", *(f"{at}.png" for at in range(4)))
        (folder / name).write_bytes(content)
        assert_coherent(
            read_training_dataset(DataConfig(dataset=str(folder / "images"), label_file=str(folder / name)))
        )


@fuzzing
@given(data=st.data())
def test_shards(stripes, data):
    image, buffer = (stripes / "val/down/0.png").read_bytes(), io.BytesIO()
    ending, label = data.draw(st.sampled_from([("cls", b"%d"), ("json", b'{"label": %d}')]))
    members = {f"{at}.{end}": own for at in range(4) for end, own in (("png", image), (ending, label % (at % 2)))}
    if whole := data.draw(st.booleans()):
        members[f"1.{ending}"] = data.draw(mangled(members[f"1.{ending}"]))
    with tarfile.open(fileobj=buffer, mode="w") as shard:
        for name, content in members.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            shard.addfile(member, io.BytesIO(content))
    content = buffer.getvalue() if whole else data.draw(mangled(buffer.getvalue()))
    with value_or_refusal() as folder:
        (folder / "train.tar").write_bytes(content)
        assert_coherent(read_training_dataset(DataConfig(dataset=str(folder / "train.tar"))))


@fuzzing
@given(data=st.data())
def test_metrics(trained, data):
    content = data.draw(mangled((trained / "metrics.csv").read_bytes()))
    with value_or_refusal() as folder:
        (folder / "metrics.csv").write_bytes(content)
        MetricsFile(folder).rewind(12)
        assert all(max(steps) <= 12 for steps, _ in MetricsFile(folder).curves().values())


@pytest.fixture(scope="module")
def plan(cli, trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("fuzz") / "a"
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, 1)
        cli.attempt("adapt", trained, "--size", 8, "--steps", 4, "--out", out)
    return json.loads((out / "adaptation/plan.json").read_text())


@fuzzing
@given(data=st.data())
def test_the_plan_of_an_adaptation(plan, data):
    changed = data.draw(miswritten(plan))
    with value_or_refusal() as folder:
        (folder / "adaptation").mkdir()
        (folder / "adaptation/plan.json").write_text(json.dumps(changed))
        request, read = read_job(folder)
        assert isinstance(request.data, dict) and len(read.move.size) == 2

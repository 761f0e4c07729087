"""Whatever is in a file that vitpe parses itself, the outcome is a usable value or a UserError.

`FUZZ_EXAMPLES=2000 scripts/check -m slow tests/integration/test_fuzz.py` is the long form.
"""

import copy
import io
import json
import os
import shutil
import tarfile
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import vitpe
from tests.support.builders import read_checkpoint, slow, write_tree
from tests.support.mishaps import interrupt_at
from vitpe.adaptation.state import load_state
from vitpe.config.parsing import read_settings
from vitpe.config.resolve import resolve_run
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_training_dataset
from vitpe.errors import UserError
from vitpe.training.metrics_file import MetricsFile

NUM_QUICK_EXAMPLES = 10
NUM_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 40))
SCALARS = st.sampled_from([None, True, 0, -1, 3, 10**30, 0.5, float("nan"), float("inf"), "", "a", "16x", "~x/y", "\0"])
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.sampled_from(["a", "data"]), SCALARS, max_size=1)
PUNCTUATION = [bytes([byte]) for byte in b',;\t"\n\r :[{&*-#\0']
BYTE_ORDER_MARK = b"\xef\xbb\xbf"
INSERTIONS = st.binary(max_size=4) | st.sampled_from([*PUNCTUATION, BYTE_ORDER_MARK])

NUM_IMAGES = 4
LABELS = {f"{index}.png": "ab"[index % 2] for index in range(NUM_IMAGES)}
LABEL_FILES = {
    "labels.csv": "file,label\n" + "".join(f"{file},{label}\n" for file, label in LABELS.items()),
    "images.txt": "".join(f"{file} {'ab'.index(label)}\n" for file, label in LABELS.items()),
    "metadata.jsonl": "".join(json.dumps({"file_name": file, "label": label}) + "\n" for file, label in LABELS.items()),
}


@pytest.fixture(params=[pytest.param(NUM_QUICK_EXAMPLES, id="quick"), slow(NUM_EXAMPLES, id="long")])
def fuzz(request):
    """Return `assert_read_or_refused`, with its number of examples."""
    return partial(assert_read_or_refused, num_examples=request.param)


def assert_read_or_refused(read, check, intact, damaged, num_examples):
    """Require that intact content is read, and that damaged content is either read or refused with a UserError.

    Args:
        read: Takes an empty folder and the content, writes the content there, and returns what vitpe reads from it.
        check: Asserts that such a value is usable. No error is allowed here, not even a UserError.
        intact: Undamaged content, so that a reader that refuses everything fails.
        damaged: A strategy for damaged content.
        num_examples: How many times to draw from that.
    """
    with tempfile.TemporaryDirectory() as folder:
        check(read(Path(folder), intact))

    @settings(max_examples=num_examples, phases=[Phase.generate])
    @given(damaged)
    def read_or_refuse(content):
        with tempfile.TemporaryDirectory() as folder:
            try:
                value = read(Path(folder), content)
            except UserError:
                return
            check(value)

    read_or_refuse()


@st.composite
def damaged_bytes(draw, content):
    """Replace a few stretches of the bytes."""
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(content)))
        insertion = draw(INSERTIONS)
        num_removed = draw(st.sampled_from([0, 1, 5, len(content)]))
        content = content[:start] + insertion + content[start + num_removed :]
    return content


@st.composite
def damaged_dict(draw, content):
    """Replace or remove one value of nested dictionaries, at any depth."""
    content = copy.deepcopy(content)
    entries = list(walk_entries(content))
    parent, key = entries[draw(st.integers(0, 10**6)) % len(entries)]
    parent[key] = draw(VALUES)
    if draw(st.integers(0, 7)) == 0:
        del parent[key]
    return content


def walk_entries(parent):
    for key, value in parent.items():
        yield parent, key
        if isinstance(value, dict):
            yield from walk_entries(value)


def assert_model_runs(model):
    assert model(torch.zeros(1, model.channels, *model.size)).isfinite().all()
    assert model.preprocessing.normalize(torch.zeros(1, model.channels, 1, 1)).isfinite().all()


def assert_labels_are_valid(splits):
    for split in (splits.train, splits.val):
        if split is not None:
            assert len(split.images) == len(split.labels)
            assert split.labels.min() >= 0
            assert split.labels.max() < len(splits.classes)


def test_a_config(fuzz, trained, tmp_path):
    def read(folder, content):
        (folder / "config.yaml").write_bytes(content)
        return resolve_run(read_settings(folder / "config.yaml"))

    def assert_reads_back(config):
        text = config.to_yaml()
        assert read(tmp_path, text.encode()).to_yaml() == text

    intact = (trained / "config.yaml").read_bytes()
    damaged_settings = damaged_dict(yaml.safe_load(intact)).map(lambda content: yaml.dump(content).encode())
    fuzz(read, assert_reads_back, intact, damaged_bytes(intact) | damaged_settings)


def test_the_metadata_of_a_checkpoint(fuzz, trained):
    checkpoint = read_checkpoint(trained / "best.ckpt")
    intact = checkpoint["vitpe"]

    def read(folder, metadata):
        torch.save(checkpoint | {"vitpe": metadata}, folder / "a.ckpt")
        return vitpe.load(folder / "a.ckpt")

    def damaged_under(key):
        other_entries = {name: value for name, value in intact.items() if name != key}
        return damaged_dict({key: intact[key]}).map(lambda entry: other_entries | entry)

    # The recipe has most of the values, so these two would seldom be damaged otherwise.
    fuzz(read, assert_model_runs, intact, damaged_dict(intact) | damaged_under("model") | damaged_under("images"))


@pytest.mark.parametrize(
    ("export_format", "file_name"),
    [("timm", "config.json"), ("transformers", "config.json"), ("transformers", "preprocessor_config.json")],
)
def test_the_config_of_an_export(fuzz, trained, export_format, file_name):
    exported = vitpe.export(trained, "exported", export_format).path
    intact = json.loads((exported / file_name).read_text())
    if "vitpe" in intact:
        intact["vitpe"]["recipe"] = None

    def read(folder, content):
        shutil.copytree(exported, folder / "a")
        (folder / "a" / file_name).write_text(json.dumps(content))
        return vitpe.load(folder / "a")

    fuzz(read, assert_model_runs, intact, damaged_dict(intact))


@pytest.mark.parametrize("file_name", LABEL_FILES)
def test_a_label_file(fuzz, file_name):
    def read(folder, content):
        write_tree(folder / "images", *LABELS)
        (folder / file_name).write_bytes(content)
        return read_training_dataset(DataConfig(dataset=str(folder / "images"), label_file=str(folder / file_name)))

    intact = LABEL_FILES[file_name].encode()
    fuzz(read, assert_labels_are_valid, intact, damaged_bytes(intact))


def tar_bytes(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize(("suffix", "label_template"), [("cls", b"%d"), ("json", b'{"label": %d}')])
def test_a_tar_shard(fuzz, stripes, suffix, label_template):
    members = {}
    for index in range(NUM_IMAGES):
        members[f"{index}.png"] = (stripes / "val/down/0.png").read_bytes()
        members[f"{index}.{suffix}"] = label_template % (index % 2)

    def read(folder, content):
        (folder / "train.tar").write_bytes(content)
        return read_training_dataset(DataConfig(dataset=str(folder / "train.tar")))

    intact = tar_bytes(members)
    label_name = f"1.{suffix}"
    damaged_label = damaged_bytes(members[label_name]).map(lambda label: tar_bytes(members | {label_name: label}))
    fuzz(read, assert_labels_are_valid, intact, damaged_label | damaged_bytes(intact))


def test_a_metrics_file(fuzz, trained):
    last_step = 12

    def truncate(folder, content):
        (folder / "metrics.csv").write_bytes(content)
        MetricsFile(folder).truncate(last_step)
        return folder

    def assert_truncated(folder):
        for steps, _ in MetricsFile(folder).curves().values():
            assert max(steps) <= last_step

    intact = (trained / "metrics.csv").read_bytes()
    fuzz(truncate, assert_truncated, intact, damaged_bytes(intact))


def test_the_state_of_an_interrupted_adaptation(fuzz, cli, trained):
    with pytest.MonkeyPatch.context() as patch:
        interrupt_at(patch, step=1)
        cli.attempt("adapt", trained, "--size", 8, "--steps", 4, "--out", "adapted")
    intact = json.loads(Path("adapted/adaptation/plan.json").read_text())

    def read(folder, content):
        (folder / "adaptation").mkdir()
        (folder / "adaptation/plan.json").write_text(json.dumps(content))
        return load_state(folder)

    def assert_well_typed(config_and_state):
        config, state = config_and_state
        assert isinstance(config.data, dict)
        assert len(state.resize.size) == 2

    fuzz(read, assert_well_typed, intact, damaged_dict(intact))

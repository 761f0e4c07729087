"""Hugging Face datasets and WebDataset shards, as their own libraries write them."""

import pickle
import shutil
import sys
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import webdataset
from timm.data import ImageNetInfo
from torch.testing import assert_close

import vitpe
from tests.support.builders import read_results, weights
from tests.support.mishaps import interrupt_after
from vitpe.data.config import DataConfig
from vitpe.data.readers import shards
from vitpe.data.readers.dataset import read_dataset, read_training_dataset
from vitpe.errors import UserError

CLASSES = ["across", "down", "plain"]


def read(dataset="set", **settings):
    return read_dataset(DataConfig(dataset=dataset, root="cache", **settings))


def load_samples(stripes, split):
    return [(file.read_bytes(), CLASSES.index(file.parent.name)) for file in sorted(stripes.glob(f"{split}/*/*"))]


def to_arrow(samples, classes=CLASSES):
    features = datasets.Features(
        {"img": datasets.Image(), "fine": datasets.ClassLabel(names=classes), "id": datasets.Value("int64")}
    )
    rows = [
        {"img": {"bytes": image, "path": None}, "fine": label, "id": index}
        for index, (image, label) in enumerate(samples)
    ]
    return datasets.Dataset.from_list(rows, features)


def write_shards(pattern, samples, label_extension="cls"):
    Path(pattern).parent.mkdir(exist_ok=True)
    with webdataset.ShardWriter(pattern, maxcount=40, verbose=0) as writer:
        for index, (image, label) in enumerate(samples):
            content = label if label_extension == "cls" else {"label": CLASSES[label], "width": 16}
            writer.write({"__key__": f"a/{index:04}", "png": image, label_extension: content})


def write_dataset(kind, stripes):
    splits = {"train": load_samples(stripes, "train"), "validation": load_samples(stripes, "val")}
    if kind == "saved":
        datasets.DatasetDict({name: to_arrow(samples) for name, samples in splits.items()}).save_to_disk("set")
        return
    for name, samples in splits.items():
        if kind == "parquet":
            to_arrow(samples[:50]).to_parquet(f"set/data/{name}-00000-of-00002.parquet")
            to_arrow(samples[50:]).to_parquet(f"set/data/{name}-00001-of-00002.parquet")
        elif kind == "pandas":
            Path("set").mkdir(exist_ok=True)
            rows = [(image, CLASSES[label]) for image, label in samples]
            pd.DataFrame(rows, columns=["pixels", "kind"]).to_parquet(f"set/{name}.parquet")
        else:
            write_shards(f"set/stripes-{name}-%04d.tar", samples, label_extension=kind)


@pytest.mark.parametrize("kind", ["saved", "parquet", "pandas", "cls", "json"])
def test_every_format_gives_the_images_and_labels_of_the_folders(kind, stripes):
    write_dataset(kind, stripes)
    splits = read()
    from_folders = read(str(stripes))
    assert splits.indexed == (kind == "cls")
    assert list(splits.classes) == (["0", "1", "2"] if kind == "cls" else CLASSES)
    for split, expected in ((splits.train, from_folders.train), (splits.val, from_folders.val)):
        assert split.labels.tolist() == expected.labels.tolist()
        pickled = pickle.dumps(split)
        assert len(pickled) < 20_000
        for index in (0, 41, 59):
            assert np.array_equal(pickle.loads(pickled).images.open(index), expected.images.open(index))


@pytest.mark.parametrize(
    ("kind", "num_workers"),
    [
        ("parquet", 0),
        pytest.param("parquet", 1, marks=pytest.mark.slow),
        pytest.param("json", 1, marks=pytest.mark.slow),
    ],
)
def test_a_streamed_run_that_is_resumed_equals_one_on_the_folders(kind, num_workers, cli, train, stripes, monkeypatch):
    write_dataset(kind, stripes)
    flags = ("--data.memory_gb", 0, "--trainer.max_epochs", 2)
    train(*flags, out="folders")
    with monkeypatch.context() as patch:
        interrupt_after(1, patch)
        train(*flags, "--data.dataset", "set", "--data.workers", num_workers, status=130)
    cli("train", "--resume", "run")
    assert_close(weights("run"), weights("folders"), rtol=0, atol=0)
    assert read_results("run")["native"]["loss"] == read_results("folders")["native"]["loss"]
    assert "Every file can be read" in cli("check", "set").out


def test_one_file_or_a_pattern_is_one_split_with_a_holdout_and_a_cache(stripes):
    write_dataset("cls", stripes)
    assert len(read("set/stripes-train-{0000..0001}.tar").train) == 80
    assert len(read("set/*train*.tar").train) == 96
    with pytest.raises(UserError, match="0003"):
        read("set/stripes-train-{0000..0004}.tar")

    to_arrow(load_samples(stripes, "train")).to_parquet("photos.parquet")
    for dataset in ("photos.parquet", "set/*train*.tar"):
        data = vitpe.ImageDataModule(dataset, 8, 200, memory_gb=0, cache="cache")
        train_batch = next(iter(data.train_dataloader()))
        val_batch = next(iter(data.val_dataloader()))
        assert (len(train_batch[1]), len(val_batch[1])) == (87, 9)


def test_a_hub_id_goes_to_the_library_and_hidden_labels_are_no_labels(stripes, monkeypatch):
    train = to_arrow(load_samples(stripes, "train"), CLASSES[::-1])
    test = to_arrow([(image, -1) for image, _ in load_samples(stripes, "val")])
    calls = []

    def load_dataset(repository, configuration, revision):
        calls.append((repository, configuration, revision))
        return datasets.DatasetDict(train=train, test=test)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    splits = read_training_dataset(DataConfig(dataset="owner/stripes:small@v2"))
    assert calls == [("owner/stripes", "small", "v2")]
    assert splits.val is None
    assert list(splits.classes) == CLASSES[::-1]
    assert splits.train.labels.tolist() == list(train["fine"])


def test_other_splits_are_never_pooled(stripes):
    rows = pd.DataFrame(load_samples(stripes, "train"), columns=["image", "label"]).assign(site=["a", "b"] * 48)
    rows.assign(split=["train", "test", "train", "spare"] * 24).to_parquet("one.parquet")
    by_column = read("one.parquet")
    assert (len(by_column.train), len(by_column.val)) == (48, 24)

    Path("set").mkdir()
    rows.to_parquet("set/train-00000-of-00001.parquet")
    rows.to_parquet("set/train_extra-00000-of-00001.parquet")
    rows.drop(columns="label").to_parquet("set/test-00000-of-00001.parquet")
    by_file = read()
    assert len(by_file.train) == 96
    assert not by_file.val.has_labels
    assert "train_extra" in by_file.notes[0]


def test_imagenet_class_names_become_wordnet_ids(stripes):
    names = ImageNetInfo().label_descriptions()
    names[517] = "crane2"
    image, _ = load_samples(stripes, "val")[0]
    to_arrow([(image, 217)], names).save_to_disk("set")
    splits = read()
    assert splits.classes[splits.train.labels[0]] == "n02102040"


@pytest.mark.parametrize("cut", ["in half", "between blocks", "to nothing"])
def test_a_truncated_shard_is_refused(stripes, cut):
    write_dataset("cls", stripes)
    shard = Path("set/stripes-train-0001.tar")
    content = shard.read_bytes()
    lengths = {"in half": len(content) // 2, "between blocks": 512 * 8, "to nothing": 0}
    shard.write_bytes(content[: lengths[cut]])
    with pytest.raises(UserError, match=r"Cannot read .*0001\.tar"):
        read()


def test_the_index_of_a_large_shard_is_cached_until_the_shard_changes(stripes, monkeypatch):
    monkeypatch.setattr(shards, "_MIN_BYTES_TO_CACHE_INDEX", 0)
    write_shards("set/%d.tar", load_samples(stripes, "val")[::2])
    first = read()
    with monkeypatch.context() as patch:
        patch.setattr(shards, "_scan_shard", lambda shard: pytest.fail("scanned again"))
        assert np.array_equal(read().train.images.extents, first.train.images.extents)
    write_shards("set/%d.tar", load_samples(stripes, "val")[::3])
    assert len(read().train) == 20


def test_missing_or_ambiguous_shards_are_refused_with_the_cause(cli, stripes, monkeypatch):
    write_dataset("parquet", stripes)
    shutil.copytree("set/data", "set/other")
    assert "more than once" in cli.refusal("check", "set")
    Path("bad.parquet").write_bytes(b"PAR1")
    assert "Cannot read" in cli.refusal("check", "bad.parquet")
    Path("photos.zip").touch()
    assert "Unpack" in cli.refusal("check", "photos.zip")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert 'pip install ".[datasets]"' in cli.refusal("check", "set/data")

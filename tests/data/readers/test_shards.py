"""Hugging Face data sets and WebDataset shards, as their own libraries write them."""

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
from vitpe.data.readers import webdataset as reader
from vitpe.data.readers.dataset import read_dataset, read_training_dataset

CLASSES = ["across", "down", "plain"]


def samples(stripes, split):
    return [(file.read_bytes(), CLASSES.index(file.parent.name)) for file in sorted(stripes.glob(f"{split}/*/*"))]


def as_dataset(pairs, names=CLASSES):
    features = datasets.Features(
        {"img": datasets.Image(), "fine": datasets.ClassLabel(names=names), "id": datasets.Value("int64")}
    )
    rows = [{"img": {"bytes": image, "path": None}, "fine": label, "id": at} for at, (image, label) in enumerate(pairs)]
    return datasets.Dataset.from_list(rows, features)


def write_shards(pattern, pairs, ending="cls"):
    Path(pattern).parent.mkdir(exist_ok=True)
    with webdataset.ShardWriter(pattern, maxcount=40, verbose=0) as shards:
        for at, (image, label) in enumerate(pairs):
            shards.write(
                {
                    "__key__": f"a/{at:04}",
                    "png": image,
                    ending: label if ending == "cls" else {"label": CLASSES[label], "width": 16},
                }
            )


def write(kind, stripes):
    parts = {"train": samples(stripes, "train"), "validation": samples(stripes, "val")}
    if kind == "saved":
        datasets.DatasetDict({name: as_dataset(own) for name, own in parts.items()}).save_to_disk("set")
    for name, own in parts.items():
        if kind == "parquet":
            for number, part in enumerate((own[:50], own[50:])):
                as_dataset(part).to_parquet(f"set/data/{name}-0000{number}-of-00002.parquet")
        elif kind == "pandas":
            Path("set").mkdir(exist_ok=True)
            pd.DataFrame([(image, CLASSES[label]) for image, label in own], columns=["pixels", "kind"]).to_parquet(
                f"set/{name}.parquet"
            )
        elif kind in ("cls", "json"):
            write_shards(f"set/stripes-{name}-%04d.tar", own, kind)


def read(dataset="set", **keys):
    return read_dataset(DataConfig(dataset=dataset, root="cache", **keys))


@pytest.mark.parametrize("kind", ["saved", "parquet", "pandas", "cls", "json"])
def test_it_holds_the_images_and_labels_of_the_folders(kind, stripes):
    write(kind, stripes)
    found, expected = read(), read(str(stripes))
    assert list(found.classes) == (["0", "1", "2"] if kind == "cls" else CLASSES) and found.indexed == (kind == "cls")
    for ours, theirs in ((found.train, expected.train), (found.val, expected.val)):
        message = pickle.dumps(ours)
        assert len(message) < 20_000 and ours.labels.tolist() == theirs.labels.tolist()
        assert all(np.array_equal(pickle.loads(message).images.open(at), theirs.images.open(at)) for at in (0, 41, 59))


@pytest.mark.parametrize("kind", ["parquet", "json"])
def test_a_streamed_run_that_is_resumed_equals_one_on_the_folders(kind, cli, train, stripes, monkeypatch):
    write(kind, stripes)
    flags = ("--data.memory_gb", 0, "--trainer.max_epochs", 2)
    train(*flags, out="folders")
    with monkeypatch.context() as patch:
        interrupt_after(1, patch)
        train(*flags, "--data.dataset", "set", "--data.workers", 1, status=130)
    cli("train", "--resume", "run")
    assert_close(weights("run"), weights("folders"), rtol=0, atol=0)
    assert read_results("run")["native"]["loss"] == read_results("folders")["native"]["loss"]
    assert "Every file can be read" in cli("check", "set").out


def test_one_file_or_a_pattern_is_one_split_with_a_holdout_and_a_cache(stripes):
    write("cls", stripes)
    assert len(read("set/stripes-train-{0000..0001}.tar").train) == 80 and len(read("set/*train*.tar").train) == 96
    as_dataset(samples(stripes, "train")).to_parquet("photos.parquet")
    for dataset in ("photos.parquet", "set/*train*.tar"):
        data = vitpe.ImageDataModule(dataset, 8, 200, memory_gb=0, cache="cache")
        assert [len(next(iter(loader))[1]) for loader in (data.train_dataloader(), data.val_dataloader())] == [87, 9]
    with pytest.raises(ValueError, match="0003"):
        read("set/stripes-train-{0000..0004}.tar")


def test_an_id_on_the_hub_goes_to_the_library_and_hidden_labels_are_none(stripes, monkeypatch):
    asked, train = [], as_dataset(samples(stripes, "train"), CLASSES[::-1])
    parts = datasets.DatasetDict(train=train, test=as_dataset([(image, -1) for image, _ in samples(stripes, "val")]))
    monkeypatch.setattr(datasets, "load_dataset", lambda *names, revision: asked.append((*names, revision)) or parts)
    splits = read_training_dataset(DataConfig(dataset="owner/stripes:small@v2"))
    assert asked == [("owner/stripes", "small", "v2")] and splits.val is None
    assert list(splits.classes) == CLASSES[::-1] and splits.train.labels.tolist() == list(train["fine"])


def test_other_splits_are_never_pooled(stripes):
    rows = pd.DataFrame(samples(stripes, "train"), columns=["image", "label"]).assign(site=["a", "b"] * 48)
    rows.assign(split=["train", "test", "train", "spare"] * 24).to_parquet("one.parquet")
    assert (len(read("one.parquet").train), len(read("one.parquet").val)) == (48, 24)
    Path("set").mkdir()
    for name, own in {"train": rows, "train_extra": rows, "test": rows.drop(columns="label")}.items():
        own.to_parquet(f"set/{name}-00000-of-00001.parquet")
    assert len(read().train) == 96 and not read().val.labelled and "train_extra" in read().notes[0]


def test_imagenets_words_become_its_ids(stripes):
    words = ImageNetInfo().label_descriptions()
    words[517] = "crane2"
    as_dataset([(samples(stripes, "val")[0][0], 217)], words).save_to_disk("set")
    assert read().classes[read().train.labels[0]] == "n02102040"


@pytest.mark.parametrize("kept", [0.5, 512 * 8, 0])
def test_a_shard_that_is_cut_short_is_refused(stripes, kept):
    write("cls", stripes)
    whole = Path("set/stripes-train-0001.tar").read_bytes()
    Path("set/stripes-train-0001.tar").write_bytes(whole[: int(len(whole) * kept) if kept < 1 else kept])
    with pytest.raises(ValueError, match=r"Cannot read .*0001\.tar"):
        read()


def test_a_large_shards_index_is_kept_until_the_shard_changes(stripes, monkeypatch):
    monkeypatch.setattr(reader, "_LEAST_BYTES_TO_KEEP_AN_INDEX", 0)
    write_shards("set/%d.tar", samples(stripes, "val")[::2])
    first = read()
    with monkeypatch.context() as patch:
        patch.setattr(reader, "_scan", lambda shard: pytest.fail("scanned again"))
        assert np.array_equal(read().train.images.places, first.train.images.places)
    write_shards("set/%d.tar", samples(stripes, "val")[::3])
    assert len(read().train) == 20


def test_what_is_missing_or_ambiguous_is_named(cli, stripes, monkeypatch):
    write("parquet", stripes)
    shutil.copytree("set/data", "set/other")
    assert "more than once" in cli.refusal("check", "set")
    Path("bad.parquet").write_bytes(b"PAR1")
    assert "Cannot read" in cli.refusal("check", "bad.parquet")
    Path("photos.zip").touch()
    assert "Unpack" in cli.refusal("check", "photos.zip")
    monkeypatch.setitem(sys.modules, "datasets", None)
    assert "vitpe[datasets]" in cli.refusal("check", "set/data")

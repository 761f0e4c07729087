"""The decoded training split: preloaded into memory, and cached on disk."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

from tests.support.builders import RAW, read_results, weights, write_image
from vitpe.data.cache import cache_on_disk, preload_split
from vitpe.data.config import AugmentConfig
from vitpe.data.sampler import BatchPlan
from vitpe.data.split import Split
from vitpe.data.train_batches import TrainBatches
from vitpe.errors import UserError

CACHE = Path("cache")


def write_red_split(count, size=(6, 4)):
    """Each image's label is its index, and so is its shade of red."""
    for index in range(count):
        write_image(f"set/{index}.png", (index % 256, 0, 0), size)
    return Split.from_files("train", "set", [f"{index}.png" for index in range(count)], range(count))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("odd_shape_at", [None, 0, 205])
def test_every_preloaded_image_keeps_its_label_and_shape(workers, odd_shape_at):
    split = write_red_split(300)
    if odd_shape_at is not None:
        write_image(f"set/{odd_shape_at}.png", (odd_shape_at, 0, 0), (3, 5))
    Path("set/7.png").write_bytes(b"")
    preloaded = preload_split(split, max_bytes=2**30, workers=workers)
    assert bool(preloaded.stacked_images) == (odd_shape_at is None)
    assert preloaded.labels.tolist() == [index for index in range(300) if index != 7]
    for pixels, label in zip(preloaded.images.pixels, preloaded.labels, strict=True):
        assert np.array_equal(pixels, split.images.open(label))


def test_a_split_that_is_larger_than_its_sample_suggests_is_not_preloaded():
    split = write_red_split(100, size=(2, 2))
    write_image("set/1.png", size=(300, 300))
    assert preload_split(split, max_bytes=10_000) is split


@pytest.mark.parametrize("shape", [(60, 140), (150, 70)])
def test_a_crop_from_the_cache_is_the_crop_from_the_file(shape):
    coarse = np.random.default_rng(0).integers(256, size=(5, 5, 3), dtype=np.uint8)
    Path("set").mkdir()
    Image.fromarray(coarse).resize(shape, Image.Resampling.BICUBIC).save("set/a.png")
    files = Split.from_files("train", "set", ["a.png"], [0])

    def crop(split, seed):
        batches = TrainBatches(split, AugmentConfig(crop_scale=0.2), RAW, 1)
        images, _ = batches.finish(batches[BatchPlan(np.array([0]), (32, 32), seed)])
        return images

    for seed in range(5):
        assert (crop(files, seed) - crop(cache_on_disk(files, CACHE, 40), seed)).abs().mean() < 0.01


def test_a_cache_is_reused_until_a_file_changes_or_it_is_truncated(capsys):
    split = write_red_split(5)
    Path("set/3.png").write_bytes(b"")

    def cached_reds():
        return cache_on_disk(split, CACHE, 8).images.pixels[:, 0, 0, 0].tolist()

    for is_written in (True, False):
        assert cached_reds() == [0, 1, 2, 4]
        messages = capsys.readouterr().err
        assert ("Writing" in messages) == is_written
        assert messages.count("3.png") == 1

    next(CACHE.glob("*.pixels")).write_bytes(b"cut")
    assert cached_reds() == [0, 1, 2, 4]
    write_image("set/3.png", (99, 0, 0))
    assert cached_reds() == [0, 1, 2, 99, 4]


def test_a_split_with_no_readable_image_is_refused_and_its_files_are_named(capsys):
    split = write_red_split(1)
    Path("set/0.png").write_bytes(b"")
    with pytest.raises(UserError, match="No image of 'train' can be read"):
        cache_on_disk(split, CACHE, 8)
    assert capsys.readouterr().err.count("0.png") == 1
    assert not list(CACHE.glob("*.p*"))


def test_a_spawned_worker_is_not_sent_the_pixels():
    split = cache_on_disk(write_red_split(4), CACHE, 64)
    pickled = pickle.dumps(split)
    assert len(pickled) < split.images.pixels.nbytes / 10
    assert np.array_equal(pickle.loads(pickled).images.pixels, split.images.pixels)


def test_a_cache_that_would_fill_the_disk_is_refused(monkeypatch):
    nearly_full = shutil.disk_usage(".")._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: nearly_full)
    with pytest.raises(UserError, match=r"data\.cache"):
        cache_on_disk(write_red_split(4), CACHE, 64)
    assert not list(CACHE.glob("*.p*"))


@pytest.mark.slow
def test_a_run_learns_from_a_cache_whether_it_writes_or_finds_it(cli, train):
    flags = ("--data.memory_gb", 0, "--data.cache", "cache", "--trainer.max_epochs", 8, "--optim.lr", "4e-3")
    train(*flags)
    train(*flags, "--data.workers", 1, out="again")
    assert read_results("run")["rows"][0]["top1"] > 80
    assert_close(weights("again"), weights("run"), rtol=0, atol=0)
    cli("train", "--resume", "run", "--data.cache", "elsewhere")
    assert "data.cache" in cli.refusal("train", "--resume", "run", "--data.cache", "null")
    assert "cache: null" in cli("finetune", "run", "--print_config").out

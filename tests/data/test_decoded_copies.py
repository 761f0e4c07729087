"""The training split in memory, and in a cache on disk."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.testing import assert_close

from tests.support.builders import read_results, weights, write_image
from vitpe.data.config import AugmentConfig
from vitpe.data.loading.cache import cached
from vitpe.data.loading.memory import keep_in_memory
from vitpe.data.loading.schedule import BatchPlan
from vitpe.data.loading.train_batches import TrainBatches
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing


def shades(count, size=lambda index: (6, 4)):
    for index in range(count):
        write_image(f"set/{index}.png", (index % 256, 0, 0), size(index))
    return Split.of_files("train", "set", [f"{index}.png" for index in range(count)], range(count))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("odd", [None, 0, 205])
def test_every_image_keeps_its_label_and_shape_in_memory(workers, odd):
    split = shades(300, lambda index: (3, 5) if index == odd else (6, 4))
    Path("set/7.png").write_bytes(b"")
    held = keep_in_memory(split, 2**30, workers=workers)
    assert bool(held.stack) == (odd is None)
    assert held.labels.tolist() == [index for index in range(300) if index != 7]
    for pixels, label in zip(held.images.pixels, held.labels, strict=True):
        assert np.array_equal(pixels, split.images.open(label))


def test_a_split_that_outgrows_its_sample_streams():
    split = shades(100, lambda index: (300, 300) if index == 1 else (2, 2))
    assert keep_in_memory(split, 10_000) is split


@pytest.mark.parametrize("shape", [(60, 140), (150, 70)])
def test_a_crop_from_the_cache_is_the_crop_from_the_file(shape):
    coarse = np.random.default_rng(0).integers(256, size=(5, 5, 3), dtype=np.uint8)
    Path("set").mkdir()
    Image.fromarray(coarse).resize(shape, Image.Resampling.BICUBIC).save("set/a.png")
    split, config = Split.of_files("train", "set", ["a.png"], [0]), AugmentConfig(crop_scale=0.2)
    raw = Preprocessing((0, 0, 0), (1, 1, 1))
    for seed in range(5):
        plan = BatchPlan(np.array([0]), (32, 32), seed)
        from_file, from_cache = (
            (batches := TrainBatches(each, config, raw, 1)).finish(batches[plan])[0]
            for each in (split, cached(split, Path("cache"), 40))
        )
        assert (from_file - from_cache).abs().mean() < 0.01


def test_a_cache_is_reused_until_a_file_changes_or_it_is_cut(capsys):
    split = shades(5)
    Path("set/3.png").write_bytes(b"")

    def reds():
        return cached(split, Path("cache"), 8).images.pixels[:, 0, 0, 0].tolist(), capsys.readouterr().err

    assert "Writing" in reds()[1]
    values, notes = reds()
    assert values == [0, 1, 2, 4] and "Writing" not in notes and notes.count("3.png") == 1
    next(Path("cache").glob("*.pixels")).write_bytes(b"cut")
    assert reds()[0] == [0, 1, 2, 4]
    write_image("set/3.png", (99, 0, 0))
    assert reds()[0] == [0, 1, 2, 99, 4]


def test_a_spawned_worker_is_not_sent_the_pixels():
    split = cached(shades(4), Path("cache"), 64)
    message = pickle.dumps(split)
    assert len(message) < split.images.pixels.nbytes / 10
    assert np.array_equal(pickle.loads(message).images.pixels, split.images.pixels)


def test_a_cache_that_would_fill_the_disk_is_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=100))
    with pytest.raises(UserError, match=r"data\.cache"):
        cached(shades(4), Path("cache"), 64)
    assert not list(Path("cache").glob("*.p*"))


def test_a_run_learns_from_a_cache_whether_it_makes_or_finds_it(cli, train):
    flags = ("--data.memory_gb", 0, "--data.cache", "cache", "--trainer.max_epochs", 8, "--optim.lr", "4e-3")
    train(*flags)
    train(*flags, "--data.workers", 1, out="again")
    assert read_results("run")["rows"][0]["top1"] > 80
    assert_close(weights("again"), weights("run"), rtol=0, atol=0)
    cli("train", "--resume", "run", "--data.cache", "elsewhere")
    assert "data.cache" in cli.refusal("train", "--resume", "run", "--data.cache", "null")
    assert "cache: null" in cli("finetune", "run", "--print_config").out

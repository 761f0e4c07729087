"""The loaders: their cache of decoded images, their workers, and their ranks."""

import gc
import multiprocessing
import os
import resource
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import vitpe
from tests.support.builders import RAW, noise, weights
from vitpe.data import workers
from vitpe.data.cache import ImageCache
from vitpe.data.config import DataConfig
from vitpe.data.decode import decode_array
from vitpe.data.eval_batches import EvalTransform
from vitpe.data.loader import EvalLoader, LoaderContext, Placement
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray
from vitpe.utils import host


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Twelve training JPEGs and two for validation, no two of the same shape."""
    root = tmp_path_factory.mktemp("data") / "photos"
    for index, pixels in enumerate(noise(14)):
        split = "train" if index < 12 else "val"
        folder = root / split / f"class{index % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((120 + 8 * index, 150)).save(folder / f"{index}.jpg")
    return root


@pytest.fixture
def too_large_to_preload(monkeypatch):
    """No split is preloaded, and the host has memory to spare for the loader's cache."""
    monkeypatch.setattr("vitpe.data.cache._PRELOAD_BYTES", 0)
    monkeypatch.setattr(host, "memory", lambda: 17 * host.GB)
    monkeypatch.setattr(host, "is_short_of_memory", lambda: False)


def train_loader(dataset, size=72, **keys):
    return vitpe.ImageDataModule(dataset, size, batch_size=4, **keys).train_dataloader()


def read_epochs(loader, num_epochs):
    return [list(loader) for _ in range(num_epochs)]


def child_processes():
    return set(multiprocessing.active_children())


# The cache


@pytest.mark.usefixtures("too_large_to_preload")
@pytest.mark.parametrize("num_workers", [0, 2])
def test_later_epochs_read_no_file_and_get_the_files_pixels(photos, num_workers):
    expected = read_epochs(train_loader(photos, memory_gb=0), 4)
    shutil.copytree(photos, "set")
    loader = train_loader("set", workers=num_workers)
    epochs = read_epochs(loader, 1)
    shutil.rmtree("set/train")
    epochs += read_epochs(loader, 3)
    assert_close(epochs, expected, atol=0, rtol=0)


@pytest.mark.usefixtures("too_large_to_preload")
@pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_cache_that_holds_some_of_the_images_changes_no_batch(photos, num_workers):
    partly_cached = read_epochs(train_loader(photos, memory_gb=300_000 / host.GB, workers=num_workers), 3)
    uncached = read_epochs(train_loader(photos, memory_gb=0, workers=num_workers), 3)
    assert_close(partly_cached, uncached, atol=0, rtol=0)


def test_the_cache_leaves_out_the_images_that_would_exceed_its_capacity():
    pixels = noise(4)
    images = [pixels[0, :8], pixels[1], pixels[2, :8, :8], pixels[3, :8]]
    cache = ImageCache(num_images=4, capacity=2 * images[0].nbytes, workers=0)
    for index, image in enumerate(images):
        cache.add(index, image)
    assert_close([cache.get(index) for index in range(4)], [images[0], None, images[2], None])


@pytest.mark.usefixtures("too_large_to_preload")
@pytest.mark.parametrize(("is_short_of_memory", "num_decoded"), [(False, 12), (True, 32)])
def test_an_epoch_that_is_left_early_keeps_the_cache_unless_memory_is_short(
    photos, monkeypatch, is_short_of_memory, num_decoded
):
    loader = train_loader(photos)
    monkeypatch.setattr(host, "is_short_of_memory", lambda: is_short_of_memory)
    with mock.patch("vitpe.data.storage.decode_array", wraps=decode_array) as spy:
        list(loader)
        next(iter(loader))
        list(loader)
    assert spy.call_count == num_decoded


@pytest.mark.slow
@pytest.mark.usefixtures("too_large_to_preload")
def test_a_run_resumes_with_less_memory(cli, train, photos):
    flags = ("--data.dataset", photos, "--data.batch_size", 4, "--trainer.max_epochs", 2)
    train(*flags, out="whole")
    train(*flags, "--trainer.max_time", "00:00:00:00")
    cli("train", "--resume", "run", "--trainer.max_time", "null", "--data.memory_gb", 0)
    assert_close(weights("run"), weights("whole"), atol=0, rtol=0)


# Workers


def test_preloaded_images_are_writeable_and_are_not_copied_to_spawned_workers(photos, monkeypatch):
    monkeypatch.setattr("vitpe.data.loader.WORKERS_ARE_FORKED", False)
    monkeypatch.setattr("vitpe.data.loader.default_workers", lambda device, num_batches: 1)
    earlier_children = child_processes()
    loader = train_loader(photos)
    assert len(list(loader)) == 3
    assert child_processes() <= earlier_children
    # torch warns of an array that is read-only, but only once in a process.
    assert all(pixels.flags.writeable for pixels in loader.batches.split.images.pixels)


def test_workers_outlast_an_epoch_and_start_again_after_one_that_is_left_early(photos):
    expected = read_epochs(train_loader(photos, size=16, memory_gb=0), 4)
    earlier_children = child_processes()
    loader = train_loader(photos, size=16, memory_gb=0, workers=1)
    assert_close(list(loader), expected[0])
    first_workers = child_processes() - earlier_children
    assert len(first_workers) == 1
    assert_close(list(loader), expected[1])
    assert child_processes() - earlier_children == first_workers

    assert_close(next(iter(loader)), expected[2][0])
    assert_close(list(loader), expected[3])

    del loader
    gc.collect()
    assert child_processes() <= earlier_children


@pytest.mark.skipif(not hasattr(psutil.Process, "num_fds"), reason="counts file descriptors")
def test_passes_with_pinned_memory_leak_no_file_descriptor(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    # Adding one shows that a tensor was pinned.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: tensor + 1)
    dataset = [(torch.zeros(1),)]
    fd_counts = []
    for _ in range(6):
        (batch,) = workers.load_batches(dataset, keys=[0], workers=2, device=torch.device("cuda"))
        assert batch[0] == 1
        fd_counts.append(psutil.Process().num_fds())
    # A queue's feeder thread may not have closed its pipe yet.
    assert min(fd_counts[-2:]) <= fd_counts[0]


@pytest.fixture
def full_shared_memory(monkeypatch):
    """A limit on the size of a worker's files fails as a full /dev/shm does."""
    parent_pid = os.getpid()
    init_worker = workers._shield_from_signals

    def init_worker_with_limit(worker_id):
        assert os.getpid() != parent_pid
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        init_worker(worker_id)

    monkeypatch.setattr(workers, "_shield_from_signals", init_worker_with_limit)


@pytest.mark.usefixtures("full_shared_memory")
def test_training_with_too_little_shared_memory_says_how_to_get_more(train):
    message = train("--data.workers", 1, "--data.memory_gb", 0, status=2).err
    assert "--shm-size" in message
    assert "Traceback" not in message
    assert not Path("run/config.yaml").exists()


@pytest.mark.usefixtures("full_shared_memory")
def test_scoring_with_too_little_shared_memory_says_how_to_get_more(cli, trained):
    message = cli.refusal("eval", trained, "--data.workers", 1, "--methods", "timm")
    assert "--shm-size" in message
    assert "Traceback" not in message


# Ranks


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 7))
def test_the_ranks_score_each_image_once_and_get_as_many_batches_each(num_images, world_size, batch_size):
    # An image's label is its index.
    indices = np.arange(num_images)
    split = Split("val", ImageArray(noise(num_images, side=2)), indices)
    batches = []
    lengths = set()
    for rank in range(world_size):
        placement = partial(Placement, rank, world_size, torch.device("cpu"))
        context = LoaderContext(classes=(), config=DataConfig(batch_size=batch_size), placement=placement)
        loader = EvalLoader(split, indices, EvalTransform((2, 2), RAW), context)
        rank_batches = [labels.tolist() for _, labels in loader]
        assert len(rank_batches) == len(loader)
        batches += rank_batches
        lengths.add(len(loader))

    assert len(lengths) == 1
    assert sorted(index for batch in batches for index in batch) == indices.tolist()
    assert max(map(len, batches)) <= batch_size
    if num_images >= world_size and batch_size > 1:
        assert [] not in batches

"""Training batches from files: the crops, the cache of decoded images, and the workers."""

import gc
import io
import multiprocessing
import os
import resource
import shutil
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.testing import assert_close
from vitpe.data.images import source
from vitpe.data.loading import loaders, memory, workers

import vitpe
from tests.support.builders import RAW, weights
from vitpe.data.config import AugmentConfig
from vitpe.data.decode import UnreadableImage, decode_array, decode_image
from vitpe.data.resize import resized_crop
from vitpe.data.sampler import BatchPlan
from vitpe.data.split import Split
from vitpe.data.train_batches import TrainBatches
from vitpe.preprocessing import Decoding
from vitpe.utils import host


def photo(width, height, seed=0, cell=8):
    coarse = np.random.default_rng(seed).integers(256, size=(height // cell, width // cell, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Twelve training JPEGs, each of its own shape."""
    root = tmp_path_factory.mktemp("data") / "photos"
    for number in range(14):
        path = root / ("train" if number < 12 else "val") / "ab"[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        photo(120 + 8 * number, 150, seed=number).save(path)
    return root


@pytest.fixture
def too_large_to_preload(monkeypatch):
    monkeypatch.setattr(memory, "_PRELOAD_BYTES", 0)
    monkeypatch.setattr(host, "memory", lambda: 17 * host.GB)
    monkeypatch.setattr(host, "is_short_of_memory", lambda: False)


def epochs(loader, count):
    return [list(loader) for _ in range(count)]


@given(
    corner=st.tuples(st.integers(0, 60), st.integers(0, 60)),
    sides=st.tuples(st.integers(64, 140), st.integers(64, 100)),
    size=st.tuples(st.integers(1, 150), st.integers(2, 150)),
    kernel=st.sampled_from(["bicubic", "bilinear"]),
)
def test_a_large_crop_is_pillows_in_any_number_of_channels(corner, sides, size, kernel):
    image = photo(200, 160)
    box = np.array([*corner, *sides]) / (200, 160, 200, 160)
    cut = image.crop((*corner, corner[0] + sides[0], corner[1] + sides[1]))
    expected = np.asarray(cut.resize(size[::-1], Image.Resampling[kernel.upper()]), int)
    for channels in ([0], [0, 1, 2], [0, 1, 2, 0, 1]):
        found = resized_crop(np.asarray(image).take(channels, axis=2), box, size, kernel)
        assert np.abs(found - expected[..., channels]).max() <= 2


def test_a_crop_that_is_one_pixel_wide_is_pillows_too():
    image = photo(80, 80)
    found = resized_crop(np.array(image), np.array([0, 0, 1, 1]), (6, 1), "bicubic")
    assert np.array_equal(found, image.resize((1, 6), Image.Resampling.BICUBIC))


@given(
    size=st.tuples(st.integers(8, 70), st.integers(8, 70)),
    mode=st.sampled_from(["RGB", "L", "CMYK"]),
    options=st.fixed_dictionaries({"progressive": st.booleans(), "subsampling": st.integers(0, 2)}),
    orientation=st.sampled_from([1, 1, 1, 3, 6]),
    channels=st.sampled_from([3, 3, 1]),
)
def test_training_and_scoring_decode_a_jpeg_to_the_same_pixels(size, mode, options, orientation, channels):
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = io.BytesIO()
    photo(*size).convert(mode).save(file, "JPEG", exif=exif, **options)
    expected = ImageOps.exif_transpose(Image.open(file)).convert("RGB").convert("RGB" if channels == 3 else "L")
    found = decode_array(file.getvalue(), Decoding(channels), "a.jpg")
    assert np.abs(found - np.atleast_3d(np.asarray(expected, int))).max() <= 1


def test_a_jpeg_is_unreadable_for_training_exactly_when_it_is_for_scoring():
    photo(64, 64).save("a.jpg")
    whole = Path("a.jpg").read_bytes()
    for content in (b"", whole[:20], whole[: len(whole) // 2]):
        with pytest.raises(UnreadableImage, match=r"^a\.jpg: "):
            decode_array(content, Decoding(), "a.jpg")
    # libjpeg warns of these stray bytes, and Pillow reads on.
    padded = whole.replace(b"\xff\xda", b"\0\0\xff\xda")
    assert np.array_equal(decode_array(padded, Decoding(), "a.jpg"), decode_image("a.jpg"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_file_is_decoded_small_and_upright(name, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    photo(1280, 640, cell=128).save(name, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(name))
    for min_side in (30, 100, 321):
        small = Image.fromarray(decode_array(Path(name).read_bytes(), Decoding(), name, min_side))
        assert min_side <= min(small.size) < 2 * min_side
        assert np.abs(np.asarray(small, int) - np.asarray(upright.resize(small.size))).mean() < 4


def test_shrinking_a_file_costs_its_smallest_crops_no_detail():
    photo(1600, 1200, cell=16).save("a.jpg", quality=95)
    split = Split.from_files("train", ".", ["a.jpg"], [0])
    config = AugmentConfig(crop_scale=0.08)
    plan = BatchPlan(np.zeros(20, int), (64, 64), seed=0)
    shrinking = TrainBatches(split, config, RAW, 1, sizes=[(64, 64)])
    whole = TrainBatches(split, config, RAW, 1)
    assert split.images.open_array(0, Decoding(), shrinking.min_side).shape == (300, 400, 3)
    sharpness = [batches[plan].images.float().diff(dim=1).abs().mean().item() for batches in (shrinking, whole)]
    assert sharpness[0] == pytest.approx(sharpness[1], rel=0.05)


@pytest.mark.parametrize("count", [0, 2])
def test_later_epochs_read_no_file_and_get_the_files_pixels(count, photos, too_large_to_preload):
    expected = epochs(vitpe.ImageDataModule(photos, 72, 4, memory_gb=0).train_dataloader(), 4)
    shutil.copytree(photos, "set")
    loader = vitpe.ImageDataModule("set", 72, 4, workers=count).train_dataloader()
    first = epochs(loader, 1)
    shutil.rmtree("set/train")
    assert_close(first + epochs(loader, 3), expected, atol=0, rtol=0)


@pytest.mark.parametrize("count", [0, 2])
def test_a_cache_that_holds_some_of_the_images_changes_no_batch(count, photos, too_large_to_preload):
    found, expected = (
        epochs(vitpe.ImageDataModule(photos, 72, 4, memory_gb=room, workers=count).train_dataloader(), 3)
        for room in (300_000 / host.GB, 0)
    )
    assert_close(found, expected, atol=0, rtol=0)


def test_the_cache_stops_at_its_capacity():
    cache = memory.ImageCache(num_images=4, capacity=2 * 16 * 8 * 3, workers=0)
    images = [np.array(photo(*size)) for size in ((16, 8), (16, 16), (8, 8), (16, 8))]
    for index, image in enumerate(images):
        cache.add(index, image)
    assert_close([cache.get(index) for index in range(4)], [images[0], None, images[2], None])


@pytest.mark.parametrize(("is_short", "decoded"), [(False, 12), (True, 32)])
def test_an_epoch_that_is_left_early_keeps_the_cache_unless_memory_is_short(
    is_short, decoded, photos, too_large_to_preload, monkeypatch
):
    loader = vitpe.ImageDataModule(photos, 72, 4).train_dataloader()
    calls = []
    monkeypatch.setattr(host, "is_short_of_memory", lambda: is_short)
    monkeypatch.setattr(source, "decode_array", lambda *args: calls.append(args) or decode_array(*args))
    list(loader)
    next(iter(loader))
    list(loader)
    assert len(calls) == decoded


def test_preloaded_photos_raise_no_warning_and_are_not_copied_to_spawned_workers(photos, monkeypatch):
    monkeypatch.setattr(loaders, "WORKERS_ARE_FORKED", False)
    monkeypatch.setattr(loaders, "default_workers", lambda device, num_batches: 1)
    others = set(multiprocessing.active_children())
    loader = vitpe.ImageDataModule(photos, 72, 4).train_dataloader()
    assert len(list(loader)) == 3 and set(multiprocessing.active_children()) <= others
    # torch warns of an array that is read-only, but only once in a process.
    assert all(pixels.flags.writeable for pixels in loader.batches.split.images.pixels)


def test_a_run_resumes_with_less_memory(cli, train, photos, too_large_to_preload):
    flags = ("--data.dataset", photos, "--data.batch_size", 4, "--trainer.max_epochs", 2)
    train(*flags, out="whole")
    train(*flags, "--trainer.max_time", "00:00:00:00")
    cli("train", "--resume", "run", "--trainer.max_time", "null", "--data.memory_gb", 0)
    assert_close(weights("run"), weights("whole"), atol=0, rtol=0)


def test_workers_outlast_an_epoch_and_start_again_after_one_that_is_left_early(photos):
    expected = epochs(vitpe.ImageDataModule(photos, 16, 4, memory_gb=0).train_dataloader(), 4)
    others = set(multiprocessing.active_children())
    loader = vitpe.ImageDataModule(photos, 16, 4, memory_gb=0, workers=1).train_dataloader()
    assert_close(list(loader), expected[0])
    running = set(multiprocessing.active_children()) - others
    assert_close(list(loader), expected[1])
    assert set(multiprocessing.active_children()) - others == running
    assert_close(next(iter(loader)), expected[2][0])
    assert_close(list(loader), expected[3])
    del loader
    gc.collect()
    assert set(multiprocessing.active_children()) <= others


@pytest.mark.skipif(not hasattr(psutil.Process, "num_fds"), reason="counts file descriptors")
def test_passes_with_pinned_memory_leak_no_file_descriptor(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *device: tensor + 1)
    counts = []
    for _ in range(6):
        ((pinned,),) = workers.load_batches([(torch.zeros(1),)], [0], 2, torch.device("cuda"))
        assert pinned == 1
        counts.append(psutil.Process().num_fds())
    # A queue's feeder thread may not have closed its pipe yet.
    assert min(counts[-2:]) <= counts[0]


@pytest.mark.parametrize("command", ["train", "eval"])
def test_too_little_shared_memory_is_an_error_that_names_the_cure(command, train, cli, trained, monkeypatch):
    # A limit on the size of a worker's files fails as a full /dev/shm does.
    parent = os.getpid()
    start = workers._outlast_signals

    def limit_files(worker):
        assert os.getpid() != parent
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        start(worker)

    monkeypatch.setattr(workers, "_outlast_signals", limit_files)
    if command == "train":
        message = train("--data.workers", 1, "--data.memory_gb", 0, status=2).err
        assert not Path("run/config.yaml").exists()
    else:
        message = cli.refusal("eval", trained, "--data.workers", 1, "--methods", "timm")
    assert "--shm-size" in message and "Traceback" not in message

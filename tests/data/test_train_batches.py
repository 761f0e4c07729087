"""Decoding and cropping files for training, which has a faster path than scoring does. Pillow is the oracle."""

import io
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from tests.support.builders import RAW
from vitpe.data.config import AugmentConfig
from vitpe.data.decode import UnreadableImage, decode_array, decode_image
from vitpe.data.resize import resized_crop
from vitpe.data.sampler import BatchPlan
from vitpe.data.split import Split
from vitpe.data.train_batches import TrainBatches
from vitpe.preprocessing import Decoding


def smooth_image(width, height, cell=8):
    """Return random colours that blend into each other, `cell` pixels apart."""
    coarse = np.random.default_rng(0).integers(256, size=(height // cell, width // cell, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def exif_with(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@given(
    left=st.integers(0, 60),
    top=st.integers(0, 60),
    width=st.integers(64, 140),
    height=st.integers(64, 100),
    size=st.tuples(st.integers(1, 150), st.integers(2, 150)),
    interpolation=st.sampled_from(["bicubic", "bilinear"]),
)
def test_a_large_crop_matches_pillows_in_any_number_of_channels(left, top, width, height, size, interpolation):
    image = smooth_image(200, 160)
    box = np.array([left / image.width, top / image.height, width / image.width, height / image.height])
    crop = image.crop((left, top, left + width, top + height))
    expected = np.asarray(crop.resize(size[::-1], Image.Resampling[interpolation.upper()]), int)
    for channels in ([0], [0, 1, 2], [0, 1, 2, 0, 1]):
        pixels = resized_crop(np.asarray(image).take(channels, axis=2), box, size, interpolation)
        assert np.abs(pixels - expected[..., channels]).max() <= 2


def test_a_crop_that_is_one_pixel_wide_matches_pillows():
    image = smooth_image(80, 80)
    pixels = resized_crop(np.array(image), np.array([0, 0, 1, 1]), (6, 1), "bicubic")
    assert np.array_equal(pixels, image.resize((1, 6), Image.Resampling.BICUBIC))


@given(
    size=st.tuples(st.integers(8, 70), st.integers(8, 70)),
    mode=st.sampled_from(["RGB", "L", "CMYK"]),
    options=st.fixed_dictionaries({"progressive": st.booleans(), "subsampling": st.integers(0, 2)}),
    orientation=st.sampled_from([1, 1, 1, 3, 6]),
    channels=st.sampled_from([3, 3, 1]),
)
def test_training_and_scoring_decode_a_jpeg_to_the_same_pixels(size, mode, options, orientation, channels):
    file = io.BytesIO()
    smooth_image(*size).convert(mode).save(file, "JPEG", exif=exif_with(orientation), **options)
    expected = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    if channels == 1:
        expected = expected.convert("L")
    pixels = decode_array(file.getvalue(), Decoding(channels), "a.jpg")
    assert np.abs(pixels - np.atleast_3d(np.asarray(expected, int))).max() <= 1


def test_a_jpeg_is_unreadable_for_training_exactly_when_it_is_for_scoring():
    smooth_image(64, 64).save("a.jpg")
    content = Path("a.jpg").read_bytes()
    for length in (0, 20, len(content) // 2):
        with pytest.raises(UnreadableImage, match=r"^a\.jpg: "):
            decode_array(content[:length], Decoding(), "a.jpg")

    # libjpeg warns of stray bytes before a marker, and Pillow reads on.
    start_of_scan = b"\xff\xda"
    padded = content.replace(start_of_scan, b"\0\0" + start_of_scan)
    assert np.array_equal(decode_array(padded, Decoding(), "a.jpg"), decode_image("a.jpg"))


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_file_is_decoded_small_and_upright(name, orientation):
    smooth_image(1280, 640, cell=128).save(name, exif=exif_with(orientation), compress_level=1)
    upright = ImageOps.exif_transpose(Image.open(name))
    for min_side in (30, 100, 321):
        small = Image.fromarray(decode_array(Path(name).read_bytes(), Decoding(), name, min_side))
        assert min_side <= min(small.size) < 2 * min_side
        assert np.abs(np.asarray(small, int) - np.asarray(upright.resize(small.size))).mean() < 4


def test_shrinking_a_file_costs_its_smallest_crops_no_detail():
    smooth_image(1600, 1200, cell=16).save("a.jpg", quality=95)
    split = Split.from_files("train", ".", ["a.jpg"], [0])
    config = AugmentConfig(crop_scale=0.08)
    shrunk = TrainBatches(split, config, RAW, num_classes=1, sizes=[(64, 64)])
    full_size = TrainBatches(split, config, RAW, num_classes=1)
    assert split.images.open_array(0, Decoding(), shrunk.min_side).shape == (300, 400, 3)

    def sharpness(batches):
        images = batches[BatchPlan(np.zeros(20, int), (64, 64), seed=0)].images
        return images.float().diff(dim=1).abs().mean().item()

    assert sharpness(shrunk) == pytest.approx(sharpness(full_size), rel=0.05)

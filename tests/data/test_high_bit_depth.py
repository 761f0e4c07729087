"""Decoding TIFFs and PNGs of more than 8 bits, or of many channels."""

from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile

from vitpe.data.decode import UnreadableImage, decode_image
from vitpe.data.high_bit_depth import read_tiff
from vitpe.preprocessing import Decoding

PIXELS = np.random.default_rng(0).integers(256, size=(20, 24, 13), dtype=np.uint8)
RGB = PIXELS[..., :3]
GRAY = PIXELS[..., 0]
# For each bit depth: PIXELS as such a file holds them, and the value range that gives them back.
BIT_DEPTHS = {
    "8": (PIXELS, None),
    "12": ((PIXELS / 255 * 4095).round().astype(np.uint16), (0, 4095)),
    "float": ((PIXELS / 51 - 2).astype(np.float32), (-2, 3)),
}


def to_16_bits(pixels):
    return pixels.astype(np.uint16) * 257


def channels_first(pixels):
    return np.moveaxis(pixels, 2, 0)


def write_png(path, pixels):
    Path(path).write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


WRITERS = {
    "png": write_png,
    "tif": tifffile.imwrite,
    "lzw.tif": lambda path, pixels: tifffile.imwrite(
        path, pixels, compression="lzw", photometric="minisblack", planarconfig="contig", metadata=None
    ),
    "planar.tif": lambda path, pixels: tifffile.imwrite(
        path, channels_first(pixels), photometric="minisblack", planarconfig="separate", metadata=None
    ),
    "pages.tif": lambda path, pixels: tifffile.imwrite(path, channels_first(pixels), photometric="minisblack"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("channels", [1, 3, 4, 13])
@pytest.mark.parametrize("layout", WRITERS)
@pytest.mark.parametrize("bit_depth", BIT_DEPTHS)
def test_any_bit_depth_and_layout_gives_the_8_bit_pixels(bit_depth, layout, channels):
    if layout == "png" and (bit_depth == "float" or channels > 4):
        pytest.skip("a PNG has at most four channels, of integers")
    if layout in ("lzw.tif", "planar.tif") and channels == 1:
        pytest.skip("one channel has no planar configuration")
    values, value_range = BIT_DEPTHS[bit_depth]
    path = f"a.{layout}"
    WRITERS[layout](path, values[..., :channels])

    decoded = np.array(decode_image(path, Decoding(channels, value_range)))
    assert np.array_equal(decoded.round(), PIXELS[..., :channels])
    if channels == 13:
        with pytest.raises(UnreadableImage, match="13 channels"):
            decode_image(path, Decoding(3, value_range))


def test_float_color_and_full_16_bit_color_need_no_range():
    tifffile.imwrite("a.tif", (RGB / 255).astype(np.float32), photometric="rgb")
    write_png("a.png", to_16_bits(RGB))
    assert np.array_equal(decode_image("a.tif"), RGB)
    assert np.array_equal(decode_image("a.png"), RGB)


@pytest.mark.parametrize(
    ("values", "options", "value_range", "expected"),
    [
        (channels_first(to_16_bits(RGB)), {"photometric": "rgb", "planarconfig": "separate"}, None, RGB),
        (channels_first(RGB), {"imagej": True, "metadata": {"axes": "CYX"}}, None, RGB),
        (
            channels_first(to_16_bits(RGB)),
            {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
            None,
            RGB,
        ),
        (GRAY.astype(np.int16) * 8 - 1024, {"byteorder": ">", "compression": "zlib"}, (-1024, 1016), GRAY),
        ((GRAY - 128.0).astype(np.int8), {}, (-128, 127), GRAY),
        (to_16_bits(GRAY), {"photometric": "miniswhite"}, None, 255 - GRAY),
        (to_16_bits(np.dstack([RGB, np.full_like(GRAY, 255)])), {"photometric": "rgb"}, None, RGB),
    ],
    ids=["planar", "imagej", "ome", "big-endian", "signed", "inverted", "opaque"],
)
def test_a_tiff_that_pillow_misreads_is_read_right(values, options, value_range, expected):
    tifffile.imwrite("a.tif", values, **{"metadata": None} | options)
    decoded = np.array(decode_image("a.tif", Decoding(3, value_range)))
    assert np.array_equal(decoded.round(), np.broadcast_to(np.atleast_3d(expected), RGB.shape))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_16_bit_tiff_is_oriented_as_pillow_orients_an_8_bit_one(orientation):
    options = {"photometric": "rgb", "extratags": [(274, "H", 1, orientation)]}
    tifffile.imwrite("8.tif", RGB, **options)
    tifffile.imwrite("16.tif", to_16_bits(RGB), **options)
    assert np.array_equal(decode_image("16.tif"), decode_image("8.tif"))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_stack_of_slices_is_refused_and_a_preview_is_not(dtype):
    slices = channels_first(PIXELS[..., :10]).astype(dtype)
    tifffile.imwrite("stack.tif", slices, metadata=None)
    with pytest.raises(UnreadableImage, match="stack of 10 pages"):
        decode_image("stack.tif")

    with tifffile.TiffWriter("previewed.tif") as file:
        file.write(slices[0], metadata=None)
        file.write(slices[0, ::2, ::2], metadata=None, subfiletype=1)
    assert decode_image("previewed.tif").size == (24, 20)


@pytest.mark.parametrize("extra_sample", ["unspecified", "unassalpha"])
def test_a_fourth_channel_of_8_bits_is_not_dropped(extra_sample):
    tifffile.imwrite("a.tif", PIXELS[..., :4] // 2, photometric="rgb", extrasamples=[extra_sample], metadata=None)
    with pytest.raises(UnreadableImage, match="4 channels"):
        decode_image("a.tif")


def test_a_tiff_past_the_limit_is_refused_from_its_header(monkeypatch):
    tifffile.imwrite("a.tif", shape=(20_000, 20_000), dtype=np.uint16, metadata=None)
    monkeypatch.setattr(tifffile.TiffPageSeries, "asarray", None)
    with Path("a.tif").open("rb") as file, pytest.raises(ValueError, match="past the limit"):
        read_tiff(file, Decoding())

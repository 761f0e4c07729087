import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from vitpe.data.decode import UnreadableImage, decode_image

RED = (200, 30, 30)


def sideways_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return exif


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("a.jpg", "CMYK", {"quality": 98}),
        ("a.png", "P", {}),
        ("a.png", "RGBA", {}),
        ("a.webp", "RGB", {"lossless": True}),
        ("a.JPEG", "RGB", {"format": "PNG"}),
        ("a.tif", "RGB", {}),
        ("a.gif", "P", {}),
        ("a.bmp", "RGB", {}),
    ],
)
def test_every_common_format_gives_the_right_color(name, mode, options):
    Image.new("RGB", (8, 6), RED).convert(mode, palette=Image.Palette.ADAPTIVE).save(name, **options)
    pixels = np.array(decode_image(name))
    assert pixels.shape == (6, 8, 3)
    assert np.abs(pixels - np.array(RED)).max() <= 3


@pytest.mark.parametrize(
    ("name", "gray"), [("a.png", np.uint8(100)), ("a.png", np.uint16(25_700)), ("a.tif", np.float32(100 / 255))]
)
def test_gray_of_any_bit_depth_keeps_its_brightness(name, gray):
    Image.fromarray(np.full((4, 4), gray)).save(name)
    assert decode_image(name).getpixel((0, 0)) == (100, 100, 100)


def test_transparent_pixels_are_white():
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save("a.png")
    assert decode_image("a.png").getpixel((0, 0)) == (255, 255, 255)


def test_a_photo_taken_sideways_is_upright():
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    Image.fromarray(np.rot90(upright)).save("a.jpg", exif=sideways_exif(), quality=98)
    assert np.abs(np.array(decode_image("a.jpg")).astype(int) - upright).mean() < 3


def test_a_heif_photo_is_read_upright_or_the_extra_is_named(monkeypatch):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32] = (250, 20, 20)
    sideways = Image.fromarray(np.rot90(upright))
    pillow_heif.from_pillow(sideways).save("a.HEIC", quality=95, exif=sideways_exif().tobytes())
    assert np.abs(np.array(decode_image("a.HEIC")).astype(int) - upright).mean() < 4

    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImage, match=r'pip install "\.\[images]"'):
        decode_image("a.HEIC")


@pytest.mark.parametrize("fraction", [0, 0.5])
def test_a_truncated_file_is_named(fraction):
    Image.effect_noise((64, 64), 50).save("cut.jpg")
    content = Path("cut.jpg").read_bytes()
    Path("cut.jpg").write_bytes(content[: int(len(content) * fraction)])
    with pytest.raises(UnreadableImage, match=r"cut\.jpg"):
        decode_image("cut.jpg")


def test_an_image_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("vitpe.data.decode.MAX_PIXELS", 99)
    Image.new("L", (10, 10)).save("a.png")
    with pytest.raises(UnreadableImage, match="limit"):
        decode_image("a.png")

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vitpe.data.images import decode as decoding
from vitpe.data.images.decode import UnreadableImage, decode

RED = (200, 30, 30)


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
def test_every_usual_format_gives_the_right_colour(name, mode, options):
    Image.new("RGB", (8, 6), RED).convert(mode, palette=Image.Palette.ADAPTIVE).save(name, **options)
    pixels = np.array(decode(name))
    assert pixels.shape == (6, 8, 3)
    assert np.abs(pixels - np.array(RED)).max() <= 3


@pytest.mark.parametrize(
    ("name", "grey"), [("a.png", np.uint8(100)), ("a.png", np.uint16(25_700)), ("a.tif", np.float32(100 / 255))]
)
def test_grey_of_any_depth_keeps_its_brightness(name, grey):
    Image.fromarray(np.full((4, 4), grey)).save(name)
    assert decode(name).getpixel((0, 0)) == (100, 100, 100)


def test_clear_pixels_are_white():
    Image.new("RGBA", (4, 4), (0, 0, 0, 0)).save("a.png")
    assert decode("a.png").getpixel((0, 0)) == (255, 255, 255)


def test_a_photo_taken_sideways_is_upright():
    upright = np.zeros((32, 16, 3), np.uint8)
    upright[:16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save("a.jpg", exif=exif, quality=98)
    assert np.abs(np.array(decode("a.jpg")).astype(int) - upright).mean() < 3


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_cut_file_is_named(share):
    Image.effect_noise((64, 64), 50).save("cut.jpg")
    whole = Path("cut.jpg").read_bytes()
    Path("cut.jpg").write_bytes(whole[: int(len(whole) * share)])
    with pytest.raises(UnreadableImage, match=r"cut\.jpg"):
        decode("cut.jpg")


def test_an_image_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "MAX_PIXELS", 99)
    Image.new("L", (10, 10)).save("a.png")
    with pytest.raises(UnreadableImage, match="limit"):
        decode("a.png")

"""Images of more than 8 bits, of one channel or many, and from phones. Also what `check` finds."""

import json
import shutil
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import timm
import torch
from PIL import Image
from torch.testing import assert_close

import vitpe
from tests.support.builders import (
    NAME,
    TINY,
    assert_same_outputs,
    create_tiny,
    own_trainer,
    read_results,
    save_timm,
    tiny_timm,
    weights,
)
from vitpe.data.images.decode import UnreadableImage, decode
from vitpe.data.images.deep import read_tiff
from vitpe.preprocessing import Decoding
from vitpe.sizes import MAX_PIXELS

PIXELS = np.random.default_rng(0).integers(256, size=(20, 24, 13), dtype=np.uint8)


def twelve_bits(pixels):
    return (pixels / 255 * 4095).round().astype(np.uint16)


def write_png(path, pixels):
    Path(path).write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


WRITERS = {
    "png": write_png,
    "tif": lambda path, pixels: tifffile.imwrite(path, pixels),
    "lzw.tif": lambda path, pixels: tifffile.imwrite(
        path, pixels, compression="lzw", photometric="minisblack", planarconfig="contig", metadata=None
    ),
    "planar.tif": lambda path, pixels: tifffile.imwrite(
        path, np.moveaxis(pixels, 2, 0), photometric="minisblack", planarconfig="separate", metadata=None
    ),
    "pages.tif": lambda path, pixels: tifffile.imwrite(path, np.moveaxis(pixels, 2, 0), photometric="minisblack"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("channels", [1, 3, 4, 13])
@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("depth", ["8", "12", "float"])
def test_any_depth_and_layout_gives_the_8_bit_pixels(depth, kind, channels):
    if (kind == "png" and (depth == "float" or channels > 4)) or (channels == 1 and kind in ("lzw.tif", "planar.tif")):
        pytest.skip("no such file")
    pixels = PIXELS[..., :channels]
    values, ends = {
        "8": (pixels, None),
        "12": (twelve_bits(pixels), (0, 4095)),
        "float": ((pixels / 51 - 2).astype(np.float32), (-2, 3)),
    }[depth]
    WRITERS[kind](f"a.{kind}", values)
    assert np.array_equal(np.array(decode(f"a.{kind}", Decoding(channels, ends))).round(), pixels)
    if channels == 13:
        with pytest.raises(UnreadableImage, match="13 channels"):
            decode(f"a.{kind}", Decoding(3, ends))


def test_float_colour_and_full_16_bit_colour_need_no_range():
    tifffile.imwrite("a.tif", (PIXELS[..., :3] / 255).astype(np.float32), photometric="rgb")
    write_png("a.png", PIXELS[..., :3].astype(np.uint16) * 257)
    assert np.array_equal(decode("a.tif"), PIXELS[..., :3]) and np.array_equal(decode("a.png"), PIXELS[..., :3])


FULL, SIGNED = PIXELS.astype(np.uint16) * 257, PIXELS[..., 0].astype(np.int16) * 8 - 1024


@pytest.mark.parametrize(
    ("values", "options", "ends", "expected"),
    [
        (np.moveaxis(FULL[..., :3], 2, 0), {"photometric": "rgb", "planarconfig": "separate"}, None, PIXELS[..., :3]),
        (np.moveaxis(PIXELS[..., :3], 2, 0), {"imagej": True, "metadata": {"axes": "CYX"}}, None, PIXELS[..., :3]),
        (
            np.moveaxis(FULL[..., :3], 2, 0),
            {"ome": True, "photometric": "minisblack", "metadata": {"axes": "CYX"}},
            None,
            PIXELS[..., :3],
        ),
        (SIGNED, {"byteorder": ">", "compression": "zlib"}, (-1024, 1016), PIXELS[..., :1]),
        ((PIXELS[..., 0] - 128.0).astype(np.int8), {}, (-128, 127), PIXELS[..., :1]),
        (FULL[..., 0], {"photometric": "miniswhite"}, None, 255 - PIXELS[..., :1]),
        (np.dstack([FULL[..., :3], FULL[..., 0] * 0 + 65535]), {"photometric": "rgb"}, None, PIXELS[..., :3]),
    ],
)
def test_tiffs_that_pillow_misreads(values, options, ends, expected):
    tifffile.imwrite("a.tif", values, **{"metadata": None} | options)
    assert np.array_equal(np.array(decode("a.tif", Decoding(3, ends))).round(), np.broadcast_to(expected, (20, 24, 3)))


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_as_pillow_turns_a_plain_one(orientation):
    for name, values in (("a.tif", PIXELS), ("b.tif", FULL)):
        tifffile.imwrite(name, values[..., :3], photometric="rgb", extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(decode("b.tif"), decode("a.tif"))


def test_neither_a_hot_pixel_nor_a_fourth_band_hides_12_bits(cli):
    values = twelve_bits(PIXELS[..., :4])
    values[0, 0, 0] = 65535
    for folder, write in (
        ("grey", lambda path: write_png(path, values[..., 0])),
        ("bands", lambda path: tifffile.imwrite(path, values, photometric="rgb")),
    ):
        Path(folder).mkdir()
        write(f"{folder}/a.png")
        assert "--data.value_range '[0,4095]'" in cli.attempt("check", folder).out
    assert "--data.channels 4" in cli.attempt("check", "bands").out


def test_a_phones_photo_is_read_upright_or_the_extra_is_named(monkeypatch):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:32] = (250, 20, 20)
    sideways, exif = Image.fromarray(np.rot90(upright)), Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(sideways).save("a.HEIC", quality=95, exif=exif.tobytes())
    assert np.abs(np.array(decode("a.HEIC")).astype(int) - upright).mean() < 4
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(UnreadableImage, match=r"vitpe\[images]"):
        decode("a.HEIC")


def converted(stripes, change, ending, write):
    for file in stripes.glob("*/*/*"):
        path = Path("set", file.relative_to(stripes)).with_suffix(ending)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, change(np.array(Image.open(file))))
    return "set"


def test_12_bits_ask_for_their_range_and_then_score_as_the_8_bit_copy(cli, train, stripes, trained):
    deep = ("--data.dataset", converted(stripes, twelve_bits, ".png", write_png))
    cure = "--data.value_range '[0,4095]'"
    assert cure in train(*deep, status=2).err and cure in cli("check", "set").out
    assert cure in cli.refusal("eval", trained, *deep) and cure in cli.refusal("predict", trained, "set/val/down")
    train(*deep, "--data.value_range", "[0,4095]")
    train(out="plain")
    assert_close(weights("run"), weights("plain"), rtol=0, atol=2e-3)
    cli("export", "run", "--out", "exported")
    assert json.loads(Path("exported/config.json").read_text())["vitpe"]["value_range"] == [0, 4095]
    assert vitpe.evaluate("exported", "set", sizes=16, methods="timm").native.loss == pytest.approx(
        read_results("plain")["native"]["loss"], rel=1e-3
    )
    assert "clipped" in " ".join(vitpe.evaluate("exported", {"value_range": [0, 255]}, sizes=16, methods="timm").notes)


def test_a_full_range_is_recorded_so_that_one_dark_image_can_be_classified(cli, train, stripes):
    train(
        "--data.dataset", converted(stripes, lambda pixels: pixels[..., 0].astype(np.uint16) * 257, ".png", write_png)
    )
    write_png("dark.png", np.full((16, 16), 900, np.uint16))
    assert (
        vitpe.load("run").preprocessing.value_range == (0, 65535)
        and "dark.png" in cli("predict", "run", "dark.png").out
    )


@pytest.mark.parametrize("channels", [1, 5])
def test_other_channels_go_through_training_transfer_and_export(cli, train, trained, stripes, channels):
    deep = (
        "--data.dataset",
        converted(
            stripes,
            lambda pixels: (np.tile(pixels, 2)[..., :channels] / 255).astype(np.float32),
            ".tif",
            tifffile.imwrite,
        ),
    )
    if channels == 5:
        assert "--data.channels 5" in train(*deep, status=2).err
    flags = (*deep, "--data.channels", channels, "--augment.policy", "rand", "--data.crop_mode", "border")
    train(*flags, "--data.memory_gb", 0, "--data.cache", "cache")
    assert (
        "the first kernel"
        in cli("finetune", trained, *flags, "--size", 24, "--sweep.sizes", "[24]", "--out", "tuned").err
    )
    assert read_results("tuned")["native"]["top1"] > 60
    small = vitpe.adapt("tuned", size=12, steps=2)
    stock = timm.create_model(f"local-dir:{vitpe.export(small, 'small')}", pretrained=True).eval()
    images = torch.randn(2, channels, 12, 12)
    for other in (stock, vitpe.load("small")):
        assert_same_outputs(other(images), small(images))
    assert len(timm.data.resolve_model_data_config(stock)["mean"]) == channels
    cli("inspect", "run")
    assert "takes" in cli.refusal("eval", "run", "--data.channels", 3)


@pytest.mark.parametrize("channels", [1, 4])
def test_timms_models_of_other_channels_load_and_are_made_as_in_timm(channels):
    stock, images = tiny_timm(in_chans=channels), torch.randn(2, channels, 16, 16)
    torch.save(stock.state_dict(), "a.pth")
    save_timm(stock, "folder", model_args=TINY | {"img_size": 16, "in_chans": channels})
    for model in (vitpe.load("folder"), vitpe.load("a.pth", name=NAME, args=TINY | {"in_chans": channels})):
        assert_same_outputs(model(images), stock(images))
    save_timm(
        tiny_timm(pretrained_cfg_overlay={"input_size": (3, 16, 16)}), "colour", model_args=TINY | {"img_size": 16}
    )
    theirs = timm.create_model("local-dir:colour", pretrained=True, in_chans=channels).eval()
    assert_same_outputs(vitpe.create_model("colour", True, in_chans=channels).eval()(images), theirs(images))


def test_a_datamodule_serves_a_grey_model_grey_images():
    module, data = (
        vitpe.Classifier(create_tiny(in_chans=1, num_classes=10)),
        vitpe.ImageDataModule("fashion_sample", limit_train=20, limit_val=10),
    )
    own_trainer().fit(module, data)
    assert next(iter(data.train_dataloader()))[0].shape == (20, 1, 16, 16)


def test_check_and_train_find_what_spoils_a_score(cli, train, stripes):
    assert "Warning" not in cli("check", stripes).out
    shutil.copytree(stripes, "set")
    for number in range(3):
        shutil.copy(f"set/train/down/{number}.png", f"set/val/down/copy{number}.png")
    Image.open("set/train/down/5.png").save("set/val/down/again.bmp")
    shutil.copy("set/train/plain/0.png", "set/train/across/stray.png")
    printed = cli("check", "set").out
    assert "4 held-out images are among the training images" in printed and "again.bmp is " in printed
    assert "1 images each stand under more than one label" in printed and "stray.png (across)" in printed
    assert "4 of the 64 images of 'val' that are among the training images" in train("--data.dataset", "set").err
    assert "among the training images" in Path("run/report.html").read_text()


def write_close_values(levels):
    """Two classes of 16-bit images that rounding to 8 bits would make equal."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 10)):
        for level in levels:
            Path("set", split, str(level)).mkdir(parents=True)
            for index in range(count):
                write_png(f"set/{split}/{level}/{index}.png", rng.normal(level, 8, (16, 16)).astype(np.uint16))


def test_classes_that_differ_by_less_than_an_8_bit_level_are_told_apart(cli, train):
    write_close_values((29_980, 30_160))
    assert "Warning" not in cli("check", "set").out
    train("--data.dataset", "set", "--trainer.max_epochs", 6)
    assert read_results("run")["native"]["top1"] == 100


@pytest.mark.parametrize("keys", [{}, {"memory_gb": 0}, {"memory_gb": 1e-5}, {"memory_gb": 0, "cache": "cache"}])
def test_a_value_range_keeps_every_level_on_each_path_to_the_model(keys):
    write_close_values((29_980, 30_160))
    raw = {"channels": 1, "mean": [0], "std": [1], "value_range": [0, 65_535]}
    data = vitpe.ImageDataModule("set", 8, **raw, **keys)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        for _ in range(2):
            images, labels = next(iter(loader))
            assert_close(65_535 * images.mean((1, 2, 3)), 29_980 + 180.0 * labels, atol=8, rtol=0)


def test_a_range_that_came_with_the_weights_does_not_clip_other_images(cli, train, stripes):
    write_close_values((29_980, 30_160))
    train("--data.dataset", "set")
    Path("set").rename("first")
    write_close_values((50_000, 60_000))
    Path("set").rename("other")
    for command in (("eval", "run", "--data.dataset"), ("finetune", "run", "--data.dataset"), ("predict", "run")):
        assert "--data.value_range" in cli.refusal(*command, "other")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_stack_of_slices_is_refused_and_a_preview_is_not(dtype):
    slices = np.moveaxis(PIXELS[..., :10], 2, 0).astype(dtype)
    tifffile.imwrite("stack.tif", slices, metadata=None)
    with pytest.raises(UnreadableImage, match="stack of 10 pages"):
        decode("stack.tif")
    with tifffile.TiffWriter("previewed.tif") as file:
        file.write(slices[0], metadata=None)
        file.write(slices[0, ::2, ::2], metadata=None, subfiletype=1)
    assert decode("previewed.tif").size == (24, 20)


@pytest.mark.parametrize("extra", ["unspecified", "unassalpha"])
def test_a_fourth_band_of_8_bits_is_not_dropped(extra):
    tifffile.imwrite("a.tif", PIXELS[..., :4] // 2, photometric="rgb", extrasamples=[extra], metadata=None)
    with pytest.raises(UnreadableImage, match="4 channels"):
        decode("a.tif")


def test_a_tiff_past_the_limit_is_refused_from_its_header(monkeypatch):
    tifffile.imwrite("a.tif", shape=(20_000, 20_000), dtype=np.uint16, metadata=None)
    monkeypatch.setattr(tifffile.TiffPageSeries, "asarray", None)
    with Path("a.tif").open("rb") as file, pytest.raises(ValueError, match="past the limit"):
        read_tiff(file, Decoding(), MAX_PIXELS)


def test_a_model_of_16_bits_does_not_score_a_set_of_12_until_told_their_range(cli, trained, stripes):
    cli("export", trained, "--data.value_range", "[0,65535]", "--out", "deep")
    data = ("--data.dataset", converted(stripes, twelve_bits, ".png", write_png), "--sizes", 16, "--methods", "timm")
    assert "nearly black" in cli.refusal("eval", "deep", *data)
    cli("eval", "deep", *data, "--data.value_range", "[0,4095]", "--out", "scored")
    assert read_results("scored")["native"]["top1"] > 80

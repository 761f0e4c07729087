"""Datasets of more than 8 bits, or of other than three channels, through training, scoring and export."""

import json
import logging
from pathlib import Path

import imagecodecs
import numpy as np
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

# Two 16-bit values that rounding to 8 bits would make equal.
CLOSE_LEVELS = (29_980, 30_160)


def to_12_bits(pixels):
    return (pixels / 255 * 4095).round().astype(np.uint16)


def write_png(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(imagecodecs.png_encode(np.ascontiguousarray(pixels)))


def write_converted(source, convert, suffix=".png", write=write_png):
    """Copy a dataset to set/, with each image's pixels converted."""
    for file in source.glob("*/*/*"):
        path = Path("set", file.relative_to(source)).with_suffix(suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        write(path, convert(np.array(Image.open(file))))


def write_gray_levels(folder, levels):
    """Write a class of noisy 16-bit images around each level."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 24), ("val", 10)):
        for level in levels:
            for index in range(count):
                write_png(f"{folder}/{split}/{level}/{index}.png", rng.normal(level, 8, (16, 16)).astype(np.uint16))


def test_neither_a_hot_pixel_nor_a_fourth_channel_hides_12_bits(cli):
    values = to_12_bits(np.random.default_rng(0).integers(256, size=(20, 24, 4), dtype=np.uint8))
    values[0, 0, 0] = 65535
    write_png("gray/a.png", values[..., 0])
    assert "--data.value_range '[0,4095]'" in cli.attempt("check", "gray").out

    Path("bands").mkdir()
    tifffile.imwrite("bands/a.png", values, photometric="rgb")
    printed = cli.attempt("check", "bands").out
    assert "--data.value_range '[0,4095]'" in printed
    assert "--data.channels 4" in printed


def test_12_bits_are_refused_without_their_range(cli, train, stripes, trained):
    write_converted(stripes, to_12_bits)
    hint = "--data.value_range '[0,4095]'"
    assert hint in train("--data.dataset", "set", status=2).err
    assert hint in cli("check", "set").out
    assert hint in cli.refusal("eval", trained, "--data.dataset", "set")
    assert hint in cli.refusal("predict", trained, "set/val/down")


def test_12_bits_with_their_range_train_and_score_as_the_8_bit_copy(cli, train, stripes):
    write_converted(stripes, to_12_bits)
    train("--data.dataset", "set", "--data.value_range", "[0,4095]")
    train(out="plain")
    assert_close(weights("run"), weights("plain"), rtol=0, atol=2e-3)

    cli("export", "run", "--out", "exported")
    assert json.loads(Path("exported/config.json").read_text())["vitpe"]["value_range"] == [0, 4095]
    results = vitpe.evaluate("exported", "set", sizes=16, methods="timm")
    assert results.native.loss == pytest.approx(read_results("plain")["native"]["loss"], rel=1e-3)
    results = vitpe.evaluate("exported", {"value_range": [0, 255]}, sizes=16, methods="timm")
    assert "clipped" in " ".join(results.notes)


def test_a_range_that_clips_is_logged_as_a_warning(caplog):
    write_gray_levels("set", CLOSE_LEVELS)
    with caplog.at_level(logging.WARNING, logger="vitpe"):
        vitpe.ImageDataModule("set", 8, value_range=[0, 255]).train_dataloader()
    (message,) = caplog.messages
    assert message.startswith("Warning: The values of 'train'")
    assert "clipped" in message


def test_a_full_range_is_recorded_so_that_one_dark_image_can_be_classified(cli, train, stripes):
    write_converted(stripes, lambda pixels: pixels[..., 0].astype(np.uint16) * 257)
    train("--data.dataset", "set")
    assert vitpe.load("run").preprocessing.value_range == (0, 65535)
    write_png("dark.png", np.full((16, 16), 900, np.uint16))
    assert "dark.png" in cli("predict", "run", "dark.png").out


def test_classes_that_differ_by_less_than_an_8_bit_level_are_told_apart(cli, train):
    write_gray_levels("set", CLOSE_LEVELS)
    assert "Warning" not in cli("check", "set").out
    train("--data.dataset", "set", "--trainer.max_epochs", 6)
    assert read_results("run")["native"]["top1"] == 100


@pytest.mark.parametrize("storage", [{}, {"memory_gb": 0}, {"memory_gb": 1e-5}, {"memory_gb": 0, "cache": "cache"}])
def test_a_value_range_keeps_every_level_on_each_path_to_the_model(storage):
    write_gray_levels("set", CLOSE_LEVELS)
    data = vitpe.ImageDataModule("set", 8, channels=1, mean=[0], std=[1], value_range=[0, 65_535], **storage)
    for loader in (data.train_dataloader(), data.val_dataloader()):
        for _ in range(2):
            images, labels = next(iter(loader))
            expected = torch.tensor(CLOSE_LEVELS).float()[labels]
            assert_close(65_535 * images.mean((1, 2, 3)), expected, atol=8, rtol=0)


def test_a_range_that_came_with_the_weights_does_not_clip_other_images(cli, train):
    write_gray_levels("set", CLOSE_LEVELS)
    train("--data.dataset", "set")
    write_gray_levels("other", (50_000, 60_000))
    assert "--data.value_range" in cli.refusal("eval", "run", "--data.dataset", "other")
    assert "--data.value_range" in cli.refusal("finetune", "run", "--data.dataset", "other")
    assert "--data.value_range" in cli.refusal("predict", "run", "other")


def test_a_model_of_16_bits_does_not_score_a_dataset_of_12_until_told_its_range(cli, trained, stripes):
    cli("export", trained, "--data.value_range", "[0,65535]", "--out", "exported")
    write_converted(stripes, to_12_bits)
    flags = ("--data.dataset", "set", "--sizes", 16, "--methods", "timm")
    assert "nearly black" in cli.refusal("eval", "exported", *flags)
    cli("eval", "exported", *flags, "--data.value_range", "[0,4095]", "--out", "scored")
    assert read_results("scored")["native"]["top1"] > 80


def write_float_channels(source, channels):
    def convert(pixels):
        return (np.tile(pixels, 2)[..., :channels] / 255).astype(np.float32)

    write_converted(source, convert, ".tif", tifffile.imwrite)


def test_five_channels_are_refused_until_they_are_stated(train, stripes):
    write_float_channels(stripes, 5)
    assert "--data.channels 5" in train("--data.dataset", "set", status=2).err
    data = vitpe.ImageDataModule("set", 12, 4, augment={"policy": "rand"}, channels=5, crop_mode="border")
    for loader in (data.train_dataloader(), data.val_dataloader()):
        images, _ = next(iter(loader))
        assert images.shape == (4, 5, 12, 12)


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 5])
def test_other_channels_go_through_training_adaptation_and_export(cli, train, trained, stripes, channels):
    write_float_channels(stripes, channels)
    flags = ("--data.dataset", "set", "--data.channels", channels)
    flags += ("--augment.policy", "rand", "--data.crop_mode", "border")
    train(*flags, "--data.memory_gb", 0, "--data.cache", "cache")
    outcome = cli("finetune", trained, *flags, "--size", 24, "--sweep.sizes", "[24]", "--out", "tuned")
    assert "the first kernel" in outcome.err
    assert read_results("tuned")["native"]["top1"] > 60

    small = vitpe.adapt("tuned", size=12, steps=2)
    timm_model = timm.create_model(f"local-dir:{vitpe.export(small, 'small')}", pretrained=True).eval()
    images = torch.randn(2, channels, 12, 12)
    for exported in (timm_model, vitpe.load("small")):
        assert_same_outputs(exported(images), small(images))
    assert len(timm.data.resolve_model_data_config(timm_model)["mean"]) == channels
    cli("inspect", "run")
    assert "takes" in cli.refusal("eval", "run", "--data.channels", 3)


@pytest.mark.parametrize("channels", [1, 4])
def test_timm_models_of_other_channels_load_and_are_created_as_in_timm(channels):
    images = torch.randn(2, channels, 16, 16)
    timm_model = tiny_timm(in_chans=channels)
    torch.save(timm_model.state_dict(), "a.pth")
    save_timm(timm_model, "folder", model_args=TINY | {"img_size": 16, "in_chans": channels})
    for model in (vitpe.load("folder"), vitpe.load("a.pth", name=NAME, args=TINY | {"in_chans": channels})):
        assert_same_outputs(model(images), timm_model(images))

    rgb_model = tiny_timm(pretrained_cfg_overlay={"input_size": (3, 16, 16)})
    save_timm(rgb_model, "rgb", model_args=TINY | {"img_size": 16})
    expected = timm.create_model("local-dir:rgb", pretrained=True, in_chans=channels).eval()
    model = vitpe.create_model("rgb", pretrained=True, in_chans=channels).eval()
    assert_same_outputs(model(images), expected(images))


def test_a_datamodule_serves_a_gray_model_gray_images():
    module = vitpe.Classifier(create_tiny(in_chans=1, num_classes=10))
    data = vitpe.ImageDataModule("fashion_sample", limit_train=20, limit_val=10)
    own_trainer().fit(module, data)
    images, _ = next(iter(data.train_dataloader()))
    assert images.shape == (20, 1, 16, 16)

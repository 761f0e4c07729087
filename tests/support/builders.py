"""Tiny models and datasets, readers of what a job writes, and assertions that many tests share."""

import csv
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import strategies as st
from lightning import Trainer
from PIL import Image

import vitpe
from vitpe.data.eval_batches import EvalTransform, read_all_images
from vitpe.data.split import Split
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT
from vitpe.preprocessing import Preprocessing

# The tests' model is timm's NAME, made small by the arguments in TINY.
NAME = "vit_tiny_patch16_224"
TINY = {"patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}

# Flags that train that model at size 16, and score it at that size alone.
TINY_FLAGS = ["--model.name", NAME, "--model.args", json.dumps(TINY), "--size", 16, "--data.batch_size", 16]
TINY_FLAGS += ["--sweep.sizes", "[16]", "--sweep.methods", "[timm]", "--augment.flip", 0]

# Flags for every augmentation and regulariser, with a batch size that leaves each epoch of `stripes` a batch of one.
EVERYTHING = ["--augment.policy", "rand", "--augment.mixup", 0.8, "--augment.cutmix", 1, "--augment.erase", 0.3]
EVERYTHING += ["--model.drop_path", 0.2, "--optim.ema_decay", 0.99, "--data.batch_size", 19]
EVERYTHING += ["--augment.patch_drop", 0.2, "--augment.blur", 0.3]

NO_AUGMENTATION = ["--augment.crop_scale", 1, "--augment.crop_ratio", 1, "--data.crop_mode", "squash"]

# Preprocessing that only scales pixels to [0, 1].
RAW = Preprocessing(mean=(0, 0, 0), std=(1, 1, 1))
# The model settings of each relative position scheme.
RELATIVE = [{"relative": "rope"}, {"relative": "rope", "rope": "mixed"}, {"relative": "alibi"}, {"relative": "bias"}]
# A hypothesis strategy for the rows and columns of a grid of patches.
grids = st.tuples(st.integers(1, 6), st.integers(1, 6))


def slow(*values, **options):
    """Return a case for `pytest.mark.parametrize` that is left out of the default run."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


# Models


def shake(model, spread=0.1):
    """Add noise to every parameter, and return the model in eval mode.

    A new model has zero biases and unit norms, which would hide a mistake in carrying those over.
    """
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * spread)
    return model.eval()


def tiny_vit(size=(16, 16), name=NAME, position="learned_1d", classes=("a", "b", "c"), scheme=None, **args):
    """Return a tiny `ViT` with noisy weights. `scheme` holds more fields of its spec, and `args` go to timm."""
    spec = ModelSpec(name, size, TINY | args, position=position, classes=classes, **(scheme or {}))
    return shake(ViT(spec))


def create_tiny(**keys):
    """Return a tiny model as `vitpe.create_model` initialises it."""
    options = {"size": 16, "num_classes": 3} | TINY | keys
    return vitpe.create_model(NAME, **options)


def tiny_timm(name=NAME, img_size=16, **args):
    """Return a tiny stock timm model with noisy weights."""
    return shake(timm.create_model(name, img_size=img_size, **(TINY | args)))


def save_timm(model, folder, **config):
    """Save a timm model as timm does for the Hub, and return the folder."""
    timm.models._hub.save_for_hf(model, folder, model_config=config, safe_serialization=True)
    return folder


def own_trainer(**settings):
    """Return a Trainer as a user would make one, but quiet, on the CPU and for one epoch."""
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 1,
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**(defaults | settings))


# Images and datasets


def noise(count, side=16):
    """Return random NHWC pixels, the same at every call."""
    return np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def write_image(path, color=(200, 30, 30), size=(16, 16), **options):
    """Write an image of one colour. `size` is its width and height, and `options` go to Pillow."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, color).save(path, **options)


def write_tree(root, *paths):
    """Write a PNG at each path under `root`, and return `root`.

    Each has another colour, since copies of an image are kept together and left out of scores.
    """
    for relative_path in paths:
        path = Path(root, relative_path)
        checksum = zlib.crc32(os.fsencode(path))
        write_image(path, color=tuple(checksum.to_bytes(4)[:3]), format="PNG")
    return Path(root)


def write_stripes(root, classes=("across", "down", "plain"), counts=(("train", 32), ("val", 20)), side=16):
    """Write noisy images whose class is a pattern and a tint, as `root/split/class/0.png`, and return `root`.

    Args:
        root: The dataset's folder.
        classes: The classes' names. The patterns and the tints repeat after the third.
        counts: Each split's name, with its number of images in each class.
        side: The images' height and width.
    """
    rng = np.random.default_rng(0)
    wave = 60 * np.sin(np.arange(side) * 8 * np.pi / side)
    patterns = (wave[:, None, None], wave[None, :, None], 0)
    tints = 25 * np.eye(3)
    for split, count in counts:
        for label, name in enumerate(classes):
            folder = root / split / name
            folder.mkdir(parents=True)
            class_signal = patterns[label % 3] + tints[label % 3]
            for index in range(count):
                pixel_noise = rng.normal(0, 30, (side, side, 3))
                color_noise = rng.normal(0, 12, 3)
                pixels = 110 + class_signal + pixel_noise + color_noise
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.png")
    return root


# What a job writes


def read_results(folder):
    """Return a folder's results.json."""
    return json.loads(Path(folder, "results.json").read_text())


def read_adaptation(folder):
    """Return the results that `adapt` stored in its export."""
    return json.loads(Path(folder, "config.json").read_text())["vitpe"]["adapted"]


def read_csv(path):
    """Return a CSV file's rows, as dictionaries."""
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_checkpoint(path):
    """Return the whole of a checkpoint, on the CPU."""
    return torch.load(path, weights_only=True, map_location="cpu")


def weights(folder, name="last.ckpt"):
    """Return the state dict in one of a run's checkpoints."""
    return read_checkpoint(Path(folder, name))["state_dict"]


def column(folder, name):
    """Return the values in one column of a run's metrics.csv, without its empty cells."""
    return [float(row[name]) for row in read_csv(Path(folder, "metrics.csv")) if row[name]]


# Assertions


def assert_same_pixels(folder, processor):
    """Assert that the model in `folder` preprocesses an image as a transformers image processor does."""
    image = Image.linear_gradient("L").resize((60, 40)).rotate(30).convert("RGB")
    image.save("a.png")
    spec = vitpe.load(folder).spec
    pixels = read_all_images(Split.from_files("a", "", ["a.png"]), EvalTransform(spec.size, spec.preprocessing))
    expected = processor(image, return_tensors="pt").pixel_values
    assert (spec.preprocessing.normalize(pixels) - expected).abs().mean() < 0.01


def assert_same_outputs(actual, expected, tolerance=1e-4):
    """Assert that two tensors differ by no more than `tolerance` times the largest expected magnitude."""
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * expected.abs().max()

"""Small models and data sets for the tests."""

import csv
import json
import os
import zlib
from pathlib import Path

import numpy as np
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

NAME = "vit_tiny_patch16_224"
TINY = {"patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
TINY_FLAGS = [
    *("--model.name", NAME, "--model.args", json.dumps(TINY), "--size", 16, "--data.batch_size", 16),
    *("--sweep.sizes", "[16]", "--sweep.methods", "[timm]", "--augment.flip", 0),
]
EVERYTHING = [
    *("--augment.policy", "rand", "--augment.mixup", 0.8, "--augment.cutmix", 1, "--augment.erase", 0.3),
    *("--model.drop_path", 0.2, "--optim.ema_decay", 0.99, "--data.batch_size", 19),
    *("--augment.patch_drop", 0.2, "--augment.blur", 0.3),
]
NO_AUGMENTATION = ["--augment.crop_scale", 1, "--augment.crop_ratio", 1, "--data.crop_mode", "squash"]
RAW = Preprocessing((0, 0, 0), (1, 1, 1))


def noise(count, side=16):
    return np.random.default_rng(0).integers(256, size=(count, side, side, 3), dtype=np.uint8)


def shake(model, spread=0.1):
    """Fresh models have zero biases and unit norms, which would hide a mistake in carrying those over."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * spread)
    return model.eval()


def tiny_vit(size=(16, 16), name=NAME, position="learned_1d", classes=("a", "b", "c"), scheme=None, **args):
    return shake(ViT(ModelSpec(name, size, TINY | args, position=position, classes=classes, **scheme or {})))


def create_tiny(**keys):
    return vitpe.create_model(NAME, **{"size": 16, "num_classes": 3} | TINY | keys)


def own_trainer(**settings):
    """A Trainer as a user would make one, but quiet."""
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return Trainer(**quiet | {"accelerator": "cpu", "max_epochs": 1, "num_sanity_val_steps": 0} | settings)


def tiny_timm(name=NAME, img_size=16, **args):
    return shake(timm.create_model(name, img_size=img_size, **TINY | args))


def save_timm(model, folder, **config):
    timm.models._hub.save_for_hf(model, folder, model_config=config, safe_serialization=True)
    return folder


def write_image(path, colour=(200, 30, 30), size=(16, 16), **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path, **options)


def write_tree(root, *paths):
    """Each image has a colour of its own, since copies are kept together and left out of scores."""
    for path in paths:
        colour = zlib.crc32(os.fsencode(Path(root, path))).to_bytes(4)[:3]
        write_image(Path(root, path), tuple(colour), format="PNG")
    return Path(root)


def write_stripes(root, classes=("across", "down", "plain"), counts=(("train", 32), ("val", 20)), side=16):
    """Noisy images whose class is a pattern and a tint."""
    rng = np.random.default_rng(0)
    wave = 60 * np.sin(np.arange(side) * 8 * np.pi / side)
    for split, count in counts:
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            pattern = (wave[:, None, None], wave[None, :, None], 0)[label % 3] + 25 * np.eye(3)[label % 3]
            for index in range(count):
                pixels = 110 + pattern + rng.normal(0, 30, (side, side, 3)) + rng.normal(0, 12, 3)
                Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / split / name / f"{index}.png")
    return root


def read_results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def read_adaptation(folder):
    return json.loads(Path(folder, "config.json").read_text())["vitpe"]["adapted"]


def read_csv(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_checkpoint(path):
    return torch.load(path, weights_only=True, map_location="cpu")


def weights(folder, name="last.ckpt"):
    return read_checkpoint(Path(folder, name))["state_dict"]


def column(folder, name):
    return [float(row[name]) for row in read_csv(Path(folder, "metrics.csv")) if row[name]]


def assert_same_pixels(folder, processor):
    image = Image.linear_gradient("L").resize((60, 40)).rotate(30).convert("RGB")
    image.save("a.png")
    spec = vitpe.load(folder).spec
    pixels = read_all_images(Split.from_files("a", "", ["a.png"]), EvalTransform(spec.size, spec.preprocessing))
    expected = processor(image, return_tensors="pt").pixel_values
    assert (spec.preprocessing.normalize(pixels) - expected).abs().mean() < 0.01


def assert_same_outputs(ours, theirs, tolerance=1e-4):
    assert ours.shape == theirs.shape
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


grids = st.tuples(st.integers(1, 6), st.integers(1, 6))


RELATIVE = [{"relative": "rope"}, {"relative": "rope", "rope": "mixed"}, {"relative": "alibi"}, {"relative": "bias"}]

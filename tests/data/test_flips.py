"""A left-right flip can change an image's class, so only data that is known to allow it is flipped."""

import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import yaml
from PIL import Image

import vitpe
from tests.support.builders import NAME, TINY, write_stripes
from vitpe.adaptation.targets import hflip

ONE_STEP = {"trainer.max_steps": 1, "sweep.sizes": [16], "sweep.methods": ["timm"]}
NEW_MODEL = {"model.name": NAME, "model.args": TINY, "size": 16}
WORDNET_IDS = ("n01440764", "n02102040")


def write_ramps(root):
    """Write images whose class is their brighter side, so that a flip turns one class into the other."""
    rng = np.random.default_rng(0)
    ramps = {"left": np.linspace(200, 50, 16), "right": np.linspace(50, 200, 16)}
    for name, ramp in ramps.items():
        Path(root, name).mkdir(parents=True)
        for index in range(20):
            pixels = ramp[None, :, None] + rng.normal(0, 5, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(Path(root, name, f"{index}.png"))
    return root


def flipped_fraction(data):
    images, labels = next(iter(data.train_dataloader()))
    brighter_on_the_right = images[..., 8:].mean((1, 2, 3)) > images[..., :8].mean((1, 2, 3))
    return (brighter_on_the_right != labels.bool()).float().mean().item()


def test_a_datamodule_flips_a_users_images_only_when_asked():
    write_ramps("ramps")
    assert flipped_fraction(vitpe.ImageDataModule("ramps", 16)) == 0
    assert 0.2 < flipped_fraction(vitpe.ImageDataModule("ramps", 16, augment={"flip": 0.5})) < 0.8


def test_imagenet_is_flipped_unless_told_otherwise():
    write_ramps("ramps")
    for name, wordnet_id in zip(("left", "right"), WORDNET_IDS, strict=True):
        shutil.move(f"ramps/{name}", f"ramps/{wordnet_id}")
    assert 0.2 < flipped_fraction(vitpe.ImageDataModule("ramps", 16)) < 0.8
    assert flipped_fraction(vitpe.ImageDataModule("ramps", 16, augment={"flip": 0})) == 0


def test_a_run_stores_its_flip_and_a_fine_tune_keeps_it_only_on_the_same_data():
    write_stripes(Path("imagenet"), classes=WORDNET_IDS, counts=(("train", 4), ("val", 2)))
    vitpe.train(NEW_MODEL | ONE_STEP, {"data.dataset": "imagenet", "out": "run"})
    assert yaml.safe_load(Path("run/config.yaml").read_text())["augment"]["flip"] == 0.5
    assert vitpe.finetune("run", ONE_STEP).config["augment"]["flip"] == 0.5
    assert vitpe.finetune("run", ONE_STEP | {"data.dataset": write_ramps("ramps")}).config["augment"]["flip"] == 0


@pytest.mark.parametrize(("flags", "expect_flips"), [((), False), (("--flip",), True)])
def test_adapt_flips_a_users_images_only_when_asked(cli, trained, flags, expect_flips):
    with mock.patch("vitpe.adaptation.targets.hflip", wraps=hflip) as spy:
        cli("adapt", trained, "--size", 8, "--steps", 1, *flags)
    assert spy.called == expect_flips

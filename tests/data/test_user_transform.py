"""The user's own training transform, in a datamodule."""

import random

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import get_worker_info
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import vitpe
from tests.support.builders import create_tiny
from vitpe.errors import UserError

MEAN = (0.5, 0.4, 0.3)
STD = (0.2, 0.3, 0.25)


def served(loader):
    return torch.cat([images for images, _ in loader])


def assert_same_images(ours, theirs):
    """Each served image is one of theirs, in whatever order."""
    differences = (ours[:, None] - theirs[None]).abs().flatten(2).amax(2)
    assert differences.amin(1).max() < 1e-5


def expected(folder, crop, mean, std):
    transform = v1.Compose([v1.CenterCrop(crop), v1.ToTensor(), v1.Normalize(mean, std)])
    return torch.stack([image for image, _ in ImageFolder(folder, transform)])


@pytest.mark.parametrize("memory_gb", [None, 0])
@pytest.mark.parametrize("transform", [v1.CenterCrop(4), v2.Compose([v2.ToImage(), v2.CenterCrop(4)])])
def test_pixels_are_cut_from_the_whole_image_and_normalized_for_the_model(stripes, transform, memory_gb):
    model = create_tiny(size=4)
    model.preprocessing = vitpe.Preprocessing(MEAN, STD)
    data = vitpe.ImageDataModule(stripes, transform=transform, memory_gb=memory_gb)
    data.follow(model)
    assert_same_images(served(data.train_dataloader()), expected(stripes / "train", 4, MEAN, STD))


@pytest.mark.parametrize(
    "transform",
    [
        v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]),
        v2.Compose([v2.ToImage(), v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)])]),
        timm.data.create_transform(16, is_training=True, no_aug=True, mean=MEAN, std=STD),
    ],
)
def test_a_transforms_normalization_is_applied_once_and_recorded(stripes, transform):
    model = create_tiny()
    data = vitpe.ImageDataModule(stripes, transform=transform)
    with pytest.warns(UserWarning, match="now records"):
        data.follow(model)
    assert (model.preprocessing.mean, model.preprocessing.std) == (MEAN, STD)
    assert_same_images(served(data.train_dataloader()), expected(stripes / "train", 16, MEAN, STD))
    assert_same_images(served(data.val_dataloader()), expected(stripes / "val", 16, MEAN, STD))


def test_a_model_that_is_only_scored_keeps_its_own_normalization(stripes):
    model = create_tiny()
    data = vitpe.ImageDataModule(stripes, transform=v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]))
    data.follow(model, training=False)
    assert data.test_dataloader().preprocessing == model.preprocessing


def test_batches_follow_the_seed_whatever_the_workers_and_leave_the_generators_alone(stripes):
    transform = timm.data.create_transform(16, is_training=True, auto_augment="rand-m9", re_prob=0.5, re_mode="pixel")

    def two_epochs(workers):
        loader = vitpe.ImageDataModule(stripes, 16, 32, transform=transform, workers=workers).train_dataloader()
        return served(loader), served(loader)

    def next_draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)

    seed()
    untouched = next_draws()
    seed()
    first, second = two_epochs(0)
    assert next_draws() == untouched
    assert_close(two_epochs(2), (first, second), rtol=0, atol=0)
    assert not torch.isclose(first.sum(), second.sum())


def test_it_runs_in_the_workers_on_grey_images_too(stripes):
    def mark(image):
        return Image.new(image.mode, image.size, 255 if get_worker_info() else 0)

    data = vitpe.ImageDataModule(stripes, 16, transform=mark, workers=1, mean=[0], std=[1])
    assert_close(served(data.train_dataloader()), torch.ones(96, 1, 16, 16))


@pytest.mark.parametrize(
    ("transform", "keys", "message"),
    [
        (v1.ToTensor(), {}, "End it with torchvision's Normalize"),
        (v1.CenterCrop(8), {}, "crop or resize to 16"),
        (v1.FiveCrop(16), {}, "returns a tuple"),
        ([v1.ToTensor()], {}, "cannot be a list"),
        (v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Normalize(MEAN, STD)]), {}, "twice"),
        (v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), v2.Normalize(MEAN, STD)]), {}, "scale=True"),
        (v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)]), {"mean": [0, 0, 0]}, "mean differs"),
        (v1.CenterCrop(16), {"augment": {"flip": 0.5}}, "place of augment"),
        (v1.CenterCrop(16), {"cache": "cache"}, "squashed"),
        (v1.CenterCrop(16), {"channels": 5}, "use augment"),
    ],
)
def test_a_transform_that_breaks_the_contract_is_refused(stripes, transform, keys, message):
    with pytest.raises(UserError, match=message):
        vitpe.ImageDataModule(stripes, 16, transform=transform, **keys).train_dataloader()

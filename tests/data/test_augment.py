import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import gaussian_filter
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from tests.support.builders import RAW, noise
from vitpe.data.augment import GEOMETRIC_OPS, PHOTOMETRIC_OPS, apply_policy_ops, draw_crop_boxes
from vitpe.data.config import AugmentConfig
from vitpe.data.sampler import BatchPlan
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray
from vitpe.data.train_batches import TrainBatches

NO_AUGMENTATION = {"crop_scale": 1, "crop_ratio": 1, "flip": 0}
OPS = [*GEOMETRIC_OPS, *PHOTOMETRIC_OPS]
shapes = st.tuples(st.integers(4, 400), st.integers(4, 400))


def affine(image, angle=0, translate=(0, 0), shear=(0, 0)):
    return TF.affine(image - 128.0, angle, translate, 1, shear, InterpolationMode.BILINEAR) + 128


# For each operation, an amount, and what torchvision does at that amount.
TORCHVISION_OPS = {
    "shear_x": (0.2, lambda image: affine(image, shear=(np.degrees(np.arctan(0.2)), 0))),
    "shear_y": (0.2, lambda image: affine(image, shear=(0, np.degrees(np.arctan(0.2))))),
    "translate_x": (0.25, lambda image: affine(image, translate=(6, 0))),
    "translate_y": (-0.25, lambda image: affine(image, translate=(0, -4))),
    "rotate": (20, lambda image: affine(image, angle=-20)),
    "brightness": (0.4, lambda image: TF.adjust_brightness(image, 1.4)),
    "color": (-0.4, lambda image: TF.adjust_saturation(image, 0.6)),
    "contrast": (0.4, lambda image: TF.adjust_contrast(image, 1.4)),
    "sharpness": (0.4, lambda image: TF.adjust_sharpness(image, 1.4)),
    "posterize": (-3, lambda image: TF.posterize(image, 5)),
    "solarize": (0.3, lambda image: TF.solarize(image, 255 * 0.7)),
    "autocontrast": (0, TF.autocontrast),
    "equalize": (0, TF.equalize),
}


def augment(pixels, labels=None, seed=0, **options):
    indices = np.arange(len(pixels))
    split = Split("train", ImageArray(pixels), indices if labels is None else labels)
    batches = TrainBatches(split, AugmentConfig(**NO_AUGMENTATION | options), RAW, split.labels.max() + 1)
    return batches.finish(batches[BatchPlan(indices, pixels.shape[1:3], seed)])


def test_each_image_gets_a_different_operation_as_torchvision_does_it():
    names = list(np.random.default_rng(0).permutation(OPS))
    images = torch.randint(30, 220, (len(names), 3, 16, 24), dtype=torch.uint8)
    op_indices = torch.tensor([OPS.index(name) for name in names])
    amounts = torch.tensor([TORCHVISION_OPS[name][0] for name in names])
    results = apply_policy_ops(images.float(), op_indices, amounts)
    for name, image, result in zip(names, images, results, strict=True):
        _, torchvision_op = TORCHVISION_OPS[name]
        assert (result - torchvision_op(image)).abs().max() <= 1.5, name


@given(shapes, shapes, st.floats(0.01, 1), st.floats(1, 3))
def test_crop_boxes_lie_inside_the_image_and_have_the_requested_shape(shape, size, scale, ratio):
    config = AugmentConfig(crop_scale=scale, crop_ratio=ratio)
    left, top, width, height = draw_crop_boxes(np.array([shape] * 20), size, config, np.random.default_rng(0)).T
    assert min(left.min(), top.min()) >= 0
    assert max((left + width).max(), (top + height).max()) <= 1 + 1e-9
    stretch = (width * shape[1]) / (height * shape[0]) / (size[1] / size[0])
    assert (np.abs(np.log(stretch)) <= np.log(ratio) + 1e-9).all()


def test_images_of_many_shapes_are_cropped_to_one_size():
    images = np.empty(2, object)
    images[:] = [np.full((30, 50, 3), 10, np.uint8), np.full((9, 7, 3), 200, np.uint8)]
    batches = TrainBatches(Split("train", ImageArray(images), np.arange(2)), AugmentConfig(), RAW, 2)
    batch = batches[BatchPlan(np.array([1, 0]), (8, 12), 0)]
    assert batch.images.shape == (2, 8, 12, 3)
    assert batch.images.flatten(1).float().mean(1).tolist() == [200, 10]
    assert batch.labels.tolist() == [1, 0]


def test_with_everything_off_pixels_are_unchanged():
    images, _ = augment(noise(3))
    assert_close(images, torch.from_numpy(noise(3)).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize(
    "options",
    [{"crop_scale": 0.3}, {"flip": 0.5}, {"policy": "rand"}, {"policy": "trivial"}, {"erase": 0.5}, {"blur": 1}],
)
def test_copies_of_one_image_get_different_draws_that_the_seed_repeats(options):
    copies = noise(1).repeat(16, 0)
    images, _ = augment(copies, **options)
    assert len(images.unique(dim=0)) > 1
    assert torch.equal(images, augment(copies, **options)[0])
    assert not torch.equal(images, augment(copies, seed=1, **options)[0])


@pytest.mark.parametrize("batch_size", [1, 7, 8])
@pytest.mark.parametrize("options", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.8, "cutmix": 1, "mix_prob": 0.5}])
def test_a_mixed_target_has_the_fractions_of_its_pixels(options, batch_size):
    # Every pixel of an image equals its label.
    labels = np.arange(batch_size) * 30
    pixels = np.broadcast_to(labels[:, None, None, None], (batch_size, 16, 16, 3)).astype(np.uint8)
    images, targets = augment(pixels, labels, **options)
    assert_close(targets.sum(1), torch.ones(batch_size))
    assert_close(255 * images.mean((1, 2, 3)), targets @ torch.arange(targets.shape[1]).float(), atol=1e-2, rtol=0)
    if batch_size > 1:
        assert targets.amax(1).min() < 1


def test_blur_goes_part_of_the_way_to_a_gaussian_of_one_pixel():
    pixels = noise(64)
    sharp = pixels.transpose(0, 3, 1, 2) / 255
    full_change = gaussian_filter(sharp, 1, axes=(2, 3), radius=2, mode="mirror") - sharp
    change = augment(pixels, blur=0.5)[0].numpy() - sharp
    strengths = (change * full_change).sum((1, 2, 3), keepdims=True) / (full_change**2).sum((1, 2, 3), keepdims=True)
    assert np.abs(change - strengths * full_change).max() < 1e-3
    assert 20 < (strengths < 1e-3).sum() < 44
    assert 0.8 < strengths.max() <= 1

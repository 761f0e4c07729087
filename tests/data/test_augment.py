import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.ndimage import gaussian_filter
from torch.testing import assert_close
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as TF

from tests.support.builders import RAW, noise
from vitpe.data.config import AugmentConfig
from vitpe.data.images.arrays import ImageArray
from vitpe.data.loading.schedule import BatchPlan
from vitpe.data.loading.train_batches import TrainBatches
from vitpe.data.split import Split
from vitpe.data.transforms.crops import draw_boxes
from vitpe.data.transforms.policies import GEOMETRIC, PHOTOMETRIC, apply_operations
from vitpe.data.transforms.resize import crop_batch, resize_batch

NOTHING = {"crop_scale": 1, "crop_ratio": 1, "flip": 0}
OPERATIONS = [*GEOMETRIC, *PHOTOMETRIC]
shapes = st.tuples(st.integers(4, 400), st.integers(4, 400))


def affine(image, angle=0, translate=(0, 0), shear=(0, 0)):
    return TF.affine(image - 128.0, angle, translate, 1, shear, InterpolationMode.BILINEAR) + 128


ORACLES = {
    "shear_x": (0.2, lambda image: affine(image, shear=(np.degrees(np.arctan(0.2)), 0))),
    "shear_y": (0.2, lambda image: affine(image, shear=(0, np.degrees(np.arctan(0.2))))),
    "translate_x": (0.25, lambda image: affine(image, translate=(6, 0))),
    "translate_y": (-0.25, lambda image: affine(image, translate=(0, -4))),
    "rotate": (20, lambda image: affine(image, angle=-20)),
    "brightness": (0.4, lambda image: TF.adjust_brightness(image, 1.4)),
    "colour": (-0.4, lambda image: TF.adjust_saturation(image, 0.6)),
    "contrast": (0.4, lambda image: TF.adjust_contrast(image, 1.4)),
    "sharpness": (0.4, lambda image: TF.adjust_sharpness(image, 1.4)),
    "posterize": (-3, lambda image: TF.posterize(image, 5)),
    "solarize": (0.3, lambda image: TF.solarize(image, 255 * 0.7)),
    "autocontrast": (0, TF.autocontrast),
    "equalize": (0, TF.equalize),
}


def augmented(pixels, labels=None, seed=0, **options):
    config = AugmentConfig(**NOTHING | options)
    split = Split("train", ImageArray(pixels), np.arange(len(pixels)) if labels is None else labels)
    batches = TrainBatches(split, config, RAW, split.labels.max() + 1)
    return batches.finish(batches[BatchPlan(np.arange(len(pixels)), pixels.shape[1:3], seed)])


def test_each_image_gets_its_own_operation_as_torchvision_does_it():
    names = list(np.random.default_rng(0).permutation(OPERATIONS))
    images = torch.randint(30, 220, (len(names), 3, 16, 24), dtype=torch.uint8)
    chosen, amounts = np.array([OPERATIONS.index(name) for name in names]), np.array([ORACLES[n][0] for n in names])
    for name, image, ours in zip(names, images, apply_operations(images.float(), chosen, amounts), strict=True):
        assert (ours - ORACLES[name][1](image)).abs().max() <= 1.5, name


@given(shapes, shapes, st.floats(0.01, 1), st.floats(1, 3))
def test_boxes_lie_inside_the_image_and_have_the_shape_asked_for(shape, size, scale, ratio):
    config = AugmentConfig(crop_scale=scale, crop_ratio=ratio)
    left, top, width, height = draw_boxes(np.array([shape] * 20), size, config, np.random.default_rng(0)).T
    assert min(left.min(), top.min()) >= 0
    assert max((left + width).max(), (top + height).max()) <= 1 + 1e-9
    stretch = (width * shape[1]) / (height * shape[0]) / (size[1] / size[0])
    assert (np.abs(np.log(stretch)) <= np.log(ratio) + 1e-9).all()


@given(shapes, shapes, st.sampled_from(["bilinear", "bicubic", "lanczos", "hamming"]), st.integers(0, 99))
def test_a_batched_crop_matches_pillows(shape, size, interpolation, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.uniform(80, 180, (2, 3, *shape)).astype(np.float32)
    boxes = draw_boxes(np.array([shape] * 2), size, AugmentConfig(crop_scale=0.08), rng)
    ours = crop_batch(torch.from_numpy(pixels), torch.tensor(boxes).float(), size, interpolation)
    corners = (boxes[1].reshape(2, 2).cumsum(0).clip(0, 1) * shape[::-1]).flatten().tolist()
    expected = Image.fromarray(pixels[1, 2]).resize(size[::-1], Image.Resampling[interpolation.upper()], box=corners)
    assert np.abs(ours[1, 2].numpy() - np.array(expected)).max() < 0.05


@pytest.mark.parametrize("kernel", ["nearest", "box", "hamming", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(7, 9), (37, 53)])
def test_a_resized_batch_matches_pillows(kernel, size):
    pixels = torch.rand(1, 1, 19, 23)
    expected = Image.fromarray(pixels[0, 0].numpy()).resize(size[::-1], Image.Resampling[kernel.upper()])
    assert_close(resize_batch(pixels, size, kernel)[0, 0], torch.tensor(np.array(expected)), atol=1e-4, rtol=0)


def test_files_of_many_shapes_are_cropped_to_the_size():
    images = np.empty(2, object)
    images[:] = [np.full((30, 50, 3), 10, np.uint8), np.full((9, 7, 3), 200, np.uint8)]
    batch = TrainBatches(Split("train", ImageArray(images), np.arange(2)), AugmentConfig(), RAW, 2)[
        BatchPlan(np.array([1, 0]), (8, 12), 0)
    ]
    assert batch.images.shape == (2, 8, 12, 3)
    assert batch.images.flatten(1).float().mean(1).tolist() == [200, 10]
    assert batch.labels.tolist() == [1, 0]


def test_with_everything_off_pixels_are_unchanged():
    assert_close(augmented(noise(3))[0], torch.from_numpy(noise(3)).permute(0, 3, 1, 2) / 255)


@pytest.mark.parametrize(
    "options",
    [{"crop_scale": 0.3}, {"flip": 0.5}, {"policy": "rand"}, {"policy": "trivial"}, {"erase": 0.5}, {"blur": 1}],
)
def test_copies_of_one_image_get_different_draws_that_the_seed_repeats(options):
    copies = noise(1).repeat(16, 0)
    images = augmented(copies, **options)[0]
    assert len(images.unique(dim=0)) > 1
    assert torch.equal(images, augmented(copies, **options)[0])
    assert not torch.equal(images, augmented(copies, seed=1, **options)[0])


@pytest.mark.parametrize("count", [1, 7, 8])
@pytest.mark.parametrize("options", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 0.8, "cutmix": 1, "mix_prob": 0.5}])
def test_a_mixed_target_has_the_shares_of_its_pixels(options, count):
    labels = np.arange(count) * 30
    images, shares = augmented(
        np.broadcast_to(labels[:, None, None, None], (count, 16, 16, 3)).astype(np.uint8), labels, **options
    )
    assert_close(shares.sum(1), torch.ones(count))
    assert_close(255 * images.mean((1, 2, 3)), shares @ torch.arange(shares.shape[1]).float(), atol=1e-2, rtol=0)
    assert count == 1 or shares.amax(1).min() < 1


def test_blur_goes_part_of_the_way_to_a_gaussian_of_one_pixel():
    pixels = noise(64)
    sharp = pixels.transpose(0, 3, 1, 2) / 255
    full = gaussian_filter(sharp, 1, axes=(2, 3), radius=2, mode="mirror") - sharp
    change = augmented(pixels, blur=0.5)[0].numpy() - sharp
    strengths = (change * full).sum((1, 2, 3), keepdims=True) / (full * full).sum((1, 2, 3), keepdims=True)
    assert np.abs(change - strengths * full).max() < 1e-3
    assert 20 < (strengths < 1e-3).sum() < 44 and 0.8 < strengths.max() <= 1

"""Augment a whole batch at once, with different random draws for each image.

The draws are made on the host by `draw_crop_boxes` and `draw_augmentation`, and sent in one copy. `apply_augmentation`
applies them on the device. It has no branch or shape that depends on the draws, so it never waits for the device, and
compiles to one graph.

RandAugment and TrivialAugment have torchvision's operations and ranges. They are written here because torchvision's
transforms give a whole batch one draw.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from vitpe.data.config import AugmentConfig
from vitpe.data.resize import crop_batch
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size

# The widths of the first columns of the draws: the flip, the blur, the erased rectangle, CutMix's rectangle and mixup's
# weight. Two more columns follow for each round of the policy: the operation and its amount.
_COLUMN_WIDTHS = (1, 1, 4, 4, 1)
_FIRST_POLICY_COLUMN = sum(_COLUMN_WIDTHS)

_BLUR_KERNEL_SIZE = 5
_BLUR_SIGMA = 1.0
_MIN_ERASED_AREA = 0.02
_MAX_ERASED_AREA = 1 / 3
_MAX_ERASED_ASPECT = 3.3

GEOMETRIC_OPS = ("shear_x", "shear_y", "translate_x", "translate_y", "rotate")
PHOTOMETRIC_OPS = ("brightness", "color", "contrast", "sharpness", "posterize", "solarize", "autocontrast", "equalize")
_OPS = (*GEOMETRIC_OPS, *PHOTOMETRIC_OPS, "identity")
# Each policy's amounts at full strength, in the order of _OPS. A translation is a fraction of the side.
_MAX_AMOUNTS = {
    "rand": np.array([0.3, 0.3, 0.45, 0.45, 30, 0.9, 0.9, 0.9, 0.9, 4, 1, 0, 0, 0]),
    "trivial": np.array([0.99, 0.99, 0.5, 0.5, 135, 0.99, 0.99, 0.99, 0.99, 6, 1, 0, 0, 0]),
}
_MAX_MAGNITUDE = 30
# What fills the corners that a geometric operation uncovers.
_FILL_GRAY = 128


# ---- On the host. Stored runs resume on these draws, so their order must not change. ----


def draw_crop_boxes(
    shapes: np.ndarray, size: Size | None, config: AugmentConfig, rng: np.random.Generator
) -> np.ndarray:
    """Draw the box of a random resized crop for each image.

    Args:
        shapes: `[N, 2]` heights and widths of the images.
        size: The boxes have this shape, give or take `crop_ratio`. With None, for images that are squashed, each has
            the shape of its image.
        config: Gives `crop_scale` and `crop_ratio`.
        rng: The source of the draws.

    Returns:
        `[N, 4]`: the left, top, width and height, as fractions of each image's sides.
    """
    area_draw, aspect_draw, left_draw, top_draw = rng.random((4, len(shapes)))
    area = config.crop_scale + area_draw * (1 - config.crop_scale)
    aspect = config.crop_ratio ** (2 * aspect_draw - 1)
    if size is not None:
        aspect = aspect * (size[1] / size[0]) / (shapes[:, 1] / shapes[:, 0])
    width = np.sqrt(area * aspect)
    height = np.sqrt(area / aspect)
    # A box that is larger than its image shrinks to fit, and keeps its shape.
    excess = np.maximum(np.maximum(width, height), 1)
    width = width / excess
    height = height / excess
    return np.stack([left_draw * (1 - width), top_draw * (1 - height), width, height], axis=1)


def draw_augmentation(batch_size: int, size: Size, config: AugmentConfig, seed: int) -> Tensor:
    """Draw everything but the crops for one batch.

    Args:
        batch_size: The number of images.
        size: Their height and width, after cropping.
        config: Which augmentations are on.
        seed: The batch's seed.

    Returns:
        A float32 row for each image, laid out as `_COLUMN_WIDTHS` says. An augmentation that is off has zeros.
    """
    rng = np.random.default_rng([seed, 1])

    flips = np.zeros(batch_size)
    if config.flip:
        flips = (rng.random(batch_size) < config.flip).astype(float)

    policy_columns = _draw_policy(batch_size, config, rng)

    blur_strengths = np.zeros(batch_size)
    if config.blur and min(size) > _BLUR_KERNEL_SIZE // 2:
        blur_strengths = rng.random(batch_size) * (rng.random(batch_size) < config.blur)

    erase_boxes = np.zeros((batch_size, 4))
    if config.erase:
        areas = rng.uniform(_MIN_ERASED_AREA, _MAX_ERASED_AREA, batch_size) * (rng.random(batch_size) < config.erase)
        aspects = _MAX_ERASED_ASPECT ** rng.uniform(-1, 1, batch_size)
        erase_boxes = _draw_rectangles(size, areas, aspects, rng)

    cutmix_boxes = np.zeros((batch_size, 4))
    mixup_weights = np.zeros(batch_size)
    if config.mixup or config.cutmix:
        cutmix_boxes, mixup_weights = _draw_mixing(batch_size, size, config, rng)

    columns = [flips, blur_strengths, erase_boxes, cutmix_boxes, mixup_weights, *policy_columns]
    return torch.from_numpy(np.column_stack(columns)).float()


def _draw_policy(batch_size: int, config: AugmentConfig, rng: np.random.Generator) -> list[np.ndarray]:
    """Return two columns for each round of the policy: every image's index into `_OPS`, and its signed amount."""
    if config.policy == "none":
        return []
    is_rand_augment = config.policy == "rand"
    num_rounds = config.operations if is_rand_augment else 1
    columns = []
    for _ in range(num_rounds):
        op_indices = rng.integers(len(_OPS), size=batch_size)
        strength = config.magnitude / _MAX_MAGNITUDE if is_rand_augment else rng.random(batch_size)
        signs = rng.choice([-1, 1], batch_size)
        columns += [op_indices, _MAX_AMOUNTS[config.policy][op_indices] * strength * signs]
    return columns


def _draw_mixing(
    batch_size: int, size: Size, config: AugmentConfig, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's CutMix rectangle and its mixup weight, at most one of which has any effect."""
    if config.mixup and config.cutmix:
        cutmix_prob = 0.5
    elif config.cutmix:
        cutmix_prob = 1.0
    else:
        cutmix_prob = 0.0
    uses_cutmix = rng.random(batch_size) < cutmix_prob
    alphas = np.where(uses_cutmix, config.cutmix, config.mixup)
    # How much of each image comes from the one that it is mixed with.
    fractions = rng.beta(alphas, alphas) * (rng.random(batch_size) < config.mix_prob)
    boxes = _draw_rectangles(size, fractions * uses_cutmix, np.ones(batch_size), rng)
    return boxes, fractions * ~uses_cutmix


def _draw_rectangles(size: Size, areas: np.ndarray, aspects: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return `[N, 4]`: the top, bottom, left and right of a rectangle in each image, with that fraction of its area."""
    relative_heights = np.sqrt(areas * aspects)
    relative_widths = np.sqrt(areas / aspects)
    edges = []
    for fractions, side in zip((relative_heights, relative_widths), size, strict=True):
        lengths = (np.minimum(fractions, 1) * side).round()
        starts = rng.integers(side - lengths + 1)
        edges += [starts, starts + lengths]
    return np.column_stack(edges)


# ---- On the device. This code is compiled. ----


def apply_augmentation(
    pixels: Tensor,
    labels: Tensor,
    boxes: Tensor | None,
    draws: Tensor,
    frame: Tensor,
    config: AugmentConfig,
    preprocessing: Preprocessing,
    num_classes: int,
) -> tuple[Tensor, Tensor]:
    """Crop, augment and normalise a batch.

    Args:
        pixels: NHWC, from 0 to 255.
        labels: `[N]` class indices, or `[N, num_classes]` for multi-label data.
        boxes: From `draw_crop_boxes`, or None if the images are cropped already.
        draws: From `draw_augmentation`.
        frame: An empty `[H, W, 0]` tensor, whose shape is the size of the crops. A compiler lets a shape vary, but
            not a number.
        config: Which augmentations are on.
        preprocessing: Gives the interpolation, the mean and the standard deviation.
        num_classes: How many classes the labels choose from.

    Returns:
        The NCHW images and their labels. Under mixup or CutMix, the labels are `[N, num_classes]` fractions.
    """
    columns = draws[:, :_FIRST_POLICY_COLUMN, None, None].split(list(_COLUMN_WIDTHS), dim=1)
    flips, blur_strengths, erase_boxes, cutmix_boxes, mixup_weights = columns

    images = pixels.permute(0, 3, 1, 2).float()
    if boxes is not None:
        size = (frame.shape[0], frame.shape[1])
        images = crop_batch(images, boxes, size, preprocessing.interpolation).clamp_(0, 255)
    if config.flip:
        images = torch.where(flips > 0, images.flip(3), images)
    for column in range(_FIRST_POLICY_COLUMN, draws.shape[1], 2):
        images = apply_policy_ops(images, draws[:, column], draws[:, column + 1])
    if config.blur and images.shape[2] > _BLUR_KERNEL_SIZE // 2 and images.shape[3] > _BLUR_KERNEL_SIZE // 2:
        blurred = TF.gaussian_blur(images, [_BLUR_KERNEL_SIZE] * 2, [_BLUR_SIGMA] * 2)
        images = images.lerp(blurred, blur_strengths)
    images = preprocessing.normalize(images)
    if config.erase:
        images = images * ~_rectangle_mask(erase_boxes, images)
    if not (config.mixup or config.cutmix):
        return images, labels

    # Each image is mixed with the one before it, which works for a batch of any length.
    weights = _rectangle_mask(cutmix_boxes, images) + mixup_weights
    one_hot = labels
    if labels.ndim == 1:
        one_hot = (labels[:, None] == torch.arange(num_classes, device=labels.device)).float()
    return images.lerp(images.roll(1, 0), weights), one_hot.lerp(one_hot.roll(1, 0), weights.mean((2, 3)))


def apply_policy_ops(images: Tensor, op_indices: Tensor, amounts: Tensor) -> Tensor:
    """Apply one round of RandAugment or TrivialAugment, with a different operation for each image.

    Every image goes through every operation, all but one of which leave it as it is. So no shape depends on the draws.

    Args:
        images: Float NCHW from 0 to 255, like the result.
        op_indices: `[N]` indices into `_OPS`.
        amounts: `[N]` signed amounts, in each operation's units.
    """
    op_indices = op_indices.view(-1, 1, 1, 1)
    amounts = amounts.float().view(-1, 1, 1, 1)
    one_hot = op_indices == torch.arange(len(_OPS), device=images.device).view(-1, 1, 1, 1, 1)
    # For each operation, which images get it, and their amounts. The amount is 0 for the other images.
    applies = dict(zip(_OPS, one_hot.unbind(), strict=True))
    amount = dict(zip(_OPS, (one_hot * amounts).unbind(), strict=True))

    recolored = _apply_linear_ops(images, applies["autocontrast"], amount)
    posterize_step = 2 ** amount["posterize"].abs().round()
    recolored = torch.where(applies["posterize"], (images / posterize_step).floor() * posterize_step, recolored)
    is_solarized = applies["solarize"] & (images >= 255 * (1 - amount["solarize"].abs()))
    recolored = torch.where(is_solarized, 255 - images, recolored)
    recolored = torch.where(applies["equalize"], _equalize(images), recolored)
    return torch.where(op_indices < len(GEOMETRIC_OPS), _apply_geometric_ops(images, amount), recolored)


def _apply_linear_ops(images: Tensor, autocontrast: Tensor, amount: dict[str, Tensor]) -> Tensor:
    """Apply the operations that are linear in the pixels: autocontrast, brightness, colour, contrast and sharpness."""
    gray = TF.rgb_to_grayscale(images) if images.shape[1] == 3 else images.mean(1, keepdim=True)
    low = images.amin((2, 3), keepdim=True)
    high = images.amax((2, 3), keepdim=True)
    stretch = torch.where(autocontrast & (high > low), 255 / (high - low), 0)
    gain = torch.where(stretch > 0, stretch, 1 + amount["brightness"] + amount["color"] + amount["contrast"])
    offset = low * stretch + amount["contrast"] * gray.mean((2, 3), keepdim=True)
    blended = images * gain - (offset + amount["color"] * gray)

    # Sharpness moves away from Pillow's smoothing filter, whose 3x3 weights are 1 with 5 at the centre, over 13.
    # The sums are taken by slices, since a convolution would make torch compile again for each size.
    sums_3x1 = images[:, :, :-2] + images[:, :, 1:-1] + images[:, :, 2:]
    sums_3x3 = sums_3x1[..., :-2] + sums_3x1[..., 1:-1] + sums_3x1[..., 2:]
    blended[:, :, 1:-1, 1:-1] += amount["sharpness"] / 13 * (9 * images[:, :, 1:-1, 1:-1] - sums_3x3)
    return blended.clamp_(0, 255)


def _equalize(images: Tensor) -> Tensor:
    """Equalise the histogram of each channel of each image, as Pillow does."""
    levels = images.round().long().flatten(2)
    ones = levels.new_ones(()).expand_as(levels)
    histogram = levels.new_zeros(*levels.shape[:2], 256).scatter_add(2, levels, ones)
    num_below = histogram.cumsum(2) - histogram
    step = num_below.gather(2, levels.amax(2, keepdim=True)) // 255
    equalized = ((num_below + step // 2) // step.clamp_min(1)).clamp_max(255)
    lookup = torch.where(step > 0, equalized, torch.arange(256, device=images.device))
    return lookup.float().gather(2, levels).view_as(images)


def _apply_geometric_ops(images: Tensor, amount: dict[str, Tensor]) -> Tensor:
    """Shear, translate and rotate each image about its centre, in one resampling."""
    shear_x, shear_y, translate_x, translate_y, degrees = (amount[name][:, 0] for name in GEOMETRIC_OPS)
    height, width = images.shape[2:]
    y = torch.arange(height, device=images.device)[:, None] + 0.5 - height / 2
    x = torch.arange(width, device=images.device) + 0.5 - width / 2
    radians = degrees.deg2rad()
    cos = radians.cos()
    sin = radians.sin()
    source_x = cos * x / width - translate_x + (shear_x - sin) * y / width
    source_y = cos * y / height - translate_y + (shear_y + sin) * x / height
    # The sampling grid runs from -1 to 1 on both axes.
    grid = 2 * torch.stack([source_x, source_y], dim=-1)
    return F.grid_sample(images - _FILL_GRAY, grid, align_corners=False) + _FILL_GRAY


def _rectangle_mask(rectangles: Tensor, images: Tensor) -> Tensor:
    """Return a boolean `[N, 1, H, W]` mask of the pixels inside each image's rectangle."""
    top, bottom, left, right = rectangles.split(1, dim=1)
    rows = torch.arange(images.shape[2], device=images.device)[:, None]
    columns = torch.arange(images.shape[3], device=images.device)
    return ((rows >= top) & (rows < bottom)) & ((columns >= left) & (columns < right))

"""Augmentation of a batch on its device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as TF

from vitpe.data.batches import RawBatch
from vitpe.data.config import AugmentConfig
from vitpe.data.crops import crop_batch
from vitpe.data.policies import apply_policy, to_device
from vitpe.preprocessing import Preprocessing

_BLUR_KERNEL = 5


class TrainBatch(NamedTuple):
    """Normalised images. Image `i` is `shares[i]` of class `labels[i]`, and for the rest `other_labels[i]`.

    `weight` multiplies each image's loss.
    """

    images: Tensor
    labels: Tensor
    other_labels: Tensor
    shares: Tensor
    weight: float = 1.0


def augment(batch: RawBatch, config: AugmentConfig, preprocessing: Preprocessing) -> TrainBatch:
    rng = np.random.default_rng([batch.seed, 1])
    images, count = batch.images.permute(0, 3, 1, 2).float(), len(batch.labels)
    if batch.boxes is not None:
        images = crop_batch(images, batch.boxes, batch.size, preprocessing.interpolation)
    if config.flip:
        images = torch.where(to_device(rng.random((count, 1, 1, 1)) < config.flip, images), images.flip(3), images)
    if config.policy != "none":
        images = apply_policy(images, config, rng)
    if config.blur and min(batch.size) > _BLUR_KERNEL // 2:
        strengths = rng.random((count, 1, 1, 1)) * (rng.random((count, 1, 1, 1)) < config.blur)
        images = images.lerp(TF.gaussian_blur(images, [_BLUR_KERNEL] * 2, [1.0] * 2), to_device(strengths, images))
    images = preprocessing.normalise(images)
    if config.erase:
        areas = rng.uniform(0.02, 1 / 3, count) * (rng.random(count) < config.erase)
        images = images * ~_rectangles(images, areas, 3.3 ** rng.uniform(-1, 1, count), rng)
    if config.mixup or config.cutmix:
        return _mix(images, batch.labels, config, rng)._replace(weight=batch.weight)
    return TrainBatch(images, batch.labels, batch.labels, images.new_ones(count), batch.weight)


def _mix(images: Tensor, labels: Tensor, config: AugmentConfig, rng: np.random.Generator) -> TrainBatch:
    """Mix each image with the one before it, which works for a batch of any length."""
    count = len(images)
    cut = rng.random(count) < (0.5 if config.mixup and config.cutmix else bool(config.cutmix))
    alphas = np.where(cut, config.cutmix, config.mixup)
    taken = rng.beta(alphas, alphas) * (rng.random(count) < config.mix_prob)
    weights = _rectangles(images, taken * cut, np.ones(count), rng) + to_device(taken * ~cut, images).view(-1, 1, 1, 1)
    return TrainBatch(images.lerp(images.roll(1, 0), weights), labels, labels.roll(1), 1 - weights.mean((1, 2, 3)))


def _rectangles(images: Tensor, areas: np.ndarray, aspects: np.ndarray, rng: np.random.Generator) -> Tensor:
    """A boolean `[N, 1, H, W]` mask with one rectangle per image, of that share of its area."""

    def span(shares: np.ndarray, side: int) -> Tensor:
        lengths = (np.minimum(shares, 1) * side).round()
        offsets = np.arange(side) - rng.integers(side - lengths + 1)[:, None]
        return to_device((offsets >= 0) & (offsets < lengths[:, None]), images)

    rows, columns = span(np.sqrt(areas * aspects), images.shape[2]), span(np.sqrt(areas / aspects), images.shape[3])
    return rows[:, None, :, None] & columns[:, None, None, :]

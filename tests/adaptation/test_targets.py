"""The teacher's targets, and the crops of them that the student is served."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import vitpe
from tests.support.builders import tiny_vit
from vitpe.adaptation.data import DistillationDataModule
from vitpe.adaptation.targets import TeacherTargets, random_boxes, random_flip_mask
from vitpe.data.config import AugmentConfig
from vitpe.evaluation.inference import pool_to_grid


def coordinate_maps(count, height, width):
    """Return `[count, 2, height, width]` maps of the y and x of each cell's centre, from 0 to 255."""
    ys = (torch.arange(height) + 0.5) * 255 / height
    xs = (torch.arange(width) + 0.5) * 255 / width
    return torch.stack(torch.meshgrid(ys, xs, indexing="ij")).expand(count, -1, -1, -1)


@pytest.mark.parametrize("seed", range(5))
def test_tokens_are_cropped_and_flipped_with_their_image(seed):
    rng = np.random.default_rng(seed)
    targets = TeacherTargets(
        images=coordinate_maps(6, 32, 48),
        classes=torch.zeros(6),
        features=torch.zeros(6),
        tokens=coordinate_maps(6, 8, 12),
    )
    boxes = random_boxes(targets.images, (16, 16), AugmentConfig(crop_scale=0.3), rng)
    batch = targets.crop(boxes, size=(16, 16), grid=(4, 4), interpolation="bilinear")
    batch = batch.flip(random_flip_mask(batch.images, rng))
    # A cell is 64 wide, and the filter is lopsided at the image's edge.
    assert (batch.tokens - pool_to_grid(batch.images, (4, 4))).abs().max() < 8
    assert (batch.tokens - pool_to_grid(targets.tokens, (4, 4))).abs().max() > 30


@pytest.mark.parametrize(
    ("pattern_side", "expect_crops"), [pytest.param(1, True, id="one color"), pytest.param(4, False, id="patterned")]
)
def test_the_student_gets_crops_only_if_they_barely_change_the_teachers_output(monkeypatch, pattern_side, expect_crops):
    rng = np.random.default_rng(0)
    Path("images").mkdir()
    for index in range(48):
        pattern = rng.integers(256, size=(pattern_side, pattern_side, 3), dtype=np.uint8)
        Image.fromarray(pattern).resize((16, 16), Image.Resampling.BICUBIC).save(f"images/{index}.png")

    make_batch = DistillationDataModule.batch
    were_cropped = []

    def make_and_check_batch(data, step):
        batch = make_batch(data, step)
        targets = data.targets_at(step)
        # A crop keeps its view's features, which tell where it came from.
        views = targets.take(torch.cdist(batch.features, targets.features).argmin(1))
        uncropped_tokens = pool_to_grid(views.tokens, data.grid).float()
        were_cropped.append(not torch.allclose(batch.tokens, uncropped_tokens, atol=0.01))
        return batch

    monkeypatch.setattr(DistillationDataModule, "batch", make_and_check_batch)
    monkeypatch.setattr("vitpe.adaptation.schedule._MIN_REPEATS_FOR_CROPS", 1)
    vitpe.adapt(tiny_vit(), "images", size=20, steps=2, flip=False)
    assert were_cropped == [expect_crops, expect_crops]

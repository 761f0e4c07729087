"""The lessons, the student's weights and the 8-bit products of `adapt`, and the measure of patch features."""

import copy

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, assert_same_outputs, save_timm, tiny_timm, tiny_vit
from vitpe.adaptation import int8
from vitpe.adaptation.student import TrainableWeights, create_student, merge_lora
from vitpe.adaptation.targets import TeacherTargets, random_boxes, random_flip_mask
from vitpe.data.config import AugmentConfig
from vitpe.evaluation.inference import pool_to_grid

SIDES = st.integers(1, 9)


@pytest.mark.parametrize("seed", range(5))
def test_a_lessons_tokens_follow_its_crop_and_its_mirroring(seed):
    def patch_positions(height, width):
        axes = ((torch.arange(side) + 0.5) * 255 / side for side in (height, width))
        return torch.stack(torch.meshgrid(*axes, indexing="ij")).expand(6, -1, -1, -1)

    rng, lessons = (
        np.random.default_rng(seed),
        TeacherTargets(places(32, 48), torch.zeros(6), torch.zeros(6), places(8, 12)),
    )
    boxes = random_boxes(lessons.pictures, (16, 16), AugmentConfig(crop_scale=0.3), rng)
    batch = lessons.cropped(boxes, (16, 16), (4, 4), "bilinear").mirrored(random_flip_mask(boxes, rng))
    # A cell is 64 wide, and the filter is lopsided at the image's edge.
    assert (batch.tokens - pool_to_grid(batch.pictures, (4, 4))).abs().max() < 8
    assert (batch.tokens - pool_to_grid(lessons.tokens, (4, 4))).abs().max() > 30


@given(SIDES, SIDES, SIDES, SIDES)
def test_a_region_is_the_mean_of_the_area_that_it_covers(rows, columns, new_rows, new_columns):
    features = torch.randn(1, 2, rows, columns)
    fine = features.repeat_interleave(new_rows, 2).repeat_interleave(new_columns, 3)
    assert_close(pool_to_grid(features, (new_rows, new_columns)), F.avg_pool2d(fine, (rows, columns)))


def test_patch_agreement_is_what_timm_gives(stripes):
    source = save_timm(tiny_timm(num_classes=0), "source")
    results = vitpe.evaluate(source, stripes / "val/down", sizes=[16, 32, (16, 32)], methods="timm")

    def patches(side):
        model = timm.create_model("local-dir:source", pretrained=True, img_size=side).eval()
        config = timm.data.resolve_model_data_config(model) | {"input_size": (3, side, side)}
        images = [timm.data.create_transform(**config)(Image.open(path)) for path in sorted(stripes.glob("val/down/*"))]
        return model.forward_intermediates(torch.stack(images), 1, norm=True, intermediates_only=True)[0]

    expected = 100 * F.cosine_similarity(F.avg_pool2d(patches(32), 2), patches(16)).mean().item()
    assert [row.patch_agreement for row in results.rows] == [pytest.approx(100), pytest.approx(expected), None]
    assert f"{expected:.1f}" in next(line for line in str(results).splitlines() if "  patches" in line)


@pytest.mark.parametrize(
    "name", [NAME, "vit_base_patch16_xp_224", "eva02_tiny_patch14_224", "naflexvit_base_patch16_gap"]
)
@pytest.mark.parametrize("rank", [2, None])
def test_what_a_student_learns_folds_into_a_plain_model_and_leaves_the_first_alone(name, rank):
    start, images = tiny_vit(name=name), torch.randn(2, 3, 16, 16)
    before = copy.deepcopy(start.state_dict())
    student, groups = create_student(start, TrainableWeights(1, rank), seed=0)
    student(images).sum().backward()
    learning = [weight for group in groups for weight in group["params"]]
    # DDP would wait for a gradient that never comes.
    assert all(weight.grad is not None for weight in learning)
    for weight in learning:
        weight.data += 0.05 * torch.randn_like(weight)
    assert_same_outputs(vitpe.to_timm(merge_lora(student, start))(images), student(images))
    assert not torch.allclose(student(images), start(images), atol=1e-3)
    assert_close(start.state_dict(), before, rtol=0, atol=0)


def test_products_in_int8_are_near_the_exact_ones_both_ways_despite_a_huge_channel():
    layer, inputs = nn.Linear(64, 96), torch.randn(3, 20, 64)
    inputs[..., 5] *= 100
    layer.weight.data[:, 5] /= 100
    rounded, direction = int8.Int8Linear(layer, inputs.abs().amax((0, 1))), torch.randn(3, 20, 96)
    ours, exact = (each(inputs.requires_grad_()) for each in (rounded, layer))
    assert_same_outputs(ours, exact, 0.02)
    gradients = (torch.autograd.grad(each, (inputs, layer.bias), direction) for each in (ours, exact))
    for found, wanted in zip(*gradients, strict=True):
        assert_same_outputs(found, wanted, 0.02)


@pytest.mark.parametrize(
    ("precision", "least_cosine", "used"), [("auto", 0.9, True), ("auto", 2, False), ("32", 0, False)]
)
def test_int8_is_used_only_unasked_and_unharmed_and_is_named(trained, monkeypatch, precision, least_cosine, used):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: True)
    monkeypatch.setattr(int8, "_LEAST_WIDTH", 1)
    monkeypatch.setattr(int8, "_LEAST_COSINE", least_cosine)
    model = vitpe.adapt(trained, size=8, steps=20, precision=precision)
    record = model.provenance.history["adapted"]
    assert ("int8" in record["hardware"], record["kept"]) == (used, "adapted")
    # The teacher's share is reckoned from the cost of the plain models, so each view is shown more than once.
    assert record["lessons"] < 20 * 16 / 2
    assert type(model.backbone.blocks[0].attn.qkv) is nn.Linear

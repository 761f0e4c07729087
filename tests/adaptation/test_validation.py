"""The metrics by which a student is compared with its teacher, without labels."""

import pytest
import timm
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import vitpe
from tests.support.builders import save_timm, tiny_timm
from vitpe.evaluation.inference import pool_to_grid
from vitpe.evaluation.metrics import expected_accuracy_loss

grids = st.tuples(st.integers(1, 9), st.integers(1, 9))


@given(grids, grids)
def test_pooling_to_a_grid_takes_the_mean_of_the_area_that_each_cell_covers(grid, new_grid):
    features = torch.randn(1, 2, *grid)
    upsampled = features.repeat_interleave(new_grid[0], dim=2).repeat_interleave(new_grid[1], dim=3)
    assert_close(pool_to_grid(features, new_grid), F.avg_pool2d(upsampled, grid))


def timm_patch_features(source, paths, side):
    model = timm.create_model(f"local-dir:{source}", pretrained=True, img_size=side).eval()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, side, side)}
    transform = timm.data.create_transform(**config)
    images = torch.stack([transform(Image.open(path)) for path in paths])
    (features,) = model.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)
    return features


def test_patch_agreement_matches_timms_features(stripes):
    source = save_timm(tiny_timm(num_classes=0), "source")
    paths = sorted(stripes.glob("val/down/*"))
    native_features = timm_patch_features(source, paths, side=16)
    pooled_features = F.avg_pool2d(timm_patch_features(source, paths, side=32), 2)
    expected = 100 * F.cosine_similarity(pooled_features, native_features).mean().item()

    results = vitpe.evaluate(source, stripes / "val/down", sizes=[16, 32, (16, 32)], methods="timm")
    assert [row.patch_agreement for row in results.rows] == [pytest.approx(100), pytest.approx(expected), None]
    printed_row = next(line for line in str(results).splitlines() if "  patches" in line)
    assert f"{expected:.1f}" in printed_row


def test_the_expected_loss_is_within_a_third_of_the_true_loss_of_a_calibrated_model():
    native_logits = 4 * torch.randn(40_000, 10)
    labels = torch.multinomial(native_logits.softmax(1), 1)[:, 0]
    noisy_logits = native_logits + 2 * torch.randn_like(native_logits)

    def accuracy(logits):
        return (logits.argmax(1) == labels).double().mean().item()

    true_loss = accuracy(native_logits) - accuracy(noisy_logits)
    expected_loss = expected_accuracy_loss(noisy_logits, native_logits, are_logits=True).mean()
    assert expected_loss == pytest.approx(true_loss, rel=1 / 3)


def test_a_model_that_is_as_good_as_the_native_one_is_expected_to_lose_under_two_points():
    true_logits = 4 * torch.randn(40_000, 10)
    native_logits = true_logits + 0.5 * torch.randn_like(true_logits)
    other_logits = true_logits + 0.5 * torch.randn_like(true_logits)
    assert (native_logits.argmax(1) != other_logits.argmax(1)).float().mean() > 0.1
    assert abs(expected_accuracy_loss(other_logits, native_logits, are_logits=True).mean()) < 0.02

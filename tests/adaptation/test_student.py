"""Which of the student's weights train, and merging them back into a plain model."""

import copy

import pytest
import torch
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, assert_same_outputs, tiny_vit
from vitpe.adaptation.student import TrainableWeights, choose_trainable, create_student, merged_copy


@pytest.mark.parametrize(
    "name", [NAME, "vit_base_patch16_xp_224", "eva02_tiny_patch14_224", "naflexvit_base_patch16_gap"]
)
@pytest.mark.parametrize("lora_rank", [2, None])
def test_a_trained_student_merges_into_a_plain_model_and_leaves_its_start_unchanged(name, lora_rank):
    start = tiny_vit(name=name)
    initial_weights = copy.deepcopy(start.state_dict())
    images = torch.randn(2, 3, 16, 16)
    student, param_groups = create_student(start, TrainableWeights(0.5, lora_rank, lr_scale=0.3), seed=0)
    parameters = [parameter for group in param_groups for parameter in group["params"]]

    # DDP would wait for a gradient that never comes.
    student(images).sum().backward()
    assert all(parameter.grad is not None for parameter in parameters)

    for parameter in parameters:
        parameter.data += 0.05 * torch.randn_like(parameter)
    assert_same_outputs(vitpe.to_timm(merged_copy(student, start))(images), student(images))
    assert not torch.allclose(student(images), start(images), atol=1e-3)
    assert_close(start.state_dict(), initial_weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("num_images", "expected_ranks"),
    [pytest.param(80, [0], marks=pytest.mark.slow), (5_000, [4]), (1_000_000, range(5, 33))],
)
def test_more_images_train_more_of_the_matrices(trained, monkeypatch, num_images, expected_ranks):
    monkeypatch.setattr("vitpe.adaptation.student._LORA_RANK", 4)
    monkeypatch.setattr("vitpe.adaptation.schedule.choose_trainable", lambda *_: choose_trainable(num_images, 1))
    adapted_blocks = vitpe.adapt(trained, size=8, steps=30).backbone.blocks
    source_blocks = vitpe.load(trained).backbone.blocks
    for adapted_block, source_block in zip(adapted_blocks, source_blocks, strict=True):
        update = adapted_block.mlp.fc1.weight - source_block.mlp.fc1.weight
        assert int(torch.linalg.matrix_rank(update, atol=1e-5)) in expected_ranks


def test_matrices_move_no_further_for_more_passes_over_the_same_images():
    distances = [epochs * choose_trainable(5_000, 5_000 * epochs).lr_scale for epochs in (1, 2, 20, 200)]
    assert distances[0] < distances[1]
    assert distances[1:] == pytest.approx(3 * [distances[1]])

"""Which of the student's weights train, and merging them back into a plain model."""

import copy

import pytest
import torch
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, assert_same_outputs, tiny_vit
from vitpe.adaptation.student import TrainableWeights, choose_trainable, create_student, merged_copy

# The ranks that each kind of update to a tiny model's matrix can have.
UPDATE_RANKS = {"none": [0], "LoRA": [16], "full": range(17, 33)}


@pytest.mark.parametrize(
    "name", [NAME, "vit_base_patch16_xp_224", "eva02_tiny_patch14_224", "naflexvit_base_patch16_gap"]
)
@pytest.mark.parametrize("lora_rank", [2, None])
def test_a_trained_student_merges_into_a_plain_model_and_leaves_its_start_unchanged(name, lora_rank):
    start = tiny_vit(name=name)
    initial_weights = copy.deepcopy(start.state_dict())
    images = torch.randn(2, 3, 16, 16)
    student, param_groups = create_student(start, TrainableWeights(num_blocks=1, lora_rank=lora_rank), seed=0)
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
    ("num_images", "expected_updates"),
    [
        pytest.param(80, ["none", "none"], marks=pytest.mark.slow),
        (5_000, ["LoRA", "none"]),
        (1_000_000, ["full", "full"]),
    ],
)
def test_more_images_train_more_of_the_matrices(trained, monkeypatch, num_images, expected_updates):
    monkeypatch.setattr(
        "vitpe.adaptation.distill.choose_trainable", lambda model, _: choose_trainable(model, num_images)
    )
    adapted_blocks = vitpe.adapt(trained, size=8, steps=30).backbone.blocks
    source_blocks = vitpe.load(trained).backbone.blocks
    for adapted_block, source_block, expected in zip(adapted_blocks, source_blocks, expected_updates, strict=True):
        update = adapted_block.mlp.fc1.weight - source_block.mlp.fc1.weight
        assert int(torch.linalg.matrix_rank(update, atol=1e-5)) in UPDATE_RANKS[expected]

"""Choosing among the sets of weights in a training checkpoint."""

import re
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import WeightAveraging
from torch import nn

import vitpe
from tests.support.builders import tiny_timm
from tests.support.checkpoint_files import (
    assert_every_tensor_is_kept_or_dropped,
    assert_source_matches,
    prefixed_state,
    read_tiny,
    tiny_backbone,
    train_with_lightning,
    train_with_timm,
)
from vitpe.checkpoints.weights_file import read_weights_file
from vitpe.errors import UserError

DINOV2 = "vit_small_patch14_dinov2"


def test_a_fine_tune_starts_from_the_chosen_set_and_records_it(cli, stripes):
    live, _, path = train_with_timm()
    short_run = ["--trainer.max_steps", 1, "--data.limit_val", 6, "--sweep.sizes", "[16]", "--tune", "head"]
    cli("finetune", path, "--model.weights", "last", "--data.dataset", stripes, "--out", "run", *short_run)
    model = vitpe.load("run")
    assert torch.equal(model.position.weight, live.pos_embed)
    assert model.provenance.recipe["model"]["weights"] == "last"


def test_lightnings_weight_averaging_gives_the_average():
    # The callback leaves the average in the module.
    module = train_with_lightning([WeightAveraging()], backbone=tiny_backbone(), head=nn.Linear(32, 3))
    assert_source_matches(read_tiny(), module)
    assert "Took the weights 'ema'" in read_tiny().report()
    module.load_state_dict(read_weights_file(Path("a.ckpt"))["current_model_state"])
    assert_source_matches(read_tiny(weights="last"), module)


def dinov2_training_state(model, prefix):
    """Two chunks of one block, a mask token and a projection head."""
    state = {re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", key): value for key, value in model.state_dict().items()}
    backbone = {f"{prefix}backbone.{key}": value for key, value in (state | {"mask_token": torch.zeros(1, 32)}).items()}
    return backbone | prefixed_state(f"{prefix}dino_head.mlp.", nn.Linear(32, 8))


@pytest.mark.parametrize(
    "layout",
    [
        lambda student, teacher: {
            "model": dinov2_training_state(student, "student.") | dinov2_training_state(teacher, "teacher.")
        },
        lambda student, teacher: (
            prefixed_state("student_backbone.", student) | prefixed_state("teacher_backbone.", teacher)
        ),
        lambda student, teacher: {
            "student": prefixed_state("module.backbone.", student),
            "teacher": prefixed_state("backbone.", teacher),
        },
    ],
)
def test_the_teacher_comes_before_the_student(layout):
    student = tiny_backbone(DINOV2)
    teacher = tiny_backbone(DINOV2)
    torch.save(layout(student, teacher), "a.ckpt")
    source = read_tiny(name=DINOV2)
    assert_source_matches(source, teacher)
    assert "Took the weights 'teacher'. It also holds 'student'" in source.report()
    assert_every_tensor_is_kept_or_dropped(source, "a.ckpt")
    assert_source_matches(read_tiny(name=DINOV2, weights="student"), student)


@pytest.mark.parametrize("entry", ["teacher", "model"])
def test_dinov2s_chunked_blocks_load_with_its_convention(entry):
    teacher = tiny_backbone(DINOV2)
    torch.save({entry: dinov2_training_state(teacher, "")}, "a.ckpt")
    source = read_tiny(name=DINOV2)
    assert_source_matches(source, teacher)
    assert source.model.spec.method == "dino"
    assert source.dropped == ["mask_token", "dino_head.mlp.weight", "dino_head.mlp.bias"]


@pytest.mark.parametrize(
    "layout",
    [
        lambda model, other: {"model_ema": other.state_dict(), "model": model.state_dict()},
        lambda model, other: {"best": other.state_dict(), "model": model.state_dict()},
        lambda model, other: (
            prefixed_state("module.momentum_encoder.", other) | prefixed_state("module.base_encoder.", model)
        ),
        lambda model, other: prefixed_state("teacher.", other) | prefixed_state("model.", model),
        lambda model, other: prefixed_state("net.vit.", model) | prefixed_state("vit.", model),
    ],
)
def test_other_scripts_get_the_weights_that_they_train(layout):
    model = tiny_timm()
    torch.save(layout(model, tiny_timm()), "a.ckpt")
    assert_source_matches(read_tiny(), model)
    assert "--model.weights chooses" in read_tiny().report()


@pytest.mark.parametrize(("names", "depth"), [(("left", "right"), 2), (("student", "teacher"), 3)])
def test_a_file_that_does_not_say_which_set_is_the_model_is_refused(names, depth):
    first = tiny_timm()
    torch.save(
        {"state_dict": prefixed_state(f"{names[0]}.", first) | prefixed_state(f"{names[1]}.", tiny_timm(depth=depth))},
        "a.ckpt",
    )
    with pytest.raises(UserError, match=f"--model.weights: {', '.join(names)}"):
        read_tiny()
    assert_source_matches(read_tiny(weights=names[0]), first)

"""Finding out what a SOURCE is."""

import json
import shutil

import pytest
import torch
from torch import nn

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, create_tiny, tiny_timm
from tests.support.checkpoint_files import IMAGES, train_with_timm
from vitpe.checkpoints.load import open_source, read_source
from vitpe.errors import UserError


def test_a_mistyped_run_folder_suggests_the_real_one(trained):
    shutil.copytree(trained, "runs/first")
    with pytest.raises(UserError, match="Did you mean runs/first"):
        read_source("runs/frist")


def test_a_bare_file_asks_for_its_architecture(cli):
    torch.save(tiny_timm().state_dict(), "a.pth")
    assert "--model.name" in cli.refusal("export", "a.pth", "--out", "b")
    cli("export", "a.pth", "--out", "b", "--model.name", NAME, "--model.args", json.dumps(TINY))


def test_model_weights_chooses_in_python_and_in_commands(cli):
    live, _, path = train_with_timm()
    assert_same_outputs(vitpe.load(path, weights="last")(IMAGES), live(IMAGES))
    assert_same_outputs(vitpe.create_model(path, pretrained=True, weights="last")(IMAGES), live(IMAGES))
    cli("export", path, "--out", "b", "--model.weights", "last")
    assert_same_outputs(vitpe.load("b")(IMAGES), live(IMAGES))
    assert "sets of weights: last, ema." in cli.refusal("export", path, "--out", "c", "--model.weights", "teacher")
    assert "one set of weights" in cli.refusal("export", "b", "--out", "c", "--model.weights", "ema")
    with pytest.raises(UserError, match="chooses among a SOURCE's weights"):
        vitpe.create_model(NAME, weights=path)


def test_a_wrapper_around_a_model_is_refused_and_not_unwrapped():
    with pytest.raises(UserError, match="not a DataParallel"):
        open_source(nn.DataParallel(create_tiny()))

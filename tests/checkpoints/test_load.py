"""Finding out what a SOURCE is."""

import json
import shutil

import pytest
import torch
from torch import nn

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, create_tiny, tiny_timm, tiny_vit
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


def test_a_module_of_the_users_around_a_model_is_refused_and_not_unwrapped():
    with pytest.raises(UserError, match="ModuleDict is not a timm VisionTransformer"):
        open_source(nn.ModuleDict({"module": create_tiny()}))
    with pytest.raises(UserError, match="a state dict, not a Tensor"):
        open_source(torch.zeros(3))


def test_a_state_dict_is_a_source():
    stock = tiny_timm(num_classes=3)
    loaded = open_source(stock.state_dict(), {"name": NAME, "args": TINY})
    assert loaded.in_memory
    assert_same_outputs(loaded.model(IMAGES), stock(IMAGES))
    with pytest.raises(UserError, match=r"state_dict.*model\.name"):
        open_source(stock.state_dict())

    model = tiny_vit()
    copied = open_source(model.state_dict()).model
    assert copied.classes == model.classes
    assert_same_outputs(copied(IMAGES), model(IMAGES))

"""vitpe's own checkpoints."""

import pytest
import torch

import vitpe
from tests.support.builders import NAME, read_checkpoint
from vitpe.checkpoints.load import read_source
from vitpe.errors import UserError


def test_a_checkpoint_describes_itself(trained):
    metadata = read_checkpoint(trained / "last.ckpt")["vitpe"]
    model = metadata["model"]
    assert metadata["format"] == 2
    assert metadata["prefix_rows"] == 1
    assert model["name"] == NAME
    assert model["grid"] == (4, 4)
    assert model["position"] == "learned_1d"
    assert model["method"] == "timm"
    assert model["classes"] == ("across", "down", "plain")
    assert model["preprocessing"]["crop_pct"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata: metadata.update(format=3), "format 3.*Upgrade"),
        (lambda metadata: metadata["model"].update(name="hf-hub:someone/else"), "no model"),
        (lambda metadata: metadata["model"]["args"].update(checkpoint_path="x.pth"), "Unknown key"),
        (lambda metadata: metadata.pop("model"), "lacks a part"),
    ],
)
def test_a_description_that_cannot_be_trusted_is_refused(trained, change, message):
    content = read_checkpoint(trained / "last.ckpt")
    change(content["vitpe"])
    torch.save(content, "a.ckpt")
    with pytest.raises(UserError, match=message):
        read_source("a.ckpt")


def test_model_weights_chooses_between_last_and_ema(train, trained):
    train("--optim.ema_decay", 0.9)
    state = read_checkpoint("run/last.ckpt")["state_dict"]
    assert not torch.equal(state["model.position.weight"], state["ema.module.position.weight"])
    for weights, prefix in [(None, "ema.module."), ("ema", "ema.module."), ("last", "model.")]:
        model = vitpe.load("run", weights=weights)
        assert torch.equal(model.position.weight, state[prefix + "position.weight"])
        assert model.provenance.weights == (weights or "ema")
    with pytest.raises(UserError, match=r"sets of weights: last\.$"):
        vitpe.load(trained, weights="ema")


@pytest.mark.parametrize(("stored_format", "order"), [(1, "natural"), (2, None)])
def test_only_format_1_implies_the_order_of_an_unnamed_head(trained, stored_format, order):
    content = torch.load(trained / "last.ckpt", weights_only=True)
    content["vitpe"]["format"] = stored_format
    content["vitpe"]["model"]["classes"] = ("LABEL_0", "LABEL_1", "LABEL_2")
    torch.save(content, "a.ckpt")
    assert vitpe.load("a.ckpt").spec.class_order == order

"""Finding the head of a ViT inside the user's own module."""

import pytest
import torch
from torch import nn

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, shake, tiny_timm
from tests.support.checkpoint_files import (
    IMAGES,
    assert_every_tensor_is_kept_or_dropped,
    assert_source_matches,
    load_tiny,
    prefixed_state,
    read_tiny,
    tiny_backbone,
    train_with_lightning,
)
from vitpe.errors import UserError


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"backbone": tiny_backbone(), "head": nn.Linear(32, 3)},
        lambda: {"encoder": tiny_backbone(), "classifier": nn.Sequential(nn.Dropout(), nn.Linear(32, 3))},
        lambda: {"net": nn.Sequential(tiny_backbone(), nn.Linear(32, 3))},
        lambda: {"dino": nn.Sequential(tiny_backbone(), nn.Linear(32, 3))},
        lambda: {"model": tiny_timm(num_classes=3)},
    ],
)
def test_a_lightning_modules_head_is_kept(parts):
    module = train_with_lightning(**parts())
    source = read_tiny()
    assert_source_matches(source, module)
    assert "criterion.weight" in source.report()
    assert "optimizer_states" in source.report()
    assert_every_tensor_is_kept_or_dropped(source, "a.ckpt")


@pytest.mark.parametrize("name", [NAME, "deit_tiny_distilled_patch16_224"])
def test_a_head_in_its_own_entry_and_with_no_bias(name):
    backbone = tiny_backbone(name)
    head = nn.Linear(32, 3, bias=False)
    torch.save({"backbone": backbone.state_dict(), "fc": head.state_dict()}, "a.ckpt")
    assert_source_matches(read_tiny(name=name), nn.Sequential(backbone, head))


def test_a_head_that_was_replaced_inside_the_vit():
    model = tiny_timm()
    model.head = nn.Sequential(nn.Dropout(), nn.Linear(32, 3)).eval()
    torch.save(model.state_dict(), "a.ckpt")
    assert_source_matches(read_tiny(), model)


def test_each_set_gets_its_own_head():
    live = nn.Sequential(tiny_backbone(), nn.Linear(32, 3))
    average = nn.Sequential(tiny_backbone(), nn.Linear(32, 3))
    torch.save({"state_dict": prefixed_state("ema.module.", average) | prefixed_state("model.", live)}, "a.ckpt")
    assert_source_matches(read_tiny(), live)
    assert_source_matches(read_tiny(weights="ema"), average)


@pytest.mark.parametrize("affine", [False, True])
def test_a_linear_probes_batch_norm_is_folded_in(affine):
    model = tiny_timm()
    model.head = nn.Sequential(nn.BatchNorm1d(32, affine=affine, eps=1e-5 if affine else 1e-6), nn.Linear(32, 3))
    shake(model.head).train()(0.01 * torch.randn(8, 32) + 1)
    model.head[0].running_var.mul_(1e-4)
    torch.save({"model": model.state_dict()}, "a.ckpt")
    for weights in (None, "head.1"):
        assert_same_outputs(load_tiny("a.ckpt", weights=weights)(IMAGES), model.eval()(IMAGES))


@pytest.mark.parametrize(
    "head",
    [
        lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)),
        lambda: nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 3)),
        lambda: nn.Linear(64, 3),
    ],
)
def test_a_head_that_timm_cannot_hold_is_dropped_with_a_note(head):
    backbone = tiny_backbone()
    torch.save(prefixed_state("backbone.", backbone) | prefixed_state("head.", head()), "a.ckpt")
    source = read_tiny()
    assert_source_matches(source, backbone)
    assert "Only features are kept" in source.report()
    assert "dropped head." in source.report()
    assert_every_tensor_is_kept_or_dropped(source, "a.ckpt")


@pytest.mark.parametrize(
    ("extra_entries", "message"),
    [
        (
            lambda: prefixed_state("head.", nn.Sequential(nn.Linear(32, 3), nn.BatchNorm1d(3, affine=False))),
            "one linear layer",
        ),
        (
            lambda: prefixed_state("head.", nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3))),
            "one linear layer",
        ),
        (
            lambda: prefixed_state("head.", nn.Linear(32, 3)) | {"temperature": torch.tensor(2.0)},
            "also has temperature",
        ),
        (lambda: prefixed_state("head.", nn.Linear(32, 3)) | {"pixel_mean": torch.ones(3)}, "also has pixel_mean"),
    ],
)
def test_a_head_that_may_give_other_outputs_stops_an_export_but_not_a_fine_tune(stripes, extra_entries, message):
    torch.save(prefixed_state("backbone.", tiny_backbone()) | extra_entries(), "a.ckpt")
    with pytest.raises(UserError, match=message):
        vitpe.export("a.ckpt", "a", architecture={"name": NAME, "args": TINY})
    short_run = {"trainer": {"max_steps": 1}, "sweep": {"sizes": [16]}, "model": {"name": NAME, "args": TINY}}
    assert vitpe.finetune("a.ckpt", short_run | {"data": {"dataset": stripes}}).model.num_classes == 3


def test_two_heads_stop_the_load_until_one_is_named():
    backbone = tiny_timm()
    head = nn.Linear(32, 3)
    torch.save({"state_dict": prefixed_state("backbone.", backbone) | prefixed_state("head.", head)}, "a.ckpt")
    with pytest.raises(UserError, match=r"--model.weights: backbone\.head, head\."):
        read_tiny()
    assert_source_matches(read_tiny(weights="backbone.head"), backbone)
    backbone.head = head
    assert_source_matches(read_tiny(weights="head"), backbone)


def test_a_layer_that_may_change_the_outputs_stops_the_load():
    torch.save(prefixed_state("stem.", nn.Conv2d(3, 3, 1)) | prefixed_state("vit.", tiny_timm()), "a.ckpt")
    with pytest.raises(UserError, match=r"also has stem.*--model\.weights vit\.head"):
        load_tiny("a.ckpt")


def test_an_unused_layer_inside_the_vit_can_be_set_aside():
    model = tiny_timm()
    model.fc = nn.Linear(32, 3)
    torch.save(model.state_dict(), "a.ckpt")
    assert_source_matches(read_tiny(weights="head"), model)
    assert read_tiny(weights="head").dropped == ["fc.weight", "fc.bias"]


def test_a_layer_on_top_of_the_vits_head_stops_the_load():
    torch.save(prefixed_state("backbone.", tiny_timm()) | prefixed_state("fc.", nn.Linear(1000, 3)), "a.ckpt")
    with pytest.raises(UserError, match=r"own head, backbone\.head, and fc"):
        read_tiny()

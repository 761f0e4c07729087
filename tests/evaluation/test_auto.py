"""The `auto` method: its span and temperature, and what it chooses with and without images."""

import copy
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, noise, shake, tiny_vit
from vitpe.data.eval_batches import EvalTransform, read_all_images
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray
from vitpe.evaluation import auto
from vitpe.evaluation.auto import Calibrator, choose_without_images, initial_resize, synthetic_images
from vitpe.evaluation.inference import infer, infer_with_patches
from vitpe.models.resize import ResizeSpec, plan_resize, plan_span_resize, resize_model
from vitpe.utils.hardware import choose_hardware


@pytest.mark.parametrize(
    ("name", "args"),
    [
        (NAME, {}),
        (NAME, {"qk_norm": True}),
        (NAME, {"qkv_bias": False}),
        ("vit_base_patch16_xp_224", {}),
        ("vit_base_patch16_xp_224", {"qk_norm": False, "qkv_bias": True}),
        ("vit_small_patch16_18x2_224", {}),
        ("vit_dwee_patch16_reg1_gap_256", {}),
    ],
)
def test_a_temperature_folded_into_the_weights_scales_the_attention_logits(name, args, monkeypatch):
    model = tiny_vit(name=name, **args)
    images = torch.randn(2, 3, 16, 16)
    original_outputs = model(images)
    original_state = copy.deepcopy(model.state_dict())
    folded_outputs = vitpe.to_timm(resize_model(model, ResizeSpec((16, 16), "timm", temperature=0.3)))(images)

    original_attention = F.scaled_dot_product_attention

    def scaled_attention(queries, *args, **kwargs):
        return original_attention(0.3 * queries, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_attention)
    assert_close(folded_outputs, model(images))
    assert not torch.allclose(folded_outputs, original_outputs, atol=1e-4)
    assert_close(model.state_dict(), original_state, rtol=0, atol=0)


def test_a_span_runs_from_the_stretch_to_the_crop():
    model = tiny_vit((32, 32))

    def table_with_span(span):
        return resize_model(model, plan_span_resize(model, (16, 16), (span, span), 1)).position()

    assert_close(table_with_span(4), model.position((4, 4)))
    assert_close(table_with_span(8), model.position((4, 4), "crop"))
    center_of_6x6 = model.position((6, 6))[0, 1:].view(6, 6, -1)[1:5, 1:5]
    assert_close(table_with_span(6)[0, 1:].view(4, 4, -1), center_of_6x6)


@pytest.mark.parametrize(
    ("patch", "side", "span", "exponent"), [(8, 16, (4, 4), 0.75), (8, 64, None, 0.5), (4, 16, None, 0.5)]
)
def test_the_initial_resize_crops_only_large_patches_that_shrink(patch, side, span, exponent):
    resize = initial_resize(tiny_vit((32, 32), patch_size=patch), (side, side))
    entropy_factor = math.log((side // patch) ** 2 + 1) / math.log((32 // patch) ** 2 + 1)
    assert resize.span == span
    assert resize.temperature == pytest.approx(entropy_factor**exponent, abs=1e-3)


@pytest.mark.parametrize(("span", "temperature"), [(8, 1.0), (7, 0.679), (4, 1.0), (5, 0.561)])
def test_calibration_finds_a_planted_span_and_nearly_its_outputs(span, temperature):
    model = shake(tiny_vit((32, 32), classes=tuple("abcdefgh")), 0.15)
    # A smooth table, as trained ones are, so that nearby spans give nearby outputs.
    model.position.weight.data = type(model.position)((8, 8), 32, prefix=1, init="sincos", scale=2).weight.data
    hardware = choose_hardware("cpu")
    split = Split("train", ImageArray(noise(32)), np.zeros(32))
    images = read_all_images(split, EvalTransform((16, 16), model.preprocessing))
    planted = plan_span_resize(model, (16, 16), (span, span), temperature)
    target = infer_with_patches(resize_model(model, planted), images, hardware, max_grid=(4, 4))

    def squared_error(resize):
        return (infer(resize_model(model, resize), images, hardware) - target.outputs).square().mean()

    chosen = Calibrator(model, split, hardware, native_outputs=target.outputs).choose((16, 16))
    assert chosen.span == planted.span
    assert squared_error(chosen) < 0.1 * squared_error(initial_resize(model, (16, 16)))


@pytest.mark.parametrize("with_images", [False, True])
def test_export_takes_the_values_that_auto_chose(cli, trained, stripes, with_images):
    calibration = stripes if with_images else "none"
    (chosen,) = vitpe.evaluate(trained, sizes=8, methods="auto", calibration=calibration).rows
    rows, columns = chosen.settings["span"]
    span_flags = ("--span", f"{rows}x{columns}", "--temperature", chosen.settings["temperature"])
    cli("export", trained, "--size", 8, *span_flags, "--method", chosen.settings["method"], "--out", "stated")
    cli("export", trained, "--size", 8, "--method", "auto", "--calibration", calibration, "--out", "automatic")
    exported = vitpe.evaluate(["stated", "automatic"], sizes=8, methods="timm")
    assert [row.loss for row in exported.rows] == pytest.approx([chosen.loss, chosen.loss])


def resized_table(model, method):
    return resize_model(model, plan_resize(model, (32, 32), method)).position.weight


@pytest.mark.parametrize(
    ("tolerated", "expected"), [(["crop"], "crop"), (["timm"], "timm"), (["crop", "timm"], "timm")]
)
def test_with_no_images_auto_crops_only_where_interpolation_fails(tolerated, expected, monkeypatch):
    model = tiny_vit((64, 64), patch_size=8)
    tolerated_tables = [resized_table(model, method) for method in tolerated]

    def features(resized, images):
        """Its features are noise, unless it has its native size or a table that it tolerates."""
        if resized.size == (64, 64) or any(torch.equal(resized.position.weight, table) for table in tolerated_tables):
            return images.mean((2, 3))
        return torch.randn(len(images), 3)

    monkeypatch.setattr(auto, "feature_extractor", lambda resized: partial(features, resized))
    assert torch.equal(vitpe.to_timm(model, 32).pos_embed, resized_table(model, expected).reshape(1, 17, -1))


def test_with_no_images_auto_does_not_crop_where_that_is_worse_still(monkeypatch):
    model = tiny_vit((64, 64), patch_size=8)
    cropped_table = resized_table(model, "crop")

    def features(resized, images):
        native_features = images.mean((2, 3))
        if resized.size == (64, 64):
            return native_features
        if torch.equal(resized.position.weight, cropped_table):
            return -native_features
        return native_features.roll(1, 0)

    monkeypatch.setattr(auto, "feature_extractor", lambda resized: partial(features, resized))
    assert choose_without_images(model, (32, 32)) == ResizeSpec((32, 32), "timm")


@pytest.mark.parametrize(("patch", "side"), [(8, 64), (4, 16)])
def test_with_no_images_a_larger_size_or_a_small_patch_is_plainly_interpolated(patch, side):
    model = tiny_vit((32, 32), patch_size=patch)
    assert choose_without_images(model, (side, side)) == ResizeSpec((side, side), "timm")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_choosing_leaves_the_model_and_the_random_state_alone(dtype):
    model = tiny_vit((32, 48), patch_size=8, drop_rate=0.5).to(dtype).train()
    checksum = model.checksum()
    random_state = torch.get_rng_state()
    assert choose_without_images(model, (16, 24)) == choose_without_images(model, (16, 24))
    assert model.training
    assert model.checksum() == checksum
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_synthetic_images_differ_and_suit_any_shape():
    images = synthetic_images(channels=5, size=(24, 40))
    assert images.shape == (8, 5, 24, 40)
    assert len(images.unique(dim=0)) == 8


def test_resizing_a_whole_model_defaults_to_auto_and_resizing_a_table_does_not(cli, trained, stripes, monkeypatch):
    planted = ResizeSpec((8, 8), "timm", span=(4, 4), temperature=0.5)
    monkeypatch.setattr(auto, "choose_without_images", lambda model, size: planted)
    model = vitpe.load(trained)
    images = torch.randn(2, 3, 8, 8)
    vitpe.export(trained, "exported", size=8)
    for resized in (vitpe.load(trained, size=8), vitpe.to_timm(model, 8), vitpe.load("exported", method="timm")):
        assert_close(resized(images), resize_model(model, planted)(images))
    assert "span 4x4, temperature 0.5" in cli("predict", trained, stripes / "val", "--size", 8).err

    vitpe.export(trained, "table.safetensors", size=8, table_only=True)
    interpolated_table = vitpe.to_timm(model, 8, "timm").pos_embed
    assert torch.equal(load_file("table.safetensors")["pos_embed"], interpolated_table)

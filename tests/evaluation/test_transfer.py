import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, read_results, tiny_vit
from vitpe.evaluation.auto import choose_without_images, first_guess, synthetic_images
from vitpe.models.resize import ResizeSpec, plan_resize, resize_model, sampled_resize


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
def test_a_folded_temperature_scales_the_attention_logits(name, args, monkeypatch):
    model, images = tiny_vit(name=name, **args), torch.randn(2, 3, 16, 16)
    before, state = model(images), copy.deepcopy(model.state_dict())
    folded = vitpe.to_timm(resize_model(model, ResizeSpec((16, 16), "timm", temperature=0.3)))(images)
    attention = F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, *rest, **options: attention(0.3 * q, *rest, **options)
    )
    assert_close(folded, model(images))
    assert not torch.allclose(folded, before, atol=1e-4)
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_span_runs_from_the_stretch_to_the_crop():
    model = tiny_vit((32, 32))
    tables = {
        span: resize_model(model, sampled_resize(model, (16, 16), (span, span), 1)).position() for span in (4, 6, 8)
    }
    assert_close(tables[4], model.position((4, 4)))
    assert_close(tables[8], model.position((4, 4), "crop"))
    assert_close(tables[6][0, 1:].view(4, 4, -1), model.position((6, 6))[0, 1:].view(6, 6, -1)[1:5, 1:5])


@pytest.mark.parametrize("calibration", ["none", "stripes"])
def test_export_takes_the_values_that_auto_chose(cli, trained, stripes, calibration):
    images = ("--calibration", stripes if calibration == "stripes" else "none")
    cli("eval", trained, "--sizes", 8, "--methods", "auto", *images, "--out", "chosen")
    chosen = read_results("chosen")["rows"][0]
    span, temperature = "x".join(map(str, chosen["settings"]["span"])), chosen["settings"]["temperature"]
    cli(
        "export",
        trained,
        "--size",
        8,
        "--span",
        span,
        "--temperature",
        temperature,
        "--method",
        chosen["settings"]["method"],
        "--out",
        "stated",
    )
    cli("export", trained, "--size", 8, "--method", "auto", *images, "--out", "automatic")
    cli("eval", "stated", "automatic", "--sizes", 8, "--methods", "timm", "--out", "again")
    assert [row["loss"] for row in read_results("again")["rows"]] == pytest.approx([chosen["loss"]] * 2)


@pytest.mark.parametrize(
    ("patch", "side", "span", "exponent"), [(8, 16, (4, 4), 0.75), (8, 64, None, 0.5), (4, 16, None, 0.5)]
)
def test_the_first_guess_crops_only_large_patches_that_shrink(patch, side, span, exponent):
    move = first_guess(tiny_vit((32, 32), patch_size=patch), (side, side))
    ratio = math.log((side // patch) ** 2 + 1) / math.log((32 // patch) ** 2 + 1)
    assert (move.span, move.temperature) == (span, pytest.approx(ratio**exponent, abs=1e-3))


@pytest.mark.parametrize(
    ("tolerates", "expected"), [(["crop"], "crop"), (["timm"], "timm"), (["crop", "timm"], "timm")]
)
def test_with_no_images_auto_crops_only_where_interpolation_fails(tolerates, expected, monkeypatch):
    model = tiny_vit((64, 64), patch_size=8)
    tables = {
        name: resize_model(model, plan_resize(model, (32, 32), name)).position.weight for name in ("crop", "timm")
    }

    def forward(moved, images):
        """Its outputs are noise, unless it has its own size or a table that it tolerates."""
        is_sound = moved.size == (64, 64) or any(torch.equal(moved.position.weight, tables[name]) for name in tolerates)
        return images.mean((2, 3)) if is_sound else torch.randn(len(images), 3)

    monkeypatch.setattr("vitpe.evaluation.auto.pooled_features", lambda moved: partial(forward, moved))
    assert torch.equal(vitpe.to_timm(model, 32).pos_embed, tables[expected].reshape(1, 17, -1))


def test_with_no_images_auto_does_not_crop_where_that_is_worse_still(monkeypatch):
    model = tiny_vit((64, 64), patch_size=8)
    cropped = resize_model(model, plan_resize(model, (32, 32), "crop")).position.weight

    def forward(moved, images):
        means = images.mean((2, 3))
        if moved.size == (64, 64):
            return means
        return -means if torch.equal(moved.position.weight, cropped) else means.roll(1, 0)

    monkeypatch.setattr("vitpe.evaluation.auto.pooled_features", lambda moved: partial(forward, moved))
    assert choose_without_images(model, (32, 32)) == ResizeSpec((32, 32), "timm")


@pytest.mark.parametrize(("patch", "side"), [(8, 64), (4, 16)])
def test_with_no_images_a_larger_size_or_a_small_patch_is_plainly_interpolated(patch, side):
    assert choose_without_images(tiny_vit((32, 32), patch_size=patch), (side, side)) == ResizeSpec((side, side), "timm")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_choosing_leaves_the_model_and_the_random_state_alone(dtype):
    model = tiny_vit((32, 48), patch_size=8, drop_rate=0.5).to(dtype).train()
    checksum, random_state = model.checksum(), torch.get_rng_state()
    assert choose_without_images(model, (16, 24)) == choose_without_images(model, (16, 24))
    assert model.training and model.checksum() == checksum and torch.equal(torch.get_rng_state(), random_state)


def test_the_synthetic_images_differ_and_suit_any_shape():
    images = synthetic_images(5, (24, 40))
    assert images.shape == (8, 5, 24, 40) and len(images.unique(dim=0)) == 8


def test_every_way_to_resize_a_whole_model_takes_auto_and_a_table_does_not(cli, trained, stripes, monkeypatch):
    planted = ResizeSpec((8, 8), "timm", (4, 4), 0.5)
    monkeypatch.setattr("vitpe.evaluation.auto.choose_without_images", lambda model, size: planted)
    model, images = vitpe.load(trained), torch.randn(2, 3, 8, 8)
    vitpe.export(trained, "exported", size=8)
    for moved in (vitpe.load(trained, size=8), vitpe.to_timm(model, 8), vitpe.load("exported", method="timm")):
        assert_close(moved(images), resize_model(model, planted)(images))
    assert "span 4x4, temperature 0.5" in cli("predict", trained, stripes / "val", "--size", 8).err

    vitpe.export(trained, "table.safetensors", size=8, table_only=True)
    plain = vitpe.to_timm(model, 8, "timm").pos_embed
    assert torch.equal(load_file("table.safetensors")["pos_embed"], plain)

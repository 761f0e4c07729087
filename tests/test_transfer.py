import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import vitpe
from tests.builders import NAME, read_results, tiny_vit
from vitpe.transfer.auto import first_guess
from vitpe.transfer.methods import Move, apply_move, sampled_move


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
    folded = vitpe.to_timm(apply_move(model, Move((16, 16), "timm", temperature=0.3)))(images)
    attention = F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda q, *rest, **options: attention(0.3 * q, *rest, **options)
    )
    assert_close(folded, model(images))
    assert not torch.allclose(folded, before, atol=1e-4)
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_a_span_runs_from_the_stretch_to_the_crop():
    model = tiny_vit((32, 32))
    tables = {span: apply_move(model, sampled_move(model, (16, 16), (span, span), 1)).position() for span in (4, 6, 8)}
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
def test_the_rule_crops_only_large_patches_that_shrink(patch, side, span, exponent):
    move = first_guess(tiny_vit((32, 32), patch_size=patch), (side, side))
    ratio = math.log((side // patch) ** 2 + 1) / math.log((32 // patch) ** 2 + 1)
    assert (move.span, move.temperature) == (span, pytest.approx(ratio**exponent, abs=1e-3))

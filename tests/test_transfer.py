import copy
import json
import math
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import vitpe
from tests.builders import NAME, assert_same_outputs, read_results, save_timm, tiny_timm, tiny_vit
from vitpe.transfer import adapt
from vitpe.transfer.auto import by_rule
from vitpe.transfer.methods import Move, apply_move, sampled_move
from vitpe.transfer.teacher import TeacherTargets, on_grid


def record(folder):
    return json.loads(Path(folder, "config.json").read_text())["vitpe"]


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


@pytest.mark.parametrize("size", ["8", "12x24", "32"])
def test_adapting_brings_a_model_nearer_its_native_self(cli, stripes, size):
    source = save_timm(tiny_timm(num_classes=0), "source")
    printed = cli(
        "adapt", source, "--size", size, "--data.dataset", stripes / "train", "--steps", 60, "--out", "adapted"
    ).out
    adapted = record("adapted")["adapted"]
    assert (adapted["kept"], adapted["steps"], adapted["images"] + adapted["held_out"]) == ("adapted", 60, 96)
    assert "held-out" in printed

    cli("eval", source, "adapted", "--sizes", size, "--methods", "auto", "--data.dataset", stripes, "--out", "report")
    before, after = (row["agreement"] for row in read_results("report")["rows"])
    assert after > before
    images = torch.randn(2, 3, *adapted["size"])
    stock = timm.create_model("local-dir:adapted", pretrained=True).eval()
    assert_same_outputs(stock(images), vitpe.load("adapted")(images))


@pytest.mark.parametrize("seed", range(5))
def test_a_lessons_tokens_follow_its_crop_and_its_mirroring(seed):
    def places(height, width):
        axes = ((torch.arange(side) + 0.5) * 255 / side for side in (height, width))
        return torch.stack(torch.meshgrid(*axes, indexing="ij")).expand(2, -1, -1, -1)

    unused = torch.zeros(2)
    targets = TeacherTargets(unused, places(16, 24), places(32, 48), unused, unused, places(8, 12)[:, None])
    batch = targets.cropped("bilinear", torch.Generator().manual_seed(seed)).mirrored(torch.tensor([True, False]))
    assert batch.images.shape == targets.images.shape and batch.tokens.numel() < targets.tokens.numel()
    assert (on_grid(batch.tokens, (2, 2)) - on_grid(batch.images[:, None], (2, 2))).abs().max() < 2
    assert torch.equal(batch.images[0], batch.images[1].flip(-1))


def test_a_step_budget_repeats_and_a_run_brings_its_own_images(cli, trained):
    for out in ("first", "second"):
        assert "images of 'train'" in cli("adapt", trained, "--size", 8, "--steps", 10, "--out", out).err
    assert Path("first/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()


def test_a_result_worse_than_auto_is_never_returned(cli, trained, monkeypatch):
    def ruin(start, *arguments, **options):
        student = copy.deepcopy(start)
        student.backbone.head.weight.data.neg_()
        return student, 1

    monkeypatch.setattr(adapt, "distil", ruin)
    assert "did not improve" in cli("adapt", trained, "--size", 12, "--out", "adapted").out
    assert record("adapted")["adapted"]["kept"] == "auto"
    assert torch.equal(vitpe.load("adapted").backbone.head.weight, vitpe.load(trained).backbone.head.weight)


def test_a_spent_time_budget_still_ends_in_a_model(cli, trained, monkeypatch):
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr(adapt.time, "monotonic", lambda: next(clock))
    cli("adapt", trained, "--size", 8, "--minutes", 1, "--out", "adapted")
    assert record("adapted")["adapted"]["steps"] == 0
    assert vitpe.load("adapted").spec.size == (8, 8)


def test_too_few_images_get_a_clear_message(cli, trained, stripes):
    assert "20 readable images" in cli.refusal("adapt", trained, "--size", 8, "--data.dataset", stripes / "val/down")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("patch", "side", "span", "exponent"), [(8, 16, (4, 4), 0.75), (8, 64, None, 0.5), (4, 16, None, 0.5)]
)
def test_the_rule_crops_only_large_patches_that_shrink(patch, side, span, exponent):
    move = by_rule(tiny_vit((32, 32), patch_size=patch), (side, side))
    ratio = math.log((side // patch) ** 2 + 1) / math.log((32 // patch) ** 2 + 1)
    assert (move.span, move.temperature) == (span, pytest.approx(ratio**exponent, abs=1e-3))

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import timm
import torch
import yaml
from torch.testing import assert_close

import vitpe
from tests.support.builders import (
    TINY_FLAGS,
    assert_same_outputs,
    read_checkpoint,
    read_csv,
    read_results,
    save_timm,
    tiny_timm,
    write_stripes,
    write_tree,
)

SHORT = ("--trainer.max_steps", 2, "--sweep.methods", "[timm]", "--out", "tuned")
STOCK_TIMM = """
import sys, timm, torch, torchvision
model = timm.create_model("local-dir:exported", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
images, labels = next(iter(torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(sys.argv[1], transform), 999)))
assert not any(name.startswith("vitpe") for name in sys.modules)
torch.save((images, labels, model(images).detach(), model.pretrained_cfg["label_names"]), "stock.pt")
"""


def changed(before, after):
    before, after = (vitpe.load(source).state_dict() for source in (before, after))
    return {key for key in before if not torch.equal(before[key], after[key])}


@pytest.mark.parametrize(("position", "size"), [("learned_1d", "24"), ("learned_2d", "16x24")])
def test_train_finetune_export_and_open_in_stock_timm(cli, stripes, position, size):
    preprocessing = ("--data.mean", "[0.5,0.5,0.5]", "--data.crop_pct", 0.875)
    flags = ("--data.dataset", stripes, "--model.position", position, "--trainer.max_epochs", 2, *preprocessing)
    cli("train", *TINY_FLAGS, *flags, "--out", "first")
    outcome = cli("finetune", "first", "--size", size, *SHORT)
    assert "before fine-tuning" in outcome.out and "resized the table (4x4 to " in outcome.err
    cli("export", "tuned", "--out", "exported")
    cli("eval", "tuned", "--sizes", size, "--methods", "timm", "--out", "report")
    subprocess.run([sys.executable, "-c", STOCK_TIMM, stripes / "val"], check=True)

    images, labels, logits, names = torch.load("stock.pt")
    shutil.copy("tuned/last.ckpt", "alone.ckpt")
    model, row = vitpe.load("alone.ckpt"), read_results("report")["rows"][0]
    assert (model.spec.position, model.position.grid) == (position, (images.shape[2] // 4, 6))
    assert_close(model(images), logits, atol=1e-4, rtol=0)
    assert row["top1"] == pytest.approx(100 * (logits.argmax(1) == labels).float().mean().item())
    assert row["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-5)
    assert (names, row["preprocessing"]["crop_pct"]) == (["across", "down", "plain"], 0.875)
    assert row["preprocessing"]["mean"] == [0.5, 0.5, 0.5]


def test_the_users_size_and_rate_hold_from_the_first_step(cli, trained):
    cli("finetune", trained, "--size", 24, "--optim.lr", "1e-4", *SHORT)
    assert float(read_csv("tuned/metrics.csv")[0]["lr"]) == 1e-4
    checkpoint = read_checkpoint("tuned/last.ckpt")
    assert (checkpoint["global_step"], checkpoint["vitpe"]["model"]["grid"]) == (2, (6, 6))


def test_before_is_the_zero_shot_score_at_the_new_size(cli, trained):
    cli("finetune", trained, "--size", 8, "--method", "timm", *SHORT)
    cli("eval", trained, "--sizes", 8, "--methods", "timm", "--out", "report")
    assert read_results("tuned")["before"]["loss"] == pytest.approx(read_results("report")["rows"][0]["loss"])


def test_the_stored_config_repeats_a_fine_tune(cli, trained):
    cli("finetune", trained, "--size", 24, *SHORT)
    cli("train", "--config", "tuned/config.yaml", "--out", "again")
    assert not changed("tuned", "again")


def test_other_data_forgets_the_old_limits(cli, trained, stripes):
    cli("finetune", trained, "--data.limit_val", 6, *SHORT)
    same, other = (
        yaml.safe_load(cli("finetune", "tuned", "--data.dataset", name, "--print_config").out)["data"]
        for name in (stripes, "fashion_sample")
    )
    assert (same["limit_val"], other["limit_val"], other["batch_size"]) == (6, None, 16)


def test_new_classes_get_a_new_head_that_starts_useful(cli, trained):
    write_stripes(Path("other"), classes=("x", "y"))
    notes = cli("finetune", trained, "--data.dataset", "other", *SHORT).err
    assert "re-initialised the head (2 classes" in notes
    assert vitpe.load("tuned").spec.classes == ("x", "y")
    assert read_results("tuned")["before"]["top1"] > 80


@pytest.mark.parametrize("name", ["vit_small_patch14_reg4_dinov2", "deit_tiny_distilled_patch16_224"])
def test_a_foreign_model_without_a_head_is_fine_tuned_and_exported(cli, stripes, name):
    cli(
        "finetune",
        save_timm(tiny_timm(name, num_classes=0), "source"),
        "--data.dataset",
        stripes,
        "--size",
        "12x20",
        *SHORT,
    )
    cli("export", "tuned", "--out", "exported")
    images = torch.randn(2, 3, 12, 20)
    assert_same_outputs(
        timm.create_model("local-dir:exported", pretrained=True).eval()(images), vitpe.load("tuned")(images)
    )


def test_an_imagenet_subset_keeps_the_head_and_its_indices(cli):
    write_stripes(Path("two"), classes=("n02102040", "n03000684"))
    cli("finetune", save_timm(tiny_timm(), "source"), "--data.dataset", "two", "--tune", "head", *SHORT)
    gained = vitpe.load("tuned").backbone.head.bias - vitpe.load("source").backbone.head.bias
    assert gained[[217, 491]].min() > 0 > gained.median()


def test_a_new_patch_size_keeps_the_grid_and_the_accuracy(cli, trained):
    notes = cli("finetune", trained, "--size", 32, "--model.args.patch_size", 8, *SHORT).err
    model = vitpe.load("tuned")
    assert "the patch kernel (4 to 8)" in notes
    assert (model.patch, model.position.grid) == ((8, 8), (4, 4))
    assert read_results("tuned")["before"]["top1"] > 75


@pytest.mark.parametrize(("tune", "words"), [("head", ("head",)), ("table_norms", ("position", "norm"))])
def test_only_what_is_named_trains(cli, trained, tune, words):
    cli("finetune", trained, "--tune", tune, *SHORT)
    expected = {key for key in vitpe.load(trained).state_dict() if any(word in key for word in words)}
    assert changed(trained, "tuned") == expected


def test_another_architecture_is_refused(cli, trained):
    assert "model.args.depth" in cli.refusal("finetune", trained, "--model.args.depth", 3)
    assert "28 or 32" in cli.refusal("finetune", trained, "--size", 30)
    assert not Path("runs").exists()


def test_numbered_labels_do_not_inherit_imagenets_names(cli):
    write_tree("leaves/images", *(f"{index}.png" for index in range(8)))
    Path("leaves/labels.csv").write_text("".join(f"{index}.png,{index % 2}\n" for index in range(8)))
    cli("finetune", save_timm(tiny_timm(), "source"), "--data.dataset", "leaves", *SHORT)
    assert vitpe.load("tuned").spec.classes == ("0", "1")


def test_preprocessing_that_an_export_changed_is_kept(cli, trained):
    cli("export", trained, "--data.crop_pct", 0.5, "--out", "exported")
    cli("finetune", "exported", *SHORT)
    assert vitpe.load("tuned").spec.preprocessing.crop_pct == 0.5

"""`vitpe finetune`: a new size, patch, dataset or head, and the guard against ending with worse weights."""

import shutil
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
import yaml
from torch.testing import assert_close
from torch.utils.data import default_collate
from torchvision.datasets import ImageFolder

import vitpe
from tests.support.builders import (
    TINY_FLAGS,
    assert_same_outputs,
    column,
    read_checkpoint,
    read_results,
    save_timm,
    tiny_timm,
    write_stripes,
    write_tree,
)
from tests.training.helpers import fake_val_top1

TWO_STEPS = ("--trainer.max_steps", 2, "--sweep.methods", "[timm]", "--out", "tuned")
HARMFUL = (
    "--optim.lr",
    1,
    "--trainer.max_epochs",
    1,
    "--sweep.sizes",
    "[16]",
    "--sweep.methods",
    "[timm]",
    "--out",
    "tuned",
)
RUN_IN_STOCK_TIMM = """
import sys, timm, torch
model = timm.create_model("local-dir:exported", pretrained=True).eval()
torch.save(model(torch.load("images.pt")).detach(), "logits.pt")
assert not any(name.startswith("vitpe") for name in sys.modules)
"""


def changed_keys(source, other_source):
    state_dict = vitpe.load(source).state_dict()
    other_state_dict = vitpe.load(other_source).state_dict()
    return {key for key in state_dict if not torch.equal(state_dict[key], other_state_dict[key])}


def load_export_in_timm():
    return timm.create_model("local-dir:exported", pretrained=True).eval()


# A new size


def train_finetune_and_export(cli, dataset, position, size):
    """Write the folders tuned and exported, and return the outcome of the fine-tune."""
    preprocessing = ("--data.mean", "[0.5,0.5,0.5]", "--data.crop_pct", 0.875)
    flags = ("--data.dataset", dataset, "--model.position", position, "--trainer.max_epochs", 2)
    cli("train", *TINY_FLAGS, *flags, *preprocessing, "--out", "first")
    outcome = cli("finetune", "first", "--size", size, *TWO_STEPS)
    cli("export", "tuned", "--out", "exported")
    return outcome


@pytest.mark.parametrize(
    ("position", "size"), [pytest.param("learned_1d", "24", marks=pytest.mark.slow), ("learned_2d", "16x24")]
)
def test_a_fine_tune_at_a_new_size_scores_the_same_in_stock_timm(cli, stripes, position, size):
    outcome = train_finetune_and_export(cli, stripes, position, size)
    assert "resized the table (4x4 to " in outcome.err
    assert "before fine-tuning" in outcome.out

    timm_model = load_export_in_timm()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm_model))
    images, labels = default_collate(list(ImageFolder(stripes / "val", transform)))
    logits = timm_model(images)
    assert timm_model.pretrained_cfg["label_names"] == ["across", "down", "plain"]

    model = vitpe.load(shutil.copy("tuned/last.ckpt", "without_its_folder.ckpt"))
    assert model.spec.position == position
    assert model.position.grid == (images.shape[2] // 4, 6)
    assert_close(model(images), logits, atol=1e-4, rtol=0)

    cli("eval", "tuned", "--sizes", size, "--methods", "timm", "--out", "report")
    row = read_results("report")["rows"][0]
    assert row["top1"] == pytest.approx(100 * (logits.argmax(1) == labels).float().mean().item())
    assert row["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
    assert row["preprocessing"]["crop_pct"] == 0.875
    assert row["preprocessing"]["mean"] == [0.5, 0.5, 0.5]


@pytest.mark.slow
@pytest.mark.parametrize(("position", "size"), [("learned_1d", "24"), ("learned_2d", "16x24")])
def test_an_exported_fine_tune_runs_in_a_process_without_vitpe(cli, stripes, position, size):
    train_finetune_and_export(cli, stripes, position, size)
    model = vitpe.load("tuned/last.ckpt")
    images = torch.randn(4, 3, *model.size)
    torch.save(images, "images.pt")
    subprocess.run([sys.executable, "-c", RUN_IN_STOCK_TIMM], check=True)
    assert_close(torch.load("logits.pt"), model(images), atol=1e-4, rtol=0)


def test_the_users_size_and_learning_rate_hold_from_the_first_step(cli, trained):
    cli("finetune", trained, "--size", 24, "--optim.lr", "1e-4", *TWO_STEPS)
    assert column("tuned", "lr")[0] == 1e-4
    checkpoint = read_checkpoint("tuned/last.ckpt")
    assert checkpoint["global_step"] == 2
    assert checkpoint["vitpe"]["model"]["grid"] == (6, 6)


def test_the_starting_score_is_the_sources_at_the_new_size(cli, trained):
    cli("finetune", trained, "--size", 8, "--method", "timm", *TWO_STEPS)
    expected = vitpe.evaluate(trained, sizes=[8], methods=["timm"]).rows[0].loss
    assert read_results("tuned")["before"]["loss"] == pytest.approx(expected)


def test_a_new_patch_size_keeps_the_grid_and_the_accuracy(cli, trained):
    outcome = cli("finetune", trained, "--size", 32, "--model.args.patch_size", 8, *TWO_STEPS)
    assert "the patch kernel (4 to 8)" in outcome.err
    model = vitpe.load("tuned")
    assert model.patch == (8, 8)
    assert model.position.grid == (4, 4)
    assert read_results("tuned")["before"]["top1"] > 75


def test_another_architecture_or_an_impossible_size_is_refused(cli, trained):
    assert "model.args.depth" in cli.refusal("finetune", trained, "--model.args.depth", 3)
    assert "28 or 32" in cli.refusal("finetune", trained, "--size", 30)
    assert not Path("runs").exists()


# Settings


@pytest.mark.slow
def test_the_stored_config_repeats_a_fine_tune(cli, trained):
    cli("finetune", trained, "--size", 24, *TWO_STEPS)
    cli("train", "--config", "tuned/config.yaml", "--out", "again")
    assert not changed_keys("tuned", "again")


def test_another_dataset_inherits_the_batch_size_but_not_the_limits(cli, trained, stripes):
    def data_config(dataset):
        return yaml.safe_load(cli("finetune", "tuned", "--data.dataset", dataset, "--print_config").out)["data"]

    cli("finetune", trained, "--data.limit_val", 6, *TWO_STEPS)
    assert data_config(stripes)["limit_val"] == 6
    other = data_config("fashion_sample")
    assert other["limit_val"] is None
    assert other["batch_size"] == 16


def test_preprocessing_that_an_export_changed_is_kept(cli, trained):
    cli("export", trained, "--data.crop_pct", 0.5, "--out", "exported")
    cli("finetune", "exported", *TWO_STEPS)
    assert vitpe.load("tuned").spec.preprocessing.crop_pct == 0.5


@pytest.mark.parametrize(
    ("tune", "key_parts"),
    [pytest.param("head", ("head",), marks=pytest.mark.slow), ("table_norms", ("position", "norm"))],
)
def test_only_the_parameters_that_tune_names_are_trained(cli, trained, tune, key_parts):
    cli("finetune", trained, "--tune", tune, *TWO_STEPS)
    expected = {key for key in vitpe.load(trained).state_dict() if any(part in key for part in key_parts)}
    assert changed_keys(trained, "tuned") == expected


# The head


def test_new_classes_get_a_new_head_that_is_accurate_from_the_start(cli, trained):
    write_stripes(Path("other"), classes=("x", "y"))
    outcome = cli("finetune", trained, "--data.dataset", "other", *TWO_STEPS)
    assert "re-initialised the head (2 classes" in outcome.err
    assert vitpe.load("tuned").spec.classes == ("x", "y")
    assert read_results("tuned")["before"]["top1"] > 80


@pytest.mark.parametrize(
    "name", ["vit_small_patch14_reg4_dinov2", pytest.param("deit_tiny_distilled_patch16_224", marks=pytest.mark.slow)]
)
def test_a_timm_model_without_a_head_is_fine_tuned_and_exported(cli, stripes, name):
    source = save_timm(tiny_timm(name, num_classes=0), "source")
    cli("finetune", source, "--data.dataset", stripes, "--size", "12x20", *TWO_STEPS)
    cli("export", "tuned", "--out", "exported")
    images = torch.randn(2, 3, 12, 20)
    assert_same_outputs(load_export_in_timm()(images), vitpe.load("tuned")(images))


def test_an_imagenet_subset_keeps_the_head_and_its_indices(cli):
    index_by_synset = {"n02102040": 217, "n03000684": 491}
    write_stripes(Path("subset"), classes=tuple(index_by_synset))
    source = save_timm(tiny_timm(), "source")
    cli("finetune", source, "--data.dataset", "subset", "--tune", "head", *TWO_STEPS)

    bias_change = vitpe.load("tuned").backbone.head.bias - vitpe.load(source).backbone.head.bias
    assert bias_change[list(index_by_synset.values())].min() > 0
    assert bias_change.median() < 0


def test_numbered_labels_do_not_inherit_imagenets_names(cli):
    write_tree("leaves/images", *(f"{index}.png" for index in range(8)))
    Path("leaves/labels.csv").write_text("".join(f"{index}.png,{index % 2}\n" for index in range(8)))
    cli("finetune", save_timm(tiny_timm(), "source"), "--data.dataset", "leaves", *TWO_STEPS)
    assert vitpe.load("tuned").spec.classes == ("0", "1")


# A fine-tune that does harm


def position_table(source):
    return vitpe.load(source).position.weight


def test_a_harmful_fine_tune_says_so_and_keeps_the_starting_weights(cli, trained):
    printed = cli("finetune", trained, *HARMFUL).out
    assert "tuned now stands for the starting weights" in printed
    assert torch.equal(position_table("tuned/best.ckpt"), position_table(trained))

    change = read_results("tuned")["change"]
    paired = vitpe.evaluate(["tuned", "tuned/last.ckpt"], sizes=16, methods="timm").rows[1].versus_baseline
    assert change == asdict(paired)
    assert paired.high < 0
    assert str(paired) in printed

    cli("train", "--resume", "tuned")
    assert read_results("tuned")["change"] == change


@pytest.mark.slow
def test_a_harmful_fine_tune_keeps_its_start_even_if_a_partial_validation_prefers_it(cli, trained, monkeypatch):
    fake_val_top1(monkeypatch, [101.0])
    printed = cli("finetune", trained, *HARMFUL, "--trainer.limit_val_batches", 1).out
    assert "tuned now stands for the starting weights, in start.ckpt" in printed
    assert torch.equal(position_table("tuned"), position_table(trained))
    assert not torch.equal(position_table("tuned/best.ckpt"), position_table(trained))

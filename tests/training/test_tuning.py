"""The cheap ways to fine-tune: a probe, LoRA and the last blocks, and how `auto` chooses among them."""

import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
import timm
import torch
from torch.testing import assert_close
from torchvision.datasets import ImageFolder

import vitpe
from tests.support.builders import assert_same_outputs, read_results, save_timm, tiny_timm, weights
from tests.support.mishaps import at_batch, suggested
from tests.training.helpers import assert_same_weights, fake_val_top1, saved_step
from vitpe.errors import UserError
from vitpe.models.vit import ViT

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def backbone():
    return save_timm(tiny_timm(num_classes=0, depth=3), "backbone")


@pytest.fixture
def finetune(backbone, stripes):
    def run(**overrides):
        return vitpe.finetune(backbone, {"data.dataset": stripes, "sweep.sizes": []} | overrides)

    return run


def changed_parameters(model, source):
    original = vitpe.load(source).state_dict()
    return {
        key for key, value in model.state_dict().items() if key not in original or not torch.equal(value, original[key])
    }


def test_a_probe_runs_each_image_once_and_changes_only_the_head(finetune, backbone, monkeypatch):
    images_seen = Counter()
    embed = ViT.embed

    def counting_embed(model, images, *args):
        images_seen[images.shape[-1]] += len(images)
        return embed(model, images, *args)

    monkeypatch.setattr(ViT, "embed", counting_embed)
    monkeypatch.setattr("vitpe.evaluation.evaluate.analyze_errors", lambda *args: None)
    run = finetune(tune="probe", **{"sweep.sizes": [8]})
    assert images_seen == {16: 96 + 60, 8: 96 + 60}
    assert changed_parameters(run.model, backbone) == {"backbone.head.weight", "backbone.head.bias"}
    assert run.results.native.top1 > 80
    assert run.results.training.steps == 0


def test_a_probes_folder_is_a_source_that_scores_as_the_run_did(cli, finetune):
    run = finetune(tune="probe", out="run", **{"sweep.sizes": [8]})
    cli("eval", "run", "--sizes", 16, "--methods", "timm", "--out", "report")
    assert read_results("report")["native"]["loss"] == pytest.approx(run.results.native.loss)
    cli("export", "run", "--out", "exported")
    assert_same_outputs(timm.create_model("local-dir:exported", pretrained=True).eval()(IMAGES), run.model(IMAGES))
    assert f"{run.results.native.top1:.1f}% top-1" in Path("exported/README.md").read_text()
    assert_same_outputs(vitpe.Classifier.load_from_checkpoint("run/last.ckpt").eval()(IMAGES), run.model(IMAGES))


def test_a_probe_knows_the_images_that_it_was_fitted_to(cli, finetune, stripes):
    finetune(tune="probe", out="run")
    shutil.copytree(stripes / "train", "copy")
    assert "learned from" in cli.refusal("eval", "run", "--data.dataset", "copy", "--data.holdout", 0)


def test_each_size_of_a_sweep_scores_as_a_probe_at_that_size_does(finetune):
    swept = finetune(tune="probe", **{"sweep.sizes": [8, "16x24"]}).results
    assert [row.size for row in swept.rows] == [(8, 8), (16, 24), (16, 16)]
    for row in swept.rows[:2]:
        assert finetune(tune="probe", size=list(row.size)).results.native.loss == pytest.approx(row.loss, rel=1e-4)


def test_a_probe_that_was_interrupted_is_fitted_again(cli, finetune, backbone, stripes, monkeypatch):
    finetune(tune="probe", out="whole")
    with monkeypatch.context() as patch:
        patch.setattr("vitpe.training.probe.score_models", lambda *args, **kwargs: signal.raise_signal(signal.SIGINT))
        outcome = cli.attempt("finetune", backbone, "--data.dataset", stripes, "--tune", "probe", "--out", "run")
    assert outcome.status == 130
    cli(*suggested(outcome.err))
    assert_same_weights("run", "whole")


@pytest.mark.parametrize(
    ("overrides", "tune"),
    [
        ({}, "probe"),
        ({"size": 24, "trainer.precision": "32-true"}, "probe"),
        ({"trainer.max_steps": 1}, "all"),
        pytest.param({"size": 8}, "all", marks=pytest.mark.slow),
        pytest.param({"model.args.patch_size": 2}, "all", marks=pytest.mark.slow),
    ],
)
def test_auto_probes_a_published_backbone_unless_it_has_to_train(finetune, overrides, tune):
    assert finetune(**overrides).config["tune"] == tune


def test_auto_trains_on_a_larger_dataset_and_from_a_run(finetune, trained, monkeypatch):
    monkeypatch.setattr("vitpe.config.resolve._FINETUNE_IMAGES_SEEN", 1)
    assert vitpe.finetune(trained, {"new_head": True, "sweep.sizes": []}).config["tune"] == "all"
    monkeypatch.setattr("vitpe.training.finetune._MAX_IMAGES_FOR_AUTO_PROBE", 96)
    assert finetune().config["tune"] == "all"


def test_lora_changes_each_matrix_at_its_rank_and_ends_as_a_plain_model(cli, finetune, backbone):
    run = finetune(tune="lora", lora_rank=2, out="run", **{"trainer.max_steps": 4, "optim.lr": 1e-3})
    original = vitpe.load(backbone).state_dict()
    matrices = [key for key, value in original.items() if ".blocks." in key and value.ndim == 2]
    assert changed_parameters(run.model, backbone) == {
        *matrices,
        "position.weight",
        "backbone.head.weight",
        "backbone.head.bias",
    }
    for key in matrices:
        assert torch.linalg.matrix_rank(run.model.state_dict()[key] - original[key], rtol=1e-3) == 2

    assert any(key.endswith(".down") for key in weights("run"))
    assert_close(vitpe.load("run").state_dict(), run.model.state_dict(), rtol=0, atol=0)
    assert_same_outputs(vitpe.Classifier.load_from_checkpoint("run/last.ckpt").eval()(IMAGES), run.model(IMAGES))
    cli("export", "run", "--out", "exported")
    assert_same_outputs(timm.create_model("local-dir:exported", pretrained=True).eval()(IMAGES), run.model(IMAGES))


def test_a_lora_run_resumes_exactly(cli, backbone, stripes, monkeypatch):
    flags = ["--data.dataset", stripes, "--tune", "lora", "--trainer.max_steps", 5, "--sweep.sizes", "[]"]
    flags += ["--optim.lr", 0.01, "--optim.ema_decay", 0.9]
    cli("finetune", backbone, *flags, "--out", "whole")
    with monkeypatch.context() as patch:
        at_batch(2, lambda: signal.raise_signal(signal.SIGINT), patch)
        assert cli.attempt("finetune", backbone, *flags, "--out", "run").status == 130
    cli("train", "--resume", "run")
    assert_same_weights("run", "whole")


@pytest.mark.parametrize(("tune_blocks", "blocks"), [(None, {"2"}), (2, {"1", "2"})])
def test_last_blocks_trains_those_with_the_norm_and_the_head(finetune, backbone, tune_blocks, blocks):
    run = finetune(tune="last_blocks", tune_blocks=tune_blocks, **{"trainer.max_steps": 2})
    changed = [key.split(".") for key in changed_parameters(run.model, backbone)]
    assert {parts[1] for parts in changed} == {"blocks", "norm", "head"}
    assert {parts[2] for parts in changed if parts[1] == "blocks"} == blocks


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"tune": "last_blocks", "tune_blocks": 4}, "this model has 3 blocks"),
        ({"tune": "lora", "tune_blocks": 1}, "goes with --tune last_blocks"),
    ],
)
def test_a_count_of_blocks_that_cannot_apply_is_refused(finetune, overrides, message):
    with pytest.raises(ValueError, match=message):
        finetune(**overrides)


def test_early_stopping_finishes_a_run_and_a_resume_adds_nothing(cli, train, monkeypatch):
    fake_val_top1(monkeypatch, [50.0, 60.0, 55.0, 58.0, 99.0, 99.0, 99.0])
    outcome = train("--trainer.max_epochs", 6, "--trainer.early_stopping_patience", 2)
    assert "Early stopping" in outcome.out
    assert (saved_step("run"), saved_step("run", "best.ckpt")) == (4 * 6, 2 * 6)
    cli("train", "--resume", "run")
    assert read_results("run")["training"] | {"seconds": 0} == {
        "steps": 24,
        "finished": True,
        "seconds": 0,
        "parameters": 27715,
    }


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [(["8"], [[8, 8], [16, 16]]), (["8", "8x12"], [[8, 8], [8, 12], [16, 16]]), (["[]"], [[16, 16]])],
)
def test_sweep_sizes_are_taken_as_the_sizes_of_eval_are(train, flags, sizes):
    train("--sweep.sizes", *flags, "--trainer.max_steps", 1)
    assert [row["size"] for row in read_results("run")["rows"]] == sizes


def test_a_probe_says_when_it_has_too_few_images_to_calibrate(finetune):
    assert any("not calibrated" in note for note in finetune(tune="probe", **{"data.limit_train": 3}).results.notes)
    assert not any("not calibrated" in note for note in finetune(tune="probe").results.notes)


def test_a_key_of_another_mode_is_never_silently_ignored(finetune, caplog):
    with pytest.raises(UserError, match="lora_rank goes with --tune lora"):
        finetune(lora_rank=4)
    finetune(tune="probe", **{"optim.lr": 0.1})
    assert "does not use optim.lr" in caplog.text


def test_data_in_place_of_the_overrides_is_told_where_to_go(backbone, stripes):
    photos = ImageFolder(stripes / "train")
    for overrides in (photos, str(stripes), {"train": photos}):
        with pytest.raises(UserError, match=r"data\.dataset"):
            vitpe.finetune(backbone, overrides)

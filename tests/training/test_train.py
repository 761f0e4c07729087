"""A whole run: its folder, its results, and the settings that change how it trains."""

import os
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock

import vitpe
from tests.support.builders import (
    EVERYTHING,
    TINY_FLAGS,
    column,
    read_checkpoint,
    read_results,
    weights,
    write_stripes,
    write_tree,
)
from tests.support.mishaps import at_batch
from tests.training.helpers import assert_same_weights, raising, saved_step
from vitpe.training.classifier import Classifier

# The folder


def test_a_run_learns_and_fills_its_folder(trained):
    assert {path.name for path in trained.iterdir()} == {
        "config.yaml",
        "metrics.csv",
        "last.ckpt",
        "best.ckpt",
        "results.json",
        "results.csv",
        "report.html",
        "predictions.csv",
        "per_class.csv",
    }
    results = read_results(trained)
    row = results["rows"][0]
    assert results["format"] == 2
    assert results["split"] == "val"
    assert row["n"] == 60
    assert row["top1"] > 80
    assert row["top1"] == pytest.approx(column(trained, "val_top1")[-1], abs=1e-3)


@pytest.fixture
def train_in_python(trained):
    def run(out=None, **kwargs):
        return vitpe.train(trained / "config.yaml", {"out": out, "trainer.max_steps": 1}, **kwargs)

    return run


def test_each_run_gets_a_new_folder_in_the_default_root_dir(train_in_python):
    first = train_in_python(default_root_dir="experiments")
    second = train_in_python(default_root_dir=Path("experiments"))
    assert first.folder == Path("experiments/stripes_16")
    assert first.config["out"] == "experiments/stripes_16"
    assert sorted(Path("experiments").iterdir()) == [first.folder, second.folder]
    assert saved_step(first.folder) == saved_step(second.folder) == 1


def test_out_wins_over_the_default_root_dir(train_in_python):
    assert train_in_python(out="run", default_root_dir="experiments").folder == Path("run")
    assert list(Path().iterdir()) == [Path("run")]


def test_without_out_or_a_default_root_dir_no_folder_is_kept(train_in_python):
    run = train_in_python()
    assert run.folder is None
    assert run.config["out"] is None
    assert not list(Path().iterdir())


def test_a_fine_tunes_default_folder_is_named_after_its_source(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    overrides = {"size": 8, "method": "timm", "trainer.max_steps": 1, "sweep.sizes": [8]}
    run = vitpe.finetune(trained, overrides, default_root_dir="~/experiments")
    assert run.folder == tmp_path / "home/experiments/trained_8"
    assert saved_step(run.folder) == 1


@pytest.mark.slow
def test_the_commands_default_root_dir_is_runs(cli, stripes):
    outcome = cli("train", *TINY_FLAGS, "--data.dataset", stripes, "--trainer.max_steps", 1)
    assert "The run is in runs/stripes_16," in outcome.out
    cli("finetune", "runs/stripes_16", "--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--sweep.methods", "[timm]")
    assert saved_step("runs/stripes_16_16") == 1


def test_two_jobs_cannot_share_a_folder(train):
    with FileLock("run/.lock"):
        assert "Another job" in train(status=2).err
    assert not Path("run/config.yaml").exists()


def test_the_stored_config_repeats_the_run(cli, train):
    flags = (*EVERYTHING, "--data.limit_train", 40, "--data.classes", 2)
    train(*flags)
    assert len(yaml.safe_load(Path("run/config.yaml").read_text())["data"]["classes"]) == 2
    cli("train", "--config", "run/config.yaml", "--out", "again")
    assert_same_weights("again", "run")

    train(*flags, "--seed", 1, out="other_seed")
    assert not torch.equal(weights("other_seed")["model.position.weight"], weights("run")["model.position.weight"])


def test_a_run_names_its_hardware_and_ends_with_scores_from_half_to_twice_its_size(train):
    outcome = train("--sweep.sizes", "null")
    assert "CPU, float32" in outcome.err
    assert "images/s" in outcome.err
    assert [row["size"] for row in read_results("run")["rows"]] == [[side, side] for side in (8, 12, 16, 24, 32)]
    assert "size" in outcome.out
    assert "timm" in outcome.out


def test_tensorboard_gets_the_metrics_too(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("--trainer.logger", "tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    assert events.Scalars("val_top1")[-1].value == pytest.approx(column("run", "val_top1")[-1], abs=1e-3)


# Optimization


@pytest.mark.slow
def test_the_ema_keeps_up_with_a_short_run(train):
    train("--optim.ema_decay", 0.9999, "--optim.lr", "4e-3", "--trainer.max_epochs", 9, "--trainer.max_steps", 50)
    assert column("run", "val_top1")[-1] > 70


def test_the_ema_is_what_is_loaded_and_exported(cli, train):
    train("--optim.ema_decay", 0.9999)
    table = vitpe.load("run").position.weight
    assert torch.equal(table, weights("run")["ema.module.position.weight"])
    assert not torch.equal(table, weights("run")["model.position.weight"])
    assert "EMA" in cli("export", "run", "--out", "exported").err
    assert '"weights": "ema"' in Path("exported/config.json").read_text()


@pytest.mark.slow
def test_accumulated_batches_train_as_one_large_batch(train):
    no_crops = ("--augment.crop_scale", 1, "--augment.crop_ratio", 1)
    flags = (*no_crops, "--trainer.max_epochs", 2, "--trainer.log_every_n_steps", 1)
    train(*flags, "--data.batch_size", 32, out="large")
    train(*flags, "--data.batch_size", 8, "--trainer.accumulate_grad_batches", 4, out="accumulated")
    assert column("accumulated", "lr") == column("large", "lr")
    assert column("accumulated", "train_loss") == pytest.approx(column("large", "train_loss"), rel=1e-3)


def test_a_fused_optimizer_clips_under_mixed_precision(train):
    outcome = train("--trainer.precision", "bf16-mixed", "--trainer.max_steps", 1, "--trainer.gradient_clip_val", 0.01)
    assert "bf16 mixed" in outcome.err
    optimizer = read_checkpoint("run/last.ckpt")["optimizer_states"][0]
    assert optimizer["param_groups"][0]["fused"]
    # After one step, Adam's first moment is a tenth of the gradient.
    gradient = torch.cat([state["exp_avg"].flatten() for state in optimizer["state"].values()]) / 0.1
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_fan_in_initializes_the_first_mlp_matrix_at_unit_gain(train):
    train("--model.mlp_init", "fan_in", "--optim.lr", 0, "--trainer.max_steps", 1)
    mlp = vitpe.load("run").backbone.blocks[1].mlp
    assert mlp.fc1.weight.std().item() == pytest.approx(32**-0.5, rel=0.05)
    assert mlp.fc2.weight.std().item() == pytest.approx(0.02, rel=0.05)


def test_running_out_of_memory_suggests_a_batch_size_that_can_use_the_same_folder(train, monkeypatch):
    at_batch(1, raising(torch.OutOfMemoryError("CUDA out of memory")), monkeypatch)
    outcome = train("--trainer.accumulate_grad_batches", 3, status=2)
    assert "--data.batch_size 8 --trainer.accumulate_grad_batches 6" in outcome.err
    train("--data.batch_size", 8, "--trainer.accumulate_grad_batches", 6)


# Validation


def test_a_limited_validation_samples_every_class(train, monkeypatch):
    labels = []
    validation_step = Classifier.validation_step

    def record_labels(module, batch, batch_idx):
        labels.extend(batch[1].tolist())
        validation_step(module, batch, batch_idx)

    monkeypatch.setattr(Classifier, "validation_step", record_labels)
    train("--trainer.limit_val_batches", 1)
    assert len(labels) == 16
    assert set(labels) == {0, 1, 2}


def test_validation_is_not_augmented_and_may_come_before_a_step_at_its_size(train):
    sizes = ("--resolution.sizes", "[12,20]", "--resolution.val_sizes", "[12,20]")
    train(*EVERYTHING, *sizes, "--trainer.num_sanity_val_steps", 1, "--augment.flip", 0.5)
    assert column("run", "val_loss") == [pytest.approx(read_results("run")["native"]["loss"], rel=1e-4)]


def test_accuracy_is_over_images_and_not_classes(train):
    # Nine images in ten are of class a, and their colours are random, so the model learns to always say a.
    for split in ("train", "val"):
        write_tree("dataset", f"{split}/b/0.png", *(f"{split}/a/{index}.png" for index in range(1, 10)))
    train("--data.dataset", "dataset", "--trainer.max_epochs", 5, "--optim.lr", 0.01)
    assert column("run", "val_top1")[-1] == 90
    assert read_results("run")["rows"][0]["top1"] == 90


# Data


def test_a_batch_larger_than_the_dataset_trains_with_mixup(train):
    train("--data.batch_size", 500, "--data.limit_train", 7, "--augment.mixup", 1)
    assert saved_step("run") == 1


@pytest.mark.parametrize("memory_gb", [1, 0])
def test_unreadable_files_are_named_once_and_left_out(train, memory_gb):
    write_stripes(Path("dataset"), counts=(("train", 5), ("val", 5)))
    Path("dataset/train/down/empty.jpg").touch()
    Path("dataset/val/down/empty.jpg").touch()
    Path("dataset/train/down/half.png").write_bytes(Path("dataset/train/down/0.png").read_bytes()[:300])

    # In batches of one, an unreadable file leaves its batch with no image.
    outcome = train("--data.dataset", "dataset", "--data.memory_gb", memory_gb, "--data.batch_size", 1)
    assert outcome.err.count("train/down/empty.jpg") == 1
    assert outcome.err.count("half.png") == 1
    results = read_results("run")
    assert results["images"] == 16
    assert results["rows"][0]["n"] == 15
    assert len(results["unreadable"]) == 1


@contextmanager
def few_open_files():
    """Allow fewer open files than sixty batches of three tensors would need, at one for each tensor."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    num_open_files = len(os.listdir("/dev/fd"))  # noqa: PTH208
    resource.setrlimit(resource.RLIMIT_NOFILE, (num_open_files + 70, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))


def test_a_run_keeps_batches_from_workers_without_an_open_file_for_each(train):
    with few_open_files():
        train("--data.workers", 1, "--data.batch_size", 1, "--trainer.max_steps", 1)
    assert read_results("run")["images"] == 60


@pytest.mark.slow
def test_a_knn_evaluation_keeps_batches_from_workers_without_an_open_file_for_each(cli, trained):
    flags = ("--data.workers", 1, "--data.batch_size", 1, "--sizes", 16, "--methods", "timm")
    with few_open_files():
        cli("eval", trained, "--knn", *flags, "--out", "report")
    assert read_results("report")["images"] == 60

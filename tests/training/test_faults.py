import errno
import multiprocessing
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from torch.testing import assert_close

from tests.support.builders import EVERYTHING, column, read_checkpoint, read_csv, read_results, weights
from tests.support.mishaps import at_batch
from vitpe.evaluation.sweep import Sweep
from vitpe.training import saving
from vitpe.training.classifier import Classifier

SIZES = ("--resolution.sizes", "[8,16,16x24]", "--resolution.batch_follows", "true")


def raising(error):
    def action(*args):
        raise error

    return action


def rows(folder):
    return [row | {"images_per_second": ""} for row in read_csv(f"{folder}/metrics.csv")]


@pytest.mark.parametrize(
    ("number", "batch", "flags"),
    [
        (signal.SIGINT, 3, ("--trainer.accumulate_grad_batches", 2, "--optim.name", "muon")),
        (signal.SIGTERM, 6, ("--model.relative", "bias")),
        (signal.SIGTERM, 2, (*SIZES, "--data.memory_gb", 0, "--data.workers", 1)),
    ],
)
def test_a_signal_saves_and_the_resumed_run_is_the_same(cli, train, monkeypatch, number, batch, flags):
    flags = (*EVERYTHING, *flags, "--trainer.max_epochs", 3, "--trainer.log_every_n_steps", 4)
    usual = signal.getsignal(number)
    train(*flags, out="whole")
    with monkeypatch.context() as patch:
        at_batch(batch, lambda: os.kill(os.getpid(), number), patch)
        notes = train(*flags, status=128 + number).err
    assert "vitpe train --resume run" in notes and signal.getsignal(number) == usual
    assert read_checkpoint("run/last.ckpt")["global_step"] == (2 if batch == 3 else batch)
    cli("train", "--resume", "run")
    assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    assert rows("run") == rows("whole")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a signal")
def test_a_scheduler_that_signals_the_workers_too_loses_nothing(train, monkeypatch):
    others = set(multiprocessing.active_children())

    def signal_all():
        (worker,) = set(multiprocessing.active_children()) - others
        subprocess.run(["sh", "-c", f"kill -TERM {worker.pid} {os.getpid()}"], check=True)
        time.sleep(0.3)
        assert worker.is_alive()

    at_batch(2, signal_all, monkeypatch)
    train("--data.memory_gb", 0, "--data.workers", 1, status=143)
    assert read_checkpoint("run/last.ckpt")["global_step"] == 2


def test_sigterm_ends_a_sweep_with_what_it_has(cli, trained, monkeypatch):
    calls, original = [], Sweep._score_batch

    def score(*args):
        if len(calls) == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        calls.append(original(*args))

    monkeypatch.setattr(Sweep, "_score_batch", score)
    assert cli.attempt("eval", trained, "--sizes", 16, "--data.batch_size", 16, "--out", "report").status == 143
    assert read_results("report")["partial"] and read_results("report")["native"]["n"] == 32


def test_the_clock_saves_within_an_epoch_and_a_cut_row_is_dropped(cli, train, monkeypatch):
    flags = ("--trainer.checkpoint_minutes", 0, "--trainer.log_every_n_steps", 1)
    train(*flags, out="whole")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_batch(5, raising(ZeroDivisionError), patch)
        train(*flags)
    assert read_checkpoint("run/last.ckpt")["global_step"] == 4
    with Path("run/metrics.csv").open("a") as file:
        file.write("5,1,0.001,9.9\n1")
    cli("train", "--resume", "run")
    assert rows("run") == rows("whole")


def test_short_epochs_spend_under_two_percent_of_a_run_on_saving(train, monkeypatch):
    """On a made-up clock, an epoch takes 3 seconds and writing a checkpoint 0.7, as for vit_small.yaml on a GPU."""
    clock = SimpleNamespace(training=0.0, saving=0.0)
    step, write = Classifier.training_step, saving.write_atomically

    def timed_step(*arguments):
        clock.training += 3
        return step(*arguments)

    def timed_write(*arguments):
        clock.saving += 0.7
        write(*arguments)

    monkeypatch.setattr(Classifier, "training_step", timed_step)
    monkeypatch.setattr(saving, "write_atomically", timed_write)
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: clock.training + clock.saving))
    flags = ("--data.limit_train", 6, "--trainer.max_epochs", 100, "--trainer.check_val_every_n_epoch", 5)
    train(*flags)
    assert 3 * 0.7 < clock.saving < 0.02 * clock.training
    assert read_checkpoint("run/last.ckpt")["global_step"] == 100


def test_a_crash_keeps_best_weights_that_are_newer_than_the_last_save(train, monkeypatch):
    flags = ("--trainer.max_epochs", 8, "--optim.lr", "2e-4", "--optim.warmup", 0.5)
    for out, share in (("every_epoch", 1e9), ("run", 1e-9)):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(saving, "_MAX_SAVING_SHARE", share)
            at_batch(22, raising(ZeroDivisionError), patch)
            train(*flags, out=out)
    assert read_checkpoint("run/best.ckpt")["global_step"] > read_checkpoint("run/last.ckpt")["global_step"]
    assert_close(weights("run", "best.ckpt"), weights("every_epoch", "best.ckpt"), rtol=0, atol=0)


def test_a_time_limit_ends_a_job_and_not_the_run(cli, train):
    assert "--resume run" in train("--trainer.max_time", "00:00:00:00", "--trainer.accumulate_grad_batches", 2).out
    assert not read_results("run")["training"]["finished"]
    cli("train", "--resume", "run", "--trainer.max_time", "00:01:00:00")
    assert read_results("run")["training"]["steps"] == 3


def test_a_resumed_fine_tune_still_knows_its_start(cli, trained, monkeypatch):
    with monkeypatch.context() as patch:
        at_batch(2, lambda: os.kill(os.getpid(), signal.SIGINT), patch)
        notes = cli.attempt("finetune", trained, "--size", 8, "--trainer.max_steps", 3, "--out", "run").err
    assert "before fine-tuning" in cli("train", "--resume", "run").out
    assert f"Before fine-tuning: {read_results('run')['before']['top1']:.1f}%" in notes


def test_a_full_disk_leaves_the_previous_checkpoint_whole(cli, train, monkeypatch):
    with monkeypatch.context() as patch:
        full = raising(OSError(errno.ENOSPC, "No space left on device"))
        at_batch(8, lambda: patch.setattr(os, "fsync", full), patch)
        assert "No space left" in train("--trainer.max_epochs", 2, status=2).err
    assert not list(Path("run").glob("*.partial"))
    assert read_checkpoint("run/last.ckpt")["global_step"] == 6
    cli("train", "--resume", "run")
    assert len(column("run", "val_top1")) == 2


def test_weights_that_are_not_finite_are_never_saved(train, monkeypatch):
    original = Classifier.optimizer_step

    def step(module, *args, **kwargs):
        original(module, *args, **kwargs)
        if module.global_step == 11:
            module.model.backbone.head.bias.data.fill_(torch.inf)

    monkeypatch.setattr(Classifier, "optimizer_step", step)
    assert "finite at step 12" in train("--trainer.max_epochs", 2, status=2).err
    assert read_checkpoint("run/last.ckpt")["global_step"] == 6


def test_two_jobs_cannot_share_a_folder(train):
    with FileLock("run/.lock"):
        assert "Another job" in train(status=2).err
    assert not Path("run/config.yaml").exists()


def test_a_resume_on_changed_data_is_refused(cli, train, stripes):
    shutil.copytree(stripes, "set")
    train("--data.dataset", "set")
    Path("set/train/down/0.png").unlink()
    assert "1 of its 96 images gone" in cli.refusal("train", "--resume", "run")


def test_out_of_memory_names_the_batch_and_accumulation_to_try(train, monkeypatch):
    at_batch(1, raising(torch.OutOfMemoryError("CUDA out of memory")), monkeypatch)
    notes = train("--trainer.accumulate_grad_batches", 3, status=2).err
    assert "--data.batch_size 8 --trainer.accumulate_grad_batches 6" in notes
    train("--data.batch_size", 8, "--trainer.accumulate_grad_batches", 6)


def test_a_real_run_survives_real_kills():
    script = Path(__file__).parents[2] / "scripts/kill_and_resume.py"
    flags = ["--out", "kills", "--kills", "2", "--kills_per_run", "2", "--trainer.max_epochs", "3"]
    outcome = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, check=False)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert "same weights True, same metrics True" in outcome.stdout


def test_batches_from_workers_are_kept_without_a_file_for_each(train, cli, stripes):
    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Sixty batches of three tensors would need more than this.
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 70, most))  # noqa: PTH208
    try:
        few = ("--data.workers", 1, "--data.batch_size", 1)
        train(*few, "--trainer.max_steps", 1)
        cli("eval", "run", *few, "--knn", "--sizes", 16, "--methods", "timm", "--out", "report")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (usual, most))
    assert read_results("report")["images"] == 60

"""When a run saves last.ckpt and best.ckpt, and what they hold. An epoch of these runs has six steps."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import vitpe
from tests.support.builders import column, read_checkpoint
from tests.support.mishaps import at_batch, suggested
from tests.support.stored import STORED
from tests.training.helpers import assert_same_metrics, assert_same_weights, fake_val_top1, raising, saved_step
from vitpe.training import checkpointing
from vitpe.training.classifier import Classifier


def test_callbacks_store_their_state_under_the_names_of_format_1(trained):
    """Lightning finds a callback's state by its name, so under another name a resumed run would silently lose it."""
    callbacks = read_checkpoint(trained / "last.ckpt")["callbacks"]
    assert {name: set(state) for name, state in callbacks.items()} == {
        "Monitor": {"losses", "table_maps"},
        "SaveCheckpoints": {"best_top1", "best_step", "seconds"},
    }
    assert callbacks.keys() == read_checkpoint(STORED / "stopped/last.ckpt")["callbacks"].keys()


def test_last_is_the_last_epoch_and_best_the_best(train, monkeypatch):
    fake_val_top1(monkeypatch, [50.0, 90.0, 70.0])
    train("--trainer.max_epochs", 3)
    assert saved_step("run", "best.ckpt") == 12
    assert saved_step("run", "last.ckpt") == 18
    assert vitpe.load("run/best.ckpt").spec.size == (16, 16)


def test_a_run_that_ends_within_an_epoch_is_validated_and_saved(train):
    train("--trainer.max_epochs", 50, "--trainer.max_steps", 8, "--trainer.check_val_every_n_epoch", 10)
    assert saved_step("run", "best.ckpt") == 8
    assert saved_step("run", "last.ckpt") == 8


def test_the_clock_saves_within_an_epoch_and_a_resume_drops_later_rows_of_metrics(cli, train, monkeypatch):
    flags = ("--trainer.checkpoint_minutes", 0, "--trainer.log_every_n_steps", 1)
    train(*flags, out="uninterrupted")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_batch(5, raising(ZeroDivisionError), patch)
        train(*flags)
    assert saved_step("run") == 4

    # A row from after the save, and one that a kill cut short.
    with Path("run/metrics.csv").open("a") as file:
        file.write("5,1,0.001,9.9\n1")
    cli("train", "--resume", "run")
    assert_same_metrics("run", "uninterrupted")


@pytest.mark.slow
def test_short_epochs_spend_under_two_percent_of_a_run_on_saving(train, monkeypatch):
    """On a fake clock, an epoch takes 3 seconds and writing a checkpoint 0.7, as for vit_small.yaml on a GPU."""
    seconds_per_epoch = 3
    seconds_per_write = 0.7
    clock = SimpleNamespace(training=0.0, saving=0.0)
    training_step = Classifier.training_step
    write_atomically = checkpointing.write_atomically

    def timed_step(*args):
        clock.training += seconds_per_epoch
        return training_step(*args)

    def timed_write(*args):
        clock.saving += seconds_per_write
        write_atomically(*args)

    monkeypatch.setattr(Classifier, "training_step", timed_step)
    monkeypatch.setattr(checkpointing, "write_atomically", timed_write)
    monkeypatch.setattr(checkpointing, "time", SimpleNamespace(monotonic=lambda: clock.training + clock.saving))
    one_step_per_epoch = ("--data.limit_train", 6)
    train(*one_step_per_epoch, "--trainer.max_epochs", 100, "--trainer.check_val_every_n_epoch", 5)
    assert 3 * seconds_per_write < clock.saving < 0.02 * clock.training
    assert saved_step("run") == 100


def test_a_crash_keeps_best_weights_that_are_newer_than_the_last_save(train, monkeypatch):
    def train_and_crash(out, max_saving_share):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(checkpointing, "_MAX_SAVING_SHARE", max_saving_share)
            at_batch(22, raising(ZeroDivisionError), patch)
            train("--trainer.max_epochs", 8, "--optim.lr", "2e-4", "--optim.warmup", 0.5, out=out)

    train_and_crash("saved_each_epoch", max_saving_share=1e9)
    train_and_crash("saved_once", max_saving_share=1e-9)
    assert saved_step("saved_once", "best.ckpt") > saved_step("saved_once", "last.ckpt")
    assert_same_weights("saved_once", "saved_each_epoch", "best.ckpt")


@pytest.mark.slow
def test_a_full_disk_leaves_the_previous_checkpoint_to_resume_from(cli, train, monkeypatch):
    disk_is_full = raising(OSError(errno.ENOSPC, "No space left on device"))
    with monkeypatch.context() as patch:
        at_batch(8, lambda: patch.setattr(os, "fsync", disk_is_full), patch)
        outcome = train("--trainer.max_epochs", 2, status=2)
    assert "No space left" in outcome.err
    assert "To resume: vitpe train --resume run" in outcome.err
    assert not list(Path("run").glob("*.partial"))
    assert saved_step("run") == 6

    cli("train", "--resume", "run")
    assert len(column("run", "val_top1")) == 2


def test_weights_that_are_not_finite_are_never_saved(train, monkeypatch):
    optimizer_step = Classifier.optimizer_step

    def overflow_in_the_last_step(module, *args, **kwargs):
        optimizer_step(module, *args, **kwargs)
        if module.global_step == 11:
            module.model.backbone.head.bias.data.fill_(torch.inf)

    monkeypatch.setattr(Classifier, "optimizer_step", overflow_in_the_last_step)
    outcome = train("--trainer.max_epochs", 2, status=2)
    assert "The weights became NaN or infinite at step 12" in outcome.err
    assert suggested(outcome.err) is None
    assert saved_step("run") == 6

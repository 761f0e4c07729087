"""Stopping a run and resuming it, with the same result as if it had not been stopped."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.support.builders import EVERYTHING, read_checkpoint, read_results
from tests.support.mishaps import at_batch, contents, interrupt_after, suggested
from tests.training.helpers import assert_same_metrics, assert_same_weights, saved_step
from vitpe.config.schema import RunConfig, TrainerConfig
from vitpe.evaluation.sweep import Sweep
from vitpe.training.resume import resume_precision
from vitpe.utils import hardware

RESUME = ("train", "--resume", "run")
RESUME_HINT = "To resume: vitpe train --resume run"
STOP_AFTER_ONE_STEP = ("--trainer.max_time", "00:00:00:00")
NO_TIME_LIMIT = ("--trainer.max_time", "null")
MUON = ("--optim.name", "muon")
MIXED_SIZES = ("--resolution.sizes", "[8,16,16x24]", "--resolution.batch_follows", "true")
STREAMED_BY_A_WORKER = ("--data.memory_gb", 0, "--data.workers", 1)

# Signals and interrupts


@pytest.mark.parametrize(
    ("signal_number", "batch", "step", "flags"),
    [
        pytest.param(signal.SIGINT, 3, 2, (*MUON, "--trainer.accumulate_grad_batches", 2), id="while accumulating"),
        pytest.param(
            signal.SIGTERM, 6, 6, ("--model.relative", "bias"), id="at the end of an epoch", marks=pytest.mark.slow
        ),
        pytest.param(
            signal.SIGTERM,
            2,
            2,
            (*MIXED_SIZES, *STREAMED_BY_A_WORKER),
            id="mixed sizes from a worker",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_signal_saves_and_the_resumed_run_is_the_same(cli, train, monkeypatch, signal_number, batch, step, flags):
    flags = (*EVERYTHING, *flags, "--trainer.max_epochs", 2, "--trainer.log_every_n_steps", 4)
    previous_handler = signal.getsignal(signal_number)
    train(*flags, out="uninterrupted")
    with monkeypatch.context() as patch:
        at_batch(batch, lambda: signal.raise_signal(signal_number), patch)
        outcome = train(*flags, status=128 + signal_number)
    assert RESUME_HINT in outcome.err
    assert signal.getsignal(signal_number) == previous_handler
    assert saved_step("run") == step

    cli(*RESUME)
    assert_same_weights("run", "uninterrupted")
    assert_same_metrics("run", "uninterrupted")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a signal")
def test_a_scheduler_that_signals_the_workers_too_loses_nothing(train, monkeypatch):
    earlier_children = set(multiprocessing.active_children())

    def signal_worker_and_trainer():
        (worker,) = set(multiprocessing.active_children()) - earlier_children
        # From another process, as a scheduler's signal is.
        subprocess.run(["sh", "-c", f"kill -TERM {worker.pid} {os.getpid()}"], check=True)
        time.sleep(0.3)
        assert worker.is_alive()

    at_batch(2, signal_worker_and_trainer, monkeypatch)
    train(*STREAMED_BY_A_WORKER, status=143)
    assert saved_step("run") == 2


def test_sigterm_ends_an_evaluation_with_the_batches_that_it_has_scored(cli, trained, monkeypatch):
    num_batches = 0
    score_batch = Sweep._score_batch

    def signal_in_the_third_batch(*args):
        nonlocal num_batches
        num_batches += 1
        if num_batches == 3:
            signal.raise_signal(signal.SIGTERM)
        score_batch(*args)

    monkeypatch.setattr(Sweep, "_score_batch", signal_in_the_third_batch)
    assert cli.attempt("eval", trained, "--sizes", 16, "--data.batch_size", 16, "--out", "report").status == 143
    results = read_results("report")
    assert results["partial"]
    assert results["native"]["n"] == 32


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param((*MUON, "--trainer.accumulate_grad_batches", 4), id="muon with accumulation"),
        pytest.param(STREAMED_BY_A_WORKER, id="streamed by a worker"),
    ],
)
def test_two_epochs_a_resume_and_two_more_equal_four(cli, train, monkeypatch, flags):
    flags = (*EVERYTHING, *flags, "--trainer.max_epochs", 4, "--trainer.log_every_n_steps", 1)
    train(*flags, out="uninterrupted")
    with monkeypatch.context() as patch:
        interrupt_after(2, patch)
        assert RESUME_HINT in train(*flags, status=130).err

    cli(*RESUME)
    assert_same_weights("run", "uninterrupted")
    assert_same_metrics("run", "uninterrupted")


@pytest.mark.slow
def test_a_run_stopped_before_its_first_checkpoint_resumes_from_the_start(cli, train, monkeypatch):
    train("--trainer.max_steps", 3, out="uninterrupted")
    with monkeypatch.context() as patch:
        interrupt_after(0, patch)
        assert RESUME_HINT in train("--trainer.max_steps", 3, status=130).err
    assert not Path("run/last.ckpt").exists()

    cli(*RESUME)
    assert_same_weights("run", "uninterrupted")


@pytest.mark.slow
def test_a_resumed_fine_tune_still_knows_its_starting_score(cli, trained, monkeypatch):
    with monkeypatch.context() as patch:
        at_batch(2, lambda: signal.raise_signal(signal.SIGINT), patch)
        stopped = cli.attempt("finetune", trained, "--size", 8, "--trainer.max_steps", 3, "--out", "run")
    assert stopped.status == 130
    assert "before fine-tuning" in cli(*RESUME).out
    assert f"Before fine-tuning: {read_results('run')['before']['top1']:.1f}%" in stopped.err


@pytest.mark.slow
def test_a_real_run_survives_real_kills():
    script = Path(__file__).parents[2] / "scripts/kill_and_resume.py"
    flags = ["--out", "kills", "--kills", "2", "--kills_per_run", "2", "--trainer.max_epochs", "3"]
    process = subprocess.run([sys.executable, script, *flags], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "same weights True, same metrics True" in process.stdout


# Runs that ended by themselves


def test_a_run_that_reached_its_time_limit_resumes(cli, train):
    assert RESUME_HINT in train(*STOP_AFTER_ONE_STEP, "--trainer.accumulate_grad_batches", 2).out
    assert not read_results("run")["training"]["finished"]
    cli(*RESUME, "--trainer.max_time", "00:01:00:00")
    assert read_results("run")["training"]["steps"] == 3


@pytest.mark.slow
def test_resuming_a_finished_run_trains_no_further(cli, train):
    train("--trainer.max_steps", 3)
    shutil.copytree("run", "finished")
    cli(*RESUME)
    assert_same_weights("run", "finished")
    assert read_results("run")["training"]["steps"] == 3


# Refusals


def refuse_resume(cli, *flags):
    """Return the message of a refusal that changes no file, and ends in no command to paste."""
    files_before = contents("run")
    message = cli.refusal(*RESUME, *flags)
    assert contents("run") == files_before
    assert suggested(message) is None
    return message


def test_resuming_at_another_size_points_to_finetune(cli, trained):
    shutil.copytree(trained, "run")
    message = refuse_resume(cli, "--size", 32)
    assert "continues a run unchanged, and its size is 16, not 32" in message
    assert "vitpe finetune" in message


def test_resuming_with_an_edited_config_is_refused(cli, trained):
    shutil.copytree(trained, "run")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("size: 16\nseed", "size: 32\nseed"))
    assert "config.yaml was edited: its size is 32, and the run had 16" in refuse_resume(cli)


def test_resuming_on_changed_data_is_refused(cli, train, stripes):
    shutil.copytree(stripes, "dataset")
    train("--data.dataset", "dataset", "--trainer.max_steps", 1)
    Path("dataset/train/down/0.png").unlink()
    message = refuse_resume(cli)
    assert "1 of its 96 images gone" in message
    assert "cannot be resumed unchanged" in message


# Precision


@pytest.mark.parametrize("began_in_bf16", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_run_resumes_in_the_precision_that_it_began_in(began_in_bf16, train, cli, monkeypatch):
    monkeypatch.setattr(hardware, "_MIN_PARAMETERS_FOR_BF16", 1)
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: began_in_bf16)
    flags = (*MUON, "--trainer.max_steps", 3)
    assert ("bf16 mixed" in train(*flags, out="uninterrupted").err) == began_in_bf16
    train(*flags, *STOP_AFTER_ONE_STEP)

    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: not began_in_bf16)
    cli(*RESUME, *NO_TIME_LIMIT, "--trainer.precision", "auto")
    assert_same_weights("run", "uninterrupted")


@pytest.mark.slow
def test_a_precision_that_a_resume_names_holds_for_later_resumes(train, cli):
    train(*STOP_AFTER_ONE_STEP, "--trainer.max_steps", 3)
    cli(*RESUME, "--trainer.precision", "bf16")
    cli(*RESUME, *NO_TIME_LIMIT)
    assert read_results("run")["hardware"] == "CPU, bf16 mixed precision"


def test_float32_takes_the_place_of_fp16_on_a_cpu(caplog):
    config = RunConfig(trainer=TrainerConfig(precision="16-mixed"))
    assert resume_precision(config, trained=config) == "32-true"
    assert "It goes on in float32" in caplog.text


@pytest.mark.slow
def test_a_run_that_began_in_fp16_resumes_without_its_gpu(train, cli):
    train(*MUON, *STOP_AFTER_ONE_STEP, "--trainer.max_steps", 3)
    checkpoint = read_checkpoint("run/last.ckpt")
    checkpoint["vitpe"]["recipe"]["trainer"]["precision"] = "16-mixed"
    torch.save(checkpoint, "run/last.ckpt")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("32-true", "16-mixed"))

    assert "It goes on in float32" in cli(*RESUME).err
    cli(*RESUME, *NO_TIME_LIMIT)
    assert read_results("run")["training"]["finished"]

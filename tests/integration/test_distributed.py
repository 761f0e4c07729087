"""Real jobs of two processes, on the CPU and on loopback."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from torch.testing import assert_close

from tests.support.builders import (
    NO_AUGMENTATION,
    TINY_FLAGS,
    column,
    read_adaptation,
    read_checkpoint,
    read_results,
    weights,
    write_tree,
)

pytestmark = pytest.mark.slow

VITPE = [sys.executable, "-m", "vitpe"]
LOOPBACK_INTERFACE = socket.if_nameindex()[0][1]
JOB_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
TIMEOUT_SECONDS = 240
# torchrun logs a harmless traceback if the first node, which hosts its store, leaves the exit barrier first.
TORCHRUN_LOG_PREFIX = " torch/distributed/elastic/agent/"


def start(*command):
    """Start a command in a process group of its own, so that a signal can reach all of its ranks."""
    return subprocess.Popen(
        [str(argument) for argument in command],
        env=os.environ | JOB_ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(job, status=0):
    """Wait for a job, require that it ended with this status and no traceback, and return its output."""
    try:
        output, _ = job.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(job.pid, signal.SIGKILL)
        raise
    assert job.returncode == status, output
    own_lines = [line for line in output.splitlines() if TORCHRUN_LOG_PREFIX not in line]
    assert "Traceback" not in "".join(own_lines), output
    return output


def interrupt_once_saved(job, checkpoint):
    """Press Ctrl-C as soon as a job has written a checkpoint, and return its output."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while job.poll() is None and not Path(checkpoint).exists() and time.monotonic() < deadline:
        time.sleep(0.005)
    if job.poll() is None:
        os.killpg(job.pid, signal.SIGINT)
    return finish(job, status=130)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def scores(folder):
    return [{key: row[key] for key in ("n", "top1", "top5", "agreement")} for row in read_results(folder)["rows"]]


def assert_same_weights(first_run, second_run):
    """Compare all but the attention's biases. The keys' have no true gradient, so Adam steps by rounding errors."""

    def comparable_weights(run):
        return {key: tensor for key, tensor in weights(run).items() if not key.endswith("qkv.bias")}

    assert_close(comparable_weights(first_run), comparable_weights(second_run), atol=2e-5, rtol=0)


def test_two_ranks_stopped_and_resumed_equal_one_at_twice_the_batch(cli, train, stripes):
    # 95 images in steps of 2 x 47 leave one for the last step, and so none for rank 1. So does one validation batch.
    flags = [*NO_AUGMENTATION, "--data.limit_train", 95, "--data.limit_val", 5, "--trainer.log_every_n_steps", 1]
    flags += ["--resolution.sizes", "[8,16,16x24]", "--resolution.val_sizes", "[8]"]
    flags += ["--trainer.max_epochs", 10, "--optim.ema_decay", 0.9]
    num_steps = 20
    train(*flags, "--data.batch_size", 94, out="one")

    flags = [*TINY_FLAGS, *flags, "--data.dataset", stripes, "--data.batch_size", 47, "--trainer.devices", 2]
    output = interrupt_once_saved(start(*VITPE, "train", *flags, "--out", "two"), "two/last.ckpt")
    assert output.count("CPU x 2") == 1
    assert output.count("To resume: vitpe train --resume two") == 1
    assert read_checkpoint("two/last.ckpt")["global_step"] < num_steps
    assert "2 device(s)" in cli.refusal("train", "--resume", "two", "--trainer.devices", 1)

    finish(start(*VITPE, "train", "--resume", "two"))
    assert_same_weights("two", "one")
    for name in ("step", "val_top1", "val_top1_8"):
        assert column("two", name) == column("one", name)
    assert column("two", "train_loss") == pytest.approx(column("one", "train_loss"), rel=1e-3)
    assert scores("two") == scores("one")
    assert scores("two")[0]["n"] == 5


def test_a_fine_tune_with_a_holdout_on_two_nodes_under_torchrun_equals_one(cli, trained, stripes):
    command = ["finetune", trained, "--data.dataset", stripes / "val", "--size", 24, *NO_AUGMENTATION]
    command += ["--trainer.max_steps", 3, "--sweep.sizes", "[16]"]
    cli(*command, "--data.batch_size", 16, "--out", "one")
    assert read_results("one")["split"] == "holdout"

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2]
    torchrun += ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    nodes = [start(*torchrun, "--node_rank", rank, "-m", "vitpe", *command, "--data.batch_size", 8) for rank in (0, 1)]
    first_output, second_output = map(finish, nodes)
    assert "Training" in first_output
    assert "after." in first_output
    assert "Training" not in second_output

    folder = Path("runs/trained_24")
    assert list(Path("runs").iterdir()) == [folder]
    assert_same_weights(folder, "one")
    assert scores(folder) == scores("one")
    assert "torchrun or srun" in cli.refusal("train", "--resume", folder)


def test_eval_on_two_ranks_equals_one(cli, trained, stripes):
    shutil.copytree(stripes, "set")
    Path("set/val/down/empty.png").touch()
    command = ["eval", trained, "--sizes", 8, 16, "--knn", "--data.dataset", "set", "--data.batch_size", 7]
    cli(*command, "--out", "one")
    finish(start(*VITPE, *command, "--devices", 2, "--out", "two"))
    assert scores("two") == [pytest.approx(row, abs=1e-4) for row in scores("one")]
    assert scores("two")[0]["n"] == 60
    assert len(read_results("two")["unreadable"]) == 1


def test_five_validation_images_of_which_one_is_right_score_a_fifth():
    # Nearly every training image is an a, so the model learns to say that.
    write_tree("set", *(f"train/a/{index}.png" for index in range(15)), "train/b/0.png")
    write_tree("set", "val/a/0.png", *(f"val/b/{index}.png" for index in range(4)))
    flags = ["--data.dataset", "set", "--data.batch_size", 2, "--trainer.max_epochs", 2, "--optim.lr", 0.01]
    finish(start(*VITPE, "train", *TINY_FLAGS, *flags, "--trainer.devices", 2, "--out", "two"))
    assert column("two", "val_top1")[-1] == 20
    assert scores("two")[0]["top1"] == 20
    assert scores("two")[0]["n"] == 5


def test_adapt_on_two_ranks_writes_a_model_when_it_is_stopped_and_then_resumes(cli, trained):
    num_steps = 150
    job = start(*VITPE, "adapt", trained, "--compute", 0.4, "--steps", num_steps, "--devices", 2, "--out", "two")
    output = interrupt_once_saved(job, "two/adaptation/last.ckpt")
    assert output.count("To resume: vitpe adapt --resume two") == 1
    assert 0 < read_adaptation("two")["steps"] < num_steps
    assert "on 2 device(s), and now" in cli.refusal("adapt", "--resume", "two")

    finish(start(*VITPE, "adapt", "--resume", "two", "--devices", 2))
    results = read_adaptation("two")
    assert results["steps"] == num_steps
    assert results["kept"] == "adapted"
    assert results["hardware"] == "CPU x 2, float32"
    assert results["final"]["images"] == 60

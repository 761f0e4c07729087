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

VITPE = [sys.executable, "-m", "vitpe"]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
# 95 images in steps of 2 x 47 leave one for the last step, and so none for rank 1. So does one validation batch.
UNEVEN = [*NO_AUGMENTATION, "--data.limit_train", 95, "--data.limit_val", 5, "--trainer.log_every_n_steps", 1]
SIZES = ["--resolution.sizes", "[8,16,16x24]", "--resolution.val_sizes", "[8]", "--trainer.max_epochs", 4]


def start(*command):
    return subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | ONE_THREAD,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    try:
        output = process.communicate(timeout=240)[0]
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    assert process.returncode == status and "Traceback" not in output, output
    return output


def scores(folder):
    return [{key: row[key] for key in ("n", "top1", "top5", "agreement")} for row in read_results(folder)["rows"]]


def without_key_biases(state):
    """Their true gradient is zero, so Adam turns their rounding errors into whole steps."""
    return {key: value for key, value in state.items() if not key.endswith("qkv.bias")}


def test_two_ranks_stopped_and_resumed_equal_one_at_twice_the_batch(cli, train, stripes):
    flags = [*UNEVEN, *SIZES, "--trainer.max_epochs", 10, "--optim.ema_decay", 0.9]
    train(*flags, "--data.batch_size", 94, out="one")
    flags = [*TINY_FLAGS, *flags, "--data.dataset", stripes, "--data.batch_size", 47, "--trainer.devices", 2]
    job = start(*VITPE, "train", *flags, "--out", "two")
    while job.poll() is None and not Path("two/last.ckpt").exists():
        time.sleep(0.005)
    os.killpg(job.pid, signal.SIGINT)
    output = finish(job, status=130)
    assert output.count("CPU x 2") == output.count("--resume two") == 1
    assert read_checkpoint("two/last.ckpt")["global_step"] < 20
    assert "2 device(s)" in cli.refusal("train", "--resume", "two", "--trainer.devices", 1)

    finish(start(*VITPE, "train", "--resume", "two"))
    assert_close(without_key_biases(weights("two")), without_key_biases(weights("one")), atol=2e-5, rtol=0)
    for name in ("step", "val_top1", "val_top1_8"):
        assert column("two", name) == column("one", name)
    assert column("two", "train_loss") == pytest.approx(column("one", "train_loss"), rel=1e-3)
    assert scores("two") == scores("one") and scores("two")[0]["n"] == 5


def test_a_fine_tune_on_two_nodes_under_torchrun_with_a_split_carved_from_one_folder(cli, trained, stripes):
    flags = ["finetune", trained, "--size", 24, *NO_AUGMENTATION, "--trainer.max_steps", 3, "--sweep.sizes", "[16]"]
    flags += ["--data.dataset", stripes / "val"]
    cli(*flags, "--data.batch_size", 16, "--out", "one")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes", 2, "--master_addr", "127.0.0.1"]
    nodes = [
        start(*torchrun, "--master_port", port, "--node_rank", node, "-m", "vitpe", *flags, "--data.batch_size", 8)
        for node in (0, 1)
    ]
    first, second = (finish(node) for node in nodes)
    assert "after." in first and "Training" not in second
    assert [path.name for path in Path("runs").iterdir()] == ["trained_24"]
    assert_close(without_key_biases(weights("runs/trained_24")), without_key_biases(weights("one")), atol=2e-5, rtol=0)
    assert scores("runs/trained_24") == scores("one") and read_results("one")["split"] == "holdout"
    assert "torchrun or srun" in cli.refusal("train", "--resume", "runs/trained_24")


def test_eval_on_two_ranks_equals_one(cli, trained, stripes):
    shutil.copytree(stripes, "set")
    Path("set/val/down/empty.png").touch()
    flags = ["eval", trained, "--sizes", 8, 16, "--knn", "--data.dataset", "set", "--data.batch_size", 7]
    cli(*flags, "--out", "one")
    finish(start(*VITPE, *flags, "--devices", 2, "--out", "two"))
    assert scores("two") == [pytest.approx(row, abs=1e-4) for row in scores("one")]
    assert len(read_results("two")["unreadable"]) == 1 and scores("two")[0]["n"] == 60


@pytest.mark.slow
def test_five_validation_images_of_which_one_is_right_score_a_fifth():
    # The images are identical, so the model can only learn to say a.
    write_tree("set", *(f"train/a/{index}.png" for index in range(15)), "train/b/0.png", "val/a/0.png")
    write_tree("set", *(f"val/b/{index}.png" for index in range(4)))
    flags = ["--data.dataset", "set", "--data.batch_size", 2, "--trainer.max_epochs", 2, "--optim.lr", 0.01]
    finish(start(*VITPE, "train", *TINY_FLAGS, *flags, "--trainer.devices", 2, "--out", "two"))
    assert (column("two", "val_top1")[-1], scores("two")[0]["top1"], scores("two")[0]["n"]) == (20, 20, 5)


def test_two_ranks_adapt_and_a_stop_leaves_a_model_to_go_on_from(cli, trained):
    job = start(*VITPE, "adapt", trained, "--compute", 0.4, "--steps", 150, "--devices", 2, "--out", "two")
    while job.poll() is None and not Path("two/adaptation/last.ckpt").exists():
        time.sleep(0.005)
    os.killpg(job.pid, signal.SIGINT)
    assert finish(job, 130).count("To go on") == 1
    assert 0 < read_adaptation("two")["steps"] < 150
    assert "on 2 device(s), and now" in cli.refusal("adapt", "--resume", "two")
    finish(start(*VITPE, "adapt", "--resume", "two", "--devices", 2))
    record = read_adaptation("two")
    assert (record["steps"], record["kept"], record["hardware"]) == (150, "adapted", "CPU x 2, float32")
    assert record["final"]["images"] == 60

"""Kill real runs at seeded random moments, resume each, and compare them with a run that was left alone.

    python scripts/kill_and_resume.py --out /tmp/kills --kills 20

Further arguments go to vitpe train. It exits with status 1 if any weights or metrics differ.
"""

import argparse
import csv
import random
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

# Everything that has a state or draws random numbers is on. Saving at each step makes many kills land in a save.
RECIPE_FLAGS = shlex.split(
    """
    --config quickstart.yaml --data.limit_train 200 --data.limit_val 50 --data.batch_size 12
    --model.args.depth 2 --model.drop_path 0.2 --optim.ema_decay 0.99
    --augment.policy rand --augment.mixup 0.8 --augment.cutmix 1 --augment.erase 0.3
    --resolution.sizes [12,20,28] --resolution.order progressive --resolution.batch_follows true
    --trainer.max_epochs 6 --trainer.accumulate_grad_batches 2 --trainer.log_every_n_steps 3
    --trainer.accelerator cpu --trainer.checkpoint_minutes 0 --sweep.sizes [28]
    """
)
POLL_SECONDS = 0.005


def main() -> int:
    """Run the comparison, and return its exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--kills_per_run", type=int, default=4)
    parser.add_argument("--moments_seed", type=int, default=0)
    options, extra_flags = parser.parse_known_args()
    flags = [*RECIPE_FLAGS, *extra_flags]

    reference_dir = options.out / "whole"
    seconds = train_uninterrupted(flags, reference_dir)
    print(f"Left alone, the run takes {saved_step(reference_dir)} steps in {seconds:.1f} s.", flush=True)

    rng = random.Random(options.moments_seed)
    # On average, the kills then cut a run into equal parts.
    max_delay = 2 * seconds / (options.kills_per_run + 1)
    num_kills = 0
    num_runs = 0
    num_failures = 0
    while num_kills < options.kills:
        num_runs += 1
        run_dir = options.out / f"killed{num_runs}"
        num_attempts = min(options.kills_per_run, options.kills - num_kills)
        delays = [rng.uniform(0, max_delay) for _ in range(num_attempts)]
        resumed_steps = train_with_kills(flags, run_dir, delays)
        num_kills += len(resumed_steps)

        same_weights = all(weights_equal(run_dir / name, reference_dir / name) for name in ("last.ckpt", "best.ckpt"))
        same_metrics = read_metrics(run_dir) == read_metrics(reference_dir)
        if not (same_weights and same_metrics):
            num_failures += 1
        verdict = f"same weights {same_weights}, same metrics {same_metrics}"
        print(f"Resumed from steps {resumed_steps}: {verdict}.", flush=True)
    print(f"{num_kills} kills in {num_runs} runs. {num_failures} runs differ.")
    return 1 if num_failures else 0


def train_uninterrupted(flags: list[str], run_dir: Path) -> float:
    """Train a run to its end, and return the seconds from the start of training to its last checkpoint."""
    process = start_training([*flags, "--out", str(run_dir)], run_dir)
    start_time = time.time()
    wait_for_exit(process)
    return (run_dir / "last.ckpt").stat().st_mtime - start_time


def train_with_kills(flags: list[str], run_dir: Path, delays: list[float]) -> list[int]:
    """Train a run to its end, killing and resuming it on the way.

    Args:
        flags: The flags of `vitpe train`, without --out.
        run_dir: The run's folder.
        delays: For each kill, the seconds of training before it.

    Returns:
        The step that was resumed from after each kill. A kill that came after the run's end is left out.
    """
    resumed_steps = []
    process = start_training([*flags, "--out", str(run_dir)], run_dir)
    for delay in delays:
        time.sleep(delay)
        process.kill()
        wait_for_exit(process, allowed_statuses=(0, -signal.SIGKILL))
        if process.returncode == -signal.SIGKILL:
            resumed_steps.append(saved_step(run_dir))
        process = start_training(["--resume", str(run_dir)], run_dir)
    wait_for_exit(process)
    return resumed_steps


def start_training(flags: list[str], run_dir: Path) -> subprocess.Popen[bytes]:
    """Start `vitpe train`, and wait until it writes metrics.csv, so that no kill is spent on Python's start."""
    metrics_path = run_dir / "metrics.csv"
    last_write = modification_time(metrics_path)
    command = [sys.executable, "-m", "vitpe", "train", *flags]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while process.poll() is None and modification_time(metrics_path) in (None, last_write):
        time.sleep(POLL_SECONDS)
    return process


def modification_time(path: Path) -> int | None:
    """Return when a file was last written, or None if it does not exist."""
    return path.stat().st_mtime_ns if path.exists() else None


def wait_for_exit(process: subprocess.Popen[bytes], allowed_statuses: tuple[int, ...] = (0,)) -> None:
    """Wait for a process, and exit with its error output if it ends with any other status."""
    _, stderr = process.communicate()
    if process.returncode not in allowed_statuses:
        sys.exit(f"vitpe ended with status {process.returncode}:\n{stderr.decode()}")


def saved_step(run_dir: Path) -> int:
    """Return the step of a run's last checkpoint, or 0 if it has none."""
    path = run_dir / "last.ckpt"
    if not path.exists():
        return 0
    return torch.load(path, weights_only=True)["global_step"]


def weights_equal(path: Path, reference_path: Path) -> bool:
    """Return whether two checkpoints hold exactly the same weights."""
    weights = torch.load(path, weights_only=True)["state_dict"]
    reference = torch.load(reference_path, weights_only=True)["state_dict"]
    return weights.keys() == reference.keys() and all(torch.equal(weights[key], reference[key]) for key in weights)


def read_metrics(run_dir: Path) -> list[dict[str, Any]]:
    """Read the rows of metrics.csv, with the speed left blank, since no two runs share it."""
    with (run_dir / "metrics.csv").open(newline="") as file:
        return [row | {"images_per_second": ""} for row in csv.DictReader(file)]


if __name__ == "__main__":
    sys.exit(main())

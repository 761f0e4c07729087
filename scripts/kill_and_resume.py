"""Kill real runs at seeded random moments, resume each, and compare them with a run that was left alone.

    python scripts/kill_and_resume.py --out /tmp/kills --kills 20

Further arguments go to vitpe train. It exits with status 1 if any weights or metrics differ.
"""

import argparse
import csv
import random
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch

# Everything that has a state or draws random numbers is on. Saving at each step makes many kills land in a save.
RECIPE = [
    *("--config", "quickstart.yaml", "--data.limit_train", "200", "--data.limit_val", "50", "--data.batch_size", "12"),
    *("--model.args.depth", "2", "--model.drop_path", "0.2", "--optim.ema_decay", "0.99"),
    *("--augment.policy", "rand", "--augment.mixup", "0.8", "--augment.cutmix", "1", "--augment.erase", "0.3"),
    *("--resolution.sizes", "[12,20,28]", "--resolution.order", "progressive", "--resolution.batch_follows", "true"),
    *("--trainer.max_epochs", "6", "--trainer.accumulate_grad_batches", "2", "--trainer.log_every_n_steps", "3"),
    *("--trainer.accelerator", "cpu", "--trainer.checkpoint_minutes", "0", "--sweep.sizes", "[28]"),
]
TRAIN = [sys.executable, "-m", "vitpe", "train"]


def start(arguments: list[str], folder: Path) -> subprocess.Popen[bytes]:
    """Returns once training has begun, so that no kill is spent on Python's start."""
    metrics = folder / "metrics.csv"
    written = metrics.stat().st_mtime_ns if metrics.exists() else None
    process = subprocess.Popen([*TRAIN, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    while process.poll() is None and (not metrics.exists() or metrics.stat().st_mtime_ns == written):
        time.sleep(0.005)
    return process


def finish(process: subprocess.Popen[bytes], allowed: tuple[int, ...] = (0,)) -> int:
    errors = process.communicate()[1]
    if process.returncode not in allowed:
        sys.exit(f"vitpe ended with status {process.returncode}:\n{errors.decode()}")
    return process.returncode


def checkpoint(folder: Path, name: str = "last.ckpt") -> dict[str, Any]:
    return torch.load(folder / name, weights_only=True) if (folder / name).exists() else {"global_step": 0}


def metrics(folder: Path) -> list[dict[str, str]]:
    with (folder / "metrics.csv").open(newline="") as file:
        return [row | {"images_per_second": ""} for row in csv.DictReader(file)]


def same_weights(folder: Path, other: Path, name: str) -> bool:
    ours, theirs = checkpoint(folder, name)["state_dict"], checkpoint(other, name)["state_dict"]
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--kills_per_run", type=int, default=4)
    parser.add_argument("--moments_seed", type=int, default=0)
    options, more = parser.parse_known_args()
    rng, whole = random.Random(options.moments_seed), options.out / "whole"

    process = start([*RECIPE, *more, "--out", str(whole)], whole)
    started = time.time()
    finish(process)
    seconds = (whole / "last.ckpt").stat().st_mtime - started
    steps = checkpoint(whole)["global_step"]
    print(f"Left alone, the run takes {steps} steps in {seconds:.1f} s.", flush=True)

    kills = runs = failures = 0
    while kills < options.kills:
        runs += 1
        folder, killed_at = options.out / f"killed{runs}", []
        process = start([*RECIPE, *more, "--out", str(folder)], folder)
        for _ in range(min(options.kills_per_run, options.kills - kills)):
            time.sleep(rng.uniform(0, 2 * seconds / (options.kills_per_run + 1)))
            process.kill()
            if finish(process, (0, -signal.SIGKILL)):
                killed_at.append(checkpoint(folder)["global_step"])
            process = start(["--resume", str(folder)], folder)
        finish(process)
        kills += len(killed_at)
        weights = all(same_weights(folder, whole, name) for name in ("last.ckpt", "best.ckpt"))
        rows = metrics(folder) == metrics(whole)
        failures += not (weights and rows)
        print(f"Resumed from steps {killed_at}: same weights {weights}, same metrics {rows}.", flush=True)
    print(f"{kills} kills in {runs} runs. {failures} runs differ.")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())

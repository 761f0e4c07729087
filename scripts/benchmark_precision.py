"""Measure what bf16 gains over float32 on this machine, and what it does to accuracy, in three jobs.

    python scripts/benchmark_precision.py --imagenet imagenet-val --unlabelled unlabelled --cifar10 cifar10

Each job runs in this process, once in each precision. Run nothing else meanwhile.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

# vitpe imports each of these at its first use, which must not be timed.
from vitpe import adapt, evaluate, train
from vitpe.cli.allocator import keep_freed_memory

SOURCE = "google/vit-base-patch16-224"
BF16 = "bf16-mixed"
FLOAT32 = "32-true"


class JobResult(NamedTuple):
    """A job's time, and the accuracy that it ends with."""

    seconds: float
    top1: float | None


def main() -> None:
    """Run each job in both precisions, and print its row."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--imagenet", required=True)
    parser.add_argument("--unlabelled", required=True)
    parser.add_argument("--cifar10", required=True)
    options = parser.parse_args()

    print("| Job | Seconds in float32 | In bf16 | Gain | Top-1 in float32 | In bf16 |")
    print("|---|---|---|---|---|---|")
    jobs = {"scoring": time_evaluate, "adapting": time_adapt, "training": time_train}
    for name, job in jobs.items():
        with tempfile.TemporaryDirectory() as scratch:
            # bf16 goes first, so that any cost of a first use counts against it.
            bf16 = job(options, BF16, Path(scratch, BF16))
            float32 = job(options, FLOAT32, Path(scratch, FLOAT32))
        times = f"{float32.seconds:.0f} | {bf16.seconds:.0f} | {float32.seconds / bf16.seconds:.1f}"
        print(f"| {name} | {times} | {float32.top1:.1f} | {bf16.top1:.1f} |", flush=True)


def time_evaluate(options: argparse.Namespace, precision: str, out: Path) -> JobResult:
    """Score ViT-B/16 on --imagenet at 224 px."""
    data = {"dataset": options.imagenet}
    start_time = time.perf_counter()
    results = evaluate(SOURCE, data, sizes=[224], methods=["timm"], out=out, precision=precision)
    return JobResult(time.perf_counter() - start_time, results.native.top1)


def time_adapt(options: argparse.Namespace, precision: str, out: Path) -> JobResult:
    """Adapt ViT-B/16 to 96 px on --unlabelled. The result is always scored in bf16, so only the adapting differs."""
    train_data = {"dataset": options.unlabelled, "limit_train": 200}
    start_time = time.perf_counter()
    adapt(SOURCE, train_data, size=96, steps=40, out=out, precision=precision)
    seconds = time.perf_counter() - start_time

    val_data = {"dataset": options.imagenet}
    results = evaluate(out, val_data, sizes=[96], methods=["timm"], out=out / "report", precision=BF16)
    return JobResult(seconds, results.native.top1)


def time_train(options: argparse.Namespace, precision: str, out: Path) -> JobResult:
    """Train vit_small.yaml for one epoch on 3,000 images of --cifar10."""
    keep_freed_memory()
    overrides = {
        "out": str(out),
        "data": {"dataset": options.cifar10, "batch_size": 64, "limit_train": 3000, "limit_val": 1000},
        "trainer": {"max_epochs": 1, "precision": precision, "limit_val_batches": 1},
        "sweep": {"sizes": [32], "methods": ["timm"]},
    }
    results = train("vit_small.yaml", overrides).results
    assert results.training is not None
    return JobResult(results.training.seconds, results.native.top1)


if __name__ == "__main__":
    main()

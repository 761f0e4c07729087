"""What bf16 gains over float32 on this machine, and what it does to accuracy, in three jobs.

    python scripts/benchmark_precision.py --imagenet imagenet-val --unlabelled unlabelled --cifar10 cifar10

Each job runs in this process, once in each precision. Run nothing else meanwhile.
"""

import argparse
import tempfile
import time
from pathlib import Path

from vitpe.adaptation.adapt import adapt
from vitpe.cli.allocator import keep_freed_memory
from vitpe.evaluation.evaluate import evaluate
from vitpe.training.train import train

SOURCE = "google/vit-base-patch16-224"


def scoring(options: argparse.Namespace, precision: str, out: Path) -> tuple[float, float | None]:
    started, data = time.perf_counter(), {"dataset": options.imagenet}
    results = evaluate([SOURCE], sizes=[224], methods=["timm"], out=str(out), data=data, precision=precision)
    return time.perf_counter() - started, results.native.top1


def adapting(options: argparse.Namespace, precision: str, out: Path) -> tuple[float, float | None]:
    """Both results are scored in bf16, so that only the adapting differs."""
    started, data = time.perf_counter(), {"dataset": options.unlabelled, "limit_train": 200}
    adapt(SOURCE, size=96, steps=40, out=str(out), data=data, precision=precision)
    seconds, data = time.perf_counter() - started, {"dataset": options.imagenet}
    report = str(out / "report")
    results = evaluate([str(out)], sizes=[96], methods=["timm"], out=report, data=data, precision="bf16-mixed")
    return seconds, results.native.top1


def training(options: argparse.Namespace, precision: str, out: Path) -> tuple[float, float | None]:
    keep_freed_memory()
    changes = {
        "out": str(out),
        "data": {"dataset": options.cifar10, "batch_size": 64, "limit_train": 3000, "limit_val": 1000},
        "trainer": {"max_epochs": 1, "precision": precision, "limit_val_batches": 1},
        "sweep": {"sizes": [32], "methods": ["timm"]},
    }
    results = train("vit_small.yaml", changes).results
    assert results.training is not None
    return results.training.seconds, results.native.top1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("--imagenet", "--unlabelled", "--cifar10"):
        parser.add_argument(name, required=True)
    options = parser.parse_args()
    print("| Job | Seconds in float32 | In bf16 | Gain | Top-1 in float32 | In bf16 |\n" + "|---" * 6 + "|")
    for job in (scoring, adapting, training):
        with tempfile.TemporaryDirectory() as scratch:
            # bf16 goes first, so that any cost of a first use counts against it.
            (fast, mixed), (slow, exact) = (
                job(options, name, Path(scratch, name)) for name in ("bf16-mixed", "32-true")
            )
        print(
            f"| {job.__name__} | {slow:.0f} | {fast:.0f} | {slow / fast:.1f} | {exact:.1f} | {mixed:.1f} |", flush=True
        )


if __name__ == "__main__":
    main()

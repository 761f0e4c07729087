"""Measure the accuracy that `vitpe adapt` reaches for a given compute, with or without labels, beside `vitpe finetune`.

    python scripts/benchmark_adapt.py google/vit-base-patch16-224 --train imagenet-50k --data imagenet-val \\
        --sizes 64 96 --passes 2500 10000 --methods adapt labels finetune --out reports/adapt

A pass is the operations of one forward pass at the native size. Each model is scored in stock timm, in float32, and
gets a row in table.md. A model that is in --out already is not trained again, and an interrupted `adapt` is resumed.
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
from benchmark_latency import load_in_timm, measure

import vitpe
from vitpe.cli.allocator import keep_freed_memory
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset
from vitpe.evaluation.intervals import accuracy_interval
from vitpe.evaluation.recommend import RECOVERY_SETTINGS
from vitpe.models.vit import ViT, forward_flops
from vitpe.utils.hardware import choose_hardware
from vitpe.utils.run_folder import ADAPT_STATE

FINETUNE_BATCH_SIZE = 48
# A forward and a backward pass with every weight free, in forward passes.
FINETUNE_STEP_COST = 3


def main() -> None:
    """Train and score a model for each size, budget and method."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--train", required=True, help="images to learn from")
    parser.add_argument("--data", nargs="+", required=True, help="labelled images to score")
    parser.add_argument("--sizes", nargs="+", type=int, required=True)
    parser.add_argument("--passes", nargs="+", type=int, required=True)
    parser.add_argument("--methods", nargs="+", choices=["adapt", "labels", "finetune"], default=["adapt"])
    parser.add_argument("--precision", default="auto", help="of the training")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    keep_freed_memory()

    source = vitpe.load(options.source)
    for passes, size, method in itertools.product(options.passes, options.sizes, options.methods):
        folder = options.out / f"{Path(options.train).name}_{method}_{size}_{passes}"
        if method == "finetune":
            details = finetune(source, folder, size, passes, options)
        else:
            details = adapt(folder, size, passes, method == "labels", options)
        scores = [score(source, folder, data) for data in options.data]
        row = f"| {' | '.join([Path(options.train).name, method, str(size), details, *scores])} |"
        print(row, flush=True)
        with (options.out / "table.md").open("a") as table:
            table.write(f"{row}\n")


def adapt(folder: Path, size: int, passes: int, labels: bool, options: argparse.Namespace) -> str:
    """Adapt the source into a folder, and describe what that took."""
    if (folder / ADAPT_STATE).exists():
        vitpe.adapt(resume=folder, precision=options.precision)
    elif not folder.exists():
        settings = {"size": size, "passes": passes, "labels": labels, "precision": options.precision}
        vitpe.adapt(options.source, options.train, out=folder, **settings)
    results = json.loads((folder / "config.json").read_text())["vitpe"]["adapted"]
    return f"{results['passes']:,} passes, {results['images']:,} images, teacher at {results['teacher_size'][0]} px"


def finetune(source: ViT, folder: Path, size: int, passes: int, options: argparse.Namespace) -> str:
    """Fine-tune the source and export it to a folder. Only its steps are counted, and not its calibration or scores."""
    step_flops = FINETUNE_STEP_COST * FINETUNE_BATCH_SIZE * forward_flops(source, (size, size))
    steps = int(passes * forward_flops(source, source.size) / step_flops)
    if not folder.exists():
        settings = RECOVERY_SETTINGS | {
            "tune": "all",
            "size": size,
            "data.dataset": options.train,
            "data.batch_size": FINETUNE_BATCH_SIZE,
            "data.limit_val": 100,
            "trainer.max_steps": steps,
            "trainer.max_epochs": 100,
            "trainer.precision": options.precision,
            "sweep.sizes": [size],
        }
        splits = read_dataset(DataConfig(dataset=options.train))
        if not (splits.train and splits.val):
            settings["data.holdout"] = 0.02
        with tempfile.TemporaryDirectory() as run_folder:
            vitpe.export(vitpe.finetune(options.source, settings | {"out": run_folder}).model, folder)
    return f"{passes:,} passes, {steps * FINETUNE_BATCH_SIZE:,} samples"


def score(source: ViT, folder: Path, data: str) -> str:
    """Return the top-1 accuracy of an export in stock timm, with its 95% interval."""
    candidate = load_in_timm("", str(folder))
    options = argparse.Namespace(data=data, limit_val=None, batch_size=32)
    measure([candidate], source, choose_hardware(precision="32-true"), options)
    low, high = accuracy_interval(np.array(candidate.correct), groups=None)
    return f"{candidate.top1:.1f} ({low:.1f} to {high:.1f})"


if __name__ == "__main__":
    main()

"""Train `imagenet_subset.yaml` on 100 ImageNet classes at a CPU's scale, and timm's recipe for ViTs for as long.

    python scripts/benchmark_imagenet.py --data imagenet --out runs/imagenet_100

--data has class folders under train/, val/ and test/. timm's learning rate is tuned on val/, and both are scored on
test/. Only the recipe's model, size and length are changed.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from benchmark_loops import Budget, correct_per_image, create_timm_loader, train_within, tune_lr
from timm.data import Mixup, create_dataset

import vitpe
from vitpe.cli.allocator import keep_freed_memory
from vitpe.config.parsing import read_config
from vitpe.evaluation.intervals import wilson_interval
from vitpe.utils.hardware import choose_hardware

RECIPE = "imagenet_subset.yaml"
SIZE = 64
MODEL_ARGS = {"patch_size": 8, "embed_dim": 96, "depth": 4, "num_heads": 3}
# DeiT's augmentation, as timm's train.py spells it.
TIMM_AUGMENTATION = {"auto_augment": "rand-m9-mstd0.5-inc1", "re_prob": 0.25, "re_mode": "pixel", "color_jitter": None}
# Where each split is linked in --out. The tuning split is outside data/, the folder that vitpe is given.
SPLIT_DIRS = {"train": "data/train", "test": "data/test", "val": "tuning"}


class TimmRun(NamedTuple):
    """A timm run's accuracy on each held-out split, and the number of images that it trained on."""

    val_top1: float
    test_top1: float
    num_images: int


def main() -> None:
    """Train with vitpe, tune and train timm in the same time, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=25, help="of vitpe's run, which sets the time")
    options = parser.parse_args()
    keep_freed_memory()
    np.random.seed(0)  # timm's Mixup draws from it.

    classes = vitpe.ImageDataModule(options.data, classes=read_config(RECIPE)["data"]["classes"]).classes
    link_classes(options.data, classes, options.out)
    vitpe_top1, seconds = train_vitpe(options.out, options.epochs)

    timm_runs = {}

    def score(lr: float) -> float:
        timm_runs[lr] = train_timm(options.out, lr, seconds)
        return timm_runs[lr].val_top1

    best_lr = tune_lr(score, start=1e-3)
    timm_run = timm_runs[best_lr]
    timm_epochs = timm_run.num_images / count_images(options.data / "train", classes)
    num_test_images = count_images(options.data / "test", classes)

    def print_row(name: str, top1: float, epochs: float) -> None:
        low, high = wilson_interval(top1, num_test_images)
        print(f"| {name} | {top1:.1f} | {low:.1f} to {high:.1f} | {seconds:.0f} | {epochs:.1f} |")

    print("| Recipe | Top-1 | 95% interval | Seconds | Epochs |")
    print("|---|---|---|---|---|")
    print_row(RECIPE, vitpe_top1, options.epochs)
    print_row(f"timm, lr {best_lr:g}", timm_run.test_top1, timm_epochs)


def train_vitpe(out: Path, epochs: int) -> tuple[float, float]:
    """Train the recipe, and return its top-1 on test/ and the seconds from the start to the last checkpoint."""
    settings = {
        "size": SIZE,
        "model.args": MODEL_ARGS,
        "data.dataset": str(out / "data"),
        "trainer.max_epochs": epochs,
        "trainer.check_val_every_n_epoch": epochs,
        "sweep.sizes": [SIZE],
        "out": str(out / "run"),
    }
    start_time = time.time()
    run = vitpe.train(RECIPE, settings)
    seconds = (out / "run/last.ckpt").stat().st_mtime - start_time
    return run.results.native.score, seconds


def train_timm(out: Path, lr: float, seconds: float) -> TimmRun:
    """Train timm's recipe for `seconds` on the splits that are linked in `out`, and score it."""
    recipe = read_config(RECIPE)
    num_classes = recipe["data"]["classes"]
    torch.manual_seed(0)
    model = timm.create_model(
        recipe["model"]["name"], img_size=SIZE, num_classes=num_classes, drop_path_rate=0.1, **MODEL_ARGS
    )
    hardware = choose_hardware().with_auto_precision(model)

    def create_loader(split: str, **loader_args: Any) -> Any:
        return create_timm_loader(
            create_dataset("", root=str(out / SPLIT_DIRS[split])),
            recipe["data"]["batch_size"],
            hardware,
            input_size=(3, SIZE, SIZE),
            interpolation="bicubic",
            crop_pct=recipe["data"]["crop_pct"],
            **loader_args,
        )

    def top1(split: str) -> float:
        return 100 * correct_per_image(model, create_loader(split), hardware).mean()

    mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=num_classes)
    train_loader = create_loader("train", is_training=True, **TIMM_AUGMENTATION)
    num_images = train_within(Budget(seconds=seconds), model, train_loader, lr, hardware, mixup)
    return TimmRun(top1("val"), top1("test"), num_images)


def link_classes(data_dir: Path, classes: Sequence[str], out: Path) -> None:
    """Link the folders of these classes into `out`, for every split."""
    for split, split_dir in SPLIT_DIRS.items():
        (out / split_dir).mkdir(parents=True)
        for name in classes:
            (out / split_dir / name).symlink_to((data_dir / split / name).resolve())


def count_images(split_dir: Path, classes: Sequence[str]) -> int:
    """Count a split's files in these classes."""
    return sum(len(list((split_dir / name).iterdir())) for name in classes)


if __name__ == "__main__":
    main()

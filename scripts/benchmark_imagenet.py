"""`imagenet_subset.yaml` on 100 ImageNet classes at a CPU's scale, beside timm's recipe for ViTs in the same time.

    python scripts/benchmark_imagenet.py --data imagenet --out runs/imagenet_100

--data has class folders under train/, val/ and test/. timm's learning rate is tuned on val/, and both are scored on
test/. Only the recipe's model, size and length are changed.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import benchmark_loops as loops
import numpy as np
import timm
import torch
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


def link_classes(data: Path, classes: list[str], folder: Path) -> None:
    """Link the classes' folders, with the tuning split outside the folder that vitpe is given."""
    for split, target in (("train", "data/train"), ("test", "data/test"), ("val", "tuning")):
        (folder / target).mkdir(parents=True)
        for name in classes:
            (folder / target / name).symlink_to((data / split / name).resolve())


def train_vitpe(out: Path, epochs: int) -> tuple[float, float]:
    """Return the top-1 on test/, and the seconds from the start to the last checkpoint."""
    settings = {
        "size": SIZE,
        "model.args": MODEL_ARGS,
        "data.dataset": str(out / "data"),
        "trainer.max_epochs": epochs,
        "trainer.check_val_every_n_epoch": epochs,
        "sweep.sizes": [SIZE],
        "out": str(out / "run"),
    }
    started = time.time()
    top1 = vitpe.train(RECIPE, settings).results.native.score
    return top1, (out / "run/last.ckpt").stat().st_mtime - started


def train_timm(out: Path, lr: float, seconds: float) -> dict[str, Any]:
    """Return the top-1 on each held-out split, and the number of images that were trained on."""
    recipe = read_config(RECIPE)
    hardware = choose_hardware()

    def loader(folder: str, **options: Any) -> Any:
        return loops.timm_loader(
            create_dataset("", root=str(out / folder)),
            recipe["data"]["batch_size"],
            hardware,
            input_size=(3, SIZE, SIZE),
            interpolation="bicubic",
            crop_pct=recipe["data"]["crop_pct"],
            **options,
        )

    torch.manual_seed(0)
    classes = recipe["data"]["classes"]
    model = timm.create_model(
        recipe["model"]["name"], img_size=SIZE, num_classes=classes, drop_path_rate=0.1, **MODEL_ARGS
    )
    hardware = hardware.with_auto_precision(model)
    mixup = Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=classes)
    batches = loader("data/train", is_training=True, **TIMM_AUGMENTATION)
    images = loops.train_within(loops.Budget(seconds=seconds), model, batches, lr, hardware, mixup)
    scores = {name: 100 * loops.hits(model, loader(name), hardware).mean() for name in ("tuning", "data/test")}
    return scores | {"images": images}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=25, help="of vitpe's run, which sets the time")
    options = parser.parse_args()
    keep_freed_memory()
    np.random.seed(0)  # timm's Mixup draws from it.

    classes = vitpe.ImageDataModule(options.data, classes=read_config(RECIPE)["data"]["classes"]).classes
    link_classes(options.data, classes, options.out)
    top1, seconds = train_vitpe(options.out, options.epochs)
    timm_runs = {}

    def score(lr: float) -> float:
        timm_runs[lr] = train_timm(options.out, lr, seconds)
        return timm_runs[lr]["tuning"]

    lr = loops.tune_lr(score, start=1e-3)
    train_images, test_images = (
        sum(len(list((options.data / split / name).iterdir())) for name in classes) for split in ("train", "test")
    )
    print("| Recipe | Top-1 | 95% interval | Seconds | Epochs |\n|---|---|---|---|---|")
    for name, own, epochs in (
        (RECIPE, top1, options.epochs),
        (f"timm, lr {lr:g}", timm_runs[lr]["data/test"], timm_runs[lr]["images"] / train_images),
    ):
        low, high = wilson_interval(own, test_images)
        print(f"| {name} | {own:.1f} | {low:.1f} to {high:.1f} | {seconds:.0f} | {epochs:.1f} |")


if __name__ == "__main__":
    main()

"""Fine-tune at a larger size on a few Flowers-102 images of each class, with vitpe's defaults and with stock timm.

    python scripts/benchmark_finetune.py facebook/dinov2-small --size 336 --data flowers --out runs/dinov2_336
    python scripts/benchmark_finetune.py google/vit-base-patch16-224 --size 384 --data flowers --out runs/vit_b_384

--data has class folders under train/, valid/ and test/. timm's learning rate is tuned on valid/, and every reported
score is on test/. Each stage stores its result in --out, and is skipped when the command is repeated.
"""

import argparse
import json
import math
import shutil
import time
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from benchmark_loops import Budget, correct_per_image, create_timm_loader, train_within, tune_lr
from timm.data import create_dataset, resolve_model_data_config

import vitpe
from vitpe.cli.allocator import keep_freed_memory
from vitpe.evaluation.intervals import paired_difference, wilson_interval
from vitpe.training.linear_probe import fit_head
from vitpe.utils.hardware import choose_hardware

STAGES = ("vitpe", "native", "tuning", "timm")
# timm gets the batch size and the crops that vitpe defaults to.
BATCH_SIZE = 32
CROP_SCALE = (0.5, 1.0)
# The learning rate is tuned at half the native size, on about as many images as the timed run sees.
TUNING_EPOCHS = 8


def main() -> None:
    """Run the stages that have no stored result, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--per_class", type=int, default=3, help="training images of each class")
    parser.add_argument("--only", nargs="+", choices=STAGES, help="run these stages, and print no table")
    options = parser.parse_args()
    keep_freed_memory()

    benchmark = FinetuneBenchmark(options)
    for stage in options.only or STAGES:
        benchmark.result(stage)
    if not options.only:
        benchmark.report()


class FinetuneBenchmark:
    """The stages, each a method named `run_STAGE` whose result is stored as STAGE.json."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.source = options.source
        self.size = options.size
        self.data_dir = options.data
        self.out = options.out
        self.source_model = vitpe.load(self.source)
        self.hardware = choose_hardware().with_auto_precision(self.source_model)
        self.few_shot_dir = self.out / "data"
        if not self.few_shot_dir.exists():
            copy_few_shot(self.data_dir, self.few_shot_dir, options.per_class)
        self.num_train_images = len(list(self.few_shot_dir.glob("train/*/*")))

    def result(self, stage: str) -> dict[str, Any]:
        """Return the stage's stored result, after running it if there is none."""
        path = self.out / f"{stage}.json"
        if not path.exists():
            run_stage = getattr(self, f"run_{stage}")
            path.write_text(json.dumps(run_stage()))
        return json.loads(path.read_text())

    def run_vitpe(self) -> dict[str, Any]:
        """Run `vitpe.finetune`. The settings here only leave out scoring, so it trains as it does by default."""
        run_dir = self.out / "run"
        settings = {
            "size": self.size,
            "out": str(run_dir),
            "data.dataset": str(self.few_shot_dir),
            "trainer.check_val_every_n_epoch": 1000,
            "trainer.limit_val_batches": 1,
            "sweep.sizes": [self.size],
            "sweep.methods": ["timm"],
        }
        start_time = time.time()
        run = vitpe.finetune(self.source, settings)
        before = run.results.before
        assert before is not None
        # The config is stored once the table is resized, the head is fitted, and that model is scored.
        # The scoring is left out of both times.
        start_time += before.n / before.images_per_second
        return {
            "before": before.top1,
            "hits": next(iter(run.results.native_outcome.values())),
            "change": str(run.results.change),
            "start_seconds": (run_dir / "config.yaml").stat().st_mtime - start_time,
            "seconds": (run_dir / "last.ckpt").stat().st_mtime - start_time,
            "images": run.config["trainer"]["max_epochs"] * self.num_train_images,
        }

    def run_native(self) -> dict[str, Any]:
        """Score the frozen model at its native size, with the head that a fine-tune starts from."""
        data = vitpe.ImageDataModule(self.few_shot_dir)
        model = vitpe.create_model(self.source, pretrained=True, num_classes=data.num_classes).eval()
        data.follow(model)
        fit_head(model.to(self.hardware.device), data.train_split, self.hardware, num_workers=None)
        results = vitpe.evaluate(model, data, sizes=[model.size], methods=["timm"])
        return {"top1": results.native.top1}

    def run_tuning(self) -> dict[str, Any]:
        """Choose timm's learning rate by its score on valid/."""
        size = self.source_model.size[0] // 2
        budget = Budget(images=TUNING_EPOCHS * self.num_train_images)
        # Interpolation ruins some models at half their size, which would then want too high a learning rate.
        export_dir = self._export_source(size, method="auto")

        def score(lr: float) -> float:
            model, _ = self._train_timm(export_dir, size, lr, budget)
            return 100 * self._score_timm(model, size, split="valid").mean()

        return {"lr": tune_lr(score, start=1e-5)}

    def run_timm(self) -> dict[str, Any]:
        """Fine-tune in timm for as long as vitpe took, and score the result on test/."""
        budget = Budget(seconds=self.result("vitpe")["seconds"])
        # The export keeps the grid of the stored table, so that timm alone resamples it.
        assert self.source_model.position is not None
        table_size = self.source_model.position.grid[0] * self.source_model.patch[0]
        export_dir = self._export_source(table_size, self.source_model.spec.method)
        model, num_images = self._train_timm(export_dir, self.size, self.result("tuning")["lr"], budget)
        return {"hits": self._score_timm(model, self.size, split="test").tolist(), "images": num_images}

    def report(self) -> None:
        """Print the table, and how vitpe compares with its own start and with timm."""
        vitpe_run = self.result("vitpe")
        timm_run = self.result("timm")
        vitpe_correct = np.array(vitpe_run["hits"], bool)
        timm_correct = np.array(timm_run["hits"], bool)
        timm_top1 = 100 * timm_correct.mean()
        timm_lr = self.result("tuning")["lr"]
        seconds = vitpe_run["seconds"]

        def print_row(name: str, top1: float, seconds: float, num_images: int = 0) -> None:
            low, high = wilson_interval(top1, len(vitpe_correct))
            print(f"| {name} | {top1:.1f} | {low:.1f} to {high:.1f} | {seconds:.0f} | {num_images:,} |")

        print(f"\n{self.source} on {self.hardware}, {torch.get_num_threads()} thread(s)")
        print("| Model | Top-1 | 95% interval | Seconds | Images trained on |")
        print("|---|---|---|---|---|")
        print_row(f"Frozen at {self.source_model.size[0]}, linear probe", self.result("native")["top1"], math.nan)
        print_row(f"Frozen at {self.size}, linear probe", vitpe_run["before"], vitpe_run["start_seconds"])
        print_row(f"vitpe finetune at {self.size}", 100 * vitpe_correct.mean(), seconds, vitpe_run["images"])
        print_row(f"timm at {self.size}, lr {timm_lr:g}", timm_top1, seconds, timm_run["images"])
        print(f"Fine-tuning gains {vitpe_run['change']} points over its start.")
        print(f"vitpe gains {paired_difference(vitpe_correct, timm_correct)} points over timm.")
        if vitpe_run["before"] >= timm_top1:
            print(f"vitpe has timm's accuracy after {vitpe_run['start_seconds'] / seconds:.0%} of timm's time.")
        else:
            print("vitpe does not have timm's accuracy before it trains. Try a third of trainer.max_epochs.")

    def _export_source(self, size: int, method: str) -> Path:
        """Export the source for timm at a size, unless that is done already, and return the folder."""
        export_dir = self.out / f"source_{size}"
        if not export_dir.exists():
            vitpe.export(self.source_model, export_dir, size=size, method=method)
        return export_dir

    def _train_timm(self, export_dir: Path, size: int, lr: float, budget: Budget) -> tuple[torch.nn.Module, int]:
        """Fine-tune an export in timm, and return the model and the number of images that it trained on."""
        dataset = create_dataset("", root=str(self.few_shot_dir / "train"))
        num_classes = len(dataset.reader.class_to_idx)
        torch.manual_seed(0)
        model = timm.create_model(f"local-dir:{export_dir}", pretrained=True, img_size=size, num_classes=num_classes)
        # As --head-init-scale 0 in timm's train.py. In so short a run, a random head would cripple the baseline.
        torch.nn.init.zeros_(model.get_classifier().weight)
        loader = self._timm_loader(dataset, model, size, is_training=True, scale=CROP_SCALE, color_jitter=None)
        num_images = train_within(budget, model, loader, lr, self.hardware)
        return model, num_images

    def _score_timm(self, model: torch.nn.Module, size: int, split: str) -> np.ndarray:
        """Return whether each image is classified correctly, in the order of the files' sorted paths."""
        dataset = create_dataset("", root=str(self.data_dir / split))
        correct = correct_per_image(model, self._timm_loader(dataset, model, size), self.hardware)
        return correct[np.argsort(dataset.filenames())]

    def _timm_loader(self, dataset: Any, model: torch.nn.Module, size: int, **loader_args: Any) -> Any:
        """Create timm's loader, with the model's preprocessing at `size`."""
        preprocessing = resolve_model_data_config(model) | {"input_size": (3, size, size)}
        return create_timm_loader(dataset, BATCH_SIZE, self.hardware, **preprocessing, **loader_args)


def copy_few_shot(data_dir: Path, few_shot_dir: Path, per_class: int) -> None:
    """Copy a seeded draw of `per_class` training images from each class, and all the test images."""
    rng = np.random.default_rng(0)
    for class_dir in sorted((data_dir / "train").iterdir()):
        files = sorted(class_dir.iterdir())
        destination = few_shot_dir / "train" / class_dir.name
        destination.mkdir(parents=True)
        for index in rng.choice(len(files), per_class, replace=False):
            shutil.copy(files[index], destination)
    shutil.copytree(data_dir / "test", few_shot_dir / "test")


if __name__ == "__main__":
    main()

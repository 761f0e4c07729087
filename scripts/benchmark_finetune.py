"""Fine-tune at a larger size on a few Flowers-102 images of each class: vitpe's defaults beside stock timm.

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

import benchmark_loops as loops
import numpy as np
import timm
import torch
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


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.few_shot = options.out / "data"
        self.source = vitpe.load(options.source)
        self.hardware = choose_hardware().with_auto_precision(self.source)
        if not self.few_shot.exists():
            copy_few_shot(options.data, self.few_shot, options.per_class)

    def result(self, stage: str) -> dict[str, Any]:
        """Return the stage's stored result, after running it if there is none."""
        path = self.options.out / f"{stage}.json"
        if not path.exists():
            path.write_text(json.dumps(getattr(self, f"run_{stage}")()))
        return json.loads(path.read_text())

    def run_vitpe(self) -> dict[str, Any]:
        """Run `vitpe finetune`. The settings here only leave out scoring, so it trains as it does by default."""
        out = self.options.out / "run"
        settings = {
            "size": self.options.size,
            "out": str(out),
            "data.dataset": str(self.few_shot),
            "trainer.check_val_every_n_epoch": 1000,
            "trainer.limit_val_batches": 1,
            "sweep.sizes": [self.options.size],
            "sweep.methods": ["timm"],
        }
        started = time.time()
        run = vitpe.finetune(self.options.source, settings)
        before = run.results.before
        assert before is not None
        # The config is stored once the table is resized, the head is fitted, and that model is scored.
        started += before.n / before.images_per_second
        return {
            "before": before.top1,
            "hits": next(iter(run.results.native_outcome.values())),
            "change": str(run.results.change),
            "start_seconds": (out / "config.yaml").stat().st_mtime - started,
            "seconds": (out / "last.ckpt").stat().st_mtime - started,
            "images": run.config["trainer"]["max_epochs"] * len(list(self.few_shot.glob("train/*/*"))),
        }

    def run_native(self) -> dict[str, Any]:
        """Score the frozen model at its own size, with the head that a fine-tune starts from."""
        data = vitpe.ImageDataModule(self.few_shot)
        model = vitpe.create_model(self.options.source, pretrained=True, num_classes=data.num_classes).eval()
        data.follow(model)
        fit_head(model.to(self.hardware.device), data.train_split, self.hardware, num_workers=None)
        return {"top1": vitpe.evaluate(model, data, sizes=[model.size], methods=["timm"]).native.top1}

    def run_tuning(self) -> dict[str, Any]:
        """Choose timm's learning rate by its score on valid/."""
        size = self.source.size[0] // 2
        budget = loops.Budget(images=TUNING_EPOCHS * len(list(self.few_shot.glob("train/*/*"))))

        # Interpolation ruins some models at half their size, and those would want a higher rate than the real run does.
        exported = self.export(size, "auto")

        def score(lr: float) -> float:
            model, _ = self.train_timm(exported, size, lr, budget)
            return 100 * self.score_timm(model, size, "valid").mean()

        return {"lr": loops.tune_lr(score, start=1e-5)}

    def run_timm(self) -> dict[str, Any]:
        budget = loops.Budget(seconds=self.result("vitpe")["seconds"])
        # On the grid of the stored table, so that timm alone resamples it.
        assert self.source.position is not None
        exported = self.export(self.source.position.grid[0] * self.source.patch[0], self.source.spec.method)
        model, images = self.train_timm(exported, self.options.size, self.result("tuning")["lr"], budget)
        return {"hits": self.score_timm(model, self.options.size, "test").tolist(), "images": images}

    def export(self, size: int, method: str) -> Path:
        folder = self.options.out / f"source_{size}"
        if not folder.exists():
            vitpe.export(self.source, folder, size=size, method=method)
        return folder

    def train_timm(self, exported: Path, size: int, lr: float, budget: loops.Budget) -> tuple[torch.nn.Module, int]:
        dataset = create_dataset("", root=str(self.few_shot / "train"))
        torch.manual_seed(0)
        classes = len(dataset.reader.class_to_idx)
        model = timm.create_model(f"local-dir:{exported}", pretrained=True, img_size=size, num_classes=classes)
        # As --head-init-scale 0 in timm's train.py. In so short a run, a random head would cripple the baseline.
        torch.nn.init.zeros_(model.get_classifier().weight)
        loader = self.timm_loader(dataset, model, size, is_training=True, scale=CROP_SCALE, color_jitter=None)
        images = loops.train_within(budget, model, loader, lr, self.hardware)
        return model, images

    def score_timm(self, model: torch.nn.Module, size: int, split: str) -> np.ndarray:
        """Return whether each image is classified correctly, in the order of the files' sorted paths."""
        dataset = create_dataset("", root=str(self.options.data / split))
        hits = loops.hits(model, self.timm_loader(dataset, model, size), self.hardware)
        return hits[np.argsort(dataset.filenames())]

    def timm_loader(self, dataset: Any, model: torch.nn.Module, size: int, **options: Any) -> Any:
        options |= resolve_model_data_config(model) | {"input_size": (3, size, size)}
        return loops.timm_loader(dataset, BATCH_SIZE, self.hardware, **options)

    def report(self) -> None:
        ours, theirs = self.result("vitpe"), self.result("timm")
        our_hits, their_hits = np.array(ours["hits"], bool), np.array(theirs["hits"], bool)
        size, lr = self.options.size, self.result("tuning")["lr"]
        rows = [
            (f"Frozen at {self.source.size[0]}, linear probe", self.result("native")["top1"], math.nan, 0),
            (f"Frozen at {size}, linear probe", ours["before"], ours["start_seconds"], 0),
            (f"vitpe finetune at {size}", 100 * our_hits.mean(), ours["seconds"], ours["images"]),
            (f"timm at {size}, lr {lr:g}", 100 * their_hits.mean(), ours["seconds"], theirs["images"]),
        ]
        print(f"\n{self.options.source} on {self.hardware}, {torch.get_num_threads()} thread(s)")
        print("| Model | Top-1 | 95% interval | Seconds | Images trained on |\n|---|---|---|---|---|")
        for name, top1, seconds, images in rows:
            low, high = wilson_interval(top1, len(our_hits))
            print(f"| {name} | {top1:.1f} | {low:.1f} to {high:.1f} | {seconds:.0f} | {images:,} |")
        print(f"Fine-tuning gains {ours['change']} points over its start.")
        print(f"vitpe gains {paired_difference(our_hits, their_hits)} points over timm.")
        if ours["before"] >= 100 * their_hits.mean():
            print(f"vitpe has timm's accuracy after {ours['start_seconds'] / ours['seconds']:.0%} of timm's time.")
        else:
            print("vitpe does not have timm's accuracy before it trains. Try a third of trainer.max_epochs.")


def copy_few_shot(data: Path, folder: Path, per_class: int) -> None:
    """Copy a seeded draw of each class's training images, and all the test images."""
    rng = np.random.default_rng(0)
    for class_folder in sorted((data / "train").iterdir()):
        files = sorted(class_folder.iterdir())
        (folder / "train" / class_folder.name).mkdir(parents=True)
        for index in rng.choice(len(files), per_class, replace=False):
            shutil.copy(files[index], folder / "train" / class_folder.name)
    shutil.copytree(data / "test", folder / "test")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--per_class", type=int, default=3, help="training images of each class")
    parser.add_argument("--only", nargs="+", choices=STAGES, help="run these stages, and print no table")
    options = parser.parse_args()
    keep_freed_memory()
    benchmark = Benchmark(options)
    for stage in options.only or STAGES:
        benchmark.result(stage)
    if not options.only:
        benchmark.report()


if __name__ == "__main__":
    main()

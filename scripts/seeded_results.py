"""Print the losses, weights and scores of small seeded jobs, to prove that a refactoring changes no result.

Run it before and after a change, on one machine, and compare the outputs:

    python scripts/seeded_results.py > before.txt
    python scripts/seeded_results.py | diff before.txt -

It uses only the public interface, so `PYTHONPATH=other/checkout` runs it on another version.
"""

import contextlib
import csv
import hashlib
import tempfile
from pathlib import Path
from typing import Any

import lightning
import torch
from torch import nn

import vitpe

ARCHITECTURE = "vit_tiny_patch16_224"
TINY: dict[str, Any] = {"patch_size": 4, "embed_dim": 32, "depth": 2, "num_heads": 2}
DATA: dict[str, Any] = {"dataset": "fashion_sample", "batch_size": 24, "limit_train": 200, "limit_val": 100}
BASE = {
    "size": 16,
    "model": {"name": ARCHITECTURE, "args": TINY},
    "data": DATA,
    "trainer": {"max_epochs": 2, "log_every_n_steps": 3, "accelerator": "cpu", "precision": "32-true"},
    "sweep": {"sizes": [16], "methods": ["timm"]},
}
TRAINING_RUNS: dict[str, dict[str, Any]] = {
    "plain": {"optim.lr": 4e-3},
    "augmented": {
        "augment": {"policy": "rand", "mixup": 0.8, "cutmix": 1, "erase": 0.3, "patch_drop": 0.2, "blur": 0.3},
        "model.drop_path": 0.2,
        "optim": {"name": "muon", "ema_decay": 0.99},
        "resolution.grow_from": 0.5,
    },
    "mixed_sizes": {
        "resolution": {"sizes": [8, 16, "16x24"], "order": "random", "batch_follows": True, "max_patches": 20},
        "trainer.accumulate_grad_batches": 2,
        "data.balance": "sample",
        "model": {"position": "learned_2d", "relative": "rope"},
    },
}
FINE_TUNES: dict[str, dict[str, Any]] = {
    "larger": {"size": 24},
    "new_head": {"size": 12, "new_head": True, "tune": "table_norms", "data.balance": "loss"},
}
ADAPTATIONS: dict[str, dict[str, Any]] = {
    "smaller": {"size": 8},
    "searched": {"compute": 0.5},
    "low_rank": {"size": 12, "data": {"dataset": "fashion_sample", "limit_train": 1800, "limit_val": 100}},
}


def weights_hash(model: nn.Module) -> str:
    digest = hashlib.sha256()
    for tensor in model.state_dict().values():
        digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()[:16]


def logged_losses(folder: Path) -> str:
    with (folder / "metrics.csv").open() as file:
        return " ".join(row["train_loss"] for row in csv.DictReader(file) if row["train_loss"])


def print_runs() -> None:
    for name, overrides in TRAINING_RUNS.items():
        run = vitpe.train(BASE, overrides | {"out": name})
        print("train", name, weights_hash(run.model), run.results.native.loss, logged_losses(Path(name)))
    for name, overrides in FINE_TUNES.items():
        run = vitpe.finetune("plain", overrides | {"out": name, "trainer": BASE["trainer"], "sweep.sizes": [16]})
        print("finetune", name, weights_hash(run.model), run.results.native.loss, logged_losses(Path(name)))


def print_adaptations() -> None:
    for name, options in ADAPTATIONS.items():
        model = vitpe.adapt("plain", steps=30, out=name, device="cpu", precision="32-true", **options)
        agreement = model.provenance.history["adapted"]["agreement"]
        print("adapt", name, weights_hash(model), agreement, logged_losses(Path(name, "adaptation")))


def print_own_trainer() -> None:
    lightning.seed_everything(1, verbose=False)
    model = vitpe.create_model(ARCHITECTURE, size=16, num_classes=10, **TINY)
    module = vitpe.Classifier(model, patch_drop=0.25, ema_decay=0.9, resolution={"sizes": [8, 16], "order": "random"})
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, logger=False, enable_progress_bar=False, enable_model_summary=False
    )
    trainer.fit(module, vitpe.ImageDataModule(**DATA))
    metrics = {name: round(value.item(), 4) for name, value in sorted(trainer.callback_metrics.items())}
    print("Trainer", weights_hash(model), metrics)


def print_evaluation() -> None:
    results = vitpe.evaluate("plain", sizes=[8, 16, "16x24", 32], methods=["all"], device="cpu", precision="32-true")
    for row in results.rows:
        print("evaluate", row.size, row.method, row.top1, row.loss, row.agreement, row.top1_interval, row.settings)
    vitpe.export("plain", "exported", size=12, device="cpu")
    print("export", weights_hash(vitpe.load("exported")))


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        print_runs()
        print_adaptations()
        print_own_trainer()
        print_evaluation()


if __name__ == "__main__":
    main()

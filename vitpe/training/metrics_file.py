"""metrics.csv. Lightning's CSV logger deletes the file when a run resumes."""

import csv
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

FILE = "metrics.csv"
COLUMNS = ("step", "epoch", "lr", "train_loss", "images_per_second", "val_loss", "val_top1", "val_top5")


class MetricsFile(Logger):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / FILE

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def rewind(self, step: int) -> None:
        """Forget the rows after `step`, which a resumed run is about to repeat."""
        lines = self.path.read_text().splitlines(keepends=True)[1:] if self.path.exists() else []
        kept = [line for line in lines if line.endswith("\n") and int(line.partition(",")[0]) <= step]
        self.path.write_text(",".join(COLUMNS) + "\n" + "".join(kept))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        with self.path.open("a", newline="") as file:
            row = {name: f"{value:.6g}" for name, value in metrics.items()} | {"step": step}
            csv.DictWriter(file, COLUMNS, lineterminator="\n").writerow(row)

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

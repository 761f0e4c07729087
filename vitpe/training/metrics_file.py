"""metrics.csv. Lightning's CSV logger deletes the file when a run resumes."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from vitpe.errors import RetryableError
from vitpe.utils.atomic import cannot_write, write_atomically

FILE = "metrics.csv"
_TRAINING_COLUMNS = ("step", "epoch", "lr", "train_loss", "images_per_second")
CLASSIFIER_COLUMNS = ("val_loss", "val_top1", "val_top5")
# For each column, the steps at which it has a value, and the values.
Curves = dict[str, tuple[list[int], list[float]]]


class MetricsFile(Logger):
    def __init__(self, folder: Path, columns: Sequence[str] = CLASSIFIER_COLUMNS) -> None:
        super().__init__()
        self.path, self.columns = folder / FILE, (*_TRAINING_COLUMNS, *columns)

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
        """Forget the rows after `step`, which a resumed run is about to repeat, and a row that a kill cut short."""
        kept = [
            ",".join(row.get(name) or "" for name in self.columns) for row in self._rows() if int(row["step"]) <= step
        ]
        write_atomically(self.path, "\n".join([",".join(self.columns), *kept, ""]))

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {name: f"{value:.6g}" for name, value in metrics.items()} | {"step": step}
        try:
            with self.path.open("a", newline="") as file:
                writer = csv.DictWriter(file, self.columns, lineterminator="\n")
                if not file.tell():  # It was deleted while the run went on.
                    writer.writeheader()
                writer.writerow(row)
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    def curves(self) -> Curves:
        rows = self._rows()
        filled = {name: [row for row in rows if row.get(name)] for name in self.columns}
        return {
            name: ([int(row["step"]) for row in own], [float(row[name]) for row in own])
            for name, own in filled.items()
            if own
        }

    def _rows(self) -> list[dict[str, str]]:
        text = self.path.read_text(encoding="utf-8-sig", errors="replace") if self.path.exists() else ""
        try:
            rows = list(csv.DictReader(text.split("\n")[:-1]))
            for row in rows:
                int(row["step"]), [float(row[name]) for name in self.columns if row.get(name)]
        except (csv.Error, KeyError, TypeError, ValueError) as error:
            raise RetryableError(
                f"{self.path} was changed, and cannot be read. Restore it, or move it away."
            ) from error
        return rows

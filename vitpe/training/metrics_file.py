"""The logger of metrics.csv. Lightning's CSV logger would delete the file when a run resumes."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger

from vitpe.errors import RetryableError
from vitpe.utils.atomic import write_atomically, write_error
from vitpe.utils.run_folder import METRICS

_TRAIN_COLUMNS = ("step", "epoch", "lr", "train_loss", "images_per_second")
CLASSIFIER_COLUMNS = ("val_loss", "val_top1", "val_top5")

# For each column, the steps at which it has a value, and the values.
Curves = dict[str, tuple[list[int], list[float]]]


class MetricsFile(Logger):
    """Appends rows to a folder's metrics.csv. `columns` are those that follow the training loop's own."""

    def __init__(self, folder: Path, columns: Sequence[str] = CLASSIFIER_COLUMNS) -> None:
        super().__init__()
        self.path = folder / METRICS
        self.columns = (*_TRAIN_COLUMNS, *columns)

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        row = {name: f"{value:.6g}" for name, value in metrics.items()} | {"step": step}
        try:
            with self.path.open("a", newline="") as file:
                writer = csv.DictWriter(file, self.columns, lineterminator="\n")
                if file.tell() == 0:  # It was deleted while the run went on.
                    writer.writeheader()
                writer.writerow(row)
        except OSError as error:
            raise write_error(self.path, error) from error

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing, since config.yaml has them."""

    def truncate(self, step: int) -> None:
        """Drop the rows after `step`, which a resumed run is about to repeat, and a row that a kill cut short."""
        lines = [",".join(self.columns)]
        for row in self._read_rows():
            if int(row["step"]) <= step:
                lines.append(",".join(row.get(name) or "" for name in self.columns))
        write_atomically(self.path, "\n".join(lines) + "\n")

    def curves(self) -> Curves:
        """Read back each column that has any value."""
        rows = self._read_rows()
        curves = {}
        for name in self.columns:
            filled = [row for row in rows if row.get(name)]
            if filled:
                curves[name] = ([int(row["step"]) for row in filled], [float(row[name]) for row in filled])
        return curves

    def _read_rows(self) -> list[dict[str, str]]:
        """Return the complete rows, having checked that their cells are numbers."""
        if not self.path.exists():
            return []
        complete_lines = self.path.read_text(encoding="utf-8-sig", errors="replace").split("\n")[:-1]
        try:
            rows = list(csv.DictReader(complete_lines))
            for row in rows:
                int(row["step"])
                for name in self.columns:
                    float(row.get(name) or 0)
        except (csv.Error, KeyError, TypeError, ValueError) as error:
            message = f"{self.path} was changed, and cannot be read. Restore it, or move it away."
            raise RetryableError(message) from error
        return rows

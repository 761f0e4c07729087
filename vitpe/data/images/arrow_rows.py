"""Images that are rows of a Hugging Face data set, whose Arrow files are mapped and not read."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from vitpe.data.images.source import ImageSource, fingerprint_of


@dataclass
class ArrowRows(ImageSource):
    """A cell of `column` holds an image's bytes, alone or beside its path, or else only the path."""

    location: str
    dataset: Any
    column: str
    rows: np.ndarray

    def __getstate__(self) -> dict[str, Any]:
        """The data set pickles as the names of its files, but a column of it would be copied."""
        return {name: value for name, value in vars(self).items() if name != "_cells"}

    @cached_property
    def _cells(self) -> Any:
        return self.dataset.data.column(self.column)

    def __len__(self) -> int:
        return len(self.rows)

    def name(self, index: int) -> str:
        return f"{self.location}, row {self.rows[index]}"

    def read(self, index: int) -> bytes:
        cell = self._cells[int(self.rows[index])].as_py()
        if not isinstance(cell, dict):
            return cell or b""
        return cell.get("bytes") or (Path(cell["path"]).read_bytes() if cell.get("path") else b"")

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, rows=self.rows[indices])

    def fingerprint(self) -> str:
        files = [entry["filename"] for entry in self.dataset.cache_files]
        return fingerprint_of(files, f"{files} {self.column}".encode() + self.rows.tobytes())

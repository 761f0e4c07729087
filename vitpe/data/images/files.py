"""Images that are files under one folder."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image

from vitpe.data.images.decode import decode


@dataclass(frozen=True)
class ImageFiles:
    """`paths` is one array of bytes, relative to `location`. A list would be copied into every worker, page by page."""

    location: str
    paths: np.ndarray

    @classmethod
    def under(cls, folder: str, paths: Sequence[str]) -> Self:
        return cls(folder, np.array([os.fsencode(path) for path in paths], dtype=np.bytes_))

    def __len__(self) -> int:
        return len(self.paths)

    def open(self, index: int) -> Image.Image:
        return decode(self.name(index))

    def name(self, index: int) -> str:
        return os.path.join(self.location, os.fsdecode(self.paths[index]))  # noqa: PTH118 - once per image read

    def identity(self, index: int) -> bytes:
        return self.paths[index].tobytes()

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, paths=self.paths[indices])

    def fingerprint(self) -> str:
        """It changes when a file is added, removed, moved, saved again or made readable."""
        digest = hashlib.sha256(os.fsencode(Path(self.location).resolve()) + self.paths.tobytes())
        for index in range(len(self)):
            with suppress(OSError):
                status = Path(self.name(index)).stat()
                digest.update(f"{index} {status.st_size} {status.st_mtime_ns} {status.st_mode};".encode())
        return digest.hexdigest()[:16]

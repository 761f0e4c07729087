"""Images that are files under one folder."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from vitpe.data.images.bands import Picture
from vitpe.data.images.decode import decode
from vitpe.data.images.signature import signature_of
from vitpe.data.images.source import ImageSource, fingerprint_of
from vitpe.preprocessing import Decoding


@dataclass
class ImageFiles(ImageSource):
    """`paths` is one array of bytes, relative to `location`. A list would be copied into every worker, page by page."""

    location: str
    paths: np.ndarray

    @classmethod
    def under(cls, folder: str, paths: Sequence[str]) -> Self:
        return cls(folder, np.array([os.fsencode(path) for path in paths], dtype=np.bytes_))

    def __len__(self) -> int:
        return len(self.paths)

    def read(self, index: int) -> bytes:
        with open(self.name(index), "rb", buffering=0) as file:  # noqa: PTH123 - once per image read
            return file.readall()

    def open(self, index: int, decoding: Decoding = Decoding()) -> Picture:
        return decode(self.name(index), decoding)

    def signature(self, index: int) -> int:
        with open(self.name(index), "rb", buffering=0) as file:  # noqa: PTH123 - once per image
            return signature_of(file, os.fstat(file.fileno()).st_size)

    def name(self, index: int) -> str:
        return os.path.join(self.location, os.fsdecode(self.paths[index]))  # noqa: PTH118 - once per image read

    def identity(self, index: int) -> bytes:
        return self.paths[index].tobytes()

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, paths=self.paths[indices])

    def fingerprint(self) -> str:
        selection = os.fsencode(Path(self.location).resolve()) + self.paths.tobytes()
        return fingerprint_of(map(self.name, range(len(self))), selection)

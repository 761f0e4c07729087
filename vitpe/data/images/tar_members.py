"""Images that lie within tar files, at known offsets, so that any one is a single read."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from vitpe.data.images.signature import signature_of
from vitpe.data.images.source import ImageSource, fingerprint_of


@dataclass
class TarMembers(ImageSource):
    """`places` is `[N, 3]`: the shard, the offset and the length. `keys` are the members' names, as bytes."""

    location: str
    shards: list[str]
    places: np.ndarray
    keys: np.ndarray

    def __len__(self) -> int:
        return len(self.places)

    def name(self, index: int) -> str:
        return f"{self.shards[self.places[index, 0]]}/{os.fsdecode(self.keys[index])}"

    def read(self, index: int) -> bytes:
        shard, offset, length = self.places[index].tolist()
        # Opened each time, since there can be more shards than a process may hold open.
        with Path(self.shards[shard]).open("rb", buffering=0) as file:
            file.seek(offset)
            return file.read(length)

    def signature(self, index: int) -> int:
        shard, offset, length = self.places[index].tolist()
        with Path(self.shards[shard]).open("rb", buffering=0) as file:
            file.seek(offset)
            return signature_of(file, length)

    def identity(self, index: int) -> bytes:
        return self.keys[index].tobytes() + self.places[index, 2].astype("<i8").tobytes()

    def take(self, indices: np.ndarray) -> Self:
        return replace(self, places=self.places[indices], keys=self.keys[indices])

    def fingerprint(self) -> str:
        return fingerprint_of(self.shards, os.fsencode(self.location) + self.places.tobytes())

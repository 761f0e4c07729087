"""The files that `vitpe predict` writes as it goes, so that its memory does not grow with them."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import numpy as np

from vitpe.evaluation.report.files import csv_writer
from vitpe.utils.atomic import atomic_open, atomic_open_text

SUFFIXES = (".csv", ".jsonl")
_NAMES_AT_A_TIME = 4_096


@dataclass
class Guess:
    name: str
    description: str
    probability: float


@dataclass
class Prediction:
    """For one file. One that cannot be read has an `error` and nothing else."""

    file: str
    guesses: list[Guess]
    features: np.ndarray | None = None
    error: str | None = None


@contextmanager
def writing_answers(path: Path, top: int, described: bool) -> Iterator[Callable[[Prediction], Any]]:
    """`described` is whether the classes' names are ids, with words beside them."""

    def cells(guess: Guess | None) -> dict[str, Any]:
        words = {"description": guess and guess.description} if described else {}
        return {"prediction": guess and guess.name, **words, "probability": guess and round(guess.probability, 6)}

    def as_row(found: Prediction) -> dict[str, Any]:
        row: dict[str, Any] = {"file": found.file}
        for place, guess in enumerate(found.guesses or [None] * top, start=1):
            row |= {key if place == 1 else f"{key}_{place}": cell for key, cell in cells(guess).items()}
        return row | {"error": found.error}

    def as_line(found: Prediction) -> str:
        best = cells(next(iter(found.guesses), None))
        return json.dumps({"file": found.file, **best, "top": list(map(cells, found.guesses)), "error": found.error})

    with atomic_open_text(path, replace=False) as file:
        add_row = csv_writer(file)
        if path.suffix.lower() == ".csv":
            yield lambda found: add_row(as_row(found))
        else:
            yield lambda found: print(as_line(found), file=file)


@contextmanager
def writing_embeddings(path: Path, shape: tuple[int, ...]) -> Iterator[Callable[[Prediction], None]]:
    """An .npz of `files` and `features`. A header holds its array's length, so both wait on disk until the end."""
    with (
        atomic_open(path, replace=False) as file,
        tempfile.TemporaryFile(dir=path.parent) as features,
        tempfile.TemporaryFile("w+", encoding="ascii", dir=path.parent) as names,
    ):
        count, longest = 0, 1

        def add(found: Prediction) -> None:
            nonlocal count, longest
            if found.features is not None:
                features.write(found.features.astype("<f4").tobytes())
                print(json.dumps(found.file), file=names)
                count, longest = count + 1, max(longest, len(found.file))

        yield add
        features.seek(0)
        names.seek(0)
        with ZipFile(file, "w") as archive:
            with _array(archive, "files", f"<U{longest}", (count,)) as member:
                while lines := list(islice(names, _NAMES_AT_A_TIME)):
                    member.write(np.array(list(map(json.loads, lines)), f"<U{longest}").tobytes())
            with _array(archive, "features", "<f4", (count, *shape)) as member:
                shutil.copyfileobj(features, member)


@contextmanager
def _array(archive: ZipFile, name: str, kind: str, shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": kind, "fortran_order": False, "shape": shape})
        yield member

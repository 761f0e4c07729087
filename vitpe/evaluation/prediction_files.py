"""`vitpe predict`: show the likeliest classes of image files, or write them and the embeddings.

The files are written as the images are read, so that memory does not grow with the number of images.
"""

import json
import math
import mmap
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from vitpe.checkpoints.load import open_source
from vitpe.errors import UserError, require_range
from vitpe.evaluation.predict import EmbeddingKind, Prediction, Predictor
from vitpe.evaluation.prediction_inputs import collect_images
from vitpe.models.spec import ModelSpec
from vitpe.report.text import CsvWriter
from vitpe.sizes import SizeLike
from vitpe.utils.atomic import atomic_open, atomic_open_text
from vitpe.utils.hardware import choose_hardware
from vitpe.utils.private_paths import PathRedactor, common_folder
from vitpe.utils.run_folder import lock_file_for_writing
from vitpe.utils.settings import Settings

_EMBEDDING_DTYPE = np.dtype("<f4")


@dataclass
class ClassProbability:
    """One of an image's likeliest classes. If its `name` is an id, as ImageNet's are, `description` has the words."""

    name: str
    description: str
    probability: float


@dataclass
class PredictionCounts:
    """How far `predict_files` got. `num_done` includes the unreadable files, and is below `num_files` after Ctrl-C."""

    num_files: int
    num_done: int = 0
    num_unreadable: int = 0


PredictionHandler = Callable[[Prediction], None]


def predict_files(
    source: str,
    images: Sequence[str],
    show: Callable[[str, list[ClassProbability]], None],
    *,
    out: str | None = None,
    embeddings: str | None = None,
    per_patch: bool = False,
    size: SizeLike | None = None,
    method: str | None = None,
    top: int = 3,
    calibration: str | None = None,
    native_size: SizeLike | None = None,
    model: Settings | None = None,
    data: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> PredictionCounts:
    """Classify or embed images, and write or show the result for each. After Ctrl-C, the files hold what was done.

    Args:
        source: The model's SOURCE.
        images: Image files, or folders to search.
        show: Called with each readable file and its likeliest classes, if there is no file to write.
        out: A .csv or .jsonl file for the classes.
        embeddings: An .npz file for the embeddings.
        per_patch: Write each patch's embedding, in place of the image's pooled one.
        size: As for `vitpe.predict`, like `method`, `calibration`, `native_size`, `device` and `precision`.
        top: How many classes to give for each image.
        model: The `name`, `args` and `grid` of a file of weights that does not describe itself.
        data: Changes to the model's preprocessing.
    """
    require_range("--top", top, 1)
    if per_patch and embeddings is None:
        raise UserError("--per_patch says which embeddings to write. Add --embeddings features.npz.")

    with ExitStack() as stack:
        classes_path = _lock_output("--out", out, (".csv", ".jsonl"), stack)
        embeddings_path = _lock_output("--embeddings", embeddings, (".npz",), stack)
        inputs = [Path(image).expanduser() for image in images]
        files = collect_images(inputs)
        # Printed paths are left whole.
        private_paths = PathRedactor(_input_folders(inputs) if classes_path or embeddings_path else [])

        hardware = choose_hardware(device, precision)
        loaded = open_source(source, model, data, native_size)
        spec = loaded.model.spec
        if not spec.classes and (classes_path or not embeddings_path):
            raise UserError(
                f"{source} has no classifier. For its features, give --embeddings features.npz alone. "
                f"To train one: vitpe finetune {source} --data.dataset FOLDER"
            )
        embedding_kind: EmbeddingKind = "patches" if per_patch else "pooled"
        predictor = Predictor(
            loaded,
            files,
            hardware,
            size=size,
            method=method,
            calibration=calibration,
            preprocessing=data,
            embedding_kind=embedding_kind if embeddings_path else None,
        )

        top = min(top, len(spec.classes))
        writers = []
        if classes_path:
            writers.append(stack.enter_context(_classes_writer(classes_path, spec, top)))
        if embeddings_path:
            writers.append(stack.enter_context(_embeddings_writer(embeddings_path, predictor.embedding_shape)))
            _require_disk_space(embeddings_path, len(files), predictor.embedding_shape)

        counts = PredictionCounts(len(files))
        try:
            for prediction in predictor.predict():
                prediction.file = private_paths.redact(prediction.file)
                for write in writers:
                    write(prediction)
                # An unreadable file has been named in a warning.
                if not writers and prediction.error is None:
                    show(prediction.file, _top_classes(prediction, spec, top))
                counts.num_done += 1
                if prediction.error is not None:
                    counts.num_unreadable += 1
        except KeyboardInterrupt:
            # If anything was written, the writers close normally and their files are kept.
            if not writers or not counts.num_done:
                raise
    return counts


def _top_classes(prediction: Prediction, spec: ModelSpec, count: int) -> list[ClassProbability]:
    """Return an image's likeliest classes, best first. An unreadable one has none."""
    if prediction.probabilities is None:
        return []
    top = torch.from_numpy(prediction.probabilities).topk(count)
    names = [spec.classes[index] for index in top.indices.tolist()]
    return [
        ClassProbability(name, spec.descriptions.get(name, ""), probability)
        for name, probability in zip(names, top.values.tolist(), strict=True)
    ]


def _input_folders(inputs: list[Path]) -> list[str]:
    """Return the folders whose names the written paths start with, for the inputs that are absolute.

    Each is an input's own folder or, where several of those have one name, the folder that holds them all.
    """
    folders = {path if path.is_dir() else path.parent for path in inputs if path.is_absolute()}
    by_name: dict[str, list[str]] = {}
    for folder in folders:
        by_name.setdefault(folder.name, []).append(str(folder))
    return [folder for namesakes in by_name.values() for folder in common_folder(namesakes)]


def _lock_output(flag: str, name: str | None, suffixes: Sequence[str], stack: ExitStack) -> Path | None:
    """Check an output file's name, if there is one, and lock it until `stack` closes."""
    if name is None:
        return None
    path = Path(name).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{flag} is {name}, but its name must end in {' or '.join(suffixes)}, which sets the format.")
    return stack.enter_context(lock_file_for_writing(path))


def _require_disk_space(path: Path, num_images: int, shape: tuple[int, ...]) -> None:
    """Refuse to start if the disk cannot hold the embeddings twice: in their temporary file, and in the archive."""
    needed_gb = 2 * _EMBEDDING_DTYPE.itemsize * num_images * math.prod(shape) / 1e9
    free_gb = shutil.disk_usage(path.parent).free / 1e9
    if needed_gb > free_gb:
        raise UserError(
            f"Writing these embeddings needs {needed_gb:,.1f} GB, twice the file's size, and {path.parent} has "
            f"{free_gb:,.1f} GB free. Choose another place, or fewer images at a time."
        )


@contextmanager
def _classes_writer(path: Path, spec: ModelSpec, top: int) -> Iterator[PredictionHandler]:
    """Yield a function that adds a prediction's classes to a CSV or JSON Lines file.

    Args:
        path: The file, whose suffix sets the format.
        spec: The model's. If its classes are ids, they are written with their words beside them.
        top: How many classes to write for each image.
    """
    with_descriptions = bool(spec.descriptions)
    keys = ("prediction", "description", "probability") if with_descriptions else ("prediction", "probability")

    def class_fields(top_class: ClassProbability) -> dict[str, Any]:
        fields: dict[str, Any] = {"prediction": top_class.name}
        if with_descriptions:
            fields["description"] = top_class.description
        fields["probability"] = round(top_class.probability, 6)
        return fields

    def write_csv_row(prediction: Prediction) -> None:
        top_classes = [class_fields(top_class) for top_class in _top_classes(prediction, spec, top)]
        row: dict[str, Any] = {"file": prediction.file}
        for rank in range(1, top + 1):
            suffix = f"_{rank}" if rank > 1 else ""
            fields = top_classes[rank - 1] if top_classes else dict.fromkeys(keys)
            row |= {key + suffix: value for key, value in fields.items()}
        csv_writer.write_row(row | {"error": prediction.error})

    def write_json_line(prediction: Prediction) -> None:
        top_classes = [class_fields(top_class) for top_class in _top_classes(prediction, spec, top)]
        best = top_classes[0] if top_classes else dict.fromkeys(keys)
        print(json.dumps({"file": prediction.file, **best, "top": top_classes, "error": prediction.error}), file=file)

    with atomic_open_text(path, replace=False) as file:
        csv_writer = CsvWriter(file)
        yield write_csv_row if path.suffix.lower() == ".csv" else write_json_line


@contextmanager
def _embeddings_writer(path: Path, shape: tuple[int, ...]) -> Iterator[PredictionHandler]:
    """Yield a function that adds a prediction's embedding to an .npz of `files` and `features`.

    An array's header holds its length, so both arrays wait in temporary files until the end. `np.savez` then reads
    them through memory maps.
    """
    with (
        atomic_open(path, replace=False) as archive,
        tempfile.TemporaryFile(dir=path.parent) as features_file,
        tempfile.TemporaryFile("w+", encoding="ascii", dir=path.parent) as name_lines,
        tempfile.TemporaryFile(dir=path.parent) as names_file,
    ):
        num_rows = 0
        max_name_length = 1

        def write(prediction: Prediction) -> None:
            nonlocal num_rows, max_name_length
            if prediction.embedding is None:
                return
            features_file.write(prediction.embedding.astype(_EMBEDDING_DTYPE).tobytes())
            print(json.dumps(prediction.file), file=name_lines)
            max_name_length = max(max_name_length, len(prediction.file))
            num_rows += 1

        yield write

        # NumPy pads every string to the length of the longest, which is known only at the end.
        name_dtype = np.dtype(f"<U{max_name_length}")
        name_lines.seek(0)
        for line in name_lines:
            names_file.write(np.array(json.loads(line), name_dtype).tobytes())
        names = _memory_map(names_file, name_dtype, (num_rows,))
        features = _memory_map(features_file, _EMBEDDING_DTYPE, (num_rows, *shape))
        output: Any = _PageReleasingFile(archive, [names, features])
        np.savez(output, files=names, features=features)


def _memory_map(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    """Return what has been written to a file as a read-only array, without loading it."""
    if not math.prod(shape):
        # An empty file cannot be mapped.
        return np.empty(shape, dtype)
    file.flush()
    return np.memmap(file, dtype, mode="r", shape=shape)


class _PageReleasingFile:
    """A file for `np.savez` that, at each write, releases the pages that have been read from memory-mapped arrays.

    Those pages would otherwise count towards the process's memory until the whole archive is written.
    """

    def __init__(self, file: IO[bytes], arrays: Sequence[np.ndarray]) -> None:
        self._file = file
        self._maps: list[Any] = [array.base for array in arrays if isinstance(array.base, mmap.mmap)]

    def write(self, data: bytes) -> int:
        """Release the pages that have been read, and write `data`."""
        # Windows has no madvise.
        if hasattr(mmap, "MADV_DONTNEED"):
            for memory_map in self._maps:
                memory_map.madvise(mmap.MADV_DONTNEED)
        return self._file.write(data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

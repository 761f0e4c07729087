"""`vitpe predict`: the likeliest classes of some images, and their embeddings."""

import logging
import math
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vitpe.checkpoints.load import open_source
from vitpe.data.config import DataConfig
from vitpe.data.depth import require_unclipped
from vitpe.data.loading.views import EvalTransform, ViewBatches, read_batches
from vitpe.data.readers.listing import list_images
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError, require_range
from vitpe.evaluation.auto import ResizePlanner
from vitpe.evaluation.inference import images_per_pass, infer
from vitpe.evaluation.prediction_files import SUFFIXES, Guess, Prediction, writing_answers, writing_embeddings
from vitpe.models.resize import resize_model
from vitpe.models.vit import ViT
from vitpe.sizes import SizeLike, format_size, parse_size
from vitpe.utils.hardware import Hardware, choose_hardware
from vitpe.utils.private_paths import PrivatePaths, common_folder
from vitpe.utils.run_folder import lock_file_for_writing
from vitpe.utils.settings import Settings, build_config

logger = logging.getLogger(__name__)


@dataclass
class Predicted:
    """`done` counts the `unreadable` too, and is below `files` after Ctrl-C."""

    files: int
    done: int = 0
    unreadable: int = 0


def predict(
    source: str,
    images: Sequence[str],
    show: Callable[[Prediction], None],
    *,
    out: str | None = None,
    embeddings: str | None = None,
    per_patch: bool = False,
    size: SizeLike | None = None,
    method: str | None = None,
    top: int = 3,
    model: Settings | None = None,
    data: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Predicted:
    """With no file to write, each prediction goes to `show`. After Ctrl-C, the files hold what was done."""
    require_range("--top", top, 1)
    if per_patch and embeddings is None:
        raise UserError("--per_patch says which embeddings to write. Add --embeddings features.npz.")
    with ExitStack() as stack:
        answers = _claim("--out", out, SUFFIXES, stack)
        vectors = _claim("--embeddings", embeddings, (".npz",), stack)
        given = [Path(image).expanduser() for image in images]
        files = Split.of_files("images", "", [path for place in given for path in _expand(place)])
        paths = PrivatePaths(_folders_to_name(given) if answers or vectors else [])
        hardware = choose_hardware(device, precision)
        loaded = open_source(source, model, data)
        spec, hardware = loaded.model.spec, hardware.suited_to(loaded.model)
        if not spec.classes and (answers or not vectors):
            raise UserError(
                f"{source} has no classifier. For its features, give --embeddings features.npz alone. "
                f"To train one: vitpe finetune {source} --data.dataset FOLDER"
            )
        require_unclipped(DatasetSplits(None, files), build_config(DataConfig, data or {}), loaded.model)
        view = EvalTransform(spec.size if size is None else parse_size(size), spec.preprocessing)
        logger.info(f"{loaded.report()}\nRunning on {hardware.explained}.")
        move = ResizePlanner(loaded.model, hardware).plan(view.size, method)
        moved = resize_model(loaded.model, move).to(hardware.device)
        if move.size != spec.size:
            logger.info(f"Size {format_size(move.size)}: {move}.")

        top, tally = min(top, len(spec.classes)), Predicted(len(files))
        reader = _Reader(moved, hardware, top, None if vectors is None else "patches" if per_patch else "pooled")
        batches = ViewBatches(files, [view], min(images_per_pass(moved, hardware), 128))
        takers: list[Callable[[Prediction], Any]] = []
        if answers:
            takers.append(stack.enter_context(writing_answers(answers, top, bool(spec.descriptions))))
        if vectors:
            takers.append(stack.enter_context(writing_embeddings(vectors, reader.shape)))
            _require_room(vectors, len(files) * math.prod(reader.shape))
        try:
            for found in reader.predictions(batches):
                found.file = paths.hide(found.file)
                for take in takers or [show]:
                    take(found)
                tally.done, tally.unreadable = tally.done + 1, tally.unreadable + (found.error is not None)
        except KeyboardInterrupt:
            if not (takers and tally.done):
                raise
    return tally


@dataclass
class _Reader:
    model: ViT
    hardware: Hardware
    top: int
    embedding: str | None

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """Of one image's embedding."""
        if self.embedding == "patches":
            return (*self.model.grid_at(self.model.size), self.model.embed_dim)
        blank = torch.zeros(1, self.model.channels, *self.model.size)
        return (infer(self.model, blank, self.hardware, self._outputs).shape[1] - self.model.num_classes,)

    def predictions(self, batches: ViewBatches) -> Iterator[Prediction]:
        """One for each file, in their order."""
        names, spec, problems, reached = batches.split.images, self.model.spec, deque[str](), 0

        def failures(until: int) -> Iterator[Prediction]:
            for file in map(names.name, range(reached, until)):
                yield Prediction(file, [], error=problems.popleft().removeprefix(f"{file}: "))

        device, every = self.hardware.device, range(len(batches))
        for batch in read_batches(batches, "Reading", None, device, problems, every):
            outputs = infer(self.model, batch.views[0], self.hardware, self._outputs).cpu()
            logits, features = outputs.tensor_split([len(spec.classes)], dim=1)
            best = self.model.probabilities(logits).topk(self.top)
            rows = zip(
                batch.indices.tolist(), best.indices.tolist(), best.values.tolist(), features.numpy(), strict=True
            )
            for index, places, chances, vector in rows:
                yield from failures(index)
                reached, classes = index + 1, [spec.classes[place] for place in places]
                guesses = [
                    Guess(name, spec.descriptions.get(name, ""), chance)
                    for name, chance in zip(classes, chances, strict=True)
                ]
                yield Prediction(names.name(index), guesses, vector if self.embedding else None)
        yield from failures(len(names))

    def _outputs(self, images: Tensor) -> Tensor:
        """The logits, if there are any, and then the embedding, flat."""
        model = self.model
        if self.embedding is None:
            return model(images)
        tokens = model.forward_features(images)
        outputs = model.forward_head(tokens)
        if self.embedding == "patches":
            features = tokens[:, model.adapter.prefix :].flatten(1)
        else:
            features = model.forward_head(tokens, pre_logits=True) if model.classes else outputs
        return torch.cat([outputs[:, : model.num_classes].float(), features.float()], dim=1)


def _claim(flag: str, given: str | None, suffixes: Sequence[str], stack: ExitStack) -> Path | None:
    if given is None:
        return None
    path = Path(given).expanduser()
    if path.suffix.lower() not in suffixes:
        raise UserError(f"{flag} is {given}, but its name must end in {' or '.join(suffixes)}, which sets the format.")
    return stack.enter_context(lock_file_for_writing(path))


def _folders_to_name(given: list[Path]) -> list[str]:
    """Return the folders whose names the written paths start with: the inputs' own, or one above those of one name."""
    by_name: dict[str, list[str]] = {}
    for folder in {path if path.is_dir() else path.parent for path in given if path.is_absolute()}:
        by_name.setdefault(folder.name, []).append(str(folder))
    return [folder for folders in by_name.values() for folder in common_folder(folders)]


def _require_room(path: Path, values: int) -> None:
    needed, free = 2 * 4 * values / 1e9, shutil.disk_usage(path.parent).free / 1e9
    if needed > free:
        raise UserError(
            f"Writing these embeddings needs {needed:,.1f} GB, twice the file's size, and {path.parent} has "
            f"{free:,.1f} GB free. Choose another place, or fewer images at a time."
        )


def _expand(path: Path) -> list[str]:
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        raise UserError(f"There is no file or folder {path}. Give images, or folders of them.")
    if not (found := list_images(path)):
        raise UserError(f"There are no images in {path}. Give images, or folders of them.")
    return [str(path / name) for name in found]

"""`vitpe.predict`: the class probabilities of some images, and their embeddings.

`Predictor` yields them one image at a time. `predict` collects them, and the command's `prediction_files` writes them.
"""

import logging
import os
import reprlib
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from vitpe.checkpoints.load import ModelLike, open_source
from vitpe.checkpoints.source import Source
from vitpe.data.config import DataConfig
from vitpe.data.eval_batches import EvalBatches, EvalTransform, read_batches
from vitpe.data.split import DatasetSplits, Split
from vitpe.data.value_range import require_unclipped
from vitpe.errors import UserError
from vitpe.evaluation.auto import ResizePlanner, read_calibration_images
from vitpe.evaluation.inference import infer, inference_batch_size
from vitpe.evaluation.prediction_inputs import ImageLike, MixedImages, collect_images, list_paths
from vitpe.models.resize import resize_model
from vitpe.sizes import SizeLike, format_size, parse_size
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.hardware import Hardware, choose_hardware
from vitpe.utils.settings import Settings, build_config

logger = logging.getLogger(__name__)

_MAX_BATCH_SIZE = 128

EmbeddingKind = Literal["pooled", "patches"]


@dataclass
class Prediction:
    """The result for one image. One that cannot be read has an `error`, and no probabilities or embedding."""

    file: str
    probabilities: np.ndarray | None = None
    embedding: np.ndarray | None = None
    error: str | None = None


@dataclass(eq=False, repr=False)
class PredictionResults:
    """What `predict` returns. All but `classes` have one entry for each image, in the order of the input.

    Attributes:
        classes: The name of each column of `probabilities`.
        probabilities: `[N, classes]`, in float32 on the CPU. A multi-label model's rows do not sum to one.
        files: Each image's path, or None for one that was given in memory.
        errors: Why an image could not be read, or None if it could. The rows of such an image are NaN.
        embeddings: `[N, D]`, if they were asked for.
    """

    classes: tuple[str, ...]
    probabilities: Tensor
    files: list[str | None]
    errors: list[str | None]
    embeddings: Tensor | None = None

    @property
    def top_classes(self) -> list[str | None]:
        """The name of each image's likeliest class, or None if it has no probabilities."""
        if not self.classes:
            return [None] * len(self)
        names = self.classes
        probabilities = self.probabilities
        if len(names) == 1:
            # A head of one logit chooses between no and yes.
            names = (f"not {names[0]}", names[0])
            probabilities = torch.cat([1 - probabilities, probabilities], dim=1)
        indices = probabilities.argmax(1).tolist()
        return [None if error else names[index] for index, error in zip(indices, self.errors, strict=True)]

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return f"<PredictionResults: {len(self):,} images, top classes {reprlib.repr(self.top_classes)}>"


@restore_global_state()
def predict(
    model: ModelLike,
    images: ImageLike | Iterable[ImageLike],
    *,
    size: SizeLike | None = None,
    method: str | None = None,
    embeddings: bool = False,
    allow_unreadable: bool = False,
    calibration: str | os.PathLike[str] | None = None,
    preprocessing: Settings | None = None,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> PredictionResults:
    """Return the class probabilities of some images, as `vitpe predict` gives them. The model is left as it was.

    Args:
        model: A model or a SOURCE.
        images: A file, a folder to search, a PIL image, a uint8 tensor `[C, H, W]` or a uint8 array `[H, W, C]`, or
            a list of any of those. A tensor or an array may also be a batch. They may have any size.
        size: The size at which the model sees them. By default, its native size.
        method: How the model is resized to `size`. By default, auto.
        embeddings: Also return the vector that the classifier reads or, with no classifier, the model's output.
        allow_unreadable: Give an image that cannot be read a row of NaN and an entry in `errors`, and do not raise.
        calibration: Images on which auto chooses its settings. By default, it chooses without any.
        preprocessing: Changes to the model's preprocessing, such as `{"crop_pct": 1.0}`.
        native_size: As for `evaluate`, like `architecture`, `device` and `precision`.
    """
    split = collect_images(images)
    hardware = choose_hardware(device, precision)
    source = open_source(model, architecture, preprocessing, native_size)
    classes = source.model.classes
    if not classes and not embeddings:
        raise UserError(f"{source.name} has no classifier. For its features, pass embeddings=True.")
    predictor = Predictor(
        source,
        split,
        hardware,
        size=size,
        method=method,
        calibration=calibration,
        preprocessing=preprocessing,
        embedding_kind="pooled" if embeddings else None,
    )

    probabilities = torch.full((len(split), len(classes)), torch.nan)
    features = torch.full((len(split), *predictor.embedding_shape), torch.nan) if embeddings else None
    errors = []
    for index, prediction in enumerate(predictor.predict()):
        errors.append(prediction.error)
        if prediction.error is None:
            probabilities[index] = torch.as_tensor(prediction.probabilities)
            if features is not None:
                features[index] = torch.as_tensor(prediction.embedding)
        elif not allow_unreadable:
            raise UserError(
                f"Cannot read {prediction.file}: {prediction.error}. "
                "To give such an image a row of NaN and go on, pass allow_unreadable=True."
            )
    return PredictionResults(classes, probabilities, list_paths(split), errors, features)


class Predictor:
    """A model that is resized and on its device, with the images that it is to classify or embed.

    Args:
        source: The model at its native size.
        images: What `collect_images` returned.
        hardware: The device, and the precision that was asked for.
        size: As for `predict`, like `method`, `calibration` and `preprocessing`.
        embedding_kind: Which embedding each prediction has, if any.
    """

    def __init__(
        self,
        source: Source,
        images: Split,
        hardware: Hardware,
        *,
        size: SizeLike | None,
        method: str | None,
        calibration: str | os.PathLike[str] | None,
        preprocessing: Settings | None,
        embedding_kind: EmbeddingKind | None,
    ) -> None:
        if calibration is not None and method not in (None, "auto"):
            raise UserError(f"Only auto calibrates, and the method is {method}. Leave out one of the two.")
        model = source.model
        self.hardware = hardware.with_auto_precision(model)
        self.embedding_kind = embedding_kind
        require_unclipped(DatasetSplits(None, images), build_config(DataConfig, preprocessing or {}), model)
        image_size = model.size if size is None else parse_size(size)
        logger.info(f"{source.report()}\nRunning on {self.hardware.description}.")

        calibration_images = read_calibration_images(None if calibration is None else os.fspath(calibration))
        if calibration_images:
            model = model.to(hardware.device)
        resize = ResizePlanner(model, self.hardware, calibration_images).plan(image_size, method)
        self.model = resize_model(model, resize).to(hardware.device)
        if resize.size != model.size:
            logger.info(f"Size {format_size(resize.size)}: {resize}.")
        batch_size = min(inference_batch_size(self.model, self.hardware), _MAX_BATCH_SIZE)
        self._batches = EvalBatches(images, [EvalTransform(image_size, model.preprocessing)], batch_size)

    @cached_property
    def embedding_shape(self) -> tuple[int, ...]:
        """The shape of one image's embedding."""
        if self.embedding_kind == "patches":
            return (*self.model.grid_at(self.model.size), self.model.embed_dim)
        blank_image = torch.zeros(1, self.model.channels, *self.model.size)
        outputs = infer(self.model, blank_image, self.hardware, self._forward)
        return (outputs.shape[1] - self.model.num_classes,)

    def predict(self) -> Iterator[Prediction]:
        """Yield a prediction for every image, readable or not, in the images' order."""
        batches = self._batches
        images = batches.split.images
        # A batch leaves out the images that cannot be read, and their messages are queued here.
        errors: deque[str] = deque()

        def unreadable(start: int, stop: int) -> Iterator[Prediction]:
            for index in range(start, stop):
                name = images.name(index)
                yield Prediction(name, error=errors.popleft().removeprefix(f"{name}: "))

        # A PIL image may hold a file open, whose position a forked worker would move.
        workers = 0 if isinstance(images, MixedImages) else None
        next_index = 0
        for batch in read_batches(batches, "Reading", workers, self.hardware.device, errors, range(len(batches))):
            outputs = infer(self.model, batch.views[0], self.hardware, self._forward).cpu()
            logits, embeddings = outputs.tensor_split([self.model.num_classes], dim=1)
            all_probabilities = self.model.probabilities(logits).numpy()
            rows = zip(batch.indices.tolist(), all_probabilities, embeddings.numpy(), strict=True)
            for index, probabilities, embedding in rows:
                yield from unreadable(next_index, index)
                yield Prediction(images.name(index), probabilities, embedding if self.embedding_kind else None)
                next_index = index + 1
        yield from unreadable(next_index, len(images))

    def _forward(self, images: Tensor) -> Tensor:
        """Return a row for each image: its logits, if there are any, and then its flattened embedding, if wanted."""
        model = self.model
        if self.embedding_kind is None:
            return model(images)
        tokens = model.forward_features(images)
        outputs = model.forward_head(tokens)
        if self.embedding_kind == "patches":
            embeddings = tokens[:, model.adapter.num_prefix_tokens :].flatten(1)
        elif model.classes:
            embeddings = model.forward_head(tokens, pre_logits=True)
        else:
            embeddings = outputs
        return torch.cat([outputs[:, : model.num_classes].float(), embeddings.float()], dim=1)

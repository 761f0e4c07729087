"""Images that are kept out of training, and how near a model comes to the native one on them."""

import time
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vitpe.data.loading.views import EvalTransform, ViewBatches, read_batches, read_view
from vitpe.data.split import Split
from vitpe.evaluation.auto import Calibration
from vitpe.evaluation.inference import ModelOutput, images_per_pass, infer_with_patches
from vitpe.evaluation.metrics import agreement, expected_loss, similarity
from vitpe.evaluation.patch_features import patch_agreement
from vitpe.models.vit import ViT
from vitpe.sizes import Size
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware

LEAST_HELD = 16
_CALIBRATION_IMAGES = 32


class Marks(NamedTuple):
    """For each image, from 0 to 1.

    Attributes:
        closeness: What decides between two models. It is finer than `agreement`.
        loss: The accuracy that the image is expected to cost.
    """

    agreement: Tensor
    closeness: Tensor
    loss: Tensor
    outputs: Tensor


def percent(values: Tensor) -> float:
    return 100 * values.cpu().double().mean().item()


@dataclass
class Exam:
    """`asked` counts the images that were drawn, readable or not. If `dense`, patch features are what is marked."""

    teacher: ViT
    split: Split
    native: ModelOutput
    hardware: Hardware
    dense: bool
    asked: int
    seconds_per_image: float

    def __post_init__(self) -> None:
        self._shown: tuple[Size, Tensor] | None = None

    def __len__(self) -> int:
        return len(self.split)

    def images(self, size: Size) -> Tensor:
        if self._shown is None or self._shown[0] != size:
            self._shown = size, read_view(self.split, EvalTransform(size, self.teacher.preprocessing))
        return self._shown[1]

    def calibration(self) -> Calibration:
        count = min(len(self), _CALIBRATION_IMAGES)
        native = ModelOutput(*(part[:count] for part in self.native))
        return Calibration(self.teacher, self.split.take(np.arange(count)), self.hardware, native)

    def mark(self, model: ViT) -> Marks:
        seen = infer_with_patches(model, self.images(model.size), self.hardware, _kept_grid(self.teacher, self.dense))
        if self.dense:
            cosines = patch_agreement(seen.patches, self.native.patches)
            return Marks(cosines, cosines, 1 - cosines, seen.outputs)
        both = (seen.outputs, self.native.outputs, bool(model.classes))
        return Marks(agreement(*both), similarity(*both), expected_loss(*both), seen.outputs)


def set_exam(
    teacher: ViT, split: Split, hardware: Hardware, workers: int | None, dense: bool, seconds: float | None = None
) -> Exam:
    """On the split's first images, as many as the teacher reads in that time. Every rank reads the same."""
    batches = ViewBatches(
        split, [EvalTransform(teacher.size, teacher.preprocessing)], min(images_per_pass(teacher, hardware), 64)
    )
    started, indices, parts, asked = time.monotonic(), [], [], len(split)
    for batch in read_batches(batches, "Reading held-out images", workers, hardware.device):
        indices += batch.indices.tolist()
        parts.append(infer_with_patches(teacher, batch.views[0], hardware, _kept_grid(teacher, dense)))
        late = seconds is not None and len(indices) >= LEAST_HELD and time.monotonic() - started > seconds
        if distributed.all_reduce_max(int(late)):
            asked = indices[-1] + 1
            break
    native, pace = (
        ModelOutput(*map(torch.cat, zip(*parts, strict=True))),
        max(time.monotonic() - started, 1e-6) / len(indices),
    )
    return Exam(
        teacher, split.take(np.array(indices)), native, hardware, dense, asked, max(distributed.all_gather(pace))
    )


def _kept_grid(teacher: ViT, dense: bool) -> Size:
    return teacher.grid_at(teacher.size) if dense else (1, 1)

"""Scoring a student against the teacher on images that it does not train on, with and without their labels."""

import time
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vitpe.data.eval_batches import EvalBatches, EvalTransform, read_all_images, read_batches
from vitpe.data.split import Split
from vitpe.evaluation.auto import Calibrator
from vitpe.evaluation.inference import ModelOutput, infer_with_patches, inference_batch_size
from vitpe.evaluation.intervals import critical_z, paired_difference, z_score
from vitpe.evaluation.metrics import (
    expected_accuracy_loss,
    mean_average_precision,
    output_agreement,
    output_similarity,
    patch_agreement,
    top1_hits,
)
from vitpe.evaluation.results import Difference
from vitpe.evaluation.selection import Verdict
from vitpe.evaluation.windows import infer_in_windows, window_corners
from vitpe.models.resize import ResizeSpec
from vitpe.models.vit import ViT, forward_flops, relative_cost
from vitpe.sizes import Size, image_size
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware

MIN_VAL_IMAGES = 16
_MAX_CALIBRATION_IMAGES = 32
_MAX_BATCH_SIZE = 64
# Labels are the model's own classes only if it beats guessing on them, by this share of the way to a perfect score.
_MIN_LABEL_KAPPA = 0.2


class ValidationMetrics(NamedTuple):
    """How near a model's outputs come to the teacher's, for each image, from 0 to 1.

    Attributes:
        agreement: Whether the class is the same or, with no head, the cosine of the features.
        similarity: A finer measure than `agreement`, which decides between two models.
        expected_loss: The accuracy that the image is expected to cost.
        outputs: The model's logits or features.
    """

    agreement: Tensor
    similarity: Tensor
    expected_loss: Tensor
    outputs: Tensor


def mean_percent(values: Tensor) -> float:
    """Return the mean of values from 0 to 1, in percent."""
    return 100 * values.cpu().double().mean().item()


@dataclass
class ValidationSet:
    """Held-out images, with the teacher's outputs for them at its native size.

    Attributes:
        dense_grid: If patch features are compared, and not logits or pooled features, the student's grid.
        num_drawn: How many images were drawn for it, readable or not.
        seconds_per_pass: The time of a native pass, on the slowest rank.
        passes: What this rank has computed on these images so far, in native passes.
    """

    teacher: ViT
    split: Split
    teacher_output: ModelOutput
    hardware: Hardware
    dense_grid: Size | None
    num_drawn: int
    seconds_per_pass: float

    def __post_init__(self) -> None:
        self.passes = float(len(self) * passes_per_image(self.teacher, self.dense_grid))
        self._cached_images: dict[Size, Tensor] = {}

    @classmethod
    def compute(
        cls,
        teacher: ViT,
        split: Split,
        hardware: Hardware,
        num_workers: int | None,
        dense_grid: Size | None = None,
        max_seconds: float | None = None,
    ) -> Self:
        """Run the teacher on a split's first images, for up to `max_seconds`. Every rank reads the same ones."""
        batch_size = min(inference_batch_size(teacher, hardware), _MAX_BATCH_SIZE)
        sizes = [teacher.size, image_size(dense_grid, teacher.patch)] if dense_grid else [teacher.size]
        batches = EvalBatches(split, [EvalTransform(size, teacher.preprocessing) for size in sizes], batch_size)
        start_time = time.monotonic()
        indices: list[int] = []
        outputs = []
        num_drawn = len(split)
        for batch in read_batches(batches, "Reading held-out images", num_workers, hardware.device):
            indices += batch.indices.tolist()
            output = infer_with_patches(teacher, batch.views[0], hardware, (1, 1))
            if dense_grid:
                output = output._replace(patches=infer_in_windows(teacher, batch.views[1], dense_grid, hardware))
            outputs.append(output)
            is_late = max_seconds is not None and time.monotonic() - start_time > max_seconds
            if distributed.all_reduce_max(int(is_late and len(indices) >= MIN_VAL_IMAGES)):
                num_drawn = indices[-1] + 1
                break

        teacher_output = ModelOutput(*map(torch.cat, zip(*outputs, strict=True)))
        local_pace = max(time.monotonic() - start_time, 1e-6) / len(indices) / passes_per_image(teacher, dense_grid)
        pace = max(distributed.all_gather(local_pace))
        return cls(teacher, split.take(np.array(indices)), teacher_output, hardware, dense_grid, num_drawn, pace)

    @property
    def dense(self) -> bool:
        """Whether patch features are compared."""
        return self.dense_grid is not None

    def __len__(self) -> int:
        return len(self.split)

    def images(self, size: Size) -> Tensor:
        """Return the NCHW pixels at a size. The last size that was asked for is cached."""
        if size not in self._cached_images:
            self._cached_images = {size: read_all_images(self.split, EvalTransform(size, self.teacher.preprocessing))}
        return self._cached_images[size]

    def calibrate(self, size: Size) -> ResizeSpec:
        """Return `auto`'s resize to a size, calibrated on the first images."""
        count = min(len(self), _MAX_CALIBRATION_IMAGES)
        outputs = self.teacher_output.outputs[:count]
        calibrator = Calibrator(self.teacher, self.split.take(np.arange(count)), self.hardware, outputs)
        resize = calibrator.choose(size)
        self.passes += calibrator.flops / forward_flops(self.teacher, self.teacher.size)
        return resize

    def hits(self, logits: Tensor, class_outputs: list[int]) -> np.ndarray:
        """Return whether the logits of each image give its label, by the model's output for each class of the data."""
        labels = self.split.targets(np.arange(len(self)))
        return top1_hits(logits.cpu(), labels, torch.tensor(class_outputs)).numpy()

    def teacher_accuracy(self, class_outputs: list[int]) -> float:
        """Return the share of the labels that the teacher gives."""
        return float(self.hits(self.teacher_output.outputs, class_outputs).mean())

    def teacher_fits_labels(self, class_outputs: list[int]) -> bool:
        """Return whether the labels mean to the teacher what they say. If not, they can neither teach nor judge."""
        chance = 1 / max(len(self.teacher.classes), 2)
        return self.teacher_accuracy(class_outputs) - chance >= _MIN_LABEL_KAPPA * (1 - chance)

    def evaluate(self, model: ViT) -> ValidationMetrics:
        """Run a model at its own size, and compare its outputs with the teacher's."""
        output = infer_with_patches(model, self.images(model.size), self.hardware, self.dense_grid or (1, 1))
        self.passes += len(self) * relative_cost(model, self.teacher)
        if self.dense:
            cosines = patch_agreement(output.patches, self.teacher_output.patches)
            return ValidationMetrics(cosines, cosines, 1 - cosines, output.outputs)
        targets = self.teacher_output.outputs
        are_logits = bool(model.classes)
        return ValidationMetrics(
            output_agreement(output.outputs, targets, are_logits),
            output_similarity(output.outputs, targets, are_logits),
            expected_accuracy_loss(output.outputs, targets, are_logits),
            output.outputs,
        )


def passes_per_image(teacher: ViT, dense_grid: Size | None) -> int:
    """Return how often the teacher runs for one image: on the whole of it and, for patch features, on each window."""
    return 1 + len(window_corners(teacher, dense_grid)) if dense_grid else 1


@dataclass
class LabelAccuracy:
    """Top-1 in percent, on so many `images` of a `split`. `change` is what training gained over `auto`."""

    split: str
    images: int
    native: float
    auto: float
    adapted: float
    change: Difference


def check_labels(
    val_set: ValidationSet, initial: ViT, adapted: ViT, class_outputs: list[int]
) -> tuple[LabelAccuracy, bool]:
    """Compare the models by the labels. Coming closer to the teacher need not make one more accurate.

    Args:
        val_set: Labelled images.
        initial: The student before training.
        adapted: The student after it.
        class_outputs: The index of the model's output for each class of the data.

    Returns:
        The accuracies, and whether training lowered top-1 or, with several labels, the mean average precision.
    """
    split = val_set.split
    start_logits = val_set.evaluate(initial).outputs
    adapted_logits = val_set.evaluate(adapted).outputs
    native_hits = val_set.hits(val_set.teacher_output.outputs, class_outputs)
    start_hits = val_set.hits(start_logits, class_outputs)
    adapted_hits = val_set.hits(adapted_logits, class_outputs)
    change = paired_difference(adapted_hits, start_hits, groups=split.group_indices)

    is_worse = change.points < 0
    if split.multi_label and not is_worse:
        start_map = mean_average_precision(start_logits[:, class_outputs].cpu().numpy(), split.labels)
        adapted_map = mean_average_precision(adapted_logits[:, class_outputs].cpu().numpy(), split.labels)
        is_worse = adapted_map < start_map
    accuracies = (_accuracy(native_hits), _accuracy(start_hits), _accuracy(adapted_hits))
    return LabelAccuracy(split.name, len(split), *accuracies, change), is_worse


Measure = Literal["top-1", "estimated top-1", "feature cosine"]


@dataclass
class FinalScore:
    """The score that ends a search, in percent, on images that neither the search nor the training used.

    Attributes:
        native: The native model's top-1, like the adapted model's `top1`. None without labels.
        change: What the adapted model gains over the native one, by the `measure`.
        verdict: Whether it stays within the points that were asked for, if any were.
    """

    split: str
    images: int
    measure: Measure
    native: float | None
    top1: float | None
    agreement: float
    change: Difference
    verdict: Verdict | None


def final_score(
    test_set: ValidationSet, model: ViT, class_outputs: list[int] | None, within: float | None
) -> FinalScore:
    """Score the adapted model against the teacher.

    Args:
        test_set: Unseen images.
        model: The adapted model.
        class_outputs: The index of the model's output for each class of the data, or None to use no labels.
        within: The points that it may lose.
    """
    split = test_set.split
    metrics = test_set.evaluate(model)
    measure: Measure
    if class_outputs is None:
        measure = "estimated top-1" if model.classes else "feature cosine"
        top1 = None
        native_top1 = None
        losses = metrics.expected_loss.cpu().double().numpy()
        # Few images differ, so like a count of them it needs the padding that keeps it from looking certain.
        change = paired_difference(np.zeros(len(split)), losses, padded=bool(model.classes), groups=split.group_indices)
    else:
        measure = "top-1"
        hits = test_set.hits(metrics.outputs, class_outputs)
        native_hits = test_set.hits(test_set.teacher_output.outputs, class_outputs)
        top1 = _accuracy(hits)
        native_top1 = _accuracy(native_hits)
        change = paired_difference(hits, native_hits, groups=split.group_indices)
    verdict = None if within is None else _budget_verdict(change, len(split), within)
    return FinalScore(
        split.name, len(split), measure, native_top1, top1, mean_percent(metrics.agreement), change, verdict
    )


def _budget_verdict(change: Difference, num_images: int, within: float) -> Verdict:
    """Test whether a change is significantly above or below a loss of `within` points."""
    z = z_score(change, num_images, margin=-within)
    if z > critical_z():
        return "holds"
    if z < -critical_z():
        return "loses"
    return "unclear"


def _accuracy(hits: np.ndarray) -> float:
    return 100 * float(hits.mean())

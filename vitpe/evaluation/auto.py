"""Planning a resize, and the `auto` method, which chooses one without training or labels.

`auto` chooses two things. The *span* is the grid that the table is resampled to before its centre is cropped: it runs
from a plain stretch of the whole table to a crop that keeps the rows' spacing. The *temperature* multiplies the
attention logits. The best pair is the one whose outputs are most like the model's own at its native size.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitpe.data.config import DataConfig
from vitpe.data.eval_batches import EvalTransform, read_all_images
from vitpe.data.in_memory import dataset_name, to_dataset_setting
from vitpe.data.readers.dataset import read_images
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.evaluation.inference import feature_extractor, infer, infer_with_patches, is_for_patch_features
from vitpe.evaluation.metrics import output_similarity, patch_agreement
from vitpe.evaluation.windows import infer_in_windows, window_corners
from vitpe.models.resize import ResizeSpec, plan_resize, plan_span_resize, resize_model
from vitpe.models.vit import ViT, forward_flops
from vitpe.sizes import Size, SizeLike, parse_size
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware

MIN_CALIBRATION_IMAGES = 8
MAX_CALIBRATION_IMAGES = 64
# A costly model runs fewer of the images for each candidate, down to this many.
_MIN_IMAGES_PER_CANDIDATE = 16
_FLOPS_PER_CANDIDATE = 1e12
# Each image has many patches, so a few images are enough to compare patch features.
_NUM_IMAGES_FOR_PATCH_FEATURES = 8

# The range of a `_Candidate`, in quarters.
_STRETCH = 0
_CROP = 4
_TEMPERATURE_QUARTERS = range(-2, 9)
_MIN_PATCH_FOR_CROP = 8

_NUM_SYNTHETIC_IMAGES = 8
_NUM_SYNTHETIC_SHAPES = 24
_NUM_SYNTHETIC_COLORS = 4
# Interpolation has failed if the features of synthetic images keep less than this similarity to the native ones.
_MIN_INTERPOLATION_SIMILARITY = 0.4


class ResizePlanner:
    """A planner of one model's resizes, by any method.

    Args:
        model: The model at its native size.
        hardware: The device and precision that `auto` calibrates at.
        images: What `auto` calibrates on. With none, it uses `choose_without_images`.
    """

    def __init__(self, model: ViT, hardware: Hardware, images: Split | None = None) -> None:
        self.model = model
        self._calibrator = Calibrator(model, calibration_sample(images), hardware) if images else None

    def plan(self, size: Size, method: str | None) -> ResizeSpec:
        """Return the resize that runs the model on images of this size. The default method is `auto`."""
        if method and method != "auto":
            return plan_resize(self.model, size, method)
        if self._calibrator is None:
            return choose_without_images(self.model, size)
        return distributed.run_on_rank_zero(partial(self._calibrator.choose, size))

    def plan_new_size(self, size: SizeLike | None, method: str | None) -> ResizeSpec:
        """Return the resize for a model that is to keep the new size, which rules out `rescale`."""
        if method == "rescale":
            raise UserError("'rescale' resizes the images and leaves the model as it is. Keep the model's own size.")
        new_size = self.model.size if size is None else parse_size(size)
        return self.plan(new_size, method)


class Calibrator:
    """`auto` with images: a search for the resize whose outputs on them are most like the native ones.

    Args:
        model: The model at its native size.
        split: A few dozen images, which need no labels.
        hardware: The device and precision to run at.
        native_outputs: The model's outputs on those images at its native size, if they are known already.

    Attributes:
        flops: The operations of all the candidates that it has run.
    """

    def __init__(self, model: ViT, split: Split, hardware: Hardware, native_outputs: Tensor | None = None) -> None:
        self.model = model
        self.split = split
        self.hardware = hardware
        self.flops = 0
        self._native_outputs = native_outputs

    def choose(self, size: Size) -> ResizeSpec:
        """Return the best resize to this size. Plain `timm` interpolation is kept unless it is clearly beaten."""
        model = self.model
        if size == model.spec.size:
            return plan_resize(model, size, model.spec.method)
        similarity_to_native = self._make_objective(size)

        def mean_similarity(candidate: _Candidate) -> float:
            return similarity_to_native(candidate.to_resize(model, size)).mean().item()

        best = _hill_climb(_initial_candidate(model, size), mean_similarity).to_resize(model, size)
        interpolated = plan_resize(model, size, "timm")
        gains = similarity_to_native(best) - similarity_to_native(interpolated)
        return best if gains.mean() > _standard_error(gains) else interpolated

    def _make_objective(self, size: Size) -> Callable[[ResizeSpec], Tensor]:
        """Return a cached function from a resize to each image's similarity with the native outputs."""
        model = self.model
        images = self._read_images(size)
        # The split may be in order of class, so a smaller sample is spread over all of it.
        num_images = min(_num_images_per_candidate(model, size), len(images))
        indices = torch.linspace(0, len(images) - 1, num_images).round().long()
        images = images[indices]

        dense = is_for_patch_features(model, size)
        grid = model.grid_at(size) if dense else (1, 1)
        if dense:
            targets = infer_in_windows(model, images, grid, self.hardware)
            self.flops += num_images * len(window_corners(model, grid)) * forward_flops(model, model.size)
        else:
            if self._native_outputs is None:
                self._native_outputs = infer(model, self._read_images(model.spec.size), self.hardware)
            targets = self._native_outputs[indices]

        @cache
        def similarity_to_native(resize: ResizeSpec) -> Tensor:
            resized = infer_with_patches(resize_model(model, resize), images, self.hardware, grid)
            self.flops += num_images * forward_flops(model, size)
            if dense:
                return patch_agreement(resized.patches, targets)
            return output_similarity(resized.outputs, targets, are_logits=bool(model.spec.classes))

        return similarity_to_native

    def _read_images(self, size: Size) -> Tensor:
        return read_all_images(self.split, EvalTransform(size, self.model.spec.preprocessing))


def choose_without_images(model: ViT, size: Size) -> ResizeSpec:
    """Interpolate by the model's own convention, or crop the table if synthetic images show that this is no loss.

    Cropping saves ViT-B/16 at 96 px and ruins SigLIP-B/16 at 160, so no rule of sizes alone is safe. Synthetic images
    are too unlike photos to show a small gain. They do show when interpolation has failed, and when cropping does harm.
    """
    interpolated = plan_resize(model, size, model.spec.method)
    if model.position is None or _initial_candidate(model, size).span_quarters != _CROP:
        return interpolated
    images = synthetic_images(model.channels, model.size)
    hardware = Hardware(model.device, torch.float32)
    dtype = next(model.parameters()).dtype

    def features(resize: ResizeSpec) -> Tensor:
        """Return what the head reads, since the logits of two or three classes say too little."""
        resized = resize_model(model, resize).eval()
        extract = feature_extractor(resized)
        return infer(resized, images, hardware, lambda batch: extract(batch.to(dtype)))

    native = features(plan_resize(model, model.size, model.spec.method))
    interpolated_similarity = output_similarity(features(interpolated), native, are_logits=False)
    if interpolated_similarity.mean() >= _MIN_INTERPOLATION_SIMILARITY:
        return interpolated
    cropped = initial_resize(model, size)
    gains = output_similarity(features(cropped), native, are_logits=False) - interpolated_similarity
    return cropped if gains.mean() > -_standard_error(gains) else interpolated


def initial_resize(model: ViT, size: Size) -> ResizeSpec:
    """Return the resize that calibration starts from.

    It runs nothing, and for some models it is far worse than plain interpolation.
    """
    if size == model.spec.size:
        return plan_resize(model, size, model.spec.method)
    return _initial_candidate(model, size).to_resize(model, size)


class _Candidate(NamedTuple):
    """A point of the grid that `auto` searches.

    Attributes:
        span_quarters: Quarters of the way from the stretch to the crop.
        temperature_quarters: Quarters of the exponent of the entropy-matching temperature. 0 changes nothing.
    """

    span_quarters: int
    temperature_quarters: int

    @property
    def is_in_range(self) -> bool:
        return _STRETCH <= self.span_quarters <= _CROP and self.temperature_quarters in _TEMPERATURE_QUARTERS

    def to_resize(self, model: ViT, size: Size) -> ResizeSpec:
        """Return the resize of this model to this size, with the candidate's span and temperature."""
        # The crop keeps the spacing of the native size, which for DINOv2 is not that of the stored table.
        sides = zip(model.grid_at(size), model.grid_at(model.spec.size), strict=True)
        crop_share = self.span_quarters / 4
        rows, columns = (new + round(crop_share * max(native - new, 0)) for new, native in sides)

        # This factor keeps attention's entropy in proportion as the number of tokens changes.
        num_tokens = max(model.tokens_at(size), 2)
        num_native_tokens = max(model.tokens_at(model.spec.size), 2)
        entropy_factor = math.log(num_tokens) / math.log(num_native_tokens)
        temperature = round(entropy_factor ** (self.temperature_quarters / 4), 3)
        return plan_span_resize(model, size, (rows, columns), temperature)


def _initial_candidate(model: ViT, size: Size) -> _Candidate:
    """Return a crop for a model with large patches that shrinks, and otherwise a stretch.

    Large-patch models often need their rows' spacing. Small-patch ones need their rows' positions in the image.
    """
    shrinks = model.tokens_at(size) < model.tokens_at(model.spec.size)
    if shrinks and min(model.patch) >= _MIN_PATCH_FOR_CROP:
        return _Candidate(_CROP, temperature_quarters=3)
    return _Candidate(_STRETCH, temperature_quarters=2)


def _hill_climb(start: _Candidate, score: Callable[[_Candidate], float]) -> _Candidate:
    """Take the better of `start` and its opposite span, and climb from there: in temperature, and then in span."""
    opposite = start._replace(span_quarters=_CROP - start.span_quarters)
    best = max(start, opposite, key=score)
    for span_step, temperature_step in ((0, 1), (0, -1), (1, 0), (-1, 0)):
        while True:
            neighbor = _Candidate(best.span_quarters + span_step, best.temperature_quarters + temperature_step)
            if not neighbor.is_in_range or score(neighbor) <= score(best):
                break
            best = neighbor
    return best


def _num_images_per_candidate(model: ViT, size: Size) -> int:
    """Return how many images to calibrate on: fewer where each is costly, since every candidate runs them all."""
    if is_for_patch_features(model, size):
        return _NUM_IMAGES_FOR_PATCH_FEATURES
    affordable = int(_FLOPS_PER_CANDIDATE / forward_flops(model, size))
    return min(max(affordable, _MIN_IMAGES_PER_CANDIDATE), MAX_CALIBRATION_IMAGES)


def _standard_error(values: Tensor) -> Tensor:
    return values.std() / len(values) ** 0.5


def read_calibration_images(data: Any, root: str = DataConfig.root) -> Split | None:
    """Return the training split of a dataset or a folder, or its only split. None and "none" give no images."""
    dataset = "none" if data is None else to_dataset_setting(data)
    if dataset == "none":
        return None
    splits = read_images(DataConfig(dataset=dataset, root=root))
    images = splits.train or splits.val
    if images is None or len(images) < MIN_CALIBRATION_IMAGES:
        raise UserError(
            f"{dataset_name(dataset)} has too few images to calibrate on. "
            f"Give {MIN_CALIBRATION_IMAGES} or more; {MAX_CALIBRATION_IMAGES} are used."
        )
    return images


def calibration_sample(images: Split) -> Split:
    """Return those of the images that `auto` runs: a seeded sample, balanced over the classes."""
    return images.balanced_subset(MAX_CALIBRATION_IMAGES, 0)


def synthetic_images(channels: int, size: Size) -> Tensor:
    """Return the same few NCHW uint8 images each time: ever smaller ellipses and rectangles, piled on each other."""
    generator = torch.Generator().manual_seed(0)
    y, x = torch.meshgrid(torch.linspace(0, 1, size[0]), torch.linspace(0, 1, size[1]), indexing="ij")
    radii = torch.logspace(math.log10(0.5), math.log10(0.03), _NUM_SYNTHETIC_SHAPES)
    images = []
    for _ in range(_NUM_SYNTHETIC_IMAGES):
        palette = 255 * torch.rand(_NUM_SYNTHETIC_COLORS, channels, 1, 1, generator=generator)
        image = palette[0].expand(-1, *size)
        for number, radius in enumerate(radii, start=1):
            center_y, center_x, height, width, coin_flip = torch.rand(5, generator=generator)
            distance_y = (y - center_y).abs() / (radius * (0.4 + 0.6 * height))
            distance_x = (x - center_x).abs() / (radius * (0.4 + 0.6 * width))
            is_ellipse = coin_flip < 0.5
            distance = torch.hypot(distance_y, distance_x) if is_ellipse else torch.maximum(distance_y, distance_x)
            color = palette[number % _NUM_SYNTHETIC_COLORS] + 25 * torch.randn(channels, 1, 1, generator=generator)
            image = torch.where(distance < 1, color, image)
        images.append(image)
    return torch.stack(images).clamp(0, 255).to(torch.uint8)

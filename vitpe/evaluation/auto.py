"""`auto`: how much of the table to sample, and an attention temperature, chosen without training or labels."""

import math
from functools import cache, partial

import torch
from torch import Tensor

from vitpe.data.config import DataConfig
from vitpe.data.loading.views import EvalTransform, read_view
from vitpe.data.readers.dataset import read_images
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.evaluation.inference import ModelOutput, infer, infer_with_patches, pooled_features
from vitpe.evaluation.metrics import similarity
from vitpe.evaluation.patch_features import is_for_patches, patch_agreement
from vitpe.models.cost import forward_flops
from vitpe.models.resize import ResizeSpec, plan_resize, resize_model, sampled_resize
from vitpe.models.vit import ViT
from vitpe.sizes import Size, SizeLike, parse_size
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware

CALIBRATION_IMAGES = 64
_LEAST_IMAGES, _FLOPS_PER_CANDIDATE = 16, 1e12
# Each image has many regions, so a few are enough.
_IMAGES_FOR_PATCHES = 8
# A choice is two counts of quarters: of the way from the stretch to the crop, and of the entropy-matching temperature.
Choice = tuple[int, int]
_STRETCH, _CROP = 0, 4
_TEMPERATURE_QUARTERS = range(-2, 9)
_SYNTHETIC_IMAGES = 8
# Interpolation has failed if the features of synthetic images keep less than this similarity to the native ones.
_FAILED_BELOW = 0.4


def first_guess(model: ViT, size: Size) -> ResizeSpec:
    """Return the move that calibration starts from. It runs nothing, and for some models is far worse than plain."""
    if size == model.spec.size:
        return plan_resize(model, size, model.spec.method)
    return _move(model, size, _first_choice(model, size))


def choose_without_images(model: ViT, size: Size) -> ResizeSpec:
    """Interpolate by the model's own convention, or crop the table if synthetic images show that this is no loss.

    Cropping saves ViT-B/16 at 96 px and ruins SigLIP-B/16 at 160, so no rule of sizes alone is safe. Synthetic images
    are too unlike photos to show a small gain. They do show when interpolation has failed, and when cropping does harm.
    """
    plain = plan_resize(model, size, model.spec.method)
    if model.position is None or _first_choice(model, size)[0] != _CROP:
        return plain
    images, hardware = synthetic_images(model.channels, model.size), Hardware(model.device, torch.float32)
    dtype = next(model.parameters()).dtype

    def features(move: ResizeSpec) -> Tensor:
        """Return what the head reads, since the logits of two or three classes say too little."""
        moved = resize_model(model, move).eval()
        return infer(moved, images, hardware, lambda batch: pooled_features(moved)(batch.to(dtype)))

    native = features(plan_resize(model, model.size, model.spec.method))
    plain_similarity = similarity(features(plain), native, are_logits=False)
    if plain_similarity.mean() >= _FAILED_BELOW:
        return plain
    cropped = first_guess(model, size)
    gains = similarity(features(cropped), native, are_logits=False) - plain_similarity
    return cropped if gains.mean() > -_standard_error(gains) else plain


def synthetic_images(channels: int, size: Size) -> Tensor:
    """Return the same few uint8 images each time: ever smaller ellipses and rectangles, piled on each other."""
    generator = torch.Generator().manual_seed(0)
    rows, columns = torch.meshgrid(*(torch.linspace(0, 1, side) for side in size), indexing="ij")
    images = []
    for _ in range(_SYNTHETIC_IMAGES):
        palette = 255 * torch.rand(4, channels, 1, 1, generator=generator)
        image = palette[0].expand(-1, *size)
        for index, radius in enumerate(torch.logspace(math.log10(0.5), math.log10(0.03), 24)):
            y, x, height, width, kind = torch.rand(5, generator=generator)
            down = (rows - y).abs() / (radius * (0.4 + 0.6 * height))
            across = (columns - x).abs() / (radius * (0.4 + 0.6 * width))
            distance = torch.hypot(down, across) if kind < 0.5 else torch.maximum(down, across)
            colour = palette[(index + 1) % 4] + 25 * torch.randn(channels, 1, 1, generator=generator)
            image = torch.where(distance < 1, colour, image)
        images.append(image)
    return torch.stack(images).clamp(0, 255).to(torch.uint8)


def calibration_count(model: ViT, size: Size) -> int:
    """Fewer images where each is dear, since every candidate runs them all."""
    if is_for_patches(model, size):
        return _IMAGES_FOR_PATCHES
    return min(max(int(_FLOPS_PER_CANDIDATE / forward_flops(model, size)), _LEAST_IMAGES), CALIBRATION_IMAGES)


class Calibration:
    """Images, and what the model makes of them at its own size."""

    def __init__(self, model: ViT, split: Split, hardware: Hardware, native: ModelOutput | None = None) -> None:
        self.model, self.split, self.hardware, self._native = model, split, hardware, native

    def choose(self, size: Size) -> ResizeSpec:
        """Climb from the first guess, one coordinate at a time. Plain `timm` stays unless it is clearly beaten."""
        model, spec, grid = self.model, self.model.spec, self.model.grid_at(self.model.size)
        if size == spec.size:
            return plan_resize(model, size, spec.method)
        if self._native is None:
            self._native = infer_with_patches(model, self._images(spec.size), self.hardware, grid)
        # The split may be in order of class, so a smaller sample is spread over all of it.
        total = len(self._native.outputs)
        chosen_images = torch.linspace(0, total - 1, min(calibration_count(model, size), total)).round().long()
        images, native = self._images(size)[chosen_images], ModelOutput(*(part[chosen_images] for part in self._native))

        @cache
        def closeness(move: ResizeSpec) -> Tensor:
            seen = infer_with_patches(resize_model(model, move), images, self.hardware, grid)
            if is_for_patches(model, size):
                return patch_agreement(seen.patches, native.patches)
            return similarity(seen.outputs, native.outputs, bool(spec.classes))

        def score(choice: Choice) -> float:
            return closeness(_move(model, size, choice)).mean().item()

        first = _first_choice(model, size)
        best = max(first, (_CROP - first[0], first[1]), key=score)
        for direction in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            while True:
                step = (best[0] + direction[0], best[1] + direction[1])
                allowed = _STRETCH <= step[0] <= _CROP and step[1] in _TEMPERATURE_QUARTERS
                if not allowed or score(step) <= score(best):
                    break
                best = step
        chosen = _move(model, size, best)
        plain = plan_resize(model, size, "timm")
        gains = closeness(chosen) - closeness(plain)
        return chosen if gains.mean() > _standard_error(gains) else plain

    def _images(self, size: Size) -> Tensor:
        return read_view(self.split, EvalTransform(size, self.model.spec.preprocessing))


def _standard_error(gains: Tensor) -> Tensor:
    return gains.std() / len(gains) ** 0.5


def _first_choice(model: ViT, size: Size) -> Choice:
    """Large-patch models often need their rows' spacing. Small-patch ones need their rows' places."""
    shrinks = model.tokens_at(size) < model.tokens_at(model.spec.size)
    return (_CROP, 3) if shrinks and min(model.patch) >= 8 else (_STRETCH, 2)


def _move(model: ViT, size: Size, choice: Choice) -> ResizeSpec:
    """The crop keeps the spacing of the model's own size, which for DINOv2 is not that of the stored table."""
    grids = zip(model.grid_at(size), model.grid_at(model.spec.size), strict=True)
    rows, columns = (new + round(choice[0] / 4 * max(native - new, 0)) for new, native in grids)
    # This factor keeps attention's entropy in proportion as the count of tokens changes.
    matching = math.log(max(model.tokens_at(size), 2)) / math.log(max(model.tokens_at(model.spec.size), 2))
    return sampled_resize(model, size, (rows, columns), round(matching ** (choice[1] / 4), 3))


class ResizePlanner:
    """Plans moves for one model. The default method is `auto`, which calibrates on `images` if there are any."""

    def __init__(self, model: ViT, hardware: Hardware, images: Split | None = None) -> None:
        self.model = model
        self.calibration = images and Calibration(model, calibration_sample(images), hardware)

    def plan(self, size: Size, method: str | None) -> ResizeSpec:
        if method and method != "auto":
            return plan_resize(self.model, size, method)
        if self.calibration:
            return distributed.run_on_rank_zero(partial(self.calibration.choose, size))
        return choose_without_images(self.model, size)

    def plan_new_size(self, size: SizeLike | None, method: str | None) -> ResizeSpec:
        """For a model that is to take that size from now on."""
        if method == "rescale":
            raise UserError("'rescale' resizes the images and leaves the model as it is. Keep the model's own size.")
        return self.plan(self.model.size if size is None else parse_size(size), method)


def calibration_sample(images: Split) -> Split:
    """Return those of the images that `auto` runs."""
    return images.balanced_subset(CALIBRATION_IMAGES, 0)


def calibration_images(dataset: str | None, root: str = DataConfig.root) -> Split | None:
    """The training split of a data set or a folder, or its only split."""
    if dataset is None or dataset == "none":
        return None
    splits = read_images(DataConfig(dataset=dataset, root=root))
    images = splits.train or splits.val
    if images is None or len(images) < 8:
        raise UserError(f"{dataset} has too few images to calibrate on. Give 8 or more; 64 are used.")
    return images

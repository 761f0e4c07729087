"""`auto`: how much of the table to sample, and an attention temperature, chosen without training or labels."""

import math
from functools import cache

import torch
from torch import Tensor

from vitpe.data.loading.views import View, read_view
from vitpe.data.split import Split
from vitpe.hardware import Hardware
from vitpe.model.cost import forward_flops
from vitpe.model.vit import ViT
from vitpe.sizes import Size
from vitpe.transfer.dense import is_for_patches, patch_agreement
from vitpe.transfer.inference import Seen, infer_with_patches
from vitpe.transfer.methods import Move, apply_move, plan_move, sampled_move
from vitpe.transfer.scores import similarity

CALIBRATION_IMAGES = 64
_LEAST_IMAGES, _FLOPS_PER_CANDIDATE = 16, 1e12
# Each image has many regions, so a few are enough.
_IMAGES_FOR_PATCHES = 8
# A choice is two counts of quarters: of the way from the stretch to the crop, and of the entropy-matching temperature.
Choice = tuple[int, int]
_STRETCH, _CROP = 0, 4
_TEMPERATURE_QUARTERS = range(-2, 9)


def by_rule(model: ViT, size: Size) -> Move:
    """The choice when there are no images to calibrate on."""
    if size == model.spec.size:
        return plan_move(model, size, model.spec.method)
    return _move(model, size, _rule(model, size))


def calibration_count(model: ViT, size: Size) -> int:
    """Fewer images where each is dear, since every candidate runs them all."""
    if is_for_patches(model, size):
        return _IMAGES_FOR_PATCHES
    return min(max(int(_FLOPS_PER_CANDIDATE / forward_flops(model, size)), _LEAST_IMAGES), CALIBRATION_IMAGES)


class Calibration:
    """Images, and what the model makes of them at its own size."""

    def __init__(self, model: ViT, split: Split, hardware: Hardware, native: Seen | None = None) -> None:
        self.model, self.split, self.hardware, self._native = model, split, hardware, native

    def choose(self, size: Size) -> Move:
        """Climb from the rule, one coordinate at a time. Plain `timm` stays unless it is clearly beaten."""
        model, spec, grid = self.model, self.model.spec, self.model.grid_at(self.model.size)
        if size == spec.size:
            return plan_move(model, size, spec.method)
        if self._native is None:
            self._native = infer_with_patches(model, self._images(spec.size), self.hardware, grid)
        # The split may be in order of class, so a smaller sample is spread over all of it.
        total = len(self._native.outputs)
        chosen_images = torch.linspace(0, total - 1, min(calibration_count(model, size), total)).round().long()
        images, native = self._images(size)[chosen_images], Seen(*(part[chosen_images] for part in self._native))

        @cache
        def closeness(move: Move) -> Tensor:
            seen = infer_with_patches(apply_move(model, move), images, self.hardware, grid)
            if is_for_patches(model, size):
                return patch_agreement(seen.patches, native.patches)
            return similarity(seen.outputs, native.outputs, bool(spec.classes))

        def score(choice: Choice) -> float:
            return closeness(_move(model, size, choice)).mean().item()

        ruled = _rule(model, size)
        best = max(ruled, (_CROP - ruled[0], ruled[1]), key=score)
        for direction in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            while True:
                step = (best[0] + direction[0], best[1] + direction[1])
                allowed = _STRETCH <= step[0] <= _CROP and step[1] in _TEMPERATURE_QUARTERS
                if not allowed or score(step) <= score(best):
                    break
                best = step
        chosen = _move(model, size, best)
        plain = plan_move(model, size, "timm")
        gains = closeness(chosen) - closeness(plain)
        return chosen if gains.mean() > gains.std() / len(gains) ** 0.5 else plain

    def _images(self, size: Size) -> Tensor:
        return read_view(self.split, View(size, self.model.spec.preprocessing))


def _rule(model: ViT, size: Size) -> Choice:
    """Large-patch models, trained on photographs, need their rows' spacing. Small-patch ones need their places."""
    shrinks = model.tokens_at(size) < model.tokens_at(model.spec.size)
    return (_CROP, 3) if shrinks and min(model.patch) >= 8 else (_STRETCH, 2)


def _move(model: ViT, size: Size, choice: Choice) -> Move:
    """The crop keeps the spacing of the model's own size, which for DINOv2 is not that of the stored table."""
    grids = zip(model.grid_at(size), model.grid_at(model.spec.size), strict=True)
    rows, columns = (new + round(choice[0] / 4 * max(native - new, 0)) for new, native in grids)
    # This factor keeps attention's entropy in proportion as the count of tokens changes.
    matching = math.log(max(model.tokens_at(size), 2)) / math.log(max(model.tokens_at(model.spec.size), 2))
    return sampled_move(model, size, (rows, columns), round(matching ** (choice[1] / 4), 3))

"""`auto`: how much of the table to sample, and an attention temperature, chosen without training or labels."""

import math
from functools import cache

from torch import Tensor

from vitpe.data.batches import View, read_view
from vitpe.data.split import Split
from vitpe.hardware import Hardware
from vitpe.model.vit import ViT
from vitpe.sizes import Size
from vitpe.transfer.inference import infer
from vitpe.transfer.methods import Move, apply_move, plan_move, sampled_move
from vitpe.transfer.scores import similarity

CALIBRATION_IMAGES = 64
_CROP_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
_TEMPERATURE_STEP = 0.9


def by_rule(model: ViT, size: Size) -> Move:
    """The choice when there are no images to calibrate on."""
    return _candidate(model, size, 0.5, _entropy_temperature(model, size))


class Calibration:
    """Images, and what the model makes of them at its own size."""

    def __init__(self, model: ViT, split: Split, hardware: Hardware, native_outputs: Tensor | None = None) -> None:
        self.model, self.split, self.hardware = model, split, hardware
        self._native_outputs = native_outputs

    def choose(self, size: Size) -> Move:
        """Climb from the rule, one coordinate at a time. Plain `timm` stays unless it is clearly beaten."""
        model, card = self.model, self.model.card
        if size == card.size:
            return plan_move(model, size, card.method)
        if self._native_outputs is None:
            self._native_outputs = infer(model, self._images(card.size), self.hardware)
        images, native = self._images(size), self._native_outputs

        @cache
        def closeness(move: Move) -> Tensor:
            return similarity(infer(apply_move(model, move), images, self.hardware), native, bool(card.classes))

        def at(point: tuple[int, int]) -> Move:
            temperature = _entropy_temperature(model, size) * _TEMPERATURE_STEP ** point[1]
            return _candidate(model, size, _CROP_SHARES[point[0]], temperature)

        def score(point: tuple[int, int]) -> float:
            return closeness(at(point)).mean().item()

        best = max(((share, 0) for share in (0, 2, 4)), key=score)
        for direction in ((0, 1), (0, -1), (1, 0), (-1, 0)):
            while True:
                step = (best[0] + direction[0], best[1] + direction[1])
                if step[0] not in range(len(_CROP_SHARES)) or abs(step[1]) > 6 or score(step) <= score(best):
                    break
                best = step
        plain = plan_move(model, size, "timm")
        gains = closeness(at(best)) - closeness(plain)
        return at(best) if gains.mean() > gains.std() / len(gains) ** 0.5 else plain

    def _images(self, size: Size) -> Tensor:
        return read_view(self.split, View(size, self.model.card.preprocessing))


def _entropy_temperature(model: ViT, size: Size) -> float:
    """The factor that keeps attention's entropy in proportion as the count of tokens changes."""
    return math.log(max(model.tokens_at(size), 2)) / math.log(max(model.tokens_at(model.card.size), 2))


def _candidate(model: ViT, size: Size, crop_share: float, temperature: float) -> Move:
    """A `crop_share` of 0 stretches the whole table, and 1 keeps the spacing of the model's own size."""
    grids = zip(model.grid_at(size), model.grid_at(model.card.size), strict=True)
    rows, columns = (new + round(crop_share * max(native - new, 0)) for new, native in grids)
    return sampled_move(model, size, (rows, columns), round(temperature, 3))

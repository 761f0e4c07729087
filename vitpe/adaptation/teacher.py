"""The endless sequence of lessons: each image whole, and then each again and again in fresh views."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from vitpe.adaptation.lessons import Lessons, activations, coin_flips, mirror, random_boxes
from vitpe.data.config import AugmentConfig, DataConfig
from vitpe.data.loading.memory import preload_bytes
from vitpe.data.loading.views import EvalTransform, ViewBatches, read_batches
from vitpe.data.split import Split
from vitpe.data.transforms.resize import crop_batch, resize_batch
from vitpe.evaluation.inference import images_per_pass
from vitpe.evaluation.patch_features import on_grid, shared_grid
from vitpe.models.vit import ViT
from vitpe.utils import distributed
from vitpe.utils.console import progress_bar
from vitpe.utils.hardware import Hardware, to_device

_FRESH_CROPS = AugmentConfig(crop_scale=0.15, crop_ratio=1.3)
_BLENDED_SHARE = 0.3
_LEAST_CHUNK, _MOST_CHUNK = 8, 256


class Teacher:
    """Lesson `n` is a function of `n` and the seed, so a resume needs none of them stored. Each rank has its own."""

    def __init__(
        self, model: ViT, student: ViT, split: Split, config: DataConfig, hardware: Hardware, dense: bool, flip: bool
    ) -> None:
        self.model, self.config, self.hardware, self.dense, self.flip = model, config, hardware, dense, flip
        self.split = split.take(np.arange(distributed.rank(), len(split), distributed.world_size()))
        native, size = model.size, student.size
        # Room to crop. Tokens up to twice as fine as the student's are enough to place a crop.
        scale = max(1, *((1 if dense else 1.25) * new / old for new, old in zip(size, native, strict=True)))
        self.picture = (math.ceil(scale * native[0]), math.ceil(scale * native[1]))
        rows, columns = student.grid_at(size)
        self.grid = shared_grid(model.grid_at(native), (2 * rows + 2, 2 * columns + 2))
        self.chunk = min(max(images_per_pass(model, hardware), _LEAST_CHUNK), _MOST_CHUNK)

    def teach(self, first: int, count: int, is_late: Callable[[int], bool] | None = None) -> tuple[Lessons | None, int]:
        """Up to `count` lessons from number `first`, within the memory and the time, and how many numbers they took.

        Unreadable images give none.
        """
        parts, taken, room = [], 0, preload_bytes(self.config.memory_gb)
        with progress_bar() as bar:
            task = bar.add_task("Reading at the native size", total=None if is_late else count, detail="views")
            for lessons, numbers in self._chunks(first, count):
                parts += [lessons] if lessons else []
                taken, room = taken + numbers, room - sum(part.nbytes for part in lessons or ())
                bar.update(task, completed=taken)
                if parts and (room < 0 or (is_late and is_late(taken))):
                    break
        return (Lessons(*map(torch.cat, zip(*parts, strict=True))) if parts else None), taken

    def _chunks(self, first: int, count: int) -> Iterator[tuple[Lessons | None, int]]:
        images, preprocessing, end = len(self.split), self.model.preprocessing, first + count
        while first < end:
            visit, start = divmod(first, images)
            order = np.arange(start, min(images, start + end - first))
            large = (2 * self.picture[0], 2 * self.picture[1])
            sizes = [large] if visit else dict.fromkeys([self.model.size, self.picture])
            batches = ViewBatches(self.split, [EvalTransform(size, preprocessing) for size in sizes], self.chunk, order)
            reached, device = start, self.hardware.device
            for batch in read_batches(batches, None, self.config.workers, device, numbers=range(len(batches))):
                views, place = [to_device(view, device) for view in batch.views], int(batch.indices[0])
                if visit:
                    views = self._fresh(
                        views[0], np.random.default_rng([self.config.seed, distributed.rank(), visit, place])
                    )
                ends = min(place - (place - start) % self.chunk + self.chunk, start + len(order))
                yield self._lessons(views[0], views[-1]), ends - reached
                reached = ends
            yield None, start + len(order) - reached
            first += len(order)

    def _fresh(self, large: Tensor, rng: np.random.Generator) -> list[Tensor]:
        """Close crops and blends show the teacher new things, which a crop of its old answer cannot."""
        kernel = self.model.preprocessing.interpolation
        pictures = crop_batch(large.float(), random_boxes(large, None, _FRESH_CROPS, rng), self.picture, kernel)
        if self.flip:
            pictures = mirror(pictures, coin_flips(pictures, rng))
        shares = torch.from_numpy(0.5 * (rng.random(len(pictures)) < _BLENDED_SHARE)).float().view(-1, 1, 1, 1)
        pictures = pictures.lerp(pictures.roll(1, 0), to_device(shares, pictures.device))
        views = (
            [pictures]
            if self.picture == self.model.size
            else [resize_batch(pictures, self.model.size, kernel), pictures]
        )
        if large.is_floating_point():
            return [view.clamp(0, 255) for view in views]
        return [view.round().clamp(0, 255).byte() for view in views]

    @torch.no_grad()
    def _lessons(self, native: Tensor, pictures: Tensor) -> Lessons:
        most = images_per_pass(self.model, self.hardware)
        with self.hardware.autocast():
            found = [activations(self.model, part, self.dense) for part in native.split(most)]
        outputs, features, tokens = map(torch.cat, zip(*found, strict=True))
        return Lessons(pictures, outputs, features, on_grid(tokens, self.grid).half())

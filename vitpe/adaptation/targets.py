"""The teacher's targets: views of the training images, with its activations for them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.adaptation.class_targets import label_targets, log_probabilities
from vitpe.adaptation.validation import passes_per_image
from vitpe.data.augment import draw_crop_boxes
from vitpe.data.cache import preload_bytes
from vitpe.data.config import AugmentConfig, DataConfig
from vitpe.data.eval_batches import EvalBatches, EvalTransform, read_batches
from vitpe.data.resize import crop_batch, resize_batch
from vitpe.data.split import Split
from vitpe.evaluation.inference import coarser_grid, inference_batch_size, pool_to_grid, tokens_to_feature_map
from vitpe.evaluation.windows import average_over_windows
from vitpe.models.vit import ViT
from vitpe.sizes import Size
from vitpe.utils import distributed
from vitpe.utils.console import progress_bar
from vitpe.utils.hardware import Hardware, to_device

# The blocks whose patch tokens are compared, as shares of the depth.
_TOKEN_DEPTHS = (1 / 3, 2 / 3, 11 / 12)
_DENSE_TOKEN_DEPTHS = (2 / 3, 1)
# The views of an image after its first.
_VIEW_CROPS = AugmentConfig(crop_scale=0.15, crop_ratio=1.3)
_MIXUP_PROBABILITY = 0.3
# A stored view is at least this many times the student's size, so that its crops need no enlarging.
_CROP_MARGIN = 1.25
_MIN_BATCH_SIZE = 8
# A GPU's teacher waits for images to be decoded, and a round of smaller batches gives more workers something to do.
_MAX_BATCH_SIZE = 64


class Activations(NamedTuple):
    """What distillation compares.

    Attributes:
        outputs: The logits, or the features of a model with no head.
        features: The pooled features that the head reads.
        tokens: The normalised patch tokens of a few blocks, concatenated as `[N, blocks * D, H, W]`.
    """

    outputs: Tensor
    features: Tensor
    tokens: Tensor


def forward_activations(model: ViT, pixels: Tensor, dense: bool) -> Activations:
    """Run a model on NCHW pixels from 0 to 255. If `dense`, the last tokens are the patch features themselves."""
    images = model.preprocessing.normalize(pixels)
    positions = model.patch_positions(images)
    depth = len(model.adapter.blocks)
    deepest = depth if dense else depth - 1
    depth_shares = _DENSE_TOKEN_DEPTHS if dense else _TOKEN_DEPTHS
    compared_blocks = {max(min(round(share * depth), deepest), 1) for share in depth_shares}

    hidden = model.embed(images)
    token_maps = []
    for block in range(1, depth + 1):
        hidden = model.run_block(block - 1, hidden, positions, prune_last_block=block not in compared_blocks)
        if block == depth:
            hidden = model.adapter.after_blocks(hidden)
        if block in compared_blocks:
            normalized = hidden.float() if block == depth else F.layer_norm(hidden.float(), (model.embed_dim,))
            token_maps.append(tokens_to_feature_map(model, normalized, positions.grid))
    outputs = model.forward_head(hidden)
    features = model.forward_head(hidden, pre_logits=True)
    return Activations(outputs.float(), features.float(), torch.cat(token_maps, dim=1))


class TeacherTargets(NamedTuple):
    """NCHW `images` from 0 to 255, with the teacher's `Activations` for each, and `classes` in place of its logits.

    Those are class targets, or have no columns if the model has no head.
    """

    images: Tensor
    classes: Tensor
    features: Tensor
    tokens: Tensor

    def take(self, indices: Tensor | slice) -> Self:
        """Select some of the views."""
        return type(self)(*(tensor[indices] for tensor in self))

    def crop(self, boxes: Tensor | None, size: Size, grid: Size, interpolation: str) -> "TeacherTargets":
        """Cut the images to `size` and the tokens to `grid` by the same boxes, so that they still match."""
        if boxes is None:
            boxes = F.pad(self.features.new_ones(len(self.features), 2), (2, 0))  # (0, 0, 1, 1) is the whole image.
            tokens = pool_to_grid(self.tokens, grid)
        else:
            tokens = crop_batch(self.tokens.float(), boxes, grid, "bilinear")
        images = crop_batch(self.images.float(), boxes, size, interpolation).clamp_(0, 255)
        return self._replace(images=images, tokens=tokens)

    def flip(self, mask: Tensor) -> "TeacherTargets":
        """Flip the images and tokens that `mask` selects, left to right."""
        return self._replace(images=hflip(self.images, mask), tokens=hflip(self.tokens, mask))


def hflip(images: Tensor, mask: Tensor) -> Tensor:
    """Flip the NCHW images that `mask` selects, left to right."""
    return torch.where(mask.view(-1, 1, 1, 1), images.flip(-1), images)


def random_flip_mask(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Select each image with probability one half, on its device."""
    return to_device(torch.from_numpy(rng.random(len(images)) < 0.5), images.device)


def random_boxes(images: Tensor, shape: Size | None, crops: AugmentConfig, rng: np.random.Generator) -> Tensor:
    """Draw a crop for each image, on its device, in the aspect ratio of `shape` or else of the image."""
    image_shapes = np.tile(images.shape[2:], (len(images), 1))
    return to_device(torch.from_numpy(draw_crop_boxes(image_shapes, shape, crops, rng)).float(), images.device)


class TargetStream:
    """An endless sequence of views with their targets: each image whole, and then again and again in random views.

    View `n` is a function of `n` and the seed, so none has to be stored for a resume. Each rank has its own images.

    Args:
        teacher: The source, at the size that it teaches at.
        student: The model at its new size.
        split: The training images of all ranks.
        config: The seed, the workers and the memory limit.
        hardware: Where the teacher runs.
        dense: The student learns patch features, which the teacher gives for windows of its larger images.
        flip: Whether images may be flipped.
        class_outputs: The index of the model's output for each class of the data, or None to use no labels.
    """

    def __init__(
        self,
        teacher: ViT,
        student: ViT,
        split: Split,
        config: DataConfig,
        hardware: Hardware,
        *,
        dense: bool,
        flip: bool,
        class_outputs: list[int] | None = None,
    ) -> None:
        self.class_outputs = class_outputs
        self.teacher = teacher
        self.split = split.take(np.arange(distributed.rank(), len(split), distributed.world_size()))
        self.config = config
        self.hardware = hardware
        self.dense = dense
        self.flip = flip
        self.batch_size = min(max(inference_batch_size(teacher, hardware), _MIN_BATCH_SIZE), _MAX_BATCH_SIZE)

        height, width = teacher.size
        margin = 1 if dense else _CROP_MARGIN
        scale = max(1, margin * student.size[0] / height, margin * student.size[1] / width)
        self.view_size = (math.ceil(scale * height), math.ceil(scale * width))
        rows, columns = student.grid_at(student.size)
        if dense:
            self.grid = (rows, columns)
        else:
            # Tokens up to twice as fine as the student's are enough to place a crop.
            self.grid = coarser_grid(teacher.grid_at(teacher.size), (2 * rows + 2, 2 * columns + 2))
        self.passes_per_view = passes_per_image(teacher, self.grid if dense else None)

    def compute(
        self, first_view: int, num_views: int, views_wanted: Callable[[int, int], int] | None = None
    ) -> tuple[TeacherTargets | None, int]:
        """Run the teacher on a range of views, or on as many of them as are wanted.

        Args:
            first_view: The number of the first view.
            num_views: The most views to compute.
            views_wanted: Given how many are done and how many fit in the memory, returns how many to stop at.

        Returns:
            The targets, or None if no image was readable, and how many views were passed, readable or not.
        """
        batches = []
        num_done = 0
        num_wanted = num_views
        memory_bytes = preload_bytes(self.config.memory_gb)
        with progress_bar() as bar:
            task = bar.add_task("Running the teacher", total=num_views, detail="views")
            for targets, num_passed in self._batches(first_view, first_view + num_views):
                num_done += num_passed
                if targets is not None:
                    batches.append(targets)
                if batches and views_wanted:
                    bytes_per_view = sum(tensor[0].nbytes for tensor in batches[0])
                    num_wanted = min(views_wanted(num_done, max(memory_bytes // bytes_per_view, 1)), num_views)
                bar.update(task, completed=num_done, total=num_wanted)
                if num_done >= num_wanted:
                    break
        if not batches:
            return None, num_done
        return TeacherTargets(*map(torch.cat, zip(*batches, strict=True))), num_done

    def _batches(self, view: int, end_view: int) -> Iterator[tuple[TeacherTargets | None, int]]:
        """Yield batches of targets, each with the number of views that it passed, unreadable ones included."""
        while view < end_view:
            epoch, start = divmod(view, len(self.split))
            stop = min(len(self.split), start + end_view - view)
            yield from self._epoch_batches(epoch, start, stop)
            view += stop - start

    def _epoch_batches(self, epoch: int, start: int, stop: int) -> Iterator[tuple[TeacherTargets | None, int]]:
        if epoch == 0:
            sizes = list(dict.fromkeys([self.teacher.size, self.view_size]))
        else:
            sizes = [(2 * self.view_size[0], 2 * self.view_size[1])]
        transforms = [EvalTransform(size, self.teacher.preprocessing) for size in sizes]
        batches = EvalBatches(self.split, transforms, self.batch_size, np.arange(start, stop))
        device = self.hardware.device

        position = start
        for batch in read_batches(batches, None, self.config.workers, device, numbers=range(len(batches))):
            views = [to_device(view, device) for view in batch.views]
            labels = None
            if self.class_outputs is not None:
                labels = to_device(label_targets(batch.labels, self.class_outputs, self.teacher.spec), device)
            first_index = int(batch.indices[0])
            if epoch > 0:
                rng = np.random.default_rng([self.config.seed, distributed.rank(), epoch, first_index])
                views, labels = self._random_views(views[0], labels, rng)
            batch_start = first_index - (first_index - start) % self.batch_size
            batch_stop = min(batch_start + self.batch_size, stop)
            yield self._targets(teacher_images=views[0], images=views[-1], labels=labels), batch_stop - position
            position = batch_stop
        yield None, stop - position

    def _random_views(
        self, large_images: Tensor, labels: Tensor | None, rng: np.random.Generator
    ) -> tuple[list[Tensor], Tensor | None]:
        """Return close crops and mixups, at the teacher's size and the stored one, and their labels' class targets."""
        interpolation = self.teacher.preprocessing.interpolation
        boxes = random_boxes(large_images, None, _VIEW_CROPS, rng)
        images = crop_batch(large_images.float(), boxes, self.view_size, interpolation)
        if self.flip:
            images = hflip(images, random_flip_mask(images, rng))
        mixup_weights = torch.from_numpy(0.5 * (rng.random(len(images)) < _MIXUP_PROBABILITY)).float()
        mixup_weights = to_device(mixup_weights, images.device)
        images = images.lerp(images.roll(1, 0), mixup_weights.view(-1, 1, 1, 1))
        if labels is not None:
            labels = labels.lerp(labels.roll(1, 0), mixup_weights.view(-1, 1))

        views = [images]
        if self.view_size != self.teacher.size:
            views.insert(0, resize_batch(images, self.teacher.size, interpolation))
        if large_images.is_floating_point():
            return [view.clamp(0, 255) for view in views], labels
        return [view.round().clamp(0, 255).byte() for view in views], labels

    @torch.no_grad()
    def _run_teacher(self, images: Tensor) -> Activations:
        chunks = images.split(inference_batch_size(self.teacher, self.hardware))
        with self.hardware.autocast():
            activations = [forward_activations(self.teacher, chunk, self.dense) for chunk in chunks]
        return Activations(*map(torch.cat, zip(*activations, strict=True)))

    def _targets(self, teacher_images: Tensor, images: Tensor, labels: Tensor | None) -> TeacherTargets:
        outputs, features, tokens = self._run_teacher(teacher_images)
        if self.dense:
            tokens = average_over_windows(self.teacher, images, self.grid, lambda crop: self._run_teacher(crop).tokens)
        classes = outputs[:, :0]
        if self.teacher.classes:
            classes = log_probabilities(outputs, self.teacher.spec).exp()
        if labels is not None:
            classes += labels
        return TeacherTargets(images, classes, features, pool_to_grid(tokens, self.grid).half())

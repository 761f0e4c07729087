"""Searching for the size and the patch size that meet a budget of accuracy or of compute."""

import logging
from dataclasses import dataclass

from vitpe.adaptation.validation import ValidationSet, mean_percent
from vitpe.errors import UserError
from vitpe.evaluation.auto import initial_resize
from vitpe.models.resize import ResizeSpec, plan_resize, resize_model, with_patch_size
from vitpe.models.vit import ViT, forward_flops
from vitpe.sizes import Size, format_size, image_size

logger = logging.getLogger(__name__)

# Adapting ViT-B wins back 35% to 58% of what auto loses.
_RECOVERED_SHARE = 1 / 3
_PATCH_FACTORS = (1, 0.75, 1.5, 2)


@dataclass(frozen=True)
class Candidate:
    """A model that the search tried, before any training.

    Attributes:
        compute: As a share of the native model's.
        loss: The points that it is expected to lose.
        similarity: Of its outputs to the native ones, up to 100.
    """

    size: Size
    patch: Size
    compute: float
    loss: float
    similarity: float

    def should_end_within(self, points: float) -> bool:
        """Return whether training is expected to bring its loss down to so many points."""
        return self.loss * (1 - _RECOVERED_SHARE) <= points


def search(
    val_set: ValidationSet, within: float | None, compute: float | None, class_outputs: list[int] | None = None
) -> tuple[ResizeSpec, list[Candidate]]:
    """Choose the grid that meets the budget, and then the patch size whose outputs are nearest the teacher's.

    Args:
        val_set: The images to compare on, and the teacher.
        within: Take the smallest grid that is expected to lose at most this many points, or else the largest.
        compute: Try only grids within this share of the native compute.
        class_outputs: The model's output for each class, to measure losses by the labels. With None they are estimated.

    Returns:
        The resize to start training from, and the candidates, cheapest first.
    """
    model = val_set.teacher
    if within is not None and class_outputs is None and model.spec.uses_sigmoid and len(model.classes) > 1:
        raise UserError(
            "--within needs labelled images for this model: where an image may have several labels, the loss cannot be "
            "estimated without them. Give some, or use --compute or --size."
        )
    candidates: dict[ResizeSpec, Candidate] = {}

    def evaluate(resize: ResizeSpec) -> Candidate:
        if resize not in candidates:
            resized = resize_model(model, resize)
            metrics = val_set.evaluate(resized)
            loss = mean_percent(metrics.expected_loss)
            if class_outputs is not None:
                native_hits = val_set.hits(val_set.teacher_output.outputs, class_outputs)
                loss = 100 * float(native_hits.mean() - val_set.hits(metrics.outputs, class_outputs).mean())
            candidates[resize] = Candidate(
                size=resize.size,
                patch=resized.patch,
                compute=compute_share(model, resized.grid_at(resize.size), resized.patch),
                loss=loss,
                similarity=mean_percent(metrics.similarity),
            )
        return candidates[resize]

    grids = affordable_grids(model, compute)
    low = 0
    high = len(grids) - 1
    # The loss falls as the grid grows, so a binary search finds the smallest that will do.
    while within is not None and low < high:
        middle = (low + high) // 2
        size = image_size(grids[middle], model.patch)
        # Calibrating would cost several times as much, and mostly ends near the better of these two.
        guesses = (initial_resize(model, size), plan_resize(model, size, "timm"))
        untrained = max(map(evaluate, guesses), key=lambda candidate: candidate.similarity)
        if untrained.should_end_within(within):
            high = middle
        else:
            low = middle + 1
    grid = grids[high]

    calibrated = val_set.calibrate(image_size(grid, model.patch))
    patches = [patch for patch in candidate_patches(model, grid) if compute_share(model, grid, patch) <= (compute or 1)]
    resizes = [with_patch_size(calibrated, model, patch) for patch in patches]
    best = max(resizes, key=lambda resize: evaluate(resize).similarity)
    if within is not None and grid == grids[-1] and not candidates[best].should_end_within(within):
        largest = "The largest" if compute is None else f"The largest that --compute {compute:g} allows"
        logger.warning(
            f"No size is expected to meet --within {within:g}. {largest} is taken: {format_size(best.size)}, which "
            f"loses {candidates[best].loss:.1f} points before training."
        )
    # Of the resizes to one shape, the nearest to the teacher is listed.
    nearest_last = sorted(candidates.values(), key=lambda candidate: candidate.similarity)
    by_shape = {(candidate.size, candidate.patch): candidate for candidate in nearest_last}
    return best, sorted(by_shape.values(), key=lambda candidate: candidate.compute)


def affordable_grids(model: ViT, compute: float | None) -> list[Size]:
    """Return the smaller grids within a share of the native compute. Raises if there is none."""
    grids = smaller_grids(model)
    if not grids:
        raise UserError(f"At {format_size(model.size)} the model has too few patches to be made any cheaper.")
    if compute is None:
        return grids
    shares = [compute_share(model, grid, model.patch) for grid in grids]
    if shares[0] > compute:
        raise UserError(f"The smallest grid takes {shares[0]:.3f} of the compute, so --compute must be above that.")
    return [grid for grid, share in zip(grids, shares, strict=True) if share <= compute]


def smaller_grids(model: ViT) -> list[Size]:
    """Return the grids below the model's own, in its aspect ratio, smallest first."""
    rows, columns = model.grid_at(model.size)
    longer_side = max(rows, columns)
    grids = []
    for side in range(1, longer_side):
        grid = (max(round(rows * side / longer_side), 1), max(round(columns * side / longer_side), 1))
        if grid != (1, 1):
            grids.append(grid)
    return grids


def candidate_patches(model: ViT, grid: Size) -> list[Size]:
    """Return the patch sizes to try, the model's own first. A larger one costs little more, and keeps more pixels."""
    if not model.adapter.has_plain_patches:
        return [model.patch]
    # The image never grows past the native size.
    height, width = image_size(grid, model.patch)
    max_factor = min(model.size[0] / height, model.size[1] / width)
    patches = []
    for factor in _PATCH_FACTORS:
        factor = min(factor, max_factor)
        patches.append((max(int(factor * model.patch[0]), 1), max(int(factor * model.patch[1]), 1)))
    return list(dict.fromkeys(patches))


def compute_share(model: ViT, grid: Size, patch: Size) -> float:
    """Return the cost of a grid and a patch size, as a share of the native FLOPs."""
    # Only the patch layer's cost depends on the patch.
    extra_pixels = patch[0] * patch[1] / (model.patch[0] * model.patch[1]) - 1
    extra_flops = 2 * grid[0] * grid[1] * model.adapter.patch_weight_numel * extra_pixels
    return (forward_flops(model, image_size(grid, model.patch)) + extra_flops) / forward_flops(model, model.size)

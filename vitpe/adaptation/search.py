"""From a budget of accuracy or of compute to a size and a patch size."""

from dataclasses import dataclass

from vitpe.adaptation.exam import Exam, percent
from vitpe.errors import UserError
from vitpe.evaluation.auto import first_guess
from vitpe.models.cost import forward_flops
from vitpe.models.resize import ResizeSpec, resize_model, with_patch
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_size

# Adapting ViT-B wins back 31% to 47% of what auto loses.
_SHARE_WON_BACK = 1 / 3
_PATCH_FACTORS = (1, 0.75, 1.5, 2)


@dataclass(frozen=True)
class Candidate:
    """A model that the search tried, before any training.

    Attributes:
        compute: As a share of the native model's.
        loss: The points that it is expected to lose.
        closeness: Of its outputs to the native ones, up to 100.
    """

    size: Size
    patch: Size
    compute: float
    loss: float
    closeness: float


def grids_below(model: ViT) -> list[Size]:
    """Smallest first, in the shape of the model's own."""
    rows, columns = model.grid_at(model.size)
    longer = max(rows, columns)
    grids = ((max(round(rows * side / longer), 1), max(round(columns * side / longer), 1)) for side in range(1, longer))
    return [grid for grid in grids if grid != (1, 1)]


def patches_for(model: ViT, grid: Size) -> list[Size]:
    """The model's own first. A larger one costs little more, and keeps more pixels, up to the native size's."""
    if not model.adapter.has_plain_patches:
        return [model.patch]
    most = min(side / (cells * patch) for side, cells, patch in zip(model.size, grid, model.patch, strict=True))
    factors = (min(factor, most) for factor in _PATCH_FACTORS)
    return list(dict.fromkeys((max(int(f * model.patch[0]), 1), max(int(f * model.patch[1]), 1)) for f in factors))


def compute_share(model: ViT, grid: Size, patch: Size) -> float:
    """Only the patch layer's cost depends on the patch."""
    more_pixels = patch[0] * patch[1] / (model.patch[0] * model.patch[1]) - 1
    embedding = 2 * grid[0] * grid[1] * model.adapter.patch_kernel_size * more_pixels
    return (forward_flops(model, _size_of(grid, model.patch)) + embedding) / forward_flops(model, model.size)


def affordable(model: ViT, compute: float | None) -> list[Size]:
    """The grids that may be searched."""
    grids = grids_below(model)
    if not grids:
        raise UserError(f"At {format_size(model.size)} the model has too few patches to be made any cheaper.")
    shares = [compute_share(model, grid, model.patch) for grid in grids]
    if compute is not None and shares[0] > compute:
        raise UserError(f"The smallest grid takes {shares[0]:.3f} of the compute, so --compute must be above that.")
    return [grid for grid, share in zip(grids, shares, strict=True) if compute is None or share <= compute]


def search(exam: Exam, within: float | None, compute: float | None) -> tuple[ResizeSpec, list[Candidate]]:
    """The move to adapt from, and what was tried. With no grid likely to be `within`, it takes the largest."""
    model, tried = exam.teacher, {}

    def candidate(move: ResizeSpec) -> Candidate:
        if move not in tried:
            moved = resize_model(model, move)
            marks, share = exam.mark(moved), compute_share(model, moved.grid_at(move.size), moved.patch)
            tried[move] = Candidate(move.size, moved.patch, share, percent(marks.loss), percent(marks.closeness))
        return tried[move]

    grids = affordable(model, compute)
    # The loss falls as the grid grows, so halving the range finds the smallest that will do.
    low, high = 0, len(grids) - 1
    while within is not None and low < high:
        middle = (low + high) // 2
        if candidate(first_guess(model, _size_of(grids[middle], model.patch))).loss * (1 - _SHARE_WON_BACK) <= within:
            high = middle
        else:
            low = middle + 1
    grid = grids[high]
    calibrated = exam.calibration().choose(_size_of(grid, model.patch))
    patches = [patch for patch in patches_for(model, grid) if compute_share(model, grid, patch) <= (compute or 1)]
    best = max((with_patch(calibrated, model, patch) for patch in patches), key=lambda move: candidate(move).closeness)
    # A calibrated move replaces the first guess at its size.
    by_shape = {(each.size, each.patch): each for each in tried.values()}
    return best, sorted(by_shape.values(), key=lambda each: each.compute)


def _size_of(grid: Size, patch: Size) -> Size:
    return grid[0] * patch[0], grid[1] * patch[1]

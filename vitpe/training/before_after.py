"""What a fine-tune changed, so that it never leaves its user with a worse model."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from vitpe.checkpoints.load import read_source
from vitpe.evaluation.intervals import Outcome, gain
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.results import Row
from vitpe.models.vit import ViT
from vitpe.sizes import format_size
from vitpe.training.trainer import Fit
from vitpe.utils import distributed
from vitpe.utils.atomic import unused_folder
from vitpe.utils.run_folder import BEST, LAST, command, fallback_checkpoint, is_harmful

SELECTED_START = "The score before fine-tuning is too high, since these images chose those weights."


class Before(NamedTuple):
    """The starting weights' score. Format 1 stored no `outcome`."""

    row: Row
    outcome: Outcome | None


def compare_with_start(results: Results, before: Before, fit: Fit, folder: Path, is_kept: bool) -> bool:
    """Fill in `before` and `change`, and say them just before the next step. Return whether the fine-tune did harm."""
    start, end = before.row, results.native
    results.before = start
    results.change = gain(results.native_outcome, before.outcome or {})
    measure = "mAP" if end.map is not None else "Top-1"
    line = f"{measure} at {format_size(end.size)}: {start.score:.1f}% before fine-tuning, {end.score:.1f}% after"
    if results.change is not None:
        line += f". That is {results.change} points, {'a clear change' if results.change.clear else 'within the noise'}"
    *advice, step = results.recommendation
    if results.change is None or not is_harmful(results.change.points, results.change.high):
        results.recommendation = [*advice, f"{line}.", step]
        return False
    if not results.change.clear:
        line += ", but a large fall"
    file = fallback_checkpoint(folder).name
    weights = (
        f"the better weights of step {fit.best_step:,}" if fit.best_step and file == BEST else "the starting weights"
    )
    if not is_kept:
        results.recommendation = [f"{line}. So the model that is returned has {weights}."]
    else:
        results.recommendation = [
            f"{line}. So {folder} now stands for {weights}, in {file}. The scores above are those of {LAST}.",
            f"Next: {command('export', folder, '--out', unused_folder(f'{folder.name}_{format_size(end.size)}'))}",
        ]
    return True


def restore_fallback(model: ViT, folder: Path) -> None:
    """Give the model the weights that the folder of a harmful fine-tune stands for."""

    def read() -> tuple[dict[str, Tensor], bool]:
        best = read_source(fallback_checkpoint(folder)).model
        return best.state_dict(), best.provenance.selected

    state, selected = distributed.run_on_rank_zero(read)
    model.load_state_dict(state)
    model.provenance = replace(model.provenance, scores=(), selected=selected)

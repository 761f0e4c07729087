"""What a fine-tune changed, so that it never leaves its user worse off unawares."""

import shlex
from pathlib import Path
from typing import NamedTuple

from vitpe.report.results import Results
from vitpe.sizes import format_size
from vitpe.training.trainer import Fit
from vitpe.transfer.results import Row
from vitpe.transfer.scores import Outcome, gain


class Before(NamedTuple):
    """The starting weights' score. Format 1 stored no `outcome`."""

    row: Row
    outcome: Outcome | None


def compare_with_start(results: Results, before: Before, fit: Fit, best: Path | None) -> None:
    """Fills in `before` and `change`, and says them just before the next step, which it may replace."""
    start, end = before.row, results.native
    results.before, results.change = start, gain(results.native_outcome, before.outcome or {})
    measure = "mAP" if end.map is not None else "Top-1"
    line = f"{measure} at {format_size(end.size)}: {start.score:.1f}% before fine-tuning, {end.score:.1f}% after"
    if results.change is not None:
        line += f". That is {results.change} points, {'a clear change' if results.change.clear else 'within the noise'}"
    *advice, step = results.recommendation
    if end.score >= start.score:
        results.recommendation = [*advice, f"{line}.", step]
        return
    line = f"Warning: the score fell. {line}."
    if best is not None and fit.best_step is not None and fit.best_step < fit.steps:
        weights = f"the better weights of step {fit.best_step:,}" if fit.best_step else "the starting weights"
        line += f" {best} holds {weights}."
        step = f"Next: {shlex.join(['vitpe', 'eval', str(best), str(best.parent), '--sizes', format_size(end.size)])}"
    results.recommendation = [*advice, line, step]

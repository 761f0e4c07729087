"""Which row of a sweep to use at each size. The advice, the tables, the plots and the maps all ask here.

A row is preferred only if its lead stands after allowing for every comparison in the sweep. So all the claims together
are wrong at most one time in twenty, although each picks the best of many rows.
"""

import math
from typing import Literal

from vitpe.evaluation.intervals import critical_z, z_score
from vitpe.evaluation.results import Difference, Row, SweepResults, has_native_cost
from vitpe.sizes import Size, sort_by_area

# Losing no more than this many points counts as holding the native score.
TOLERANCE = 2.0
# Beyond this many times the images, the estimate of how many would settle a verdict is mostly noise.
_MAX_IMAGES_MULTIPLE = 100
# A score that is this share of the way from chance to 100 is no guessing, however few the images. It is Cohen's kappa.
_MIN_KAPPA = 0.25

# Whether a row is within the tolerance of the native score.
Verdict = Literal["holds", "loses", "unclear"]
_VERDICTS_BEST_FIRST = ("holds", "unclear", "loses")


def choose_rows(results: SweepResults, source: str | None = None) -> dict[Size, Row]:
    """Return the row to use at each size, smallest size first.

    Args:
        results: The sweep.
        source: Choose among this source's methods. By default, among the choices of all the sources.
    """
    test = SignificanceTest(results)
    chosen = {}
    for size, rows in candidates_by_size(results, source).items():
        sources = dict.fromkeys(row.source for row in rows)
        finalists = [_pick_row([row for row in rows if row.source == name], test) for name in sources]
        chosen[size] = _pick_row(finalists, test)
    return chosen


def candidates_by_size(results: SweepResults, source: str | None = None) -> dict[Size, list[Row]]:
    """Return the rows that could be chosen at each size, smallest size first. Each list starts with its baseline."""
    if source is None:
        # Without labels, a source whose outputs mean other things cannot be compared with the first.
        rows = [row for row in results.rows if row.source == results.native.source or row.versus_reference]
    else:
        rows = [row for row in results.rows if row.source == source]
    candidates = {}
    for size in sort_by_area(row.size for row in rows):
        at_size = [row for row in rows if row.size == size]
        # `patch` and `rescale` cost the native compute, so they are the answer only where nothing else was tried.
        candidates[size] = [row for row in at_size if not has_native_cost(row)] or at_size
    return candidates


def is_near_chance(row: Row, chance: float | None) -> bool:
    """Return whether a row scores so little that mere guessing might count as holding its score."""
    if chance is None or row.interval is None:
        return False
    return row.interval[0] - TOLERANCE <= chance and row.score < chance + _MIN_KAPPA * (100 - chance)


class SignificanceTest:
    """A two-sided test of a sweep's differences, with Bonferroni's correction for the number of them."""

    def __init__(self, results: SweepResults) -> None:
        self.native = results.native
        num_comparisons = sum(bool(row.versus_reference) + bool(row.versus_baseline) for row in results.rows)
        self.critical_z = critical_z(num_comparisons)

    def sign(self, difference: Difference | None, margin: float = 0.0) -> int:
        """Return 1 if a difference is significantly above `margin` points, -1 if significantly below, and else 0."""
        if difference is None:
            return 0
        z = z_score(difference, self.native.n, margin)
        if z > self.critical_z:
            return 1
        if z < -self.critical_z:
            return -1
        return 0

    def verdict(self, row: Row) -> Verdict:
        """Return whether a row stays within the tolerance of the native score."""
        if row.versus_reference is None:
            return "holds" if row.source == self.native.source else "unclear"
        sign = self.sign(row.versus_reference, margin=-TOLERANCE)
        if sign > 0:
            return "holds"
        if sign < 0:
            return "loses"
        return "unclear"

    def images_needed(self, row: Row) -> int | None:
        """Estimate how many images would settle a row's verdict, if its difference stays as it is.

        Returns:
            The number, rounded up to two digits. None if the row is too near the tolerance for any likely number.
        """
        if row.versus_reference is None:
            return None
        z = abs(z_score(row.versus_reference, row.n, margin=-TOLERANCE))
        # A z-score grows with the square root of the number of images.
        if z * math.sqrt(_MAX_IMAGES_MULTIPLE) < self.critical_z:
            return None
        num_images = row.n * (self.critical_z / z) ** 2
        step = 10 ** max(int(math.log10(num_images)) - 1, 0)
        return math.ceil(num_images / step) * step


def _pick_row(rows: list[Row], test: SignificanceTest) -> Row:
    """Pick among the rows with the best verdict. The first row wins unless the baseline is clearly beaten."""
    best_verdict = min((test.verdict(row) for row in rows), key=_VERDICTS_BEST_FIRST.index)
    contenders = [row for row in rows if test.verdict(row) == best_verdict]
    above_baseline = [row for row in contenders if test.sign(row.versus_baseline) > 0]
    if above_baseline:
        return max(above_baseline, key=lambda row: row.score)
    if contenders[0] is rows[0]:
        return rows[0]
    return max(contenders, key=lambda row: row.score)

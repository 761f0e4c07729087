"""A sweep's answer in plain words: which size, by which method, and whether to train.

A claim is made only if it stands after allowing for every comparison in the sweep. So all of them together are wrong at
most one time in twenty, although the advice picks the best of many rows.
"""

import math
from statistics import NormalDist
from typing import Literal, NamedTuple

from vitpe.evaluation.intervals import evidence
from vitpe.evaluation.results import NATIVE_COST_METHODS, Difference, Row, SweepResults
from vitpe.sizes import Size, format_grid, format_size

# Losing no more than this many points counts as holding the native score.
TOLERANCE = 2.0
RISK = 0.05
# Beyond this many times the images, the estimate of how many would do is mostly noise.
_MOST_MULTIPLE = 100
Verdict = Literal["holds", "loses", "unclear"]


class Advice(NamedTuple):
    """`row` is what the next step is about: the row to use if it `holds`, to settle if `unclear`, else to train."""

    lines: list[str]
    verdict: Verdict
    row: Row
    images_needed: int | None = None


class Judge:
    def __init__(self, results: SweepResults) -> None:
        self.native = results.native
        tests = sum(bool(row.versus_reference) + bool(row.versus_baseline) for row in results.rows)
        self.bar = NormalDist().inv_cdf(1 - RISK / 2 / max(tests, 1))

    def side(self, difference: Difference | None, points: float = 0.0) -> int:
        """1 if it is clearly above that many points, -1 if clearly below, else 0."""
        found = 0.0 if difference is None else evidence(difference, self.native.n, points)
        return (found > self.bar) - (found < -self.bar)

    def verdict(self, row: Row) -> Verdict:
        if row.versus_reference is None:
            return "holds" if row.source == self.native.source else "unclear"
        verdicts: dict[int, Verdict] = {1: "holds", 0: "unclear", -1: "loses"}
        return verdicts[self.side(row.versus_reference, -TOLERANCE)]

    def images_needed(self, row: Row) -> int | None:
        """If the difference stays as it is. None if it is too near the tolerance for any likely number to tell."""
        found = abs(evidence(row.versus_reference, row.n, -TOLERANCE)) if row.versus_reference else 0
        if found * math.sqrt(_MOST_MULTIPLE) < self.bar:
            return None
        needed = row.n * (self.bar / found) ** 2
        step = 10 ** max(int(math.log10(needed)) - 1, 0)
        return math.ceil(needed / step) * step


def recommend(results: SweepResults) -> Advice:
    native, judge = results.native, Judge(results)
    several = len({row.source for row in results.rows}) > 1
    # Without labels, a source whose outputs mean other things cannot be set beside the first.
    rows = [row for row in results.rows if row.source == native.source or row.versus_reference]
    by_size: dict[Size, list[Row]] = {}
    for row in sorted(rows, key=lambda row: math.prod(row.size)):
        by_size.setdefault(row.size, []).append(row)

    def named(row: Row) -> str:
        return f"{row.source} by {row.method}" if several else row.method

    lines, picks = [], []
    for size, own in by_size.items():
        # `patch` and `rescale` cost the native compute, so they are the answer only where nothing else was tried.
        own = [row for row in own if row.method not in NATIVE_COST_METHODS] or own
        picks.append(best := _pick(own, judge))
        if size == native.size and not several:
            continue
        line = f"At {format_size(size)}, use {named(best)}: {best.score:.1f}% {native.measure}"
        if best.versus_baseline and judge.side(best.versus_baseline) > 0:
            line += f", {best.versus_baseline.points:.1f} points above {named(own[0])}"
        if best.method == "auto" and best.settings:
            line += f" (export with {' '.join(export_flags(best))})"
        lines.append(f"{line}. {_against_native(best, judge)}")
    lines += _between_sources(results, judge)

    cheaper = [row for row in picks if row.gflops < native.gflops]
    score = f"{native.score:.1f}% {native.measure}"
    if holding := [row for row in cheaper if judge.verdict(row) == "holds"]:
        row = min(holding, key=lambda row: row.gflops)
        headline = (
            f"Run at {format_size(row.size)} with {named(row)}: within {TOLERANCE:g} points of the native {score} at "
            f"{format_size(native.size)}, for {row.gflops / native.gflops:.0%} of the compute."
        )
        return Advice([headline, *lines], "holds", row)
    headline = f"The native size, {format_size(native.size)}, scores {score}."
    if unclear := [row for row in cheaper if judge.verdict(row) == "unclear"]:
        row = max(unclear, key=lambda row: row.score)
        headline += f" {native.n:,} images are too few to tell whether {format_size(row.size)} "
        headline += f"comes within {TOLERANCE:g} points."
        return Advice([headline, *lines], "unclear", row, judge.images_needed(row))
    if cheaper:
        headline += f" Every cheaper row loses more than {TOLERANCE:g} points."
        return Advice([headline, *lines], "loses", max(cheaper, key=lambda row: row.score))
    return Advice([headline, *lines], "holds", native)


def export_settings(row: Row) -> dict[str, str | float]:
    """Return the arguments of `export` that give the model which this row scored."""
    if row.method != "auto" or not row.settings:
        return {"size": format_size(row.size), "method": row.method}
    # Without images, export's own auto may choose otherwise.
    return {
        "size": format_size(row.size),
        "span": format_grid(row.settings["span"]),
        "temperature": row.settings["temperature"],
        "method": row.settings["method"],
    }


def export_flags(row: Row) -> list[str]:
    return [word for key, value in export_settings(row).items() for word in (f"--{key}", str(value))]


def _pick(rows: list[Row], judge: Judge) -> Row:
    """Of those with the best verdict, the first, unless another is ahead of it by more than the noise."""
    order = ("holds", "unclear", "loses")
    best = min((judge.verdict(row) for row in rows), key=order.index)
    fitting = [row for row in rows if judge.verdict(row) == best]
    ahead = [row for row in fitting if judge.side(row.versus_baseline) > 0]
    return max(ahead or (rows[:1] if rows[0] is fitting[0] else fitting), key=lambda row: row.score)


def _against_native(row: Row, judge: Judge) -> str:
    verdict = judge.verdict(row)
    if verdict == "holds":
        return "No training is needed."
    line = f"Against the native size, that is {row.versus_reference} points"
    if verdict == "loses":
        return f"{line}; adapt or finetune can narrow the gap."
    needed = judge.images_needed(row)
    more = f"about {needed:,} would" if needed else "so near the line, more would hardly help"
    # Its own interval may seem to settle the question, and the line would seem to contradict it.
    own = row.versus_reference
    allowing = "Allowing for the number of rows compared, " if own and not own.low <= -TOLERANCE <= own.high else ""
    return f"{line}. {allowing}{row.n:,} images are too few to tell whether it loses more than {TOLERANCE:g}; {more}."


def _between_sources(results: SweepResults, judge: Judge) -> list[str]:
    """Each other source against the first, at each size, by the first method."""
    firsts: dict[tuple[Size, str], Row] = {}
    for row in sorted(results.rows, key=lambda row: row.method in NATIVE_COST_METHODS):
        firsts.setdefault((row.size, row.source), row)
    lines, reference = [], results.native.source
    for source in dict.fromkeys(row.source for row in results.rows if row.source != reference):
        own = [
            row
            for (size, name), row in firsts.items()
            if name == source and (size, reference) in firsts and row.versus_baseline
        ]
        words = {1: "is better than", -1: "is worse than", 0: "cannot be told apart from"}
        for side, relation in words.items():
            if found := [
                f"{format_size(row.size)}: {row.versus_baseline}"
                for row in own
                if judge.side(row.versus_baseline) == side
            ]:
                # An interval of its own may leave out zero, and the line would seem to contradict it.
                allowing = "" if side else ", allowing for the number of rows compared"
                lines.append(f"{source} {relation} {reference} at {', and at '.join(found)}{allowing}.")
    return lines

"""A sweep's answer in plain words: which size, by which method, and whether to train."""

from vitpe.sizes import Size, format_grid, format_size
from vitpe.transfer.results import NATIVE_COST_METHODS, Row, SweepResults

# Losing no more than this many points counts as holding the native score.
TOLERANCE = 2.0


def recommend(results: SweepResults) -> list[str]:
    native = results.native
    unit = native.measure
    several = len({row.source for row in results.rows}) > 1
    by_size: dict[Size, list[Row]] = {}
    for row in sorted(results.rows, key=lambda row: row.size[0] * row.size[1]):
        by_size.setdefault(row.size, []).append(row)

    def named(row: Row) -> str:
        return f"{row.source} by {row.method}" if several else row.method

    lines, holding = [], []
    for size, rows in by_size.items():
        # `patch` and `rescale` cost the native compute, so they are the answer only where nothing else was tried.
        rows = [row for row in rows if row.method not in NATIVE_COST_METHODS] or rows
        if size == native.size and not several:
            continue
        # A method replaces the first only when it is ahead by more than the noise, on the same images.
        ahead = [row for row in rows if row.versus_baseline and row.versus_baseline.low > 0]
        best = max(ahead or rows[:1], key=lambda row: row.score)
        lost = native.score - best.score
        line = f"At {format_size(size)}, use {named(best)}: {best.score:.1f}% {unit}"
        if ahead and best.versus_baseline:
            line += f", {best.versus_baseline.points:.1f} points above {named(rows[0])}"
        if best.method == "auto" and best.settings:
            # Without images, export's own auto follows the rule, and may choose otherwise.
            span, temperature, kernel = (best.settings[key] for key in ("span", "temperature", "method"))
            flags = f"--size {format_size(size)} --span {format_grid(span)} --temperature {temperature:g}"
            line += f" (export with {flags} --method {kernel})"
        if lost <= TOLERANCE:
            holding.append(best)
            lines.append(f"{line}. No training is needed.")
        elif best.versus_native is None or not best.versus_native.clear:
            lines.append(f"{line}. That is {lost:.1f} below the native size, but {best.n} images are too few to tell.")
        else:
            lines.append(f"{line}. That is {lost:.1f} below the native size; adapt or finetune can narrow the gap.")

    cheapest = min(holding, key=lambda row: row.gflops, default=native)
    if cheapest.gflops < native.gflops:
        headline = (
            f"Run at {format_size(cheapest.size)} with {named(cheapest)}: within {TOLERANCE:g} points of the native "
            f"{native.score:.1f}% {unit} at {format_size(native.size)}, for {cheapest.gflops / native.gflops:.0%} "
            "of the compute."
        )
    else:
        headline = f"The native size, {format_size(native.size)}, scores {native.score:.1f}% {unit}."
        if any(row.gflops < native.gflops for row in results.rows):
            headline += f" No cheaper row comes within {TOLERANCE:g} points of it."
    return [headline, *lines]

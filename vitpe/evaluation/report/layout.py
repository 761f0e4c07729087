"""How rows are grouped and worded, the same in the terminal, the plots and the page."""

from vitpe.choices import METHOD_DESCRIPTIONS
from vitpe.evaluation.results import NATIVE_COST_METHODS, Difference, Row, SweepResults
from vitpe.sizes import Size, by_area, format_grid


def series(results: SweepResults) -> dict[str, dict[Size, Row]]:
    """Rows by method, or by source and method if there are several sources."""
    several = len({row.source for row in results.rows}) > 1
    grouped: dict[str, dict[Size, Row]] = {}
    for row in results.rows:
        grouped.setdefault(f"{row.source}, {row.method}" if several else row.method, {})[row.size] = row
    return grouped


def sources(results: SweepResults) -> list[str]:
    return list(dict.fromkeys(row.source for row in results.rows))


def best_by_size(results: SweepResults, source: str | None = None) -> dict[Size, Row]:
    """The best row at each size, of those that save or spend what the size does. By default, the first source's."""
    own = [
        row
        for row in results.rows
        if row.source == (source or results.native.source) and row.method not in NATIVE_COST_METHODS
    ]
    return {
        size: max((row for row in own if row.size == size), key=lambda row: row.score)
        for size in by_area(row.size for row in own)
    }


def methods(results: SweepResults) -> dict[str, str]:
    """Those of the sweep, each with what it does."""
    return {row.method: METHOD_DESCRIPTIONS[row.method] for row in results.rows}


def sizes(results: SweepResults) -> list[Size]:
    return by_area(row.size for row in results.rows)


def measure(results: SweepResults) -> str:
    names = {"head": "Top-1 accuracy", "knn": "k-NN top-1 accuracy", "agreement": "Agreement with the native model"}
    if results.native.map is not None:
        names |= {"head": "Mean average precision", "knn": "k-NN mean average precision"}
    return " and ".join(dict.fromkeys(names[row.scored_by] for row in results.rows)) + " (%)"


def is_unbalanced(results: SweepResults) -> bool:
    """With classes of equal size, balanced accuracy is top-1 again."""
    return any(abs(row.balanced_top1 - row.score) > 0.05 for row in results.rows if row.balanced_top1 is not None)


def shows_patches(results: SweepResults) -> bool:
    """A model whose features are scored is run above its size for its patch features."""
    native = results.native
    return any(
        row.patch_agreement is not None and row.tokens > native.tokens and row.scored_by != "head"
        for row in results.rows
    )


def shows_top5(results: SweepResults) -> bool:
    """Among five classes or fewer, every answer is in the first five."""
    return results.native.top5 is not None and (results.classes is None or results.classes > 5)


def scope(results: SweepResults) -> str:
    count = results.native.n
    images = f"{count:,} images" if count == results.images else f"{count:,} of {results.images:,} images"
    return f"{images} of '{results.split}'" + (" (partial: the sweep was interrupted)" if results.partial else "")


def difference(value: Difference | None) -> str:
    return "" if value is None else str(value)


def settings(row: Row) -> str:
    return ", ".join(
        f"{key} {format_grid(value) if isinstance(value, list) else value}" for key, value in row.settings.items()
    )

"""A table's profile as text. The terminal and report.html show the same verdict and findings."""

from rich.padding import Padding
from rich.table import Table

from vitpe.analysis.profile import TableProfile
from vitpe.errors import first_few
from vitpe.sizes import format_grid
from vitpe.utils.console import show, stdout

RESAMPLING_COLUMNS = ("method", "norm kept", "neighbours", "there and back")

# Above this mean cosine between rows, they count as all the same.
_MAX_DISTINCT_SIMILARITY = 0.9999
# Smoothness is how far the neighbours' cosine lies on the way from that of any two rows to 1.
_SMOOTH_THRESHOLD = 0.5
_PARTLY_ORDERED_THRESHOLD = 0.15


def print_profile(profile: TableProfile) -> None:
    """Print a table's verdict, its findings, and the effect of each resampling method."""
    show(f"{profile.name}. {' '.join(verdict(profile))}")
    findings_grid = Table.grid(padding=(0, 2))
    for label, finding in findings(profile).items():
        findings_grid.add_row(label, finding)
    stdout.print(Padding.indent(findings_grid, 2))

    if profile.resampled_grid:
        show(f"\n  Resampled to {format_grid(profile.resampled_grid)}; the last two columns are mean cosines:")
        methods_grid = Table(*RESAMPLING_COLUMNS, box=None, pad_edge=False)
        for column in methods_grid.columns[1:]:
            column.justify = "right"
        for row in resampling_rows(profile):
            methods_grid.add_row(*row)
        stdout.print(Padding.indent(methods_grid, 2))
    show("")


def verdict(profile: TableProfile) -> list[str]:
    """Return sentences that say whether the table is smooth enough to interpolate, and what else stands out."""
    if (
        profile.neighbour_similarity is None
        or profile.mean_similarity is None
        or profile.mean_similarity > _MAX_DISTINCT_SIMILARITY
    ):
        return ["The table has one row, or all its rows are the same, so it tells the model nothing about position."]
    smoothness = (profile.neighbour_similarity - profile.mean_similarity) / (1 - profile.mean_similarity)
    sentences = [_describe_smoothness(smoothness)]

    num_rows = len(profile.norms)
    num_untrained = len(profile.untrained_positions)
    if profile.learned and num_untrained == num_rows:
        sentences.append("Every row still looks like its start, so training has hardly changed it.")
    elif profile.learned and num_untrained:
        sentences.append(f"{num_untrained:,} of its {num_rows:,} rows still look like their start.")

    if profile.is_sequence:
        sentences.append("For a longer text, that is not enough: test the model at the new length.")
    else:
        sentences.append("A smooth table does not promise the same accuracy at another size. vitpe eval measures that.")
    return sentences


def _describe_smoothness(smoothness: float) -> str:
    if smoothness >= _SMOOTH_THRESHOLD:
        return "The table is smooth: neighbouring rows are much alike, so interpolating between them makes sense."
    if smoothness >= _PARTLY_ORDERED_THRESHOLD:
        return "The table is partly ordered: neighbouring rows are somewhat alike, so interpolation blurs some of it."
    return "The table has no order: neighbouring rows are no more alike than any two, so interpolation loses it."


def findings(profile: TableProfile) -> dict[str, str]:
    """Return the main statistics as phrases, by label."""
    layout = f"{profile.grid[0]:,} positions" if profile.is_sequence else f"{format_grid(profile.grid)} patches"
    prefix_rows = "1 prefix row" if profile.prefix_rows == 1 else f"{profile.prefix_rows} prefix rows"
    if profile.learned:
        share = f"{profile.parameter_fraction:.2%} of {profile.model_parameters:,}"
        parameters = f"{profile.parameters:,}, which is {share}"
    else:
        parameters = "none: the table is fixed"
    scale = f"root mean square {profile.rms:.3g}"
    if profile.scale_against_tokens:
        scale += f", {profile.scale_against_tokens:.2f} times the embeddings'"

    phrases = {
        "Shape": f"{profile.shape[0]:,} x {profile.shape[1]:,}: {layout}, and {prefix_rows}",
        "Parameters": parameters,
        "Similarity": (
            f"{_format_cosine(profile.neighbour_similarity)} between neighbours, "
            f"{_format_cosine(profile.mean_similarity)} between any two rows"
        ),
        "Components": (
            f"{profile.components_for_90_percent} hold 90% of the variance; effective rank {profile.effective_rank:.1f}"
        ),
        "Low frequencies": (
            f"{profile.low_frequency_share:.0%} of the variance, "
            f"where noise has {profile.low_frequency_share_of_noise:.0%}"
        ),
        "Scale": scale,
        "Rows apart": _format_positions(profile.outlying_positions, profile),
    }
    if profile.learned:
        phrases["Untrained rows"] = _format_positions(profile.untrained_positions, profile)
    return phrases


def resampling_rows(profile: TableProfile) -> list[tuple[str, ...]]:
    """Return each resampling method's effect, as text under `RESAMPLING_COLUMNS`."""
    return [
        (
            effect.method,
            "-" if effect.norm_kept is None else f"{effect.norm_kept:.1%}",
            _format_cosine(effect.neighbour_similarity),
            _format_cosine(effect.round_trip_similarity),
        )
        for effect in profile.resampled
    ]


def _format_cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:z.3f}"


def _format_positions(positions: list[int], profile: TableProfile) -> str:
    """Count sorted positions and name the first few: as ranges in a sequence, or as (row, column) on a grid."""
    if not positions:
        return "none"
    if len(positions) == len(profile.norms):
        return "all"
    if profile.is_sequence:
        names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in _consecutive_runs(positions)]
    else:
        names = [str(divmod(position, profile.grid[1])) for position in positions]
    return f"{len(positions):,}, at {first_few(names)}"


def _consecutive_runs(positions: list[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for position in positions:
        if runs and position == runs[-1][-1] + 1:
            runs[-1].append(position)
        else:
            runs.append([position])
    return runs

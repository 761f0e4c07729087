"""A table's profile in words, the same in the terminal and the page."""

from itertools import groupby

from vitpe.analysis.profile import Profile
from vitpe.errors import first_few
from vitpe.sizes import format_grid
from vitpe.utils.console import show

RESAMPLING_COLUMNS = ("method", "norm kept", "neighbours", "there and back")
_SMOOTH, _ORDERED = 0.5, 0.15


def verdict(profile: Profile) -> list[str]:
    """Whether the table has the order that interpolation needs, and what else stands out."""
    rows, untrained = len(profile.norms), len(profile.untrained_positions)
    if profile.neighbour_similarity is None or profile.mean_similarity is None or profile.mean_similarity > 0.9999:
        return ["The table has one row, or all its rows are the same, so it tells the model nothing about position."]
    # The share of the way from any two rows to identical ones.
    order = (profile.neighbour_similarity - profile.mean_similarity) / (1 - profile.mean_similarity)
    if order >= _SMOOTH:
        lines = ["The table is smooth: neighbouring rows are much alike, so interpolating between them makes sense."]
    elif order >= _ORDERED:
        lines = [
            "The table is partly ordered: neighbouring rows are somewhat alike, so interpolation blurs some of it."
        ]
    else:
        lines = ["The table has no order: neighbouring rows are no more alike than any two, so interpolation loses it."]
    if profile.learned and untrained == rows:
        lines.append("Every row still looks like its start, so training has hardly changed it.")
    elif profile.learned and untrained:
        lines.append(f"{untrained:,} of its {rows:,} rows still look like their start.")
    if len(profile.grid) == 1:
        return [*lines, "For a longer text, that is not enough: test the model at the new length."]
    return [*lines, "A smooth table does not promise the same accuracy at another size. vitpe eval measures that."]


def findings(profile: Profile) -> dict[str, str]:
    layout = f"{format_grid(profile.grid)} patches" if len(profile.grid) == 2 else f"{profile.grid[0]:,} positions"
    prefix = f"{profile.prefix_rows} prefix row{'' if profile.prefix_rows == 1 else 's'}"
    share = f"{profile.parameters:,}, which is {profile.parameter_fraction:.2%} of {profile.model_parameters:,}"
    scale = f", {profile.scale_against_tokens:.2f} times the embeddings'" if profile.scale_against_tokens else ""
    lines = {
        "Shape": f"{profile.shape[0]:,} x {profile.shape[1]:,}: {layout}, and {prefix}",
        "Parameters": share if profile.learned else "none: the table is fixed",
        "Similarity": f"{_cosine(profile.neighbour_similarity)} between neighbours, "
        f"{_cosine(profile.mean_similarity)} between any two rows",
        "Components": f"{profile.components_for_90_percent} hold 90% of the variance; "
        f"effective rank {profile.effective_rank:.1f}",
        "Low frequencies": f"{profile.low_frequency_share:.0%} of the variance, "
        f"where noise has {profile.low_frequency_share_of_noise:.0%}",
        "Scale": f"root mean square {profile.rms:.3g}{scale}",
        "Rows apart": _places(profile.outlying_positions, profile),
    }
    return lines | ({"Untrained rows": _places(profile.untrained_positions, profile)} if profile.learned else {})


def resampling_rows(profile: Profile) -> list[tuple[str, ...]]:
    return [
        (
            effect.method,
            "-" if effect.norm_kept is None else f"{effect.norm_kept:.1%}",
            _cosine(effect.neighbour_similarity),
            _cosine(effect.round_trip_similarity),
        )
        for effect in profile.resampled
    ]


def print_profile(profile: Profile) -> None:
    show(f"{profile.name}. {' '.join(verdict(profile))}")
    for name, finding in findings(profile).items():
        show(f"  {name:<17}{finding}")
    if profile.resampled_grid:
        show(f"\n  Resampled to {format_grid(profile.resampled_grid)}; the last two columns are mean cosines:")
        for method, *cells in (RESAMPLING_COLUMNS, *resampling_rows(profile)):
            show(f"  {method:<12}" + "".join(f"{cell:>16}" for cell in cells))
    show("")


def _cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:z.3f}"


def _places(positions: list[int], profile: Profile) -> str:
    if not positions or len(positions) == len(profile.norms):
        return "all" if positions else "none"
    if len(profile.grid) == 2:
        names = [str(divmod(position, profile.grid[1])) for position in positions]
    else:
        runs = ([item for _, item in run] for _, run in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]))
        names = [f"{run[0]} to {run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return f"{len(positions):,}, at {first_few(names)}"

"""The scores that a run's results.json, or an export's config.json, holds for its weights."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from vitpe.checkpoints.files import read_json
from vitpe.errors import UserError
from vitpe.models.provenance import Score
from vitpe.models.vit import ViT
from vitpe.sizes import parse_size
from vitpe.utils.private_paths import public_name

_MEASURES = {"head": "top-1 accuracy", "knn": "k-NN top-1 accuracy"}


def scores_in(results: Mapping[str, Any], model: ViT) -> tuple[Score, ...]:
    """From the fields of a results.json for this model. Rows with no labels, and those that auto chose, give none."""
    checksum, where = model.checksum(), f"of '{results['split']}' in {public_name(results['dataset'])}"
    scores = []
    for row in (results["native"], *results["rows"]):
        if row["top1"] is not None and row["method"] != "auto":
            value, (low, high) = row.get("map") or row["top1"], row.get("map_interval") or row["top1_interval"]
            measure = "mean average precision" if row.get("map") else _MEASURES[row["scored_by"]]
            words = f"{value:.1f}% {measure} (95% interval {low:.1f} to {high:.1f}) on {row['n']:,} images {where}"
            scores.append(Score(checksum, parse_size(row["size"]), row["method"], words))
    return tuple(scores)


def scores_of_a_run(folder: Path, step: int | None, model: ViT) -> tuple[Score, ...]:
    """None unless its closing sweep was of this step's weights. A damaged results.json does not stop a load."""
    with suppress(UserError, LookupError, TypeError, ValueError):
        results = read_json(folder / "results.json")
        if results["training"]["steps"] == step and not results["partial"]:
            return scores_in(results, model)
    return ()


def own_score(model: ViT, words: str | None) -> tuple[Score, ...]:
    """The score of the model as it is."""
    return (Score(model.checksum(), model.size, model.spec.method, words),) if words else ()

"""From a finished sweep to its answers image by image, its surest mistakes, and maps of a few images."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from vitpe.data.class_map import are_output_numbers, unnamed
from vitpe.data.loading.views import EvalTransform, ViewBatches
from vitpe.data.split import DatasetSplits, Split
from vitpe.evaluation.maps import feature_colours, look
from vitpe.evaluation.predictions import Predictions, TopPredictions
from vitpe.evaluation.report import layout
from vitpe.evaluation.report.pictures import ErrorAnalysis, Panel, attention_picture, picture
from vitpe.evaluation.results import SweepResults
from vitpe.evaluation.sweep import Scored
from vitpe.sizes import Size
from vitpe.utils.private_paths import PrivatePaths

_MISTAKES, _THUMBNAIL = 24, 128
_IMAGES_MAPPED, _SIZES_MAPPED = 3, 5


def close_look(
    results: SweepResults, scored: Sequence[Scored], splits: DatasetSplits, paths: PrivatePaths
) -> ErrorAnalysis:
    native = scored[0]
    assert splits.val is not None
    split = splits.val.take(np.asarray(native.tally.in_order("index")))
    answers = _answers(scored, split, splits.classes) if "guess" in native.tally.batches[0] else None
    wrong = answers.surest_mistakes()[:_MISTAKES].tolist() if answers and split.labelled else []
    # As the model saw it, but with the detail that the file has.
    height, width = (max(round(_THUMBNAIL * side / max(native.row.size)), 1) for side in native.row.size)
    thumbnails = {at: picture(views[0], "JPEG") for at, views in _read(split, wrong, native, [(height, width)])}
    if answers:
        answers = replace(answers, files=list(map(paths.hide, answers.files)))
    maps = {} if results.partial else _maps(results, scored, split)
    maps = {paths.hide(file): panels for file, panels in maps.items()}
    return ErrorAnalysis(paths.hide(split.images.location), answers, thumbnails, maps)


def _answers(scored: Sequence[Scored], split: Split, classes: Sequence[str]) -> Predictions:
    known, words, guesses = list(classes) if split.labelled else [], dict[str, str](), []
    places = {name: index for index, name in enumerate(known)}
    for row, subject, model, tally in scored:
        found, logits = tally.in_order("guess"), tally.in_order("class_scores")
        if found is None:
            continue
        words |= model.spec.descriptions
        if row.scored_by != "knn" and logits is None:
            as_the_data_has_it = {output: index for index, output in enumerate(subject.outputs or ())}
            spelt = list(model.classes)
            if len(spelt) == 1:
                spelt.insert(0, f"not {spelt[0]}")
            lookup = np.zeros(len(spelt), np.int64)
            if are_output_numbers(classes, subject.outputs, spelt):
                # So that one column never mixes the data's numbers with the model's names.
                if tuple(spelt) != unnamed(len(spelt)):
                    words |= {str(output): words.get(name, name) for output, name in enumerate(spelt)}
                spelt = [str(output) for output in range(len(spelt))]
            for output in np.unique(found).tolist():
                own = as_the_data_has_it.get(output)
                lookup[output] = places.setdefault(spelt[output], len(places)) if own is None else own
            found = lookup[found]
        guesses.append(
            TopPredictions(
                row, found, np.asarray(tally.in_order("probability")), None if logits is None else logits > 0
            )
        )
    names = [words[name].partition(",")[0] if name in words else name for name in places]
    files = [split.images.name(index) for index in range(len(split))]
    return Predictions(files, list(places), names, split.labels if split.labelled else None, guesses)


def _maps(results: SweepResults, scored: Sequence[Scored], split: Split) -> dict[str, list[Panel]]:
    native, best = scored[0], layout.best_by_size(results)
    others = [each for each in scored[1:] if best.get(each.row.size) is each.row and each.row.size != native.row.size]
    spread = np.unique(np.linspace(0, len(others) - 1, min(len(others), _SIZES_MAPPED - 1)).round().astype(int))
    shown = [native, *(others[at] for at in spread)]
    # Of different classes where there are any, and the same in every report on this split.
    firsts = np.unique(split.strata(), return_index=True)[1]
    pool = firsts if len(firsts) >= _IMAGES_MAPPED else np.arange(len(split))
    chosen = np.sort(np.random.default_rng(0).permutation(pool)[:_IMAGES_MAPPED]).tolist()
    maps = {}
    for at, views in _read(split, chosen, native, [each.row.size for each in shown]):
        looks = [look(each.model, view) for each, view in zip(shown, views, strict=True)]
        panels = [
            Panel(
                each.row,
                picture(seen.pixels, "JPEG"),
                None if seen.attention is None else attention_picture(seen.attention, seen.pixels),
                picture(255 * feature_colours(seen.features, looks[0].features), "PNG"),
            )
            for each, seen in zip(shown, looks, strict=True)
        ]
        maps[split.images.name(at)] = sorted(panels, key=lambda panel: panel.row.size[0] * panel.row.size[1])
    return maps


def _read(split: Split, indices: list[int], native: Scored, sizes: list[Size]) -> list[tuple[int, list[Tensor]]]:
    """Those that can still be read, each at every size."""
    if not indices:
        return []
    batch = ViewBatches(split, [EvalTransform(size, native.model.preprocessing) for size in sizes], 1)[
        np.array(indices)
    ]
    return [(at, [view[place] for view in batch.views]) for place, at in enumerate(batch.indices.tolist())]

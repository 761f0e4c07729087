"""The sweep that `eval` runs and that closes a run, with its notes and advice."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from vitpe.data.class_map import are_output_numbers, head_outputs
from vitpe.data.config import DataConfig
from vitpe.data.depth import value_warnings
from vitpe.data.leakage import Leak, copies_of_training, groups_in_training, without_leaks
from vitpe.data.readers.dataset import require_labels
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.evaluation.auto import ResizePlanner, calibration_sample
from vitpe.evaluation.error_analysis import close_look
from vitpe.evaluation.metrics import NEIGHBOURS
from vitpe.evaluation.next_step import Context, next_step
from vitpe.evaluation.recommend import recommend
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.seen_images import leaks_of
from vitpe.evaluation.sweep import EvalModel, Sweep
from vitpe.models.resize import NotApplicable
from vitpe.models.vit import ViT
from vitpe.sizes import Size
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware
from vitpe.utils.private_paths import PrivatePaths, common_folder, public_name

HALF_TO_TWICE = (0.5, 0.75, 1.0, 1.5, 2.0)


def score(
    models: dict[str, ViT],
    splits: DatasetSplits,
    config: DataConfig,
    hardware: Hardware,
    sizes: Sequence[Size],
    methods: Sequence[str],
    calibration: Split | None = None,
    *,
    knn: bool = False,
    mask_logits: bool = False,
    closely: bool = True,
    context: Context = Context(),  # noqa: B008 - it is frozen
) -> Results:
    """Sweep the validation split. Methods that cannot reach a size leave its cell empty."""
    assert splits.val is not None
    limited = config.limit_val == len(splits.val)
    if "auto" not in methods:
        calibration = None
    uses_neighbours = splits.val.labelled and (knn or not all(model.spec.classes for model in models.values()))
    val, left_out = without_leaks(splits.val, _leaks(models, splits, calibration, uses_neighbours))
    splits = replace(splits, val=val)
    assert splits.val is not None
    notes = [*splits.notes, *left_out]
    outputs: dict[str, list[int] | None] = dict.fromkeys(models)
    for name, model in models.items():
        if splits.val.labelled and model.spec.classes and not knn:
            outputs[name], assumptions = head_outputs(splits, model.spec)
            notes += assumptions
            if len(splits.classes) < len(model.spec.classes):
                rest = "are masked" if mask_logits else "are not masked (--mask_logits rules them out)"
                notes.append(
                    f"The data has {len(splits.classes)} of the {len(model.spec.classes)} classes of {name}, "
                    f"under their original indices. The other logits {rest}."
                )
    for decoding in dict.fromkeys(model.preprocessing.decoding for model in models.values()):
        notes += value_warnings(splits.val, decoding) if decoding.value_range else []
    if not splits.val.labelled:
        notes.append(
            "The images have no labels, so only agreement is scored. For accuracy, put them in class folders or add "
            f"{Path(splits.val.images.location).name}.txt beside their folder, "
            "with a file name and a class on each line."
        )
    elif None in outputs.values() and splits.train:
        require_labels(splits.train)
        notes.append(
            f"k-NN: the {NEIGHBOURS} nearest of {len(splits.train):,} images of '{splits.train.name}', "
            "at the same size and by the same method."
        )
    if hardware.dtype != torch.float32:
        notes.append(
            "In 16 bits, rounding depends on the batch size, which follows from the sizes that are scored together. "
            "So a few images may change class between sweeps. --precision 32-true avoids that."
        )
    if "auto" in methods:
        notes.append(f"auto calibrated on '{calibration.name}'." if calibration else "auto chose without images.")

    subjects = []
    for name, model in models.items():
        mover, cells, refusal = ResizePlanner(model.to(hardware.device).eval(), hardware, calibration), {}, None
        for size in dict.fromkeys(sizes):
            for method in methods:
                try:
                    cells[size, method] = mover.plan(size, method)
                except NotApplicable as error:
                    refusal = error
        if refusal and not cells:
            raise refusal
        subjects.append(EvalModel(name, model, cells, outputs[name], bool(model.spec.classes) and not knn))
    sweep = Sweep(subjects, config, hardware, mask_logits)
    results = Results(**vars(sweep.run(splits.val, splits.train)))
    results.dataset = public_name(results.dataset)
    results.paths = _private_paths(
        splits, config, [*context.sources.values(), *(each.provenance.name for each in models.values())]
    )
    results.notes = list(dict.fromkeys(notes))
    if not config.labels_as_written:
        _require_better_than_chance(results, splits, subjects[0])
    advice = recommend(results)
    last = next_step(advice, results, models[advice.row.source], context, limited, len(splits.train or splits.val))
    results.recommendation, results.native_outcome = [*advice.lines, last], sweep.native_outcome()
    by_head = results.native.scored_by == "head" and not mask_logits
    results.classes = subjects[0].model.num_classes if by_head else len(splits.classes) or None
    if closely and distributed.rank() == 0:
        results.close_look = close_look(results, sweep.scored(results), splits, results.paths)
    return results


def _private_paths(splits: DatasetSplits, config: DataConfig, sources: list[str]) -> PrivatePaths:
    places = [splits.location, *(split.images.location for split in (splits.train, splits.val) if split)]
    others = [value for value in vars(config).values() if isinstance(value, str) and value != config.dataset]
    return PrivatePaths([*common_folder(places), *others, *sources])


def _leaks(
    models: dict[str, ViT], splits: DatasetSplits, calibration: Split | None, uses_neighbours: bool
) -> list[Leak]:
    """Return the leaks of all the models together, so that they are compared on the same images."""
    leaks = [leak for name, model in models.items() for leak in leaks_of(name, model)]
    leaks += groups_in_training(splits, [model.provenance.images for model in models.values()], uses_neighbours)
    if uses_neighbours and splits.train:
        leaks.append(copies_of_training(splits))
    if calibration:
        hint = "Name other images with --calibration, or add --calibration none."
        leaks.append(Leak(calibration_sample(calibration).hashes(), "auto calibrates on", hint))
    return leaks


def _require_better_than_chance(results: Results, splits: DatasetSplits, subject: EvalModel) -> None:
    """Stop if labels that were taken as the indices of a trained model's outputs seem to be in another order."""
    model, top1 = subject.model, results.native.top1
    if not (splits.indexed and model.provenance.trained) or splits.multi_label or top1 is None:
        return
    if are_output_numbers(splits.classes, subject.outputs, model.classes) and top1 <= 100 / len(splits.classes) + 5:
        raise UserError(
            "The labels are numbers, and taken as the model's output indices, from 0, they score no better than "
            "chance. ImageNet's development kit, for one, numbers its classes differently. Write the classes' names, "
            "or if the numbers are right, add --data.labels_as_written true."
        )

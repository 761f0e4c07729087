"""`vitpe.evaluate`: which size can a model run at, by which method, and does it need fine-tuning?

`evaluate` opens the models and the data. `score_models` does the scoring, and also closes every training run.
"""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vitpe.checkpoints.load import ModelLike, open_source
from vitpe.checkpoints.source import Source
from vitpe.choices import ALL_METHODS, PROBE_METHOD, check_methods
from vitpe.config.resolve import resolve_data
from vitpe.data.classes import are_output_indices, match_classes_to_outputs
from vitpe.data.config import PREPROCESSING_KEYS, DataConfig
from vitpe.data.in_memory import is_in_memory
from vitpe.data.leakage import without_leaks
from vitpe.data.readers.dataset import data_settings, require_labels
from vitpe.data.split import DatasetSplits, Split
from vitpe.data.value_range import value_warnings
from vitpe.errors import UserError
from vitpe.evaluation.auto import MIN_CALIBRATION_IMAGES, ResizePlanner, read_calibration_images
from vitpe.evaluation.error_analysis import analyze_errors
from vitpe.evaluation.metrics import NUM_NEIGHBORS
from vitpe.evaluation.recommend import CommandContext, recommend, suggest_next_step
from vitpe.evaluation.report.results import RESULT_FILES, Results
from vitpe.evaluation.results import NATIVE_COST_METHODS
from vitpe.evaluation.seen_images import find_leaks, read_eval_splits
from vitpe.evaluation.sweep import EvalModel, Sweep
from vitpe.models.resize import MethodNotApplicable, ResizeSpec, plan_resize
from vitpe.models.vit import ViT
from vitpe.sizes import Size, SizeLike, format_size, parse_size, scaled_sizes
from vitpe.utils import distributed
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.hardware import Hardware, choose_hardware, launch
from vitpe.utils.private_paths import PathRedactor, common_folder, public_name, shareable_name
from vitpe.utils.run_folder import LAST, lock_dir
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)

# The sizes of a sweep that names none, as multiples of the native size.
DEFAULT_SWEEP_SCALES = (0.5, 0.75, 1.0, 1.5, 2.0)
# A top-1 within this many points of chance counts as chance.
_CHANCE_MARGIN = 5


@restore_global_state()
def evaluate(
    model: ModelLike | Sequence[ModelLike],
    data: Any = None,
    *,
    sizes: Sequence[SizeLike] = (),
    methods: Sequence[str] = (),
    out: str | os.PathLike[str] | None = None,
    calibration: Any = None,
    knn: bool = False,
    mask_logits: bool = False,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
    devices: int | None = None,
    num_nodes: int = 1,
) -> Results:
    """Score a model across sizes and methods, as `vitpe eval` does. The model is left as it was.

    Args:
        model: A model or a SOURCE, or a list of them, of which the first is the reference for the rest.
        data: A datamodule, a folder, a dataset's name, a `Dataset`, a mapping of splits to those, or `data` settings.
            By default, what the model was trained with. Its validation split is scored, without the images that the
            model learned from or was chosen by.
        sizes: By default, half to twice the native size.
        methods: By default, the model's own convention, crop, auto and rescale.
        out: A folder to save the results in.
        calibration: Images on which auto chooses its settings. By default, the training split.
        knn: Score by nearest neighbours even if the model has a head.
        mask_logits: Rule out the outputs for classes that the data lacks.
        native_size: The resolution that the model was trained at. By default, the one that its source states.
        architecture: The `name`, `args` and `grid` of a file of weights that does not describe itself.
        device: auto, cpu, cuda, cuda:N or mps.
        precision: auto, bf16-mixed, 16-mixed or 32-true.
        devices: Share the images among this many devices on each node. As in Lightning, each runs your script again.
        num_nodes: Machines, for a job that SLURM starts.
    """
    methods = _parse_methods(methods)
    sweep_sizes = _parse_sizes(sizes)
    data_overrides = data_settings(data)
    hardware = choose_hardware(device, precision)
    if devices is not None:
        hardware = launch(hardware, devices, num_nodes)

    output_lock = nullcontext() if out is None else lock_dir(out, RESULT_FILES)
    with output_lock as folder:
        sources = _open_sources(model, architecture, data_overrides, native_size)
        models = [source.model for source in sources.values()]
        sweep_sizes = sweep_sizes or _default_sizes(models)
        methods = methods or [models[0].spec.method, "crop", "auto", "rescale"]
        _check_sizes(models, sweep_sizes, methods)

        config = resolve_data([source.model.provenance for source in sources.values()], data_overrides)
        splits = read_eval_splits(models, config, data_overrides, knn)
        calibration_images = _choose_calibration_images(calibration, splits, config)

        hardware = hardware.with_auto_precision(*models)
        logger.info(f"Running on {hardware.description}.")
        results = score_models(
            {name: source.model for name, source in sources.items()},
            splits,
            config,
            hardware,
            sizes=sweep_sizes,
            methods=methods,
            calibration=calibration_images,
            knn=knn,
            mask_logits=mask_logits,
            context=_command_context(sources, architecture, data_overrides, native_size),
        )
        if folder is not None:
            _write_results(results, folder)
    return results


def score_models(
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
    error_analysis: bool = True,
    context: CommandContext = CommandContext(),  # noqa: B008 - it is frozen
    probes: Mapping[Size, ViT] | None = None,
) -> Results:
    """Score models on the validation split at every size by every method, and add the notes and the advice.

    Args:
        models: The models, by their names in the results. The first is the reference for the rest. Each is put on
            the device and in eval mode.
        splits: The data. `val` is scored, without the images that would flatter a model. k-NN searches `train`.
        config: The settings that the data was read with.
        hardware: The device and precision to run at.
        sizes: The image sizes.
        methods: The resizing methods. One that cannot reach a size gets no row there.
        calibration: Images on which `auto` chooses its settings.
        knn: Score by nearest neighbours even if a model has a head.
        mask_logits: Rule out the outputs for classes that the data lacks.
        error_analysis: Add the error analysis: each image's predictions, the surest mistakes, and maps of a few images.
        context: What the suggested next command has to repeat.
        probes: For each size but the native one, a model of that native size whose own head was fitted to the same
            images and classes as that of the one model in `models`. They score the sizes, and `methods` is ignored.
    """
    assert splits.val is not None
    if probes is not None:
        assert len(models) == 1
        methods = [PROBE_METHOD]
    if is_in_memory(config.dataset):
        # No command can open that data.
        context = replace(context, in_memory=list(models))
    is_val_limited = config.limit_val == len(splits.val)
    if "auto" not in methods:
        calibration = None
    uses_knn = splits.val.has_labels and (knn or not all(model.spec.classes for model in models.values()))

    leaks = find_leaks(models, splits, calibration, uses_knn)
    val, leak_notes = without_leaks(splits.val, leaks)
    splits = replace(splits, val=val)
    notes = [*splits.notes, *leak_notes]

    output_indices = {}
    for name, model in models.items():
        if val.has_labels and model.spec.classes and not knn:
            output_indices[name], class_notes = _match_classes(name, model, splits, mask_logits)
            notes += class_notes
    notes += _data_notes(list(models.values()), val)
    if uses_knn and splits.train:
        require_labels(splits.train)
        notes.append(_knn_note(splits.train))
    notes += _method_notes(methods, calibration, hardware)

    eval_models = []
    for name, model in models.items():
        model.to(hardware.device).eval()
        if probes is None:
            probe_by_size = {}
            resizes = _plan_resizes(ResizePlanner(model, hardware, calibration), sizes, methods)
        else:
            probe_by_size = _prepare_probes(model, probes, sizes, hardware)
            resizes = {(size, PROBE_METHOD): _no_resize(probe) for size, probe in probe_by_size.items()}
        uses_head = bool(model.spec.classes) and not knn
        eval_models.append(EvalModel(name, model, resizes, output_indices.get(name), uses_head, probe_by_size))
    reference = eval_models[0]

    sweep = Sweep(eval_models, config, hardware, mask_logits)
    results = Results(**vars(sweep.run(val, knn_split=splits.train)))
    if not config.labels_as_written:
        _require_better_than_chance(results, splits, reference)
    results.dataset = public_name(results.dataset)
    results.paths = _private_paths(splits, config, list(models.values()), context)
    results.notes = list(dict.fromkeys(notes))
    results.native_outcome = sweep.native_outcome()
    if results.native.scored_by == "head" and not mask_logits:
        results.classes = reference.model.num_classes
    else:
        results.classes = len(splits.classes) or None

    labels_per_class = []
    if splits.train and splits.train.has_labels:
        labels_per_class = splits.train.class_counts(len(splits.classes)).tolist()
    advice = recommend(results)
    next_step = suggest_next_step(
        advice,
        results,
        models,
        context,
        is_val_limited=is_val_limited,
        num_train_images=len(splits.train or val),
        labels_per_class=labels_per_class,
    )
    results.recommendation = [*advice.lines, next_step]
    if error_analysis and distributed.rank() == 0:
        results.error_analysis = analyze_errors(results, sweep.scored_rows(results), splits, results.paths)
    return results


def _parse_methods(methods: Sequence[str]) -> list[str]:
    """Return a checked list of methods, from one name, several, or "all"."""
    names = [methods] if isinstance(methods, str) else list(methods)
    if names == ["all"]:
        names = list(ALL_METHODS)
    check_methods(names)
    return names


def _parse_sizes(sizes: Sequence[SizeLike]) -> list[Size]:
    if isinstance(sizes, int | str):
        return [parse_size(sizes)]
    return [parse_size(size) for size in sizes]


def _open_sources(
    models: Any, architecture: Settings | None, data_overrides: Settings, native_size: SizeLike | None
) -> dict[str, Source]:
    """Open one model or SOURCE, or each distinct one of a list, and return them by their names in the results."""
    if not isinstance(models, list | tuple):
        models = [models]
    sources: dict[str, Source] = {}
    # A state dict cannot be hashed.
    distinct = {id(model) if isinstance(model, dict) else model: model for model in models}
    for number, model in enumerate(distinct.values(), start=1):
        # `native_size` describes only the reference.
        size = native_size if number == 1 else None
        source = distributed.rank_zero_first(partial(open_source, model, architecture, data_overrides, size))
        name = shareable_name(source.name)
        while name in sources:
            name = f"{name} ({number})"
        sources[name] = source
    for source in sources.values():
        logger.info(source.report())
    return sources


def _default_sizes(models: list[ViT]) -> list[Size]:
    """Return the sizes from half to twice the first model's that it can take, and each model's native size."""
    reference = models[0]
    scaled = scaled_sizes(reference.spec.size, reference.patch, DEFAULT_SWEEP_SCALES)
    return [size for size in scaled if reference.supports_size(size)] + [model.spec.size for model in models]


def _check_sizes(models: list[ViT], sizes: list[Size], methods: Sequence[str]) -> None:
    """Refuse a size that a model cannot cut into patches, before any data is read."""
    if all(method in NATIVE_COST_METHODS for method in methods):
        return
    for model in models:
        for size in sizes:
            model.grid_at(size)


def _choose_calibration_images(calibration: Any, splits: DatasetSplits, config: DataConfig) -> Split | None:
    """Return the images that the user named for `auto`, or else the training split if it is large enough."""
    if calibration is not None:
        return read_calibration_images(calibration, config.root)
    if splits.train and len(splits.train) >= MIN_CALIBRATION_IMAGES:
        return splits.train
    return None


def _command_context(
    sources: dict[str, Source], architecture: Settings | None, data_overrides: Settings, native_size: SizeLike | None
) -> CommandContext:
    overrides: Settings = {"model": architecture or {}, "data": data_overrides}
    if native_size:
        overrides["native_size"] = format_size(parse_size(native_size))
    changes_the_model = bool(architecture or native_size or data_overrides.keys() & set(PREPROCESSING_KEYS))
    return CommandContext(
        in_memory=[name for name, source in sources.items() if source.in_memory],
        overrides=overrides,
        sources={name: source.name for name, source in sources.items()},
        exported=[name for name, source in sources.items() if _is_exported(source) and not changes_the_model],
    )


def _is_exported(source: Source) -> bool:
    """Return whether a SOURCE is a published model, a model folder or ONNX, and not a run or a file of weights."""
    if source.in_memory:
        return False
    path = Path(source.name.removeprefix("local-dir:")).expanduser()
    if path.is_file():
        return path.suffix == ".onnx"
    return not (path / LAST).is_file()


def _write_results(results: Results, folder: Path) -> None:
    """Write the files. If that fails, log the results, so that the sweep's work is not lost."""
    try:
        distributed.run_on_rank_zero(lambda: results.write_into(folder))
    except UserError:
        logger.info(str(results))
        raise


def _match_classes(name: str, model: ViT, splits: DatasetSplits, mask_logits: bool) -> tuple[list[int], list[str]]:
    """Return the index of the model's output for each class of the data, and notes on how they were matched."""
    output_indices, assumptions = match_classes_to_outputs(splits, model.spec)
    notes = list(assumptions)
    if len(splits.classes) < len(model.spec.classes):
        masking = "are masked" if mask_logits else "are not masked (--mask_logits rules them out)"
        notes.append(
            f"The data has {len(splits.classes)} of the {len(model.spec.classes)} classes of {name}, "
            f"under their original indices. The other logits {masking}."
        )
    return output_indices, notes


def _data_notes(models: list[ViT], val: Split) -> list[str]:
    """Return notes on pixel values that do not suit a model's range, and on missing labels."""
    notes = []
    for decoding in dict.fromkeys(model.preprocessing.decoding for model in models):
        if decoding.value_range:
            notes += value_warnings(val, decoding)
    for note in notes:
        logger.warning(note)
    if not (val.has_labels or val.images.is_encoded):
        notes.append("The dataset has no labels, so only agreement is scored.")
    elif not val.has_labels:
        notes.append(
            "The images have no labels, so only agreement is scored. For accuracy, put them in class folders or add "
            f"{Path(val.images.location).name}.txt beside their folder, with a file name and a class on each line."
        )
    return notes


def _knn_note(train: Split) -> str:
    return (
        f"k-NN: the {NUM_NEIGHBORS} nearest of {len(train):,} images of '{train.name}', "
        "at the same size and by the same method."
    )


def _method_notes(methods: Sequence[str], calibration: Split | None, hardware: Hardware) -> list[str]:
    """Return notes on the precision, and on what `auto` chose its settings by."""
    notes = []
    if hardware.dtype != torch.float32:
        notes.append(
            "In 16 bits, rounding depends on the batch size, which follows from the sizes that are scored together. "
            "So a few images may change class between sweeps. --precision 32-true avoids that."
        )
    if "auto" in methods:
        notes.append(f"auto calibrated on '{calibration.name}'." if calibration else "auto chose without images.")
    return notes


def _plan_resizes(
    planner: ResizePlanner, sizes: Sequence[Size], methods: Sequence[str]
) -> dict[tuple[Size, str], ResizeSpec]:
    """Plan the resize for each size and each method that can reach it. Refuse only if there is none at all."""
    resizes = {}
    last_error = None
    for size in dict.fromkeys(sizes):
        for method in methods:
            try:
                resizes[size, method] = planner.plan(size, method)
            except MethodNotApplicable as error:
                last_error = error
    if last_error is not None and not resizes:
        raise last_error
    return resizes


def _prepare_probes(
    model: ViT, probes: Mapping[Size, ViT], sizes: Sequence[Size], hardware: Hardware
) -> dict[Size, ViT]:
    """Return the model that scores each size, on the device and in eval mode."""
    probe_by_size = {}
    for size in sizes:
        probe = model if size == model.size else probes[size]
        assert probe.size == size and probe.classes == model.classes
        probe_by_size[size] = probe.to(hardware.device).eval()
    return probe_by_size


def _no_resize(model: ViT) -> ResizeSpec:
    return plan_resize(model, model.size, model.spec.method)


def _require_better_than_chance(results: Results, splits: DatasetSplits, reference: EvalModel) -> None:
    """Stop if labels that were taken as the indices of a trained model's outputs seem to be in another order."""
    model = reference.model
    top1 = results.native.top1
    if top1 is None or splits.multi_label or not splits.indexed or not model.provenance.trained:
        return
    if not are_output_indices(splits.classes, reference.output_indices, model.classes):
        return
    if top1 <= 100 / len(splits.classes) + _CHANCE_MARGIN:
        raise UserError(
            "The labels are numbers, and taken as the model's output indices, from 0, they score no better than "
            "chance. ImageNet's development kit, for one, numbers its classes differently. Write the classes' names, "
            "or if the numbers are right, add --data.labels_as_written true."
        )


def _private_paths(
    splits: DatasetSplits, config: DataConfig, models: list[ViT], context: CommandContext
) -> PathRedactor:
    """Collect the paths of the data and the models, which are cut out of the files that are written."""
    image_folders = [split.images.location for split in (splits.train, splits.val) if split]
    data_folder = common_folder([splits.location, *image_folders])
    config_paths = [value for value in vars(config).values() if isinstance(value, str) and value != config.dataset]
    model_paths = [*context.sources.values(), context.probe_source or "", *(model.provenance.name for model in models)]
    return PathRedactor([*data_folder, *config_paths, *model_paths])

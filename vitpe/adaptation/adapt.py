"""`vitpe.adapt`: distilling a model to a new size. `run_adaptation` is the whole job, from source to export."""

import logging
import math
import os
import signal
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from vitpe.adaptation.budget import Limits
from vitpe.adaptation.distill import DistillationResult, distill
from vitpe.adaptation.report import PAGE, card_origin, card_score, summary_lines, write_adaptation_page
from vitpe.adaptation.search import affordable_grids
from vitpe.adaptation.splits import (
    AdaptSplits,
    has_learned,
    read_splits,
    require_enough_images,
    shuffle_splits,
    validate_on_test_images,
)
from vitpe.adaptation.start import choose_start, passes_after_training, read_validation_set, should_score_labels
from vitpe.adaptation.state import (
    SUBFOLDER,
    AdaptConfig,
    AdaptResults,
    AdaptState,
    job_fingerprint,
    load_state,
)
from vitpe.adaptation.student import TrainableWeights, training_flops
from vitpe.adaptation.validation import ValidationSet, check_labels, final_score, passes_per_image
from vitpe.checkpoints import native
from vitpe.checkpoints.folder import read_json
from vitpe.checkpoints.load import ModelLike, open_source
from vitpe.checkpoints.native import scores_from_text
from vitpe.choices import ADAPT_MINUTES
from vitpe.data.config import LOCATION_KEYS
from vitpe.data.leakage import TooFewImagesToScore, without_leaks
from vitpe.data.readers.dataset import data_settings
from vitpe.errors import UserError
from vitpe.evaluation.seen_images import find_model_leaks, record_as_learned
from vitpe.exporters.card import remove_card
from vitpe.exporters.export import write_export
from vitpe.exporters.formats import MODEL_FILES, TIMM
from vitpe.exporters.timm import check_timm_support
from vitpe.models.resize import resize_model
from vitpe.models.vit import ViT, forward_flops, relative_cost
from vitpe.sizes import SizeLike, format_size, parse_size, patch_grid
from vitpe.training.checkpointing import rescue_weights
from vitpe.utils import distributed
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.hardware import Hardware, choose_hardware, launch
from vitpe.utils.image_record import NO_HASH
from vitpe.utils.private_paths import public_name
from vitpe.utils.run_folder import ADAPT_STATE, BEST, LAST, METRICS, RunFolder, require_absent
from vitpe.utils.settings import Settings, to_jsonable
from vitpe.utils.signals import exit_status, is_sigterm

logger = logging.getLogger(__name__)

_JOB_FILES = (*MODEL_FILES, *(f"{SUBFOLDER}/{name}" for name in (LAST, BEST, METRICS, PAGE)))


class AdaptTerminated(SystemExit):
    """The exit after SIGTERM, once the best model so far has been exported. `model` is that model."""

    def __init__(self, model: ViT) -> None:
        super().__init__(exit_status(signal.SIGTERM))
        self.model = model


class BudgetMissed(UserError):
    """Labels show that the adapted model loses more than `within` allows. `model` is that model."""

    model: ViT


@restore_global_state()
def adapt(
    model: ModelLike | None = None,
    data: Any = None,
    *,
    size: SizeLike | None = None,
    within: float | None = None,
    compute: float | None = None,
    patch: SizeLike | None = None,
    minutes: float | None = None,
    passes: float | None = None,
    steps: int | None = None,
    flip: bool | None = None,
    labels: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
    devices: int | None = None,
    num_nodes: int = 1,
) -> ViT:
    """Distill a model into a copy at another size, with or without labels, as `vitpe adapt` does.

    The copy is on the CPU and in eval mode. Its `provenance.history["adapted"]` says how well it agrees with the first.
    After Ctrl-C it is the best model so far, and `finished` there is False.

    Args:
        model: A model, which is left as it was, or a SOURCE.
        data: As for `evaluate`. Its training split is learned from, or its only split.
        size: 96, "96x128" or (96, 128).
        within: In place of a size, search for the cheapest model that loses no more than this many points. If
            labels then show a miss, a `ValueError` is raised, whose `model` is the result.
        compute: In place of a size, search for the best model at this share of the native compute, such as 0.33.
        patch: With `size`, a new patch size.
        minutes: The time to take. By default at most 9.4, unless `passes` or `steps` is given.
        passes: The compute to take, counted in forward passes of the source at its native size. It repeats exactly.
        steps: Training steps. Unlike a time budget, this repeats exactly.
        flip: Mirror images at random. By default, only for a named dataset, or a model of ImageNet's or CIFAR-10's
            classes.
        labels: Learn from the labels too, and search by them. By default, if they name the model's classes.
        out: A folder to export the result to.
        resume: The `out` of an interrupted job, which continues unchanged. If that was given a model, give it again.
        native_size: This and the arguments after it are as for `evaluate`.
    """
    start_time = time.monotonic()
    arguments: dict[str, Any] = {
        "size": None if size is None else parse_size(size),
        "patch": None if patch is None else parse_size(patch),
        "within": within,
        "compute": compute,
        "minutes": minutes,
        "steps": steps,
        "passes": passes,
        "flip": flip,
        "labels": labels,
        "native_size": None if native_size is None else format_size(parse_size(native_size)),
        "architecture": _with_absolute_paths(architecture),
    }
    data_overrides = data_settings(data)
    if resume is not None:
        _require_no_changes(arguments | {"out": out}, data_overrides)
    elif model is None:
        raise UserError("Name the SOURCE to adapt, or an interrupted job's folder with --resume.")
    else:
        source = _absolute_source(model) if isinstance(model, str | os.PathLike) else None
        config = AdaptConfig(source, data=data_overrides, batch_size=data_overrides.get("batch_size"), **arguments)
    hardware = choose_hardware(device, precision)
    if devices is not None:
        hardware = launch(hardware, devices, num_nodes)

    with RunFolder.lock(out if resume is None else resume, "adapt") as folder:
        state = None
        if resume is None:
            distributed.run_on_rank_zero(lambda: _require_unused(folder))
        else:
            distributed.run_on_rank_zero(lambda: _require_own_export(folder.path))
            config, state = load_state(folder.path)
            config.data |= data_overrides
        teacher_source = config.source if model is None else model
        if teacher_source is None:
            raise UserError(
                f"That job began from a model in memory. Resume it with: vitpe.adapt(model, resume={str(resume)!r})"
            )
        minutes = config.minutes if config.has_length else ADAPT_MINUTES
        limits = Limits(
            passes=None if config.passes is None else config.passes / distributed.world_size(),
            deadline=None if minutes is None else start_time + 60 * minutes,
        )
        return run_adaptation(teacher_source, config, state, folder, hardware, limits)


def run_adaptation(
    teacher_source: ModelLike,
    config: AdaptConfig,
    state: AdaptState | None,
    folder: RunFolder,
    hardware: Hardware,
    limits: Limits,
) -> ViT:
    """Load the teacher and the images, choose the student's start, distill, score and export.

    Args:
        state: That of a job that resumes.
        limits: What the whole job may take.
    """
    is_resumed = state is not None
    source = distributed.rank_zero_first(
        partial(open_source, teacher_source, config.architecture, config.data, config.native_size)
    )
    teacher = source.model
    _check_target(teacher, config)
    hardware = hardware.with_auto_precision(teacher)

    splits = read_splits(teacher, config.data, config.is_search)
    fingerprint = job_fingerprint(teacher, splits.train)
    folder.require_unchanged(config.fingerprint, fingerprint)
    config = replace(config, data=to_jsonable(asdict(splits.config)), fingerprint=fingerprint)
    if config.flip is None:
        config = replace(config, flip=splits.allows_flip)
    logger.info(f"{source.report()}\nRunning on {hardware.description}, on the images of '{splits.train.name}'.")
    splits = shuffle_splits(splits)
    require_enough_images(splits, teacher, config.is_search)
    if has_learned(teacher, splits.train):
        needs_new_images = state.validates_on_test if state else config.within is not None
        if needs_new_images:
            splits = validate_on_test_images(splits, teacher)
        else:
            logger.info("The source has learned from these images, so agreement on them says little about new ones.")

    val_set = read_validation_set(teacher.to(hardware.device), splits, config, state, hardware, limits)
    state = state or distributed.run_on_rank_zero(lambda: choose_start(val_set, splits, config, limits))
    initial = resize_model(teacher, state.resize)
    train = splits.without_held_out(state.num_val_images)
    logger.info(
        f"Starting from auto at {format_size(initial.size)} ({state.resize}). {len(val_set)} images are held out."
    )
    closing_passes = passes_after_training(initial, val_set, config, state)
    limits = limits.without(state.setup_passes + closing_passes, seconds=closing_passes * val_set.seconds_per_pass)

    with folder.resume_hint_on_failure():
        outcome = distill(initial, train, val_set, config, splits, state, folder.path, limits)
        passes = _count_passes(outcome, initial, val_set, state, closing_passes)
        results = _summarize(outcome, initial, len(train), passes, val_set, config, state)
        images_read = train.take(np.arange(results.images))
        record_as_learned(teacher, splits.held_out(state.num_val_images))
        record_as_learned(teacher, images_read)
        results.images -= int((images_read.pixel_hashes == NO_HASH).sum())
        model = _add_final_scores(outcome.model, initial, val_set, splits, config, state, results)

        model.provenance = replace(
            teacher.provenance,
            name=f"{teacher.provenance.name}, adapted",
            history={"adapted": results.to_dict()},
            scores=scores_from_text(model, card_score(results)),
        )
        model.cpu().requires_grad_().zero_grad()
        if folder.is_kept:
            with rescue_weights(model, folder.path):
                distributed.run_on_rank_zero(lambda: _export(model, results, source.name, folder.path, is_resumed))

    if not results.finished:
        logger.info(f"Stopped at step {results.steps:,}, with the best model so far. {folder.resume_hint()}")
    _require_within_budget(model, results, config, folder)
    if is_sigterm(outcome.interruption):
        raise AdaptTerminated(model)
    return model


def _check_target(model: ViT, config: AdaptConfig) -> None:
    """Refuse a size, a patch or a budget that the model cannot reach, before any image is read."""
    check_timm_support(model)
    if config.size is None:
        affordable_grids(model, config.compute)
        return
    keeps_patch = config.patch in (None, model.patch)
    if not keeps_patch and not model.adapter.has_plain_patches:
        raise UserError(f"{model.spec.name} has a convolutional stem, so its patch size cannot change.")
    patch_grid(config.size, config.patch or model.patch)
    if keeps_patch and config.size == model.size:
        raise UserError(f"{format_size(config.size)} is the model's own size already. Give another --size.")


def _summarize(
    outcome: DistillationResult,
    initial: ViT,
    num_train_images: int,
    passes: float,
    val_set: ValidationSet,
    config: AdaptConfig,
    state: AdaptState,
) -> AdaptResults:
    """Return the results as they stand after training, before the final scores."""
    teacher = val_set.teacher
    if val_set.dense:
        measure = "patch features"
    elif teacher.classes:
        measure = "class"
    else:
        measure = "features"
    hardware = str(val_set.hardware)
    if outcome.used_int8:
        hardware += ", with frozen matrices in int8"
    return AdaptResults(
        native_size=teacher.size,
        size=initial.size,
        images=min(outcome.num_views, num_train_images),
        held_out=len(val_set),
        steps=outcome.steps,
        auto=state.resize.settings(initial),
        agreement=state.agreement | {"adapted": outcome.agreement},
        kept="auto" if outcome.model is initial else "adapted",
        patch=initial.patch,
        compute=relative_cost(initial, teacher),
        measure=measure,
        num_views=outcome.num_views,
        teacher_size=state.teacher.size if state.teacher else teacher.size,
        used_labels=state.uses_labels,
        crowded_share=state.schedule.crowded_share if state.schedule else 0.0,
        passes=round(passes),
        learned=str(state.schedule.trainable if state.schedule else TrainableWeights()),
        hardware=hardware,
        finished=outcome.interruption is None,
        within=config.within,
        candidates=state.candidates,
        curves=outcome.curves,
    )


def _count_passes(
    outcome: DistillationResult, initial: ViT, val_set: ValidationSet, state: AdaptState, closing_passes: float
) -> float:
    """Count the native passes of a whole job on all its ranks, apart from any work that a resume did again."""
    source = val_set.teacher
    steps = outcome.steps
    passes = distributed.world_size() * (state.setup_passes + closing_passes)
    schedule = state.schedule
    if schedule is None:
        return passes
    teacher_size = state.teacher.size if state.teacher else source.size
    training = steps * schedule.batch_size * training_flops(initial, schedule.trainable)
    validation = math.ceil(steps / schedule.steps_per_epoch) * len(val_set) * forward_flops(initial, initial.size)
    teacher_passes = outcome.num_views * passes_per_image(source, val_set.dense_grid)
    teaching = teacher_passes * forward_flops(source, teacher_size)
    flops = teaching + distributed.world_size() * (training + validation)
    return passes + flops / forward_flops(source, source.size)


def _add_final_scores(
    model: ViT,
    initial: ViT,
    val_set: ValidationSet,
    splits: AdaptSplits,
    config: AdaptConfig,
    state: AdaptState,
    results: AdaptResults,
) -> ViT:
    """Add the final scores to the results. Return the model, or `initial` if labels show that to be more accurate."""
    test_set = None
    if results.finished:
        try:
            test_set = _test_set(val_set, splits, state.num_test_images)
        except KeyboardInterrupt:
            results.finished = False

    # The validation images chose the weights. Their labels can show a drop, but give no true score.
    labelled_set = test_set if test_set and test_set.split.has_labels else val_set
    class_outputs = splits.class_outputs if should_score_labels(labelled_set, splits, state) else None
    if class_outputs is not None:
        compare = partial(check_labels, labelled_set, initial, model, class_outputs)
        label_check, is_worse = distributed.run_on_rank_zero(compare)
        if labelled_set is test_set:
            results.by_labels = label_check
        if is_worse:
            model = initial
            results.kept = "auto"
            results.less_accurate = True
    if test_set and config.is_search:
        results.final = final_score(test_set, model, class_outputs if labelled_set is test_set else None, config.within)
    return model


def _test_set(val_set: ValidationSet, splits: AdaptSplits, max_images: int) -> ValidationSet | None:
    """Run the teacher on the test images that it has not learned from, if there are any."""
    if splits.test is None or not max_images:
        return None
    teacher = val_set.teacher
    images = splits.test.take(np.arange(min(max_images, len(splits.test))))
    try:
        images, messages = without_leaks(images, find_model_leaks("the model", teacher))
    except TooFewImagesToScore as error:
        logger.info(str(error))
        return None
    for message in messages:
        logger.info(message)
    test_set = ValidationSet.compute(teacher, images, val_set.hardware, splits.config.workers)
    images.require_enough_readable(len(images) - len(test_set), splits.config.max_unreadable)
    return test_set


def _export(model: ViT, results: AdaptResults, source_name: str, out: Path, is_resumed: bool) -> None:
    """Write the timm export and the report. A finished job's checkpoints are then deleted, and its curves stay."""
    # An interrupted job's card would outlive its model.
    if is_resumed:
        remove_card(out)
    write_export(model, TIMM, out, source_name, [card_origin(results), *summary_lines(results)], replace=is_resumed)
    write_adaptation_page(out / SUBFOLDER / PAGE, results, public_name(source_name))
    if results.finished:
        for path in (out / ADAPT_STATE, out / SUBFOLDER / LAST, out / SUBFOLDER / BEST):
            path.unlink(missing_ok=True)


def _require_within_budget(model: ViT, results: AdaptResults, config: AdaptConfig, folder: RunFolder) -> None:
    """Raise if the model is measured to lose more than `--within` allows. An estimate is no proof of that."""
    final = results.final
    if final is None or final.verdict != "loses" or final.measure == "estimated top-1":
        return
    location = f"in {folder.path}" if folder.is_kept else "this error's `model`"
    remedy = "name a larger --size in place of --within" if config.compute is None else "raise --compute"
    error = BudgetMissed(
        f"At {format_size(results.size)} the model's score changes by {final.change} points, so it is not within "
        f"{results.within:g}. It is {location} all the same. Give it more images or minutes, or {remedy}."
    )
    error.model = model
    raise error


def _require_no_changes(arguments: Settings, data_overrides: Settings) -> None:
    """Refuse any argument beside `resume` but the new place of the data."""
    given = [name for name, value in arguments.items() if value is not None]
    given += [f"data.{key}" for key in data_overrides if key not in LOCATION_KEYS]
    if given:
        raise UserError(f"--resume continues a job unchanged, so it takes no {given[0]}. Leave that out.")


def _require_unused(folder: RunFolder) -> None:
    if (folder.path / ADAPT_STATE).exists():
        raise UserError(f"{folder.path} holds an unfinished job. Choose another --out. {folder.resume_hint()}")
    require_absent(folder.path, _JOB_FILES)


def _require_own_export(out: Path) -> None:
    """Refuse to resume a job whose interim export has been replaced by another model."""
    config_file = out / "config.json"
    if not ((out / ADAPT_STATE).is_file() and config_file.exists()):
        return
    if "adapted" not in read_json(config_file).get(native.KEY, {}):
        raise UserError(f"{config_file} is not this job's, which would replace it. Move that model out of the folder.")


def _absolute_source(name: str | os.PathLike[str]) -> str:
    """Resolve a path, so that the job can be resumed from another folder. A name on the Hub is unchanged."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else os.fspath(name)


def _with_absolute_paths(architecture: Settings | None) -> Settings | None:
    if not architecture:
        return None
    architecture = to_jsonable(architecture)
    for key in ("base", "classes"):
        if isinstance(architecture.get(key), str):
            architecture[key] = _absolute_source(architecture[key])
    return architecture

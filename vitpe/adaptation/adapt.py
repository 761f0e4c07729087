"""`vitpe.adapt`: a new size without labels."""

import logging
import os
import signal
import tempfile
import time
from contextlib import ExitStack, nullcontext
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vitpe.adaptation import state
from vitpe.adaptation.goal import Goal
from vitpe.adaptation.job import Job
from vitpe.adaptation.record import Adaptation, Plan
from vitpe.adaptation.report import PAGE, require_within_budget, score_words, verdict, write_adaptation_page
from vitpe.adaptation.search import affordable
from vitpe.adaptation.state import FOLDER, Request
from vitpe.checkpoints.load import ModelLike, open_source
from vitpe.checkpoints.scores import own_score
from vitpe.choices import ADAPT_MINUTES
from vitpe.config.resolve import resolve_data
from vitpe.data.class_map import UnknownClassOrder, head_outputs
from vitpe.data.config import PLACE_KEYS, DataConfig
from vitpe.data.depth import require_unclipped
from vitpe.data.holdout import choose_splits
from vitpe.data.readers.dataset import data_settings, read_images
from vitpe.data.readers.named import are_known_to_allow_flips
from vitpe.data.split import DatasetSplits
from vitpe.errors import Stopped, UserError
from vitpe.evaluation.seen_images import complete_record, leaks_of, record_as_learned
from vitpe.exporters.card import remove_card
from vitpe.exporters.export import write_export
from vitpe.exporters.formats import TIMM
from vitpe.exporters.timm_writer import require_exportable
from vitpe.models.vit import ViT
from vitpe.sizes import SizeLike, format_size, parse_size, patch_grid
from vitpe.training.rescue import rescuing
from vitpe.utils import distributed
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.hardware import Hardware, choose_hardware, launch
from vitpe.utils.image_record import NO_CONTENT, ImageRecord
from vitpe.utils.private_paths import public_name
from vitpe.utils.settings import Settings, to_jsonable

logger = logging.getLogger(__name__)

# Of a data set with one split, what a search keeps for its closing score.
_UNSEEN_SHARE = 0.2


class Adapted(NamedTuple):
    """`stop` is what interrupted the job, if anything did."""

    model: ViT
    record: Adaptation
    stop: BaseException | None


def adapt(
    model: ModelLike | None = None,
    data: Any = None,
    *,
    size: SizeLike | None = None,
    within: float | None = None,
    compute: float | None = None,
    patch: SizeLike | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    flip: bool | None = None,
    out: str | os.PathLike[str] | None = None,
    resume: str | os.PathLike[str] | None = None,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
    devices: int | None = None,
    num_nodes: int = 1,
) -> ViT:
    """A copy of a model that has learned, without labels, to see at another size what it sees at its native size.

    It is on the CPU and in eval mode. Its `provenance.history["adapted"]` says how well it agrees with the first.
    After Ctrl-C it is the best model so far, and `finished` there is False.

    Args:
        model: A model, which is left as it was, or a SOURCE.
        data: As for `evaluate`. Its training split is learned from, or its only split.
        size: 96, "96x128" or (96, 128).
        within: In place of a size, search for the cheapest model that loses no more than this many points.
        compute: In place of a size, search for the best model at this share of the native compute, such as 0.33.
        patch: With `size`, a new patch size.
        minutes: The time to take. By default at most 9.4, unless `steps` is given.
        steps: Training steps. Unlike a time budget, this repeats exactly.
        flip: Mirror images at random. By default, only for a named data set, or a model of ImageNet's or CIFAR-10's
            classes.
        out: A folder to export the result to.
        resume: The `out` of an interrupted job, which goes on unchanged. If that was given a model, give it again.
        native_size: As for `evaluate`, like `architecture`, `device`, `precision`, `devices` and `num_nodes`.
    """
    adapted = run_adapt(**locals())
    if isinstance(adapted.stop, Stopped) and adapted.stop.status != 128 + signal.SIGINT:
        raise SystemExit(adapted.stop.status)
    return adapted.model


@restore_global_state()
def run_adapt(
    model: ModelLike | None = None,
    *,
    resume: str | os.PathLike[str] | None = None,
    device: str = "auto",
    precision: str = "auto",
    devices: int | None = None,
    num_nodes: int = 1,
    **asked: Any,
) -> Adapted:
    """Takes `adapt`'s arguments."""
    started = time.monotonic()
    asked = {key: value for key, value in asked.items() if value is not None}
    out = asked.pop("out", None) if resume is None else resume
    request = _request(model, **asked) if resume is None else None
    hardware = choose_hardware(device, precision)
    hardware = hardware if devices is None else launch(hardware, devices, num_nodes)
    with ExitStack() as stack:
        home = out or distributed.run_on_rank_zero(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
        folder = stack.enter_context(state.claim(home, resuming=request is None))
        plan = None
        if request is None:
            request, plan = _stored_request(folder, asked)
        if model is None and request.source is None:
            raise UserError(
                f"That job began from a model in memory. Go on with: vitpe.adapt(model, resume={str(out)!r})"
            )
        minutes = request.goal.minutes or (None if request.goal.steps else ADAPT_MINUTES)
        job = _job(request.source if model is None else model, request, hardware, minutes and started + 60 * minutes)
        return _run(job, request, plan, folder, is_kept=out is not None)


def _stored_request(folder: Path, asked: dict[str, Any]) -> tuple[Request, Plan]:
    """Return the job that a resume goes on with. Only the place of its data may change."""
    moved = data_settings(asked.pop("data", None))
    if others := [*asked, *(f"data.{key}" for key in moved if key not in PLACE_KEYS)]:
        raise UserError(f"--resume goes on with a job unchanged, so it takes no {others[0]}. Leave that out.")
    request, plan = state.read_job(folder)
    request.data |= moved
    return request, plan


def _request(
    model: ModelLike | None,
    data: Any = None,
    size: SizeLike | None = None,
    patch: SizeLike | None = None,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    **goal: Any,
) -> Request:
    if model is None:
        raise UserError("Name the SOURCE to adapt, or an interrupted job's folder with --resume.")
    goal |= {key: parse_size(value) for key, value in (("size", size), ("patch", patch)) if value is not None}
    wanted, said = Goal(**goal), data_settings(data)
    source = _absolute(model) if isinstance(model, str | os.PathLike) else None
    if architecture:
        architecture = to_jsonable(architecture)
        for key in ("base", "classes"):
            if isinstance(architecture.get(key), str):
                architecture[key] = _absolute(architecture[key])
    native = None if native_size is None else format_size(parse_size(native_size))
    return Request(source, architecture, native, said, replace(wanted, batch_size=said.get("batch_size")))


def _absolute(name: str | os.PathLike[str]) -> str:
    """Return a path as a resume from another folder needs it. The name of a model on the Hub is unchanged."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else os.fspath(name)


def _job(model: Any, request: Request, hardware: Hardware, deadline: float | None) -> Job:
    """Also completes the request, with the data's whole settings."""
    source = distributed.rank_zero_first(
        partial(open_source, model, request.architecture, request.data, request.native_size)
    )
    teacher, goal = source.model, request.goal
    _check_goal(teacher, goal)
    config = resolve_data([teacher.provenance], request.data)
    splits = read_images(config)
    require_unclipped(splits, config, teacher)
    complete_record(teacher, splits, config)
    record = teacher.provenance.images
    request.data = to_jsonable(asdict(replace(config, dataset=splits.location)))
    if goal.flip is None:
        goal = replace(goal, flip=splits.allows_flip or are_known_to_allow_flips(teacher.classes))
        request.goal = goal
    if goal.searches:
        splits = _with_unseen_images(splits, config, record)
    elif config.holdout or record.share or (splits.train and splits.val):
        splits = choose_splits(splits, config, False, record)
    split = splits.train or splits.val
    assert split is not None
    split, hardware = split.balanced_subset(config.limit_train, config.seed), hardware.suited_to(teacher)

    setting = state.setting_of(teacher, split, distributed.world_size())
    if request.setting not in ("", setting):
        raise UserError(
            f"The job began with {request.setting}, and now has {setting}, so it cannot go on unchanged. "
            "Restore that, or start again with another --out."
        )
    request.setting = setting
    logger.info(f"{source.report()}\nRunning on {hardware.explained}, on the images of '{split.name}'.")
    outputs = _outputs_for_labels(splits, teacher, goal.searches)
    unseen = splits.val if splits.train else None
    if not goal.searches and not (unseen and unseen.labelled and outputs):
        unseen = None
    return Job(teacher.to(hardware.device), split, unseen, outputs, goal, config, hardware, deadline)


def _check_goal(model: ViT, goal: Goal) -> None:
    require_exportable(model)
    if goal.size is None:
        affordable(model, goal.compute)
        return
    if goal.patch not in (None, model.patch) and not model.adapter.has_plain_patches:
        raise UserError(f"{model.spec.name} has a convolutional stem, so its patch size cannot change.")
    patch_grid(goal.size, goal.patch or model.patch)
    if goal.size == model.size and goal.patch in (None, model.patch):
        raise UserError(f"{format_size(goal.size)} is the model's own size already. Give another --size.")


def _with_unseen_images(splits: DatasetSplits, config: DataConfig, record: ImageRecord) -> DatasetSplits:
    chosen = choose_splits(splits, config, False, record)
    return chosen if chosen.train else choose_splits(splits, replace(config, holdout=_UNSEEN_SHARE), True)


def _outputs_for_labels(splits: DatasetSplits, model: ViT, searches: bool) -> list[int] | None:
    """None if no score can use labels. Only a search, which must end in a score, says why."""
    if not (model.classes and any(each and each.labelled for each in (splits.train, splits.val))):
        return None
    try:
        outputs, assumed = head_outputs(splits, model.spec)
    except UnknownClassOrder as error:
        outputs, assumed = None, [f"The labels are not used. {error}"]
    except UserError:
        outputs, assumed = None, ["The data's classes are not the model's, so its labels are not used."] * searches
    for line in assumed:
        logger.info(line)
    return outputs


def _run(job: Job, request: Request, plan: Plan | None, home: Path, is_kept: bool) -> Adapted:
    out = home if is_kept else None
    resuming = plan is not None
    exam, plan = job.hold_out(plan)

    def store(plan: Plan) -> None:
        distributed.run_on_rank_zero(lambda: state.store_job(home, request, plan))

    with nullcontext() if out is None else state.advising(out):
        model, record = job.run(exam, plan, home / FOLDER, store)
        read = job.split.take(np.arange(plan.held + record.images))
        record_as_learned(job.teacher, read)
        record.images -= int((read.pixel_hashes[plan.held :] == NO_CONTENT).sum())
        made = job.teacher.provenance
        model = job.close(model, exam, plan, record, leaks_of("the model", job.teacher))
        kept = {key: value for key, value in asdict(record).items() if key != "curves"}
        model.provenance = replace(
            made,
            name=f"{made.name}, adapted",
            history={"adapted": to_jsonable(kept)},
            scores=own_score(model, score_words(record)),
        )
        model.cpu().requires_grad_().zero_grad()
        if out is not None:
            with rescuing(model, out):
                distributed.run_on_rank_zero(lambda: _write(model, record, made.name, out, resuming))
    if job.stop is not None:
        how = f"To go on: {state.resume_command(out)}" if out else "Only a job with an out can be resumed."
        logger.info(f"Stopped at step {record.steps:,}, with the best model so far. {how}")
    require_within_budget(record, out)
    return Adapted(model, record, job.stop)


def _write(model: ViT, record: Adaptation, source: str, out: Path, resuming: bool) -> None:
    story = f"Adapted from size {format_size(record.native_size)}, without labels, to give the source's outputs."
    # An interrupted job's card would outlive its model.
    if resuming:
        remove_card(out)
    write_export(model, TIMM, out, source, [story, *verdict(record)], replace=resuming)
    write_adaptation_page(out / FOLDER / PAGE, record, public_name(source))
    if record.finished:
        state.forget_job(out)

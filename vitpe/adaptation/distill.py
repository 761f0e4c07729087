"""Training the student, with the Trainer and the checkpointing of any other run, and choosing the best weights."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vitpe.adaptation import int8
from vitpe.adaptation.budget import BudgetMonitor, Limits
from vitpe.adaptation.data import DistillationDataModule
from vitpe.adaptation.module import DistillationModule
from vitpe.adaptation.schedule import default_batch_size, default_steps, plan_distillation
from vitpe.adaptation.splits import AdaptSplits
from vitpe.adaptation.state import SUBFOLDER, AdaptConfig, AdaptState, save_state
from vitpe.adaptation.student import create_student, merged_copy
from vitpe.adaptation.targets import TargetStream, TeacherTargets
from vitpe.adaptation.validation import ValidationSet, mean_percent
from vitpe.checkpoints.weights_file import read_weights_file
from vitpe.config.migrations import upgrade_adapt_checkpoint
from vitpe.config.schema import TrainerConfig
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.models.resize import resize_model
from vitpe.models.vit import ViT
from vitpe.sizes import format_size
from vitpe.training.checkpointing import RunCheckpoint
from vitpe.training.metrics_file import Curves, MetricsFile
from vitpe.training.monitor import DivergenceError
from vitpe.training.resume import ResumeAtStep
from vitpe.training.trainer import fit
from vitpe.utils import distributed
from vitpe.utils.run_folder import BEST, LAST

logger = logging.getLogger(__name__)

_TRAINER_CONFIG = TrainerConfig(checkpoint_minutes=1)
_NUM_QUANTIZATION_IMAGES = 8
_NUM_STATISTICS_VIEWS = 64


@dataclass
class DistillationResult:
    """What training the student gave.

    Attributes:
        model: The best plain model, or the untrained one itself if training did not beat it.
        agreement: That of the best trained weights with the teacher, in percent.
        num_views: How many views the teacher computed for it, over all ranks.
        used_int8: Whether frozen matrices were multiplied in int8.
        interruption: The KeyboardInterrupt or SystemExit that ended training, if one did.
    """

    model: ViT
    agreement: float
    steps: int
    num_views: int
    used_int8: bool
    curves: Curves
    interruption: BaseException | None


def distill(
    initial: ViT,
    train: Split,
    val_set: ValidationSet,
    config: AdaptConfig,
    splits: AdaptSplits,
    state: AdaptState,
    out: Path,
    limits: Limits,
) -> DistillationResult:
    """Train a student, from the job's last checkpoint if it has one. If interrupted, return the best model so far.

    Args:
        initial: The resized source, which is left as it was.
        train: The training images.
        val_set: The held-out images, with the teacher and the hardware.
        config: The job's arguments.
        splits: Give the data settings, and the model's output for each class.
        state: A new job's gets its schedule and its budget here. It is saved before training.
        out: The job's folder.
        limits: What the teacher and the student may take.
    """
    hardware = val_set.hardware
    folder = out / SUBFOLDER
    source = val_set.teacher
    exact_teacher = source if state.teacher is None else resize_model(source, state.teacher)
    teacher = _quantize_if_faster(exact_teacher, val_set)
    stream = TargetStream(
        teacher,
        initial,
        train,
        splits.config,
        hardware,
        dense=val_set.dense,
        flip=bool(config.flip),
        class_outputs=splits.class_outputs if state.uses_labels else None,
    )
    metrics_file = MetricsFile(folder, ("val_agreement", "val_closeness"))

    steps = 0
    base = initial
    monitor = None
    data = None
    interruption = None
    try:
        save_state(out, config, state)
        first_round = None
        if state.schedule is None:
            first_round = _complete_state(stream, initial, val_set, config, state, limits)
            save_state(out, config, state)
        assert state.schedule is not None and state.budget is not None

        monitor = BudgetMonitor(_TRAINER_CONFIG, [metrics_file], state.budget)
        data = DistillationDataModule(stream, initial, state.schedule, first_round, monitor.progress)
        del first_round  # The datamodule frees it before it computes the next.
        last = _read_checkpoint(folder / LAST)
        if last:
            steps = last["global_step"]
            data.resume_from(upgrade_adapt_checkpoint(last, state.schedule.steps_per_round))
        if not state.budget.is_empty and not (last and monitor.is_spent_in(last)):
            trainable = state.schedule.trainable
            if trainable.lora_rank is not None or not trainable.depth_share:
                base = _quantize_if_faster(initial, val_set)
            student, param_groups = create_student(base, trainable, splits.config.seed)
            module = DistillationModule(
                student,
                param_groups,
                val_set,
                data.targets_at(steps).take(slice(_NUM_STATISTICS_VIEWS)),
                progress=monitor.progress,
                global_batch_size=state.schedule.batch_size * distributed.world_size(),
                num_images=len(train),
                num_samples=state.schedule.num_samples,
            )
            logger.info(
                f"Learning from the source at {format_size(teacher.size)}, on {sum(state.schedule.num_views):,} views "
                f"at a time, in batches of {state.schedule.batch_size}: {trainable}."
            )
            checkpointer = RunCheckpoint(folder, _TRAINER_CONFIG.checkpoint_minutes, "val_closeness", state.similarity)
            callbacks = [ResumeAtStep(state.schedule.epoch_of), monitor]
            fit(module, data, _TRAINER_CONFIG, hardware, callbacks, checkpointer, max_steps=-1)
    except (KeyboardInterrupt, SystemExit) as error:
        interruption = error
    except DivergenceError:
        if distributed.rank() == 0:
            logger.warning("The loss became NaN or infinite, so training ended. Under fp16, try --precision 32-true.")

    # Lightning has moved the student to the CPU, and with it the weights that it shares with these two.
    source.to(hardware.device)
    initial.to(hardware.device)
    model, agreement = _choose_best(
        initial, list(_saved_models(initial, state, folder)), val_set, state, stream.class_outputs
    )
    return DistillationResult(
        model=model,
        agreement=agreement,
        steps=max(steps, monitor.step if monitor else 0),
        num_views=(data.round.number + 1) * sum(data.schedule.num_views) if data else 0,
        used_int8=teacher is not exact_teacher or base is not initial,
        curves=distributed.run_on_rank_zero(metrics_file.curves),
        interruption=interruption,
    )


def _quantize_if_faster(model: ViT, val_set: ValidationSet) -> ViT:
    if not int8.should_quantize(model, val_set.hardware):
        return model
    pixels = val_set.images(model.size)[:_NUM_QUANTIZATION_IMAGES]
    return int8.quantize(model, model.preprocessing.normalize(pixels))


def _complete_state(
    stream: TargetStream,
    initial: ViT,
    val_set: ValidationSet,
    config: AdaptConfig,
    state: AdaptState,
    limits: Limits,
) -> TeacherTargets:
    """Give a new job's state its schedule and its budget, and return the first round of targets."""
    batch_size = config.batch_size or default_batch_size(initial, val_set.hardware.device)
    steps = config.steps if config.has_length else default_steps(stream, batch_size)
    first_round, schedule, state.budget = plan_distillation(
        stream, val_set.teacher, initial, batch_size=batch_size, num_val_images=len(val_set), steps=steps, limits=limits
    )
    cropped = schedule.cropped and state.allows_crops
    state.schedule = replace(schedule, cropped=cropped)
    return first_round


def _saved_models(initial: ViT, state: AdaptState, folder: Path) -> Iterator[ViT]:
    """Yield the checkpoints to choose from as plain models, without a repeat and without the untrained start."""
    if state.schedule is None:
        return
    by_step = {}
    # The best checkpoint is the one nearest the teacher, which labels are meant to improve on.
    for name in (LAST,) if state.uses_labels else (BEST, LAST):
        checkpoint = _read_checkpoint(folder / name)
        if checkpoint and checkpoint["global_step"] > 0:
            by_step[checkpoint["global_step"]] = checkpoint["state_dict"]
    for state_dict in by_step.values():
        student, _ = create_student(initial, state.schedule.trainable, seed=0)
        weights = {key.removeprefix("student."): value for key, value in state_dict.items()}
        student.load_state_dict(weights, strict=False)
        yield merged_copy(student, initial)


def _choose_best(
    initial: ViT, trained: list[ViT], val_set: ValidationSet, state: AdaptState, class_outputs: list[int] | None
) -> tuple[ViT, float]:
    """Return the model whose outputs are nearest the teacher's, and the agreement of the best trained one.

    A student that learned from labels, by `class_outputs`, also wins if it gets more of them right than `initial`.
    """
    if not trained:
        return initial, state.agreement["auto"]
    metrics = [val_set.evaluate(model) for model in trained]

    def choose() -> tuple[int, bool]:
        similarities = [mean_percent(scores.similarity) for scores in metrics]
        best = similarities.index(max(similarities))
        is_nearer = similarities[best] > state.similarity
        if is_nearer or class_outputs is None:
            return best, is_nearer
        initial_hits = val_set.hits(val_set.evaluate(initial).outputs, class_outputs)
        return best, bool(val_set.hits(metrics[best].outputs, class_outputs).sum() > initial_hits.sum())

    # The ranks' kernels may round differently, so the first decides for all.
    best, beats_initial = distributed.run_on_rank_zero(choose)
    return trained[best] if beats_initial else initial, mean_percent(metrics[best].agreement)


def _read_checkpoint(path: Path) -> Any:
    """Read a checkpoint for every rank, or return None. A damaged one is deleted, and the job goes on without it."""

    def read() -> Any:
        if not path.exists():
            return None
        try:
            return read_weights_file(path)
        except UserError:
            logger.warning(f"{path} is damaged, so the job goes on without it.")
            path.unlink()
            return None

    return distributed.run_on_rank_zero(read)

"""`vitpe.train` and `vitpe.finetune`. `run_training` is a whole run, from its config to its results."""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from vitpe.checkpoints.load import ModelLike, open_source, read_source
from vitpe.checkpoints.native import read_run_scores, scores_from_results
from vitpe.checkpoints.source import Source
from vitpe.config.parsing import ConfigFiles, read_settings
from vitpe.config.resolve import resolve_run, resolved_config, resume_config
from vitpe.config.schema import RunConfig
from vitpe.data.datamodule import ImageDataModule
from vitpe.data.in_memory import dataset_name
from vitpe.data.leakage import TooFewImagesToScore
from vitpe.data.loader import TrainLoader
from vitpe.data.readers.dataset import locate_dataset
from vitpe.data.value_range import with_value_range
from vitpe.errors import UserError
from vitpe.evaluation.evaluate import DEFAULT_SWEEP_SCALES, score_models
from vitpe.evaluation.recommend import CommandContext
from vitpe.evaluation.report.results import RESULT_FILES, Results
from vitpe.evaluation.results import TrainingSummary
from vitpe.models.lora import merge_lora
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_size, scaled_sizes
from vitpe.training import checks
from vitpe.training.checkpointing import RunCheckpoint, rescue_weights
from vitpe.training.classifier import Classifier
from vitpe.training.compile import create_compiler
from vitpe.training.create_model import new_model
from vitpe.training.finetune import (
    StartScore,
    choose_tuning,
    compare_with_start,
    create_finetune_model,
    restore_fallback,
    select_trainable,
    start_finetune,
)
from vitpe.training.metrics_file import CLASSIFIER_COLUMNS, MetricsFile
from vitpe.training.monitor import TABLE_COLUMNS, DivergenceError, EarlyStopping, TrainingMonitor
from vitpe.training.plots import training_plots
from vitpe.training.probe import run_probe
from vitpe.training.resume import (
    ResumeAtStep,
    SeedEachBatch,
    config_for_checkpoint,
    data_fingerprint,
    read_last_checkpoint,
    require_same_labels,
    restore_images,
    update_stored_config,
)
from vitpe.training.trainer import TrainingHistory, check_logger, create_loggers, fit
from vitpe.utils import distributed
from vitpe.utils.atomic import unused_folder, write_atomically
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.hardware import Hardware
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import (
    BEST,
    CONFIG,
    DIVERGED,
    LAST,
    METRICS,
    START,
    UNSAVED,
    RunFolder,
    require_absent,
    short_name,
)
from vitpe.utils.settings import Settings, build_config

logger = logging.getLogger(__name__)

RUN_FILES = (CONFIG, LAST, BEST, START, METRICS, *RESULT_FILES)
# A fine-tune is short, and scoring at twice its size could take longer than it does.
_FINETUNE_SIZE_FACTORS = (0.75, 1.0, 1.25)
_MAX_LISTED_SIZES = 6


@dataclass(frozen=True)
class Run:
    """What a run ends with.

    Attributes:
        model: The last weights, or their moving average, on the CPU and in eval mode. After a fine-tune whose score
            fell clearly or by 5 points, the better weights that its folder stands for.
        results: The final evaluation across sizes.
        folder: Where its files are. None if it kept no folder.
        config: Every setting that it ran with. `vitpe.train(run.config)` repeats it, given another `out`.
    """

    model: ViT = field(repr=False)
    results: Results
    folder: Path | None
    config: Settings = field(repr=False)

    def _repr_html_(self) -> str:
        return self.results._repr_html_()


@restore_global_state()
def train(
    config: ConfigFiles = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    resume: str | os.PathLike[str] | None = None,
    default_root_dir: str | os.PathLike[str] | None = None,
) -> Run:
    """Train a model from a config and evaluate it across sizes, as `vitpe train` does.

    Args:
        config: A YAML file or a shipped config's name, a list of those, or a dictionary of settings.
        overrides: Settings that win over the config's, such as `{"trainer.max_epochs": 3}`.
        resume: The folder of an interrupted run, which continues unchanged.
        default_root_dir: If the settings name no `out`, the run gets a new folder in this one. None keeps no folder.
    """
    settings = read_settings(config, overrides)
    if resume is not None:
        folder = Path(resume).expanduser()
        return run_training(resume_config(folder, settings), resume_from=folder)
    run_config, source = load_config_and_source(settings)
    return run_training(run_config, source, overrides=settings, default_root_dir=default_root_dir)


@restore_global_state()
def finetune(
    source: ModelLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    config: ConfigFiles = None,
    default_root_dir: str | os.PathLike[str] | None = None,
) -> Run:
    """Fine-tune a trained model at a new size or on new data, as `vitpe finetune` does.

    Args:
        source: A SOURCE, or a model, which is left as it was.
        overrides: Settings that win over the config's, such as `{"size": 48}`.
        config: As for `train`.
        default_root_dir: As for `train`.
    """
    settings = read_settings(config, overrides)
    if isinstance(source, str | os.PathLike):
        run_config, loaded = load_config_and_source(settings | {"source": os.fspath(source)})
    else:
        data_settings = settings.get("data") or {}
        loaded = open_source(source, data={key: data_settings.get(key) for key in ("mean", "std")}, for_training=True)
        run_config = resolve_run(settings | {"source": f"{loaded.name} (in memory)"}, loaded.model)
    return run_training(run_config, loaded, overrides=settings, default_root_dir=default_root_dir)


def load_config_and_source(settings: Settings) -> tuple[RunConfig, Source | None]:
    """Build a run's config. If the settings name a `source`, also read it, since it supplies the defaults."""
    config = build_config(RunConfig, settings)
    if config.source is None:
        return resolve_run(settings), None
    # The ranks start first, so that only one of them downloads.
    config.trainer.start_hardware()
    source = distributed.rank_zero_first(partial(read_source, config.source, config.model))
    return resolve_run(settings, source.model), source


def run_training(
    config: RunConfig,
    source: Source | None = None,
    *,
    overrides: Settings | None = None,
    resume_from: Path | None = None,
    default_root_dir: str | os.PathLike[str] | None = None,
) -> Run:
    """Build the data, the model, the module and the Trainer, fit, and evaluate.

    Args:
        config: The run's config.
        source: The weights that `config.source` names, if they have been read already.
        overrides: The settings that the user gave, for the command that a probe suggests.
        resume_from: The folder of a run that has begun. It continues from last.ckpt, or starts again if it has none.
        default_root_dir: As for `train`.
    """
    with ExitStack() as stack:
        checkpoint = None
        if resume_from is not None:
            # The ranks have to meet before the first of them takes the lock.
            replace(config.trainer, precision="auto").start_hardware()
            folder = stack.enter_context(RunFolder.lock(resume_from, "train"))
            # A probe has no steps to continue from, and is fitted again.
            checkpoint = None if config.tune == "probe" else read_last_checkpoint(folder)

        # Check all that needs no data, on a stand-in for the model that will be trained.
        if checkpoint is not None:
            config = config_for_checkpoint(config, checkpoint, folder)
            reference_model = checkpoint.model
            size = reference_model.size
        elif config.source is not None:
            source = source or read_source(config.source, config.model)
            size = checks.check_finetune(config, source)
            reference_model = source.model
            config = _with_absolute_source(config, source)
        else:
            spec = checks.check_new_model(config)
            reference_model = checks.meta_model(spec)
            size = spec.size
        if resume_from is None:
            checks.require_size_is_trained(config, reference_model.patch, size)
        locate_dataset(config.data.dataset)
        check_logger(config.trainer)

        hardware = config.trainer.start_hardware().with_auto_precision(reference_model)
        if resume_from is None:
            origin = source.name if source else dataset_name(config.data.dataset)
            out = config.out or _default_out(default_root_dir, origin, size)
            folder = stack.enter_context(RunFolder.lock(out, "train", RUN_FILES))
        if hardware.device.type == "cpu" and checkpoint is None and source is None:
            checks.suggest_cpu_recipes(config, reference_model)

        # The data. The module drops the patches.
        data = ImageDataModule(**asdict(config.data), augment=asdict(replace(config.augment, patch_drop=0.0)))
        data.keep_holdout_of(reference_model)
        data.setup()
        config = replace(config, data=data.config)

        # The model.
        start_score = None
        if checkpoint is not None:
            model = checkpoint.model
            start_score = StartScore.from_checkpoint(checkpoint)
        elif source is not None:
            config = choose_tuning(config, source, size, data)
            model, resize = create_finetune_model(config, source, size, data, hardware)
            if config.tune != "probe":
                start_score = start_finetune(config, source, model, resize, data, hardware)
        else:
            preprocessing = with_value_range(data.train_split, spec.preprocessing)
            torch.default_generator.manual_seed(config.seed)
            model = new_model(replace(spec, classes=data.splits.classes, preprocessing=preprocessing), config.model)

        config = resolved_config(config, model.spec, data.splits, hardware)
        config = replace(config, out=str(folder.path) if folder.is_kept else None)
        if resume_from is None:
            distributed.run_on_rank_zero(lambda: _write_config(config, folder))
        elif checkpoint is None:
            distributed.run_on_rank_zero(lambda: update_stored_config(config, folder))

        with (
            rescue_weights(model, folder.path, config.to_settings()),
            folder.resume_hint_on_failure(),
            _tidy_after_failure(config, folder, is_new=resume_from is None),
        ):
            is_regression = False
            if source is not None and config.tune == "probe":
                results = run_probe(config, source, model, data, hardware, folder, overrides or {})
            else:
                history = fit_classifier(config, model, data, hardware, folder, checkpoint, start_score)
                results = _evaluate(config, model, data, hardware, folder, history)
                if start_score is not None:
                    is_regression = compare_with_start(results, start_score, history.best_step, folder)
            _record_results(results, model, folder, replace_files=resume_from is not None)
            if is_regression:
                restore_fallback(model, folder.path)

    model.zero_grad()
    return Run(model.cpu().requires_grad_(), results, folder.path if folder.is_kept else None, config.to_settings())


def fit_classifier(
    config: RunConfig,
    model: ViT,
    data: ImageDataModule,
    hardware: Hardware,
    folder: RunFolder,
    checkpoint: Source | None,
    start_score: StartScore | None,
) -> TrainingHistory:
    """Plan the batches, wrap the model in a `Classifier`, and fit it.

    Args:
        checkpoint: The run's last checkpoint, if it resumes from one. Its data and its ranks must not have changed.
        start_score: The score of a fine-tune's starting weights.
    """
    trainer_config = config.trainer
    select_trainable(model, config)
    if checkpoint is not None:
        restore_images(data, checkpoint, folder)
    loader = data.plan_training(
        model,
        config.resolution,
        seed=config.seed,
        max_epochs=None if trainer_config.max_epochs == -1 else trainer_config.max_epochs,
        max_steps=None if trainer_config.max_steps == -1 else trainer_config.max_steps,
        accumulate_grad_batches=trainer_config.accumulate_grad_batches,
        limit_train_batches=trainer_config.limit_train_batches,
        limit_val_batches=trainer_config.limit_val_batches,
    )
    schedule = loader.schedule
    fingerprint = data_fingerprint(loader.split, data.val_split)
    if checkpoint is not None:
        require_same_labels(fingerprint, checkpoint, folder)
        distributed.run_on_rank_zero(lambda: update_stored_config(config, folder))
    _log_start(model, loader, data, hardware, folder)

    run_metadata = {"recipe": config.to_settings(), **fingerprint, "before": None}
    if start_score is not None:
        run_metadata |= start_score.to_metadata()
    module = Classifier(
        model,
        **asdict(config.optim),
        patch_drop=config.augment.patch_drop,
        # The loader cuts each batch at its step's size, so the module has none to resize.
        resolution={"max_patches": config.resolution.max_patches},
        run_metadata=run_metadata,
    )
    model.set_grad_checkpointing(trainer_config.gradient_checkpointing)
    compiler = create_compiler(trainer_config, schedule, hardware.device)
    if compiler is not None:
        loader.compile_augmentation(compiler.compile_augmentation)
        module.compile_step(compiler)

    metric = _monitored_metric(data)
    metrics_file = MetricsFile(folder.path, _metric_columns(config, model, metric))
    loggers = [metrics_file, *create_loggers(trainer_config, folder.path)]
    monitor = TrainingMonitor(trainer_config, schedule, loggers, compiled=compiler is not None)
    checkpointer = RunCheckpoint(
        folder.path,
        trainer_config.checkpoint_minutes,
        monitor=f"val_{metric}",
        start_score=getattr(start_score.row, metric) if start_score else None,
        # On a part of the validation images, weights that are worse than the start may seem the best.
        keep_start=trainer_config.limit_val_batches is not None,
    )
    callbacks = [ResumeAtStep(schedule.epoch_of), SeedEachBatch(), monitor]
    early_stopping = EarlyStopping(f"val_{metric}", trainer_config.early_stopping_patience or 0)
    if trainer_config.early_stopping_patience:
        callbacks.append(early_stopping)
    trainer = fit(module, data, trainer_config, hardware, callbacks, checkpointer, schedule.num_steps)
    # Lightning calls no hook for a run that had finished already.
    module.on_train_end()
    merge_lora(model)

    return TrainingHistory(
        steps=trainer.global_step,
        finished=trainer.global_step == schedule.num_steps or early_stopping.has_stopped,
        seconds=checkpointer.elapsed_seconds,
        curves=distributed.run_on_rank_zero(metrics_file.curves),
        table_maps=monitor.table_maps,
        best_step=checkpointer.best_step,
        start_score=None if start_score is None else start_score.row,
        stopped_early=early_stopping.has_stopped,
    )


def _monitored_metric(data: ImageDataModule) -> str:
    """Return the metric that chooses best.ckpt."""
    if data.multi_label:
        return "map"
    if data.config.balance != "none":
        return "balanced_top1"
    return "top1"


def _metric_columns(config: RunConfig, model: ViT, monitored_metric: str) -> list[str]:
    columns = list(CLASSIFIER_COLUMNS)
    if monitored_metric != "top1":
        columns.append(f"val_{monitored_metric}")
    columns += [f"val_top1_{format_size(size)}" for size in config.resolution.validation_sizes(model.size)[1:]]
    if model.position is not None:
        columns += TABLE_COLUMNS
    return columns


def _log_start(model: ViT, loader: TrainLoader, data: ImageDataModule, hardware: Hardware, folder: RunFolder) -> None:
    num_trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    sizes = list(dict.fromkeys(map(format_size, loader.schedule.size_schedule.sizes)))
    if len(sizes) <= _MAX_LISTED_SIZES:
        sizes_text = f"size {', '.join(sizes)}"
    else:
        sizes_text = f"{len(sizes)} sizes from {sizes[0]} to {sizes[-1]}"
    val = data.val_dataloader()[0].split
    message = (
        f"Training {num_trainable:,} parameters at {sizes_text} on {hardware.description}: "
        f"{len(loader.split):,} images of {data.num_classes} classes, validated on {len(val):,} of '{val.name}'."
    )
    if folder.is_kept:
        message += f" Writing to {folder.path}."
    logger.info(message)


def _evaluate(
    config: RunConfig,
    model: ViT,
    data: ImageDataModule,
    hardware: Hardware,
    folder: RunFolder,
    history: TrainingHistory,
) -> Results:
    """Score the trained model across the sizes and methods of the `sweep` section."""
    model.provenance = replace(model.provenance, name=config.out or "run")
    name = shareable_name(model.provenance.name)
    methods = config.sweep.method_list
    if not methods:
        has_choice = model.position is not None and config.sweep.sizes != []
        methods = [model.spec.method, "crop"] if has_choice else [model.spec.method]
    context = CommandContext(in_memory=[] if folder.is_kept else [name], sources={name: model.provenance.name})
    try:
        splits = data.scorable_splits()
        sizes = _eval_sizes(config, model)
        results = score_models(
            {name: model}, splits, data.config, hardware, sizes, methods, splits.train, context=context
        )
    except TooFewImagesToScore as error:
        raise TooFewImagesToScore(f"The run has ended, and its weights are in {folder.path / LAST}. {error}") from error
    if distributed.rank() == 0:
        results.training_plots = training_plots(history, data.train_dataloader())

    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    results.training = TrainingSummary(history.steps, history.finished, history.seconds, num_parameters)
    if history.stopped_early:
        results.notes.append(f"Early stopping ended the run at step {history.steps:,}. These are its last weights.")
    elif not history.finished:
        results.notes.append(f"trainer.max_time ended the run at step {history.steps:,}. {folder.resume_hint()}")
    return results


def _eval_sizes(config: RunConfig, model: ViT) -> list[Size]:
    sizes = config.sweep.size_list
    if config.sweep.sizes is None:
        factors = _FINETUNE_SIZE_FACTORS if config.source else DEFAULT_SWEEP_SCALES
        sizes = [size for size in scaled_sizes(model.size, model.patch, factors) if model.supports_size(size)]
    return list(dict.fromkeys([*sizes, model.size]))


def _record_results(results: Results, model: ViT, folder: RunFolder, replace_files: bool) -> None:
    """Give the model its scores, and write the results and the report."""
    assert results.training is not None
    steps = results.training.steps
    scores = () if results.partial else scores_from_results(asdict(results), model)
    model.provenance = replace(model.provenance, scores=scores)

    def write() -> None:
        # A finished run that is resumed and then interrupted keeps its whole results.
        if not (results.partial and read_run_scores(folder.path, steps, model)):
            results.write_into(folder.path, replace=replace_files)

    if folder.is_kept:
        distributed.run_on_rank_zero(write)


def _with_absolute_source(config: RunConfig, source: Source) -> RunConfig:
    """Resolve a source's path, so that the run can be resumed from another working directory."""
    path = Path(source.name).expanduser()
    if source.in_memory or not path.exists():
        return config
    return replace(config, source=str(path.resolve()))


def _default_out(root: str | os.PathLike[str] | None, origin: str, size: Size) -> Path | None:
    """Return a new folder in `root`, named after the run's source or dataset."""
    if root is None:
        return None
    name = Path(root).expanduser() / f"{short_name(origin)}_{format_size(size)}"
    return distributed.run_on_rank_zero(lambda: unused_folder(str(name)))


def _write_config(config: RunConfig, folder: RunFolder) -> None:
    # Reading the data takes a while, and a file may have appeared since the folder was locked.
    require_absent(folder.path, RUN_FILES)
    write_atomically(folder.path / UNSAVED, "")
    write_atomically(folder.path / CONFIG, config.to_yaml())


@contextmanager
def _tidy_after_failure(config: RunConfig, folder: RunFolder, is_new: bool) -> Iterator[None]:
    """Leave a failed run's folder in a true state, and explain running out of memory."""
    try:
        yield
    except (UserError, torch.OutOfMemoryError) as error:
        if distributed.rank() == 0:
            with suppress(OSError, UserError):
                has_begun = not is_new or (folder.path / LAST).exists() or MetricsFile(folder.path).curves()
                if not has_begun:
                    # There is nothing to keep, so the corrected command can use the same folder.
                    for name in (CONFIG, METRICS, BEST, START, UNSAVED):
                        (folder.path / name).unlink(missing_ok=True)
                elif isinstance(error, DivergenceError):
                    write_atomically(folder.path / DIVERGED, "")
        if isinstance(error, torch.OutOfMemoryError):
            raise _out_of_memory_error(config) from error
        raise


def _out_of_memory_error(config: RunConfig) -> UserError:
    batch_size = config.data.batch_size
    remedies = []
    if batch_size > 1:
        accumulation = 2 * config.trainer.accumulate_grad_batches
        remedies.append(
            f"--data.batch_size {math.ceil(batch_size / 2)} --trainer.accumulate_grad_batches {accumulation}"
        )
    if not config.trainer.gradient_checkpointing:
        remedies.append("--trainer.gradient_checkpointing true")
    remedy = ", or ".join(remedies) or "a smaller size or model"
    return UserError(f"The device ran out of memory with batches of {batch_size}. Start again with {remedy}.")

"""What training, fine-tuning and resuming share: the data, the run folder, the fit and the closing sweep."""

import math
import shlex
from dataclasses import asdict, replace
from pathlib import Path

import torch

from vitpe import ranks
from vitpe.atomic import write_atomically
from vitpe.checkpoints.native import BEST, LAST
from vitpe.config.files import read_config
from vitpe.config.run import CONFIG, RunConfig
from vitpe.console import note
from vitpe.data.readers.dataset import DEFAULT_HOLDOUT, choose_splits, locate, read_training_dataset
from vitpe.data.split import DatasetSplits
from vitpe.errors import Stopped, UserError
from vitpe.model.vit import ViT
from vitpe.report import files as report_files
from vitpe.report.training_plots import training_plots
from vitpe.settings import build, plain
from vitpe.sizes import Size, format_size, parse_size, scaled_sizes
from vitpe.training import metrics_file
from vitpe.training.classifier import Classifier
from vitpe.training.patch_drop import PatchDrop
from vitpe.training.trainer import Fit, check_logger, fit
from vitpe.transfer.results import Results, Row, Training
from vitpe.workflows.folders import free_folder, holding
from vitpe.workflows.run_data import training_data
from vitpe.workflows.scoring import HALF_TO_TWICE, score

FILES = (CONFIG, LAST, BEST, metrics_file.FILE, *report_files.FILES)
# A fine-tune is short, and scoring at twice its size could take longer than it does.
_AROUND_A_FINE_TUNE = (0.75, 1.0, 1.25)
_EPOCHS, _FINE_TUNE_IMAGES = 10, 2_000


class Run:
    """Making one checks what can be checked at once. Nothing is written until `fit`.

    `model` is there for its size, by which `auto` chooses the precision. It needs no weights or head.
    """

    def __init__(self, config: RunConfig, default_out: str, resuming: Path | None, model: ViT) -> None:
        self.config = replace(config, data=replace(config.data, dataset=locate(config.data.dataset)))
        check_logger(config.trainer)
        self.hardware = config.trainer.start_hardware().suited_to(model)
        self.out = resuming or ranks.on_first(lambda: free_folder(config.out, default_out, FILES))
        self.resuming = resuming is not None

    def read_data(self) -> DatasetSplits:
        splits = read_training_dataset(self.config.data)
        if not self.config.data.holdout and not (splits.train and splits.val):
            # Stored with the run, so that no later command scores it on the images that it was trained on.
            self.config = replace(self.config, data=replace(self.config.data, holdout=DEFAULT_HOLDOUT))
        splits = choose_splits(splits, self.config.data, need_both=True)
        for line in splits.notes:
            note(line)
        return splits

    def score(self, name: str, model: ViT, splits: DatasetSplits, sizes: list[Size], methods: list[str]) -> Results:
        return score({name: model}, splits, self.config.data, self.hardware, sizes, methods, splits.train)

    def fit(
        self, model: ViT, splits: DatasetSplits, before: Row | None = None, trained_on: str | None = None
    ) -> Results:
        """`trained_on` is what a checkpoint says of its data and ranks, which must not have changed."""
        config = self._resolved(model, splits)
        with holding(self.out, () if self.resuming else FILES):
            ranks.on_first(lambda: self._store(config))
            try:
                trained, outcome = self._train(config, model, splits, before, trained_on)
            except (KeyboardInterrupt, SystemExit, Stopped) as stop:
                note(f"Stopped. {self._how_to_resume()}")
                raise stop if isinstance(stop, Stopped) else KeyboardInterrupt from None
            except torch.OutOfMemoryError as error:
                self._forget_if_unstarted()
                raise _out_of_memory(config) from error
            except UserError:
                self._forget_if_unstarted()
                raise

            methods = config.sweep.methods or [model.spec.method, *(["crop"] if model.position else [])]
            results = self.score(str(self.out), trained, splits, _sweep_sizes(config, model), methods)
            parameters = sum(parameter.numel() for parameter in model.parameters())
            results.before = before
            results.training = Training(outcome.steps, outcome.finished, outcome.seconds, parameters)
            if not outcome.finished:
                results.notes.append(
                    f"trainer.max_time ended the run at step {outcome.steps:,}. {self._how_to_resume()}"
                )
            ranks.on_first(lambda: report_files.write_results(results, self.out, training_plots(outcome)))
        return results

    def _train(
        self, config: RunConfig, model: ViT, splits: DatasetSplits, before: Row | None, trained_on: str | None
    ) -> tuple[ViT, Fit]:
        data = training_data(config, model, splits, self.hardware.device)
        setting = f"{len(data.train):,} images (labels {data.train.checksum():08x}) on {ranks.count()} device(s)"
        if trained_on not in (None, setting):
            raise UserError(
                f"The run trained with {trained_on}, and now has {setting}, so it cannot go on unchanged. "
                f"Restore that, or start from its weights with: vitpe finetune {self.out}"
            )
        trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        sizes = list(dict.fromkeys(format_size(stage.size) for stage in data.schedule.stages))
        at = f"size {', '.join(sizes)}" if len(sizes) < 7 else f"{len(sizes)} sizes from {sizes[0]} to {sizes[-1]}"
        note(
            f"Training {trainable:,} parameters at {at} on {self.hardware.explained}: "
            f"{len(data.train):,} images of {len(splits.classes)} classes, validated on {len(data.val):,} of "
            f"'{data.val.name}'. Writing to {self.out}."
        )
        areas = [math.prod(stage.size) for stage in data.schedule.stages]
        if not min(areas) <= math.prod(model.spec.size) <= max(areas):
            note(f"Warning: size is {format_size(model.spec.size)}, but the resolution section trains only at {at}.")
        history = {"recipe": config.to_settings(), "trained_on": setting, "before": before and asdict(before)}
        patch_drop = PatchDrop(config.augment.patch_drop, config.resolution.max_patches)
        module = Classifier(
            model, config.optim, data.schedule, patch_drop, history, [view.size for view in data.views[1:]]
        )
        outcome = fit(module, data, config.trainer, self.hardware, self.out)
        return module.scored_model, outcome

    def _store(self, config: RunConfig) -> None:
        """Of what a resume changes, only the precision lasts."""
        if self.resuming:
            stored = build(RunConfig, read_config(self.out / CONFIG))
            if stored.trainer.precision == config.trainer.precision:
                return
            config = replace(stored, trainer=replace(stored.trainer, precision=config.trainer.precision))
        write_atomically(self.out / CONFIG, config.to_yaml())

    def _forget_if_unstarted(self) -> None:
        """A run that fails before its first step has nothing to keep, so the corrected command can use its folder."""
        if ranks.rank() == 0 and not self.resuming and not metrics_file.MetricsFile(self.out).curves():
            for name in (CONFIG, metrics_file.FILE):
                (self.out / name).unlink(missing_ok=True)

    def _how_to_resume(self) -> str:
        return f"To go on: vitpe train --resume {shlex.quote(str(self.out))}"

    def _resolved(self, model: ViT, splits: DatasetSplits) -> RunConfig:
        """The config with everything that was looked up written out, so that training from it repeats the run."""
        data = replace(self.config.data, **plain(asdict(model.spec.preprocessing)))
        if data.classes is not None:
            data.classes = list(splits.classes)
        height, width = model.spec.size
        size = height if height == width else format_size(model.spec.size)
        epochs = self._epochs(len(splits.train or ()))
        trainer = replace(self.config.trainer, max_epochs=epochs, precision=self.hardware.precision)
        if ranks.count() > 1 and isinstance(self.hardware.devices, int):
            trainer = replace(trainer, devices=self.hardware.devices, num_nodes=self.hardware.nodes)
        return replace(self.config, size=size, out=str(self.out), data=data, trainer=trainer)

    def _epochs(self, images: int) -> int:
        trainer = self.config.trainer
        if trainer.max_epochs is not None or trainer.max_steps > 0:
            return trainer.max_epochs or -1
        return min(math.ceil(_FINE_TUNE_IMAGES / images), _EPOCHS) if self.config.source else _EPOCHS


def check_sizes(config: RunConfig, model: ViT, own: Size) -> None:
    trained = [size for size, _ in config.resolution.training_sizes(own, model.patch)]
    for size in (*trained, *config.resolution.validation_sizes(own), *map(parse_size, config.sweep.sizes or ())):
        model.grid_at(size)


def _sweep_sizes(config: RunConfig, model: ViT) -> list[Size]:
    around = scaled_sizes(model.spec.size, model.patch, _AROUND_A_FINE_TUNE if config.source else HALF_TO_TWICE)
    sizes = [parse_size(size) for size in config.sweep.sizes or ()] or filter(model.takes, around)
    return list(dict.fromkeys([*sizes, model.spec.size]))


def _out_of_memory(config: RunConfig) -> UserError:
    batch, accumulation = config.data.batch_size, config.trainer.accumulate_grad_batches
    cures = [f"--data.batch_size {math.ceil(batch / 2)} --trainer.accumulate_grad_batches {2 * accumulation}"] * (
        batch > 1
    )
    cures += ["--trainer.gradient_checkpointing true"] * (not config.trainer.gradient_checkpointing)
    return UserError(
        f"The device ran out of memory with batches of {batch}. Start again with "
        f"{', or '.join(cures) or 'a smaller size or model'}."
    )

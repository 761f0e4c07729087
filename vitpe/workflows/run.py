"""What training, fine-tuning and resuming share: the data, the run folder, the fit and the closing sweep."""

import math
import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from vitpe import ranks
from vitpe.atomic import write_atomically
from vitpe.checkpoints.native import BEST, LAST
from vitpe.checkpoints.scores import scores_in
from vitpe.config.files import read_config
from vitpe.config.resolve import written_out
from vitpe.config.run import CONFIG, RunConfig
from vitpe.config.stored import stored_config
from vitpe.console import note
from vitpe.data.readers.dataset import locate
from vitpe.data.split import DatasetSplits
from vitpe.errors import Stopped, UserError
from vitpe.folders import free_folder, holding, short_name, unused_folder
from vitpe.model.vit import ViT
from vitpe.report import files as report_files
from vitpe.report.results import Results
from vitpe.report.training_plots import training_plots
from vitpe.settings import Settings
from vitpe.sizes import Size, format_size, parse_size, scaled_sizes
from vitpe.training import metrics_file
from vitpe.training.classifier import Classifier
from vitpe.training.run_data import RunData
from vitpe.training.trainer import Fit, check_logger, fit
from vitpe.transfer.results import Training
from vitpe.workflows.before_after import Before, compare_with_start
from vitpe.workflows.next_step import Context
from vitpe.workflows.scoring import HALF_TO_TWICE, score

FILES = (CONFIG, LAST, BEST, metrics_file.FILE, *report_files.FILES)
# Begins the name of a folder that is deleted when its run ends.
SCRATCH = "vitpe-scratch-"
# A fine-tune is short, and scoring at twice its size could take longer than it does.
_AROUND_A_FINE_TUNE = (0.75, 1.0, 1.25)


@dataclass(frozen=True)
class Run:
    """What a run ends with.

    Attributes:
        model: The last weights, or their moving average, on the CPU and in eval mode.
        results: The closing sweep.
        folder: Where its files are. None if the settings named no `out`.
        config: Every setting that it ran with. `vitpe.train(run.config)` repeats it, given another `out`.
    """

    model: ViT = field(repr=False)
    results: Results
    folder: Path | None
    config: Settings = field(repr=False)

    def _repr_html_(self) -> str:
        return self.results._repr_html_()


class Runner:
    """Making one checks what can be checked at once. Nothing is written until `fit`.

    `origin` and `size` name the folder if the config does not. The size of `model` decides an `auto` precision.
    """

    def __init__(self, config: RunConfig, origin: str, size: Size, resuming: Path | None, model: ViT) -> None:
        self.config, self.resuming = config, resuming is not None
        locate(config.data.dataset)
        check_logger(config.trainer)
        self.hardware = config.trainer.start_hardware().suited_to(model)
        default = f"runs/{short_name(origin)}_{format_size(size)}"
        self.out = resuming or ranks.on_first(lambda: free_folder(config.out or unused_folder(default), FILES))
        self.kept = not self.out.name.startswith(SCRATCH)
        self.data = RunData(config.data, config.augment)
        self.warnings: list[str] = []

    def read_data(self) -> DatasetSplits:
        self.data.setup()
        self.config = replace(self.config, data=self.data.config)
        return self.data.splits

    def score(self, name: str, model: ViT, sizes: list[Size], methods: list[str], closely: bool = True) -> Results:
        splits = replace(self.data.splits, notes=(*self.data.splits.notes, *self.warnings))
        return score(
            {name: model},
            splits,
            self.config.data,
            self.hardware,
            sizes,
            methods,
            splits.train,
            closely=closely,
            context=Context([] if self.kept else [name]),
        )

    def fit(self, model: ViT, before: Before | None = None, trained_on: str | None = None) -> Run:
        """`trained_on` is what a checkpoint says of its data and ranks, which must not have changed."""
        config = written_out(self.config, model.spec, self.data.splits, self.hardware)
        config = replace(config, out=str(self.out) if self.kept else None)
        with holding(self.out, () if self.resuming else FILES):
            ranks.on_first(lambda: self._store(config))
            try:
                outcome = self._train(config, model, before, trained_on)
            except (KeyboardInterrupt, SystemExit, Stopped) as stop:
                note(f"Stopped. {self._how_to_resume()}")
                raise stop if isinstance(stop, Stopped) else KeyboardInterrupt from None
            except torch.OutOfMemoryError as error:
                self._forget_if_unstarted()
                raise _out_of_memory(config) from error
            except UserError:
                self._forget_if_unstarted()
                raise

            model.provenance = replace(model.provenance, name=config.out or "run")
            methods = config.sweep.methods or [model.spec.method, *(["crop"] if model.position else [])]
            results = self.score(model.provenance.name, model, _sweep_sizes(config, model), methods)
            parameters = sum(parameter.numel() for parameter in model.parameters())
            results.training_plots = training_plots(outcome) if ranks.rank() == 0 else ()
            if before is not None:
                compare_with_start(results, before, outcome, self.out / BEST if self.kept else None)
            results.training = Training(outcome.steps, outcome.finished, outcome.seconds, parameters)
            model.provenance = replace(
                model.provenance, scores=() if results.partial else scores_in(asdict(results), model)
            )
            if not outcome.finished:
                results.notes.append(
                    f"trainer.max_time ended the run at step {outcome.steps:,}. {self._how_to_resume()}"
                )
            if self.kept:
                ranks.on_first(
                    lambda: report_files.write_results(results, self.out, results.training_plots, results.close_look)
                )
        model.zero_grad()
        return Run(model.cpu().requires_grad_(), results, self.out if self.kept else None, config.to_settings())

    def _train(self, config: RunConfig, model: ViT, before: Before | None, trained_on: str | None) -> Fit:
        data = self.data
        data.plan(model, config.resolution, config.trainer, config.seed)
        train, val = data.train_loader.batches.split, data.val_loaders[0].batches.split
        setting = f"{len(train):,} images (labels {train.checksum():08x}) on {ranks.count()} device(s)"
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
            f"{len(train):,} images of {data.num_classes} classes, validated on {len(val):,} of "
            f"'{val.name}'.{f' Writing to {self.out}.' if self.kept else ''}"
        )
        areas = [math.prod(stage.size) for stage in data.schedule.stages]
        if not min(areas) <= math.prod(model.spec.size) <= max(areas):
            note(f"Warning: size is {format_size(model.spec.size)}, but the resolution section trains only at {at}.")
        # The loader makes each batch at its step's size, so the module has none to change.
        patches: Settings = {
            "patch_drop": config.augment.patch_drop,
            "resolution": {"max_patches": config.resolution.max_patches},
        }
        module = Classifier(model, **asdict(config.optim), **patches)
        module.run_record = {"recipe": config.to_settings(), "trained_on": setting, "before": None}
        if before is not None:
            module.run_record |= {"before": asdict(before.row), "before_outcome": before.outcome}
        return fit(module, data, config.trainer, self.hardware, self.out, before.row if before else None)

    def _store(self, config: RunConfig) -> None:
        """Of what a resume changes, only the precision lasts."""
        if self.resuming:
            stored = stored_config(read_config(self.out / CONFIG))
            if stored.trainer.precision == config.trainer.precision:
                return
            config = replace(stored, trainer=replace(stored.trainer, precision=config.trainer.precision))
        write_atomically(self.out / CONFIG, config.to_yaml())

    def _forget_if_unstarted(self) -> None:
        """A run that fails before its first step has nothing to keep, so the corrected command can use its folder."""
        if ranks.rank() == 0 and not self.resuming and not metrics_file.MetricsFile(self.out).curves():
            for name in (CONFIG, metrics_file.FILE, BEST):
                (self.out / name).unlink(missing_ok=True)

    def _how_to_resume(self) -> str:
        if not self.kept:
            return "A run can be resumed only if its settings name a folder, as out."
        return f"To go on: vitpe train --resume {shlex.quote(str(self.out))}"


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

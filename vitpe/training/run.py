"""What training, fine-tuning and resuming share: the data, the run folder, the fit and the closing sweep."""

import logging
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from vitpe.checkpoints.scores import scores_in, scores_of_a_run
from vitpe.checkpoints.source import Source
from vitpe.config.parsing import read_config
from vitpe.config.resolve import written_out
from vitpe.config.schema import RunConfig
from vitpe.config.stored import stored_config
from vitpe.data.config import LABEL_KEYS, PLACE_KEYS
from vitpe.data.leakage import NoScore
from vitpe.data.readers.dataset import locate
from vitpe.data.split import DatasetSplits
from vitpe.evaluation.next_step import Context
from vitpe.evaluation.report import files as report_files
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.results import Training
from vitpe.evaluation.scoring import HALF_TO_TWICE, score
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_size, parse_size, scaled_sizes
from vitpe.training import metrics_file
from vitpe.training.before_after import SELECTED_START, Before, compare_with_start, restore_fallback
from vitpe.training.classifier import Classifier
from vitpe.training.endings import explaining_the_end, how_to_resume
from vitpe.training.plots import training_plots
from vitpe.training.rescue import rescuing
from vitpe.training.run_data import RunData
from vitpe.training.trainer import Fit, check_logger, fit
from vitpe.training.unchanged import data_record, require_same_images, require_same_labels
from vitpe.utils import distributed
from vitpe.utils.atomic import unused_folder, write_atomically
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import BEST, CONFIG, DIVERGED, LAST, START, UNSAVED, lock_dir, require_absent, short_name
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)

FILES = (CONFIG, LAST, BEST, START, metrics_file.FILE, *report_files.FILES)
# Begins the name of a folder that is deleted when its run ends.
SCRATCH = "vitpe-scratch-"
# A fine-tune is short, and scoring at twice its size could take longer than it does.
_AROUND_A_FINE_TUNE = (0.75, 1.0, 1.25)


@dataclass(frozen=True)
class Run:
    """What a run ends with.

    Attributes:
        model: The last weights, or their moving average, on the CPU and in eval mode. After a fine-tune whose score
            fell clearly or by 5 points, the better weights that its folder stands for.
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
    `claims` holds a new run's folder until the job ends. One that is `resuming` has been claimed already.
    """

    def __init__(
        self, config: RunConfig, origin: str, size: Size, resuming: Path | None, model: ViT, claims: ExitStack
    ) -> None:
        self.config, self.resuming = config, resuming is not None
        locate(config.data.dataset)
        check_logger(config.trainer)
        self.hardware = config.trainer.start_hardware().suited_to(model)
        default = f"runs/{short_name(origin)}_{format_size(size)}"
        out = config.out or distributed.run_on_rank_zero(lambda: unused_folder(default))
        self.out = resuming or claims.enter_context(lock_dir(out, FILES))
        self.kept = not self.out.name.startswith(SCRATCH)
        self.data = RunData(config.data, config.augment)
        self.start_was_selected = False

    def read_data(self, trained: ViT | None = None) -> DatasetSplits:
        """The holdout of a model that is `trained` already is kept."""
        if trained is not None:
            self.data.keep_holdout_of(trained)
        self.data.setup()
        self.config = replace(self.config, data=self.data.config)
        return self.data.splits

    def score(self, source: str, model: ViT, sizes: list[Size], methods: list[str], closely: bool = True) -> Results:
        name = shareable_name(source)
        splits = self.data.scorable_splits()
        return score(
            {name: model},
            splits,
            self.config.data,
            self.hardware,
            sizes,
            methods,
            splits.train,
            closely=closely,
            context=Context([] if self.kept else [name], sources={name: source}),
        )

    def fit(self, model: ViT, before: Before | None = None, resumed: Source | None = None) -> Run:
        """`resumed` is the run's last checkpoint, whose data and ranks must not have changed."""
        config = written_out(self.config, model.spec, self.data.splits, self.hardware)
        config = replace(config, out=str(self.out) if self.kept else None)
        if resumed is None:
            distributed.run_on_rank_zero(lambda: self._store(config))
        with rescuing(model, self.out, config.to_settings()), explaining_the_end(self.out, config, self.resuming):
            outcome = self._train(config, model, before, resumed)
            results = self._close(config, model, before, outcome)
        model.zero_grad()
        return Run(model.cpu().requires_grad_(), results, self.out if self.kept else None, config.to_settings())

    def _close(self, config: RunConfig, model: ViT, before: Before | None, outcome: Fit) -> Results:
        model.provenance = replace(model.provenance, name=config.out or "run")
        methods = config.sweep.methods or [model.spec.method, *(["crop"] if model.position else [])]
        try:
            results = self.score(model.provenance.name, model, _sweep_sizes(config, model), methods)
        except NoScore as error:
            raise NoScore(f"The run has ended, and its weights are in {self.out / LAST}. {error}") from error
        if self.start_was_selected:
            results.notes.append(SELECTED_START)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        results.training_plots = training_plots(outcome) if distributed.rank() == 0 else ()
        fell = before is not None and compare_with_start(results, before, outcome, self.out, self.kept)
        results.training = Training(outcome.steps, outcome.finished, outcome.seconds, parameters)
        model.provenance = replace(
            model.provenance, scores=() if results.partial else scores_in(asdict(results), model)
        )
        if not outcome.finished:
            results.notes.append(f"trainer.max_time ended the run at step {outcome.steps:,}. {how_to_resume(config)}")

        def write() -> None:
            # A finished run that is resumed and then interrupted keeps its whole results.
            if not (results.partial and scores_of_a_run(self.out, outcome.steps, model)):
                results.write_into(self.out, replace=self.resuming)

        if self.kept:
            distributed.run_on_rank_zero(write)
        if fell:
            restore_fallback(model, self.out)
        return results

    def _train(self, config: RunConfig, model: ViT, before: Before | None, resumed: Source | None) -> Fit:
        data = self.data
        if resumed is not None:
            require_same_images(data, resumed, self.out)
            data.resumes = True
        data.plan(model, config.resolution, config.trainer, config.seed)
        train, val = data.train_loader.batches.split, data.val_loaders[0].batches.split
        if resumed is not None:
            require_same_labels(data, resumed, self.out)
            distributed.run_on_rank_zero(lambda: self._store(config))
        trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        sizes = list(dict.fromkeys(format_size(stage.size) for stage in data.schedule.stages))
        at = f"size {', '.join(sizes)}" if len(sizes) < 7 else f"{len(sizes)} sizes from {sizes[0]} to {sizes[-1]}"
        logger.info(
            f"Training {trainable:,} parameters at {at} on {self.hardware.explained}: "
            f"{len(train):,} images of {data.num_classes} classes, validated on {len(val):,} of "
            f"'{val.name}'.{f' Writing to {self.out}.' if self.kept else ''}"
        )
        # The loader makes each batch at its step's size, so the module has none to change.
        patches: Settings = {
            "patch_drop": config.augment.patch_drop,
            "resolution": {"max_patches": config.resolution.max_patches},
        }
        module = Classifier(model, **asdict(config.optim), **patches)
        module.run_record = {"recipe": config.to_settings(), **data_record(data), "before": None}
        if before is not None:
            module.run_record |= {"before": asdict(before.row), "before_outcome": before.outcome}
            module.run_record["start_was_selected"] = self.start_was_selected
        return fit(module, data, config.trainer, self.hardware, self.out, before.row if before else None)

    def _store(self, config: RunConfig) -> None:
        """Of what a resume changes, only the precision and how the data is found and read last."""
        stored = None
        if not self.resuming:
            # Reading the data takes a while, and a file may have appeared since the claim.
            require_absent(self.out, FILES)
        else:
            stored = stored_config(read_config(self.out / CONFIG))
            places = {key: getattr(config.data, key) for key in (*PLACE_KEYS, *LABEL_KEYS)}
            trainer = replace(stored.trainer, precision=config.trainer.precision)
            config = replace(stored, trainer=trainer, data=replace(stored.data, **places))
            (self.out / DIVERGED).unlink(missing_ok=True)
        if not (self.out / LAST).exists():
            write_atomically(self.out / UNSAVED, "")
        if config != stored:
            write_atomically(self.out / CONFIG, config.to_yaml())


def _sweep_sizes(config: RunConfig, model: ViT) -> list[Size]:
    around = scaled_sizes(model.spec.size, model.patch, _AROUND_A_FINE_TUNE if config.source else HALF_TO_TWICE)
    sizes = [parse_size(size) for size in config.sweep.sizes or ()] or filter(model.takes, around)
    return list(dict.fromkeys([*sizes, model.spec.size]))

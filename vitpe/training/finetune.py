"""What a fine-tune adds to a run: its starting model and score, and a guard against ending with worse weights."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from vitpe.checkpoints.load import read_source
from vitpe.checkpoints.source import Source
from vitpe.config.schema import RunConfig
from vitpe.data.classes import head_matches_classes
from vitpe.data.datamodule import ImageDataModule
from vitpe.data.value_range import require_unclipped, with_value_range
from vitpe.evaluation.evaluate import score_models
from vitpe.evaluation.intervals import Outcome, compare_outcomes
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.results import Row
from vitpe.models.lora import add_lora
from vitpe.models.param_groups import parameters_with_roles
from vitpe.models.resize import ResizeSpec
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_size
from vitpe.training.create_model import model_from_source
from vitpe.training.linear_probe import fit_head
from vitpe.utils import distributed
from vitpe.utils.atomic import unused_folder
from vitpe.utils.hardware import Hardware
from vitpe.utils.image_record import is_among
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import BEST, LAST, RunFolder, fallback_checkpoint, format_command, is_regression
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)

_MAX_IMAGES_FOR_AUTO_PROBE = 2_000
_SELECTED_START_NOTE = "The score before fine-tuning is too high, since these images chose those weights."


@dataclass(frozen=True)
class StartScore:
    """The score of a fine-tune's starting weights.

    Attributes:
        row: The row of results.
        outcome: Which images they had right, for a paired comparison. Format 1 did not store it.
        was_selected: The same validation images had chosen the source's weights.
    """

    row: Row
    outcome: Outcome | None
    was_selected: bool = False

    @classmethod
    def from_checkpoint(cls, checkpoint: Source) -> Self | None:
        """Return the score that a resumed run's checkpoint stores, if the run is a fine-tune."""
        if not checkpoint.before:
            return None
        return cls(Row(**checkpoint.before), checkpoint.before_outcome, checkpoint.start_was_selected)

    def to_metadata(self) -> Settings:
        """Return the keys under which a checkpoint stores it."""
        return {"before": asdict(self.row), "before_outcome": self.outcome, "start_was_selected": self.was_selected}


def choose_tuning(config: RunConfig, source: Source, size: Size, data: ImageDataModule) -> RunConfig:
    """Settle `new_head` and `tune` for this data. The config records them, so that a resume trains the same weights."""
    spec = source.model.spec
    # A run ends in timm, which has no place for a head that reads the mean patch too.
    new_head = config.new_head or spec.concat_mean_patch or not head_matches_classes(data.splits, spec)
    tune = config.tune
    if tune == "auto":
        # A backbone has to train if it is a small one of vitpe's, has a new first layer, or sees fewer pixels.
        is_backbone_ready = source.recipe is None and not source.resized and math.prod(size) >= math.prod(spec.size)
        is_small_job = len(data.splits.train or ()) < _MAX_IMAGES_FOR_AUTO_PROBE
        tune = "probe" if new_head and source.model.provenance.trained and is_backbone_ready and is_small_job else "all"
        if tune == "probe":
            logger.info("A new head on so few images is fitted as a probe. To train the backbone too, add --tune all.")
    return replace(config, tune=tune, new_head=new_head or tune == "probe")


def create_finetune_model(
    config: RunConfig, source: Source, size: Size, data: ImageDataModule, hardware: Hardware
) -> tuple[ViT, ResizeSpec]:
    """Resize the source, and give it a head of zeros if `config.new_head`. Also return how it was resized."""
    source_model = source.model
    train = data.splits.train
    assert train is not None
    require_unclipped(data.splits, config.data, source_model)
    preprocessing = source_model.preprocessing
    if config.new_head:
        preprocessing = config.data.preprocessing(preprocessing.with_default_decoding())
    # Before the probe, which must see the images as training will.
    source_model.spec = replace(source_model.spec, preprocessing=with_value_range(train, preprocessing))
    # Before any work, in case there can be no score.
    splits = data.scorable_splits()

    torch.default_generator.manual_seed(config.seed)
    new_classes = splits.classes if config.new_head else None
    # A probe reads each image once, so its auto chooses without any.
    calibration = None if config.tune == "probe" else train
    model, resize = model_from_source(source, config.model, size, config.method, new_classes, hardware, calibration)
    if config.new_head:
        source.reinitialized.append(f"the head ({len(splits.classes)} classes, from a linear probe)")
    logger.info(source.report())
    # The validation images may have chosen the source. They did not choose the weights that this run ends with.
    model.provenance = replace(model.provenance, selected=False)
    return model, resize


def start_finetune(
    config: RunConfig, source: Source, model: ViT, resize: ResizeSpec, data: ImageDataModule, hardware: Hardware
) -> StartScore:
    """Fit the model's head if it is new, and score the model before any training."""
    splits = data.scorable_splits()
    train = splits.train
    assert train is not None
    if config.new_head:
        fit_head(model, train, hardware, config.data.workers)
    size = model.size
    name = shareable_name(source.name)
    results = score_models(
        {name: model}, splits, config.data, hardware, [size], [model.spec.method], train, error_analysis=False
    )
    if results.partial:
        raise KeyboardInterrupt
    row = replace(results.native, method=config.method or "auto", settings=resize.settings(model))
    start = StartScore(row, results.native_outcome, _was_selected_on_val(source.model, data))
    message = f"Before fine-tuning: {row.score:.1f}% {row.measure} at {format_size(size)}."
    if start.was_selected:
        message += f" {_SELECTED_START_NOTE}"
    logger.info(message)
    return start


def _was_selected_on_val(model: ViT, data: ImageDataModule) -> bool:
    val = data.splits.val
    if not (model.provenance.selected and val):
        return False
    return bool(is_among(val.content_hashes, model.provenance.images.scored).any())


def select_trainable(model: ViT, config: RunConfig) -> None:
    """Leave trainable only the parameters that `config.tune` names, and add its LoRA layers."""
    num_blocks = config.tune_blocks or math.ceil(len(model.adapter.blocks) / 3)
    for parameter, role in parameters_with_roles(model):
        if config.tune == "head":
            is_trainable = role.in_head
        elif config.tune == "table_norms":
            is_trainable = role.kind in ("position", "norm") or (role.in_head and config.new_head)
        elif config.tune == "lora":
            is_trainable = role.in_head or role.kind == "position"
        elif config.tune == "last_blocks":
            is_trainable = role.depth <= num_blocks
        else:
            is_trainable = True
        parameter.requires_grad_(is_trainable)
    if config.tune == "lora":
        add_lora(model.adapter.blocks, config.lora_rank, config.seed)


def compare_with_start(results: Results, start: StartScore, best_step: int | None, folder: RunFolder) -> bool:
    """Add the change in score to a fine-tune's results and recommendation. Return whether it is a regression."""
    if start.was_selected:
        results.notes.append(_SELECTED_START_NOTE)
    end = results.native
    change = compare_outcomes(results.native_outcome, start.outcome or {})
    results.before = start.row
    results.change = change

    measure = "mAP" if end.map is not None else "Top-1"
    size = format_size(end.size)
    summary = f"{measure} at {size}: {start.row.score:.1f}% before fine-tuning, {end.score:.1f}% after"
    if change is not None:
        summary += f". That is {change} points, {'a clear change' if change.is_significant else 'within the noise'}"
    if change is None or not is_regression(change.points, change.high):
        # The last line is the command to run next.
        results.recommendation.insert(-1, f"{summary}.")
        return False

    if not change.is_significant:
        summary += ", but a large fall"
    fallback = fallback_checkpoint(folder.path).name
    weights = "the starting weights"
    if best_step and fallback == BEST:
        weights = f"the better weights of step {best_step:,}"
    if folder.is_kept:
        export_folder = unused_folder(f"{folder.path.name}_{size}")
        results.recommendation = [
            f"{summary}. So {folder.path} now stands for {weights}, in {fallback}. "
            f"The scores above are those of {LAST}.",
            f"Next: {format_command('export', folder.path, '--out', export_folder)}",
        ]
    else:
        results.recommendation = [f"{summary}. So the model that is returned has {weights}."]
    return True


def restore_fallback(model: ViT, folder: Path) -> None:
    """Load the weights that a run's folder stands for after a regression."""

    def read() -> tuple[dict[str, Tensor], bool]:
        fallback = read_source(fallback_checkpoint(folder)).model
        return fallback.state_dict(), fallback.provenance.selected

    state_dict, selected = distributed.run_on_rank_zero(read)
    model.load_state_dict(state_dict)
    model.provenance = replace(model.provenance, scores=(), selected=selected)

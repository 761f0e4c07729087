"""The three ways in which a run gets its model: new, moved from a SOURCE, or from its own last checkpoint."""

import logging
import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from vitpe.checkpoints.load import read_source
from vitpe.checkpoints.source import Source
from vitpe.config.schema import RunConfig
from vitpe.config.stored import as_it_was_trained
from vitpe.data.class_map import names_every_class
from vitpe.data.config import DataConfig
from vitpe.data.depth import require_unclipped, with_value_range
from vitpe.data.readers.dataset import locate, read_dataset
from vitpe.data.readers.split_columns import SplitError
from vitpe.errors import UserError, first_few
from vitpe.evaluation.results import Row
from vitpe.models.param_groups import parameters_with_roles
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, format_size, parse_size
from vitpe.training.before_after import SELECTED_START, Before
from vitpe.training.cpu_advice import advice_for_a_cpu
from vitpe.training.create_model import check_move, moved_model, new_model, new_spec
from vitpe.training.new_head import fit_head
from vitpe.training.run import Run, Runner
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.image_record import among
from vitpe.utils.run_folder import LAST, command, has_lost_its_checkpoint, lock_dir, without_last

logger = logging.getLogger(__name__)


@restore_global_state()
def start_run(config: RunConfig, source: Source | None = None, resuming: Path | None = None) -> Run:
    """With no `out`, the run gets a new folder under runs/. `resuming` is the folder of one that has begun."""
    with ExitStack() as claims:
        if resuming:
            # The ranks have to meet before the first of them takes the lock.
            replace(config.trainer, precision="auto").start_hardware()
            claims.enter_context(lock_dir(resuming))
        return _start(config, source, resuming, claims)


def _start(config: RunConfig, source: Source | None, resuming: Path | None, claims: ExitStack) -> Run:
    if resuming and (resuming / LAST).is_file():
        return _resume(config, resuming, claims)
    if resuming and has_lost_its_checkpoint(resuming):
        raise UserError(
            f"{resuming / LAST} is gone, and starting again there would overwrite the run's other files. "
            f"Put it back. {without_last(resuming)}"
        )
    if config.source is not None:
        return _fine_tune(config, source or read_source(config.source, config.model), resuming, claims)
    spec = check_new_model(config)
    outline = _outline(spec)
    _require_size_is_trained(config, outline, spec.size, resuming)
    runner = Runner(config, config.data.dataset or "", spec.size, resuming, outline, claims)
    if runner.hardware.device.type == "cpu" and (advice := advice_for_a_cpu(config, outline)):
        logger.info(advice)
    splits = runner.read_data()
    assert splits.train is not None
    spec = replace(spec, classes=splits.classes, preprocessing=with_value_range(splits.train, spec.preprocessing))
    torch.default_generator.manual_seed(config.seed)
    return runner.fit(new_model(spec, config.model))


def check_new_model(config: RunConfig) -> ModelSpec:
    """Find a wrong size or argument before any data is read. Gives the spec, without classes."""
    if config.model.name is None or config.size is None:
        raise UserError("Training needs model.name and size. Start from a config: vitpe train --config quickstart.yaml")
    if config.tune != "all" or config.method or config.new_head:
        raise UserError(
            "tune, method and new_head apply to a model that is trained already. Use vitpe finetune SOURCE."
        )
    spec = new_spec(config.model, parse_size(config.size), config.data.preprocessing(Preprocessing()))
    _check_sizes(config, _outline(spec), spec.size)
    return spec


def check_fine_tune(config: RunConfig, source: Source) -> Size:
    preprocessing = config.data.preprocessing(source.model.preprocessing)
    size = check_move(source, config.model, config.size, config.method, preprocessing)
    _check_sizes(config, source.model, size)
    return size


def _fine_tune(config: RunConfig, source: Source, resuming: Path | None, claims: ExitStack) -> Run:
    size, old = check_fine_tune(config, source), source.model
    _require_size_is_trained(config, old, size, resuming)
    if not source.in_memory and (path := Path(source.name).expanduser()).exists():
        config = replace(config, source=str(path.resolve()))
    runner = Runner(config, source.name, size, resuming, old, claims)
    splits = runner.read_data(old)
    assert splits.train is not None
    require_unclipped(splits, config.data, old)
    # A run ends in timm, which has no place for a head that reads the mean patch too.
    new_head = config.new_head or old.spec.concat_mean_patch or not names_every_class(splits, old.spec)
    if new_head:
        old.spec = replace(old.spec, preprocessing=config.data.preprocessing(old.preprocessing.with_default_decoding()))
    # Before the probe, which must see the images as training will.
    old.spec = replace(old.spec, preprocessing=with_value_range(splits.train, old.preprocessing))
    # Before any work, in case there can be no score.
    runner.data.scorable_splits()

    torch.default_generator.manual_seed(config.seed)
    classes = splits.classes if new_head else None
    model, move = moved_model(source, config.model, size, config.method, classes, runner.hardware, splits.train)
    if new_head:
        source.reinitialised.append(f"the head ({len(splits.classes)} classes, from a linear probe)")
    logger.info(source.report())
    if new_head:
        fit_head(model, splits.train, runner.hardware, config.data.workers)

    # The validation images may have chosen the source. They did not choose the weights that this run ends with.
    model.provenance = replace(model.provenance, selected=False)
    zero_shot = runner.score(source.name, model, [size], [model.spec.method], closely=False)
    if zero_shot.partial:
        raise KeyboardInterrupt
    before = replace(zero_shot.native, method=config.method or "auto", settings=move.settings(model))
    line = f"Before fine-tuning: {before.score:.1f}% {before.measure} at {format_size(size)}."
    if old.provenance.selected and splits.val and among(splits.val.content_hashes, old.provenance.images.scored).any():
        runner.start_was_selected = True
        line += f" {SELECTED_START}"
    logger.info(line)
    # Recorded, so that a resumed run trains the same parameters.
    runner.config = replace(runner.config, new_head=new_head)
    _freeze(model, runner.config)
    return runner.fit(model, Before(before, zero_shot.native_outcome))


def _resume(config: RunConfig, folder: Path, claims: ExitStack) -> Run:
    source = read_source(folder / LAST)
    if source.recipe is None or not source.resumable:
        raise UserError(
            f"{folder / LAST} holds weights, but not a run's state. Start from them with: {command('finetune', folder)}"
        )
    try:
        locate(config.data.dataset)
    except UserError as error:
        raise UserError(
            f"The run's data, {config.data.dataset}, is not there. If it has moved, add --data.dataset with its place."
        ) from error
    config = as_it_was_trained(config, source.recipe, folder)
    if "group_column" not in source.recipe["data"] and _trained_across_the_split(config.data, source.model):
        config = replace(config, data=replace(config.data, split_column=False))
    runner = Runner(config, "", source.model.size, folder, source.model, claims)
    runner.read_data(source.model)
    _freeze(source.model, config)
    before = Before(Row(**source.before), source.before_outcome) if source.before else None
    return runner.fit(source.model, before, source)


def _trained_across_the_split(config: DataConfig, model: ViT) -> bool:
    """Return whether a run of format 1 passed over the data's split, as it did `is_valid` and `fold` columns."""
    if not config.split_column:
        return False
    try:
        train = read_dataset(config).train
    except SplitError:
        return True
    return train is None or not np.isin(model.provenance.images.trained, train.content_hashes).all()


def _freeze(model: ViT, config: RunConfig) -> None:
    """Leave trainable only what `tune` names."""
    for parameter, role in parameters_with_roles(model):
        few = role.kind in ("position", "norm") or (role.in_head and config.new_head)
        parameter.requires_grad_({"all": True, "head": role.in_head, "table_norms": few}[config.tune])


def _check_sizes(config: RunConfig, model: ViT, own: Size) -> None:
    trained = [size for size, _ in config.resolution.training_sizes(own, model.patch)]
    for size in (*trained, *config.resolution.validation_sizes(own), *map(parse_size, config.sweep.sizes or ())):
        model.grid_at(size)


def _require_size_is_trained(config: RunConfig, model: ViT, size: Size, resuming: Path | None) -> None:
    """Refuse a new run that would be scored and exported at a size outside those that it trains at."""
    trained = sorted((each for each, _ in config.resolution.training_sizes(size, model.patch)), key=math.prod)
    if resuming or math.prod(trained[0]) <= math.prod(size) <= math.prod(trained[-1]):
        return
    raise UserError(
        f"size is {format_size(size)}, at which the model is scored and exported, but the resolution section trains "
        f"only at {first_few([format_size(each) for each in trained])}. Set size to one of those."
    )


def _outline(spec: ModelSpec) -> ViT:
    with torch.device("meta"):
        return ViT(spec, weight_init="skip")

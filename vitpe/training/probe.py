"""A run with `--tune probe`: one pass over the training images, a head for each size, and no training loop."""

import logging
import time
from dataclasses import replace

import torch

from vitpe.checkpoints.source import Source
from vitpe.config.resolve import training_keys
from vitpe.config.schema import RunConfig
from vitpe.data.datamodule import ImageDataModule
from vitpe.errors import first_few
from vitpe.evaluation.evaluate import score_models
from vitpe.evaluation.recommend import CommandContext
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.results import TrainingSummary
from vitpe.models.param_groups import parameter_roles
from vitpe.models.vit import ViT
from vitpe.sizes import Size, format_size
from vitpe.training.checkpointing import weights_checkpoint, write_checkpoint
from vitpe.training.create_model import model_from_source
from vitpe.training.linear_probe import can_fit_temperature, fit_heads
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import LAST, UNSAVED, RunFolder
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)


def run_probe(
    config: RunConfig,
    source: Source,
    model: ViT,
    data: ImageDataModule,
    hardware: Hardware,
    folder: RunFolder,
    overrides: Settings,
) -> Results:
    """Fit the model's head, and one for each of `sweep.sizes`, save the model as last.ckpt, and score them all.

    Args:
        source: What the models of the other sizes are made from.
        model: The source at the run's size, with a new head.
        overrides: The settings that the user gave, for the command that the results suggest.
    """
    if unused_keys := training_keys(overrides):
        logger.warning(f"Warning: a probe has no training loop, so it does not use {first_few(unused_keys)}.")
    start_time = time.monotonic()
    data.follow(model, preload=False)
    splits = data.scorable_splits()
    train = data.train_split
    probes = {size: _model_at_size(size, config, source, model, hardware) for size in config.sweep.size_list}
    probes[model.size] = model
    logger.info(
        f"Fitting a linear probe at size {', '.join(map(format_size, probes))} on {hardware.description}: "
        f"{len(train):,} images of {data.num_classes} classes."
    )

    def fit() -> list[dict[str, torch.Tensor]]:
        models = list(probes.values())
        unreadable = fit_heads(models, train, hardware, config.data.workers, balanced=config.data.balance != "none")
        train.require_enough_readable(len(unreadable), config.data.max_unreadable)
        return [_head_state_dict(probe) for probe in models]

    for probe, head in zip(probes.values(), distributed.run_on_rank_zero(fit), strict=True):
        probe.load_state_dict(head, strict=False)
    model.provenance = replace(
        model.provenance, name=config.out or "run", recipe=config.to_settings(), weights="last", history={}
    )
    if folder.is_kept:
        distributed.run_on_rank_zero(lambda: _save(model, folder))
    seconds = time.monotonic() - start_time

    name = shareable_name(model.provenance.name)
    context = CommandContext(
        in_memory=[] if folder.is_kept else [name],
        sources={name: model.provenance.name},
        probe_source=None if source.in_memory else source.name,
        probe_overrides=overrides,
    )
    results = score_models(
        {name: model}, splits, data.config, hardware, list(probes), [], context=context, probes=probes
    )
    if not can_fit_temperature(train):
        results.notes.append(
            "The probabilities are not calibrated, and are likely too low: too few classes have a second training "
            "image on which to fit a temperature."
        )
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    results.training = TrainingSummary(steps=0, finished=True, seconds=seconds, parameters=num_parameters)
    return results


def _model_at_size(size: Size, config: RunConfig, source: Source, model: ViT, hardware: Hardware) -> ViT:
    """Return the model that a probe run at another size would start from. It shares what it can with `model`."""
    if size == model.size:
        return model
    resized, _ = model_from_source(source, config.model, size, config.method, model.classes, hardware)
    resized.spec = replace(resized.spec, preprocessing=model.preprocessing, multi_label=model.spec.multi_label)
    for block, shared_block in zip(resized.adapter.blocks, model.adapter.blocks, strict=True):
        for parameter, shared in zip(block.parameters(), shared_block.parameters(), strict=True):
            if torch.equal(parameter, shared):
                parameter.data = shared.data
    return resized


def _head_state_dict(model: ViT) -> dict[str, torch.Tensor]:
    head_names = [name for name, role in parameter_roles(model).items() if role.in_head]
    return {name: model.get_parameter(name).detach().cpu() for name in head_names}


def _save(model: ViT, folder: RunFolder) -> None:
    write_checkpoint(folder.path / LAST, weights_checkpoint(model, model.provenance.recipe))
    (folder.path / UNSAVED).unlink(missing_ok=True)

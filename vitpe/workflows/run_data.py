"""A run's DataModule and schedule, from its config."""

import math
from pathlib import Path

import torch

from vitpe import ranks
from vitpe.config.run import RunConfig
from vitpe.data.class_map import head_outputs
from vitpe.data.config import DataConfig
from vitpe.data.datamodule import ImageDataModule
from vitpe.data.loading.cache import cached
from vitpe.data.loading.memory import keep_in_memory
from vitpe.data.loading.schedule import BatchSchedule, Stage
from vitpe.data.loading.views import View
from vitpe.data.split import DatasetSplits, Split
from vitpe.model.vit import ViT
from vitpe.sizes import Size


def training_data(config: RunConfig, model: ViT, splits: DatasetSplits, device: torch.device) -> ImageDataModule:
    spec, trainer = model.spec, config.trainer
    labelled = splits.relabelled(spec.classes, head_outputs(splits, spec.classes, spec.descriptions)[0])
    assert labelled.train is not None and labelled.val is not None
    stages = [
        Stage(size, share, _batch_size(config, spec.size, size))
        for size, share in config.resolution.training_sizes(spec.size, model.patch)
    ]
    train = _ready_to_serve(labelled.train, config.data, max(max(stage.size) for stage in stages))
    limit = trainer.limit_train_batches
    schedule = BatchSchedule(
        len(train),
        stages,
        config.seed,
        max_epochs=None if trainer.max_epochs == -1 else trainer.max_epochs,
        max_steps=None if trainer.max_steps == -1 else trainer.max_steps,
        order=config.resolution.order_in_force,
        parts=ranks.count() * trainer.accumulate_grad_batches,
        limit=math.ceil(limit / trainer.accumulate_grad_batches) if isinstance(limit, int) else limit,
    )
    return ImageDataModule(
        train,
        labelled.val,
        schedule=schedule,
        views=[View(size, spec.preprocessing) for size in config.resolution.validation_sizes(spec.size)],
        config=config.data,
        augmentation=config.augment,
        device=device,
        val_limit=trainer.limit_val_batches,
    )


def _ready_to_serve(split: Split, config: DataConfig, longest_side: int) -> Split:
    split = keep_in_memory(split, config.memory_gb, 2 * longest_side, config.workers)
    if config.cache is None:
        return split
    folder, side = Path(config.cache).expanduser(), config.cache_side or round(1.25 * longest_side)
    return ranks.first_then_rest(lambda: cached(split, folder, side, config.workers))


def _batch_size(config: RunConfig, own: Size, size: Size) -> int:
    factor = math.prod(own) / math.prod(size) if config.resolution.batch_follows else 1
    return max(round(config.data.batch_size * factor), 1)

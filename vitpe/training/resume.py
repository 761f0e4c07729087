"""Resuming a run exactly: its checkpoint, its stored config, the check of its data, and Lightning's counters."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import lightning
import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer

from vitpe.checkpoints.load import read_source
from vitpe.checkpoints.source import Source
from vitpe.config import migrations
from vitpe.config.parsing import read_config
from vitpe.config.resolve import MUTABLE_ON_RESUME, config_changes, stored_config
from vitpe.config.schema import RunConfig
from vitpe.data.config import LABEL_KEYS, LOCATION_KEYS, DataConfig
from vitpe.data.datamodule import ImageDataModule
from vitpe.data.in_memory import is_in_memory
from vitpe.data.loader import ScheduledBatch
from vitpe.data.readers.dataset import locate_dataset, read_dataset
from vitpe.data.readers.split_detection import SplitError
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.models.vit import ViT
from vitpe.utils import distributed
from vitpe.utils.atomic import write_atomically
from vitpe.utils.run_folder import CONFIG, DIVERGED, LAST, UNSAVED, RunFolder, has_lost_checkpoint
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)


def read_last_checkpoint(folder: RunFolder) -> Source | None:
    """Read the checkpoint to resume from. Return None for a run that never saved one, and so starts again."""
    path = folder.path / LAST
    if not path.is_file():
        if has_lost_checkpoint(folder.path):
            raise UserError(
                f"{path} is gone, and starting again there would overwrite the run's other files. Put it back."
            )
        return None
    checkpoint = read_source(path)
    if checkpoint.recipe is None or not checkpoint.resumable:
        raise UserError(f"{path} holds weights, but not a run's state. vitpe finetune can start from them.")
    return checkpoint


def config_for_checkpoint(config: RunConfig, checkpoint: Source, folder: RunFolder) -> RunConfig:
    """Check a resumed run's config against its checkpoint's, and settle its precision and its split."""
    assert checkpoint.recipe is not None
    try:
        locate_dataset(config.data.dataset)
    except UserError as error:
        if is_in_memory(config.data.dataset):
            raise
        raise UserError(
            f"The run's data, {config.data.dataset}, is not there. If it has moved, add --data.dataset with its place."
        ) from error
    trained = stored_config(checkpoint.recipe)
    changes = config_changes(trained, config, ignore=(*MUTABLE_ON_RESUME, "out"))
    if changes:
        key, old, new = changes[0]
        raise UserError(f"{folder.path / CONFIG} was edited: its {key} is {new}, and the run had {old}. Put it back.")

    config = replace(config, trainer=replace(config.trainer, precision=resume_precision(config, trained)))
    if migrations.predates_split_columns(checkpoint.recipe) and _ignored_split_column(config.data, checkpoint.model):
        config = replace(config, data=replace(config.data, split_column=False))
    return config


def resume_precision(config: RunConfig, trained: RunConfig) -> str | int:
    """Return the precision that the run began in, unless the user names another or the device lacks that one."""
    precision = trained.trainer.precision
    if config.trainer.precision not in ("auto", precision):
        return config.trainer.precision
    hardware = replace(config.trainer, precision="auto").start_hardware()
    if hardware.device.type == "cuda" and precision == "bf16-mixed" and hardware.precision != precision:
        logger.info("The run began in bf16, which this GPU lacks. It goes on in fp16.")
        return hardware.precision
    if hardware.device.type == "cpu" and precision == "16-mixed":
        logger.info("The run began in fp16, which needs a GPU. It goes on in float32.")
        return "32-true"
    return migrations.upgrade_precision(precision, hardware.device.type)


def _ignored_split_column(config: DataConfig, model: ViT) -> bool:
    """Return whether the model was trained on images that the data's split column keeps out of training."""
    if not config.split_column:
        return False
    try:
        train = read_dataset(config).train
    except SplitError:
        return True
    return train is None or not np.isin(model.provenance.images.trained, train.content_hashes).all()


def update_stored_config(config: RunConfig, folder: RunFolder) -> None:
    """Store the changes of a resume that last: the precision, and how the data is found and read."""
    stored = stored_config(read_config(folder.path / CONFIG))
    data_changes = {key: getattr(config.data, key) for key in (*LOCATION_KEYS, *LABEL_KEYS)}
    trainer = replace(stored.trainer, precision=config.trainer.precision)
    updated = replace(stored, trainer=trainer, data=replace(stored.data, **data_changes))
    (folder.path / DIVERGED).unlink(missing_ok=True)
    if not (folder.path / LAST).exists():
        write_atomically(folder.path / UNSAVED, "")
    if updated != stored:
        write_atomically(folder.path / CONFIG, updated.to_yaml())


def data_fingerprint(train: Split, val: Split) -> Settings:
    """Return what a checkpoint stores of the labels and the ranks. The model's own record has the images."""
    images = f"{len(train):,} images (labels {train.label_checksum():08x})"
    return {
        "trained_on": f"{images} on {distributed.world_size()} device(s)",
        "validated_on": val.label_checksum(),
    }


def restore_images(data: ImageDataModule, checkpoint: Source, folder: RunFolder) -> None:
    """Make the datamodule serve the run's own images, wherever they are now and whatever they are called."""
    try:
        data.restore_splits(checkpoint.model.provenance.images)
    except UserError as error:
        raise folder.changed_error(f"Since the run began, {error}") from error


def require_same_labels(fingerprint: Settings, checkpoint: Source, folder: RunFolder) -> None:
    """Refuse to resume with other labels, or on another number of devices."""
    folder.require_unchanged(checkpoint.trained_on, fingerprint["trained_on"])
    if checkpoint.validated_on not in (None, fingerprint["validated_on"]):
        raise folder.changed_error("The labels of the run's validation images have changed")


class ResumeAtStep(Callback):
    """Resumes a fit from nothing but its step, as if a short epoch were starting there.

    By its own counters, Lightning would skip the rest of an epoch that a time limit cut short. This is the one place
    that knows how its checkpoints lay those counters out.

    Args:
        epoch_of: Returns the epoch that a step is in.
    """

    def __init__(self, epoch_of: Callable[[int], int]) -> None:
        self.epoch_of = epoch_of
        self.first_step = 0

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.first_step = checkpoint["global_step"]
        counters = trainer.fit_loop.state_dict()
        for epoch_counters in counters["epoch_progress"].values():
            epoch_counters.update(dict.fromkeys(epoch_counters, self.epoch_of(self.first_step)))
        step_counters = counters["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]["total"]
        step_counters.update(dict.fromkeys(step_counters, self.first_step))
        checkpoint["loops"]["fit_loop"] = counters

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        expected = (self.first_step, self.epoch_of(self.first_step))
        if (trainer.global_step, trainer.current_epoch) != expected:
            raise RuntimeError(f"Lightning {lightning.__version__} did not resume at (step, epoch) {expected}.")


class SeedEachBatch(Callback):
    """Seeds dropout and drop path from the batch. They use the global generator, which Lightning does not save."""

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: ScheduledBatch, batch_idx: int
    ) -> None:
        torch.default_generator.manual_seed(batch.seed)
        if pl_module.device.type in ("cuda", "mps"):
            torch.get_device_module(pl_module.device).manual_seed(batch.seed)

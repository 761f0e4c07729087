"""A run resumes only on the data that it began with, wherever that is now and whatever its files are called."""

from pathlib import Path

from vitpe.checkpoints.source import Source
from vitpe.errors import UserError
from vitpe.training.run_data import RunData
from vitpe.utils import distributed
from vitpe.utils.run_folder import command
from vitpe.utils.settings import Settings


def data_record(data: RunData) -> Settings:
    """What a checkpoint says of the labels and the ranks. The model's own record has the images."""
    train = data.train_loader.batches.split
    return {
        "trained_on": f"{len(train):,} images (labels {train.checksum():08x}) on {distributed.world_size()} device(s)",
        "validated_on": data.val_split.checksum(),
    }


def require_same_images(data: RunData, resumed: Source, folder: Path) -> None:
    if record := resumed.model.provenance.images:
        try:
            data.restore(record)
        except UserError as error:
            raise _changed(f"Since the run began, {error}", folder) from error


def require_same_labels(data: RunData, resumed: Source, folder: Path) -> None:
    now = data_record(data)
    if resumed.trained_on not in (None, now["trained_on"]):
        raise _changed(f"The run trained with {resumed.trained_on}, and now has {now['trained_on']}", folder)
    if resumed.validated_on not in (None, now["validated_on"]):
        raise _changed("The labels of the run's validation images have changed", folder)


def _changed(what: str, folder: Path) -> UserError:
    error = UserError(
        f"{what}, so it cannot go on unchanged. Restore that, or start from its weights with: "
        f"{command('finetune', folder)}"
    )
    error.on_every_rank = True
    return error

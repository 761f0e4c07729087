"""What a model knows of the images that it has met, applied to the data that a job is about to use."""

from dataclasses import replace

from vitpe.data.config import DataConfig
from vitpe.data.holdout import infer_record
from vitpe.data.leakage import Leak, learned_by, selected_by
from vitpe.data.split import DatasetSplits, Split
from vitpe.models.vit import ViT


def leaks_of(name: str, model: ViT) -> list[Leak]:
    """Return the images on which the model's score would be too high."""
    leaks = [learned_by(name, model.provenance.images)]
    if model.provenance.selected:
        leaks.append(selected_by(name, model.provenance.images))
    return leaks


def complete_record(model: ViT, splits: DatasetSplits, config: DataConfig) -> bool:
    """Give a trained model that has no record of its images the one that its settings imply. Return whether it did."""
    made = model.provenance
    if made.images or made.data is None:
        return False
    inferred = infer_record(splits, config, made.data, model.classes)
    model.provenance = replace(made, images=inferred.having_learned(made.images.other, made.images.learned_pixels))
    return bool(inferred)


def record_as_learned(model: ViT, images: Split) -> None:
    """Keep these images out of the model's later scores."""
    record = model.provenance.images.having_learned(images.content_hashes, images.pixel_hashes)
    model.provenance = replace(model.provenance, images=record)

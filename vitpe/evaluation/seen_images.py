"""Keeping the images that a model has already seen out of its scores.

A model carries a record of the images that it learned from and was chosen by. These functions apply that record to the
data that a job is about to use.
"""

from collections.abc import Sequence
from dataclasses import replace

from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits, infer_record
from vitpe.data.leakage import Leak, leak_from_duplicates, leak_from_learning, leak_from_selection, leaks_from_groups
from vitpe.data.readers.dataset import read_dataset, read_test_split
from vitpe.data.split import DatasetSplits, Split
from vitpe.data.value_range import require_unclipped
from vitpe.evaluation.auto import calibration_sample
from vitpe.models.vit import ViT
from vitpe.utils.settings import Settings


def read_eval_splits(models: Sequence[ViT], config: DataConfig, overrides: Settings, knn: bool) -> DatasetSplits:
    """Read the dataset, and return it with the images to score as its `val` split.

    The holdout of the first model that has one is kept, unless the user asks for none.

    Args:
        models: The models to score. One that has no record of its images is given one, by `infer_image_record`.
        config: The data settings, with the models' own filled in.
        overrides: The data settings that the user gave.
        knn: Whether models with a head are scored by nearest neighbours too, which needs a training split.
    """
    splits = read_dataset(config)
    score_all_images = overrides.get("holdout") == 0
    for model in models:
        require_unclipped(splits, config, model)
        trained_elsewhere = (model.provenance.data or {}).get("dataset") != splits.location
        if score_all_images and trained_elsewhere:
            continue
        record_was_inferred = infer_image_record(model, splits, config)
        if record_was_inferred and trained_elsewhere:
            note = (
                f"{model.provenance.name} has no record of its images, so these are taken for a copy of its data. "
                "If they are new, add --data.holdout 0 to score them all."
            )
            splits = replace(splits, notes=(*splits.notes, note))

    selected_on_val = any(model.provenance.selected for model in models)
    if selected_on_val and splits.train and splits.val and not overrides.get("holdout"):
        # The validation images chose the weights, so the last split that the data has is the one to score.
        config = replace(config, holdout=0.0)
        splits = replace(splits, val=read_test_split(config, splits.classes) or splits.val)

    record = None
    if not score_all_images:
        record = next((model.provenance.images for model in models if model.provenance.images), None)
    uses_knn = bool(splits.classes) and (knn or not all(model.spec.classes for model in models))
    return choose_splits(splits, config, uses_knn, record)


def find_leaks(models: dict[str, ViT], splits: DatasetSplits, calibration: Split | None, uses_knn: bool) -> list[Leak]:
    """Return the images that a sweep must not score.

    The leaks of all the models are taken together, so that the models are compared on the same images.

    Args:
        models: The models, by the names that messages give them.
        splits: The data.
        calibration: The images from which `auto` takes its sample.
        uses_knn: Whether the training split is searched for nearest neighbours.
    """
    leaks = [leak for name, model in models.items() for leak in find_model_leaks(name, model)]
    records = [model.provenance.images for model in models.values()]
    leaks += leaks_from_groups(splits, records, uses_knn)
    if uses_knn and splits.train:
        leaks.append(leak_from_duplicates(splits))
    if calibration:
        hint = "Name other images with --calibration, or add --calibration none."
        leaks.append(Leak(calibration_sample(calibration).all_hashes(), "auto calibrates on", hint))
    return leaks


def find_model_leaks(name: str, model: ViT) -> list[Leak]:
    """Return the images on which the model's score would be too high. Messages call the model `name`."""
    leaks = [leak_from_learning(name, model.provenance.images)]
    if model.provenance.selected:
        leaks.append(leak_from_selection(name, model.provenance.images))
    return leaks


def infer_image_record(model: ViT, splits: DatasetSplits, config: DataConfig) -> bool:
    """Give a trained model that has no record of its images the one that its data settings imply.

    Returns:
        Whether the model was given a record.
    """
    provenance = model.provenance
    if provenance.images or provenance.data is None:
        return False
    inferred = infer_record(splits, config, provenance.data, model.classes)
    record = inferred.with_learned(provenance.images.other, provenance.images.learned_pixels)
    model.provenance = replace(provenance, images=record)
    return bool(inferred)


def record_as_learned(model: ViT, images: Split) -> None:
    """Add images to the model's record, which keeps them out of its later scores."""
    record = model.provenance.images.with_learned(images.content_hashes, images.pixel_hashes)
    model.provenance = replace(model.provenance, images=record)

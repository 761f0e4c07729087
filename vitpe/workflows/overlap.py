"""Whether a model is about to be scored on images that it has learned from."""

from collections.abc import Sequence

import numpy as np

from vitpe.checkpoints.loaded import Source
from vitpe.data.class_map import names_every_class
from vitpe.data.config import DataConfig
from vitpe.data.holdout import DEFAULT_HOLDOUT, Memory
from vitpe.data.split import DatasetSplits
from vitpe.model.vit import ViT
from vitpe.settings import Settings, build


def memory_of(models: Sequence[ViT], said: Settings) -> Memory | None:
    """That of the first model that remembers any data, unless the user asks for no holdout."""
    if said.get("holdout") == 0:
        return None
    return next((Memory(each.provenance.images, each.classes) for each in models if each.provenance.data), None)


def overlap_warning(source: Source, splits: DatasetSplits, config: DataConfig) -> list[str]:
    record, val, lines = source.model.provenance.images, splits.val, []
    assert val is not None
    if (record or len(record.other)) and len(learned := np.flatnonzero(record.has_learned(val.signatures))):
        cure = f" Its own split is --data.holdout {record.share} --data.seed {record.seed}."
        is_own = splits.holdout and (splits.holdout.share, config.seed) == (record.share, record.seed)
        lines.append(
            f"Warning: {source.name} was trained on {len(learned):,} of the {len(val):,} images of '{val.name}', such "
            f"as {val.images.name(learned[0])}, so it scores too high.{cure if record.share and not is_own else ''}"
        )
    return lines if record else lines + _by_its_settings(source, splits, config)


def _by_its_settings(source: Source, splits: DatasetSplits, config: DataConfig) -> list[str]:
    """For a model with no record of its images: one of format 1, or an export from another machine."""
    model = source.model
    if model.provenance.data is None:
        return []
    own = build(DataConfig, model.provenance.data)
    cure = f"--data.holdout {own.holdout} --data.seed {own.seed}"
    same_classes = bool(splits.classes) and names_every_class(splits, model.classes, model.spec.descriptions)
    if splits.location == own.dataset:
        if splits.holdout is None:
            redrawn = not splits.train
        else:
            redrawn = config.seed != own.seed or (config.holdout or DEFAULT_HOLDOUT) > own.holdout
        if redrawn:
            return [f"Warning: these include images that {source.name} was trained on. Its own split is {cure}."]
        if splits.holdout and not same_classes:
            return [
                f"Warning: the classes have other names now, so this may hold images that {source.name} was trained on."
            ]
    elif own.holdout and not splits.train and same_classes:
        return [f"Warning: {source.name} was trained on part of {own.dataset}. If this is a copy of that, add {cure}."]
    return []

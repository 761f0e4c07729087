"""Making up for classes of unequal size."""

import numpy as np

from vitpe.data.config import DataConfig
from vitpe.data.split import Split


def sampling_chances(split: Split, config: DataConfig) -> np.ndarray | None:
    """For each image, so that every class is drawn as often as any other. None if that is not asked for."""
    if config.balance != "sample":
        return None
    _, classes, counts = np.unique(split.strata(), return_inverse=True, return_counts=True)
    return 1 / (counts[classes] * len(counts))


def loss_weights(split: Split, classes: int) -> np.ndarray:
    """For each class, so that all weigh the same in total. With several labels, its yeses weigh as much as its noes."""
    counts = split.class_counts(classes)
    total = len(split) - counts if split.multi_label else len(split) / np.count_nonzero(counts)
    return np.where((counts > 0) & (total > 0), total / np.maximum(counts, 1), 1.0)

"""A dataset of twelve numbered images in three classes, and ways to write it and read it back."""

from pathlib import Path

import numpy as np
import pandas as pd

from tests.support.builders import write_tree
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset

LABELS = {number: ("cat", "dog", "fox")[number % 3] for number in range(12)}
SHUFFLED = np.random.default_rng(0).permutation(12).tolist()


def read(dataset="set", **settings):
    return read_dataset(DataConfig(dataset=str(dataset), **settings))


def write_images(folder, numbers=LABELS):
    write_tree(folder, *(f"{number}.png" for number in numbers))


def write_class_folders(folder):
    write_tree(folder, *(f"{label}/{number}.png" for number, label in LABELS.items()))


def label_frame(file_header="id", label_header="label", name="{}", numbers=SHUFFLED):
    names = [name.format(number) for number in numbers]
    labels = [LABELS[number % 12] for number in numbers]
    return pd.DataFrame({file_header: names, label_header: labels})


def labels_by_name(splits, which="train"):
    split = getattr(splits, which)
    return {Path(split.images.name(index)).name: splits.classes[label] for index, label in enumerate(split.labels)}


def labels_by_number(splits, which="train"):
    return {int(Path(name).stem): label for name, label in labels_by_name(splits, which).items()}

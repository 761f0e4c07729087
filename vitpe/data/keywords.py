"""The `data` keys as a datamodule's keywords, for type checkers and for LightningCLI, which reads its signature."""

import os
from collections.abc import Sequence
from typing import Literal, TypedDict

from vitpe.data.config import DataConfig
from vitpe.preprocessing import CropMode, CropRounding, Interpolation, Orientation, Transparency
from vitpe.utils.settings import field_docs


class DataKeywords(TypedDict, total=False):
    """The fields of `DataConfig` that a datamodule does not name itself."""

    mean: Sequence[float] | None
    std: Sequence[float] | None
    crop_pct: float | None
    crop_mode: CropMode | None
    interpolation: Interpolation | None
    channels: int | None
    value_range: Sequence[float] | None
    orientation: Orientation | None
    transparency: Transparency | None
    crop_rounding: CropRounding | None
    root: str | os.PathLike[str]
    classes: int | Sequence[str] | str | os.PathLike[str] | None
    holdout: float
    limit_train: int | None
    limit_val: int | None
    seed: int
    workers: int | None
    memory_gb: float | None
    cache: str | os.PathLike[str] | None
    cache_side: int | None
    label_file: str | os.PathLike[str] | None
    file_column: int | str | None
    label_column: int | list[int | str] | str | None
    label_separator: str | None
    multi_label: bool | None
    labels_as_written: bool
    split_column: bool
    val_fold: int | str | None
    group_column: int | str | None
    balance: Literal["none", "sample", "loss"]
    max_unreadable: float


# LightningCLI takes each key's help from here. `DataConfig` has the text, the defaults and the checks.
DataKeywords.__doc__ = f"{DataKeywords.__doc__}\n\nArgs:\n" + "\n".join(
    f"    {key}: {text}" for key, text in field_docs(DataConfig).items() if key in DataKeywords.__annotations__
)

"""Opening a SOURCE the way a command's options ask."""

from dataclasses import replace

from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.source import read_source
from vitpe.data.config import DATASET_KEYS, PREPROCESSING_KEYS, DataConfig, PreprocessingConfig
from vitpe.data.readers.dataset import DEFAULT_HOLDOUT, locate
from vitpe.data.split import DatasetSplits
from vitpe.model.config import Architecture
from vitpe.settings import Settings, build, remembered_data
from vitpe.sizes import SizeLike, parse_size


def open_source(
    name: str, model: Settings | None, data: Settings | None, native_size: SizeLike | None = None
) -> Source:
    """`model` describes a bare file, and the preprocessing keys of `data` replace the source's own."""
    source = read_source(name, build(Architecture, model or {}))
    changes = {key: value for key, value in (data or {}).items() if key in PREPROCESSING_KEYS}
    spec = source.model.spec
    size = spec.size if native_size is None else parse_size(native_size)
    source.model.grid_at(size)
    preprocessing = build(PreprocessingConfig, changes).preprocessing(spec.preprocessing)
    source.model.spec = replace(spec, size=size, preprocessing=preprocessing)
    return source


def data_for(sources: list[Source], given: Settings | None) -> DataConfig:
    """The data that the user names, else the data that the first source trained here was trained on."""
    recipe: Settings = next((source.recipe["data"] for source in sources if source.recipe), {})
    remembered = {key: recipe[key] for key in (*DATASET_KEYS, "root", "seed") if key in recipe}
    return build(DataConfig, remembered_data(remembered, given or {}))


def overlap_warning(source: Source, splits: DatasetSplits, config: DataConfig) -> list[str]:
    """One line if the split to score may hold images that the source was trained on, else none."""
    if source.recipe is None:
        return []
    own = build(DataConfig, source.recipe["data"])
    cure = f"--data.holdout {own.holdout} --data.seed {own.seed}"
    held_out = splits.val is not None and splits.val.name == "holdout"
    if locate(config.dataset) == own.dataset:
        if held_out and (config.seed != own.seed or (config.holdout or DEFAULT_HOLDOUT) > own.holdout):
            return [f"Warning: this holdout has images that {source.name} was trained on. Its own split is {cure}."]
    # A run keeps no list of its images, so a moved copy of its one folder cannot be told from new data.
    elif own.holdout and not splits.train and source.model.spec.classes == splits.classes:
        return [f"Warning: {source.name} was trained on part of {own.dataset}. If this is a copy of that, add {cure}."]
    return []

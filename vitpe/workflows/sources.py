"""Opening a SOURCE the way a command's options ask."""

from dataclasses import replace

from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.source import read_source
from vitpe.data.config import DATASET_KEYS, PREPROCESSING_KEYS, DataConfig, PreprocessingConfig
from vitpe.model.config import Architecture
from vitpe.sizes import SizeLike, parse_size
from vitpe.workflows.settings import Settings, build, remembered_data


def open_source(
    name: str, model: Settings | None, data: Settings | None, native_size: SizeLike | None = None
) -> Source:
    """`model` describes a bare file, and the preprocessing keys of `data` replace the source's own."""
    source = read_source(name, build(Architecture, model or {}))
    changes = {key: value for key, value in (data or {}).items() if key in PREPROCESSING_KEYS}
    card = source.model.card
    size = card.size if native_size is None else parse_size(native_size)
    source.model.grid_at(size)
    preprocessing = build(PreprocessingConfig, changes).preprocessing(card.preprocessing)
    source.model.card = replace(card, size=size, preprocessing=preprocessing)
    return source


def data_for(sources: list[Source], given: Settings | None) -> DataConfig:
    """The data that the user names, else the data that the first source trained here was trained on."""
    recipe: Settings = next((source.recipe["data"] for source in sources if source.recipe), {})
    remembered = {key: recipe[key] for key in (*DATASET_KEYS, "root", "seed") if key in recipe}
    return build(DataConfig, remembered_data(remembered, given or {}))

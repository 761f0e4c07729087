"""`vitpe check`: what is in a data set, and what would spoil a score."""

from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset
from vitpe.data.summary import DatasetSummary, summarise_dataset
from vitpe.preprocessing import Preprocessing
from vitpe.settings import Settings, build


def check(dataset: str, *, data: Settings | None = None) -> DatasetSummary:
    config = build(DataConfig, (data or {}) | {"dataset": dataset})
    return summarise_dataset(read_dataset(config), config.preprocessing(Preprocessing()).decoding)

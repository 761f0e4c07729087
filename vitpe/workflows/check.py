"""`vitpe check`: what is in a data set, and what cannot be read."""

from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset
from vitpe.data.summary import DatasetSummary, summarise_dataset
from vitpe.settings import Settings, build


def check(dataset: str, *, data: Settings | None = None) -> DatasetSummary:
    return summarise_dataset(read_dataset(build(DataConfig, (data or {}) | {"dataset": dataset})))

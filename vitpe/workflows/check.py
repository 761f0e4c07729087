"""`vitpe check`: what is in a data set, and what cannot be read."""

from vitpe.data.catalogue import read_catalogue
from vitpe.data.config import DataConfig
from vitpe.data.survey import Survey, survey
from vitpe.workflows.settings import Settings, build


def check(dataset: str, *, data: Settings | None = None) -> Survey:
    return survey(read_catalogue(build(DataConfig, (data or {}) | {"dataset": dataset})))

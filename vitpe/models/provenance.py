"""Where a model's weights came from."""

from dataclasses import dataclass, field
from typing import Any

from vitpe.sizes import Size
from vitpe.utils.image_record import ImageRecord


@dataclass(frozen=True)
class Score:
    """A measured score in words. `of` is the checksum of the model that earned it, when moved to `size` by `method`."""

    of: int
    size: Size
    method: str
    words: str


@dataclass(frozen=True)
class Provenance:
    """It travels with a model in memory, so that a function knows of it what a command knows of its SOURCE.

    Attributes:
        name: What results call it.
        trained: False for random weights.
        recipe: The config of the run that trained it, if that was a run of vitpe's.
        data: The `data` settings that it was last trained with, so that it is not scored on those images.
        weights: Which of that run's weights it holds, "last" or "ema".
        history: What was done to it since, which an export records.
        scores: What is known of it, for an export's card.
        images: Those that it was trained on and those that were held out.
        knows_preprocessing: None for a new model, whose preprocessing is only the default. False once that has been
            trained on batches from the user's own loader.
        selected: Its weights were chosen, among a run's checkpoints, by their score on the validation images.
    """

    name: str = "model"
    trained: bool = False
    recipe: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    weights: str | None = None
    history: dict[str, Any] = field(default_factory=dict)
    scores: tuple[Score, ...] = ()
    images: ImageRecord = field(default_factory=ImageRecord, repr=False, compare=False)
    selected: bool = False
    knows_preprocessing: bool | None = True

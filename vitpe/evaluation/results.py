"""What a sweep finds. These are the fields of results.json."""

from dataclasses import dataclass, field
from typing import Any, Literal

from vitpe.sizes import Size

# Format 2 adds `orientation`, `transparency` and `crop_rounding` to a row's preprocessing.
FORMAT = 2
# Whatever the size, these cost what the native size costs.
NATIVE_COST_METHODS = ("patch", "rescale")


@dataclass
class Difference:
    """Points gained over another row on the same images, with a 95% interval.

    Where each image is right or wrong, `won` counts those that only this row has right, and `lost` the reverse.
    """

    points: float
    low: float
    high: float
    won: int | None = None
    lost: int | None = None

    @property
    def clear(self) -> bool:
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return f"{self.points:+.1f} ({self.low:+.1f} to {self.high:+.1f})"


@dataclass
class Row:
    """One source at one size by one method. Accuracies are in percent, over images, and None without labels.

    Attributes:
        scored_by: The model's own head, k nearest neighbours, or, with no labels, agreement alone.
        agreement: Percent of images given the native model's class. With no head, 100 times the mean cosine
            between this row's features and the native model's.
        patch_agreement: 100 times the mean cosine between its patch features and the native model's, region by
            region. None where the two are shown different parts of an image.
        versus_native: Against the native model: the first source's, or its own if their outputs mean other things.
        versus_reference: Against the first source's native model, wherever the two can be compared.
        versus_baseline: Against the first row at this size that does not cost the native compute.
        settings: The span, temperature or patch that the method used.
        balanced_top1: The mean of the classes' accuracies, which a large class cannot carry.
        map: Where an image may have several labels, the mean average precision. Rows are then compared by it, and
            `top1` is how often the best guess is one of the image's labels.
    """

    source: str
    size: Size
    method: str
    n: int
    scored_by: Literal["head", "knn", "agreement"]
    top1: float | None
    top1_interval: tuple[float, float] | None
    top5: float | None
    loss: float | None
    calibration_error: float | None
    agreement: float
    tokens: int
    gflops: float
    images_per_second: float
    preprocessing: dict[str, Any]
    settings: dict[str, Any] = field(default_factory=dict)
    versus_native: Difference | None = None
    versus_baseline: Difference | None = None
    balanced_top1: float | None = None
    map: float | None = None
    map_interval: tuple[float, float] | None = None
    versus_reference: Difference | None = None
    patch_agreement: float | None = None

    @property
    def score(self) -> float:
        return next(score for score in (self.map, self.top1, self.agreement) if score is not None)

    @property
    def measure(self) -> str:
        return "mAP" if self.map is not None else "agreement" if self.top1 is None else "top-1"

    @property
    def interval(self) -> tuple[float, float] | None:
        return self.map_interval or self.top1_interval


@dataclass
class Training:
    """The run behind a closing sweep. `seconds` counts training, validation and saving, over all its jobs."""

    steps: int
    finished: bool
    seconds: float
    parameters: int


@dataclass
class SweepResults:
    """A whole sweep.

    Attributes:
        native: The first source at its own size, whether or not that size was asked for.
        images: How many the split holds. A row's `n` is lower if some were unreadable or the sweep is `partial`.
        masked_logits: Whether outputs for classes that the data lacks were ruled out.
        before: For a fine-tune, the source at the new size before any training.
        change: For a fine-tune, what the last weights gain over `before`.
        classes: How many classes the native model chose among.
    """

    rows: list[Row]
    native: Row
    dataset: str
    split: str
    images: int
    hardware: str
    partial: bool = False
    masked_logits: bool = False
    unreadable: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    recommendation: list[str] = field(default_factory=list)
    before: Row | None = None
    training: Training | None = None
    change: Difference | None = None
    classes: int | None = None

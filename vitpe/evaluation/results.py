"""The numbers that a sweep produces. The fields of these dataclasses are the keys of results.json.

`report.results.Results`, which users are given, is a `SweepResults` that can also print and save itself.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from vitpe.choices import PROBE_METHOD
from vitpe.sizes import Size, sort_by_area

# The version of results.json. Format 2 adds `orientation`, `transparency` and `crop_rounding` to a row's preprocessing.
FORMAT = 2
# Whatever the image size, these methods cost what the native size costs.
NATIVE_COST_METHODS = ("patch", "rescale")

ScoredBy = Literal["head", "knn", "agreement"]


@dataclass
class Difference:
    """The gain over another row on the same images.

    Attributes:
        points: The gain, in percentage points.
        low: The lower end of its 95% interval.
        high: The upper end.
        won: Where each image is right or wrong, the number that only this row has right.
        lost: The number that only the other row has right.
    """

    points: float
    low: float
    high: float
    won: int | None = None
    lost: int | None = None

    @property
    def is_significant(self) -> bool:
        """Whether the difference is significant: its interval excludes zero."""
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return f"{self.points:+.1f} ({self.low:+.1f} to {self.high:+.1f})"


@dataclass
class Row:
    """One source at one size by one method. Accuracies are in percent, over images, and None without labels.

    Attributes:
        source: The model's name, or the end of its path.
        size: Height and width, in pixels.
        method: How the model was resized.
        n: The number of images that were scored.
        scored_by: The model's own `head`, k nearest neighbours (`knn`), or, with no labels, `agreement` alone.
        top1: The percentage of images whose class is ranked first.
        top1_interval: Its Wilson 95% interval, widened if the images come in groups.
        top5: The percentage of images whose class is among the first five.
        loss: A head's cross-entropy.
        calibration_error: A head's expected calibration error, in percent, over 15 bins.
        tokens: For each image.
        gflops: For each image. A multiply-add is two operations, and a convolutional stem is not counted.
        images_per_second: Measured for one device's forward pass, in batches, without decoding or the slowest batch.
        preprocessing: How the images were resized and normalised.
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
        map_interval: Its 95% interval, from leaving out each twentieth of the images, or of their groups, in turn.
        latency_interval: The 95% interval of the milliseconds for each image, from how the batches' times vary. None
            with fewer than four batches.
    """

    source: str
    size: Size
    method: str
    n: int
    scored_by: ScoredBy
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
    latency_interval: tuple[float, float] | None = None

    @property
    def score(self) -> float:
        """The metric by which rows are compared: mAP if there is one, else top-1, else agreement."""
        if self.map is not None:
            return self.map
        if self.top1 is not None:
            return self.top1
        return self.agreement

    @property
    def measure(self) -> str:
        """The name of the metric that `score` is."""
        if self.map is not None:
            return "mAP"
        if self.top1 is not None:
            return "top-1"
        return "agreement"

    @property
    def interval(self) -> tuple[float, float] | None:
        """The 95% interval of `score`. Agreement has none."""
        return self.map_interval or self.top1_interval

    @property
    def latency(self) -> float:
        """The measured milliseconds of the forward pass for each image, in the sweep's batches."""
        return 1000 / self.images_per_second


@dataclass
class TrainingSummary:
    """The training run behind a final evaluation.

    Attributes:
        steps: The optimiser steps that it took.
        finished: False if it stopped early and can be resumed.
        seconds: Of training, validation and saving, over all its jobs.
        parameters: The model's.
    """

    steps: int
    finished: bool
    seconds: float
    parameters: int


@dataclass
class SweepResults:
    """The rows of an evaluation across sizes, with what they were measured on.

    Attributes:
        rows: One for each source, size and method.
        dataset: The data's name, or the end of its path.
        split: The split that was scored.
        hardware: The device and the precision.
        unreadable: The files that could not be read.
        notes: What was assumed or left out, in words.
        recommendation: The advice, and the command to run next.
        training: For a run, how far it trained.
        native: The first source at its native size, whether or not that size was asked for.
        images: How many the split holds. A row's `n` is lower if some were unreadable or the result is `partial`.
        partial: Whether the evaluation was interrupted. Images come in a random order, so the part is a fair sample.
        masked_logits: Whether outputs for classes that the data lacks were ruled out.
        before: For a fine-tune, the source at the new size before any training.
        change: For a fine-tune, what the last weights gain over `before`.
        classes: How many classes the native model chose among.
        chance: The score of guesses that ignore the image, and give each class as often as the native model does.
        unequal_classes: Whether some classes have clearly more images in the split than others.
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
    training: TrainingSummary | None = None
    change: Difference | None = None
    classes: int | None = None
    chance: float | None = None
    unequal_classes: bool = False


def has_native_cost(row: Row) -> bool:
    """Return whether the row's method costs the native size's compute at every size."""
    return row.method in NATIVE_COST_METHODS


def is_probe_sweep(results: SweepResults) -> bool:
    """Return whether each size was scored by a linear probe of its own, and not by resizing one model."""
    return any(row.method == PROBE_METHOD for row in results.rows)


def list_sizes(results: SweepResults) -> list[Size]:
    """Return the sizes of the rows, smallest first."""
    return sort_by_area(row.size for row in results.rows)


def list_sources(results: SweepResults) -> list[str]:
    """Return the names of the rows' sources, in the order that they were given."""
    return list(dict.fromkeys(row.source for row in results.rows))

"""What `adapt` decides before it trains, and what it has done when it ends."""

from dataclasses import dataclass, field
from typing import Any

from vitpe.adaptation.budget import Budget
from vitpe.adaptation.course import Timetable
from vitpe.adaptation.search import Candidate
from vitpe.adaptation.verdict import FinalScore, LabelCheck
from vitpe.models.resize import ResizeSpec
from vitpe.sizes import Size
from vitpe.training.metrics_file import Curves


@dataclass
class Plan:
    """All that was decided by the clock or by a search, so that a resume decides none of it again.

    Attributes:
        held: How many of the shuffled images are held out, like `scored` for the closing score.
        agreement: Of "timm" and "auto", on the held-out images, like `closeness` for "auto".
        timetable: None until the teacher has read its first round, like `budget`.
    """

    move: ResizeSpec
    held: int
    scored: int
    agreement: dict[str, float]
    closeness: float
    candidates: list[Candidate]
    timetable: Timetable | None = None
    budget: Budget | None = None


@dataclass
class Adaptation:
    """What `adapt` did. An export keeps it, apart from the curves.

    Attributes:
        images: How many different ones the teacher read, and `lessons`, in how many views.
        agreement: With the native model on the held-out images, for "timm", "auto" and "adapted", in percent.
        measure: What agrees: the "class", or by their mean cosine, the "features" or the "patch features".
        kept: "adapted", or "auto" if that was better.
        compute: As a share of the native model's.
        finished: False if it was interrupted.
        candidates: What a search tried. `final` is the score that closes one.
        by_labels: None unless the data has labelled images that the model has not learned from.
        less_accurate: The trained weights were dropped, because by the labels `auto` is more accurate.
    """

    native_size: Size
    size: Size
    images: int
    held_out: int
    steps: int
    auto: dict[str, Any]
    agreement: dict[str, float]
    kept: str
    patch: Size
    compute: float
    measure: str
    lessons: int
    learned: str
    hardware: str
    finished: bool
    within: float | None
    candidates: list[Candidate]
    final: FinalScore | None = None
    by_labels: LabelCheck | None = None
    less_accurate: bool = False
    curves: Curves = field(default_factory=dict)

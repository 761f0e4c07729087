"""What `adapt` is asked for, what it decides, and what it reports, with the stored form of each."""

import json
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from jsonargparse import ArgumentError, ArgumentParser

from vitpe.adaptation.budget import Budget
from vitpe.adaptation.schedule import DistillationSchedule
from vitpe.adaptation.search import Candidate
from vitpe.adaptation.validation import FinalScore, LabelAccuracy
from vitpe.checkpoints.folder import read_json
from vitpe.config import migrations
from vitpe.data.split import Split
from vitpe.errors import UserError, check_format, first_line, require_range
from vitpe.evaluation.results import Difference
from vitpe.models.resize import ResizeSpec
from vitpe.models.vit import ViT
from vitpe.sizes import Size, parse_size
from vitpe.training.metrics_file import Curves
from vitpe.utils import distributed
from vitpe.utils.atomic import write_atomically
from vitpe.utils.run_folder import ADAPT_STATE
from vitpe.utils.settings import Settings, to_jsonable

# Of plan.json. Format 2 has the data settings of a checkpoint of format 2.
FORMAT = 2
# The job's checkpoints are in this subfolder, since a last.ckpt in the export's own would be taken for the model.
SUBFOLDER = "adaptation"

# The fields that plan.json and an export's config.json store under another key.
STORED_KEYS = {
    "resize": "move",
    "interpolation": "kernel",
    "num_val_images": "held",
    "num_test_images": "scored",
    "similarity": "closeness",
    "schedule": "timetable",
    "num_views": "lessons",
}
_FIELD_NAMES = {key: name for name, key in STORED_KEYS.items()}
# The fields of `AdaptConfig` that plan.json groups under "goal".
_GOAL_FIELDS = ("size", "patch", "within", "compute", "minutes", "steps", "passes", "flip", "labels", "batch_size")
_MAX_FINGERPRINTED_IMAGES = 10_000


@dataclass
class AdaptConfig:
    """The arguments of `adapt`. It has a `size`, or else a budget for the search: `within` or `compute`.

    Attributes:
        source: The SOURCE, or None for a model in memory.
        data: The `data` settings.
        batch_size: Set only if the user gave `data.batch_size`.
        fingerprint: The weights, images and devices in words. They must not have changed when the job resumes.
    """

    source: str | None
    architecture: Settings | None
    native_size: str | None
    data: Settings
    size: Size | None = None
    patch: Size | None = None
    within: float | None = None
    compute: float | None = None
    minutes: float | None = None
    steps: int | None = None
    passes: float | None = None
    flip: bool | None = None
    labels: bool | None = None
    batch_size: int | None = None
    fingerprint: str = ""

    def __post_init__(self) -> None:
        require_range("--minutes", self.minutes, 0.01)
        require_range("--steps", self.steps, 1)
        require_range("--passes", self.passes, 1)
        require_range("--within", self.within, 0, 100)
        if self.compute is not None and not 0 < self.compute < 1:
            raise UserError(f"--compute is {self.compute}, but is a share of the native compute, such as 0.33.")
        if self.is_search == (self.size is not None):
            raise UserError(
                "Give either --size, or a budget: --within 2 for the cheapest model within 2 points, or --compute 0.33 "
                "for the best at a third of the compute."
            )
        if self.is_search and self.patch is not None:
            raise UserError("The search chooses the patch size. Leave --patch out, or give it with --size.")

    @property
    def has_length(self) -> bool:
        """Whether the user said how long to train."""
        return any(limit is not None for limit in (self.minutes, self.steps, self.passes))

    @property
    def is_search(self) -> bool:
        """Whether the size is to be searched for."""
        return self.within is not None or self.compute is not None


@dataclass
class AdaptState:
    """All that the clock or a search decided, so that a resumed job decides none of it again.

    Attributes:
        resize: How the student starts.
        num_val_images: How many of the shuffled images are held out for validation.
        num_test_images: How many unseen images give the final score.
        agreement: That of "timm" and "auto" with the teacher on the validation images, in percent.
        similarity: That of "auto", which training has to beat.
        candidates: What a search tried.
        uses_labels: Whether the student learns from the labels too.
        allows_crops: Whether a crop of an image keeps the teacher's output nearly enough.
        teacher: How the source is resized to teach, or None if it teaches at its native size.
        setup_passes: The native passes that all these choices took.
        validates_on_test: The validation images are test images, since the source has learned the training ones.
        schedule: None until the teacher has computed its first targets.
        budget: What is left for the student after that.
    """

    resize: ResizeSpec
    num_val_images: int
    num_test_images: int
    agreement: dict[str, float]
    similarity: float
    candidates: list[Candidate]
    uses_labels: bool = False
    allows_crops: bool = True
    teacher: ResizeSpec | None = None
    setup_passes: float = 0.0
    validates_on_test: bool = False
    schedule: DistillationSchedule | None = None
    budget: Budget | None = None


@dataclass
class AdaptResults:
    """What `adapt` did. A model's `provenance.history["adapted"]` and its export keep it, apart from the curves.

    Attributes:
        native_size: The source's.
        size: The adapted model's.
        patch: Its patch size.
        images: How many different images the teacher read.
        num_views: How many crops, mirror images and blends of them it read.
        held_out: The number of validation images.
        steps: The training steps.
        auto: The settings of the resize that training started from.
        agreement: With the native model on the validation images, for "timm", "auto" and "adapted", in percent.
        kept: "adapted", or "auto" if that was better.
        compute: As a share of the native model's.
        measure: What agrees: the "class", or by their mean cosine, the "features" or the "patch features".
        teacher_size: The size that the source taught at.
        used_labels: Whether the student learned from the labels too.
        crowded_share: The share of the images that are of a few, too common classes.
        passes: What the whole job cost, in native passes.
        learned: Which weights were trained, in words.
        hardware: The device and the precision.
        finished: False if it was interrupted.
        within: The points that a search was allowed to lose.
        candidates: What a search tried.
        final: The score that ends a search.
        by_labels: Top-1 of the `native`, `auto` and `adapted` models. None unless the data has labelled images that
            the model has not learned from.
        less_accurate: The trained weights were dropped, because by the labels `auto` is more accurate.
        curves: The loss and the agreement, by step.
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
    num_views: int
    teacher_size: Size
    used_labels: bool
    crowded_share: float
    passes: int
    learned: str
    hardware: str
    finished: bool
    within: float | None
    candidates: list[Candidate]
    final: FinalScore | None = None
    by_labels: LabelAccuracy | None = None
    less_accurate: bool = False
    curves: Curves = field(default_factory=dict)

    def to_dict(self) -> Settings:
        """Return the stored form."""
        stored = _rename_keys(to_jsonable(asdict(self)), STORED_KEYS)
        del stored["curves"]
        return stored

    @classmethod
    def from_dict(cls, stored: Settings) -> Self:
        """Rebuild the results from what `to_dict` gave."""
        values = _with_sizes(_rename_keys(stored, _FIELD_NAMES))
        values["candidates"] = [Candidate(**_with_sizes(candidate)) for candidate in values["candidates"]]
        for name, score_class in (("final", FinalScore), ("by_labels", LabelAccuracy)):
            if values[name] is not None:
                values[name] = score_class(**values[name] | {"change": Difference(**values[name]["change"])})
        return cls(**values)


def _with_sizes(values: Settings) -> Settings:
    """Turn the lists that JSON gives for sizes back into tuples."""
    keys = ("native_size", "size", "patch", "teacher_size")
    return values | {key: parse_size(values[key]) for key in keys if key in values}


def save_state(out: Path, config: AdaptConfig, state: AdaptState) -> None:
    """Write the plan.json of an unfinished job. Every rank calls this."""
    request = asdict(config)
    request["goal"] = {name: request.pop(name) for name in _GOAL_FIELDS}
    request["setting"] = request.pop("fingerprint")
    plan = _rename_keys(to_jsonable(asdict(state)), STORED_KEYS)
    text = json.dumps(to_jsonable({"format": FORMAT, "request": request, "plan": plan}), indent=2) + "\n"
    distributed.run_on_rank_zero(lambda: write_atomically(out / ADAPT_STATE, text))


def load_state(out: Path) -> tuple[AdaptConfig, AdaptState]:
    """Read the plan.json of the unfinished job that was exporting to `out`."""
    path = out / ADAPT_STATE
    if not path.is_file():
        if (out / SUBFOLDER).is_dir():
            raise UserError(f"{out} holds nothing to resume. That job has finished.")
        raise UserError(f"{out} holds nothing to resume. Give the --out of an interrupted vitpe adapt.")
    stored = read_json(path)
    check_format(stored, FORMAT, path)

    # The parser checks the type of every field.
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--request", type=AdaptConfig)
    parser.add_argument("--plan", type=AdaptState)
    try:
        stored = migrations.upgrade_adapt_state(stored)
        request = dict(stored["request"])
        request |= request.pop("goal")
        request["fingerprint"] = request.pop("setting", "")
        values = {"request": request, "plan": _rename_keys(stored["plan"], _FIELD_NAMES)}
        parsed = parser.instantiate(parser.parse_object(values))
    except UserError:
        raise
    except (ArgumentError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}. Start again with another --out.") from error
    return parsed.request, parsed.plan


def _rename_keys(value: Any, names: dict[str, str]) -> Any:
    """Rename the keys of nested dictionaries and lists."""
    if isinstance(value, dict):
        return {names.get(key, key): _rename_keys(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_rename_keys(item, names) for item in value]
    return value


def job_fingerprint(teacher: ViT, split: Split) -> str:
    """Describe the weights, the images and the ranks of a job, for the check when it resumes."""
    sample = split.take(np.unique(np.linspace(0, len(split) - 1, _MAX_FINGERPRINTED_IMAGES).astype(int)))
    images_checksum = zlib.crc32(sample.content_hashes.tobytes())
    return (
        f"weights {teacher.checksum():08x} and {len(split):,} images ({images_checksum:08x}) "
        f"on {distributed.world_size()} device(s)"
    )

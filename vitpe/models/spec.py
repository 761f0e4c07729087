"""Everything about a model except its weights: how to rebuild it, and where its weights came from."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from vitpe.choices import ClassOrder, CombineMode, OffsetMode
from vitpe.errors import UserError
from vitpe.models.config import PlainValue, PositionKind, RelativeKind, RopeKind
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, parse_size
from vitpe.utils.image_record import ImageRecord

# The format number of whatever stores a spec. `vitpe.config.migrations` reads the earlier formats.
FORMAT = 2


@dataclass(frozen=True)
class ModelSpec:
    """All that is needed to rebuild a model, feed it and read its output. Checkpoints and exports store these fields.

    Attributes:
        name: The timm architecture.
        size: The native size, at which the model runs unless told otherwise.
        args: Arguments for timm.
        position: The kind of absolute position embedding.
        combine: How `learned_2d` joins its rows' and columns' embeddings.
        relative: The scheme that is applied in attention.
        rope: The kind of rotary frequencies.
        offsets: How a relative scheme measures offsets at another size.
        grid: The stored table's grid. None means the grid of `size`; DINOv2 stores 37x37 and runs at 224.
        relative_grid: The grid that the relative scheme was made for. It stays when the size changes.
        method: The table's resampling convention.
        preprocessing: How an image becomes the model's input.
        classes: One name per output. Empty for a model with no head.
        projection: The width of a last layer that gives features and not classes, as in CLIP.
        descriptions: Readable names for classes whose names are ids.
        norm_eps: The layer norms' epsilon, where it is not timm's.
        multi_label: Whether each output has a sigmoid, in place of one softmax over all of them.
        class_order: How the dataset's class names were sorted, for a head whose class names are not known.
        concat_mean_patch: Whether the head reads the class token and the mean patch token, as DINOv2's classifiers do.
    """

    name: str
    size: Size
    args: dict[str, PlainValue] = field(default_factory=dict)
    position: PositionKind = "learned_1d"
    combine: CombineMode = "concat"
    grid: Size | None = None
    relative: RelativeKind = "none"
    rope: RopeKind = "axial"
    offsets: OffsetMode = "stretch"
    relative_grid: Size | None = None
    method: str = "timm"
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    classes: tuple[str, ...] = ()
    projection: int = 0
    descriptions: dict[str, str] = field(default_factory=dict)
    norm_eps: float | None = None
    multi_label: bool = False
    class_order: ClassOrder | None = None
    concat_mean_patch: bool = False

    def __post_init__(self) -> None:
        if self.norm_eps is not None and not (isinstance(self.norm_eps, float) and 0 < self.norm_eps < 1):
            raise UserError(f"The layer norms' epsilon is {self.norm_eps!r}, but must be a number between 0 and 1.")

    @property
    def outputs(self) -> int:
        """The number of outputs of the head or the projection, or 0 if the model has neither."""
        return len(self.classes) or self.projection

    @property
    def uses_sigmoid(self) -> bool:
        """Whether probabilities are the logits' sigmoids, and not their softmax."""
        return self.multi_label or len(self.classes) == 1

    def with_new_head(self, classes: tuple[str, ...]) -> Self:
        """Return the spec of this backbone under a plain linear head for those classes, or under none."""
        return replace(
            self,
            classes=classes,
            descriptions={},
            projection=0,
            multi_label=False,
            class_order=None,
            concat_mean_patch=False,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the spec as plain values, to be stored."""
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        """Rebuild a spec from what `to_dict` gave, in which JSON may have turned tuples into lists."""
        grid = stored["grid"]
        relative_grid = stored.get("relative_grid")
        parsed: dict[str, Any] = {
            "size": parse_size(stored["size"]),
            "grid": parse_size(grid) if grid else None,
            "relative_grid": parse_size(relative_grid) if relative_grid else None,
            "preprocessing": Preprocessing(**stored["preprocessing"]),
            "classes": tuple(stored["classes"]),
        }
        return cls(**(stored | parsed))


@dataclass(frozen=True)
class RecordedScore:
    """A score that was measured earlier, kept for an export's model card.

    Attributes:
        checksum: The checksum of the model that was scored, before it was resized.
        size: The size that it was scored at.
        method: The method that resized it.
        text: The score as a phrase, such as "91.2% top-1 accuracy ... on 10,000 images".
    """

    checksum: int
    size: Size
    method: str
    text: str


@dataclass(frozen=True)
class Provenance:
    """Where a model's weights came from.

    It is an attribute of the model, so that a function that is given a model knows what a command knows of a SOURCE.

    Attributes:
        name: The model's name in results.
        trained: False for random weights.
        recipe: The config of the run that trained it, if vitpe did.
        data: The `data` settings that it was last trained with, so that it is not scored on those images.
        weights: Which of that run's weights it holds, "last" or "ema".
        history: What was done to it since, which an export records.
        scores: Its known scores, for an export's model card.
        images: The images that it was trained on, and those that were held out.
        selected: Whether its weights were chosen, among a run's checkpoints, by their score on the validation images.
        knows_preprocessing: Whether the spec's preprocessing is what it was trained with. None for a new model, whose
            preprocessing is only the default. False once such a model has been trained on a user's own loader.
    """

    name: str = "model"
    trained: bool = False
    recipe: dict[str, Any] | None = None
    data: dict[str, Any] | None = None
    weights: str | None = None
    history: dict[str, Any] = field(default_factory=dict)
    scores: tuple[RecordedScore, ...] = ()
    images: ImageRecord = field(default_factory=ImageRecord, repr=False, compare=False)
    selected: bool = False
    knows_preprocessing: bool | None = True

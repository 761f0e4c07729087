"""Everything about a model except its weights."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from vitpe.choices import ClassOrder
from vitpe.errors import UserError
from vitpe.models.config import Plain, Position, Relative, RopeKind
from vitpe.position.relative import Offsets
from vitpe.position.tables import Combine
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, parse_size

# The format number of whatever stores a spec. `vitpe.config.migrations` reads the earlier formats.
FORMAT = 2


@dataclass(frozen=True)
class ModelSpec:
    """Enough to rebuild a model, feed it and read its output.

    Attributes:
        size: The native size, at which the model runs unless told otherwise.
        grid: The stored table's grid. None means the grid of `size`; DINOv2 stores 37x37 and runs at 224.
        relative_grid: The grid that the relative scheme was made for. It stays when the size changes.
        method: The resampling convention.
        classes: One name per output. Empty for a model with no head.
        projection: The width of a last layer that gives features and not classes, as in CLIP.
        descriptions: Words for classes whose names are ids.
        norm_eps: The layer norms' epsilon, where it is not timm's.
        multi_label: Each output is a yes or no of its own, and not one of a softmax.
        class_order: How the data's class names were put in order, for a head whose own names are not known.
        concat_mean_patch: The head reads the class token and the mean patch side by side, as DINOv2's classifiers do.
    """

    name: str
    size: Size
    args: dict[str, Plain] = field(default_factory=dict)
    position: Position = "learned_1d"
    combine: Combine = "concat"
    grid: Size | None = None
    relative: Relative = "none"
    rope: RopeKind = "axial"
    offsets: Offsets = "stretch"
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
        return len(self.classes) or self.projection

    @property
    def uses_sigmoid(self) -> bool:
        """Whether a probability is its logit's sigmoid, and not a share of a softmax."""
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
        return asdict(self)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> Self:
        typed: dict[str, Any] = {
            "size": parse_size(stored["size"]),
            "grid": stored["grid"] and parse_size(stored["grid"]),
            "relative_grid": stored.get("relative_grid") and parse_size(stored["relative_grid"]),
            "preprocessing": Preprocessing(**stored["preprocessing"]),
            "classes": tuple(stored["classes"]),
        }
        return cls(**stored | typed)

"""A run's whole config."""

from dataclasses import asdict, dataclass, field
from typing import Literal

import yaml

from vitpe.choices import check_methods
from vitpe.data.config import AugmentConfig, DataConfig
from vitpe.data.resolution import ResolutionConfig
from vitpe.errors import require_range
from vitpe.model.config import ModelConfig
from vitpe.settings import Settings, plain
from vitpe.sizes import parse_size
from vitpe.training.config import OptimConfig, TrainerConfig


@dataclass
class SweepConfig:
    """The sweep that closes a run.

    Args:
        sizes: Unset: half to twice the run's size, or for a fine-tune, three quarters to one and a quarter.
        methods: Unset: the model's own convention and crop.
    """

    sizes: list[int | str] | None = None
    methods: list[str] | None = None

    def __post_init__(self) -> None:
        check_methods(self.methods or [])
        for size in self.sizes or ():
            parse_size(size)


@dataclass
class RunConfig:
    """A run.

    Args:
        size: The image size, as 224 or HEIGHTxWIDTH. Unset in a fine-tune: the source's.
        seed: Seeds the weights, the order of the data and the augmentation.
        out: The run folder, which is never overwritten. Unset: a new folder under runs/.
        source: Start from these weights.
        method: How the source is moved to the new size before training. Unset: auto.
        tune: What trains: everything, the head alone, or the table and norms (and a head that is new).
        new_head: Replace the source's head even if it has outputs for the data's classes.
    """

    size: int | str | list[int] | None = None
    seed: int = 0
    out: str | None = None
    source: str | None = None
    method: str | None = None
    tune: Literal["all", "head", "table_norms"] = "all"
    new_head: bool = False
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    resolution: ResolutionConfig = field(default_factory=ResolutionConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    sweep: SweepConfig = field(default_factory=SweepConfig)

    def __post_init__(self) -> None:
        require_range("seed", self.seed, 0, 2**32 - 1)
        check_methods([self.method] if self.method else [])
        if self.size is not None:
            parse_size(self.size)

    def to_settings(self) -> Settings:
        return plain(asdict(self))

    def to_yaml(self) -> str:
        return yaml.safe_dump(self.to_settings(), sort_keys=False, allow_unicode=True)

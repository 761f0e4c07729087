"""The `model` section of a config. The docstrings here are its `--help`, so this module must not import torch."""

from dataclasses import dataclass, field
from typing import Literal

from vitpe.choices import CombineMode, OffsetMode, TableInit
from vitpe.errors import require_range

PositionKind = Literal["learned_1d", "learned_2d", "sincos", "none"]
RelativeKind = Literal["rope", "alibi", "bias", "none"]
RopeKind = Literal["axial", "mixed"]
# What an argument for timm may be. With plain values only, no config or checkpoint can name a class to import.
PlainValue = bool | int | float | list[int] | str | None

# The keys that choose a position scheme. `ModelConfig` and `ModelSpec` share them, and a fine-tune cannot change them.
SCHEME_KEYS = ("position", "combine", "relative", "rope", "offsets")
# timm's arguments that matter only while training.
TRAINING_ARGS = ("drop_rate", "pos_drop_rate", "patch_drop_rate", "proj_drop_rate", "attn_drop_rate", "drop_path_rate")


@dataclass
class Architecture:
    """Settings for loading a source: what a weights file does not state about its model, and which weights to take.

    Args:
        name: Any timm VisionTransformer, Eva or NaFlexVit, such as vit_small_patch16_224.
        args: Arguments passed to timm, such as {patch_size: 4}.
        grid: The grid of the table in a bare weights file, as HEIGHTxWIDTH in patches. Unset: a square.
        weights: Which set of weights to take, such as last, ema, teacher or student. Unset: the source's main one.
        base: The model that training started from, for a PEFT adapter or a file with transformers' keys.
        classes: The classes of a source's head, in its order: a list, or a file of them. [] drops the head.
        multi_label: Whether a source's head has a sigmoid on each output. Unset: as the source states, or a softmax.
    """

    name: str | None = None
    args: dict[str, PlainValue] = field(default_factory=dict)
    grid: int | str | None = None
    weights: str | None = None
    base: str | None = None
    classes: str | list[str | int] | None = None
    multi_label: bool | None = None


@dataclass
class ModelConfig(Architecture):
    """The architecture, position scheme and initialisation of a model.

    Args:
        position: The table that is added to the tokens.
        relative: The scheme that is applied in attention.
        rope: Fixed frequencies along the two axes, or learned ones in any direction.
        offsets: At another size, a relative scheme measures in fractions of the image (stretch) or in patches (extend).
        relative_scale: Multiplies rope's initial frequencies, alibi's slopes or the bias table.
        combine: How learned_2d joins its row table and column table.
        table_init: How a new table is initialised: N(0, table_scale), or sines and cosines.
        table_scale: Standard deviation or amplitude of a new table. Unset: 0.02 for normal, 0.5 for sincos.
        mlp_init: Initialisation of each MLP's first matrix: timm's, or variance 1 / width, which suits muon.
        drop_path: Stochastic depth rate of the last block. Unset: drop_path_rate in args, else 0.
    """

    position: PositionKind = "learned_1d"
    relative: RelativeKind = "none"
    rope: RopeKind = "axial"
    offsets: OffsetMode = "stretch"
    relative_scale: float = 1.0
    combine: CombineMode = "concat"
    table_init: TableInit = "normal"
    table_scale: float | None = None
    mlp_init: Literal["timm", "fan_in"] = "timm"
    drop_path: float | None = None

    def __post_init__(self) -> None:
        require_range("model.table_scale", self.table_scale, 0)
        require_range("model.relative_scale", self.relative_scale, 0, 1000)
        require_range("model.drop_path", self.drop_path, 0, 0.99)

    def timm_args(self) -> dict[str, PlainValue]:
        """Return `args`, with `drop_path` added under timm's name for it if it is set."""
        if self.drop_path is None:
            return self.args
        return self.args | {"drop_path_rate": self.drop_path}

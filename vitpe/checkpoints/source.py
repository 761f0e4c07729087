"""A loaded model with the account of how it was loaded, and the one function that builds it from tensors."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vitpe.checkpoints.convert import common_prefix, to_timm_key
from vitpe.checkpoints.weights_file import require_finite_weights
from vitpe.errors import UserError, first_few
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT
from vitpe.sizes import format_grid, format_size

# Parts of pretraining or of another task. The model's output does not depend on them.
_DROPPABLE_PREFIXES = ("decoder", "mask_token", "head.", "head_dist.", "pooler.", "classifier.")
_MAX_DROPPED_NAMES = 24
_FILE_HINT = "If the file is whole, give the architecture that made it, with --model.name and --model.args."


@dataclass
class Source:
    """A loaded model, with what its files said about it and what loading changed.

    Attributes:
        model: The model.
        trained_on: Its run's images and devices, which a resume checks.
        validated_on: The checksum of its validation labels, which a resume checks too.
        resumable: The checkpoint also holds the optimiser's state.
        before: For a fine-tune, the row of results that it started from.
        before_outcome: Which images that row had right.
        start_was_selected: Whether those images had chosen the weights that it started from.
        resized: The tensors that were resized to fit.
        reinitialized: The tensors that were replaced by new ones.
        dropped: Stored tensors for which the model has no use.
        notes: What had to be assumed.
        head_problem: Why a classifier that the files hold was left out, or may give other outputs than it did.
        unsupported: A sentence for each other setting that changes the outputs, and that vitpe does not follow.
        in_memory: The model was passed as an object, and not read from files.
    """

    model: ViT
    trained_on: str | None = None
    validated_on: int | None = None
    resumable: bool = False
    before: dict[str, Any] | None = None
    before_outcome: dict[str, Any] | None = None
    start_was_selected: bool = False
    resized: list[str] = field(default_factory=list)
    reinitialized: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    head_problem: str | None = None
    unsupported: list[str] = field(default_factory=list)
    in_memory: bool = False

    @property
    def name(self) -> str:
        """What messages and results call the model."""
        return self.model.provenance.name

    @property
    def recipe(self) -> dict[str, Any] | None:
        """The config of the run that trained the model, if vitpe did."""
        return self.model.provenance.recipe

    def require_same_outputs(self) -> None:
        """Refuse a model whose outputs would differ from those in its own library. Training needs no such check."""
        problems = list(self.unsupported)
        if self.head_problem:
            problems.append(f"{self.head_problem} For its features alone, add --model.classes '[]'.")
        if problems:
            raise UserError(
                f"vitpe cannot reproduce the outputs of {self.name}. {' '.join(problems)} "
                "vitpe finetune can still start from it."
            )

    def report(self) -> str:
        """Return a few lines for the user: what the model is, what loading changed, and what was assumed."""
        spec = self.model.spec
        verb = "Using" if self.in_memory else "Loaded"
        heading = (
            f"{verb} {self.name}: {spec.name} at {format_size(spec.size)}, "
            f"{_describe_position(self.model)}, {_describe_head(spec)}."
        )
        lines = [heading]
        if not self.in_memory or self.resized or self.reinitialized or self.dropped:
            lines.append(self._describe_changes())
        lines += [*self.notes, *self.unsupported]
        if self.head_problem and spec.classes:
            lines.append(self.head_problem)
        elif self.head_problem:
            lines.append(f"{self.head_problem} Only features are kept.")
        return "\n  ".join(lines)

    def _describe_changes(self) -> str:
        num_kept = len(self.model.state_dict()) - len(self.resized) - len(self.reinitialized)
        kept = f"Kept {num_kept} tensors"
        if self.model.provenance.weights == "ema":
            kept += " of the moving average (EMA)"
        changes = [
            kept,
            f"resized {first_few(self.resized) or 'none'}",
            f"re-initialised {first_few(self.reinitialized) or 'none'}",
        ]
        if self.dropped:
            changes.append(f"dropped {first_few(_group_by_module(self.dropped), _MAX_DROPPED_NAMES)}")
        return "; ".join(changes) + "."


def build_source(spec: ModelSpec, state: Mapping[str, Tensor], origin: object, hint: str = _FILE_HINT) -> Source:
    """Build a model and load its weights, refusing whatever would leave it partly random.

    Args:
        spec: The model to build.
        state: Its tensors, under vitpe's keys. If any is on the meta device, the model cannot run.
        origin: What messages call the file.
        hint: What the error suggests if the tensors do not fit.
    """
    # The model takes no memory until the shapes are known to fit, so that a small file cannot ask for a huge one.
    with torch.device("meta"):
        model = ViT(spec, weight_init="skip")
    expected = model.state_dict()
    mismatch = _describe_mismatch(state, expected)
    if mismatch:
        raise UserError(f"{origin} does not fit {spec.name}: it {mismatch}. {hint}")
    require_finite_weights({to_timm_key(key): state[key] for key in expected}, origin)

    has_meta_tensors = any(tensor.is_meta for tensor in state.values())
    if not has_meta_tensors:
        model = ViT(spec, weight_init="skip")
    model.load_state_dict({key: state[key].to(expected[key].dtype) for key in expected}, assign=has_meta_tensors)
    return Source(model.eval(), dropped=_unexpected_keys(state, expected))


def blocks_to_meta(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict that keeps only the shapes of the blocks' tensors, which are nearly all of a file."""
    blocks = {key: tensor.to("meta") for key, tensor in state.items() if to_timm_key(key).startswith("blocks.")}
    return {**state, **blocks}


def _describe_mismatch(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> str | None:
    """Return how a state dict differs from a model's, as the end of a sentence. None if it fits."""
    missing = [to_timm_key(key) for key in expected if key not in state]
    if missing:
        return f"lacks {first_few(missing)}"
    wrong_shapes = [
        f"{to_timm_key(key)} ({list(state[key].shape)}, not {list(expected[key].shape)})"
        for key in expected
        if state[key].shape != expected[key].shape
    ]
    if wrong_shapes:
        return f"has another shape for {first_few(wrong_shapes)}"
    unexpected = [key for key in _unexpected_keys(state, expected) if not key.startswith(_DROPPABLE_PREFIXES)]
    if unexpected:
        return f"also holds {first_few(unexpected)}"
    return None


def _unexpected_keys(state: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> list[str]:
    return [to_timm_key(key) for key in state if key not in expected]


def _describe_position(model: ViT) -> str:
    spec = model.spec
    if model.position is None:
        parts = ["no table"]
    else:
        parts = [f"{spec.position} table on a {format_grid(model.position.grid)} grid"]
    if spec.relative != "none":
        parts.append(f"{spec.relative} in attention")
    if model.adapter.has_rotary:
        parts.append("rotary positions")
    return ", ".join(parts)


def _describe_head(spec: ModelSpec) -> str:
    if not spec.classes:
        return "no classifier"
    if len(spec.classes) == 1:
        return "one logit"
    return f"{len(spec.classes)} classes"


def _group_by_module(keys: list[str]) -> list[str]:
    """Return the keys, with one name in place of the many of a large module, such as a text tower."""
    by_module = defaultdict(list)
    for key in keys:
        by_module[key.partition(".")[0]].append(key)
    names = []
    for module_keys in by_module.values():
        if len(module_keys) <= 2:
            names += module_keys
        else:
            prefix = ".".join(common_prefix(module_keys))
            names.append(f"{prefix}.* ({len(module_keys):,} tensors)")
    return names

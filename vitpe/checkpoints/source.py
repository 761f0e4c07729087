"""A loaded model, and the account of how it was loaded."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from vitpe.checkpoints.renaming import shared_start
from vitpe.errors import UserError, first_few
from vitpe.models.vit import ViT
from vitpe.sizes import format_grid, format_size


@dataclass
class Source:
    """A model, with what its files said about it.

    Attributes:
        trained_on: Its run's images and devices, which a resume checks.
        validated_on: The checksum of its validation labels, likewise.
        resumable: It has the optimiser too.
        before: For a fine-tune, the row of results that it started from.
        before_outcome: Which images that row had right.
        dropped: Stored tensors for which the model has no use.
        notes: What had to be assumed.
        head_problem: Why a classifier that the files hold was left out, or may not give its answers.
        unfollowed: Its other settings that change its answers and that vitpe does not follow, a sentence each.
    """

    model: ViT
    trained_on: str | None = None
    validated_on: int | None = None
    resumable: bool = False
    before: dict[str, Any] | None = None
    before_outcome: dict[str, Any] | None = None
    resized: list[str] = field(default_factory=list)
    reinitialised: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    head_problem: str | None = None
    unfollowed: list[str] = field(default_factory=list)
    in_memory: bool = False

    @property
    def name(self) -> str:
        return self.model.provenance.name

    @property
    def recipe(self) -> dict[str, Any] | None:
        return self.model.provenance.recipe

    def require_own_answers(self) -> None:
        """Refuse a model that would not answer as it does in its own library. Training needs no such check."""
        problems = list(self.unfollowed)
        if self.head_problem:
            problems.append(f"{self.head_problem} For its features alone, add --model.classes '[]'.")
        if problems:
            hint = "vitpe finetune can still start from it."
            raise UserError(" ".join([f"vitpe cannot give the answers of {self.name}.", *problems, hint]))

    def report(self) -> str:
        spec, table = self.model.spec, self.model.position
        position = f"{spec.position} table on a {format_grid(table.grid)} grid" if table else "no table"
        position += "" if spec.relative == "none" else f", {spec.relative} in attention"
        position += ", rotary positions" if self.model.adapter.has_rotary else ""
        head = {0: "no classifier", 1: "one logit"}.get(len(spec.classes), f"{len(spec.classes)} classes")
        kept = len(self.model.state_dict()) - len(self.resized) - len(self.reinitialised)
        changes = [
            f"Kept {kept} tensors" + (" of the moving average (EMA)" if self.model.provenance.weights == "ema" else ""),
            f"resized {first_few(self.resized) or 'none'}",
            f"re-initialised {first_few(self.reinitialised) or 'none'}",
            *([f"dropped {first_few(_by_part(self.dropped), 24)}"] if self.dropped else []),
        ]
        verb = "Using" if self.in_memory else "Loaded"
        heading = f"{verb} {self.name}: {spec.name} at {format_size(spec.size)}, {position}, {head}."
        if self.in_memory and not (self.resized or self.reinitialised):
            return heading
        lines = [heading, "; ".join(changes) + ".", *self.notes, *self.unfollowed]
        if self.head_problem:
            lines.append(self.head_problem if spec.classes else f"{self.head_problem} Only features are kept.")
        return "\n  ".join(lines)


def _by_part(keys: list[str]) -> list[str]:
    """The tensors of one part, such as a text tower, are named together."""
    parts = defaultdict(list)
    for key in keys:
        parts[key.partition(".")[0]].append(key)
    names = []
    for part in parts.values():
        shared = ".".join(shared_start(part))
        names += part if len(part) <= 2 else [f"{shared}.* ({len(part):,} tensors)"]
    return names

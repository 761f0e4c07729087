"""Which of a model's weights learn, and how they are folded back into a plain model."""

import copy
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.adaptation.int8 import Int8Linear
from vitpe.models.param_groups import parameter_roles
from vitpe.models.vit import ViT

_VECTOR_RATE, _LOW_RANK_RATE = 1e-3, 1e-3
# Embeddings and matrices differ in scale by a factor of ten between models, so their rates are shares of their own.
_TABLE_RATE, _MATRIX_RATE = 0.017, 0.005
_RANK, _IMAGES_FOR_EARLY_BLOCKS, _IMAGES_FOR_ALL = 16, 1_500, 20_000


class Capacity(NamedTuple):
    """The matrices of the first `blocks` learn a change of this `rank`, or with None, any change."""

    blocks: int
    rank: int | None

    def __str__(self) -> str:
        vectors = "the table, tokens, norms and biases"
        how = "whole" if self.rank is None else f"at rank {self.rank}"
        return (
            f"{vectors}, the patch layer, and the matrices of {self.blocks} block(s) {how}" if self.blocks else vectors
        )


def capacity_for(model: ViT, images: int) -> Capacity:
    """Matrices learn a few hundred images by heart, and those of the later blocks, which know classes, soonest."""
    depth = len(model.adapter.blocks)
    if images < _IMAGES_FOR_EARLY_BLOCKS:
        return Capacity(0, _RANK)
    return Capacity(math.ceil(0.4 * depth), _RANK) if images < _IMAGES_FOR_ALL else Capacity(depth, None)


class LowRank(nn.Module):
    """A frozen layer and a learned change of low rank (Hu et al., LoRA)."""

    def __init__(self, layer: Any, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        (outputs, inputs), device = layer.weight.shape, layer.weight.device
        self.layer, self.scale = layer, layer.weight.square().sum(1).mean().sqrt().item()
        self.down = nn.Parameter((torch.randn(rank, inputs, generator=generator) / inputs**0.5).to(device))
        self.up = nn.Parameter(torch.zeros(outputs, rank, device=device))

    @property
    def weight(self) -> Tensor:
        return torch.addmm(self.layer.weight, self.up, self.down, alpha=self.scale)

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs) + F.linear(F.linear(inputs, self.down) * self.scale, self.up)


def make_student(start: ViT, capacity: Capacity, seed: int) -> tuple[ViT, list[dict[str, Any]]]:
    """A model that shares only frozen weights with `start`, and its optimiser's groups. The head never learns."""
    student, groups = start.shallow_copy().eval().requires_grad_(False), []
    blocks = student.adapter.blocks[: capacity.blocks]
    layers = [(block, name) for block in blocks for name, part in block.named_modules() if _is_linear(part)]
    matrices = {student.adapter.patch_layer.proj.weight} if capacity.blocks else set()
    matrices |= {block.get_submodule(name).weight for block, name in layers if capacity.rank is None}
    for name, role in parameter_roles(student).items():
        shared = student.get_parameter(name)
        if role.kind in ("position", "token") or shared in matrices:
            rate = (_MATRIX_RATE if shared in matrices else _TABLE_RATE) * shared.square().mean().sqrt().item()
        elif role.kind in ("norm", "vector") and not role.in_head:
            rate = _VECTOR_RATE
        else:
            continue
        owner, _, leaf = name.rpartition(".")
        setattr(student.get_submodule(owner), leaf, own := nn.Parameter(shared.detach().clone()))
        groups.append((rate, own))
    generator = torch.Generator().manual_seed(seed)
    for block, name in layers:
        if capacity.rank is not None:
            block.set_submodule(name, change := LowRank(block.get_submodule(name), capacity.rank, generator))
            groups += [(_LOW_RANK_RATE, change.down), (_LOW_RANK_RATE, change.up)]
    rates = dict.fromkeys(rate for rate, _ in groups)
    return student, [{"lr": rate, "params": [own for its, own in groups if its == rate]} for rate in rates]


@torch.no_grad()
def folded(student: ViT, start: ViT) -> ViT:
    """A plain model like `start`, with what the student has learned."""
    model = copy.deepcopy(start)
    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        parameter.copy_(getattr(student.get_submodule(owner), leaf))
    return model


def _is_linear(module: nn.Module) -> bool:
    return type(module) in (nn.Linear, Int8Linear)

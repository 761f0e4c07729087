"""The student: which of a model's weights train, and how they are merged back into a plain model."""

import copy
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.adaptation.int8 import Int8Linear
from vitpe.models.param_groups import parameter_roles
from vitpe.models.vit import ViT

_VECTOR_LR = 1e-3
_LORA_LR = 1e-3
# Embeddings and matrices differ in scale by a factor of ten between models, so these multiply their root mean square.
_RELATIVE_EMBEDDING_LR = 0.017
_RELATIVE_MATRIX_LR = 0.005
_LORA_RANK = 16
_LORA_DEPTH_SHARE = 0.4
_MIN_IMAGES_FOR_LORA = 1_500
_MIN_IMAGES_FOR_FULL_TUNING = 20_000


class TrainableWeights(NamedTuple):
    """What trains beside the embeddings, norms and biases: the matrices of the first `num_blocks`.

    They get LoRA of `lora_rank`, or train in full if that is None.
    """

    num_blocks: int
    lora_rank: int | None

    def __str__(self) -> str:
        vectors = "the table, tokens, norms and biases"
        if not self.num_blocks:
            return vectors
        how = "whole" if self.lora_rank is None else f"at rank {self.lora_rank}"
        return f"{vectors}, the patch layer, and the matrices of {self.num_blocks} block(s) {how}"


def choose_trainable(model: ViT, num_images: int) -> TrainableWeights:
    """Train more weights the more images there are. Matrices memorise a few hundred, the later blocks' soonest."""
    depth = len(model.adapter.blocks)
    if num_images < _MIN_IMAGES_FOR_LORA:
        return TrainableWeights(0, _LORA_RANK)
    if num_images < _MIN_IMAGES_FOR_FULL_TUNING:
        return TrainableWeights(math.ceil(_LORA_DEPTH_SHARE * depth), _LORA_RANK)
    return TrainableWeights(depth, None)


class LoRALinear(nn.Module):
    """A frozen linear layer with a learned low-rank update (Hu et al., LoRA), scaled by the layer's row norm."""

    def __init__(self, layer: Any, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        out_features, in_features = layer.weight.shape
        device = layer.weight.device
        self.layer = layer
        self.scale = layer.weight.square().sum(1).mean().sqrt().item()
        self.down = nn.Parameter((torch.randn(rank, in_features, generator=generator) / in_features**0.5).to(device))
        self.up = nn.Parameter(torch.zeros(out_features, rank, device=device))

    @property
    def weight(self) -> Tensor:
        """The merged weight."""
        return torch.addmm(self.layer.weight, self.up, self.down, alpha=self.scale)

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs) + F.linear(F.linear(inputs, self.down) * self.scale, self.up)


def create_student(initial: ViT, trainable: TrainableWeights, seed: int) -> tuple[ViT, list[dict[str, Any]]]:
    """Create a model that shares only its frozen weights with `initial`. The head never trains.

    Returns:
        The student, and its optimizer's parameter groups.
    """
    student = initial.shallow_copy().eval().requires_grad_(False)
    linear_layers = [
        (block, name)
        for block in student.adapter.blocks[: trainable.num_blocks]
        for name, module in block.named_modules()
        if type(module) in (nn.Linear, Int8Linear)
    ]
    full_matrices = set()
    if trainable.num_blocks:
        full_matrices.add(student.adapter.patch_layer.proj.weight)
    if trainable.lora_rank is None:
        full_matrices |= {block.get_submodule(name).weight for block, name in linear_layers}

    parameters_by_lr: dict[float, list[nn.Parameter]] = {}
    for name, role in parameter_roles(student).items():
        shared = student.get_parameter(name)
        if shared in full_matrices:
            lr = _RELATIVE_MATRIX_LR * _root_mean_square(shared)
        elif role.kind in ("position", "token"):
            lr = _RELATIVE_EMBEDDING_LR * _root_mean_square(shared)
        elif role.kind in ("norm", "vector") and not role.in_head:
            lr = _VECTOR_LR
        else:
            continue
        parameter = nn.Parameter(shared.detach().clone())
        module_name, _, attribute = name.rpartition(".")
        setattr(student.get_submodule(module_name), attribute, parameter)
        parameters_by_lr.setdefault(lr, []).append(parameter)

    if trainable.lora_rank is not None:
        generator = torch.Generator().manual_seed(seed)
        for block, name in linear_layers:
            lora = LoRALinear(block.get_submodule(name), trainable.lora_rank, generator)
            block.set_submodule(name, lora)
            parameters_by_lr.setdefault(_LORA_LR, []).extend([lora.down, lora.up])
    return student, [{"lr": lr, "params": parameters} for lr, parameters in parameters_by_lr.items()]


@torch.no_grad()
def merge_lora(student: ViT, initial: ViT) -> ViT:
    """Return a plain copy of `initial` with the student's weights, its LoRA updates merged in."""
    model = copy.deepcopy(initial)
    for name, parameter in model.named_parameters():
        module_name, _, attribute = name.rpartition(".")
        parameter.copy_(getattr(student.get_submodule(module_name), attribute))
    return model


def _root_mean_square(tensor: Tensor) -> float:
    return tensor.square().mean().sqrt().item()

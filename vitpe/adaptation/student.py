"""The student: which of a model's weights train, and how they are merged back into a plain model."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from vitpe.adaptation.int8 import Int8Linear
from vitpe.models.lora import add_lora
from vitpe.models.param_groups import parameter_roles
from vitpe.models.vit import ViT

_LINEAR_LAYERS = (nn.Linear, Int8Linear)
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


def create_student(initial: ViT, trainable: TrainableWeights, seed: int) -> tuple[ViT, list[dict[str, Any]]]:
    """Create a model that shares only its frozen weights with `initial`. The head never trains.

    Returns:
        The student, and its optimizer's parameter groups.
    """
    student = initial.shallow_copy().eval().requires_grad_(False)
    blocks = student.adapter.blocks[: trainable.num_blocks]
    full_matrices = set()
    if trainable.num_blocks:
        full_matrices.add(student.adapter.patch_layer.proj.weight)
    if trainable.lora_rank is None:
        full_matrices |= {module.weight for module in blocks.modules() if type(module) in _LINEAR_LAYERS}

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
        for lora in add_lora(blocks, trainable.lora_rank, seed, _LINEAR_LAYERS):
            parameters_by_lr.setdefault(_LORA_LR, []).extend([lora.down, lora.up])
    return student, [{"lr": lr, "params": parameters} for lr, parameters in parameters_by_lr.items()]


@torch.no_grad()
def merged_copy(student: ViT, initial: ViT) -> ViT:
    """Return a plain copy of `initial` with the student's weights, its LoRA updates merged in."""
    model = copy.deepcopy(initial)
    for name, parameter in model.named_parameters():
        module_name, _, attribute = name.rpartition(".")
        parameter.copy_(getattr(student.get_submodule(module_name), attribute))
    return model


def _root_mean_square(tensor: Tensor) -> float:
    return tensor.square().mean().sqrt().item()

"""The student: which of a model's weights train, and how they are merged back into a plain model."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vitpe.adaptation.int8 import Int8Linear
from vitpe.models.lora import add_lora
from vitpe.models.param_groups import parameter_roles
from vitpe.models.vit import ViT, forward_flops

_LINEAR_LAYERS = (nn.Linear, Int8Linear)
_VECTOR_LR = 1e-3
# Embeddings and matrices differ in scale by a factor of ten between models, so these multiply their root mean square.
_RELATIVE_EMBEDDING_LR = 0.017
_RELATIVE_MATRIX_LR = 0.003
_MATRIX_LR_SCALE = 0.6
_LORA_RANK = 32
_MIN_IMAGES_FOR_LORA = 1_500
_MIN_IMAGES_FOR_FULL_TUNING = 20_000
# Past this many passes over the images, matrices learn them by heart, unless their learning rate falls in proportion.
_MAX_MATRIX_EPOCHS = 2
# A forward and a backward pass through frozen matrices. Attention's backward pass costs twice its forward one.
_FROZEN_STEP_COST = 2.05


@dataclass(frozen=True)
class TrainableWeights:
    """What trains beside the embeddings, norms and biases.

    Attributes:
        depth_share: The share of the blocks, from the first, whose matrices train. The patch layer trains with them.
        lora_rank: The rank of the blocks' updates, or None to train their matrices whole.
        lr_scale: Multiplies the learning rate of all these.
    """

    depth_share: float = 0.0
    lora_rank: int | None = None
    lr_scale: float = 1.0

    def blocks(self, model: ViT) -> Any:
        """Return the blocks whose matrices train."""
        blocks = model.adapter.blocks
        return blocks[: math.ceil(self.depth_share * len(blocks))]

    def __str__(self) -> str:
        vectors = "the position embedding, tokens, norms and biases"
        if not self.depth_share:
            return vectors
        how = "whole" if self.lora_rank is None else f"at rank {self.lora_rank}"
        return f"{vectors}, the patch layer, and the blocks' matrices {how}"


def choose_trainable(num_images: float, num_samples: float) -> TrainableWeights:
    """Train more weights the more different images the student sees, and more gently the more often it sees each."""
    if num_images < _MIN_IMAGES_FOR_LORA:
        return TrainableWeights()
    lr_scale = _MATRIX_LR_SCALE * min(_MAX_MATRIX_EPOCHS * num_images / num_samples, 1)
    lora_rank = _LORA_RANK if num_images < _MIN_IMAGES_FOR_FULL_TUNING else None
    return TrainableWeights(depth_share=1.0, lora_rank=lora_rank, lr_scale=lr_scale)


def training_flops(model: ViT, trainable: TrainableWeights) -> float:
    """Count the operations of a forward and a backward pass on one image."""
    layers = [layer for layer in trainable.blocks(model).modules() if isinstance(layer, nn.Linear)]
    if trainable.lora_rank is None:
        extra_macs = sum(layer.weight.numel() for layer in layers)
    else:
        # An update is multiplied once on the way forward, and twice on the way back.
        extra_macs = 3 * trainable.lora_rank * sum(layer.in_features + layer.out_features for layer in layers)
    return _FROZEN_STEP_COST * forward_flops(model, model.size) + 2 * model.tokens_at(model.size) * extra_macs


def create_student(initial: ViT, trainable: TrainableWeights, seed: int) -> tuple[ViT, list[dict[str, Any]]]:
    """Create a model that shares only its frozen weights with `initial`. The head never trains.

    Returns:
        The student, and its optimizer's parameter groups.
    """
    student = initial.shallow_copy().eval().requires_grad_(False)
    blocks = trainable.blocks(student)
    full_matrices = set()
    if len(blocks):
        full_matrices.add(student.adapter.patch_layer.proj.weight)
    if trainable.lora_rank is None:
        full_matrices |= {module.weight for module in blocks.modules() if type(module) in _LINEAR_LAYERS}

    parameters_by_lr: dict[float, list[nn.Parameter]] = {}
    for name, role in parameter_roles(student).items():
        shared = student.get_parameter(name)
        if shared in full_matrices:
            lr = trainable.lr_scale * _RELATIVE_MATRIX_LR * _root_mean_square(shared)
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
            lora.alpha = trainable.lr_scale
            parameters_by_lr.setdefault(_VECTOR_LR, []).extend([lora.down, lora.up])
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

"""LoRA (Hu et al., 2021): training a low-rank update to each frozen linear layer, and merging it back."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class LoRALinear(nn.Module):
    """A frozen linear layer with a learned low-rank update.

    The update is scaled by the norm of the layer's rows, so that one learning rate suits models of any scale, and
    by `alpha`.
    """

    def __init__(self, layer: Any, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        out_features, in_features = layer.weight.shape
        device = layer.weight.device
        self.layer = layer
        self.alpha = 1.0
        self.scale = _update_scale(layer.weight)
        self.down = nn.Parameter((torch.randn(rank, in_features, generator=generator) / in_features**0.5).to(device))
        self.up = nn.Parameter(torch.zeros(out_features, rank, device=device))
        self.register_load_state_dict_post_hook(_refresh_scale)

    @property
    def weight(self) -> Tensor:
        """The merged weight."""
        return torch.addmm(self.layer.weight, self.up, self.down, alpha=self.alpha * self.scale)

    @property
    def bias(self) -> Tensor | None:
        return self.layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs) + F.linear(F.linear(inputs, self.down) * (self.alpha * self.scale), self.up)


def _update_scale(weight: Tensor) -> float:
    return weight.square().sum(1).mean().sqrt().item()


def _refresh_scale(module: LoRALinear, incompatible_keys: object) -> None:
    module.scale = _update_scale(module.layer.weight)


def add_lora(
    blocks: Iterable[nn.Module], rank: int, seed: int, layer_types: tuple[type, ...] = (nn.Linear,)
) -> list[LoRALinear]:
    """Wrap each linear layer of some blocks in a `LoRALinear`, in place, and return those. No output changes.

    Args:
        blocks: The modules to search.
        rank: The rank of each update.
        seed: Seeds the updates' random halves.
        layer_types: The classes that count as linear layers.
    """
    generator = torch.Generator().manual_seed(seed)
    lora_layers = []
    for block in blocks:
        for name, module in list(block.named_modules()):
            if type(module) in layer_types:
                lora_layers.append(LoRALinear(module, rank, generator))
                block.set_submodule(name, lora_layers[-1])
    return lora_layers


def has_lora(model: nn.Module) -> bool:
    """Return whether any of a model's layers is a `LoRALinear`."""
    return any(isinstance(module, LoRALinear) for module in model.modules())


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Replace each `LoRALinear` by its layer, with the update added to the weight."""
    for name, module in list(model.named_modules()):
        if isinstance(module, LoRALinear):
            module.layer.weight = nn.Parameter(module.weight)
            model.set_submodule(name, module.layer)


def merge_lora_state_dict(state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the state dict that a model would have after `merge_lora`."""
    merged = dict(state_dict)
    for key in state_dict:
        name = key.removesuffix(".down")
        if f"{name}.up" not in state_dict or f"{name}.layer.weight" not in state_dict or name == key:
            continue
        weight = merged.pop(f"{name}.layer.weight")
        up = merged.pop(f"{name}.up")
        merged[f"{name}.weight"] = torch.addmm(weight, up, merged.pop(key), alpha=_update_scale(weight))
        if f"{name}.layer.bias" in merged:
            merged[f"{name}.bias"] = merged.pop(f"{name}.layer.bias")
    return merged

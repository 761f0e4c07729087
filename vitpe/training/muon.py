"""Muon (Jordan et al., 2024) for the hidden matrices, in one optimiser with AdamW for the rest.

torch's and timm's versions orthogonalise one matrix at a time, and always in bf16, which many CPUs and older GPUs only
emulate. This one stacks the matrices of each shape, and is told which type to use.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Orthogonalise = Callable[[list[Tensor], torch.dtype], list[Tensor]]


class MuonAdamW(torch.optim.AdamW):
    """AdamW, but for groups whose `muon` is above 0: the number of matrices that each of their tensors stacks.

    Those get Muon's update with the group's `momentum`, scaled to the size of AdamW's so that one rate serves both.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dtype = torch.float32
        self.orthogonalise_all: Orthogonalise = orthogonalise_all

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            groups = [
                (group, parameters)
                for group in self.param_groups
                if group["muon"] and (parameters := [each for each in group["params"] if each.grad is not None])
            ]
            by_shape: dict[tuple[int, int], dict[Tensor, Tensor]] = defaultdict(dict)
            for group, parameters in groups:
                for parameter, gradient in zip(parameters, self._look_ahead(parameters, group), strict=True):
                    rows = gradient.flatten(1)
                    by_shape[rows.shape[0] // group["muon"], rows.shape[1]][parameter] = rows
            updates = self._updates(by_shape) if groups else {}
            for group, parameters in groups:
                torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(parameters, [updates[parameter] for parameter in parameters], alpha=-group["lr"])
        super().step()
        return loss

    def _look_ahead(self, parameters: list[Tensor], group: dict[str, Any]) -> list[Tensor]:
        """Nesterov's momentum."""
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None  # AdamW then passes over it.
            if not self.state[parameter]:
                # AdamW expects a step in every state that it loads.
                self.state[parameter] = {"step": torch.tensor(0.0), "momentum": torch.zeros_like(parameter)}
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, momenta, group["momentum"])
        return gradients

    def _updates(self, by_shape: dict[tuple[int, int], dict[Tensor, Tensor]]) -> dict[Tensor, Tensor]:
        stacks = [torch.cat(list(members.values())).view(-1, *shape) for shape, members in by_shape.items()]
        updates = {}
        for members, stack in zip(by_shape.values(), self.orthogonalise_all(stacks, self.dtype), strict=True):
            pieces = stack.flatten(0, 1).split([parameter.shape[0] for parameter in members])
            for parameter, piece in zip(members, pieces, strict=True):
                updates[parameter] = piece if parameter.ndim == 2 else piece.view_as(parameter)
        return updates


def orthogonalise_all(stacks: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """The updates for a rate of one. It changes nothing in place, so it can be compiled and replayed."""
    return [
        (orthogonalise(stack, dtype).to(stack.dtype) * (0.2 * max(stack.shape[1:]) ** 0.5)).contiguous()
        for stack in stacks
    ]


def orthogonalise(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of each of `[N, rows, columns]` near one, by five Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x

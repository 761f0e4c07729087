"""Muon (Jordan et al., 2024) for the hidden matrices, in one optimiser with AdamW for the rest.

torch's and timm's versions orthogonalise one matrix at a time and in bf16, which a CPU does several times slower than
float32. This one stacks the matrices of each shape.
"""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from einops import rearrange
from torch import Tensor


class MuonAdamW(torch.optim.AdamW):
    """AdamW, but for groups whose `muon` is above 0: the number of matrices that each of their tensors stacks.

    Those get Muon's update with the group's `momentum`, scaled to the size of AdamW's so that one rate serves both.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                by_shape = defaultdict(list)
                for parameter in group["params"] if group["muon"] else ():
                    if parameter.grad is not None:
                        by_shape[parameter.shape].append(parameter)
                for parameters in by_shape.values():
                    self._update(parameters, group)
        super().step()
        return loss

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None  # AdamW then passes over it.
            if not self.state[parameter]:
                # AdamW expects a step in every state that it loads.
                self.state[parameter] = {"step": torch.tensor(0.0), "momentum": torch.zeros_like(parameter)}
        momenta = [self.state[parameter]["momentum"] for parameter in parameters]
        torch._foreach_lerp_(momenta, gradients, 1 - group["momentum"])
        torch._foreach_lerp_(gradients, momenta, group["momentum"])
        matrices = rearrange(torch.stack(gradients), "n (part rows) ... -> (n part) rows (...)", part=group["muon"])
        updates = orthogonalise(matrices).to(matrices.dtype).contiguous().view(-1, *parameters[0].shape)
        torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(parameters, updates.unbind(), alpha=-group["lr"] * 0.2 * max(matrices.shape[1:]) ** 0.5)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each of `[N, rows, columns]` near one, by five Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)
    if x.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False):
        x = x.bfloat16()
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x

"""Optimization: parameter groups, the learning rate schedule, gradient clipping and Muon."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from lightning import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from vitpe.config.schema import OptimConfig
from vitpe.errors import UserError
from vitpe.models.param_groups import ParamRole
from vitpe.utils.hardware import half_dtype

Orthogonalize = Callable[[list[Tensor]], list[Tensor]]

_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# The typical root mean square of AdamW's update, to which Muon's is scaled.
_ADAMW_UPDATE_RMS = 0.2


class _GroupKey(NamedTuple):
    """What the parameters of one optimizer group have in common."""

    lr_scale: float
    has_weight_decay: bool
    num_muon_matrices: int
    has_head_lr: bool


def create_optimizer(
    parameters: Iterable[tuple[Tensor, ParamRole]],
    config: OptimConfig,
    fused: bool = False,
    orthogonalize: Orthogonalize | None = None,
) -> torch.optim.Optimizer:
    """Create AdamW or Muon, with layer-wise learning rate decay. The first group is nearest the head.

    Args:
        parameters: Each parameter with its role, which decides its depth and its weight decay.
        config: The `optim` section.
        fused: Use the fused AdamW kernel.
        orthogonalize: For Muon, what to use in place of `orthogonalize_stacks` in float32.
    """
    grouped = defaultdict(list)
    for parameter, role in parameters:
        num_muon_matrices = role.num_hidden_matrices if config.name == "muon" else 0
        has_head_lr = role.in_head and config.head_lr is not None
        key = _GroupKey(config.layer_decay**role.depth, role.kind == "matrix", num_muon_matrices, has_head_lr)
        grouped[key].append(parameter)
    if not any(parameter.requires_grad for members in grouped.values() for parameter in members):
        raise UserError("No parameter requires a gradient, so there is nothing to train.")

    groups = []
    for key in sorted(grouped, reverse=True):
        group: dict[str, Any] = {
            "params": grouped[key],
            "lr": config.head_lr if key.has_head_lr else config.lr * key.lr_scale,
            "weight_decay": config.weight_decay if key.has_weight_decay else 0.0,
            "muon": key.num_muon_matrices,
        }
        if key.num_muon_matrices:
            group["momentum"] = config.muon_momentum
        groups.append(group)
    if config.name == "muon":
        return MuonAdamW(groups, betas=config.betas, fused=fused or None, orthogonalize=orthogonalize)
    return torch.optim.AdamW(groups, betas=config.betas, fused=fused or None)


def create_scheduler(optimizer: torch.optim.Optimizer, config: OptimConfig, total_steps: int) -> LambdaLR:
    """Create a linear warm-up and a decay. Both follow the share of the run, so accumulation does not change them."""
    warmup_steps = config.warmup * total_steps

    def lr_factor(step: int) -> float:
        if step < warmup_steps:
            return min((step + 1) / warmup_steps, 1.0)
        progress = min((step - warmup_steps) / max(total_steps - warmup_steps, 1), 1.0)
        if config.schedule == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        if config.schedule == "linear":
            return 1 - progress
        return 1.0

    return LambdaLR(optimizer, lr_factor)


def can_fuse_optimizer(module: LightningModule) -> bool:
    """Return whether a fused optimizer is safe. Under fp16 it would unscale the gradients after they are clipped."""
    return module.device.type in ("cpu", "cuda") and module.trainer.precision != "16-mixed"


def clip_gradients(module: LightningModule, optimizer: Any, max_value: float | None, algorithm: str | None) -> None:
    """Clip gradients for `configure_gradient_clipping`.

    Lightning's own clipping refuses FSDP, and a fused optimizer even under bf16, which has no gradient scaler.
    """
    if not max_value:
        return
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    clip_across_shards = getattr(module.trainer.model, "clip_grad_norm_", None)
    if algorithm == "value":
        nn.utils.clip_grad_value_(parameters, max_value)
    elif clip_across_shards is not None:
        clip_across_shards(max_value)
    else:
        nn.utils.clip_grad_norm_(parameters, max_value)


def muon_dtype(module: LightningModule) -> torch.dtype:
    """Return the type to orthogonalize in. That is rough by design, so it takes the device's fastest."""
    if module.device.type == "cuda":
        return half_dtype(module.device)
    if module.trainer.precision == "bf16-mixed":
        return torch.bfloat16
    return torch.float32


class MuonAdamW(torch.optim.AdamW):
    """Muon (Jordan et al., 2024) for the hidden matrices, and AdamW for the rest, with one learning rate.

    A group's `muon` is the number of matrices that each of its tensors stacks, such as 3 for `qkv`, or 0 for AdamW.

    torch's and timm's versions orthogonalize one matrix at a time, and always in bf16, which many CPUs and older GPUs
    only emulate. This one batches the matrices of each shape, and is told which type to use.
    """

    def __init__(self, *args: Any, orthogonalize: Orthogonalize | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.orthogonalize = orthogonalize or orthogonalize_stacks

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        self._muon_step()
        super().step()
        return loss

    @torch.no_grad()
    def _muon_step(self) -> None:
        groups = []
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["muon"] and parameters:
                groups.append((group, parameters))
        if not groups:
            return

        by_shape: dict[tuple[int, int], dict[Tensor, Tensor]] = defaultdict(dict)
        for group, parameters in groups:
            for parameter, gradient in zip(parameters, self._nesterov(parameters, group["momentum"]), strict=True):
                rows = gradient.flatten(1)
                by_shape[rows.shape[0] // group["muon"], rows.shape[1]][parameter] = rows
        updates = self._orthogonal_updates(by_shape)
        for group, parameters in groups:
            torch._foreach_mul_(parameters, 1 - group["lr"] * group["weight_decay"])
            torch._foreach_add_(parameters, [updates[parameter] for parameter in parameters], alpha=-group["lr"])

    def _nesterov(self, parameters: list[Tensor], momentum: float) -> list[Tensor]:
        """Take the parameters' gradients, so that AdamW skips them, and return them with Nesterov momentum."""
        gradients: list[Any] = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
            if not self.state[parameter]:
                # AdamW expects a step in every state that it loads.
                self.state[parameter] = {"step": torch.tensor(0.0), "momentum": torch.zeros_like(parameter)}
        buffers = [self.state[parameter]["momentum"] for parameter in parameters]
        torch._foreach_lerp_(buffers, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, buffers, momentum)
        return gradients

    def _orthogonal_updates(self, by_shape: dict[tuple[int, int], dict[Tensor, Tensor]]) -> dict[Tensor, Tensor]:
        """Orthogonalize the gradients of each matrix shape as one batch, and return each parameter's update."""
        stacks = [torch.cat(list(gradients.values())).view(-1, *shape) for shape, gradients in by_shape.items()]
        updates = {}
        for parameters, stack in zip(by_shape.values(), self.orthogonalize(stacks), strict=True):
            pieces = stack.flatten(0, 1).split([parameter.shape[0] for parameter in parameters])
            for parameter, piece in zip(parameters, pieces, strict=True):
                updates[parameter] = piece if parameter.ndim == 2 else piece.view_as(parameter)
        return updates


def orthogonalize_stacks(stacks: list[Tensor], dtype: torch.dtype = torch.float32) -> list[Tensor]:
    """Return Muon's updates for a learning rate of one. Nothing changes in place, so this compiles and replays."""
    updates = []
    for stack in stacks:
        scale = _ADAMW_UPDATE_RMS * max(stack.shape[1:]) ** 0.5
        updates.append((orthogonalize(stack, dtype).to(stack.dtype) * scale).contiguous())
    return updates


def orthogonalize(matrices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Bring the singular values of each of `[N, rows, columns]` matrices near one, by Newton-Schulz iteration."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp_min(1e-7)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x

"""Parameter groups and the learning-rate schedule."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from vitpe.config.schema import OptimConfig
from vitpe.errors import UserError
from vitpe.models.param_groups import Role
from vitpe.training.muon import MuonAdamW


def create_optimiser(
    parameters: Iterable[tuple[Tensor, Role]], config: OptimConfig, fused: bool = False
) -> torch.optim.Optimizer:
    """The first group is the one nearest the head, with the highest rate."""
    members = defaultdict(list)
    for parameter, role in parameters:
        muon = role.hidden_matrices if config.name == "muon" else 0
        members[config.layer_decay**role.depth, role.kind == "matrix", muon].append(parameter)
    if not any(parameter.requires_grad for own in members.values() for parameter in own):
        raise UserError("No parameter requires a gradient, so there is nothing to train.")
    groups = [
        {"params": own, "lr": config.lr * scale, "weight_decay": config.weight_decay * decays, "muon": muon}
        | ({"momentum": config.muon_momentum} if muon else {})
        for (scale, decays, muon), own in sorted(members.items(), reverse=True)
    ]
    kind = MuonAdamW if config.name == "muon" else torch.optim.AdamW
    return kind(groups, betas=config.betas, fused=fused or None)


def create_schedule(optimiser: torch.optim.Optimizer, config: OptimConfig, steps: int) -> LambdaLR:
    """The rate depends on the share of the run that is done, so accumulation leaves it the same per image seen."""
    warmup = config.warmup * steps

    def factor(step: int) -> float:
        if step < warmup:
            return min((step + 1) / warmup, 1.0)
        done = min((step - warmup) / max(steps - warmup, 1), 1.0)
        return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[config.schedule]

    return LambdaLR(optimiser, factor)

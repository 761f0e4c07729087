"""Parameter groups and the learning-rate schedule."""

import math
from collections import defaultdict

import torch
from torch.optim.lr_scheduler import LambdaLR

from vitpe.model.vit import PREFIX_TOKENS, ViT
from vitpe.training.config import OptimConfig
from vitpe.training.muon import MuonAdamW

_PLACES = ("position", "relative", *PREFIX_TOKENS)
_EMBEDDINGS = ("patch_embed", "norm_pre", *_PLACES)


def create_optimiser(model: ViT, config: OptimConfig, fused: bool = False) -> torch.optim.Optimizer:
    """The first group is the one nearest the head, with the highest rate."""
    depth = len(model.backbone.blocks)
    members = defaultdict(list)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        part, *rest = name.removeprefix("backbone.").split(".")
        levels_down = depth - int(rest[0]) if part == "blocks" else depth + 1 if part in _EMBEDDINGS else 0
        decays = parameter.ndim > 1 and part not in _PLACES and not name.endswith("latent")
        muon = _matrices_for_muon(name, parameter) if config.name == "muon" else 0
        members[config.layer_decay**levels_down, decays, muon].append(parameter)
    groups = [
        {"params": parameters, "lr": config.lr * scale, "weight_decay": config.weight_decay * decays, "muon": muon}
        | ({"momentum": config.muon_momentum} if muon else {})
        for (scale, decays, muon), parameters in sorted(members.items(), reverse=True)
    ]
    kind = MuonAdamW if config.name == "muon" else torch.optim.AdamW
    return kind(groups, betas=config.betas, fused=fused or None)


def _matrices_for_muon(name: str, parameter: torch.Tensor) -> int:
    """Queries, keys and values learn faster apart. So does the patch kernel, whose inputs are strongly correlated."""
    if name.startswith("backbone.blocks.") and parameter.ndim == 2:
        return 3 if name.endswith("qkv.weight") and len(parameter) % 3 == 0 else 1
    return int(name == "backbone.patch_embed.proj.weight")


def create_schedule(optimiser: torch.optim.Optimizer, config: OptimConfig, steps: int) -> LambdaLR:
    """The rate depends on the share of the run that is done, so accumulation leaves it the same per image seen."""
    warmup = config.warmup * steps

    def factor(step: int) -> float:
        if step < warmup:
            return min((step + 1) / warmup, 1.0)
        done = min((step - warmup) / max(steps - warmup, 1), 1.0)
        return {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[config.schedule]

    return LambdaLR(optimiser, factor)

"""Teaching a model, at a new size, what it makes of the same images at its native size."""

import copy
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.console import progress_bar
from vitpe.hardware import Hardware, to_device
from vitpe.model.roles import with_roles
from vitpe.model.vit import ViT
from vitpe.transfer.teacher import TeacherTargets, activations, on_grid

BATCH_SIZE = 16
# With time to spare, more passes than this over the same images only memorise them.
_MOST_PASSES = 20
_VECTOR_RATE = 1e-3
# Embeddings differ in scale by a factor of ten between models, so their rates are shares of their own spread.
_TABLE_RATE = 0.017
_WARMUP = 0.05
# Crops narrow the gap between the training images and the held-out ones.
_CROPPED_SHARE = 0.7
_SOFTENING = 2.0
_FEATURE_WEIGHT = 4.0
_TOKEN_WEIGHT = 20.0


@dataclass(frozen=True)
class Budget:
    """Training ends after `steps`, or at `deadline` on `time.monotonic`'s clock, whichever is first."""

    steps: int | None = None
    deadline: float | None = None


def distil(
    start: ViT, targets: TeacherTargets, budget: Budget, hardware: Hardware, *, same_view: bool, flip: bool, seed: int
) -> tuple[ViT, int]:
    """A trained copy of `start`, and the number of steps taken. The blocks' matrices stay as they are.

    Patch tokens are matched only if `same_view`: if teacher and student see the same part of each image.
    """
    student = copy.deepcopy(start).eval()
    # Only with a fused optimiser does the scaler of fp16 leave its check for overflow on the device.
    optimiser = torch.optim.Adam(_parameter_groups(student), betas=(0.9, 0.99), fused=hardware.device.type == "cuda")
    scaler = torch.amp.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
    peaks = [group["lr"] for group in optimiser.param_groups]
    objective = _Objective(student, targets, _TOKEN_WEIGHT * same_view)
    generator = torch.Generator().manual_seed(seed)
    steps = budget.steps or max(_MOST_PASSES * len(targets) // BATCH_SIZE, 1)
    started, taken = time.monotonic(), 0
    with progress_bar() as bar:
        task = bar.add_task("Distilling", total=100, detail="%")
        for chosen in _batches(len(targets), generator):
            done = (taken + 0.5) / steps
            if budget.deadline is not None:
                # Counted to the end of this step, which at a large size can take a minute.
                spent = (time.monotonic() - started) * (taken + 1) / max(taken, 1)
                done = max(done, spent / max(budget.deadline - started, 1e-9))
            if done >= 1:
                break
            for group, peak in zip(optimiser.param_groups, peaks, strict=True):
                group["lr"] = peak * min(done / _WARMUP, 1 - done)
            batch = targets[chosen].to(hardware.device)
            if torch.rand((), generator=generator) < _CROPPED_SHARE:
                batch = batch.cropped(student.spec.preprocessing.interpolation, generator)
            if flip:
                batch = batch.mirrored(to_device(torch.rand(len(batch), generator=generator) < 0.5, hardware.device))
            with hardware.autocast():
                loss = objective(batch)
            optimiser.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimiser)
            scaler.update()
            taken += 1
            bar.update(task, completed=100 * done)
    return student, taken


class _Objective:
    """Match the teacher's logits, if it has any, its features, and its patch tokens.

    A few hundred images give a few hundred logit vectors, but tens of thousands of tokens.
    """

    def __init__(self, student: ViT, targets: TeacherTargets, token_weight: float) -> None:
        self.student, self.token_weight = student, token_weight
        own, theirs = student.grid_at(student.spec.size), targets.tokens.shape[-2:]
        self.grid = (min(own[0], theirs[0]), min(own[1], theirs[1]))
        self.feature_variance = targets.features.var(0).mean().clamp_min(1e-8).item()
        # A few channels are huge in every token, and would be all that a cosine sees.
        spread, centre = torch.std_mean(on_grid(targets.tokens[:64], self.grid), dim=(0, 3, 4), keepdim=True)
        self.centre, self.spread = centre.to(student.device), spread.clamp_min(1e-3).to(student.device)

    def __call__(self, batch: TeacherTargets) -> Tensor:
        own = activations(self.student, self.student.spec.preprocessing.normalise(batch.images))
        found, wanted = ((on_grid(part, self.grid) - self.centre) / self.spread for part in (own.tokens, batch.tokens))
        cosines = F.cosine_similarity(found, wanted, dim=2)
        loss = _FEATURE_WEIGHT * F.mse_loss(own.features, batch.features) / self.feature_variance
        loss = loss + self.token_weight * (1 - cosines.mean())
        if self.student.spec.classes:
            ours, theirs = ((logits / _SOFTENING).log_softmax(1) for logits in (own.outputs, batch.outputs))
            loss = loss + _SOFTENING**2 * F.kl_div(ours, theirs, log_target=True, reduction="batchmean")
        return loss


def _parameter_groups(student: ViT) -> list[dict[str, object]]:
    """Leave trainable the table, prefix tokens, norms and biases.

    A few hundred images are overfitted by these already, and a frozen matrix saves a third of a step's work.
    """
    vectors: list[Tensor] = []
    groups: list[dict[str, object]] = [{"params": vectors, "lr": _VECTOR_RATE}]
    student.requires_grad_(False)
    for parameter, role in with_roles(student):
        if role.kind in ("position", "token"):
            groups.append({"params": [parameter], "lr": _TABLE_RATE * parameter.square().mean().sqrt().item()})
        elif role.kind in ("norm", "vector") and not role.in_head:
            vectors.append(parameter)
        else:
            continue
        parameter.requires_grad_()
    return groups


def _batches(count: int, generator: torch.Generator) -> Iterator[Tensor]:
    while True:
        order = torch.randperm(count, generator=generator)
        yield from order[: max(count - count % BATCH_SIZE, min(count, BATCH_SIZE))].split(BATCH_SIZE)

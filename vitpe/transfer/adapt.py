"""Moving a model to a new size with unlabelled images, within a budget, and never for the worse."""

import time
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from vitpe.console import note
from vitpe.data.config import DataConfig
from vitpe.data.loading.views import View, ViewBatches, read_batches
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.hardware import Hardware
from vitpe.model.cost import forward_flops
from vitpe.model.vit import ViT
from vitpe.sizes import Size
from vitpe.transfer.auto import Calibration, calibration_count
from vitpe.transfer.distil import Budget, distil
from vitpe.transfer.inference import images_per_pass, infer
from vitpe.transfer.methods import apply_move, plan_move
from vitpe.transfer.scores import agreement, similarity
from vitpe.transfer.teacher import TeacherTargets, activations, on_grid

LEAST_IMAGES = 48
_MOST_TEACHER_SHARE = 0.4
# Three passes over the images, each costing about two forward passes.
_STUDENT_FORWARDS_PER_IMAGE = 6
_HELD_SHARE, _LEAST_HELD, _MOST_HELD = 0.1, 16, 512
_CALIBRATION_IMAGES = 32


@dataclass
class Adaptation:
    """What `adapt` did.

    Attributes:
        agreement: With the native model on the held-out images, for "timm", "auto" and "adapted". It is the percent
            of images given the same class or, for a model with no head, 100 times the mean cosine of the features.
        kept: "adapted", or "auto" if that was better.
    """

    native_size: Size
    size: Size
    images: int
    held_out: int
    steps: int
    auto: dict[str, Any]
    agreement: dict[str, float]
    kept: str


def adapt_model(
    teacher: ViT,
    split: Split,
    size: Size,
    budget: Budget,
    config: DataConfig,
    hardware: Hardware,
    flip: bool = True,
) -> tuple[ViT, Adaptation]:
    _require_enough(len(split), split)
    targets, seconds_per_flop = _run_teacher(teacher, split, size, budget, config, hardware)
    count = min(max(round(_HELD_SHARE * len(targets)), _LEAST_HELD), _MOST_HELD)
    held, targets = targets[:count], targets[count:]

    sample = targets[: min(_CALIBRATION_IMAGES, calibration_count(teacher, size))]
    move = Calibration(
        teacher, split.take(sample.indices.numpy()), hardware, sample.outputs.to(hardware.device)
    ).choose(size)
    models = {"timm": apply_move(teacher, plan_move(teacher, size, "timm")), "auto": apply_move(teacher, move)}
    scores = {name: _agreement(model, held, hardware) for name, model in models.items()}
    note(f"Learning from {len(targets):,} images, starting from auto ({move}). {count} are held out.")

    if budget.deadline is not None:
        closing = seconds_per_flop * forward_flops(teacher, size) * count
        budget = replace(budget, deadline=budget.deadline - closing)
    spec = teacher.spec
    same_view = spec.preprocessing.crop_mode == "squash" or size[0] * spec.size[1] == size[1] * spec.size[0]
    models["adapted"], steps = distil(
        models["auto"], targets, budget, hardware, same_view=same_view, flip=flip, seed=config.seed
    )
    scores["adapted"] = _agreement(models["adapted"], held, hardware)
    kept = "adapted" if scores["adapted"] > scores["auto"] else "auto"
    agreements = {name: score[0] for name, score in scores.items()}
    settings = move.settings(models["auto"])
    return models[kept], Adaptation(teacher.spec.size, size, len(targets), count, steps, settings, agreements, kept)


def _require_enough(count: int, split: Split) -> None:
    if count < LEAST_IMAGES:
        raise UserError(
            f"'{split.name}' has {count} readable images, and adapting needs {LEAST_IMAGES} or more; a few hundred "
            "work well. With fewer, use: vitpe export SOURCE --method auto"
        )


@torch.no_grad()
def _run_teacher(
    teacher: ViT, split: Split, size: Size, budget: Budget, config: DataConfig, hardware: Hardware
) -> tuple[TeacherTargets, float]:
    """The teacher reads images in a random order until its share of the time or the memory is spent."""
    spec = teacher.spec
    # Up to twice as fine as the student's grid, which is enough to place a crop.
    own, new = teacher.grid_at(spec.size), teacher.grid_at(size)
    grid = (min(own[0], 2 * new[0] + 2), min(own[1], 2 * new[1] + 2))
    order = np.random.default_rng(config.seed).permutation(len(split))
    views = [View(each, spec.preprocessing) for each in (spec.size, size, (2 * size[0], 2 * size[1]))]
    batches = ViewBatches(split, views, min(images_per_pass(teacher, hardware), 64), order)
    started, parts, count, room = time.monotonic(), [], 0, config.memory_gb * 2**30
    # More images than the student has time to go over a few times would be read in vain.
    share = 1 / (1 + _STUDENT_FORWARDS_PER_IMAGE * forward_flops(teacher, size) / forward_flops(teacher, spec.size))
    stop = None if budget.deadline is None else started + min(share, _MOST_TEACHER_SHARE) * (budget.deadline - started)
    for batch in read_batches(batches, "Reading at the native size", config.workers, hardware.device):
        with hardware.autocast():
            found = activations(teacher, spec.preprocessing.normalise(batch.views[0].to(hardware.device)))
        wanted = (found.outputs, found.features, on_grid(found.tokens, grid).half())
        parts.append(TeacherTargets(batch.indices, *batch.views[1:], *(part.cpu() for part in wanted)))
        count, room = count + len(parts[-1]), room - parts[-1].nbytes
        if count >= LEAST_IMAGES and (room < 0 or (stop is not None and time.monotonic() > stop)):
            break
    _require_enough(count, split)
    return TeacherTargets.joined(parts), (time.monotonic() - started) / (count * forward_flops(teacher, spec.size))


def _agreement(model: ViT, held: TeacherTargets, hardware: Hardware) -> tuple[float, float]:
    """Agreement in percent, then a finer measure that settles a tie."""
    outputs, classifies = infer(model, held.images, hardware).cpu(), bool(model.spec.classes)
    agrees = agreement(outputs, held.outputs, classifies).double().mean().item()
    return 100 * agrees, similarity(outputs, held.outputs, classifies).mean().item()

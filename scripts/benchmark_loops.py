"""The training loops that scripts/benchmark.py compares. Each is run in a process of its own.

Lightning is imported only where it is used, so that it adds nothing to the baselines' memory.
"""

import csv
import itertools
import math
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

from vitpe.config.schema import RunConfig
from vitpe.sizes import parse_size
from vitpe.utils.hardware import Hardware

WARM_STEPS = 10
LEARNING_RATES = (1e-8, 3e-8, 1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)


@dataclass
class Outcome:
    """`seconds` is all of training, with the reading of the images. `speeds` are of every ten steps but the first."""

    seconds: float
    speeds: list[float]
    top1: float | None
    host_megabytes: float
    device_megabytes: float | None

    @property
    def images_per_second(self) -> float:
        return statistics.median(self.speeds)

    @property
    def sustained(self) -> float:
        """Once the prefetched batches are used up. Many workers deliver in bursts, which mislead a median."""
        return statistics.harmonic_mean(self.speeds[len(self.speeds) // 4 :])


def stock_timm(config: RunConfig, optimiser_name: str, rate: float, steps: int, workers: int, score: bool) -> Outcome:
    """timm's model, loader, optimiser and schedule, with the config's architecture, batch size and crops."""
    hardware, size = config.trainer.start_hardware(), parse_size(config.size or 0)
    torch.manual_seed(config.seed)
    started = time.perf_counter()

    def loader(split: str) -> Any:
        on_gpu = hardware.device.type == "cuda"
        return create_loader(
            create_dataset("", root=config.data.dataset, split=split),
            (3, *size),
            config.data.batch_size,
            is_training=split == "train",
            scale=(config.augment.crop_scale, 1.0),
            ratio=(1 / config.augment.crop_ratio, config.augment.crop_ratio),
            color_jitter=None,
            interpolation="bicubic",
            crop_pct=1.0,
            num_workers=workers,
            use_prefetcher=on_gpu,
            pin_memory=on_gpu,
            device=hardware.device,
        )

    batches = loader("train")
    classes = len(batches.dataset.reader.class_to_idx)
    model = timm.create_model(config.model.name, img_size=size, num_classes=classes, **config.model.timm_args())
    model.to(hardware.device)
    optimiser = create_optimizer_v2(model, optimiser_name, lr=rate, weight_decay=0.05)
    schedule = CosineLRScheduler(optimiser, steps, warmup_t=steps // 10, warmup_lr_init=rate / 100, t_in_epochs=False)
    endless = itertools.chain.from_iterable(itertools.repeat(batches))
    forward = torch.compile(model) if config.trainer.compile is True else model
    speeds = _loop(forward, optimiser, endless, steps, hardware, schedule)
    seconds = time.perf_counter() - started
    peaks = _peak_memory(hardware)
    top1 = 100 * hits(model, loader(_val_name(config)), hardware).mean() if score else None
    return Outcome(seconds, speeds, top1, *peaks)


@dataclass
class Budget:
    """The length of a run: so many seconds, or so many images."""

    seconds: float = math.inf
    images: float = math.inf


def timm_loader(dataset: Any, batch_size: int, hardware: Hardware, **options: Any) -> Any:
    """Return timm's loader, with as many workers as vitpe gives itself on that device."""
    from vitpe.data.workers import default_workers

    workers = default_workers(hardware.device, math.ceil(len(dataset) / batch_size))
    return create_loader(
        dataset,
        batch_size=batch_size,
        num_workers=workers,
        persistent_workers=workers > 0,
        use_prefetcher=False,
        **options,
    )


def train_within(
    budget: Budget, model: Any, loader: Any, lr: float, hardware: Hardware, mixup: Any = None, warmup: float = 0.1
) -> int:
    """Train a timm model with AdamW and a cosine schedule that ends with the budget. Return the images it saw."""
    model.to(hardware.device).train()
    optimizer = create_optimizer_v2(model, "adamw", lr=lr, weight_decay=0.05)
    ticks = 1000
    schedule = CosineLRScheduler(
        optimizer, ticks, warmup_t=round(warmup * ticks), warmup_lr_init=lr / 100, t_in_epochs=False
    )
    scaler = torch.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
    seen = 0
    started = time.perf_counter()
    for images, labels in itertools.chain.from_iterable(itertools.repeat(loader)):
        spent = max((time.perf_counter() - started) / budget.seconds, seen / budget.images)
        if spent >= 1:
            break
        schedule.step_update(int(spent * ticks))
        images, labels = images.to(hardware.device), labels.to(hardware.device)
        if mixup is not None:
            images, labels = mixup(images, labels)
        with hardware.autocast():
            # timm's Mixup has smoothed its labels already.
            loss = F.cross_entropy(model(images), labels, label_smoothing=0.1 if mixup is None else 0.0)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        seen += len(images)
    return seen


def tune_lr(score: Callable[[float], float], start: float) -> float:
    """Climb through `LEARNING_RATES` from `start`, and return a learning rate that scores more than its neighbours."""
    scores: dict[float, float] = {}
    best = start
    while True:
        index = LEARNING_RATES.index(best)
        untried = [lr for lr in LEARNING_RATES[max(index - 1, 0) : index + 2] if lr not in scores]
        if not untried:
            return best
        for lr in untried:
            scores[lr] = score(lr)
            print(f"timm with lr {lr:g} scores {scores[lr]:.1f} on the tuning split.", flush=True)
        best = max(scores, key=scores.__getitem__)


def bare(config: RunConfig, steps: int) -> Outcome:
    """vitpe's model and optimiser on a batch that is on the device already: the ceiling for all around them."""
    from vitpe.cli.allocator import keep_freed_memory
    from vitpe.models.param_groups import parameters_with_roles
    from vitpe.models.vit import ViT
    from vitpe.training.checks import check_new_model
    from vitpe.training.optim import create_optimizer

    hardware, spec = config.trainer.start_hardware(), check_new_model(config)
    if hardware.device.type == "cpu":
        keep_freed_memory()
    classes = tuple(path.name for path in Path(config.data.dataset or "", "train").iterdir())
    model = ViT(replace(spec, classes=classes)).to(hardware.device)
    forward = partial(torch.compile(model) if config.trainer.compile is True else model, prune_last_block=True)
    images = torch.randn(config.data.batch_size, 3, *spec.size, device=hardware.device)
    batch = (images, torch.randint(len(classes), (len(images),), device=hardware.device))
    started = time.perf_counter()
    speeds = _loop(
        forward,
        create_optimizer(parameters_with_roles(model), config.optim, fused=True),
        itertools.repeat(batch),
        steps,
        hardware,
    )
    return Outcome(time.perf_counter() - started, speeds, None, *_peak_memory(hardware))


def ours(config: RunConfig) -> Outcome:
    """`vitpe train`, timed up to its last checkpoint."""
    from vitpe.cli.allocator import keep_freed_memory
    from vitpe.training.train import run_training

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        results = run_training(replace(config, out=folder)).results
        seconds = Path(folder, "last.ckpt").stat().st_mtime - started
        with Path(folder, "metrics.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["images_per_second"] and int(row["step"]) > WARM_STEPS]
    speeds = [float(row["images_per_second"]) for row in rows]
    return Outcome(seconds, speeds, results.native.top1, *_peak_memory(config.trainer.start_hardware()))


def _loop(
    forward: Any, optimiser: Any, batches: Iterable[Any], steps: int, hardware: Hardware, schedule: Any = None
) -> list[float]:
    speeds, images, since = [], 0, time.perf_counter()
    for step, (inputs, labels) in enumerate(itertools.islice(batches, steps), start=1):
        with hardware.autocast():
            loss = F.cross_entropy(forward(inputs), labels, label_smoothing=0.1)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        if schedule is not None:
            schedule.step_update(step)
        images += len(labels)
        if step % WARM_STEPS == 0:
            hardware.synchronize()
            speeds.append(images / (time.perf_counter() - since))
            images, since = 0, time.perf_counter()
    return speeds[1:]


@torch.no_grad()
def hits(model: Any, batches: Any, hardware: Hardware) -> np.ndarray:
    """Return whether the model classifies each image correctly."""
    model.eval()
    with hardware.autocast():
        correct = [model(images.to(hardware.device)).argmax(1).cpu() == labels.cpu() for images, labels in batches]
    return torch.cat(correct).numpy()


def _val_name(config: RunConfig) -> str:
    return next(name for name in ("val", "test") if Path(config.data.dataset or "", name).is_dir())


def _peak_memory(hardware: Hardware) -> tuple[float, float | None]:
    """Of this process, without its workers. Linux gives kilobytes."""
    on_device = torch.cuda.max_memory_allocated(hardware.device) / 2**20 if hardware.device.type == "cuda" else None
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, on_device

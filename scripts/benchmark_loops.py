"""The training loops that the benchmarks compare: stock timm's, a bare loop, and `vitpe.train`.

The `time_*` functions report the peak memory of their process, so each should have a process to itself. Lightning is
imported only where it is used, so that it adds nothing to the baselines' memory.
"""

import csv
import itertools
import math
import resource
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
import torch.nn.functional as F
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

from vitpe.cli.allocator import keep_freed_memory
from vitpe.config.schema import RunConfig
from vitpe.sizes import parse_size
from vitpe.utils.hardware import Hardware

# Speed is measured over intervals of this many steps. The first interval is a warm-up, and is left out.
STEPS_PER_INTERVAL = 10
LEARNING_RATES = (1e-8, 3e-8, 1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
WEIGHT_DECAY = 0.05
LABEL_SMOOTHING = 0.1
# A budget's number of steps is not known in advance, so its schedule has this many ticks.
NUM_SCHEDULE_TICKS = 1000


class PeakMemory(NamedTuple):
    """The peak memory of a process without its workers, in megabytes. `device` is None without a GPU."""

    host: float
    device: float | None


@dataclass
class LoopResult:
    """The measurements of one training loop.

    Attributes:
        seconds: All of training, with the reading of the images.
        speeds: The images per second in each interval but the first.
        top1: The final weights' accuracy, if they were scored.
    """

    seconds: float
    speeds: list[float]
    memory: PeakMemory
    top1: float | None = None

    @property
    def median_speed(self) -> float:
        """The images per second in the median interval."""
        return statistics.median(self.speeds)

    @property
    def sustained_speed(self) -> float:
        """The images per second once the prefetched batches are used up. Many workers' bursts mislead a median."""
        return statistics.harmonic_mean(self.speeds[len(self.speeds) // 4 :])


# Timing a number of steps.


def time_timm(
    config: RunConfig, optimizer_name: str, lr: float, steps: int, num_workers: int, score: bool = False
) -> LoopResult:
    """Time timm's model, loader, optimiser and cosine schedule.

    Args:
        config: Gives the architecture, the data, the batch size, the crops and the hardware.
        optimizer_name: timm's name for the optimiser.
        lr: The peak learning rate.
        steps: The length of the run.
        num_workers: The loader's processes.
        score: Score the final weights on val/ or test/, after the timing.
    """
    hardware = config.trainer.start_hardware()
    size = parse_size(config.size or 0)
    torch.manual_seed(config.seed)

    start_time = time.perf_counter()
    loader = _timm_loader_from_config(config, "train", num_workers, hardware)
    num_classes = len(loader.dataset.reader.class_to_idx)
    model = timm.create_model(config.model.name, img_size=size, num_classes=num_classes, **config.model.timm_args())
    model.to(hardware.device)
    optimizer = create_optimizer_v2(model, optimizer_name, lr=lr, weight_decay=WEIGHT_DECAY)
    scheduler = _cosine_scheduler(optimizer, lr, steps)
    speeds = _time_steps(_compile_if_asked(model, config), optimizer, _endless(loader), steps, hardware, scheduler)
    result = LoopResult(time.perf_counter() - start_time, speeds, _peak_memory(hardware))

    if score:
        val_split = "val" if Path(config.data.dataset or "", "val").is_dir() else "test"
        val_loader = _timm_loader_from_config(config, val_split, num_workers, hardware)
        result.top1 = 100 * correct_per_image(model, val_loader, hardware).mean()
    return result


def time_bare_loop(config: RunConfig, steps: int) -> LoopResult:
    """Time vitpe's model and optimiser on one batch that is on the device already: the ceiling for vitpe's speed."""
    from vitpe.models.param_groups import parameters_with_roles
    from vitpe.models.vit import ViT
    from vitpe.training.checks import check_new_model
    from vitpe.training.optim import create_optimizer

    hardware = config.trainer.start_hardware()
    spec = check_new_model(config)
    if hardware.device.type == "cpu":
        keep_freed_memory()
    classes = tuple(path.name for path in Path(config.data.dataset or "", "train").iterdir())
    model = ViT(replace(spec, classes=classes)).to(hardware.device)
    forward = partial(_compile_if_asked(model, config), prune_last_block=True)
    images = torch.randn(config.data.batch_size, 3, *spec.size, device=hardware.device)
    labels = torch.randint(len(classes), (len(images),), device=hardware.device)

    start_time = time.perf_counter()
    optimizer = create_optimizer(parameters_with_roles(model), config.optim, fused=True)
    speeds = _time_steps(forward, optimizer, itertools.repeat((images, labels)), steps, hardware)
    return LoopResult(time.perf_counter() - start_time, speeds, _peak_memory(hardware))


def time_vitpe(config: RunConfig) -> LoopResult:
    """Time `vitpe.train` up to its last checkpoint, with the allocator tuned as the command tunes it."""
    # `vitpe.train` imports Lightning at its first use, which must not be timed.
    from vitpe import train

    keep_freed_memory()
    settings = config.to_settings()
    with tempfile.TemporaryDirectory() as folder:
        start_time = time.time()
        run = train(settings, {"out": folder})
        seconds = Path(folder, "last.ckpt").stat().st_mtime - start_time
        with Path(folder, "metrics.csv").open() as file:
            rows = [row for row in csv.DictReader(file) if row["images_per_second"]]
    speeds = [float(row["images_per_second"]) for row in rows if int(row["step"]) > STEPS_PER_INTERVAL]
    return LoopResult(seconds, speeds, _peak_memory(config.trainer.start_hardware()), run.results.native.top1)


def _time_steps(
    forward: Any, optimizer: Any, batches: Iterable[Any], steps: int, hardware: Hardware, scheduler: Any = None
) -> list[float]:
    """Train for `steps`, and return the images per second in each interval but the first."""
    speeds = []
    num_images = 0
    interval_start = time.perf_counter()
    for step, (images, labels) in enumerate(itertools.islice(batches, steps), start=1):
        with hardware.autocast():
            loss = F.cross_entropy(forward(images), labels, label_smoothing=LABEL_SMOOTHING)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step_update(step)
        num_images += len(labels)
        if step % STEPS_PER_INTERVAL == 0:
            hardware.synchronize()
            speeds.append(num_images / (time.perf_counter() - interval_start))
            num_images = 0
            interval_start = time.perf_counter()
    return speeds[1:]


def _timm_loader_from_config(config: RunConfig, split: str, num_workers: int, hardware: Hardware) -> Any:
    """Create timm's loader for a split, with the config's size, batch size and crops."""
    on_gpu = hardware.device.type == "cuda"
    return create_loader(
        create_dataset("", root=config.data.dataset, split=split),
        input_size=(3, *parse_size(config.size or 0)),
        batch_size=config.data.batch_size,
        is_training=split == "train",
        scale=(config.augment.crop_scale, 1.0),
        ratio=(1 / config.augment.crop_ratio, config.augment.crop_ratio),
        color_jitter=None,
        interpolation="bicubic",
        crop_pct=1.0,
        num_workers=num_workers,
        use_prefetcher=on_gpu,
        pin_memory=on_gpu,
        device=hardware.device,
    )


def _compile_if_asked(model: torch.nn.Module, config: RunConfig) -> Any:
    return torch.compile(model) if config.trainer.compile is True else model


def _peak_memory(hardware: Hardware) -> PeakMemory:
    # Linux gives kilobytes.
    host_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    if hardware.device.type != "cuda":
        return PeakMemory(host_megabytes, device=None)
    return PeakMemory(host_megabytes, torch.cuda.max_memory_allocated(hardware.device) / 2**20)


# Training and scoring a timm baseline within a budget.


@dataclass
class Budget:
    """The length of a run, in seconds or in images."""

    seconds: float = math.inf
    images: float = math.inf


def create_timm_loader(dataset: Any, batch_size: int, hardware: Hardware, **loader_args: Any) -> Any:
    """Create timm's loader, with as many workers as vitpe gives itself on that device."""
    from vitpe.data.workers import default_workers

    num_workers = default_workers(hardware.device, math.ceil(len(dataset) / batch_size))
    return create_loader(
        dataset,
        batch_size=batch_size,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        use_prefetcher=False,
        **loader_args,
    )


def train_within(budget: Budget, model: Any, loader: Any, lr: float, hardware: Hardware, mixup: Any = None) -> int:
    """Train a timm model with AdamW and a cosine schedule that ends with the budget.

    Args:
        budget: When to stop.
        model: The model, which is trained in place.
        loader: Its batches, which are repeated for as long as the budget lasts.
        lr: The peak learning rate.
        hardware: The device and the precision.
        mixup: timm's `Mixup`, if batches are to be mixed.

    Returns:
        The number of images that it trained on.
    """
    model.to(hardware.device).train()
    optimizer = create_optimizer_v2(model, "adamw", lr=lr, weight_decay=WEIGHT_DECAY)
    scheduler = _cosine_scheduler(optimizer, lr, NUM_SCHEDULE_TICKS)
    scaler = torch.GradScaler(hardware.device.type, enabled=hardware.dtype == torch.float16)
    # timm's Mixup smooths its labels itself.
    label_smoothing = LABEL_SMOOTHING if mixup is None else 0.0

    num_images = 0
    start_time = time.perf_counter()
    for images, labels in _endless(loader):
        progress = max((time.perf_counter() - start_time) / budget.seconds, num_images / budget.images)
        if progress >= 1:
            break
        scheduler.step_update(int(progress * NUM_SCHEDULE_TICKS))
        images = images.to(hardware.device)
        labels = labels.to(hardware.device)
        if mixup is not None:
            images, labels = mixup(images, labels)
        with hardware.autocast():
            loss = F.cross_entropy(model(images), labels, label_smoothing=label_smoothing)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm=1.0)
        scaler.step(optimizer)
        scaler.update()
        num_images += len(images)
    return num_images


def tune_lr(score: Callable[[float], float], start: float) -> float:
    """Climb through `LEARNING_RATES` from `start`, and return a learning rate that scores more than its neighbours."""
    scores: dict[float, float] = {}
    best_lr = start
    while True:
        index = LEARNING_RATES.index(best_lr)
        neighborhood = LEARNING_RATES[max(index - 1, 0) : index + 2]
        untried = [lr for lr in neighborhood if lr not in scores]
        if not untried:
            return best_lr
        for lr in untried:
            scores[lr] = score(lr)
            print(f"timm with lr {lr:g} scores {scores[lr]:.1f} on the tuning split.", flush=True)
        best_lr = max(scores, key=lambda lr: scores[lr])


@torch.no_grad()
def correct_per_image(model: Any, loader: Any, hardware: Hardware) -> np.ndarray:
    """Return whether the model classifies each of the loader's images correctly."""
    model.eval()
    correct = []
    with hardware.autocast():
        for images, labels in loader:
            predictions = model(images.to(hardware.device)).argmax(1)
            correct.append(predictions.cpu() == labels.cpu())
    return torch.cat(correct).numpy()


def _cosine_scheduler(optimizer: Any, lr: float, steps: int) -> Any:
    """Create timm's cosine schedule, which warms up over the first tenth of the steps."""
    return CosineLRScheduler(optimizer, steps, warmup_t=steps // 10, warmup_lr_init=lr / 100, t_in_epochs=False)


def _endless(loader: Any) -> Iterator[Any]:
    """Yield epoch after epoch. `itertools.cycle` would replay the first epoch's batches."""
    if len(loader) == 0:
        raise ValueError("There are fewer training images than one batch, and timm's loader drops a short batch.")
    while True:
        yield from loader

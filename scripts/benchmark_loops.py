"""The training loops that scripts/benchmark.py compares. Each is run in a process of its own.

Lightning is imported only where it is used, so that it adds nothing to the baselines' memory.
"""

import csv
import itertools
import resource
import statistics
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.data import create_dataset, create_loader
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

from vitpe.config.run import RunConfig
from vitpe.hardware import Hardware
from vitpe.sizes import parse_size

WARM_STEPS = 10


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
    return Outcome(seconds, speeds, _top1(model, loader(_val_name(config)), hardware) if score else None, *peaks)


def bare(config: RunConfig, steps: int) -> Outcome:
    """vitpe's model and optimiser on a batch that is on the device already: the ceiling for all around them."""
    from vitpe.cli.allocator import keep_freed_memory
    from vitpe.model.roles import with_roles
    from vitpe.model.vit import ViT
    from vitpe.training.optimiser import create_optimiser
    from vitpe.workflows.start import check_new_model

    hardware, spec = config.trainer.start_hardware(), check_new_model(config)
    if hardware.device.type == "cpu":
        keep_freed_memory()
    classes = tuple(path.name for path in Path(config.data.dataset or "", "train").iterdir())
    model = ViT(replace(spec, classes=classes)).to(hardware.device)
    forward = partial(torch.compile(model) if config.trainer.compile is True else model, lean=True)
    images = torch.randn(config.data.batch_size, 3, *spec.size, device=hardware.device)
    batch = (images, torch.randint(len(classes), (len(images),), device=hardware.device))
    started = time.perf_counter()
    speeds = _loop(
        forward, create_optimiser(with_roles(model), config.optim, fused=True), itertools.repeat(batch), steps, hardware
    )
    return Outcome(time.perf_counter() - started, speeds, None, *_peak_memory(hardware))


def ours(config: RunConfig) -> Outcome:
    """`vitpe train`, timed up to its last checkpoint."""
    from vitpe.cli.allocator import keep_freed_memory
    from vitpe.workflows.start import start_run

    keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        results = start_run(replace(config, out=folder)).results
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
def _top1(model: Any, batches: Any, hardware: Hardware) -> float:
    with hardware.autocast():
        hits = torch.cat([model.eval()(images).argmax(1) == labels for images, labels in batches])
    return 100 * hits.float().mean().item()


def _val_name(config: RunConfig) -> str:
    return next(name for name in ("val", "test") if Path(config.data.dataset or "", name).is_dir())


def _peak_memory(hardware: Hardware) -> tuple[float, float | None]:
    """Of this process, without its workers. Linux gives kilobytes."""
    on_device = torch.cuda.max_memory_allocated(hardware.device) / 2**20 if hardware.device.type == "cuda" else None
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10, on_device

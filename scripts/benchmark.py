"""vitpe's training beside stock timm's and a bare loop's, on one architecture and data set, on a CPU or a GPU.

    python scripts/benchmark.py --data cifar10                # speed and memory
    python scripts/benchmark.py --data cifar10 --accuracy     # and time to accuracy
    python scripts/benchmark.py --config imagenet_subset.yaml --steps 150    # on JPEG files that it makes

--data holds class folders under train/, and under val/ or test/. Run nothing else meanwhile.
"""

import argparse
import math
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import benchmark_loops as loops
import numpy as np
import torch
from PIL import Image

from vitpe.hardware import Hardware
from vitpe.workflows.config import RunConfig
from vitpe.workflows.config_files import read_config
from vitpe.workflows.settings import build, layered

# The same work for every loop: one size, AdamW, and crops and flips alone.
SAME_WORK = {
    "resolution": {"sizes": None, "shares": None, "range": None, "aspect": 1},
    "augment": {"policy": "none", "erase": 0, "mixup": 0, "cutmix": 0},
    "optim": {"name": "adamw", "ema_decay": 0},
    "data": {"limit_val": 10},
}


def alone(function: Any, *arguments: Any) -> loops.Outcome:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def matrix_rate(hardware: Hardware) -> float:
    """The best of ten large products, in FLOP/s."""
    side = 2048 if hardware.device.type == "cpu" else 8192
    matrix, seconds = torch.randn(side, side, device=hardware.device, dtype=hardware.dtype), []
    for _ in range(10):
        hardware.synchronize()
        started = time.perf_counter()
        matrix.mm(matrix)
        hardware.synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * side**3 / min(seconds)


def make_jpegs(folder: Path, size: int) -> None:
    """Smooth noise, which compresses about as photographs do. At size 224 the files are of ImageNet's usual shape."""
    rng, (width, height) = np.random.default_rng(0), ((500, 375) if size > 64 else (size, size))
    for number in range(8448):
        path = folder / ("val" if number < 256 else "train") / f"class{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8))
        coarse.resize((width, height), Image.Resampling.BILINEAR).save(path, quality=90)


def configure(options: argparse.Namespace, *layers: dict[str, Any]) -> RunConfig:
    quiet = {"limit_val_batches": 1, "check_val_every_n_epoch": 10**6, "log_every_n_steps": loops.WARM_STEPS}
    shared = {"data": {"dataset": options.data, "classes": None}, "trainer": quiet}
    config = build(RunConfig, layered(read_config(options.config), shared, *layers))
    return replace(config, sweep=replace(config.sweep, sizes=[str(config.size)], methods=["timm"]))


def report_speed(options: argparse.Namespace, hardware: Hardware) -> None:
    from vitpe.model.cost import forward_flops
    from vitpe.model.vit import ViT
    from vitpe.workflows.train import check_new_model

    def config(steps: int, **data: Any) -> RunConfig:
        trainer = {"max_epochs": -1, "max_steps": steps, "compile": hardware.device.type == "cuda"}
        return configure(options, SAME_WORK, {"trainer": trainer, "data": data})

    steps, card = options.steps, check_new_model(config(1))
    outcomes = {
        "(a) timm, AdamW": alone(
            loops.stock_timm, config(steps), "adamw", options.adamw_lr, steps, options.workers, False
        ),
        "(b) timm, Muon": alone(
            loops.stock_timm, config(steps), "muon", options.muon_lr, steps, options.workers, False
        ),
        "(c) bare loop": alone(loops.bare, config(steps), steps),
        "vitpe": alone(loops.ours, config(steps)),
        "vitpe, from the files": alone(loops.ours, config(steps, memory_gb=0)),
    }
    if options.long:
        outcomes["vitpe, ten times the steps"] = alone(loops.ours, config(10 * steps))
    peak, flops = matrix_rate(hardware), 3 * forward_flops(ViT(card), card.size)
    first, ceiling = (outcomes[name].images_per_second for name in ("(a) timm, AdamW", "(c) bare loop"))
    print(f"\n{hardware}; a large product reaches {peak / 1e9:,.0f} GFLOP/s; an image is {flops / 1e9:.3g} GFLOP.")
    print("| Loop | Images/s | Times (a) | Of (c) | Of the matrix rate | Host MB | Device MB |\n" + "|---" * 7 + "|")
    for name, each in outcomes.items():
        speed, device = each.images_per_second, f"{each.device_megabytes:,.0f}" if each.device_megabytes else ""
        shares = f"{speed / first:.2f} | {speed / ceiling:.0%} | {speed * flops / peak:.0%}"
        print(f"| {name} | {speed:,.0f} | {shares} | {each.host_megabytes:,.0f} | {device} |", flush=True)


def report_accuracy(options: argparse.Namespace) -> None:
    """Every run has a whole schedule of its own length, and is scored once, with its final weights."""
    config = configure(options, SAME_WORK)
    epoch_steps = sum(1 for _ in Path(options.data, "train").glob("*/*")) // config.data.batch_size
    baseline = alone(loops.stock_timm, config, "adamw", options.adamw_lr, 5 * epoch_steps, options.workers, True)
    outcomes = {"(a) timm, AdamW, 5 epochs": baseline}
    for epochs in (1, 1.5, 2, 3, 5):
        steps = math.ceil(epochs * epoch_steps)
        outcome = alone(loops.stock_timm, config, "muon", options.muon_lr, steps, options.workers, True)
        outcomes[f"(b) timm, Muon, {epochs} epochs"] = outcome
        if (outcome.top1 or 0) >= (baseline.top1 or 0):
            break
    for seed in range(3):
        outcomes[f"vitpe, seed {seed}"] = alone(loops.ours, configure(options, {"seed": seed}))
    print("\n| Run | Top-1 | Seconds | In epochs of (a) |\n|---|---|---|---|")
    for name, each in outcomes.items():
        print(f"| {name} | {each.top1:.1f} | {each.seconds:.0f} | {5 * each.seconds / baseline.seconds:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="cifar10_small_cpu.yaml", help="the architecture, and vitpe's recipe")
    parser.add_argument("--data")
    parser.add_argument("--steps", type=int, default=60, help="of each loop, for its speed")
    parser.add_argument("--accuracy", action="store_true")
    parser.add_argument("--long", action="store_true", help="also see whether memory grows with the steps")
    parser.add_argument("--adamw_lr", type=float, default=2e-3, help="for (a)")
    parser.add_argument("--muon_lr", type=float, default=5e-3, help="for (b)")
    parser.add_argument("--workers", type=int, default=max(min((os.cpu_count() or 2) - 1, 16), 1), help="for timm")
    options = parser.parse_args()
    if options.steps < 2 * loops.WARM_STEPS or (options.accuracy and not options.data):
        parser.error(f"--steps must be {2 * loops.WARM_STEPS} or more, and --accuracy needs --data.")
    with tempfile.TemporaryDirectory() as scratch:
        if options.data is None:
            options.data = scratch
            make_jpegs(Path(scratch), int(str(configure(options).size).partition("x")[0]))
        report_speed(options, configure(options).trainer.start_hardware())
        if options.accuracy:
            report_accuracy(options)


if __name__ == "__main__":
    main()

"""Compare vitpe's training with stock timm's and a bare loop's, on one architecture and dataset, on a CPU or a GPU.

    python scripts/benchmark.py --data cifar10                # speed and memory
    python scripts/benchmark.py --data cifar10 --accuracy     # and time to accuracy
    python scripts/benchmark.py --data cifar10 --accuracy --recipe cifar10_cpu.yaml    # and a whole command's
    python scripts/benchmark.py --config imagenet_subset.yaml --steps 150    # on JPEG files that it makes
    python scripts/benchmark.py --config vit_small.yaml --operators --batch_size 8    # only count a step's operators

--data holds class folders under train/, and under val/ or test/. Run nothing else meanwhile.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from benchmark_loops import STEPS_PER_INTERVAL, LoopResult, time_bare_loop, time_timm, time_vitpe
from PIL import Image

from vitpe.config.parsing import read_config
from vitpe.config.schema import RunConfig
from vitpe.sizes import parse_size
from vitpe.utils.hardware import Hardware, choose_hardware
from vitpe.utils.settings import Settings, build_config, deep_merge

# The same work for every loop: one size, AdamW, and crops and flips alone.
SAME_WORK_SETTINGS: Settings = {
    "resolution": {"grow_from": 1, "sizes": None, "shares": None, "range": None, "aspect": 1, "max_patches": None},
    "augment": {"policy": "none", "blur": 0, "erase": 0, "mixup": 0, "cutmix": 0, "patch_drop": 0},
    "optim": {"name": "adamw", "ema_decay": 0},
    "data": {"limit_val": 10},
}
# The `trainer` section of a timed run: it validates on one batch at its end, and logs the speed of each interval.
TIMED_TRAINER_SETTINGS: Settings = {
    "limit_val_batches": 1,
    "check_val_every_n_epoch": 10**6,
    "log_every_n_steps": STEPS_PER_INTERVAL,
}
NUM_TIMM_WORKERS = max(min((os.cpu_count() or 2) - 1, 16), 1)
MIN_STEPS = 2 * STEPS_PER_INTERVAL
BASELINE_EPOCHS = 5
NUM_SEEDS = 3
NUM_VAL_JPEGS = 256
NUM_JPEG_CLASSES = 10

Loop = Callable[[], LoopResult]


def main() -> None:
    """Print the tables that the command line asks for."""
    options = parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.cache = options.cache or f"{scratch}/cache"
        if options.data is None:
            options.data = f"{scratch}/images"
            height, _ = parse_size(recipe_config(options).size or 0)
            write_noise_jpegs(Path(options.data), height)
        if options.operators:
            # This imports Lightning, which would add to the memory of every loop's process.
            from benchmark_operators import report_operators

            report_operators(recipe_config(options, batch_size_settings(options), {"data": {"limit_train": 2000}}))
            return
        report_speed(options)
        if options.accuracy:
            report_accuracy(options)


def parse_args() -> argparse.Namespace:
    """Parse and check the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", default="cifar10_small_cpu.yaml", help="the architecture, and vitpe's recipe")
    parser.add_argument("--data", type=os.path.abspath)
    parser.add_argument("--steps", type=int, default=60, help="of each loop, for its speed")
    parser.add_argument("--batch_size", type=int, help="of every loop but vitpe's own recipe; by default the config's")
    parser.add_argument("--rounds", type=int, default=1, help="of the bare loop and vitpe, for their median speeds")
    parser.add_argument("--precision", default=choose_hardware().precision, help="of every loop; on a CPU, 32-true")
    parser.add_argument("--operators", action="store_true", help="count a step's operators, and time nothing")
    parser.add_argument("--accuracy", action="store_true")
    parser.add_argument("--recipe", help="with --accuracy, a config whose whole command is timed too")
    parser.add_argument("--long", action="store_true", help="also see whether memory grows with the steps")
    parser.add_argument("--adamw_lr", type=float, default=2e-3, help="for timm with AdamW")
    # The best of 2.5e-3, 5e-3 and 1e-2 on held-out images, so that the baseline is a fair one.
    parser.add_argument("--muon_lr", type=float, default=5e-3, help="for timm with Muon")
    parser.add_argument(
        "--muon_epochs", type=float, nargs="+", default=[1, 1.5, 2, 3, 5], help="tried until AdamW is matched"
    )
    parser.add_argument("--cache", help="the folder for the cache; by default, a temporary one")
    parser.add_argument("--workers", type=int, default=NUM_TIMM_WORKERS, help="for timm")
    options = parser.parse_args()
    if options.steps < MIN_STEPS or (options.accuracy and not options.data):
        parser.error(f"--steps must be {MIN_STEPS} or more, and --accuracy needs --data.")
    return options


# Speed and memory.


def report_speed(options: argparse.Namespace) -> None:
    """Run every loop for --steps, and print a table of their speeds and their peak memory."""
    from vitpe.models.vit import ViT, forward_flops
    from vitpe.training.checks import check_new_model

    hardware = recipe_config(options).trainer.start_hardware()
    spec = check_new_model(same_work_config(options))
    results = run_loops(speed_loops(options, hardware), options.rounds)
    peak_flops = peak_matmul_flops(hardware)
    # The backward pass costs twice the forward.
    image_flops = 3 * forward_flops(ViT(spec), spec.size)
    timm_speed = results["timm with AdamW"].median_speed
    bare_speed = results["bare loop"].median_speed

    print(
        f"\n{hardware}; a large product reaches {peak_flops / 1e9:,.0f} GFLOP/s; "
        f"an image is {image_flops / 1e9:.3g} GFLOP."
    )
    print(
        "| Loop | Images/s | Times timm with AdamW | Share of the bare loop | Share of the matrix rate "
        "| Host MB | Device MB |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, result in results.items():
        speed = result.median_speed
        ratios = f"{speed / timm_speed:.2f} | {speed / bare_speed:.0%} | {speed * image_flops / peak_flops:.0%}"
        device_memory = f"{result.memory.device:,.0f}" if result.memory.device else ""
        print(f"| {name} | {speed:,.0f} | {ratios} | {result.memory.host:,.0f} | {device_memory} |", flush=True)


def speed_loops(options: argparse.Namespace, hardware: Hardware) -> dict[str, Loop]:
    """Return the loops of the table of speeds, by name. On a GPU, vitpe's and the bare loop are compiled."""
    on_gpu = hardware.device.type == "cuda"

    def config(steps: int = options.steps, compiled: bool = on_gpu, **data: object) -> RunConfig:
        trainer = {"max_epochs": -1, "max_steps": steps, "compile": compiled}
        return same_work_config(options, {"trainer": trainer, "data": data})

    timm_loop = partial(time_timm, steps=options.steps, num_workers=options.workers)
    loops: dict[str, Loop] = {}
    loops["timm with AdamW"] = partial(timm_loop, config(compiled=False), "adamw", options.adamw_lr)
    if on_gpu:
        loops["timm with AdamW, compiled"] = partial(timm_loop, config(), "adamw", options.adamw_lr)
    loops["timm with Muon"] = partial(timm_loop, config(compiled=False), "muon", options.muon_lr)
    loops["bare loop"] = partial(time_bare_loop, config(), options.steps)
    loops["vitpe"] = partial(time_vitpe, config(memory_gb=8))
    loops["vitpe, from the files"] = partial(time_vitpe, config(memory_gb=0))
    loops["vitpe, from a cache"] = partial(time_vitpe, config(memory_gb=0, cache=options.cache))
    if options.long:
        loops["vitpe, ten times the steps"] = partial(time_vitpe, config(10 * options.steps, memory_gb=8))
    return loops


def run_loops(loops: dict[str, Loop], rounds: int) -> dict[str, LoopResult]:
    """Run each loop once, and the bare loop and vitpe `rounds` times. A result's speeds are its rounds' medians."""
    runs = {name: [run_in_new_process(loop)] for name, loop in loops.items()}
    # These two differ by less than a shared machine drifts, so they take turns.
    for _ in range(rounds - 1):
        for name in ("bare loop", "vitpe"):
            runs[name].append(run_in_new_process(loops[name]))
    return {
        name: replace(results[0], speeds=[result.median_speed for result in results]) for name, results in runs.items()
    }


def run_in_new_process(loop: Loop) -> LoopResult:
    """Run a loop in a process of its own, so that the peak memory is the loop's."""
    with ProcessPoolExecutor(max_workers=1, mp_context=get_context("spawn")) as pool:
        return pool.submit(loop).result()


def peak_matmul_flops(hardware: Hardware) -> float:
    """Return the FLOP/s of the fastest of ten large matrix products."""
    side = 2048 if hardware.device.type == "cpu" else 8192
    matrix = torch.randn(side, side, device=hardware.device, dtype=hardware.dtype)
    seconds = []
    for _ in range(10):
        hardware.synchronize()
        start_time = time.perf_counter()
        matrix.mm(matrix)
        hardware.synchronize()
        seconds.append(time.perf_counter() - start_time)
    return 2 * side**3 / min(seconds)


# Time to accuracy.


def report_accuracy(options: argparse.Namespace) -> None:
    """Print each run's accuracy and time. Each has a whole schedule of its own length, and is scored at its end."""
    config = same_work_config(options)
    num_images = sum(1 for _ in Path(options.data, "train").glob("*/*"))
    steps_per_epoch = num_images // config.data.batch_size

    def train_timm(optimizer_name: str, lr: float, epochs: float) -> LoopResult:
        steps = math.ceil(epochs * steps_per_epoch)
        return run_in_new_process(partial(time_timm, config, optimizer_name, lr, steps, options.workers, score=True))

    baseline = train_timm("adamw", options.adamw_lr, BASELINE_EPOCHS)

    def print_row(name: str, top1: float | None, seconds: float) -> None:
        baseline_epochs = BASELINE_EPOCHS * seconds / baseline.seconds
        print(f"| {name} | {top1:.1f} | {seconds:.0f} | {baseline_epochs:.2f} |", flush=True)

    print("\n| Run | Top-1 | Seconds | In epochs of timm with AdamW |")
    print("|---|---|---|---|")
    print_row(f"timm with AdamW, {BASELINE_EPOCHS} epochs", baseline.top1, baseline.seconds)
    for seed in range(NUM_SEEDS):
        result = run_in_new_process(partial(time_vitpe, recipe_config(options, {"seed": seed})))
        print_row(f"vitpe, seed {seed}", result.top1, result.seconds)
    for epochs in options.muon_epochs:
        result = train_timm("muon", options.muon_lr, epochs)
        print_row(f"timm with Muon, {epochs:g} epochs", result.top1, result.seconds)
        if (result.top1 or 0) >= (baseline.top1 or 0):
            break
    if options.recipe:
        top1, seconds = time_command(options.recipe, options.data, options.precision)
        print_row(f"{options.recipe}, the whole command", top1, seconds)


def time_command(recipe: str, dataset: str, precision: str) -> tuple[float, float]:
    """Run `vitpe train`, and return its top-1 and its seconds, with Python's start and the final evaluation."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "vitpe", "train", "--config", recipe, "--out", out]
        command += ["--data.dataset", dataset, "--trainer.precision", precision]
        start_time = time.perf_counter()
        subprocess.run(command, check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - start_time
        results = json.loads(Path(out, "results.json").read_text())
    return results["native"]["top1"], seconds


# Configs and data.


def recipe_config(options: argparse.Namespace, *overrides: Settings) -> RunConfig:
    """Build --config for a timed run on --data, with the smallest closing sweep."""
    timed_run = {
        "data": {"dataset": options.data, "classes": None},
        "trainer": TIMED_TRAINER_SETTINGS | {"precision": options.precision},
    }
    config = build_config(RunConfig, deep_merge(read_config(options.config), timed_run, *overrides))
    return with_smallest_sweep(config)


def same_work_config(options: argparse.Namespace, *overrides: Settings) -> RunConfig:
    """Build --config without the parts of its recipe that timm's loop lacks, and with --batch_size."""
    return recipe_config(options, SAME_WORK_SETTINGS, batch_size_settings(options), *overrides)


def batch_size_settings(options: argparse.Namespace) -> Settings:
    """Return the settings for --batch_size, if it was given."""
    return {"data": {"batch_size": options.batch_size}} if options.batch_size else {}


def with_smallest_sweep(config: RunConfig) -> RunConfig:
    """Return the config with a final evaluation at its own size alone."""
    return replace(config, sweep=replace(config.sweep, sizes=[str(config.size)], methods=["timm"]))


def write_noise_jpegs(folder: Path, size: int, count: int = 8448) -> None:
    """Write a dataset of smooth noise, which compresses about as photographs do.

    Args:
        folder: Gets class folders under train/ and val/.
        size: The training size. Above 64, the files have ImageNet's usual shape.
        count: The number of files in both splits together.
    """
    rng = np.random.default_rng(0)
    width, height = (500, 375) if size > 64 else (size, size)
    for index in range(count):
        split = "val" if index < NUM_VAL_JPEGS else "train"
        path = folder / split / f"class{index % NUM_JPEG_CLASSES}" / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8))
        coarse.resize((width, height), Image.Resampling.BILINEAR).save(path, quality=90)


if __name__ == "__main__":
    main()

"""vitpe's training beside stock timm's and a bare loop's, on one architecture and data set, on a CPU or a GPU.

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
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import benchmark_loops as loops
import numpy as np
import torch
from PIL import Image

from vitpe.config.parsing import read_config
from vitpe.config.schema import RunConfig
from vitpe.sizes import parse_size
from vitpe.utils.hardware import Hardware, choose_hardware
from vitpe.utils.settings import build_config, deep_merge

# The same work for every loop: one size, AdamW, and crops and flips alone.
SAME_WORK = {
    "resolution": {"grow_from": 1, "sizes": None, "shares": None, "range": None, "aspect": 1, "max_patches": None},
    "augment": {"policy": "none", "blur": 0, "erase": 0, "mixup": 0, "cutmix": 0, "patch_drop": 0},
    "optim": {"name": "adamw", "ema_decay": 0},
    "data": {"limit_val": 10},
}
QUIET = {"limit_val_batches": 1, "check_val_every_n_epoch": 10**6, "log_every_n_steps": loops.WARM_STEPS}
TIMM_WORKERS = max(min((os.cpu_count() or 2) - 1, 16), 1)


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


def make_jpegs(folder: Path, size: int, count: int = 8448) -> None:
    """Smooth noise, which compresses about as photographs do. At size 224 the files are of ImageNet's usual shape."""
    rng, (width, height) = np.random.default_rng(0), ((500, 375) if size > 64 else (size, size))
    for number in range(count):
        path = folder / ("val" if number < 256 else "train") / f"class{number % 10}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(height // 4, width // 4, 3), dtype=np.uint8))
        coarse.resize((width, height), Image.Resampling.BILINEAR).save(path, quality=90)


def configure(options: argparse.Namespace, *layers: dict[str, Any]) -> RunConfig:
    shared = {"data": {"dataset": options.data, "classes": None}, "trainer": QUIET | {"precision": options.precision}}
    config = build_config(RunConfig, deep_merge(read_config(options.config), shared, *layers))
    return replace(config, sweep=replace(config.sweep, sizes=[str(config.size)], methods=["timm"]))


def same_work(options: argparse.Namespace, *layers: dict[str, Any]) -> RunConfig:
    batch = {"data": {"batch_size": options.batch_size}} if options.batch_size else {}
    return configure(options, SAME_WORK, batch, *layers)


def report_speed(options: argparse.Namespace, hardware: Hardware) -> None:
    from vitpe.models.vit import ViT, forward_flops
    from vitpe.training.checks import check_new_model

    def config(steps: int, **data: Any) -> RunConfig:
        trainer = {"max_epochs": -1, "max_steps": steps, "compile": hardware.device.type == "cuda"}
        return same_work(options, {"trainer": trainer, "data": data})

    steps, spec = options.steps, check_new_model(config(1))
    eager = replace(config(steps), trainer=replace(config(steps).trainer, compile=False))
    adamw = ("adamw", options.adamw_lr, steps, options.workers, False)
    jobs: dict[str, tuple[Any, ...]] = {
        "timm with AdamW": (loops.stock_timm, eager, *adamw),
        **(
            {"timm with AdamW, compiled": (loops.stock_timm, config(steps), *adamw)}
            if config(steps).trainer.compile
            else {}
        ),
        "timm with Muon": (loops.stock_timm, eager, "muon", options.muon_lr, steps, options.workers, False),
        "bare loop": (loops.bare, config(steps), steps),
        "vitpe": (loops.ours, config(steps, memory_gb=8)),
        "vitpe, from the files": (loops.ours, config(steps, memory_gb=0)),
        "vitpe, from a cache": (loops.ours, config(steps, memory_gb=0, cache=options.cache)),
    }
    if options.long:
        jobs["vitpe, ten times the steps"] = (loops.ours, config(10 * steps, memory_gb=8))
    rounds = {name: [alone(*job)] for name, job in jobs.items()}
    # These two differ by less than a shared machine drifts, so they take turns.
    for name in ("bare loop", "vitpe") * (options.rounds - 1):
        rounds[name].append(alone(*jobs[name]))
    outcomes = {name: replace(own[0], speeds=[each.images_per_second for each in own]) for name, own in rounds.items()}
    peak, flops = matrix_rate(hardware), 3 * forward_flops(ViT(spec), spec.size)
    first, ceiling = (outcomes[name].images_per_second for name in ("timm with AdamW", "bare loop"))
    print(f"\n{hardware}; a large product reaches {peak / 1e9:,.0f} GFLOP/s; an image is {flops / 1e9:.3g} GFLOP.")
    shares = "Times timm with AdamW | Share of the bare loop | Share of the matrix rate"
    print(f"| Loop | Images/s | {shares} | Host MB | Device MB |\n" + "|---" * 7 + "|")
    for name, each in outcomes.items():
        speed, device = each.images_per_second, f"{each.device_megabytes:,.0f}" if each.device_megabytes else ""
        shares = f"{speed / first:.2f} | {speed / ceiling:.0%} | {speed * flops / peak:.0%}"
        print(f"| {name} | {speed:,.0f} | {shares} | {each.host_megabytes:,.0f} | {device} |", flush=True)


def report_accuracy(options: argparse.Namespace) -> None:
    """Every run has a whole schedule of its own length, and is scored once, with its final weights."""
    config = same_work(options)
    epoch_steps = sum(1 for _ in Path(options.data, "train").glob("*/*")) // config.data.batch_size
    baseline = alone(loops.stock_timm, config, "adamw", options.adamw_lr, 5 * epoch_steps, options.workers, True)
    print("\n| Run | Top-1 | Seconds | In epochs of timm with AdamW |\n|---|---|---|---|")

    def show(name: str, top1: float | None, seconds: float) -> None:
        print(f"| {name} | {top1:.1f} | {seconds:.0f} | {5 * seconds / baseline.seconds:.2f} |", flush=True)

    show("timm with AdamW, 5 epochs", baseline.top1, baseline.seconds)
    for seed in range(3):
        outcome = alone(loops.ours, configure(options, {"seed": seed}))
        show(f"vitpe, seed {seed}", outcome.top1, outcome.seconds)
    for epochs in options.muon_epochs:
        steps = math.ceil(epochs * epoch_steps)
        outcome = alone(loops.stock_timm, config, "muon", options.muon_lr, steps, options.workers, True)
        show(f"timm with Muon, {epochs:g} epochs", outcome.top1, outcome.seconds)
        if (outcome.top1 or 0) >= (baseline.top1 or 0):
            break
    if options.recipe:
        show(f"{options.recipe}, the whole command", *whole_command(options.recipe, options.data, options.precision))


def whole_command(config: str, data: str, precision: str) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as out:
        flags, started = ["--config", config, "--data.dataset", data, "--out", out], time.perf_counter()
        flags += ["--trainer.precision", precision]
        subprocess.run([sys.executable, "-m", "vitpe", "train", *flags], check=True, stdout=sys.stderr)
        return json.loads(Path(out, "results.json").read_text())["native"]["top1"], time.perf_counter() - started


def main() -> None:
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
    parser.add_argument("--workers", type=int, default=TIMM_WORKERS, help="for timm")
    options = parser.parse_args()
    if options.steps < 2 * loops.WARM_STEPS or (options.accuracy and not options.data):
        parser.error(f"--steps must be {2 * loops.WARM_STEPS} or more, and --accuracy needs --data.")
    with tempfile.TemporaryDirectory() as scratch:
        options.cache = options.cache or f"{scratch}/cache"
        if options.data is None:
            options.data = f"{scratch}/images"
            make_jpegs(Path(options.data), parse_size(configure(options).size or 0)[0])
        if options.operators:
            from benchmark_operators import report_operators

            batch = {"batch_size": options.batch_size} if options.batch_size else {}
            report_operators(configure(options, {"data": batch | {"limit_train": 2000}}))
            return
        report_speed(options, configure(options).trainer.start_hardware())
        if options.accuracy:
            report_accuracy(options)


if __name__ == "__main__":
    main()

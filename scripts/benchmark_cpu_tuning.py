"""Measure what vitpe's two CPU optimisations gain: the tuned allocator, and int8 matrix products in `adapt`.

    python scripts/benchmark_cpu_tuning.py --repeats 3

Each optimisation and its baseline take turns, and a ratio is that of their median times, so under 1 is a gain. The
weights and the images are random, so nothing is downloaded. Run nothing else meanwhile.
"""

import argparse
import multiprocessing
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from statistics import mean, median

import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.adaptation import int8
from vitpe.adaptation.student import TrainableWeights, create_student
from vitpe.cli.allocator import keep_freed_memory
from vitpe.config.parsing import read_config
from vitpe.config.schema import RunConfig
from vitpe.data.classes import placeholder_names
from vitpe.models.param_groups import parameters_with_roles
from vitpe.models.vit import ViT
from vitpe.training.checks import check_new_model
from vitpe.training.create_model import create_model, new_model
from vitpe.training.optim import create_optimizer
from vitpe.utils.settings import build_config

# For each config, a batch size at which a step takes under a second on two cores.
TRAIN_BATCH_SIZES = {"cifar10_cpu.yaml": 128, "vit_small.yaml": 8}
NUM_CLASSES = 10
NUM_WARMUP_STEPS = 2
# Steps are timed until they add up to this.
MIN_TIMED_SECONDS = 3

VIT_BASE = "vit_base_patch16_224"
TEACHER_SIZE = 224
STUDENT_SIZE = 96
# The batch sizes that adapt uses for these two on a CPU.
TEACHER_BATCH_SIZE = 6
STUDENT_BATCH_SIZE = 14

# A function that runs something, and returns the seconds that it took.
Timer = Callable[[], float]


def main() -> None:
    """Print a table for each optimisation."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="turns of each optimisation and of its baseline")
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be 1 or more.")

    libc = platform.libc_ver()[0] or "no glibc"
    vnni = "with" if torch.cpu._is_vnni_supported() else "without"
    print(f"{torch.get_num_threads()} thread(s), {libc}, on a CPU {vnni} the int8 instructions that adapt asks for.")
    report_allocator(options.repeats)
    report_int8(options.repeats)


def compare(name: str, baseline: Timer, optimized: Timer, repeats: int) -> None:
    """Run the two timers in turn, and print a row with their medians and the ratio of those."""
    baseline_seconds = []
    optimized_seconds = []
    for _ in range(repeats):
        baseline_seconds.append(baseline())
        optimized_seconds.append(optimized())
    baseline_ms = 1000 * median(baseline_seconds)
    optimized_ms = 1000 * median(optimized_seconds)
    print(f"| {name} | {baseline_ms:,.0f} | {optimized_ms:,.0f} | {optimized_ms / baseline_ms:.2f} |", flush=True)


# The allocator.


def report_allocator(repeats: int) -> None:
    """Compare a training step with and without `keep_freed_memory`."""
    # Each child is forked from a server that has done the slow imports, and nothing else.
    multiprocessing.set_forkserver_preload(["vitpe.training.checks", "vitpe.training.optim"])
    print("\n| Training step | Default allocator, ms | Keeping freed memory, ms | Ratio |")
    print("|---|---|---|---|")
    for config_name, batch_size in TRAIN_BATCH_SIZES.items():
        compare(
            f"{config_name}, batch of {batch_size}",
            baseline=partial(time_step_in_new_process, config_name, batch_size, tune_allocator=False),
            optimized=partial(time_step_in_new_process, config_name, batch_size, tune_allocator=True),
            repeats=repeats,
        )


def time_step_in_new_process(config_name: str, batch_size: int, tune_allocator: bool) -> float:
    """Run `time_training_step` in a process of its own, since the tuning cannot be undone."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(time_training_step, config_name, batch_size, tune_allocator).result()


def time_training_step(config_name: str, batch_size: int, tune_allocator: bool) -> float:
    """Return the mean seconds of a step of a config's model, in float32, at its size and on all patches.

    Page faults come in bursts on a few of the steps, which a median would hide.
    The optimiser is AdamW. Muon's cost does not shrink with the batch, so it would be most of a small batch's step.
    """
    if tune_allocator:
        keep_freed_memory()
    torch.manual_seed(0)
    config = build_config(RunConfig, read_config(config_name))
    spec = replace(check_new_model(config), classes=placeholder_names(NUM_CLASSES))
    model = new_model(spec, config.model)
    optimizer = create_optimizer(parameters_with_roles(model), replace(config.optim, name="adamw"), fused=True)
    images = torch.randn(batch_size, 3, *model.size)
    labels = torch.randint(NUM_CLASSES, (batch_size,))

    def time_step() -> float:
        start_time = time.perf_counter()
        loss = F.cross_entropy(model(images, prune_last_block=True), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return time.perf_counter() - start_time

    for _ in range(NUM_WARMUP_STEPS):
        time_step()
    seconds: list[float] = []
    while sum(seconds) < MIN_TIMED_SECONDS:
        seconds.append(time_step())
    return mean(seconds)


# int8.


def report_int8(repeats: int) -> None:
    """Compare ViT-B/16 in int8 and in float32, as the teacher and as the student of `vitpe adapt`."""
    # As the command does.
    keep_freed_memory()
    torch.manual_seed(0)
    print("\n| ViT-B/16 | float32, ms | int8, ms | Ratio |")
    print("|---|---|---|---|")
    name = f"Teacher's forward pass at {TEACHER_SIZE} px, batch of {TEACHER_BATCH_SIZE}"
    compare_int8(name, teacher_timer, TEACHER_SIZE, TEACHER_BATCH_SIZE, repeats)
    name = f"Student's forward and backward pass at {STUDENT_SIZE} px, batch of {STUDENT_BATCH_SIZE}"
    compare_int8(name, student_timer, STUDENT_SIZE, STUDENT_BATCH_SIZE, repeats)


def compare_int8(
    name: str, create_timer: Callable[[ViT, Tensor], Timer], size: int, batch_size: int, repeats: int
) -> None:
    """Quantize a ViT-B/16, and print a row that compares it with the original.

    Args:
        name: The row's name.
        create_timer: Given a model and a batch of images, returns the timer of the pass to compare.
        size: The image size.
        batch_size: The number of images.
        repeats: The turns of each model.
    """
    model = create_model(VIT_BASE, size=size).eval()
    images = torch.randn(batch_size, 3, size, size)
    quantized = int8.quantize(model, images)
    if quantized is model:
        sys.exit("int8 changes this model's features too much, so quantize kept float32. There is nothing to compare.")
    float32_timer = create_timer(model, images)
    int8_timer = create_timer(quantized, images)
    # The first pass faults its memory in and, backwards, quantizes the transposed matrices.
    float32_timer()
    int8_timer()
    compare(name, float32_timer, int8_timer, repeats)


def teacher_timer(model: ViT, images: Tensor) -> Timer:
    """Return a timer of a forward pass without gradients."""

    @torch.no_grad()
    def time_pass() -> float:
        start_time = time.perf_counter()
        model(images)
        return time.perf_counter() - start_time

    return time_pass


def student_timer(model: ViT, images: Tensor) -> Timer:
    """Return a timer of a forward and backward pass, in which only the table, tokens, norms and biases train."""
    student, _ = create_student(model, TrainableWeights(), seed=0)

    def time_pass() -> float:
        student.zero_grad()
        start_time = time.perf_counter()
        student(images).square().mean().backward()
        return time.perf_counter() - start_time

    return time_pass


if __name__ == "__main__":
    main()

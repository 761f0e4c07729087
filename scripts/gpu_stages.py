"""The stages of scripts/gpu_check, one to a process. Figures go to standard output, all else to standard error.

Every stage has a time limit, so timm and the benchmarks, which are slow to import, are imported where they are used.
"""

import argparse
import csv
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import time
from contextlib import redirect_stdout
from functools import cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any, TextIO

import gpu_bundle
import torch
import yaml
from torch._dynamo.utils import counters

from vitpe.cli.main import main as vitpe_main
from vitpe.config.parsing import read_config
from vitpe.config.schema import RunConfig
from vitpe.utils import host
from vitpe.utils.hardware import choose_hardware
from vitpe.utils.settings import Settings, build_config, deep_merge

ROOT = Path(__file__).resolve().parents[1]
GPU_TESTS = "tests/integration/test_gpu.py"
# pytest's line for a test that did not pass, and its closing summary.
PYTEST_RESULT_PATTERN = re.compile(r"] (FAILED|ERROR) |^=+ .* in [\d.]+s")
RECIPE_EPOCHS = 15
# The trainer.max_time of each slice of --whole.
SLICE_TIME = "00:00:07:30"
# Hard links to each JPEG file. They make an epoch outlast the timing, which the start of another would stall.
NUM_LINKS_PER_JPEG = 60
REHEARSAL_SETTINGS: Settings = {
    "model": {"args": {"embed_dim": 32, "depth": 2, "num_heads": 2}},
    "data": {"batch_size": 16},
    "trainer": {"max_epochs": 2, "log_every_n_steps": 10},
}
REHEARSAL_IMAGES_PER_CLASS = 40


def main() -> None:
    """Run the stage that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage")
    parser.add_argument("out", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--warm_up", action="store_true")
    options = parser.parse_args()

    start_time = time.monotonic()
    if options.rehearse:
        # Graphs are traced, forwards and backwards, but no kernel is built: on a CPU that takes minutes.
        torch.compile = partial(torch.compile, backend="aot_eager")
    # A warm-up's figures mean nothing, so they go to the log.
    stages = Stages(options, figures=sys.stderr if options.warm_up else sys.stdout)
    with redirect_stdout(sys.stderr):
        getattr(stages, options.stage)()
    if options.warm_up:
        print(f"compiled and ran in {time.monotonic() - start_time:.0f} s")


class Stages:
    """The stages, each a public method of the same name.

    Args:
        options: The command line's options.
        figures: The stream for the lines that go into results.md.
    """

    def __init__(self, options: argparse.Namespace, figures: TextIO) -> None:
        self.out = options.out
        self.work = options.work
        self.bundle = options.bundle
        self.is_rehearsal = options.rehearse
        self.is_warm_up = options.warm_up
        self.figures = figures
        self.rehearsal_settings = REHEARSAL_SETTINGS if self.is_rehearsal else {}

    def machine(self) -> None:
        """Run a kernel, and report the hardware, the versions and the data."""
        hardware = choose_hardware("cpu" if self.is_rehearsal else "cuda")
        self._report(f"{hardware}, with {host.cores()} CPU cores and {host.memory() / host.GB:.0f} GB of memory.")
        versions = [f"{name} {metadata.version(name)}" for name in ("torch", "torchvision", "timm", "lightning")]
        self._report(f"Python {platform.python_version()}, CUDA {torch.version.cuda}, {', '.join(versions)}.")
        self._report(f"Data: {gpu_bundle.describe_images(self.bundle)}.")

    def tests(self) -> None:
        """Run the tests that need a GPU, and report their failures and summary."""
        num_processes = min(max((os.cpu_count() or 1) // 4, 1), 4)
        command = [sys.executable, "-m", "pytest", GPU_TESTS, "-v", "--tb=short", "-p", "no:cacheprovider"]
        command += ["--numprocesses", str(num_processes)]
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        if self.is_rehearsal:
            environment["REHEARSE_GPU_TESTS"] = "1"
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                print(line, end="")
                if PYTEST_RESULT_PATTERN.search(line):
                    self._report(line.strip("= \n"))
        sys.exit(process.returncode)

    def recipe(self) -> None:
        """Train vit_small.yaml for a few epochs, compiled."""
        self._train_shortened(self._fresh_folder("recipe"), {})

    def cuda_graphs(self) -> None:
        """Repeat `recipe` with CUDA graphs."""
        self._train_shortened(self._fresh_folder("cuda_graphs"), {"cuda_graphs": True})

    def whole(self) -> None:
        """Train the next slice of the whole of vit_small.yaml."""
        run_dir = self.work / "whole"
        if (run_dir / "config.yaml").exists():
            run_vitpe("train", "--resume", run_dir, "--trainer.max_time", SLICE_TIME)
        else:
            # A rehearsal stops after a step, so that it has to be resumed.
            self._train(run_dir, {"max_time": "00:00:00:00" if self.is_rehearsal else SLICE_TIME})
        if read_results(run_dir)["training"]["finished"]:
            self._report(f"The run has ended. To start another, remove {run_dir}.")
        else:
            self._report("Run the same command again to go on.")
        self._report_run(run_dir)

    def timm_eager(self) -> None:
        """Time timm's training loop, uncompiled."""
        self._time_loop("timm", compiled=False)

    def vitpe_eager(self) -> None:
        """Time vitpe's training loop, uncompiled."""
        self._time_loop("vitpe", compiled=False)

    def timm_compiled(self) -> None:
        """Time timm's training loop, compiled."""
        self._time_loop("timm", compiled=True)

    def vitpe_compiled(self) -> None:
        """Time vitpe's training loop, compiled."""
        self._time_loop("vitpe", compiled=True)

    def jpeg_files(self) -> None:
        """Time training at 224 px from JPEG files, with no images cached in memory."""
        from benchmark_loops import time_vitpe

        data = {"dataset": str(self._jpeg_folder()), "classes": None, "memory_gb": 0, "limit_val": 10}
        overrides: Settings = {"data": data, "resolution": {"grow_from": 1}}
        config = self._timing_config("imagenet_subset.yaml", overrides, compiled=True)
        speed = time_vitpe(config).sustained_speed
        self._report(
            f"{speed:,.0f} images/s from JPEG files of noise, at 224 px, compiled, with the recipe's patch dropout."
        )
        require_no_extra_graphs(self.figures)

    def resume(self) -> None:
        """Kill a run and resume it, and require the weights of a run that was left alone."""
        command = [sys.executable, str(ROOT / "scripts/kill_and_resume.py"), "--out", str(self._fresh_folder("kills"))]
        command += ["--kills", "1", "--trainer.accelerator", "auto", "--trainer.deterministic", "true"]
        sys.exit(subprocess.run(command, check=False).returncode)

    def commands(self) -> None:
        """Run finetune, eval, adapt and export on the recipe's run, and load the results in stock timm."""
        folder = self._fresh_folder("commands")
        steps = 3 if self.is_rehearsal else 50
        limit_train = ("--data.limit_train", 2000)
        limits = (*limit_train, "--data.limit_val", 1000)
        source = self.work / "recipe"
        if not (source / "last.ckpt").exists():
            self._report("The recipe left no checkpoint, so these start from a run of a few steps.")
            source = folder / "source"
            self._train(source, {"max_steps": steps, "compile": False})

        run_vitpe("finetune", source, "--size", 48, "--trainer.max_steps", steps, *limits, "--out", folder / "tuned")
        results = read_results(folder / "tuned")
        before = results["before"]["top1"]
        after = results["native"]["top1"]
        self._report(f"finetune to 48 px: {before:.1f}% before, {after:.1f}% after (re-encoded images).")

        run_vitpe("eval", source, "--sizes", 24, 32, "--methods", "timm", "auto", *limits, "--out", folder / "report")
        scores = [f"{row['method']} {row['top1']:.1f}%" for row in read_results(folder / "report")["rows"][:2]]
        self._report(f"eval at 24 px: {', '.join(scores)} (re-encoded images).")

        run_vitpe("adapt", source, "--size", 24, "--steps", steps, *limit_train, "--out", folder / "adapted")
        run_vitpe("export", folder / "tuned", "--out", folder / "exported")
        require_runs_in_timm(folder / "adapted", size=24)
        require_runs_in_timm(folder / "exported", size=48)
        self._report("adapt and export: stock timm opens and runs both.")

    @cached_property
    def _dataset(self) -> Path:
        """The folder of CIFAR-10 images, which the first stage that needs it unpacks."""
        folder = self.work / "cifar10"
        gpu_bundle.unpack_images(self.bundle, folder, REHEARSAL_IMAGES_PER_CLASS if self.is_rehearsal else None)
        return folder

    def _jpeg_folder(self) -> Path:
        """Return a dataset of JPEG files of noise, which is written at the first call."""
        from benchmark import write_noise_jpegs

        folder = self.work / "jpegs"
        if folder.exists():
            return folder
        unfinished = self._fresh_folder("jpegs-unfinished")
        num_files = 320 if self.is_rehearsal else 1280
        write_noise_jpegs(unfinished, size=224, count=num_files)
        for path in list(unfinished.glob("train/*/*")):
            for number in range(NUM_LINKS_PER_JPEG):
                path.with_stem(f"{path.stem}-{number}").hardlink_to(path)
        unfinished.rename(folder)
        return folder

    def _fresh_folder(self, name: str) -> Path:
        """Return a path in the work folder, after removing whatever an earlier check left there."""
        folder = self.work / (f"{name}-warm-up" if self.is_warm_up else name)
        shutil.rmtree(folder, ignore_errors=True)
        return folder

    def _train(self, run_dir: Path, trainer: Settings, *flags: object) -> None:
        """Train vit_small.yaml on the bundle's images, with these `trainer` settings and flags."""
        overrides_file = self.work / f"{run_dir.name}.yaml"
        overrides_file.write_text(yaml.safe_dump(deep_merge({"trainer": trainer}, self.rehearsal_settings)))
        configs = ("--config", "vit_small.yaml", "--config", overrides_file)
        run_vitpe("train", *configs, "--data.dataset", self._dataset, "--out", run_dir, *flags)

    def _train_shortened(self, run_dir: Path, trainer: Settings) -> None:
        """Train for `RECIPE_EPOCHS`, compiled, and report the run. A warm-up stops after a second."""
        trainer = trainer | {"compile": True, "max_epochs": RECIPE_EPOCHS}
        if self.is_warm_up:
            # The number of epochs stays the same, so that the first step has the same shapes.
            trainer["max_time"] = "00:00:00:01"
            self._train(run_dir, trainer, "--data.limit_val", 10, "--sweep.sizes", "[32]")
        else:
            self._train(run_dir, trainer, "--sweep.sizes", "[32]", "--sweep.methods", "[timm]")
            self._report_run(run_dir)

    def _report_run(self, run_dir: Path) -> None:
        """Report a run's accuracy and speed, keep its metrics, and check its number of compiled graphs."""
        results = read_results(run_dir)
        training = results["training"]
        with (run_dir / "metrics.csv").open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["images_per_second"]]
        speed = statistics.median(float(row["images_per_second"]) for row in rows)
        length = f"{rows[-1]['epoch']} epochs"
        if not training["finished"]:
            length += " of a longer schedule"
        self._report(f"{results['native']['top1']:.1f}% top-1 on {gpu_bundle.describe_images(self.bundle)}.")
        self._report(
            f"{length} in {training['seconds']:.0f} s, at a median of {speed:,.0f} images/s, on {results['hardware']}."
        )
        shutil.copy(run_dir / "metrics.csv", self.out / f"{run_dir.name}.csv")
        require_no_extra_graphs(self.figures)

    def _timing_config(self, config_name: str, overrides: Settings, compiled: bool) -> RunConfig:
        """Return a shipped config, cut to a fixed number of steps and with the smallest closing sweep."""
        from benchmark import TIMED_TRAINER_SETTINGS, with_smallest_sweep

        steps = 20 if self.is_rehearsal or self.is_warm_up else 190
        trainer = {"compile": compiled, "max_epochs": -1, "max_steps": steps, "precision": choose_hardware().precision}
        settings = deep_merge(
            read_config(config_name), self.rehearsal_settings, {"trainer": TIMED_TRAINER_SETTINGS | trainer}, overrides
        )
        return with_smallest_sweep(build_config(RunConfig, settings))

    def _time_loop(self, library: str, compiled: bool) -> None:
        """Report the images per second of the "timm" or the "vitpe" training loop, which do the same work."""
        from benchmark import NUM_TIMM_WORKERS, SAME_WORK_SETTINGS
        from benchmark_loops import time_timm, time_vitpe

        overrides = deep_merge(SAME_WORK_SETTINGS, {"data": {"dataset": str(self._dataset)}})
        config = self._timing_config("vit_small.yaml", overrides, compiled)
        if library == "vitpe":
            result = time_vitpe(config)
        else:
            result = time_timm(config, "adamw", lr=1e-3, steps=config.trainer.max_steps, num_workers=NUM_TIMM_WORKERS)
        self._report(f"{result.sustained_speed:,.0f} images/s, at 32 px on all patches, with AdamW, crops and flips.")

    def _report(self, line: str) -> None:
        print(line, file=self.figures)


def run_vitpe(*arguments: object) -> None:
    """Run a vitpe command in this process, and fail the stage if it fails."""
    status = vitpe_main([str(argument) for argument in arguments])
    if status != 0:
        sys.exit(f"vitpe {arguments[0]} ended with status {status}.")


def read_results(folder: Path) -> dict[str, Any]:
    """Read the results.json of a run or a report."""
    return json.loads((folder / "results.json").read_text())


def require_runs_in_timm(folder: Path, size: int) -> None:
    """Fail the stage unless stock timm loads an exported folder and gives finite outputs."""
    import timm

    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    if not model(torch.randn(1, 3, size, size)).isfinite().all():
        sys.exit(f"Stock timm's outputs for {folder} are not finite.")


def require_no_extra_graphs(figures: TextIO) -> None:
    """Fail the stage if a function was compiled twice. Past eight graphs, torch would run it uncompiled."""
    # The trial of the compiler, the augmentation, the model with its loss and, on a GPU, Muon.
    expected = 4 if torch.cuda.is_available() else 3
    num_graphs = counters["stats"]["unique_graphs"]
    print(f"Graphs compiled, with the trial of the compiler: {num_graphs}.", file=figures)
    if num_graphs > expected:
        sys.exit(f"{num_graphs} graphs were compiled, where {expected} should do. TORCH_LOGS=recompiles says why.")


if __name__ == "__main__":
    main()

"""The stages of scripts/gpu_check, one to a process. Figures go to standard output, all else to standard error."""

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
from typing import Any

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
RECIPE_EPOCHS = 15
SLICE = "00:00:07:30"
TOY: Settings = {
    "model": {"args": {"embed_dim": 32, "depth": 2, "num_heads": 2}},
    "data": {"batch_size": 16},
    "trainer": {"max_epochs": 2, "log_every_n_steps": 10},
}
TOY_IMAGES_PER_CLASS = 40
say = partial(print, file=sys.stdout)


def vitpe(*arguments: object) -> None:
    if status := vitpe_main([str(argument) for argument in arguments]):
        sys.exit(f"vitpe {arguments[0]} ended with status {status}.")


def results_of(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "results.json").read_text())


def require_no_extra_graphs() -> None:
    """Fail the stage if a function was compiled twice. Past eight graphs, torch would run it uncompiled."""
    # The trial of the compiler, the augmentation, the model with its loss and, on a GPU, Muon.
    expected = 4 if torch.cuda.is_available() else 3
    graphs = counters["stats"]["unique_graphs"]
    say(f"Graphs compiled, with the trial of the compiler: {graphs}.")
    if graphs > expected:
        sys.exit(f"{graphs} graphs were compiled, where {expected} should do. TORCH_LOGS=recompiles says why.")


class Stages:
    def __init__(self, options: argparse.Namespace) -> None:
        self.out, self.work, self.bundle = options.out, options.work, options.bundle
        self.rehearsing = options.rehearse
        self.warming_up = options.warm_up
        self.toy = TOY if self.rehearsing else {}

    @cached_property
    def data(self) -> Path:
        """The folder of images, which the first stage that needs it unpacks."""
        folder = self.work / "cifar10"
        gpu_bundle.unpack_images(self.bundle, folder, TOY_IMAGES_PER_CLASS if self.rehearsing else None)
        return folder

    def machine(self) -> None:
        hardware = choose_hardware("cpu" if self.rehearsing else "cuda")
        names = ("torch", "torchvision", "timm", "lightning")
        say(f"{hardware}, with {host.cores()} CPU cores and {host.memory() / host.GB:.0f} GB of memory.")
        say(f"Python {platform.python_version()}, CUDA {torch.version.cuda}, ", end="")
        say(", ".join(f"{name} {metadata.version(name)}" for name in names) + ".")
        say(f"Data: {gpu_bundle.describe_images(self.bundle)}.")

    def tests(self) -> None:
        command = [sys.executable, "-m", "pytest", GPU_TESTS, "-v", "--tb=short", "-p", "no:cacheprovider"]
        command += ["--numprocesses", str(min(max((os.cpu_count() or 1) // 4, 1), 4))]
        environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({"REHEARSE_GPU_TESTS": "1"} if self.rehearsing else {})
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout or ():
                print(line, end="")
                if re.search(r"] (FAILED|ERROR) |^=+ .* in [\d.]+s", line):
                    say(line.strip("= \n"))
        sys.exit(process.returncode)

    def recipe(self) -> None:
        self._shortened(self._fresh("recipe"), {})

    def cuda_graphs(self) -> None:
        self._shortened(self._fresh("cuda_graphs"), {"cuda_graphs": True})

    def whole(self) -> None:
        run = self.work / "whole"
        if (run / "config.yaml").exists():
            vitpe("train", "--resume", run, "--trainer.max_time", SLICE)
        else:
            # A rehearsal stops after a step, so that it has to be resumed.
            self._train(run, {"max_time": "00:00:00:00" if self.rehearsing else SLICE})
        ended = results_of(run)["training"]["finished"]
        say(f"The run has ended. To start another, remove {run}." if ended else "Run the same command again to go on.")
        self._report_run(run)

    def timm_eager(self) -> None:
        self._speed("timm", compiled=False)

    def vitpe_eager(self) -> None:
        self._speed("vitpe", compiled=False)

    def timm_compiled(self) -> None:
        self._speed("timm", compiled=True)

    def vitpe_compiled(self) -> None:
        self._speed("vitpe", compiled=True)

    def jpeg_files(self) -> None:
        import benchmark
        import benchmark_loops as loops

        files = self.work / "jpegs"
        if not files.exists():
            benchmark.make_jpegs(unfinished := self._fresh("jpegs-unfinished"), 224, 320 if self.rehearsing else 1280)
            # Links make an epoch outlast the timing, which the start of another would stall.
            for path in list(unfinished.glob("train/*/*")):
                for copy in range(60):
                    path.with_stem(f"{path.stem}-{copy}").hardlink_to(path)
            unfinished.rename(files)
        data = {"dataset": str(files), "classes": None, "memory_gb": 0, "limit_val": 10}
        config = self._timed("imagenet_subset.yaml", {"data": data, "resolution": {"grow_from": 1}}, compiled=True)
        speed = loops.ours(config).sustained
        say(f"{speed:,.0f} images/s from JPEG files of noise, at 224 px, compiled, with the recipe's patch dropout.")
        require_no_extra_graphs()

    def resume(self) -> None:
        command = [sys.executable, str(ROOT / "scripts/kill_and_resume.py"), "--out", str(self._fresh("kills"))]
        flags = ["--kills", "1", "--trainer.accelerator", "auto", "--trainer.deterministic", "true"]
        sys.exit(subprocess.run([*command, *flags], check=False).returncode)

    def commands(self) -> None:
        import timm

        source, folder, steps = self.work / "recipe", self._fresh("commands"), 3 if self.rehearsing else 50
        few = ("--data.limit_train", 2000, "--data.limit_val", 1000)
        if not (source / "last.ckpt").exists():
            say("The recipe left no checkpoint, so these start from a run of a few steps.")
            self._train(source := folder / "source", {"max_steps": steps, "compile": False})
        tuned, report, adapted, exported = (folder / name for name in ("tuned", "report", "adapted", "exported"))
        vitpe("finetune", source, "--size", 48, "--trainer.max_steps", steps, *few, "--out", tuned)
        before, after = (results_of(tuned)[key]["top1"] for key in ("before", "native"))
        say(f"finetune to 48 px: {before:.1f}% before, {after:.1f}% after (re-encoded images).")
        vitpe("eval", source, "--sizes", 24, 32, "--methods", "timm", "auto", *few, "--out", report)
        scores = (f"{row['method']} {row['top1']:.1f}%" for row in results_of(report)["rows"][:2])
        say(f"eval at 24 px: {', '.join(scores)} (re-encoded images).")
        vitpe("adapt", source, "--size", 24, "--steps", steps, *few[:2], "--out", adapted)
        vitpe("export", tuned, "--out", exported)
        for name, side in ((adapted, 24), (exported, 48)):
            model = timm.create_model(f"local-dir:{name}", pretrained=True)
            if not model(torch.randn(1, 3, side, side)).isfinite().all():
                sys.exit(f"Stock timm's outputs for {name} are not finite.")
        say("adapt and export: stock timm opens and runs both.")

    def _fresh(self, name: str) -> Path:
        folder = self.work / (f"{name}-warm-up" if self.warming_up else name)
        shutil.rmtree(folder, ignore_errors=True)
        return folder

    def _train(self, run: Path, trainer: Settings, *flags: object) -> None:
        changes = self.work / f"{run.name}.yaml"
        changes.write_text(yaml.safe_dump(deep_merge({"trainer": trainer}, self.toy)))
        configs = ("--config", "vit_small.yaml", "--config", changes)
        vitpe("train", *configs, "--data.dataset", self.data, "--out", run, *flags)

    def _shortened(self, run: Path, trainer: Settings) -> None:
        trainer = trainer | {"compile": True, "max_epochs": RECIPE_EPOCHS}
        if self.warming_up:
            # The same length, so that the first step has the same shapes.
            self._train(run, trainer | {"max_time": "00:00:00:01"}, "--data.limit_val", 10, "--sweep.sizes", "[32]")
        else:
            self._train(run, trainer, "--sweep.sizes", "[32]", "--sweep.methods", "[timm]")
            self._report_run(run)

    def _report_run(self, run: Path) -> None:
        results = results_of(run)
        training = results["training"]
        with (run / "metrics.csv").open(newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["images_per_second"]]
        speed = statistics.median(float(row["images_per_second"]) for row in rows)
        say(f"{results['native']['top1']:.1f}% top-1 on {gpu_bundle.describe_images(self.bundle)}.")
        say(
            f"{rows[-1]['epoch']} epochs{'' if training['finished'] else ' of a longer schedule'} in "
            f"{training['seconds']:.0f} s, at a median of {speed:,.0f} images/s, on {results['hardware']}."
        )
        shutil.copy(run / "metrics.csv", self.out / f"{run.name}.csv")
        require_no_extra_graphs()

    def _timed(self, name: str, changes: Settings, compiled: bool) -> RunConfig:
        import benchmark

        steps = 20 if self.rehearsing or self.warming_up else 190
        trainer = {"compile": compiled, "max_epochs": -1, "max_steps": steps, "precision": choose_hardware().precision}
        layers = (read_config(name), self.toy, {"trainer": benchmark.QUIET | trainer}, changes)
        config = build_config(RunConfig, deep_merge(*layers))
        config.sweep.sizes, config.sweep.methods = [str(config.size)], ["timm"]
        return config

    def _speed(self, loop: str, compiled: bool) -> None:
        import benchmark
        import benchmark_loops as loops

        changes = deep_merge(benchmark.SAME_WORK, {"data": {"dataset": str(self.data)}})
        config = self._timed("vit_small.yaml", changes, compiled)
        steps, workers = config.trainer.max_steps, benchmark.TIMM_WORKERS
        outcome = (
            loops.ours(config) if loop == "vitpe" else loops.stock_timm(config, "adamw", 1e-3, steps, workers, False)
        )
        say(f"{outcome.sustained:,.0f} images/s, at 32 px on all patches, with AdamW, crops and flips.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage")
    for name in ("out", "work", "bundle"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--warm_up", action="store_true")
    options, started = parser.parse_args(), time.monotonic()
    if options.rehearse:
        # Graphs are traced, forwards and backwards, but no kernel is built: on a CPU that takes minutes.
        torch.compile = partial(torch.compile, backend="aot_eager")
    if options.warm_up:
        say.keywords["file"] = sys.stderr
    with redirect_stdout(sys.stderr):
        getattr(Stages(options), options.stage)()
    if options.warm_up:
        print(f"compiled and ran in {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main()

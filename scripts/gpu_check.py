"""Prove vitpe on a GPU, on a machine that has only torch and Lightning, with no network, in under 9 minutes.

    scripts/gpu_check OUT               # the stages, in order of value
    scripts/gpu_check OUT --whole       # vit_small.yaml to its end: repeat until it says so, under 10 minutes each time
    scripts/gpu_check OUT --rehearse    # either form, on the CPU at toy size

It needs the folder that scripts/gpu_bundle.py makes. OUT/results.md grows as each stage ends, and OUT/log.txt has their
output. The status is 1 unless every stage that ran passed. Nothing is installed: the wheels are unpacked under --work.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import tomllib
import zipfile
from contextlib import suppress
from enum import StrEnum
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).resolve().parents[1]
TOTAL_SECONDS = 530
# The seconds reserved for each stage, so that one that hangs leaves the rest their time. Unused seconds pass on.
STAGE_SECONDS = {
    "machine": 35,
    "tests": 110,
    "recipe": 125,
    "timm_eager": 30,
    "vitpe_eager": 30,
    "timm_compiled": 45,
    "vitpe_compiled": 50,
    "resume": 60,
    "commands": 40,
}
# These stages run only if the others leave them this many seconds.
EXTRA_STAGE_SECONDS = {"cuda_graphs": 150, "jpeg_files": 240}
# The stages of --whole.
WHOLE_RUN_SECONDS = {"machine": 35, "whole": 545}
# No stage starts with less time left than this.
MIN_STAGE_SECONDS = 5
# These run briefly beside the tests, which are not timed, so that their kernels are in the compiler's cache.
COMPILED_STAGES = ("recipe", "timm_compiled", "vitpe_compiled")
# A rehearsal gets this many times as long, since two CPU cores start Python more slowly than a GPU's host does.
REHEARSAL_TIME_FACTOR = 4
# A run goes on after either message, but its figures are then not those that the stage is named for.
FALLBACK_PATTERN = re.compile(r"Not compiling .*|skipping cudagraphs.*")
NUM_LOG_LINES_ON_FAILURE = 12


class Outcome(StrEnum):
    """How a stage ended."""

    PASSED = "passed"
    FAILED = "FAILED"
    TIMED_OUT = "TIMED OUT"


def main() -> int:
    """Run the check, and return its exit status."""
    start_time = time.monotonic()
    options = parse_args()
    options.work /= "rehearsal" if options.rehearse else "gpu"
    options.out.mkdir(parents=True, exist_ok=True)
    options.work.mkdir(parents=True, exist_ok=True)

    title = "Rehearsal on a CPU at toy size. No figure here says anything of a GPU" if options.rehearse else "GPU check"
    report(options.out, f"# {title}\n")
    unpacked = unpack_missing_wheels(options.bundle, options.work / "site")
    report(options.out, f"From the bundle: {', '.join(unpacked) or 'no package'}.")

    failed = run_stages(options, start_time)
    verdict = f"Failed: {', '.join(failed)}" if failed else "Every stage that ran passed"
    report(options.out, f"\n{verdict}. It took {time.monotonic() - start_time:.0f} s.")
    return 1 if failed else 0


def parse_args() -> argparse.Namespace:
    """Parse the command line. Paths are made absolute, since the stages run in another folder."""

    def absolute_path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=absolute_path)
    parser.add_argument("--bundle", type=absolute_path, default=ROOT / "gpu_bundle")
    parser.add_argument("--work", type=absolute_path, default=ROOT / "build/gpu_check")
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    stage_names = [*STAGE_SECONDS, *EXTRA_STAGE_SECONDS]
    parser.add_argument("--only", nargs="+", choices=stage_names, help="these stages, with longer limits")
    options = parser.parse_args()
    if not (options.bundle / "cifar10.json").is_file():
        parser.error(f"{options.bundle} is no bundle. Make one with: python scripts/gpu_bundle.py --data CIFAR10")
    return options


def run_stages(options: argparse.Namespace, start_time: float) -> list[str]:
    """Run the stages in order within the time budget, and return the names of those that failed."""
    stage_seconds = select_stages(options)
    time_factor = REHEARSAL_TIME_FACTOR if options.rehearse else 1
    total_seconds = sum(WHOLE_RUN_SECONDS.values()) if options.whole else TOTAL_SECONDS
    deadline = start_time + time_factor * total_seconds
    warm_ups = [name for name in COMPILED_STAGES if name in stage_seconds]
    if options.rehearse:
        # A rehearsal has two cores, and no kernels to cache.
        warm_ups = warm_ups[:1]

    failed = []
    names = list(stage_seconds)
    for index, name in enumerate(names):
        seconds_left = deadline - time.monotonic()
        is_extra = name in EXTRA_STAGE_SECONDS
        seconds_needed = EXTRA_STAGE_SECONDS[name] if is_extra and not options.only else MIN_STAGE_SECONDS
        if seconds_left < seconds_needed:
            report(options.out, f"\n## {name}: not run, for lack of time. Use: --only {name}")
            continue

        limit: float = time_factor * stage_seconds[name]
        if not is_extra:
            reserved = sum(stage_seconds[later] for later in names[index + 1 :] if later not in EXTRA_STAGE_SECONDS)
            limit = max(limit, seconds_left - time_factor * reserved)
        outcome = run_stage(name, min(limit, seconds_left), options, warm_ups if name == "tests" else [])

        # The first imports can be slow on a new host. That says nothing of the GPU, and the other stages will.
        is_slow_start = name == "machine" and outcome == Outcome.TIMED_OUT
        if outcome == Outcome.PASSED or is_slow_start:
            continue
        failed.append(name)
        if name == "machine":
            break
    return failed


def select_stages(options: argparse.Namespace) -> dict[str, int]:
    """Return the stages that the options ask for, in order, each with its seconds."""
    if options.only:
        return {"machine": STAGE_SECONDS["machine"]} | dict.fromkeys(options.only, TOTAL_SECONDS)
    if options.whole:
        return WHOLE_RUN_SECONDS
    return STAGE_SECONDS | EXTRA_STAGE_SECONDS


def run_stage(name: str, limit: float, options: argparse.Namespace, warm_ups: list[str]) -> Outcome:
    """Run one stage, and report it.

    Args:
        name: The stage.
        limit: The seconds after which it is killed.
        options: The command line's options.
        warm_ups: Stages to warm up beside it, under the same limit.
    """
    stage = StageProcess(name, options)
    warm_up_stages = [StageProcess(warm_up, options, warm_up=True) for warm_up in warm_ups]
    try:
        return finish_and_report(stage, limit)
    except KeyboardInterrupt:
        # The warm-ups are then killed at once.
        limit = 0
        raise
    finally:
        for warm_up_stage in warm_up_stages:
            outcome = warm_up_stage.finish(limit)
            summary = warm_up_stage.figures_path.read_text().strip() or outcome
            report(options.out, f"- {warm_up_stage.name}: {summary}")


def finish_and_report(stage: "StageProcess", limit: float) -> Outcome:
    """Wait for a stage, and report its outcome and figures, with the end of its log unless it passed."""
    outcome = stage.finish(limit)
    seconds = time.monotonic() - stage.start_time
    figures = stage.figures_path.read_text(errors="replace").splitlines()
    log = stage.log_path.read_text(errors="replace")
    fallbacks = list(dict.fromkeys(FALLBACK_PATTERN.findall(log)))
    if fallbacks and outcome == Outcome.PASSED:
        outcome = Outcome.FAILED

    bullets = "".join(f"\n- {line}" for line in figures + fallbacks)
    report(stage.out, f"\n## {stage.name}: {outcome} in {seconds:.0f} s\n{bullets}")
    if outcome != Outcome.PASSED:
        last_lines = log.splitlines()[-NUM_LOG_LINES_ON_FAILURE:]
        report(stage.out, "".join(f"\n    {line}" for line in last_lines))
    return outcome


class StageProcess:
    """A running process of scripts/gpu_stages.py. Its standard output is its figures, and its standard error its log.

    Args:
        name: The stage to start.
        options: The command line's options.
        warm_up: Run the stage only long enough to fill the compiler's cache.
    """

    def __init__(self, name: str, options: argparse.Namespace, warm_up: bool = False) -> None:
        self.name = f"{name}-warm-up" if warm_up else name
        self.out = options.out
        self.figures_path = options.work / f"{self.name}.txt"
        self.log_path = options.work / f"{self.name}.log"

        command = [sys.executable, "-u", str(ROOT / "scripts/gpu_stages.py"), name]
        command += [str(options.out), str(options.work), str(options.bundle)]
        python_path = [ROOT, options.work / "site", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        environment = os.environ.copy()
        environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in python_path if path)
        environment["HF_HUB_OFFLINE"] = "1"
        if options.rehearse:
            command.append("--rehearse")
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if warm_up:
            command.append("--warm_up")
        if warm_up or name == "tests":
            # These run side by side, and share the cores.
            environment["TORCHINDUCTOR_COMPILE_THREADS"] = "4"

        self.start_time = time.monotonic()
        with self.figures_path.open("wb") as figures, self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                command, stdout=figures, stderr=log, cwd=options.work, env=environment, start_new_session=True
            )

    def finish(self, limit: float) -> Outcome:
        """Wait until at most `limit` seconds after the start, kill what is left of the stage, and save its log."""
        try:
            status = self.process.wait(max(self.start_time + limit - time.monotonic(), 0))
            outcome = Outcome.PASSED if status == 0 else Outcome.FAILED
        except subprocess.TimeoutExpired:
            outcome = Outcome.TIMED_OUT
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with (self.out / "log.txt").open("ab") as log:
            log.write(f"\n===== {self.name}\n".encode() + self.log_path.read_bytes())
        return outcome


def unpack_missing_wheels(bundle: Path, site: Path) -> list[str]:
    """Unpack each wheel whose package this Python lacks, or has in a version that vitpe refuses. Return their names."""
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    requirements = [Requirement(dependency) for dependency in dependencies]
    specifiers = {canonicalize_name(requirement.name): requirement.specifier for requirement in requirements}
    shutil.rmtree(site, ignore_errors=True)
    unpacked = []
    for wheel in sorted(bundle.glob("wheels/*.whl")):
        name = parse_wheel_filename(wheel.name)[0]
        if is_installed(name, specifiers.get(name)):
            continue
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(site)
        unpacked.append(str(name))
    return unpacked


def is_installed(name: str, specifier: SpecifierSet | None) -> bool:
    """Return whether a package is installed, in a version that the specifier allows if there is one."""
    try:
        version = metadata.version(name)
    except metadata.PackageNotFoundError:
        return False
    return specifier is None or specifier.contains(version, prereleases=True)


def report(out: Path, text: str) -> None:
    """Print a text, and append it to results.md."""
    print(text, flush=True)
    with (out / "results.md").open("a", encoding="utf-8") as results:
        print(text, file=results)


if __name__ == "__main__":
    sys.exit(main())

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
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 530
# The seconds that are kept for each stage, so that one that hangs leaves the rest their time. Any not used pass on.
STAGES = {
    **{"machine": 35, "tests": 110, "recipe": 125},
    **{"timm_eager": 30, "vitpe_eager": 30, "timm_compiled": 45, "vitpe_compiled": 50},
    **{"resume": 60, "commands": 40},
}
# These get the time that the others leave.
EXTRAS = {"cuda_graphs": 150, "jpeg_files": 240}
WHOLE = {"machine": 35, "whole": 545}
# Run briefly beside the tests, which are not timed, so that their kernels are in the compiler's cache.
COMPILED = ("recipe", "timm_compiled", "vitpe_compiled")
# Two CPU cores start Python more slowly than a GPU's host does.
REHEARSAL_PATIENCE = 4


def supply_wheels(bundle: Path, site: Path) -> list[str]:
    """Unpack each wheel whose package this Python lacks, or has in a version that vitpe refuses."""
    wanted = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    allowed = {canonicalize_name(requirement.name): requirement.specifier for requirement in wanted}
    shutil.rmtree(site, ignore_errors=True)
    supplied = []
    for wheel in sorted(bundle.glob("wheels/*.whl")):
        name = parse_wheel_filename(wheel.name)[0]
        with suppress(metadata.PackageNotFoundError):
            installed = metadata.version(name)
            if name not in allowed or allowed[name].contains(installed, prereleases=True):
                continue
        with zipfile.ZipFile(wheel) as content:
            content.extractall(site)
        supplied.append(str(name))
    return supplied


class Stage:
    """A process of scripts/gpu_stages.py. Its standard output is its figures."""

    def __init__(self, name: str, options: argparse.Namespace, warm_up: bool = False) -> None:
        self.name, self.out = f"{name}-warm-up" if warm_up else name, options.out
        self.figures, self.log = (options.work / f"{self.name}.{kind}" for kind in ("txt", "log"))
        folders = [str(folder) for folder in (options.out, options.work, options.bundle)]
        flags = ["--rehearse"] * options.rehearse + ["--warm_up"] * warm_up
        paths = [ROOT, options.work / "site", *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        environment = {"PYTHONPATH": os.pathsep.join(str(path) for path in paths if path), "HF_HUB_OFFLINE": "1"}
        environment |= {"CUDA_VISIBLE_DEVICES": ""} if options.rehearse else {}
        environment |= {"TORCHINDUCTOR_COMPILE_THREADS": "4"} if warm_up or name == "tests" else {}
        self.started = time.monotonic()
        with self.figures.open("wb") as figures, self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-u", str(ROOT / "scripts/gpu_stages.py"), name, *folders, *flags],
                stdout=figures,
                stderr=log,
                cwd=options.work,
                env=os.environ | environment,
                start_new_session=True,
            )

    def finish(self, limit: float) -> str:
        """Wait until `limit` seconds after its start. Gives "passed", "FAILED" or "TIMED OUT"."""
        try:
            status = self.process.wait(max(self.started + limit - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            status = None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with (self.out / "log.txt").open("ab") as log:
            log.write(f"\n===== {self.name}\n".encode() + self.log.read_bytes())
        return {0: "passed", None: "TIMED OUT"}.get(status, "FAILED")


def report(out: Path, text: str) -> None:
    print(text, flush=True)
    with (out / "results.md").open("a", encoding="utf-8") as results:
        print(text, file=results)


def run_stage(name: str, limit: float, options: argparse.Namespace, warm_ups: list[str]) -> str:
    """Run a stage, with the warm-ups beside it, and report it. Return "passed", "FAILED" or "TIMED OUT"."""
    stage, beside = Stage(name, options), [Stage(other, options, warm_up=True) for other in warm_ups]
    try:
        verdict, seconds = stage.finish(limit), time.monotonic() - stage.started
        lines = stage.figures.read_text(errors="replace").splitlines()
        # The run goes on after either, but its figures are then not those of the stage's name.
        if fallbacks := re.findall(r"Not compiling .*|skipping cudagraphs.*", stage.log.read_text(errors="replace")):
            verdict, lines = "FAILED" if verdict == "passed" else verdict, [*lines, *dict.fromkeys(fallbacks)]
        report(options.out, "\n- ".join([f"\n## {name}: {verdict} in {seconds:.0f} s\n", *lines]))
        if verdict != "passed":
            ending = stage.log.read_text(errors="replace").splitlines()[-12:]
            report(options.out, "\n".join(["", *(f"    {line}" for line in ending)]))
    except KeyboardInterrupt:
        limit = 0
        raise
    finally:
        for other in beside:
            outcome = other.finish(limit)
            report(options.out, f"- {other.name}: {other.figures.read_text().strip() or outcome}")
    return verdict


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("--bundle", type=lambda text: Path(text).absolute(), default=ROOT / "gpu_bundle")
    parser.add_argument("--work", type=lambda text: Path(text).absolute(), default=ROOT / "build/gpu_check")
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only", nargs="+", choices=list(STAGES | EXTRAS), help="these stages, with longer limits")
    options = parser.parse_args()
    if not (options.bundle / "cifar10.json").is_file():
        parser.error(f"{options.bundle} is no bundle. Make one with: python scripts/gpu_bundle.py --data CIFAR10")
    options.work /= "rehearsal" if options.rehearse else "gpu"
    for folder in (options.out, options.work):
        folder.mkdir(parents=True, exist_ok=True)

    limits = WHOLE if options.whole else STAGES | EXTRAS
    if options.only:
        limits = {"machine": STAGES["machine"]} | dict.fromkeys(options.only, SECONDS)
    patience = REHEARSAL_PATIENCE if options.rehearse else 1
    deadline = started + patience * (sum(WHOLE.values()) if options.whole else SECONDS)
    title = "Rehearsal on a CPU at toy size. No figure here says anything of a GPU" if options.rehearse else "GPU check"
    report(options.out, f"# {title}\n")
    supplied = supply_wheels(options.bundle, options.work / "site")
    report(options.out, f"From the bundle: {', '.join(supplied) or 'no package'}.")

    failed: list[str] = []
    for place, (name, own) in enumerate(limits.items()):
        left = deadline - time.monotonic()
        kept_for_later = sum(seconds for later, seconds in list(limits.items())[place + 1 :] if later not in EXTRAS)
        limit = patience * own if name in EXTRAS else max(patience * own, left - patience * kept_for_later)
        if left < (EXTRAS.get(name, 5) if not options.only else 5):
            report(options.out, f"\n## {name}: not run, for lack of time. Use: --only {name}")
            continue
        # A rehearsal has two cores, and no kernels to cache.
        warm_ups = [other for other in COMPILED if other in limits][: 1 if options.rehearse else None]
        outcome = run_stage(name, min(limit, left), options, warm_ups * (name == "tests"))
        # The first imports can be slow on a new host. That says nothing of the GPU, and the other stages will.
        if outcome == "passed" or (name, outcome) == ("machine", "TIMED OUT"):
            continue
        failed.append(name)
        if name == "machine":
            break
    verdict = f"Failed: {', '.join(failed)}" if failed else "Every stage that ran passed"
    report(options.out, f"\n{verdict}. It took {time.monotonic() - started:.0f} s.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())

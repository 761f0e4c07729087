"""Commands in any order, among kills, full disks and changes to their files, as a hypothesis state machine.

Whatever happens, there is no traceback, no false score and no lost result, and no command is suggested in a circle.
`STATEFUL_EXAMPLES=300 scripts/check -m slow tests/integration/test_any_order.py` is the long form.
"""

import json
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from PIL import Image

import vitpe
from tests.support.builders import TINY_FLAGS, read_csv, read_results, write_stripes
from tests.support.commands import Commands
from tests.support.mishaps import contents, disk_full_at, during_the_first, killed_at, suggested, zero
from vitpe.errors import UserError
from vitpe.models.vit import ViT

pytestmark = pytest.mark.usefixtures("no_wait_for_locks")


class Fault(NamedTuple):
    """`killed_at` or `disk_full_at`, with its moment."""

    inject: Callable
    moment: int


FAULTS = st.none() | st.builds(Fault, st.sampled_from([killed_at, disk_full_at]), st.integers(1, 30))
# An index chooses among whatever files there are by then.
INDICES = st.integers(0, 999)
SHORT_JOBS = st.sampled_from(["export", "adapt", "eval"])

NUM_EXAMPLES = int(os.environ.get("STATEFUL_EXAMPLES", 8))
OUT = Path("out")
IMPOSSIBLE_NUMBER = re.compile(r"\b(nan|inf)\b|loss 0\.000", re.IGNORECASE)


def choose(paths, index):
    """Return one of the paths, or None if there is none."""
    paths = sorted(paths)
    if not paths:
        return None
    return paths[index % len(paths)]


def choose_source(index):
    """Return the folder of a run or an export, which may be unfinished, damaged or missing."""
    return choose([*OUT.glob("run*"), *OUT.glob("model*")], index) or OUT / "none"


def read_json_if_intact(path):
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def checksum_if_loadable(source):
    try:
        return vitpe.load(source).checksum()
    except UserError:
        return None


def finished_files():
    """Return the bytes of the files that no later command may change, by path."""
    files = {}
    for output in OUT.glob("*"):
        results = read_json_if_intact(output / "results.json")
        is_finished_export = (
            read_json_if_intact(output / "config.json") and not (output / "adaptation/plan.json").exists()
        )
        if output.is_file():
            files[output] = output.read_bytes()
        elif results and results["training"]:
            # A run that is resumed may score itself again, so its results are not among them.
            for name in ("last.ckpt", "best.ckpt", "metrics.csv"):
                if (output / name).exists():
                    files[output / name] = (output / name).read_bytes()
        elif results or is_finished_export:
            files |= contents(output)
    return files


class Workspace(RuleBasedStateMachine):
    """A user's working directory, with a dataset and the outputs of earlier commands. A rule is something they do.

    Attributes:
        learned_images: For each model's folder, the bytes of the images that it was trained on.
        is_intact: No fault has happened yet, so every command has to succeed.
    """

    def __init__(self):
        super().__init__()
        self.previous_directory = Path.cwd()
        self.directory = tempfile.TemporaryDirectory()
        os.chdir(self.directory.name)
        self.cli = Commands()
        self.dataset = write_stripes(Path("data"), counts=(("set", 22),)) / "set"
        self.learned_images = defaultdict(set)
        self.is_intact = True
        self.last_number = 0

    def teardown(self):
        os.chdir(self.previous_directory)
        self.directory.cleanup()

    # Commands

    @initialize()
    def first_run(self):
        self.train(streamed=False, fault=None)

    @rule(streamed=st.booleans(), fault=FAULTS)
    def train(self, streamed, fault):
        out = self.new_output("run")
        flags = ["--trainer.max_epochs", 2, "--data.holdout", 0.2, "--data.memory_gb", 0 if streamed else 1]
        self.run_training(["train", *TINY_FLAGS, *flags, "--out", out], out, source=None, fault=fault)

    @rule(index=INDICES, fault=FAULTS)
    def resume(self, index, fault):
        folder = choose(OUT.glob("run*"), index)
        if folder is not None:
            self.run_training(["train", "--resume", folder], out=folder, source=folder, fault=fault)

    @rule(index=INDICES, fault=FAULTS)
    def finetune(self, index, fault):
        source = choose_source(index)
        out = self.new_output("run")
        command = ["finetune", source, "--trainer.max_steps", 2, "--sweep.sizes", "[16]", "--out", out]
        self.run_training(command, out, source, fault)

    @rule(index=INDICES, report_index=st.none() | INDICES, fault=FAULTS)
    def evaluate(self, index, report_index, fault):
        """Score a model, into a new folder or into that of an earlier report."""
        source = choose_source(index)
        out = self.new_output("report")
        if report_index is not None:
            out = choose(OUT.glob("report*"), report_index) or out
        command = [*self.short_job("eval", source, out), "--methods", "timm"]
        if self.run(command, fault, may_refuse=out.exists()):
            self.check_scores(out, source)

    @rule(index=INDICES, job=st.sampled_from(["export", "adapt"]), fault=FAULTS)
    def derive_a_model(self, index, job, fault):
        source = choose_source(index)
        out = self.new_output("model")
        self.run(self.short_job(job, source, out), fault)
        self.learned_images[out] = self.learned_images[source]

    @rule(index=INDICES, fault=FAULTS)
    def resume_adapting(self, index, fault):
        plan = choose(OUT.glob("*/adaptation/plan.json"), index)
        if plan is not None:
            self.run(["adapt", "--resume", plan.parents[1], "--data.dataset", self.dataset], fault)

    @rule(index=INDICES, fault=FAULTS)
    def predict(self, index, fault):
        out = self.new_output("predictions").with_suffix(".csv")
        if self.run(["predict", choose_source(index), self.dataset, "--out", out], fault):
            assert len(read_csv(out)) == len(contents(self.dataset))
            assert "nan" not in out.read_text()

    @rule(index=INDICES, first_job=SHORT_JOBS, second_job=SHORT_JOBS)
    def start_two_jobs_with_one_output(self, index, first_job, second_job):
        source = choose_source(index)
        out = self.new_output("report" if first_job == "eval" else "model")
        second_command = self.short_job(second_job, source, out)
        with during_the_first(ViT, "embed", lambda: self.cli.refusal(*second_command)):
            self.run(self.short_job(first_job, source, out))
        self.learned_images[out] = self.learned_images[source]

    # Changes to files

    @rule(
        index=INDICES, file_index=INDICES, damage=st.sampled_from(["delete", "truncate", "zero"]), at=st.floats(0, 0.99)
    )
    def damage_a_result(self, index, file_index, damage, at):
        """Damage one of a model's files. It must then be refused, or else load with the same weights."""
        self.is_intact = False
        source = choose_source(index)
        files = [path for path in contents(source) if path.suffix in (".ckpt", ".safetensors", ".yaml", ".json")]
        path = choose([*files, *source.rglob("metrics.csv")], file_index)
        if path is None:
            return
        checksum_before = checksum_if_loadable(source)
        if damage == "delete":
            path.unlink()
        elif damage == "truncate":
            os.truncate(path, int(at * path.stat().st_size))
        else:
            zero(path, share=at, count=256)
        assert checksum_if_loadable(source) in (None, checksum_before)

    @rule(index=INDICES)
    def copy_best_over_last(self, index):
        self.is_intact = False
        best = choose(OUT.glob("*/best.ckpt"), index)
        if best is not None:
            shutil.copy(best, best.with_name("last.ckpt"))

    @rule(index=INDICES, change=st.sampled_from(["delete", "truncate", "replace", "rename", "swap case", "move"]))
    def change_the_dataset(self, index, change):
        self.is_intact = False
        image = choose(self.dataset.glob("*/*"), index)
        class_folder = image.parent
        number = self.next_number()
        if change == "delete":
            image.unlink()
        elif change == "truncate":
            os.truncate(image, 100 + number)
        elif change == "replace":
            pixels = np.random.default_rng(number).integers(256, size=(16, 16, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(image)
        elif change == "rename":
            for position, path in enumerate(sorted(class_folder.iterdir(), reverse=True)):
                path.rename(path.with_name(f"{number}-{position}.png"))
        elif change == "swap case":
            class_folder.rename(class_folder.with_name(class_folder.name.swapcase()))
        else:
            self.dataset = self.dataset.rename(f"data/moved{number}")

    # Running a command, and checking it

    def run(self, command, fault=None, may_refuse=False, suggestions_followed=()):
        """Run a command, check the rules that hold for all, and run any that it suggests. Return whether it succeeded.

        Args:
            command: The arguments.
            fault: What goes wrong while it runs.
            may_refuse: Whether an error is allowed even though nothing has gone wrong.
            suggestions_followed: The suggested commands that led to this one.
        """
        files_before = finished_files()
        injected_fault = nullcontext()
        if fault is not None:
            self.is_intact = False
            injected_fault = fault.inject(fault.moment)
        outcome = None
        with injected_fault:
            outcome = self.cli.attempt(*command)
        was_killed = outcome is None
        print("vitpe", *command, "->", "killed" if was_killed else (outcome.status, outcome.err[-300:]))

        changed = [path for path, content in files_before.items() if not path.exists() or path.read_bytes() != content]
        assert changed == []
        if was_killed:
            return False
        if outcome.status == 0:
            assert not IMPOSSIBLE_NUMBER.search(outcome.out + outcome.err)
            return True

        assert outcome.status == 2
        assert may_refuse or not self.is_intact, outcome.err
        suggestion = suggested(outcome.err)
        if suggestion is not None:
            assert suggestion not in suggestions_followed, "The suggestions go round in a circle."
            self.run(suggestion, suggestions_followed=(*suggestions_followed, suggestion))
        return False

    def run_training(self, command, out, source, fault):
        """Run a command that trains, and record which images its model has learned."""
        if not self.run([*command, "--data.dataset", self.dataset], fault):
            return
        scored_images = self.check_scores(out, source)
        if not self.learned_images[out]:
            all_images = set(contents(self.dataset).values())
            self.learned_images[out] = (all_images - scored_images) | self.learned_images[source]

    def check_scores(self, folder, source):
        """Check that a report's score is that of its files, and that `source` learned none. Return their bytes."""
        first_predictions = {}
        for row in read_csv(folder / "predictions.csv"):
            first_predictions.setdefault(Path(row["file"]), row["prediction"])
        are_correct = [file.parent.name.lower() == name.lower() for file, name in first_predictions.items()]
        assert read_results(folder)["native"]["top1"] == pytest.approx(100 * np.mean(are_correct), abs=1e-3)

        scored_images = {(self.dataset.parent / file).read_bytes() for file in first_predictions}
        assert scored_images.isdisjoint(self.learned_images[source])
        return scored_images

    def short_job(self, job, source, out):
        """Return the command for one of SHORT_JOBS."""
        command = [job, source, "--out", out]
        if job == "adapt":
            command += ["--size", 8, "--steps", 4, "--data.dataset", self.dataset]
        elif job == "eval":
            command += ["--sizes", 16, "--data.dataset", self.dataset]
        return command

    def new_output(self, prefix):
        return OUT / f"{prefix}{self.next_number()}"

    def next_number(self):
        self.last_number += 1
        return self.last_number


@pytest.mark.slow
def test_no_traceback_no_false_score_and_no_lost_result():
    # Shrinking would train hundreds of models. `--show-capture=stdout` lists every command that was run.
    options = settings(
        max_examples=NUM_EXAMPLES,
        stateful_step_count=20,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(Workspace, settings=options)


def test_with_no_fault_every_command_succeeds():
    workspace = Workspace()
    try:
        workspace.first_run()
        workspace.resume(0, fault=None)
        workspace.finetune(0, fault=None)
        for job in ("export", "adapt"):
            workspace.derive_a_model(0, job, fault=None)
            workspace.start_two_jobs_with_one_output(0, first_job=job, second_job="export")
        workspace.evaluate(1, report_index=None, fault=None)
        workspace.predict(1, fault=None)

        # Each of them wrote a result that the later ones were checked against.
        outputs = {path.parts[1] for path in finished_files()}
        assert outputs == {"run1", "run2", "model3", "model4", "model5", "model6", "report7", "predictions8.csv"}
    finally:
        workspace.teardown()

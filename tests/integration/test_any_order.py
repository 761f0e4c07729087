"""Commands, in any order, among kills, full disks and changes to their files.

`STATEFUL_EXAMPLES=300 scripts/check tests/test_any_order.py` is the long form.
"""

import json
import os
import re
import shutil
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from hypothesis import HealthCheck, Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from PIL import Image

import vitpe
from tests.support.builders import TINY_FLAGS, read_csv, write_stripes
from tests.support.commands import Commands
from tests.support.mishaps import contents, disk_full_at, during_the_first, killed_at, suggested, zero
from vitpe.errors import UserError
from vitpe.models.vit import ViT

MISHAPS = st.none() | st.tuples(st.sampled_from([killed_at, disk_full_at]), st.integers(1, 30))
PICKS = st.integers(0, 999)
RUN_FILES = ("last.ckpt", "best.ckpt", "metrics.csv")


def pick(paths, number):
    paths = sorted(paths)
    return paths[number % len(paths)] if paths else None


def read_json(path):
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())


class AnyOrder(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.home, self.scratch = Path.cwd(), tempfile.TemporaryDirectory()
        os.chdir(self.scratch.name)
        self.data, self.count = write_stripes(Path("data"), counts=(("set", 22),)) / "set", 0
        # For each finished run, the bytes of the images that it trained on.
        self.trained = {}
        # Until something goes wrong, every command has to succeed.
        self.is_sound = True

    def teardown(self):
        os.chdir(self.home)
        self.scratch.cleanup()

    def new(self, kind):
        self.count += 1
        return Path("out", f"{kind}{self.count}")

    def source(self, number):
        return pick((path for kind in ("run", "model") for path in Path("out").glob(f"{kind}*")), number) or "out/none"

    def finished_files(self):
        """What no later command may change. A run that is resumed may score itself again."""
        kept = {}
        for folder in Path("out").glob("*"):
            results, config = (read_json(folder / name) for name in ("results.json", "config.json"))
            if results and results["training"]:
                kept |= {path: path.read_bytes() for name in RUN_FILES if (path := folder / name).exists()}
            elif results or (config and not (folder / "adaptation/plan.json").exists()) or folder.is_file():
                kept |= contents(folder) if folder.is_dir() else {folder: folder.read_bytes()}
        return kept

    def command(self, *words, mishap=None, tried=(), may_refuse=False):
        """Checks the rules that hold for every command, and follows its advice. Gives its outcome, unless killed."""
        before, outcome = self.finished_files(), None
        self.is_sound &= mishap is None
        with mishap[0](mishap[1]) if mishap else nullcontext():
            outcome = Commands().attempt(*words)
        note(f"vitpe {' '.join(map(str, words))} -> {outcome and (outcome.status, outcome.err[-300:])}")
        assert [path for path in before if not path.exists() or path.read_bytes() != before[path]] == []
        if outcome is None:
            return None
        assert outcome.status in ((0,) if self.is_sound and not may_refuse else (0, 2))
        if outcome.status == 0:
            assert not re.search(r"\b(nan|inf)\b|loss 0\.000", outcome.out + outcome.err, re.IGNORECASE)
        elif advice := suggested(outcome.err):
            assert advice not in tried, "The advice goes round in a circle."
            self.command(*advice, tried=(*tried, advice))
        return outcome

    def check_scores(self, folder, source):
        """The score is that of the files, and none of them was trained on."""
        results, rows = read_json(folder / "results.json"), read_csv(folder / "predictions.csv")
        rows = list({row["file"]: row for row in reversed(rows)}.values())
        right = [Path(row["file"]).parent.name.lower() == row["prediction"].lower() for row in rows]
        assert abs(results["native"]["top1"] - 100 * np.mean(right)) < 1e-3
        scored = {(self.data.parent / row["file"]).read_bytes() for row in rows}
        assert not scored & self.trained.get(source, set())
        return scored

    def run(self, *words, out, source=None, mishap):
        outcome = self.command(*words, "--data.dataset", self.data, mishap=mishap)
        if outcome and outcome.status == 0:
            learned = set(contents(self.data).values()) - self.check_scores(out, source)
            self.trained.setdefault(out, learned | self.trained.get(source, set()))

    @initialize()
    def first_run(self):
        self.train(False, None)

    @rule(streamed=st.booleans(), mishap=MISHAPS)
    def train(self, streamed, mishap):
        flags = ("--trainer.max_epochs", 2, "--data.holdout", 0.2, "--data.memory_gb", 0 if streamed else 1)
        self.run("train", *TINY_FLAGS, *flags, "--out", out := self.new("run"), out=out, mishap=mishap)

    @rule(number=PICKS, mishap=MISHAPS)
    def resume(self, number, mishap):
        if folder := pick(Path("out").glob("run*"), number):
            self.run("train", "--resume", folder, out=folder, source=folder, mishap=mishap)

    @rule(number=PICKS, mishap=MISHAPS)
    def finetune(self, number, mishap):
        source, out = self.source(number), self.new("run")
        flags = ("--trainer.max_steps", 2, "--sweep.sizes", "[16]", "--out", out)
        self.run("finetune", source, *flags, out=out, source=source, mishap=mishap)

    @rule(number=PICKS, into=st.none() | PICKS, mishap=MISHAPS)
    def evaluate(self, number, into, mishap):
        source, out = self.source(number), (into and pick(Path("out").glob("report*"), into)) or self.new("report")
        flags = ("--sizes", 16, "--methods", "timm", "--data.dataset", self.data, "--out", out)
        if (
            outcome := self.command("eval", source, *flags, mishap=mishap, may_refuse=out.exists())
        ) and outcome.status == 0:
            self.check_scores(out, source)

    @rule(number=PICKS, job=st.sampled_from(["export", "adapt"]), mishap=MISHAPS)
    def derive(self, number, job, mishap):
        source, out = self.source(number), self.new("model")
        flags = ("--size", 8, "--steps", 4, "--data.dataset", self.data) if job == "adapt" else ()
        self.command(job, source, *flags, "--out", out, mishap=mishap)
        self.trained[out] = self.trained.get(source, set())

    @rule(number=PICKS, mishap=MISHAPS)
    def resume_adapting(self, number, mishap):
        if plan := pick(Path("out").glob("*/adaptation/plan.json"), number):
            self.command("adapt", "--resume", plan.parents[1], "--data.dataset", self.data, mishap=mishap)

    @rule(number=PICKS, mishap=MISHAPS)
    def predict(self, number, mishap):
        out = self.new("answers").with_suffix(".csv")
        outcome = self.command("predict", self.source(number), self.data, "--out", out, mishap=mishap)
        if outcome and outcome.status == 0:
            assert len(read_csv(out)) == len(contents(self.data)) and "nan" not in out.read_text()

    @rule(number=PICKS, jobs=st.tuples(*[st.sampled_from(["export", "adapt", "eval"])] * 2))
    def two_at_once(self, number, jobs):
        source, out = self.source(number), self.new("model" if jobs[0] != "eval" else "report")
        data = ("--data.dataset", self.data)
        flags = {"export": (), "adapt": ("--size", 8, "--steps", 4, *data), "eval": ("--sizes", 16, *data)}
        first, second = ((job, source, *flags[job], "--out", out) for job in jobs)
        with during_the_first(ViT, "embed", lambda: Commands().refusal(*second)):
            self.command(*first)
        self.trained[out] = self.trained.get(source, set())

    @rule(number=PICKS, which=PICKS, how=st.sampled_from(["delete", "truncate", "zero"]), share=st.floats(0, 0.99))
    def damage_a_result(self, number, which, how, share):
        def checksum():
            with suppress(UserError):
                return vitpe.load(source).checksum()

        self.is_sound = False
        source = Path(self.source(number))
        needed = (path for path in contents(source) if path.suffix in (".ckpt", ".safetensors", ".yaml", ".json"))
        if path := pick([*needed, *source.rglob("metrics.csv")], which):
            before = checksum()
            if how == "delete":
                path.unlink()
            else:
                zero(path, share, 256) if how == "zero" else os.truncate(path, int(share * path.stat().st_size))
            assert checksum() in (None, before)

    @rule(number=PICKS)
    def copy_best_over_last(self, number):
        self.is_sound = False
        if best := pick(Path("out").glob("*/best.ckpt"), number):
            shutil.copy(best, best.with_name("last.ckpt"))

    @rule(number=PICKS, how=st.sampled_from(["delete", "truncate", "swap", "rename", "respell", "move"]))
    def change_the_data(self, number, how):
        self.is_sound = False
        image, self.count = pick(self.data.glob("*/*"), number), self.count + 1
        if how == "delete":
            image.unlink()
        elif how == "truncate":
            os.truncate(image, 100 + self.count)
        elif how == "swap":
            Image.fromarray(np.random.default_rng(self.count).integers(256, size=(16, 16, 3), dtype=np.uint8)).save(
                image
            )
        elif how == "rename":
            for place, path in enumerate(sorted(image.parent.iterdir(), reverse=True)):
                path.rename(path.with_name(f"{self.count}-{place}.png"))
        elif how == "respell":
            image.parent.rename(image.parent.with_name(image.parent.name.swapcase()))
        else:
            self.data = self.data.rename(f"data/moved{self.count}")


def test_no_traceback_no_false_score_and_no_lost_result(monkeypatch):
    monkeypatch.setattr("vitpe.utils.run_folder._ORPHAN_SECONDS", 0)
    examples = int(os.environ.get("STATEFUL_EXAMPLES", 4))
    # Shrinking would train hundreds of models, and the notes give every command.
    options = {"phases": [Phase.generate], "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(AnyOrder, settings=settings(max_examples=examples, stateful_step_count=20, **options))


def test_with_no_fault_every_command_succeeds(monkeypatch):
    monkeypatch.setattr("vitpe.utils.run_folder._ORPHAN_SECONDS", 0)
    monkeypatch.setattr("tests.integration.test_any_order.note", print)
    machine = AnyOrder()
    try:
        machine.first_run()
        machine.resume(0, None)
        machine.finetune(0, None)
        for job in ("export", "adapt"):
            machine.derive(0, job, None)
            machine.two_at_once(0, (job, "export"))
        machine.evaluate(1, None, None)
        machine.predict(1, None)
        assert machine.is_sound
    finally:
        machine.teardown()

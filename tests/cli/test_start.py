"""What a user hears before a run's first step."""

import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from vitpe.training.run import Runner

from vitpe.cli.main import COMMANDS
from vitpe.config.parsing import SHIPPED_CONFIG_DIR
from vitpe.data.sampler import BatchSchedule
from vitpe.errors import UserError
from vitpe.training import monitor

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from vitpe.cli.main import main
for line in sys.argv[1:]:
    try:
        main(line.split())
    except (SystemExit, ImportError) as end:
        print("ended by", type(end).__name__)
"""


def without_torch(*lines):
    return subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *lines], capture_output=True, text=True, check=True)


def test_help_and_the_printing_of_a_config_need_no_torch():
    done = without_torch(*(f"{name} --help" for name in COMMANDS), "train --config vit_small.yaml --print_config")
    assert re.findall(r"ended by (\w+)", done.stdout) == ["SystemExit"] * len(COMMANDS)
    assert "max_epochs: 100" in done.stdout


def test_training_speaks_before_it_imports_torch():
    done = without_torch("train --config vit_small.yaml")
    assert "vit_small_patch16_224 on cifar10" in done.stderr and "ended by ModuleNotFoundError" in done.stdout


@pytest.fixture
def before_the_data(cli, monkeypatch):
    def refuse(run):
        raise UserError("the data")

    monkeypatch.setattr(Runner, "read_data", refuse)
    return lambda *flags: cli.attempt("train", *flags).err.partition("error: the data")[0]


def test_a_gpu_recipe_names_configs_for_a_cpu_with_the_users_data(before_the_data, tmp_path):
    (folder := tmp_path / "my photos").mkdir()
    notes = before_the_data("--config", "vit_small.yaml", "--data.dataset", "my photos")
    assert "meant for a GPU" in notes and "--config cifar10_cpu.yaml --data.dataset 'my photos'" in notes
    assert (
        all((SHIPPED_CONFIG_DIR / name).is_file() for name in re.findall(r"--config (\S+)", notes)) and folder.is_dir()
    )


@pytest.mark.parametrize("path", sorted(SHIPPED_CONFIG_DIR.glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_config_gives_its_command_and_its_result_and_is_advised_as_its_header_says(
    path, before_the_data, stripes
):
    header = "\n".join(itertools.takewhile(lambda line: line.startswith("#"), path.read_text().splitlines()))
    command = re.search(rf"#   (python train\.py|vitpe \w+).* --config {path.name}", header)[1]
    assert "Unrun" in header or re.search(r"Measured.*\d%.*(seconds|minutes)", header, re.DOTALL)
    if "train" in command:
        notes = before_the_data("--config", path.name, "--data.dataset", stripes)
        assert ("meant for a GPU" in notes) == ("for one GPU" in header)


def test_the_estimate_allows_for_the_sizes_to_come(train, monkeypatch):
    """On this clock, a step takes a second for each 256 pixels."""
    clock, ended = SimpleNamespace(now=0.0), monitor.Monitor.on_train_batch_end

    def end_step(self, trainer, module, outputs, batch, index):
        clock.now += batch[0][:, 0].numel() / 256
        ended(self, trainer, module, outputs, batch, index)

    monkeypatch.setattr(monitor, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(monitor.Monitor, "on_train_batch_end", end_step)
    notes = train("--resolution.grow_from", 0.5, "--trainer.max_epochs", 2).err
    # It speaks after two steps of four seconds.
    assert f"training will take about {clock.now - 8:.0f} seconds" in notes


def test_a_shortened_run_says_how_long_the_whole_would_take(train):
    assert re.search(
        r"it would take about [\d,]+ days", train("--trainer.max_epochs", 10**7, "--trainer.max_steps", 2).err
    )
    assert "would take" not in train(out="short").err


def test_the_schedule_counts_the_pixels_of_its_plans():
    schedule = BatchSchedule(50, [Stage((8, 8), 0.5, 16), Stage((12, 20), 0.5, 7)], 0, max_epochs=3, parts=2)
    seen = 0
    for step in range(schedule.steps):
        assert schedule.pixels_before(step) == seen
        seen += sum(
            len(plan.indices) * plan.size[0] * plan.size[1] for plan in itertools.islice(schedule.plans(step), 2)
        )
    assert schedule.pixels_before(schedule.steps) == seen

"""What a user is told before a run's first step."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest

from vitpe.cli.main import COMMANDS
from vitpe.config.parsing import SHIPPED_CONFIG_DIR
from vitpe.data.datamodule import ImageDataModule
from vitpe.errors import UserError

RUN_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from vitpe.cli.main import main
for command_line in sys.argv[1:]:
    try:
        main(command_line.split())
    except (SystemExit, ImportError) as error:
        print("ended by", type(error).__name__)
"""


def run_without_torch(*command_lines):
    """Run vitpe's commands in a process in which importing torch fails."""
    command = [sys.executable, "-c", RUN_WITHOUT_TORCH, *command_lines]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_help_and_print_config_need_no_torch():
    help_commands = [f"{name} --help" for name in COMMANDS]
    process = run_without_torch(*help_commands, "train --config vit_small.yaml --print_config")
    assert re.findall(r"ended by (\w+)", process.stdout) == ["SystemExit" for _ in help_commands]
    assert "max_epochs: 100" in process.stdout


def test_train_says_what_it_will_do_before_it_imports_torch():
    process = run_without_torch("train --config vit_small.yaml")
    assert "vit_small_patch16_224 on cifar10" in process.stderr
    assert "ended by ModuleNotFoundError" in process.stdout


@pytest.fixture
def messages_before_the_data(cli, monkeypatch):
    """Runs `vitpe train` until it would read its dataset, and returns what it has said by then."""

    def stop(datamodule, stage=None):
        raise UserError("reached the data")

    def run(*flags):
        outcome = cli.attempt("train", *flags)
        assert "error: reached the data" in outcome.err
        return outcome.err

    monkeypatch.setattr(ImageDataModule, "setup", stop)
    return run


def test_a_gpu_recipe_on_a_cpu_suggests_other_configs_for_the_users_dataset(messages_before_the_data):
    Path("my photos").mkdir()
    messages = messages_before_the_data("--config", "vit_small.yaml", "--data.dataset", "my photos")
    assert "meant for a GPU" in messages
    assert "--config cifar10_cpu.yaml --data.dataset 'my photos'" in messages
    for name in re.findall(r"--config (\S+)", messages):
        assert (SHIPPED_CONFIG_DIR / name).is_file()


@pytest.mark.parametrize("path", sorted(SHIPPED_CONFIG_DIR.glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_configs_header_gives_its_command_and_its_hardware(path, messages_before_the_data, stripes):
    header = "\n".join(itertools.takewhile(lambda line: line.startswith("#"), path.read_text().splitlines()))
    command = re.search(rf"#   (python train\.py|vitpe \w+).* --config {path.name}", header)[1]
    assert "%" not in path.read_text(), "A measured figure belongs on the benchmarks page."
    if "train" in command:
        messages = messages_before_the_data("--config", path.name, "--data.dataset", stripes)
        assert ("meant for a GPU" in messages) == ("for one GPU" in header)

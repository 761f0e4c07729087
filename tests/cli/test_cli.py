"""The commands' help, their refusals of mistakes, and the output of `predict` and `check`."""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.support.builders import read_checkpoint, write_stripes, write_tree
from vitpe.cli.main import COMMANDS, main
from vitpe.config.parsing import SHIPPED_CONFIG_DIR

ROOT = Path(__file__).parents[2]
QUICKSTART = ("train", "--config", "quickstart.yaml")
# These build a ViT-Small, which takes seconds.
SLOW_CONFIGS = ("imagenet_subset.yaml", "vit_small.yaml", "vit_small_any_size.yaml")


def read_help(capsys, command, flag="--help"):
    with pytest.raises(SystemExit) as exit_info:
        main([command, flag])
    assert exit_info.value.code == 0
    return capsys.readouterr().out


def shipped_run_configs():
    for path in sorted(SHIPPED_CONFIG_DIR.glob("*.yaml")):
        if "variants:" not in path.read_text():
            yield pytest.param(path.name, marks=[pytest.mark.slow] if path.name in SLOW_CONFIGS else [])


def test_the_top_level_help_does_not_import_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "vitpe", "--help"], capture_output=True, text=True, cwd=ROOT
    )
    assert process.returncode == 0
    assert all(command in process.stdout for command in COMMANDS)
    assert "torch" not in process.stderr


def test_the_version_is_the_packages(cli):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert cli("--version").out == f"vitpe {version}\n"


def test_train_py_reports_a_mistake_without_a_traceback():
    process = subprocess.run([sys.executable, ROOT / "train.py", "--optim.lrr", "1"], capture_output=True, text=True)
    assert process.returncode == 2
    assert process.stderr.splitlines()[-1].startswith("error: Unknown key optim.lrr. Did you mean optim.lr")
    assert "Traceback" not in process.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_each_help_shows_an_example_and_the_common_options_on_one_screen(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = read_help(capsys, command)
    assert f"\n  vitpe {command} " in text
    first_screen, _, _ = text.partition("other options")
    assert first_screen.count("\n") <= 35


@pytest.mark.parametrize("flag", ["--help", "--help_all"])
@pytest.mark.parametrize(("command", "lr"), [("train", "0.001"), ("finetune", "3e-05")])
def test_a_help_shows_the_defaults_of_its_command(command, lr, flag, capsys):
    text = read_help(capsys, command, flag)
    assert re.search(r"--optim.lr\s.*?default:\s+(.*?)\)", text, re.DOTALL)[1] == lr


def test_a_help_keeps_a_long_flag_apart_from_its_text(capsys):
    assert re.search(r"--data\.KEY +\w", read_help(capsys, "check"))


def test_a_wrong_value_of_a_commands_option_is_named(cli):
    refusal = cli.refusal("eval", "run", "--devices", "several")
    assert "devices" in refusal
    assert "several" in refusal
    assert refusal.count("\n") == 1


@pytest.mark.parametrize("name", list(shipped_run_configs()))
def test_each_shipped_config_takes_a_step(cli, name, stripes, trained):
    flags = ["--data.dataset", stripes, "--data.batch_size", 2, "--data.limit_val", 2, "--trainer.compile", "false"]
    flags += ["--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--sweep.methods", "[timm]", "--out", "run"]
    if name.startswith("finetune"):
        cli("finetune", trained, "--config", name, "--size", 24, *flags)
    else:
        cli("train", "--config", name, *flags)
    assert read_checkpoint("run/last.ckpt")["global_step"] == 1
    shutil.rmtree("run")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--trainer.max_epoch", 3), "Did you mean trainer.max_epochs"),
        (("--model.name", "vit_smol_patch16_224"), "Did you mean vit_small_patch16_224"),
        (("--model.position", "learned"), "learned_1d"),
        (("--size", 30), "28 or 32"),
        (("--size", "big"), "HEIGHTxWIDTH"),
        (("--sweep.sizes", "[30]"), "28 or 32"),
        (("--data.dataset", "photos"), "no folder 'photos'"),
        (("--data.dataset", "cifar-10"), "Did you mean cifar10"),
        (("--data.batch_size", 0), "data.batch_size is 0"),
        (("--data.mean", "[124,116,104]"), "0 to 1"),
        (("--optim.lr", "nan"), "optim.lr"),
        (("--trainer.accelerator", "gpu"), "no device"),
        (("--trainer.precision", "8"), "bf16-mixed"),
        (("--trainer.devices", 0), "Give a count"),
        (("--config", "vit_huge.yaml"), "vit_small.yaml"),
        (("--tune", "head"), "vitpe finetune"),
    ],
)
def test_a_mistake_is_refused_before_any_data_is_read(cli, flags, message, monkeypatch):
    monkeypatch.setattr("vitpe.data.readers.dataset.read_dataset", lambda config: pytest.fail("read the data"))
    assert message in cli.refusal(*QUICKSTART, *flags)
    assert not Path("runs").exists()


def test_nothing_is_overwritten(cli, trained):
    before = {path: path.read_bytes() for path in trained.iterdir()}
    assert "--resume" in cli.refusal(*QUICKSTART, "--out", trained)
    assert "already holds" in cli.refusal("eval", trained, "--out", trained)
    assert "is a file" in cli.refusal("export", trained, "--out", trained / "metrics.csv")
    cli("export", trained, "--out", "once")
    assert "already holds" in cli.refusal("export", trained, "--out", "once")
    assert before == {path: path.read_bytes() for path in trained.iterdir()}


def test_training_needs_labels_and_two_classes(cli):
    write_tree(".", "flat/1.png", "flat/2.png", "one/a/1.png", "one/a/2.png")
    assert "no labels" in cli.refusal(*QUICKSTART, "--data.dataset", "flat")
    assert "one class" in cli.refusal(*QUICKSTART, "--data.dataset", "one")


def test_predict_takes_files_and_folders(cli, trained, stripes):
    lines = cli("predict", trained, stripes / "val/down/0.png", stripes / "val/across", "--top", 1).out.splitlines()
    assert len(lines) == 21
    num_correct = 0
    for line in lines:
        file, _, prediction = line.partition(": ")
        if prediction.startswith(f"{Path(file).parent.name} "):
            num_correct += 1
    assert num_correct >= 17
    assert cli("predict", trained, stripes / "val/down/0.png", "--size", 24).out.count("%") == 3


def test_predict_names_a_bad_file_and_does_the_rest(cli, trained, stripes):
    Path("empty.jpg").touch()
    outcome = cli.attempt("predict", trained, "empty.jpg", stripes / "val/down/0.png")
    assert outcome.status == 2
    assert len(outcome.out.splitlines()) == 1
    assert "empty.jpg" in outcome.err


def test_check_counts_and_names_every_bad_file(cli):
    write_stripes(Path("set"), classes=("[red]a", "b\x1b[2J"), counts=(("train", 4), ("val", 1)))
    assert "Every file can be read" in cli("check", "set").out
    Path("set/train/[red]a/empty.jpg").touch()
    Path("set/val/[red]a/half.png").write_bytes(Path("set/val/[red]a/0.png").read_bytes()[:300])
    outcome = cli.attempt("check", "set")
    assert outcome.status == 1
    assert "train: 8 images, 2 classes, all 16x16" in outcome.out
    assert "[red]a/empty.jpg" in outcome.out
    assert "half.png" in outcome.out
    assert "\x1b[2J" not in outcome.out


def test_check_reads_a_test_split_beside_the_validation_split(cli):
    write_stripes(Path("set"), counts=(("train", 2), ("val", 2), ("test", 2)))
    assert "Every file can be read, in train, val, test." in cli("check", "set").out
    Path("set/test/down/junk.jpg").write_text("junk")
    outcome = cli.attempt("check", "set")
    assert outcome.status == 1
    assert "junk.jpg" in outcome.out

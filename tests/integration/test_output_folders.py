"""Every command locks its output, refuses files that it did not write, and replaces nothing that appears meanwhile."""

import re
from pathlib import Path

import pytest

from tests.support.builders import TINY_FLAGS, slow
from tests.support.mishaps import contents, during_the_first, killed_at
from vitpe.models.vit import ViT

# For each command, a file that it writes at its end.
FINAL_FILES = {
    "train": Path("out/results.json"),
    "finetune": Path("out/report.html"),
    "eval": Path("out/results.json"),
    "export": Path("out/config.json"),
    "adapt": Path("out/model.safetensors"),
    "compare": Path("out/comparison.json"),
    "predict": Path("out.csv"),
}


@pytest.fixture
def commands(trained, stripes):
    """Return a quick form of each command that writes its entry in FINAL_FILES, by name."""
    Path("study.yaml").write_text("seeds: [0]\nvariants: {a: {}}")
    training_flags = [*TINY_FLAGS, "--data.dataset", stripes, "--trainer.max_steps", 1]
    return {
        "train": ["train", *training_flags, "--out", "out"],
        "finetune": ["finetune", trained, "--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--out", "out"],
        "eval": ["eval", trained, "--sizes", 16, "--methods", "timm", "--out", "out"],
        "export": ["export", trained, "--out", "out"],
        "adapt": ["adapt", trained, "--size", 8, "--steps", 1, "--out", "out"],
        "compare": ["compare", "--config", "study.yaml", *training_flags, "--out", "out"],
        "predict": ["predict", trained, stripes / "val", "--out", "out.csv"],
    }


def while_the_model_first_runs(action):
    return during_the_first(ViT, "embed", action)


@pytest.mark.usefixtures("no_wait_for_locks")
@pytest.mark.parametrize("name", FINAL_FILES)
def test_of_two_commands_with_one_output_the_second_is_refused(cli, commands, name):
    refusals = []
    with while_the_model_first_runs(lambda: refusals.append(cli.refusal(*commands[name]))):
        cli(*commands[name])
    assert "Another job is writing" in refusals[0]
    assert FINAL_FILES[name].is_file()
    assert list(Path().rglob(".*lock")) == []


@pytest.mark.parametrize("name", ["train", "eval", "export", "adapt", slow("compare"), "predict"])
def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_work(cli, commands, name):
    path = FINAL_FILES[name]
    with while_the_model_first_runs(lambda: path.write_text("mine")):
        message = cli.refusal(*commands[name])
    assert path.read_text() == "mine"
    written_instead = re.search(r"The job wrote (\S+) instead\.\n", message)[1]
    assert Path(written_instead).exists()


def test_a_file_that_appears_before_a_fine_tune_trains_is_kept(cli, commands):
    path = FINAL_FILES["finetune"]
    # A fine-tune first runs the model to score its starting weights, and so has no work to lose.
    with while_the_model_first_runs(lambda: path.write_text("mine")):
        assert "already holds report.html" in cli.refusal(*commands["finetune"])
    assert contents("out") == {path: b"mine"}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("adapt", "adaptation/best.ckpt"),
        ("adapt", "adaptation/report.html"),
        ("adapt", "adaptation/metrics.csv"),
        ("compare", "comparison.json"),
        ("compare", "a/variant.yaml"),
        ("export", "adaptation/plan.json"),
    ],
)
def test_a_file_that_the_command_did_not_write_is_refused(cli, commands, name, file):
    path = Path("out", file)
    path.parent.mkdir(parents=True)
    path.write_bytes(b'{"mine": 1}')
    assert "already holds" in cli.refusal(*commands[name])
    assert contents("out") == {path: b'{"mine": 1}'}


def test_a_command_that_fails_leaves_no_folder(cli):
    cli.refusal("eval", "nothing", "--out", "deep/out")
    assert not Path("deep").exists()


def test_a_resumed_adapt_does_not_replace_another_model(cli, commands, trained):
    with killed_at(5):
        cli(*commands["adapt"])
    cli("export", trained, "--out", "other")
    for path in Path("other").iterdir():
        path.rename(Path("out", path.name))
    other_weights = Path("out/model.safetensors").read_bytes()
    assert "not this job's" in cli.refusal("adapt", "--resume", "out")
    assert Path("out/model.safetensors").read_bytes() == other_weights

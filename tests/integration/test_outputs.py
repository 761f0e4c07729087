"""Every command locks its output, refuses what is not its own, and replaces nothing that appears meanwhile."""

from pathlib import Path

import pytest

from tests.support.builders import TINY_FLAGS, read_adaptation
from tests.support.mishaps import during_the_first, killed_at, suggested
from vitpe.models.vit import ViT

# For each command: its output, and a file that it writes last.
OUTPUTS = {
    "train": ("out", "out/results.json"),
    "finetune": ("out", "out/report.html"),
    "eval": ("out", "out/results.json"),
    "export": ("out", "out/config.json"),
    "adapt": ("out", "out/model.safetensors"),
    "compare": ("out", "out/comparison.json"),
    "predict": ("out.csv", "out.csv"),
}


@pytest.fixture
def command(trained, stripes):
    Path("study.yaml").write_text("seeds: [0]\nvariants: {a: {}}")
    training = (*TINY_FLAGS, "--data.dataset", stripes, "--trainer.max_steps", 1)
    arguments = {
        "train": training,
        "finetune": (trained, "--trainer.max_steps", 1, "--sweep.sizes", "[16]"),
        "eval": (trained, "--sizes", 16, "--methods", "timm"),
        "export": (trained,),
        "adapt": (trained, "--size", 8, "--steps", 1),
        "compare": ("--config", "study.yaml", *training),
        "predict": (trained, stripes / "val"),
    }
    return lambda name: (name, *arguments[name], "--out", OUTPUTS[name][0])


@pytest.mark.parametrize("name", OUTPUTS)
def test_of_two_commands_with_one_output_the_second_is_refused(cli, command, monkeypatch, name):
    monkeypatch.setattr("vitpe.utils.run_folder._ORPHAN_SECONDS", 0)
    refusals = []
    with during_the_first(ViT, "embed", lambda: refusals.append(cli.refusal(*command(name)))):
        cli(*command(name))
    assert "Another job is writing" in refusals[0]
    assert Path(OUTPUTS[name][1]).is_file() and not list(Path().rglob(".*lock"))


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_file_that_appears_meanwhile_is_kept_and_so_is_the_work(cli, command, name):
    path = Path(OUTPUTS[name][1])
    with during_the_first(ViT, "embed", lambda: path.write_text("mine")):
        message = cli.refusal(*command(name))
    assert path.read_text() == "mine"
    if name != "finetune":  # It first runs the model before it trains, and so has no work to lose.
        assert Path(message.rpartition("The job wrote ")[2].removesuffix(" instead.\n")).exists()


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
def test_a_file_that_is_not_the_commands_own_is_refused(cli, command, name, file):
    path = Path("out", file)
    path.parent.mkdir(parents=True)
    path.write_text('{"mine": 1}')
    assert "already holds" in cli.refusal(*command(name))
    assert [found for found in Path("out").rglob("*") if found.is_file()] == [path]
    assert path.read_text() == '{"mine": 1}'


def test_a_command_that_fails_leaves_no_folder(cli):
    cli.refusal("eval", "nothing", "--out", "deep/out")
    assert not Path("deep").exists()


def test_ctrl_c_while_adapt_exports_names_the_command_that_goes_on(cli, command, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("vitpe.adaptation.adapt.write_export", interrupt)
        outcome = cli.attempt(*command("adapt"))
    assert outcome.status == 130
    Path("out/adaptation/last.ckpt").write_bytes(b"damaged")
    cli(*suggested(outcome.err))
    assert read_adaptation("out")["finished"]


def test_a_resumed_adapt_does_not_replace_another_model(cli, command, trained):
    with killed_at(5):
        cli(*command("adapt"))
    cli("export", trained, "--out", "other")
    for path in Path("other").iterdir():
        path.rename(Path("out", path.name))
    assert "not this job's" in cli.refusal("adapt", "--resume", "out")

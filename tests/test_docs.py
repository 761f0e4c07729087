import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import vitpe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_python_examples_run(cli):
    cli(
        "train",
        "--config",
        "quickstart.yaml",
        "--trainer.max_steps",
        1,
        "--data.limit_val",
        10,
        "--sweep.sizes",
        "[28]",
    )
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/position.md").read_text(), re.DOTALL):
        exec(example, names)
    assert names["longer"].max_len == 2048
    assert (names["logits"].shape, names["wide"].shape) == ((1, 10), (1, 385, 64))


def test_the_python_guide_runs():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL):
        exec(example, names)
    assert names["results"].native.top1 > 20 and names["tuned"].model.size == (20, 20)


def test_the_example_scripts_run(stripes, trained, capsys):
    def run(name, *arguments):
        runpy.run_path(str(ROOT / "examples" / name))["main"](*map(str, arguments))
        return capsys.readouterr().out

    assert "images of 'val'" in run("train_from_scratch.py", stripes, 1)
    assert "(3, 8, 8)" in run("finetune_and_shrink.py", stripes, trained, 16, 0.02)
    run("own_loop.py", stripes / "train", 1)
    assert vitpe.load("focal").classes == ("across", "down", "plain")
    assert len(list((ROOT / "examples").glob("*.py"))) == 5


def test_the_lightning_cli_example_trains_and_its_checkpoint_opens_alone(stripes, trained, monkeypatch):
    monkeypatch.setattr("sys.argv", ["lightning_cli.py"])
    main = runpy.run_path(str(ROOT / "examples/lightning_cli.py"))["main"]
    source = shutil.copytree(trained, "source")
    flags = ["--data.dataset", str(stripes), "--model.model.name", source, "--model.model.size", "24"]
    main(["fit", "--config", str(ROOT / "examples/lightning_cli.yaml"), *flags, "--trainer.max_epochs", "1"])
    (checkpoint,) = Path().glob("lightning_logs/*/checkpoints/*.ckpt")
    main(["test", "--config", str(checkpoint.parents[1] / "config.yaml"), "--ckpt_path", str(checkpoint)])

    shutil.rmtree(source)
    module = vitpe.Classifier.load_from_checkpoint(checkpoint)
    assert (module.hparams.layer_decay, module.model.size) == (0.75, (24, 24))
    assert vitpe.load(checkpoint).classes == module.model.classes == ("across", "down", "plain")


@pytest.mark.parametrize(
    ("script", "name"), [("config_reference.py", "config.md"), ("python_reference.py", "reference.md")]
)
def test_the_references_are_current(script, name):
    page = runpy.run_path(str(ROOT / "scripts" / script))["page"]()
    assert page == (ROOT / "docs" / name).read_text(), f"Run: python scripts/{script}"


def test_the_readmes_examples_run_in_small_form(cli, trained, stripes):
    readme = (ROOT / "README.md").read_text()
    shutil.copytree(stripes, "photos")
    shutil.copy(stripes / "val/down/0.png", "cat.jpg")
    # A folder of the same name stands in for each model on the Hub.
    for name in set(re.findall(r"^vitpe \w+ ((?!runs/)[\w-]+/[\w-]+)", readme, re.MULTILINE)):
        cli("export", trained, "--out", name)
    few = ["--data.limit_val", 6]
    brief = [*few, "--data.limit_train", 6, "--trainer.max_steps", 1, "--sweep.sizes", "[16]"]
    small = {
        "train": [*brief, "--data.dataset", stripes],
        "finetune": [*brief, "--method", "timm"],
        "eval": few,
        "adapt": ["--steps", 1, "--size", 8],
    }

    lines = re.findall(r"^(scripts/quickstart|python train\.py .*|vitpe \w+ .*)", readme, re.MULTILINE)
    for line in lines:
        line = line.replace("scripts/quickstart", "vitpe train --config quickstart.yaml")
        _, command, *flags = shlex.split(line.replace("python train.py", "vitpe train"), comments=True)
        cli(command, *flags, *small.get(command, []))
    names = {}
    in_timm, in_lightning = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(in_lightning.replace("112", "24").replace("56", "12"), {})
    assert Path("photos24/config.json").exists()
    exec(in_timm, names)
    assert len(lines) >= 8 and names["model"](torch.zeros(1, 3, 48, 48)).shape == (1, 3)

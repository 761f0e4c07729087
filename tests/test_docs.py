"""The docs are current, and their examples run. scripts/check builds the site, which checks the pages' links."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import write_reference
import yaml
from PIL import Image

import vitpe
from tests.support.builders import tiny_vit, write_stripes
from vitpe.cli.main import COMMANDS
from vitpe.data.readers import named

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NAVIGATION = yaml.dump(yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"])
PAGES = [ROOT / "README.md", *(ROOT / "docs" / name for name in re.findall(r"[\w/-]+\.md", NAVIGATION))]
CODE_BLOCK = re.compile(r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```$', re.DOTALL | re.MULTILINE)

# These install, serve or run the tests themselves, or have tests of their own.
NOT_RUN = ("pip install ", "python -m venv ", "source ", "scripts/check", "mkdocs serve")
NOT_RUN += ("python scripts/write_reference.py", "python scripts/gpu_bundle.py", "scripts/gpu_check")
# Only an example's length is changed: by flags that are added, and by numbers that are replaced.
FEW_STEPS = ["--trainer.max_steps", "2", "--data.limit_val", "24"]
SHORTENING_FLAGS = {
    "train": FEW_STEPS,
    "compare": FEW_STEPS,
    "adapt": ["--steps", "2"],
    "benchmark_loader.py": ["--rounds", "1", "--images", "64"],
}
SHORTER_NUMBERS = {
    "max_epochs=3": "max_epochs=1",
    "minutes=2": "steps=2",
    "10000": "140",
    "4400": "130",
    "2500": "120",
    "1000": "100",
}
CLASSES = ("1", "2", "3")


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_links_from_outside_the_site_lead_somewhere(name):
    for path, anchor in re.findall(r"]\(([^)#:]+)(?:#([^)]+))?\)", (ROOT / name).read_text()):
        assert (ROOT / path).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (ROOT / path).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_is_current():
    for path, page in write_reference.pages().items():
        assert page == path.read_text(), "Run: python scripts/write_reference.py"


def test_the_reference_has_every_command_and_every_key_of_a_checkpoint(trained):
    assert {build_parser().command for build_parser in write_reference.PARSERS} == set(COMMANDS)
    formats = write_reference.formats_page()
    metadata = torch.load(trained / "last.ckpt", weights_only=True)["vitpe"]
    assert [key for key in metadata if f"`{key}`" not in formats] == []


def test_the_version_is_the_changelogs_latest():
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == PROJECT["version"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_block_names_its_language_and_every_extra_exists(page):
    text = page.read_text()
    assert {language for language, _, _ in CODE_BLOCK.findall(text)} <= {"bash", "python", "yaml", "text"}
    for extras in re.findall(r'pip install "\.\[(.*?)\]"', text):
        assert set(extras.split(",")) <= set(PROJECT["optional-dependencies"])
    assert "vitpe[" not in text


@pytest.mark.slow
def test_every_example_runs_as_written_and_in_order(cli, monkeypatch):
    """All pages share one folder, as a reader's would. The Python examples of a page share their names."""
    create_stand_ins(monkeypatch)
    commands_run = set()
    for page in PAGES:
        names = {}
        for language, title, code in CODE_BLOCK.findall(page.read_text()):
            for number, shorter in SHORTER_NUMBERS.items():
                code = code.replace(number, shorter)
            if language == "yaml":
                Path(title).write_text(code)
            elif language == "python":
                exec(compile(code, page.name, "exec"), names)
            elif language == "bash":
                for line in code.replace("\\\n", " ").splitlines():
                    commands_run.add(run_line(line, cli, monkeypatch))
    assert commands_run >= set(COMMANDS)


def run_line(line, cli, monkeypatch):
    """Run a line of shell, in this process where that is possible, and return the name of what it ran."""
    if line.startswith(NOT_RUN):
        return None
    line = line.replace("scripts/quickstart", "vitpe train --config quickstart.yaml")
    line = line.replace("python train.py", "vitpe train")
    program, *arguments = shlex.split(line, comments=True)
    if program not in ("vitpe", "python"):
        subprocess.run(line, shell=True, check=True)
        return program

    name = Path(arguments[0]).name
    if "--resume" not in arguments:
        arguments += SHORTENING_FLAGS.get(name, [])
    if program == "python":
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    elif "--trainer.devices" in arguments:
        subprocess.run([sys.executable, "-m", "vitpe", *arguments], check=True)
    else:
        cli(*arguments)
    return name


def create_stand_ins(monkeypatch):
    """Put tiny models and data sets where the examples look for the published ones."""
    tiny = {"size": (224, 224), "patch_size": 16, "classes": CLASSES}
    # A folder of the same name comes before a model on the Hub.
    vitpe.export(tiny_vit(**tiny), "google/vit-base-patch16-224")
    vitpe.export(
        tiny_vit(**tiny, embed_dim=192, depth=1, mlp_ratio=0.25), "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    )
    vitpe.export(tiny_vit(**tiny | {"patch_size": 14, "classes": ()}), "facebook/dinov2-small")

    # One set of images is cut into the others, so that none has an image of another.
    counts = [("train", 32), ("valid", 16), ("test", 2), ("imagenet-50k", 20), ("imagenet-val", 8), ("unlabelled", 20)]
    images = write_stripes(Path("published/flowers").absolute(), CLASSES, counts, side=48)
    for name in ("imagenet-50k", "imagenet-val", "unlabelled"):
        (images / name).rename(name)
    Image.open(images / "test/1/0.png").save(images / "test/1/image_06743.jpg")
    monkeypatch.setattr(named, "_download_and_extract", lambda *_: images)
    for split in ("train", "test"):
        write_street_scenes(Path("CamVid"), split, sorted(images.glob("train/*/*.png"))[:60])

    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Add flowers"], ["tag", "982f44cc"]):
        subprocess.run(["git", "-C", images.parent, *arguments], check=True, capture_output=True)
    monkeypatch.setenv("GIT_CONFIG_COUNT", "1")
    monkeypatch.setenv("GIT_CONFIG_KEY_0", f"url.{images.parent}.insteadOf")
    monkeypatch.setenv("GIT_CONFIG_VALUE_0", "https://github.com/udacity/aipnd-project")


def write_street_scenes(root, split, files):
    """Write images and masks in CamVid's layout. A pixel's class is its brightness."""
    for folder in (split, f"{split}annot"):
        (root / folder).mkdir(parents=True)
    for index, file in enumerate(files):
        shutil.copy(file, root / split / f"{index}.png")
        Image.open(file).convert("L").point(lambda level: level // 24).save(root / f"{split}annot" / f"{index}.png")

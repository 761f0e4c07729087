"""What people share holds no path of theirs, and on their own machine a model still finds its data."""

import hashlib
import shutil
from pathlib import Path

import pytest

import vitpe
from tests.support.builders import TINY_FLAGS, create_tiny, own_trainer, read_csv
from vitpe.utils.private_paths import PrivatePaths, remember, with_paths, with_tokens

BRIEF = ("--trainer.max_steps", 1, "--sweep.sizes", "[16]")


@pytest.fixture
def home(stripes):
    folder = Path("patients of dr who").absolute()
    shutil.copytree(stripes, folder / "photos")
    (folder / "photos/val/down/broken.png").write_text("not an image")
    (folder / "photos/val/loose.png").write_bytes((stripes / "val/down/0.png").read_bytes())
    return folder


def test_no_shared_file_holds_a_path(cli, home):
    data = ("--data.dataset", home / "photos", "--data.cache", home / "cache")
    cli("train", *TINY_FLAGS, *data, *BRIEF, "--out", home / "out/run")
    run = home / "out/run"
    cli("finetune", run, *BRIEF, "--out", home / "out/tuned")
    cli("eval", run, run / "last.ckpt", "--sizes", 8, 16, "--out", home / "out/report")
    cli("adapt", run, "--size", 8, "--steps", 1, "--out", home / "out/small")
    cli("export", home / "out/tuned", "--score_on", home / "photos", "--out", home / "out/exported")
    cli("inspect", run, "--out", home / "out/table")
    images = (home / "photos", Path(shutil.copytree(home / "photos/val/plain", "plain")).absolute())
    cli.attempt("predict", run, *images, "--out", home / "out/a.csv", "--embeddings", home / "out/a.npz")
    Path("study.yaml").write_text(f"seeds: [0]\nvariants: {{a: {{source: '{run}'}}}}")
    cli("compare", "--config", "study.yaml", *BRIEF, "--out", home / "out/study")
    (trainer := own_trainer()).fit(vitpe.Classifier(create_tiny()), vitpe.ImageDataModule(home / "photos"))
    trainer.save_checkpoint(home / "out/own.ckpt")

    shared = [path for path in (home / "out").rglob("*") if path.is_file() and path.suffix != ".yaml"]
    spellings = (b"dr who", "dr who".encode("utf-32-le"))
    assert len(shared) > 40
    assert [path for path in shared if any(spelling in path.read_bytes() for spelling in spellings)] == []
    for table in (run / "predictions.csv", home / "out/a.csv"):
        assert all((home / row["file"]).is_file() or Path(row["file"]).is_file() for row in read_csv(table))


def test_a_run_folder_finds_its_data_through_its_config_alone(cli, train, home, monkeypatch):
    train("--data.dataset", home / "photos")
    shutil.copy("run/last.ckpt", "alone.ckpt")
    cli("eval", "alone.ckpt", "--sizes", 16)
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("another user").absolute()))
    cli("eval", "run", "--sizes", 16)
    cli("train", "--resume", "run")
    assert "--data.dataset" in cli.refusal("eval", "alone.ckpt")


def test_a_token_cannot_be_matched_to_a_guessed_path_and_one_of_format_1_still_opens():
    path = "/home/ann/photos"
    tokens = with_tokens({"dataset": path})
    assert hashlib.sha256(path.encode()).hexdigest()[:16] not in tokens["dataset"]
    assert with_paths(tokens) == {"dataset": path}
    assert with_paths({"dataset": f"private:{remember(path.encode())}:photos"}) == {"dataset": path}


@pytest.mark.parametrize(
    ("private", "text", "shown"),
    [
        ("/home/ann/photos", "Read /home/ann/photos/a.csv and /home/ann/b.txt", "Read photos/a.csv and b.txt"),
        ("/data", "/data/cat/data/1.jpg", "data/cat/data/1.jpg"),
        ("/home/ann/runs/a/best.ckpt", "vitpe eval '/home/ann/runs/a/best.ckpt'", "vitpe eval 'a/best.ckpt'"),
        ("photos", "photos/cat/1.jpg", "photos/cat/1.jpg"),
    ],
)
def test_only_the_end_of_a_path_is_kept(private, text, shown):
    assert PrivatePaths([private]).hide(text) == shown

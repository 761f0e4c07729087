"""What people share holds no path of theirs, and on their own machine a model still finds its data."""

import hashlib
import shutil
from pathlib import Path

import pytest

import vitpe
from tests.support.builders import TINY_FLAGS, create_tiny, own_trainer, read_csv
from vitpe.utils.private_paths import PathRedactor, paths_to_tokens, save_to_user_cache, tokens_to_paths

ONE_STEP = ("--trainer.max_steps", 1, "--sweep.sizes", "[16]")


@pytest.fixture
def home(stripes):
    folder = Path("patients of dr who").absolute()
    shutil.copytree(stripes, folder / "photos")
    (folder / "photos/val/down/broken.png").write_text("not an image")
    (folder / "photos/val/loose.png").write_bytes((stripes / "val/down/0.png").read_bytes())
    return folder


def assert_no_private_path(files):
    # NumPy stores text as UTF-32.
    for encoding in ("utf-8", "utf-32-le"):
        assert [path for path in files if "dr who".encode(encoding) in path.read_bytes()] == []


def shared_files(folder):
    """A run's config.yaml is the one file that keeps its paths."""
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".yaml"]


def test_no_shared_file_of_a_run_holds_a_path(train, home):
    train("--data.dataset", home / "photos", "--data.cache", home / "cache", *ONE_STEP, out=home / "run")
    files = shared_files(home / "run")
    assert {"last.ckpt", "results.json", "report.html", "predictions.csv"} <= {path.name for path in files}
    assert_no_private_path(files)


@pytest.mark.slow
def test_no_shared_file_of_any_command_holds_a_path(cli, home):
    photos = home / "photos"
    out = home / "out"
    run = out / "run"
    cli("train", *TINY_FLAGS, "--data.dataset", photos, "--data.cache", home / "cache", *ONE_STEP, "--out", run)
    cli("finetune", run, *ONE_STEP, "--out", out / "tuned")
    cli("eval", run, run / "last.ckpt", "--sizes", 8, 16, "--out", out / "report")
    cli("adapt", run, "--size", 8, "--steps", 1, "--out", out / "small")
    cli("export", out / "tuned", "--score_on", photos, "--out", out / "exported")
    cli("inspect", run, "--out", out / "table")
    more_photos = Path("plain").absolute()
    shutil.copytree(photos / "val/plain", more_photos)
    cli.attempt("predict", run, photos, more_photos, "--out", out / "a.csv", "--embeddings", out / "a.npz")
    Path("study.yaml").write_text(f"seeds: [0]\nvariants: {{a: {{source: '{run}'}}}}")
    cli("compare", "--config", "study.yaml", *ONE_STEP, "--out", out / "study")
    trainer = own_trainer()
    trainer.fit(vitpe.Classifier(create_tiny()), vitpe.ImageDataModule(photos))
    trainer.save_checkpoint(out / "lightning.ckpt")

    files = shared_files(out)
    assert len(files) > 40
    assert_no_private_path(files)
    for predictions in (run / "predictions.csv", out / "a.csv"):
        for row in read_csv(predictions):
            assert (home / row["file"]).is_file() or Path(row["file"]).is_file()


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
    tokens = paths_to_tokens({"dataset": path})
    assert hashlib.sha256(path.encode()).hexdigest()[:16] not in tokens["dataset"]
    assert tokens_to_paths(tokens) == {"dataset": path}
    unsalted_digest = save_to_user_cache(path.encode())
    assert tokens_to_paths({"dataset": f"private:{unsalted_digest}:photos"}) == {"dataset": path}


@pytest.mark.parametrize(
    ("path", "text", "redacted"),
    [
        ("/home/ann/photos", "Read /home/ann/photos/a.csv and /home/ann/b.txt", "Read photos/a.csv and b.txt"),
        ("/data", "/data/cat/data/1.jpg", "data/cat/data/1.jpg"),
        ("/home/ann/runs/a/best.ckpt", "vitpe eval '/home/ann/runs/a/best.ckpt'", "vitpe eval 'a/best.ckpt'"),
        ("photos", "photos/cat/1.jpg", "photos/cat/1.jpg"),
    ],
)
def test_only_the_end_of_a_path_is_kept(path, text, redacted):
    assert PathRedactor([path]).redact(text) == redacted

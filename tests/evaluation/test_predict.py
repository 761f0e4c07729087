"""`vitpe predict`: its classes and embeddings against stock timm, and the files that it writes."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import timm
import torch
from PIL import Image

import vitpe
from tests.support.builders import TINY_FLAGS, read_csv, tiny_vit, write_stripes
from vitpe.evaluation import predict, prediction_files

# In order of name, they come first, among the good files, and last.
TRUNCATED_FILES = ["!.png", "15 cut.png", "z.png"]
FORMULA_FILE = "=é,1.png"


@pytest.fixture
def photos(stripes):
    """The files of a folder with some truncated ones. Beside it is a file whose name a spreadsheet would run."""
    shutil.copytree(stripes / "val/down", "photos")
    for name in TRUNCATED_FILES:
        Path("photos", name).write_bytes(Path("photos/0.png").read_bytes()[:60])
    shutil.copy("photos/0.png", FORMULA_FILE)
    return sorted(str(path) for path in Path("photos").iterdir())


def to_timm_with_images(model, files):
    stock = vitpe.to_timm(model).requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    return stock, torch.stack([transform(Image.open(file)) for file in files])


@pytest.mark.parametrize("batch_size", [1, 8])
def test_every_file_has_its_row_and_a_bad_one_costs_no_other(cli, trained, photos, monkeypatch, batch_size):
    monkeypatch.setattr(predict, "inference_batch_size", lambda *args: batch_size)
    flags = ("--out", "a.csv", "--embeddings", "a.npz", "--top", 2)
    assert "3 of 24 files" in cli.refusal("predict", trained, FORMULA_FILE, "photos", *flags)
    rows = read_csv("a.csv")
    embeddings = np.load("a.npz")
    bad_rows = [row for row in rows if row["error"] and not row["prediction"]]
    good_rows = [row for row in rows if not row["error"]]
    assert [row["file"] for row in rows] == [f"'{FORMULA_FILE}", *photos]
    assert [Path(row["file"]).name for row in bad_rows] == TRUNCATED_FILES
    assert embeddings["files"].tolist() == [row["file"].lstrip("'") for row in good_rows]

    model = vitpe.load(trained)
    stock, images = to_timm_with_images(model, embeddings["files"])
    expected = stock(images).softmax(1).topk(2)
    classes = [[row["prediction"], row["prediction_2"]] for row in good_rows]
    probabilities = [[float(row["probability"]), float(row["probability_2"])] for row in good_rows]
    assert classes == np.array(model.classes)[expected.indices].tolist()
    assert np.allclose(probabilities, expected.values, atol=1e-5)
    expected_features = stock.forward_head(stock.forward_features(images), pre_logits=True)
    assert np.allclose(embeddings["features"], expected_features, atol=1e-5)


def test_json_lines_keep_names_as_they_are(cli, trained, photos):
    cli.refusal("predict", trained, FORMULA_FILE, "photos/z.png", "--out", "more/a.JSONL")
    good, bad = (json.loads(line) for line in Path("more/a.JSONL").read_text().splitlines())
    assert good["file"] == FORMULA_FILE
    assert good["prediction"] == "down"
    assert len(good["top"]) == 3
    assert good["error"] is None
    assert bad["prediction"] is None
    assert bad["top"] == []
    assert "truncated" in bad["error"].lower()


def test_class_names_stay_text_and_keep_their_order(cli):
    classes = ("1", "10", "2", "<script>", "=1+1")
    write_stripes(Path("set"), classes, counts=(("train", 2), ("val", 1)))
    cli("train", *TINY_FLAGS, "--data.dataset", "set", "--trainer.max_steps", 1, "--out", "run")
    assert vitpe.load("run").spec.classes == classes
    printed = cli("predict", "run", "set/val/1", "--top", 5).out
    assert all(f" {name} " in printed for name in classes)


def test_a_model_with_no_head_gives_each_patch_its_embedding(cli, stripes):
    vitpe.export(tiny_vit(classes=(), reg_tokens=2), "features")
    assert "--embeddings" in cli.refusal("predict", "features", stripes / "val/down")
    cli("predict", "features", stripes / "val/down", "--size", "16x24", "--embeddings", "a.npz", "--per_patch")
    embeddings = np.load("a.npz")
    files = [stripes / "val" / file for file in embeddings["files"]]
    stock, images = to_timm_with_images(vitpe.load("features", size="16x24"), files)
    (expected,) = stock.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    assert np.allclose(embeddings["features"], expected.permute(0, 2, 3, 1), atol=1e-5)


def test_with_no_readable_file_the_embeddings_are_empty(cli, trained, photos):
    assert "1 of 1 files" in cli.refusal("predict", trained, "photos/z.png", "--embeddings", "a.npz")
    embeddings = np.load("a.npz")
    assert embeddings["files"].shape == (0,)
    assert embeddings["features"].shape == (0, 32)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux counts mapped pages")
def test_writing_the_embeddings_does_not_keep_them_in_memory(monkeypatch):
    megabyte = np.ones(2**18, np.float32)
    process = psutil.Process()
    growth = []
    original_savez = np.savez

    def measured_savez(*args, **kwargs):
        before = process.memory_info().rss
        original_savez(*args, **kwargs)
        growth.append(process.memory_info().rss - before)

    monkeypatch.setattr(np, "savez", measured_savez)
    with prediction_files._embeddings_writer(Path("a.npz"), megabyte.shape) as write:
        for index in range(128):
            write(predict.Prediction(f"{index}.png", embedding=megabyte))
    assert Path("a.npz").stat().st_size > 128 * 2**20
    assert growth[0] < 64 * 2**20
    Path("a.npz").unlink()


def test_ctrl_c_keeps_what_was_done(cli, trained, stripes, monkeypatch):
    num_calls = 0
    original_infer = predict.infer

    def interrupt_in_the_third_batch(*args):
        nonlocal num_calls
        num_calls += 1
        # The first call only finds the shape of an embedding.
        if num_calls > 3:
            raise KeyboardInterrupt
        return original_infer(*args)

    monkeypatch.setattr(predict, "inference_batch_size", lambda *args: 4)
    monkeypatch.setattr(predict, "infer", interrupt_in_the_third_batch)
    outcome = cli.attempt("predict", trained, stripes / "val", "--out", "a.csv", "--embeddings", "a.npz")
    assert outcome.status == 130
    assert "the first 8 of 60" in outcome.out
    assert len(read_csv("a.csv")) == 8
    assert len(np.load("a.npz")["features"]) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--out", "a.csv"), "there already"),
        (("--out", "a.txt"), ".csv or .jsonl"),
        (("--embeddings", "a.npy"), ".npz"),
        (("--per_patch",), "Add --embeddings"),
        (("--embeddings", "a.npz"), "GB free"),
    ],
)
def test_mistaken_outputs_are_refused_and_nothing_is_written(cli, trained, stripes, monkeypatch, flags, message):
    Path("a.csv").write_text("mine")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    assert message in cli.refusal("predict", trained, stripes, *flags)
    assert [path.name for path in Path().iterdir()] == ["a.csv"]
    assert Path("a.csv").read_text() == "mine"

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import vitpe
from tests.support.builders import read_csv, tiny_vit
from vitpe.evaluation import predict


@pytest.fixture
def photos(stripes):
    """Bad files first, among the others and last, and a name that a spreadsheet would run."""
    shutil.copytree(stripes / "val/down", "photos")
    for name in ("!.png", "15 cut.png", "z.png"):
        Path("photos", name).write_bytes(Path("photos/0.png").read_bytes()[:60])
    shutil.copy("photos/0.png", "=é,1.png")
    return sorted(str(path) for path in Path("photos").iterdir())


def in_stock_timm(model, files):
    stock = vitpe.to_timm(model)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    return stock.requires_grad_(False), torch.stack([transform(Image.open(file)) for file in files])


@pytest.mark.parametrize("per_pass", [1, 8])
def test_every_file_has_its_row_and_a_bad_one_costs_no_other(cli, trained, photos, monkeypatch, per_pass):
    monkeypatch.setattr(predict, "images_per_pass", lambda *_: per_pass)
    files = ("--out", "a.csv", "--embeddings", "a.npz", "--top", 2)
    assert "3 of 24 files" in cli.refusal("predict", trained, "=é,1.png", "photos", *files)
    rows, stored = read_csv("a.csv"), np.load("a.npz")
    assert [row["file"] for row in rows] == ["'=é,1.png", *photos]
    assert [Path(row["file"]).name for row in rows if row["error"] and not row["prediction"]] == [
        "!.png",
        "15 cut.png",
        "z.png",
    ]
    good = [row for row in rows if not row["error"]]
    assert stored["files"].tolist() == [row["file"].lstrip("'") for row in good]

    stock, images = in_stock_timm(model := vitpe.load(trained), stored["files"])
    best = stock(images).softmax(1).topk(2)
    assert [[row["prediction"], row["prediction_2"]] for row in good] == np.array(model.classes)[best.indices].tolist()
    assert np.allclose(
        [[float(row["probability"]), float(row["probability_2"])] for row in good], best.values, atol=1e-5
    )
    assert np.allclose(
        stored["features"], stock.forward_head(stock.forward_features(images), pre_logits=True), atol=1e-5
    )


def test_json_lines_keep_names_as_they_are(cli, trained, photos):
    cli.refusal("predict", trained, "=é,1.png", "photos/z.png", "--out", "more/a.JSONL")
    good, bad = map(json.loads, Path("more/a.JSONL").read_text().splitlines())
    assert (good["file"], good["prediction"], len(good["top"]), good["error"]) == ("=é,1.png", "down", 3, None)
    assert (bad["prediction"], bad["top"]) == (None, []) and "truncated" in bad["error"].lower()


def test_a_model_with_no_head_gives_each_patch_its_embedding(cli, stripes):
    vitpe.export(tiny_vit(classes=(), reg_tokens=2), "features")
    assert "--embeddings" in cli.refusal("predict", "features", stripes / "val/down")
    cli("predict", "features", stripes / "val/down", "--size", "16x24", "--embeddings", "a.npz", "--per_patch")
    stored = np.load("a.npz")
    stock, images = in_stock_timm(
        vitpe.load("features", size="16x24"), [stripes / "val" / file for file in stored["files"]]
    )
    (expected,) = stock.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    assert np.allclose(stored["features"], expected.permute(0, 2, 3, 1), atol=1e-5)


def test_ctrl_c_keeps_what_was_done(cli, trained, stripes, monkeypatch):
    calls, infer = [], predict.infer

    def interrupted(*given):
        if len(calls) == 3:
            raise KeyboardInterrupt
        return calls.append(None) or infer(*given)

    monkeypatch.setattr(predict, "images_per_pass", lambda *_: 4)
    monkeypatch.setattr(predict, "infer", interrupted)
    outcome = cli.attempt("predict", trained, stripes / "val", "--out", "a.csv", "--embeddings", "a.npz")
    assert outcome.status == 130 and "the first 8 of 60" in outcome.out
    assert len(read_csv("a.csv")) == len(np.load("a.npz")["features"]) == 8


def test_mistaken_outputs_are_refused_before_any_work(cli, trained, stripes, monkeypatch):
    Path("a.csv").write_text("mine")
    for flags, words in (
        (("--out", "a.csv"), "there already"),
        (("--out", "a.txt"), ".csv or .jsonl"),
        (("--embeddings", "a.npy"), ".npz"),
        (("--per_patch",), "Add --embeddings"),
    ):
        assert words in cli.refusal("predict", trained, stripes, *flags)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: type("Usage", (), {"free": 100}))
    assert "GB free" in cli.refusal("predict", trained, stripes, "--embeddings", "a.npz")
    assert [path.name for path in Path().iterdir()] == ["a.csv"] and Path("a.csv").read_text() == "mine"

"""Several labels for an image, and classes of unequal size. scikit-learn is the oracle."""

import shutil
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from sklearn.utils.class_weight import compute_class_weight

import vitpe
from tests.support.builders import column, create_tiny, own_trainer, read_results, shake
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset
from vitpe.evaluation.intervals import jackknife
from vitpe.evaluation.metrics import PerImageScores, mean_average_precision

COLOURS = ("red", "green", "blue")


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Each channel that is bright is a label. Gives the folder and the table of 0 and 1."""
    root, rng = tmp_path_factory.mktemp("tinted"), np.random.default_rng(0)
    ticks = pd.DataFrame(rng.random((160, 3)) < (0.5, 0.3, 0.2), columns=COLOURS).astype(int)
    for at, row in enumerate(ticks.to_numpy()):
        Image.fromarray(
            (100 + 25 * row + rng.normal(0, 12, 3) + rng.normal(0, 20, (16, 16, 3))).clip(0, 255).astype(np.uint8)
        ).save(root / f"{at:03}.png")
    ticks.assign(file=[f"{at:03}.png" for at in ticks.index]).to_csv(root / "labels.csv", index=False)
    return root, ticks


def everything(loader):
    return [torch.cat(part) for part in zip(*loader, strict=True)]


@pytest.mark.parametrize("form", ["ticks", "spaces", "lists", "json", "rows", "arrow"])
def test_every_way_to_write_several_labels_gives_the_same(tinted, form):
    root, ticks = tinted
    shutil.copytree(root, "set")
    table, keys, dataset = Path("set/labels.csv"), {}, "set"
    rows = pd.DataFrame(
        {
            "file": [f"{at:03}.png" for at in ticks.index],
            "tags": [list(row.index[row > 0]) for _, row in ticks.iterrows()],
        }
    )
    if form == "spaces":
        rows.assign(tags=rows.tags.str.join(" ")).replace({"tags": {"": "red"}}).to_csv(table, index=False)
        with pytest.raises(ValueError, match="label_separator ' '"):
            read_dataset(DataConfig(dataset="set"))
        rows.assign(tags=rows.tags.str.join(" ")).to_csv(table, index=False)
        keys = {"label_separator": " "}
    elif form in ("lists", "rows"):
        (rows if form == "lists" else rows.explode("tags")).to_csv(table, index=False)
        keys = {"multi_label": True} if form == "rows" else {}
    elif form == "json":
        table.unlink()
        rows.to_json("set/metadata.jsonl", orient="records", lines=True)
    elif form == "arrow":
        features = datasets.Features(
            {"image": datasets.Image(), "tags": datasets.List(datasets.ClassLabel(names=list(COLOURS)))}
        )
        columns = {"image": [f"{root}/{name}" for name in rows.file], "tags": list(rows.tags)}
        datasets.Dataset.from_dict(columns, features).save_to_disk(dataset := "saved")
    splits = read_dataset(DataConfig(dataset=dataset, **keys))
    assert splits.train.labels.tolist() == ticks[list(splits.classes)].astype(bool).to_numpy().tolist()


@given(st.integers(0, 999), st.integers(2, 40))
def test_mean_average_precision_is_scikit_learns_even_with_ties(seed, count):
    rng = np.random.default_rng(seed)
    scores, truth = rng.integers(5, size=(count, 4)) / 2, rng.random((count, 4)) < (0.5, 0.2, 0.9, 0)
    expected = [average_precision_score(truth[:, at], scores[:, at]) for at in range(4) if truth[:, at].any()]
    assert mean_average_precision(scores, truth) == pytest.approx(100 * np.mean(expected or [0]))


def test_the_interval_of_mean_average_precision_covers_it():
    rng = np.random.default_rng(0)

    def draw(count):
        truth = rng.random((count, 3)) < 0.3
        return truth + rng.normal(size=truth.shape), truth

    true, tallies = (
        mean_average_precision(*draw(100_000)),
        [
            PerImageScores([dict(zip(("class_scores", "label"), draw(200), strict=True), index=np.arange(200))])
            for _ in range(200)
        ],
    )
    assert 0.9 <= np.mean([(found := jackknife(*tally.jackknife_map)).low < true < found.high for tally in tallies]) < 1


def test_a_run_learns_several_labels_and_everything_after_it_knows(cli, train, tinted):
    flags = ("--data.dataset", tinted[0], "--data.holdout", 0.3, "--trainer.max_epochs", 6, "--augment.mixup", 0.2)
    assert "Mean average precision" in train(*flags, "--sweep.sizes", "[8,16]").out
    model, data = vitpe.load(vitpe.export("run", "exported")), vitpe.ImageDataModule(tinted[0], 16, holdout=0.3)
    (images, labels), results = everything(data.val_dataloader()), read_results("run")
    logits = model(images).detach()
    expected = 100 * average_precision_score(labels, logits)
    assert results["native"]["map"] == pytest.approx(expected) == pytest.approx(column("run", "val_map")[-1], abs=1e-3)
    assert results["native"]["loss"] == pytest.approx(
        F.binary_cross_entropy_with_logits(logits, labels).item(), rel=1e-4
    )
    assert expected > 70 and "mAP" in results["recommendation"][0] and "mAP" in Path("run/report.html").read_text()
    assert results["rows"][0]["versus_native"]["points"] == pytest.approx(results["rows"][0]["map"] - expected)
    assert own_trainer().test(vitpe.Classifier(model), data, verbose=False)[0]["test_map"] == pytest.approx(expected)
    assert (
        f"{logits[0].sigmoid().max():.1%}"
        in cli(
            "predict", "exported", data.splits.val.images.name(np.random.default_rng(0).permutation(len(labels))[0])
        ).out
    )
    assert vitpe.evaluate("run", sizes=16, methods="timm", knn=True).native.map > 60
    brief = (
        "--trainer.max_steps",
        1,
        "--sweep.sizes",
        "[16]",
        "--data.balance",
        "loss",
        "--data.classes",
        "[red,blue]",
    )
    assert "mAP at 16" in cli("finetune", "run", "--new_head", "true", *brief, "--out", "tuned").out
    assert read_results("tuned")["before"]["map"] > 70


def test_the_module_takes_several_labels_from_any_loader():
    batch = (torch.randn(8, 3, 16, 16), torch.rand(8, 3) < 0.5)
    module, trainer = vitpe.Classifier(shake(create_tiny()), multi_label=True, lr=0), own_trainer()
    trainer.fit(module, torch.utils.data.DataLoader([batch], None), torch.utils.data.DataLoader([batch], None))
    expected = F.binary_cross_entropy_with_logits(module(batch[0]), batch[1].float()).item()
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(expected)
    trainer.save_checkpoint("a.ckpt")
    assert vitpe.load("a.ckpt").spec.multi_label and "val_map" in trainer.callback_metrics


@pytest.fixture
def unequal(stripes):
    shutil.copytree(stripes, "set")
    for path in Path("set").glob("*/[dp]*/*"):
        if int(path.stem) >= (8 if path.parent.name == "down" else 2):
            path.unlink()
    return "set"


def test_sampling_draws_each_class_as_often(unequal):
    loader = vitpe.ImageDataModule(unequal, 4, balance="sample").train_dataloader()
    counts = torch.cat([everything(loader)[1] for _ in range(50)]).bincount()
    assert counts.sum() == 50 * 42 and counts.min() > 0.85 * counts.max()


def test_the_loss_weighs_each_class_the_same(unequal):
    data = vitpe.ImageDataModule(unequal, 16, balance="loss", augment={"flip": 0, "crop_scale": 1, "crop_ratio": 1})
    module, trainer = vitpe.Classifier(shake(create_tiny(), 0.3), lr=0, label_smoothing=0), own_trainer()
    trainer.fit(module, data)
    images, labels = everything(data.train_dataloader())
    weights = torch.tensor(compute_class_weight("balanced", classes=np.arange(3), y=labels.numpy())).float()
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(
        F.cross_entropy(module(images), labels, weights).item(), rel=1e-5
    )


@pytest.mark.parametrize("balance", ["sample", "loss"])
def test_balanced_accuracy_stands_beside_top1(train, unequal, balance):
    printed = train("--data.dataset", unequal, "--data.balance", balance, "--optim.lr", 1e-5).out
    images, labels = everything(vitpe.ImageDataModule(unequal, 16).val_dataloader())
    expected, row = (
        100 * balanced_accuracy_score(labels, vitpe.load("run")(images).argmax(1)),
        read_results("run")["native"],
    )
    assert (
        row["balanced_top1"]
        == pytest.approx(expected)
        == pytest.approx(column("run", "val_balanced_top1")[-1], abs=1e-3)
    )
    assert (
        abs(row["top1"] - expected) > 1
        and f"{expected:.1f}" in printed
        and "Balanced" in Path("run/report.html").read_text()
    )

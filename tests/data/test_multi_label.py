"""Several labels for an image. scikit-learn is the oracle."""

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
from sklearn.metrics import average_precision_score
from torch.utils.data import DataLoader

import vitpe
from tests.support.builders import column, create_tiny, own_trainer, read_results, shake
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset
from vitpe.evaluation.intervals import jackknife
from vitpe.evaluation.metrics import PerImageScores, mean_average_precision

COLORS = ["red", "green", "blue"]


@pytest.fixture(scope="module")
def tinted(tmp_path_factory):
    """Images whose labels are their brighter channels, and labels.csv with a column of 0 and 1 for each."""
    root = tmp_path_factory.mktemp("tinted")
    rng = np.random.default_rng(0)
    multi_hot = (rng.random((160, 3)) < (0.5, 0.3, 0.2)).astype(int)
    files = [f"{index:03}.png" for index in range(len(multi_hot))]
    for file, labels in zip(files, multi_hot, strict=True):
        pixels = 100 + 25 * labels + rng.normal(0, 12, 3) + rng.normal(0, 20, (16, 16, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / file)
    pd.DataFrame(multi_hot, columns=COLORS).assign(file=files).to_csv(root / "labels.csv", index=False)
    return root


# Reading labels


@pytest.fixture
def tag_lists(tinted):
    """Each `file` with a list of its `tags`. The images are copied to the folder "set", with no label file."""
    shutil.copytree(tinted, "set", ignore=shutil.ignore_patterns("labels.csv"))
    rows = pd.read_csv(tinted / "labels.csv").to_dict("records")
    return pd.DataFrame({"file": row["file"], "tags": [color for color in COLORS if row[color]]} for row in rows)


def assert_same_labels(config, tinted):
    splits = read_dataset(config)
    assert sorted(splits.classes) == sorted(COLORS)
    expected = pd.read_csv(tinted / "labels.csv")[list(splits.classes)]
    assert splits.train.labels.tolist() == expected.to_numpy(bool).tolist()


def test_labels_as_columns_of_0_and_1(tinted):
    assert_same_labels(DataConfig(dataset=str(tinted)), tinted)


def test_labels_separated_by_spaces_need_the_separator_to_be_stated(tinted, tag_lists):
    rows = tag_lists.assign(tags=tag_lists.tags.str.join(" "))
    rows.replace({"tags": {"": "red"}}).to_csv("set/labels.csv", index=False)
    with pytest.raises(ValueError, match="label_separator ' '"):
        read_dataset(DataConfig(dataset="set"))

    rows.to_csv("set/labels.csv", index=False)
    assert_same_labels(DataConfig(dataset="set", label_separator=" "), tinted)


def test_labels_as_python_lists_in_a_csv(tinted, tag_lists):
    tag_lists.to_csv("set/labels.csv", index=False)
    assert_same_labels(DataConfig(dataset="set"), tinted)


def test_labels_in_a_row_each(tinted, tag_lists):
    tag_lists.explode("tags").to_csv("set/labels.csv", index=False)
    assert_same_labels(DataConfig(dataset="set", multi_label=True), tinted)


def test_labels_as_json_lists(tinted, tag_lists):
    tag_lists.to_json("set/metadata.jsonl", orient="records", lines=True)
    assert_same_labels(DataConfig(dataset="set"), tinted)


def test_labels_as_lists_in_a_hugging_face_dataset(tinted, tag_lists):
    features = datasets.Features({"image": datasets.Image(), "tags": datasets.List(datasets.ClassLabel(names=COLORS))})
    columns = {"image": [str(tinted / file) for file in tag_lists.file], "tags": list(tag_lists.tags)}
    datasets.Dataset.from_dict(columns, features).save_to_disk("saved")
    assert_same_labels(DataConfig(dataset="saved"), tinted)


# Mean average precision


@given(st.integers(0, 999), st.integers(2, 40))
def test_mean_average_precision_matches_scikit_learns_even_with_ties(seed, num_images):
    rng = np.random.default_rng(seed)
    scores = rng.integers(5, size=(num_images, 4)) / 2
    labels = rng.random((num_images, 4)) < (0.5, 0.2, 0.9, 0)
    present_classes = np.flatnonzero(labels.any(axis=0))
    precisions = [average_precision_score(labels[:, index], scores[:, index]) for index in present_classes]
    expected = 100 * np.mean(precisions) if precisions else 0
    assert mean_average_precision(scores, labels) == pytest.approx(expected)


def test_the_interval_of_mean_average_precision_covers_the_true_value():
    rng = np.random.default_rng(0)

    def draw_scores_and_labels(num_images):
        labels = rng.random((num_images, 3)) < 0.3
        return labels + rng.normal(size=labels.shape), labels

    true_map = mean_average_precision(*draw_scores_and_labels(100_000))
    is_covered = []
    for _ in range(200):
        scores, labels = draw_scores_and_labels(200)
        per_image = PerImageScores([{"class_scores": scores, "label": labels, "index": np.arange(200)}])
        interval = jackknife(*per_image.jackknife_map)
        is_covered.append(interval.low < true_map < interval.high)
    assert 0.9 <= np.mean(is_covered) < 1


# Training


@pytest.fixture
def training_output(train, tinted):
    """What a run on `tinted` prints. Its folder is "run"."""
    flags = ("--data.dataset", tinted, "--data.holdout", 0.3, "--trainer.max_epochs", 6, "--augment.mixup", 0.2)
    return train(*flags, "--sweep.sizes", "[8,16]").out


def test_a_run_learns_several_labels_and_reports_mean_average_precision(training_output, tinted):
    ((images, labels),) = vitpe.ImageDataModule(tinted, size=16, holdout=0.3).val_dataloader()
    logits = vitpe.load("run")(images).detach()
    expected_map = 100 * average_precision_score(labels, logits)
    expected_loss = F.binary_cross_entropy_with_logits(logits, labels).item()
    assert expected_map > 70

    results = read_results("run")
    assert results["native"]["map"] == pytest.approx(expected_map)
    assert results["native"]["loss"] == pytest.approx(expected_loss, rel=1e-4)
    small_row = results["rows"][0]
    assert small_row["versus_native"]["points"] == pytest.approx(small_row["map"] - expected_map)
    assert "mAP" in results["recommendation"][0]
    assert column("run", "val_map")[-1] == pytest.approx(expected_map, abs=1e-3)
    assert "mAP" in Path("run/report.html").read_text()
    assert "Mean average precision" in training_output


@pytest.mark.slow
@pytest.mark.usefixtures("training_output")
def test_every_later_job_knows_that_a_model_has_several_labels(cli, tinted):
    model = vitpe.load(vitpe.export("run", "exported"))
    data = vitpe.ImageDataModule(tinted, size=16, holdout=0.3)
    loader = data.val_dataloader()
    ((images, labels),) = loader
    logits = model(images).detach()
    expected_map = 100 * average_precision_score(labels, logits)
    assert read_results("run")["native"]["map"] == pytest.approx(expected_map)

    (test_metrics,) = own_trainer().test(vitpe.Classifier(model), data, verbose=False)
    assert test_metrics["test_map"] == pytest.approx(expected_map)
    first_file = loader.split.images.name(loader.order[0])
    assert f"{logits[0].sigmoid().max():.1%}" in cli("predict", "exported", first_file).out
    assert vitpe.evaluate("run", sizes=16, methods="timm", knn=True).native.map > 60

    new_head = ("--new_head", "true", "--data.classes", "[red,blue]", "--data.balance", "loss")
    one_step = ("--trainer.max_steps", 1, "--sweep.sizes", "[16]")
    assert "mAP at 16" in cli("finetune", "run", *new_head, *one_step, "--out", "tuned").out
    assert read_results("tuned")["before"]["map"] > 70


def test_the_classifier_takes_several_labels_from_any_loader():
    images = torch.randn(8, 3, 16, 16)
    labels = torch.rand(8, 3) < 0.5
    loader = DataLoader([(images, labels)], batch_size=None)
    module = vitpe.Classifier(shake(create_tiny()), multi_label=True, lr=0)
    trainer = own_trainer()
    trainer.fit(module, loader, loader)

    expected_loss = F.binary_cross_entropy_with_logits(module(images), labels.float()).item()
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(expected_loss)
    assert "val_map" in trainer.callback_metrics
    trainer.save_checkpoint("a.ckpt")
    assert vitpe.load("a.ckpt").spec.multi_label

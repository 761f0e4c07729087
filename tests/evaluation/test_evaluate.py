"""`vitpe.evaluate` and `vitpe eval`: the sweep's numbers against independent oracles, and which images it scores."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
from scipy.spatial import cKDTree
from torchmetrics.functional.classification import multiclass_calibration_error

import vitpe
from tests.support.builders import TINY_FLAGS, read_csv, read_results, save_timm, tiny_timm, write_stripes, write_tree
from vitpe.choices import ALL_METHODS
from vitpe.data import storage
from vitpe.evaluation import sweep
from vitpe.evaluation.metrics import top1_hits


@torch.no_grad()
def run_in_timm(model, folder):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    dataset = torchvision.datasets.ImageFolder(folder, transform)
    images, labels = next(iter(torch.utils.data.DataLoader(dataset, batch_size=len(dataset))))
    return model(images), labels


def find_row(rows, side, method):
    return next(row for row in rows if row["size"] == [side, side] and row["method"] == method)


def test_every_metric_of_a_row_matches_stock_timm(cli, trained, stripes):
    cli("eval", trained, "--sizes", 8, "12x24", "--methods", "timm", "nearest", "--out", "report")
    results = read_results("report")
    model = vitpe.load(trained)
    native_logits, _ = run_in_timm(vitpe.to_timm(model), stripes / "val")
    assert len(results["rows"]) == 4
    for row in results["rows"]:
        logits, labels = run_in_timm(vitpe.to_timm(model, row["size"], row["method"]), stripes / "val")
        hits = logits.argmax(1) == labels
        agrees = logits.argmax(1) == native_logits.argmax(1)
        calibration_error = multiclass_calibration_error(logits.softmax(1), labels, num_classes=3)
        height, width = row["size"]
        assert row["n"] == 60
        assert row["tokens"] == 1 + height * width // 16
        assert row["top1"] == pytest.approx(100 * hits.float().mean().item())
        assert row["top5"] == 100
        assert row["loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-4)
        assert row["agreement"] == pytest.approx(100 * agrees.float().mean().item())
        assert row["calibration_error"] == pytest.approx(100 * calibration_error.item(), abs=1e-2)
        assert row["versus_native"]["points"] == pytest.approx(row["top1"] - results["native"]["top1"])
        assert row["images_per_second"] > 0


@pytest.mark.parametrize(
    ("logits", "labels", "output_indices", "expected"),
    [
        pytest.param([[0, 1, 3], [0, 1, 3], [0, 3, 1]], [0, 1, 1], [2, 0], [True, False, False], id="some classes"),
        pytest.param([[2], [-2], [2]], [0, 1, 1], [1, 0], [True, True, False], id="one logit"),
        pytest.param([[1, 9, 2], [1, 9, 2]], [[1, 1], [0, 1]], [2, 0], [True, False], id="several labels"),
    ],
)
def test_top1_hits_follow_the_outputs_that_the_classes_were_matched_to(logits, labels, output_indices, expected):
    hits = top1_hits(torch.tensor(logits).float(), torch.tensor(labels), torch.tensor(output_indices))
    assert hits.tolist() == expected


def test_every_method_is_scored_at_every_size_that_it_can_reach(trained):
    vitpe.evaluate(trained, methods="all", out="report")
    results = read_results("report")
    rows = results["rows"]
    scored = {(row["size"][0], row["method"]) for row in rows}
    requested = {(side, method) for side in (8, 12, 16, 24, 32) for method in ALL_METHODS}
    assert requested - scored == {(24, "crop"), (32, "crop")}
    assert len({row["loss"] for row in rows if row["size"] == [16, 16]}) == 1
    assert find_row(rows, 8, "rescale")["gflops"] == results["native"]["gflops"]
    larger_patch = find_row(rows, 32, "patch")
    assert larger_patch["tokens"] == 17
    assert larger_patch["settings"] == {"patch": [8, 8]}
    assert larger_patch["agreement"] > 90
    assert len(read_csv("report/results.csv")) == len(scored)


def test_each_image_is_decoded_once(trained, monkeypatch):
    decoded = []
    original_decode = storage.decode_image

    def decode(path, decoding):
        decoded.append(path)
        return original_decode(path, decoding)

    monkeypatch.setattr(storage, "decode_image", decode)
    vitpe.evaluate(trained, methods=["timm", "crop", "rescale"], out="report")
    assert len(set(decoded)) == 60
    # The three whose maps the report draws are read once more.
    assert len(decoded) == 63


def test_several_sources_are_scored_on_the_same_images(trained):
    vitpe.export(trained, "exported", size=24)
    first, second = vitpe.evaluate([trained, "exported"], sizes=24, methods="timm").rows
    assert (first.source, second.source) == ("trained", "exported")
    assert second.loss == pytest.approx(first.loss, rel=1e-5)
    assert second.agreement == pytest.approx(first.agreement, rel=1e-5)
    assert second.versus_baseline.points == 0


def test_rescale_is_never_the_baseline(trained):
    results = vitpe.evaluate(trained, sizes=8, methods=["rescale", "nearest", "timm"])
    assert [row.method for row in results.rows if row.versus_baseline is None] == ["nearest"]


def test_a_model_with_no_head_is_scored_by_its_nearest_neighbors(stripes):
    model = tiny_timm(num_classes=0, pretrained_cfg_overlay={"input_size": (3, 16, 16)})
    (row,) = vitpe.evaluate(save_timm(model, "source"), stripes, sizes=16, methods="timm", out="report").rows

    bank, bank_labels = run_in_timm(model, stripes / "train")
    features, labels = run_in_timm(model, stripes / "val")
    distances, nearest = cKDTree(F.normalize(bank)).query(F.normalize(features), k=20)
    cosines = 1 - distances**2 / 2
    weights = np.exp(cosines / 0.07)
    neighbor_labels = bank_labels.numpy()[nearest]
    votes = np.stack([(weights * (neighbor_labels == label)).sum(1) for label in range(3)], axis=1)
    assert row.scored_by == "knn"
    assert row.loss is None
    assert row.top1 == pytest.approx(100 * (votes.argmax(1) == labels.numpy()).mean())


def test_knn_uses_the_features_of_a_model_that_has_a_head(cli, stripes):
    model = tiny_timm()
    save_timm(model, "with_head")
    model.reset_classifier(0)
    save_timm(model, "without_head")
    flags = ("--data.dataset", stripes, "--knn", "--sizes", 8, "--methods", "timm", "--out", "report")
    cli("eval", "with_head", "without_head", *flags)
    with_head, without_head = read_results("report")["rows"]
    assert with_head["top1"] == without_head["top1"]
    assert with_head["agreement"] == without_head["agreement"]


def test_unlabelled_images_are_scored_by_agreement(trained, stripes):
    vitpe.evaluate(trained, stripes / "val/down", sizes=[8, 16], out="report")
    results = read_results("report")
    assert {(row["scored_by"], row["top1"], row["n"]) for row in results["rows"]} == {("agreement", None, 20)}
    assert find_row(results["rows"], 16, "timm")["agreement"] == 100
    assert "no labels" in results["notes"][0]


def test_the_features_of_unrelated_models_are_not_compared(stripes):
    sources = [save_timm(tiny_timm(num_classes=0), name) for name in ("one", "other")]
    results = vitpe.evaluate(sources, stripes / "val/down", sizes=16, methods="timm", out="report")
    assert [row.agreement for row in results.rows] == pytest.approx([100, 100])


def test_wordnet_folders_are_scored_under_their_imagenet_indices(cli):
    model = tiny_timm()
    with torch.no_grad():
        # The data lacks class 5, and n02102040 is class 217.
        model.head.bias[[5, 217]] = torch.tensor([200.0, 100.0])
    write_tree("set", "n01440764/1.png", *(f"n02102040/{index}.png" for index in range(3)))
    command = ("eval", save_timm(model, "source"), "--data.dataset", "set", "--sizes", 16, "--methods", "timm")

    cli(*command, "--out", "unmasked")
    unmasked = read_results("unmasked")
    assert unmasked["masked_logits"] is False
    assert unmasked["rows"][0]["top1"] == 0
    assert unmasked["rows"][0]["top5"] >= 75

    cli(*command, "--mask_logits", "--out", "masked")
    masked = read_results("masked")
    assert masked["masked_logits"] is True
    assert masked["rows"][0]["top1"] == 75


def test_classes_are_matched_by_name_or_refused(cli, trained, stripes):
    shutil.copytree(stripes / "val/plain", "one/plain")
    assert vitpe.evaluate(trained, "one", sizes=16, out="report").rows[0].top1 > 70
    write_stripes(Path("other"), classes=("x", "y", "z"))
    assert "no output for the data's classes x, y, z" in cli.refusal("eval", trained, "--data.dataset", "other")


def test_a_run_on_one_folder_is_never_scored_on_its_training_images(cli, stripes):
    cli("train", *TINY_FLAGS, "--data.dataset", stripes / "train", "--trainer.max_steps", 1, "--out", "run")
    for data in (None, stripes / "train"):
        results = vitpe.evaluate("run", data, sizes=16)
        assert (results.split, results.images) == ("holdout", 9)
        assert results.native.loss == pytest.approx(read_results("run")["native"]["loss"])


def test_calibrating_on_the_scored_images_is_refused(cli, trained, stripes):
    assert "that auto calibrates on" in cli.refusal("eval", trained, "--calibration", stripes / "val")


@pytest.mark.parametrize(("command", "flag"), [("eval", "--sizes"), ("finetune", "--size"), ("adapt", "--size")])
def test_a_size_between_patches_is_refused_before_the_data_is_read(cli, trained, monkeypatch, command, flag):
    monkeypatch.setattr("vitpe.data.readers.dataset.read_path", lambda *args: pytest.fail("read the data"))
    assert "28 or 32" in cli.refusal(command, trained, flag, 30)


def test_an_interrupted_sweep_writes_the_batches_that_every_row_has_scored(cli, trained, monkeypatch):
    num_calls = 0
    original_infer = sweep.infer_with_patches

    def interrupt_in_the_third_batch(*args, **kwargs):
        nonlocal num_calls
        num_calls += 1
        if num_calls > 5:
            raise KeyboardInterrupt
        return original_infer(*args, **kwargs)

    monkeypatch.setattr(sweep, "infer_with_patches", interrupt_in_the_third_batch)
    flags = ("--sizes", 8, 16, "--methods", "timm", "--data.batch_size", 7, "--out", "report")
    outcome = cli.attempt("eval", trained, *flags)
    results = read_results("report")
    assert outcome.status == 130
    assert results["partial"] is True
    assert [row["n"] for row in results["rows"]] == [14, 14]
    assert "14 of 60" in outcome.out
    assert "interrupted" in Path("report/report.html").read_text()


def test_reports_without_out_never_overwrite_each_other(cli, trained):
    for _ in range(2):
        cli("eval", trained, "--sizes", 16, "--methods", "timm")
    assert sorted(path.name for path in Path("reports").iterdir()) == ["trained", "trained-2"]
    assert read_results("reports/trained")["split"] == "val"

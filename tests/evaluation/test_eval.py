import html.parser
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from scipy import stats
from scipy.spatial import cKDTree
from torchmetrics.functional.classification import multiclass_calibration_error

import vitpe
from tests.support.builders import TINY_FLAGS, read_csv, read_results, save_timm, tiny_timm, write_stripes, write_tree
from vitpe.choices import ALL_METHODS
from vitpe.data.images import files
from vitpe.evaluation import sweep
from vitpe.evaluation.intervals import paired_difference, wilson_interval


@pytest.fixture
def evaluate(cli):
    def run(*arguments):
        shutil.rmtree("report", ignore_errors=True)
        cli("eval", *arguments, "--out", "report")
        return read_results("report")

    return run


@torch.no_grad()
def through_timm(model, folder):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images, labels = next(iter(torch.utils.data.DataLoader(torchvision.datasets.ImageFolder(folder, transform), 999)))
    return model(images), labels


def cell(results, size, method):
    return next(row for row in results["rows"] if (row["size"], row["method"]) == (size, method))


def test_every_figure_of_a_row_matches_stock_timm(evaluate, trained, stripes):
    results, model = evaluate(trained, "--sizes", 8, "12x24", "--methods", "timm", "nearest"), vitpe.load(trained)
    native = through_timm(vitpe.to_timm(model), stripes / "val")[0].argmax(1)
    assert len(results["rows"]) == 4
    for row in results["rows"]:
        logits, labels = through_timm(vitpe.to_timm(model, row["size"], row["method"]), stripes / "val")
        hits = logits.argmax(1) == labels
        assert (row["n"], row["top5"], row["tokens"]) == (60, 100, 1 + row["size"][0] * row["size"][1] // 16)
        assert row["top1"] == pytest.approx(100 * hits.float().mean().item())
        assert row["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), rel=1e-4)
        assert row["agreement"] == pytest.approx(100 * (logits.argmax(1) == native).float().mean().item())
        error = multiclass_calibration_error(logits.softmax(1), labels, 3)
        assert row["calibration_error"] == pytest.approx(100 * error.item(), abs=1e-2)
        assert row["versus_native"]["points"] == pytest.approx(row["top1"] - results["native"]["top1"])
        assert row["images_per_second"] > 0


def test_every_method_at_every_size_that_it_can_reach(evaluate, trained):
    results = evaluate(trained, "--methods", "all")
    cells = {(row["size"][0], row["method"]) for row in results["rows"]}
    expected = {(side, method) for side in (8, 12, 16, 24, 32) for method in ALL_METHODS}
    assert expected - cells == {(24, "crop"), (32, "crop")}
    assert len({row["loss"] for row in results["rows"] if row["size"] == [16, 16]}) == 1
    assert cell(results, [8, 8], "rescale")["gflops"] == results["native"]["gflops"]
    assert (cell(results, [32, 32], "patch")["tokens"], cell(results, [32, 32], "patch")["settings"]) == (
        17,
        {"patch": [8, 8]},
    )
    assert cell(results, [32, 32], "patch")["agreement"] > 90
    assert len(read_csv("report/results.csv")) == len(cells)


def test_each_image_is_decoded_once(evaluate, trained, monkeypatch):
    decoded, decode = [], files.decode
    monkeypatch.setattr(files, "decode", lambda path, how: decoded.append(path) or decode(path, how))
    evaluate(trained, "--methods", "timm", "crop", "rescale")
    # The three whose maps the report draws are read once more.
    assert (len(decoded), len(set(decoded))) == (63, 60)


def test_several_sources_are_scored_on_the_same_images(cli, evaluate, trained):
    cli("export", trained, "--size", 24, "--out", "exported")
    first, second = evaluate(trained, "exported", "--sizes", 24, "--methods", "timm")["rows"]
    assert (first["source"], second["source"]) == ("trained", "exported")
    assert (second["loss"], second["agreement"]) == pytest.approx((first["loss"], first["agreement"]), rel=1e-5)
    assert second["versus_baseline"]["points"] == 0


def test_a_model_with_no_head_is_scored_by_its_neighbours(evaluate, stripes):
    model = tiny_timm(num_classes=0, pretrained_cfg_overlay={"input_size": (3, 16, 16)})
    row = evaluate(save_timm(model, "source"), "--data.dataset", stripes, "--sizes", 16, "--methods", "timm")["rows"][0]
    (bank, bank_labels), (features, labels) = (through_timm(model, stripes / split) for split in ("train", "val"))
    distances, nearest = cKDTree(torch.nn.functional.normalize(bank)).query(torch.nn.functional.normalize(features), 20)
    weights = np.exp((1 - distances**2 / 2) / 0.07)
    votes = np.stack([(weights * (bank_labels.numpy()[nearest] == label)).sum(1) for label in range(3)], axis=1)
    assert (row["scored_by"], row["loss"]) == ("knn", None)
    assert row["top1"] == pytest.approx(100 * (votes.argmax(1) == labels.numpy()).mean())


def test_unlabelled_images_are_scored_by_agreement(evaluate, trained, stripes):
    results = evaluate(trained, "--data.dataset", stripes / "val/down", "--sizes", 8, 16)
    assert {(row["scored_by"], row["top1"], row["n"]) for row in results["rows"]} == {("agreement", None, 20)}
    assert cell(results, [16, 16], "timm")["agreement"] == 100
    assert "no labels" in results["notes"][0]


def test_wordnet_folders_are_scored_under_their_own_indices(evaluate):
    model = tiny_timm()
    with torch.no_grad():
        model.head.bias[[5, 217]] = torch.tensor([200.0, 100.0])
    write_tree("set", "n01440764/1.png", *(f"n02102040/{index}.png" for index in range(3)))
    arguments = (save_timm(model, "source"), "--data.dataset", "set", "--sizes", 16, "--methods", "timm")
    plain, masked = evaluate(*arguments), evaluate(*arguments, "--mask_logits")
    assert (plain["masked_logits"], plain["rows"][0]["top1"], plain["rows"][0]["top5"] >= 75) == (False, 0, True)
    assert (masked["masked_logits"], masked["rows"][0]["top1"]) == (True, 75)


def test_classes_are_matched_by_name_or_refused(cli, evaluate, trained, stripes):
    shutil.copytree(stripes / "val/plain", "one/plain")
    assert evaluate(trained, "--data.dataset", "one", "--sizes", 16)["rows"][0]["top1"] > 70
    write_stripes(Path("other"), classes=("x", "y", "z"))
    assert "no output for the data's classes x, y, z" in cli.refusal("eval", trained, "--data.dataset", "other")


def test_an_interrupted_sweep_writes_what_it_has(cli, trained, monkeypatch):
    calls, infer = iter(range(5)), sweep.infer_with_patches

    def interrupted(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return infer(*arguments)

    monkeypatch.setattr(sweep, "infer_with_patches", interrupted)
    outcome = cli.attempt(
        "eval", trained, "--sizes", 8, 16, "--methods", "timm", "--data.batch_size", 7, "--out", "report"
    )
    results = read_results("report")
    assert (outcome.status, results["partial"], [row["n"] for row in results["rows"]]) == (130, True, [14, 14])
    assert "14 of 60" in outcome.out and "interrupted" in Path("report/report.html").read_text()


def test_calibrating_on_the_scored_images_is_refused(cli, trained, stripes):
    assert "that auto calibrates on" in cli.refusal("eval", trained, "--calibration", stripes / "val")


def test_users_text_stays_text(cli, trained):
    names = ("=1+1", "<script>[bold]$x^$")
    for name in names:
        shutil.copytree(trained, name)
    printed = cli("eval", *names, "--sizes", 8, "--methods", "timm", "--out", "report").out
    assert names[1] in printed
    assert read_csv("report/results.csv")[0]["source"] == "'=1+1"
    tags, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(Path("report/report.html").read_text())
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert {attributes["src"][:5] for tag, attributes in tags if tag == "img"} == {"data:"}


def test_reports_without_out_never_overwrite(cli, trained):
    for _ in range(2):
        cli("eval", trained, "--sizes", 16, "--methods", "timm")
    assert sorted(path.name for path in Path("reports").iterdir()) == ["trained", "trained-2"]
    assert json.loads(Path("reports/trained/results.json").read_text())["split"] == "val"


@pytest.mark.parametrize(("hits", "count"), [(0, 10), (7, 10), (417, 500), (20, 20)])
def test_the_interval_is_wilsons(hits, count):
    expected = stats.binomtest(hits, count).proportion_ci(method="wilson")
    assert wilson_interval(100 * hits / count, count) == pytest.approx(
        (100 * expected.low, 100 * expected.high), abs=1e-4
    )


def test_pairing_finds_a_gain_that_separate_intervals_would_hide():
    baseline = np.arange(500) < 250
    gain = paired_difference(np.arange(500) < 262, baseline)
    assert gain.points == pytest.approx(2.4) and gain.clear
    assert not paired_difference(np.roll(np.arange(500) < 262, 100), baseline).clear
    assert not paired_difference(np.ones(2, bool), np.zeros(2, bool)).clear


def test_a_run_on_one_folder_is_never_scored_on_its_training_images(cli, evaluate, stripes):
    cli("train", *TINY_FLAGS, "--data.dataset", stripes / "train", "--trainer.max_steps", 1, "--out", "run")
    for flags in ((), ("--data.dataset", stripes / "train")):
        results = evaluate("run", "--sizes", 16, *flags)
        assert (results["split"], results["images"]) == ("holdout", 9)
        assert results["native"]["loss"] == pytest.approx(read_results("run")["native"]["loss"])


def test_the_advice_gives_the_export_flags_of_what_auto_chose(trained):
    results = vitpe.evaluate(trained, sizes=[8], methods=["auto"])
    words = re.search(r"export with (.*?)\)", results.recommendation[1])[1].split()
    chosen = results.rows[0].settings
    assert words[1::2] == ["8", "x".join(map(str, chosen["span"])), f"{chosen['temperature']:g}", chosen["method"]]


def test_classes_stay_text_and_are_stored_in_order(cli):
    classes = ("1", "10", "2", "<script>", "=1+1")
    write_stripes(Path("set"), classes, counts=(("train", 2), ("val", 1)))
    cli("train", *TINY_FLAGS, "--data.dataset", "set", "--trainer.max_steps", 1, "--out", "run")
    assert vitpe.load("run").spec.classes == classes
    printed = cli("predict", "run", "set/val/1", "--top", 5).out
    assert all(f" {name} " in printed for name in classes)


def test_a_size_between_patches_is_refused_before_the_data_is_read(cli, trained, monkeypatch):
    monkeypatch.setattr("vitpe.data.readers.dataset.read_path", lambda folder: pytest.fail("read the data"))
    for command, flag in (("eval", "--sizes"), ("finetune", "--size"), ("adapt", "--size")):
        assert "28 or 32" in cli.refusal(command, trained, flag, 30)


def test_rescale_is_never_the_baseline(evaluate, trained):
    results = evaluate(trained, "--sizes", 8, "--methods", "rescale", "nearest", "timm")
    assert [row["method"] for row in results["rows"] if row["versus_baseline"] is None] == ["nearest"]


def test_neighbours_are_found_among_features_even_with_a_head(evaluate, stripes):
    model = tiny_timm()
    save_timm(model, "headed")
    model.reset_classifier(0)
    rows = evaluate(
        "headed", save_timm(model, "bare"), "--data.dataset", stripes, "--knn", "--sizes", 8, "--methods", "timm"
    )["rows"]
    assert (rows[0]["top1"], rows[0]["agreement"]) == (rows[1]["top1"], rows[1]["agreement"])


def test_unrelated_features_are_not_compared(evaluate, stripes):
    sources = [save_timm(tiny_timm(num_classes=0), name) for name in ("one", "other")]
    rows = evaluate(*sources, "--data.dataset", stripes / "val/down", "--sizes", 16, "--methods", "timm")["rows"]
    assert [row["agreement"] for row in rows] == pytest.approx([100, 100])

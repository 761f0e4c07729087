"""A report agrees with itself: its verdict, its tables, its plots and its maps."""

import base64
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from sklearn import metrics

import vitpe
from tests.support.builders import create_tiny, noise, read_csv
from vitpe.evaluation import sweep
from vitpe.evaluation.metrics import PerImageScores
from vitpe.evaluation.report.summary import sweep_plots
from vitpe.report.page import Plot, as_svg


def page_of(results):
    return (results.save("report") / "report.html").read_text()


@pytest.fixture
def sweep_with_errors(trained, monkeypatch):
    """A function that scores timm and crop at size 8, each of which is wrong on a given number of the 60 images."""
    original_score_batch = sweep.Sweep._score_batch

    def evaluate(timm_errors, crop_errors):
        def score_batch(self, variants, *args):
            original_score_batch(self, variants, *args)
            for variant, num_errors in zip(variants, (0, timm_errors, crop_errors), strict=True):
                scores = variant.scores.batches[-1]
                scores["top1"] = scores["index"] >= num_errors

        monkeypatch.setattr(sweep.Sweep, "_score_batch", score_batch)
        return vitpe.evaluate(trained, sizes=[8], methods=["timm", "crop"])

    return evaluate


@pytest.mark.parametrize(("min_labels", "command"), [(97, "adapt"), (96, "finetune")])
def test_a_loss_is_met_by_finetune_only_with_many_labels(sweep_with_errors, monkeypatch, min_labels, command):
    monkeypatch.setattr("vitpe.evaluation.recommend._MIN_LABELS_FOR_FINETUNE", min_labels)
    assert re.match(rf"Next: vitpe {command} \S+ --size 8$", sweep_with_errors(30, 30).recommendation[-1])


def test_finetune_is_not_advised_on_data_that_lacks_a_class(cli, trained, monkeypatch):
    monkeypatch.setattr("vitpe.evaluation.recommend._MIN_LABELS_FOR_FINETUNE", 1)
    flags = ["--sizes", 4, "--methods", "timm", "--data.classes", "[across, down]"]
    assert "Next: vitpe adapt" in cli("eval", trained, *flags).out


@pytest.mark.parametrize(("crop_errors", "method", "score"), [(25, "timm", "50.0"), (12, "crop", "80.0")])
def test_the_verdict_the_tables_and_the_maps_name_one_method(sweep_with_errors, crop_errors, method, score):
    results = sweep_with_errors(30, crop_errors)
    page = page_of(results)
    assert results.recommendation[1].startswith(f"At 8, use {method}: {score}%")
    assert re.findall(r"\*([\d.]+)", str(results)) == [score]
    assert re.findall(r'<td class="advised">\s*([\d.]+)', page) == [score]
    assert set(re.findall(r"<th>8<br>(\w+)", page)) == {method}
    assert re.findall(r"At 8 by&nbsp;(\w+)", page) == [method]
    assert ("(crop, at 58.3%, is not clearly better)" in results.recommendation[1]) == (method == "timm")


def test_a_gain_is_bold_only_if_the_verdict_takes_it(sweep_with_errors):
    results = sweep_with_errors(30, 25)
    crop = results.rows[1]
    # Its own interval is clear of zero, but it is one of several comparisons.
    crop.versus_baseline = replace(crop.versus_baseline, low=0.1)
    assert '<span style="font-weight: 400">+8.3' in page_of(results)


def test_a_model_at_chance_gets_no_advice_on_sizes(stripes):
    model = create_tiny()
    model.classes = ["across", "down", "plain"]
    model.backbone.head.bias.data[0] = 100
    results = vitpe.evaluate(model, stripes, sizes=[8, 16], methods=["timm", "crop"])
    headline, last = results.recommendation
    assert "scores 33.3% top-1, where guessing scores 33.3%" in headline
    assert "Next:" not in last
    assert 'class="advised"' not in page_of(results)


def test_a_good_source_is_named_beside_a_first_one_at_chance(trained, stripes):
    guesser = vitpe.load(trained)
    guesser.backbone.head.bias.data[0] = 100
    results = vitpe.evaluate([guesser, trained / "last.ckpt"], stripes, sizes=[16], methods=["timm"])
    assert "too near chance" in results.recommendation[0]
    assert results.recommendation[1].startswith("At 16, trained/last.ckpt by timm scores")


def test_chance_is_the_expected_agreement_of_cohens_kappa(trained, stripes):
    shutil.copytree(stripes / "val", "set/val")
    for number in range(9):
        Path(f"set/val/plain/{number}.png").unlink()
    for number in range(4):
        Path(f"set/val/across/{number}.png").rename(f"set/val/down/misfiled{number}.png")
    results = vitpe.evaluate(trained, "set/val", sizes=[16], methods=["timm"], out="report")
    images = read_csv("report/predictions.csv")
    kappa = metrics.cohen_kappa_score([row["label"] for row in images], [row["prediction"] for row in images])
    assert (results.native.top1 - results.chance) / (100 - results.chance) == pytest.approx(kappa)
    assert "The classes differ in size" in str(results)


def test_equal_classes_are_not_said_to_differ_after_a_limit_or_an_interruption(trained, monkeypatch):
    guesser = vitpe.load(trained)
    guesser.backbone.head.bias.data[0] = 100
    limited = vitpe.evaluate(guesser, {"limit_val": 10}, sizes=[16], methods=["timm"])

    original_score_batch = sweep.Sweep._score_batch

    def score_one_batch(self, *args):
        original_score_batch(self, *args)
        raise KeyboardInterrupt

    monkeypatch.setattr(sweep.Sweep, "_score_batch", score_one_batch)
    interrupted = vitpe.evaluate(guesser, {"batch_size": 10}, sizes=[16], methods=["timm"])
    for results in (limited, interrupted):
        assert abs(results.native.balanced_top1 - results.native.top1) > 1
        assert "differ in size" not in str(results)


def test_an_export_is_not_told_to_export_itself(trained, stripes):
    def next_step(source, data=stripes):
        return vitpe.evaluate(source, data, sizes=[16], methods=["timm"]).recommendation[-1]

    vitpe.export(trained, "exported")
    assert next_step("exported") == "Use exported as it is, at size 16."
    assert next_step("exported", {"dataset": stripes, "crop_pct": 0.9}).startswith("Next: vitpe export exported")
    assert next_step(trained).startswith("Next: vitpe export")


def test_scoring_more_images_keeps_the_source_that_is_compared_with(trained, monkeypatch):
    def verdict(test, row):
        return "unclear" if row.source == "small" else "loses"

    monkeypatch.setattr("vitpe.evaluation.selection.SignificanceTest.verdict", verdict)
    vitpe.export(trained, "small", size=12)
    results = vitpe.evaluate([trained, "small"], {"limit_val": 9}, sizes=[12], methods=["timm"])
    assert results.recommendation[-1].startswith(f"Next: vitpe eval {trained} small --sizes 12")


def test_a_page_of_the_native_size_alone_compares_nothing(trained):
    page = page_of(vitpe.evaluate(trained, sizes=[16]))
    assert "Calibration error" in page
    assert not re.search("Against|Gain|Agreement|across sizes|A method", page)


def test_a_fine_tune_whose_advice_is_one_line_has_a_page(trained):
    results = vitpe.evaluate(trained, sizes=[16], methods=["timm"])
    results.before = results.native
    results.recommendation = ["The starting weights are kept."]
    assert page_of(results).count("The starting weights are kept.") == 1


def test_the_latency_interval_covers_the_true_latency():
    rng = np.random.default_rng(0)
    batches = [{"index": np.arange(10)}] * 9
    # The first batch warms up, and each other takes 2 ms for an image.
    intervals = [PerImageScores(batches, [1, *rng.normal(0.02, 0.002, 8)]).latency_interval() for _ in range(400)]
    assert 0.92 < np.mean([low < 2 < high for low, high in intervals]) < 0.98
    assert PerImageScores(batches[:3], [1, 0.02, 0.02]).latency_interval() is None


def test_the_latency_plot_shows_each_rows_figures_and_intervals(trained):
    results = vitpe.evaluate(trained, {"batch_size": 10}, sizes=[8, 16], methods=["timm"])
    axes = sweep_plots(results)[1].figure.axes[0]
    vertical, horizontal = (np.array(bars.get_segments()) for bars in axes.collections)
    assert np.allclose(axes.lines[1].get_xydata(), [(1000 / row.images_per_second, row.top1) for row in results.rows])
    assert np.allclose(vertical[..., 1], [row.top1_interval for row in results.rows])
    assert np.allclose(horizontal[..., 0], [row.latency_interval for row in results.rows])


def test_details_are_folded_away_at_the_end(trained):
    results = vitpe.evaluate(trained, sizes=[16], methods=["timm"])
    results.training_plots = [Plot("Rank", Figure(), "", is_detail=True), Plot("Speed", Figure(), "")]
    shown, _, folded = page_of(results).rpartition("<details>")
    assert "<h3>Speed" in shown
    assert "Rank" not in shown
    assert "<h3>Rank" in folded
    assert "<h2" not in folded


@pytest.mark.plots
@pytest.mark.parametrize("in_color", [True, False])
def test_photos_are_embedded_compactly_and_heat_maps_sharply(in_color):
    photo = noise(1, side=1000)[0]
    figure = Figure((5, 5))
    figure.add_subplot().imshow(photo if in_color else photo[..., 0], cmap="gray", interpolation="none")
    header, content = Plot("", figure, "").data_uri.split(",")
    assert header == "data:image/jpeg;base64"
    assert len(base64.b64decode(content)) < len(as_svg(figure)) / 5

    heat_map = Figure()
    heat_map.add_subplot().imshow(torch.eye(4))
    assert Plot("", heat_map, "").data_uri.startswith("data:image/svg")


def test_chance_for_several_labels_is_the_precision_of_a_random_ranking():
    rng = np.random.default_rng(0)
    labels = rng.random((5000, 3)) < [0.1, 0.5, 0]
    scores = PerImageScores([{"top1": np.zeros(5000, bool), "label": labels}])
    expected = 100 * metrics.average_precision_score(labels[:, :2], rng.random((5000, 2)))
    assert scores.chance_score(None) == pytest.approx(expected, abs=1)

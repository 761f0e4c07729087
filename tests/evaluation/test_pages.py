import html
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from sklearn import metrics

import vitpe
from tests.support.builders import create_tiny, read_csv, read_results, tiny_vit, write_stripes
from vitpe.analysis import table_plots, table_words
from vitpe.analysis.profile import StoredTable, inspect_table
from vitpe.data.class_map import unnamed
from vitpe.evaluation.maps import look
from vitpe.evaluation.predictions import Predictions, TopPredictions
from vitpe.evaluation.report import plots
from vitpe.evaluation.report.files import mistakes_of
from vitpe.training.plots import curves_plot


def text_of(page):
    return " ".join(re.sub(r"<style>.*?</style>|<[^>]+>", " ", Path(page).read_text(), flags=re.DOTALL).split())


@pytest.fixture(scope="module")
def mislabelled(stripes, trained, tmp_path_factory):
    """Three images of `down` are filed under `plain`."""
    root = tmp_path_factory.mktemp("mislabelled")
    shutil.copytree(stripes / "val", root / "set")
    for number in range(3):
        (root / f"set/down/{number}.png").rename(root / f"set/plain/<i>{number}.png")
    results = vitpe.evaluate(trained, root / "set", sizes=[4, 16, 24], methods=["timm", "rescale"], out=root / "report")
    return results, root / "report"


def test_the_files_agree_with_scikit_learn_and_with_the_scores(mislabelled):
    results, folder = mislabelled
    images, classes = read_csv(folder / "predictions.csv"), read_csv(folder / "per_class.csv")
    labels, guesses = ([row[key] for row in images] for key in ("label", "prediction"))
    assert labels == [Path(row["file"]).parent.name for row in images] and len(images) == 60
    precision, recall, _, support = metrics.precision_recall_fscore_support(labels, guesses)
    for key, expected in (("precision", 100 * precision), ("recall", 100 * recall), ("images", support)):
        assert [float(row[key]) for row in classes] == pytest.approx(expected)
    small = [row["prediction at 4 by timm"] for row in images]
    assert 100 * metrics.accuracy_score(labels, small) == pytest.approx(results.rows[0].top1)
    recalls = 100 * metrics.recall_score(labels, small, average=None)
    assert [float(row["recall at 4 by timm"]) for row in classes] == pytest.approx(recalls)
    matrix = mistakes_of(results, results.close_look).matrix()
    assert [row[:-1] for row in matrix.counts] == metrics.confusion_matrix(labels, guesses).tolist()


def test_the_page_shows_mistakes_methods_costs_and_maps(mislabelled):
    results, folder = mislabelled
    page, text = (folder / "report.html").read_text(), text_of(folder / "report.html")
    assert "plain taken for down: 3 of its 23 images" in text and "plain taken for down" in str(results)
    assert "plain/&lt;i&gt;0.png" in page and "<i>" not in page
    assert "is hurt most" in text and "rescale Resizes each image back" in text and "Top\u20115" not in text
    assert text.index(results.recommendation[0]) < text.index("Top-1 accuracy (%)")
    assert re.search(r"rescale( [\d.]+ 1&times;){3}", text) and "its GFLOPs" in str(results)
    assert page.count('alt="attention at') == page.count('alt="features at') == 9
    assert all(plot.figure.axes[0].get_ylim()[1] <= 100 for plot in plots.sweep_plots(results))


def test_a_runs_file_shows_what_was_held_out_and_a_fine_tunes_page_its_start(cli, trained, stripes):
    flags = ("--data.dataset", stripes / "val", "--size", 8, "--trainer.max_steps", 1, "--sweep.sizes", "[8]")
    cli("finetune", trained, *flags, "--out", "run")
    held = vitpe.ImageDataModule(stripes / "val").splits.val.images
    assert [(str(stripes / row["file"]), row["split"]) for row in read_csv("run/predictions.csv")] == [
        (held.name(at), "holdout") for at in range(len(held))
    ]
    before = read_results("run")["before"]["top1"]
    assert f"Fine-tuning trained at size 8 took its top-1 from {before:.1f}%" in text_of("run/report.html")
    *advice, change, step = read_results("run")["recommendation"]
    text = html.unescape(text_of("run/report.html"))
    assert "before fine-tuning" in change and text.count(change) == 1
    assert text.index(change) < text.index(advice[0]) < text.index(step)


def test_the_next_command_copies_from_the_page_as_it_was_printed(cli, trained, stripes):
    shutil.copytree(trained, "my  <b>run")
    printed = cli(
        "eval", "my  <b>run", "--data.dataset", shutil.copytree(stripes, "set"), "--sizes", 8, "--out", "report"
    ).out
    marked = re.search("<code>(.*)</code>", Path("report/report.html").read_text())[1]
    copied = html.unescape(re.sub("</?span>", "", marked))
    assert "<b>" not in marked and "my  <b>run" in copied and f"Next: {copied}\n" in printed


def test_many_classes_give_a_small_matrix_and_outputs_that_the_data_lacks_keep_their_names():
    names = [f"class{number}" for number in range(60)]
    write_stripes(Path("set"), names[10:50], (("val", 2),), side=8)
    model = create_tiny(num_classes=60)
    model.classes = names[::-1]
    model.backbone.head.weight.data.normal_()
    results = vitpe.evaluate(model, "set", sizes=[16], methods=["timm"], out="report")
    vitpe.export(model, "exported")
    stock = timm.create_model("local-dir:exported", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    rows = read_csv("report/predictions.csv")
    best = stock(torch.stack([transform(Image.open(row["file"])) for row in rows])).argmax(1)
    assert [row["prediction"] for row in rows] == [model.classes[at] for at in best]
    matrix = mistakes_of(results, results.close_look).matrix()
    assert len(matrix.names) == 20 and {sum(row) for row in matrix.counts} <= {0, 2}
    assert "Top\u20115" in text_of("report/report.html")


@pytest.mark.parametrize(
    ("head", "in_the_file", "on_the_page"),
    [("abcd", "3", "a taken for d"), ("0175", "5", "0 taken for 5"), (unnamed(4), "3", "0 taken for 3")],
)
def test_numbered_labels_stay_numbers_in_the_files_and_are_named_on_the_page(stripes, head, in_the_file, on_the_page):
    shutil.copytree(stripes / "val/down", "set/val")
    Path("set/val.txt").write_text("".join(f"{number}.png {int(number > 14)}\n" for number in range(20)))
    model = create_tiny(num_classes=4)
    model.classes = list(head)
    model.backbone.head.bias.data[3] = 100
    vitpe.evaluate(model, "set", sizes=[16], methods=["timm"], out="report")
    said = {(row["label"], row["prediction"]) for row in read_csv("report/predictions.csv")}
    assert said == {("0", in_the_file), ("1", in_the_file)}
    assert f"{on_the_page}: 15 of its 15 images" in text_of("report/report.html")


def test_neighbours_and_unlabelled_images_have_their_predictions_too(trained, stripes):
    results = vitpe.evaluate(trained, stripes, sizes=[16], methods=["timm"], knn=True, out="knn")
    assert np.mean([row["correct"] == "True" for row in read_csv("knn/predictions.csv")]) * 100 == pytest.approx(
        results.native.top1
    )
    vitpe.evaluate(trained, stripes / "val/down", sizes=[8], methods=["timm"], out="bare")
    assert {(row["label"], row["prediction"]) for row in read_csv("bare/predictions.csv")} == {("", "down")}
    assert not Path("bare/per_class.csv").exists()


def test_two_sources_get_a_line_each_and_a_plot_each(trained, stripes):
    results = vitpe.evaluate([trained, trained / "last.ckpt"], sizes=[8, 16], methods=["timm", "crop", "rescale"])
    # One line of each plot marks the native score.
    assert [len(plot.figure.axes[0].lines) - 1 for plot in plots.sweep_plots(results)] == [2, 2, 3, 3]


@given(st.integers(0, 999))
def test_several_labels_are_counted_as_scikit_learn_does(seed):
    labels, chosen = np.random.default_rng(seed).random((2, 30, 4)) < 0.3
    guesses = TopPredictions(None, chosen.argmax(1), np.ones(30), chosen)
    counts = Predictions([], list("abcd"), list("abcd"), labels, [guesses]).counts(guesses)
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels, chosen, zero_division=np.nan)
    assert np.allclose([counts.precision, counts.recall], [100 * precision, 100 * recall], equal_nan=True)


def test_chance_seldom_singles_out_a_class():
    rng, labels, alarms = np.random.default_rng(0), np.repeat(np.arange(20), 40), 0
    for _ in range(200):
        one, other = (TopPredictions(None, np.where(rng.random(800) < 0.7, labels, 20), None, None) for _ in range(2))
        alarms += Predictions([], [""] * 21, [], labels, [one]).shift(other, rows=1).clear.any()
    assert alarms <= 10


@pytest.mark.parametrize("keys", [{}, {"global_pool": "avg"}, {"reg_tokens": 2}, {"name": "eva02_tiny_patch14_224"}])
def test_attention_is_that_of_timms_own_layer(keys):
    model, pixels = tiny_vit((16, 24), **keys), torch.randint(256, (3, 16, 24), dtype=torch.uint8)
    stock, seen = vitpe.to_timm(model), []
    stock.blocks[-1].attn.fused_attn = False
    stock.blocks[-1].attn.attn_drop.register_forward_hook(lambda layer, given, shares: seen.append(shares[0].mean(0)))
    stock(model.preprocessing.normalize(pixels[None]))
    expected = seen[0][0] if stock.global_pool == "token" else seen[0].mean(0)
    assert torch.allclose(look(model, pixels).attention, expected[-24:].view(4, 6), atol=1e-6)


def test_attention_includes_a_schemes_bias():
    model = tiny_vit(scheme={"relative": "bias"}, global_pool="avg")
    # Each patch now attends to itself alone.
    model.relative.table.data[-1, :, 3, 3] += 50
    attention = look(model, torch.randint(256, (3, 16, 16), dtype=torch.uint8)).attention
    assert (attention >= 1 / 17 - 1e-6).all()


def inspected(cells):
    return inspect_table(StoredTable("table", cells.flatten(0, 1), (6, 6), 0, 1, 1, None, 0.02))


def test_rounding_is_not_drawn_as_a_pattern():
    nearly_even = inspected(1 + 1e-6 * torch.randn(6, 6, 8))
    drawn = {plot.title: plot.figure for plot in table_plots.structure_plots(nearly_even)}
    for title in ("Row norms", "The leading components", "Similarity to the neighbours, by position"):
        image = drawn[title].axes[0].images[0]
        assert np.ptp(image.norm(image.get_array())) < 0.01
    curve = curves_plot({"a": ([0, 1], [0.8, 0.800001])}, {"a": ""}, "", "Mean cosine", "").figure.axes[0]
    assert np.ptp(curve.get_ylim()) > 0.1


def test_a_table_gets_a_verdict(cli, trained):
    smooth = tiny_vit((24, 24), position="sincos").position.weight[0, 1:].view(6, 6, -1)
    for cells, words in (
        (smooth, "is smooth"),
        (0.02 * torch.randn(6, 6, 64), "no order"),
        (torch.ones(6, 6, 8), "the same"),
    ):
        assert words in table_words.verdict(inspected(cells).profile)[0]
    printed = cli("inspect", trained, "--out", "table").out
    assert "The table " in printed.splitlines()[0] and "vitpe eval measures" in text_of("table/report.html")

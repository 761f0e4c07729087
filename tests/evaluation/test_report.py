"""What a report holds: its page, its plots and its CSV files."""

import html
import html.parser
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn import metrics

import vitpe
from tests.support.builders import create_tiny, read_csv, read_results, tiny_vit, write_stripes
from vitpe.analysis.plots import structure_plots
from vitpe.analysis.profile import StoredTable, inspect_table
from vitpe.analysis.summary import verdict as table_verdict
from vitpe.data.classes import placeholder_names
from vitpe.evaluation.report.mistakes import MistakeReport
from vitpe.evaluation.report.summary import sweep_plots
from vitpe.report.page import as_svg
from vitpe.training.plots import PlotText, plot_curves

TOP5_HEADING = "Top\u20115"


def page_text(path):
    without_tags = re.sub(r"<style>.*?</style>|<[^>]+>", " ", Path(path).read_text(), flags=re.DOTALL)
    return " ".join(without_tags.split())


def csv_numbers(rows, column):
    return [float(row[column]) for row in rows]


def confusion_matrix(results):
    return MistakeReport(results.error_analysis.predictions, results).confusion_matrix()


@pytest.fixture(scope="module")
def mislabelled_sweep(stripes, trained, tmp_path_factory):
    """The results and their folder, where three images of `down` are filed under `plain`."""
    root = tmp_path_factory.mktemp("mislabelled")
    shutil.copytree(stripes / "val", root / "set")
    for number in range(3):
        (root / f"set/down/{number}.png").rename(root / f"set/plain/<i>{number}.png")
    results = vitpe.evaluate(trained, root / "set", sizes=[4, 16, 24], methods=["timm", "rescale"], out=root / "report")
    return results, root / "report"


def test_the_files_agree_with_scikit_learn_and_with_the_scores(mislabelled_sweep):
    results, folder = mislabelled_sweep
    images = read_csv(folder / "predictions.csv")
    classes = read_csv(folder / "per_class.csv")
    labels = [row["label"] for row in images]
    assert len(images) == 60
    assert labels == [Path(row["file"]).parent.name for row in images]

    native = [row["prediction"] for row in images]
    precision, recall, _, support = metrics.precision_recall_fscore_support(labels, native)
    assert csv_numbers(classes, "precision") == pytest.approx(100 * precision)
    assert csv_numbers(classes, "recall") == pytest.approx(100 * recall)
    assert csv_numbers(classes, "images") == pytest.approx(support)
    assert [row[:-1] for row in confusion_matrix(results).counts] == metrics.confusion_matrix(labels, native).tolist()

    at_size_4 = [row["prediction at 4 by timm"] for row in images]
    assert 100 * metrics.accuracy_score(labels, at_size_4) == pytest.approx(results.rows[0].top1)
    recall_at_size_4 = metrics.recall_score(labels, at_size_4, average=None)
    assert csv_numbers(classes, "recall at 4 by timm") == pytest.approx(100 * recall_at_size_4)


def test_the_page_shows_the_mistakes(mislabelled_sweep):
    results, folder = mislabelled_sweep
    page = (folder / "report.html").read_text()
    text = page_text(folder / "report.html")
    assert "plain taken for down: 3 of its 23 images" in text
    assert "plain taken for down" in str(results)
    assert "is hurt most" in text
    assert "plain/&lt;i&gt;0.png" in page
    assert "<i>" not in page


def test_the_page_shows_the_advice_and_then_methods_costs_and_maps(mislabelled_sweep):
    results, folder = mislabelled_sweep
    page = (folder / "report.html").read_text()
    text = page_text(folder / "report.html")
    assert text.index(results.recommendation[0]) < text.index("Top-1 accuracy (%)")
    assert "rescale Resizes each image back" in text
    assert re.search(r"rescale( [\d.]+ 1&times;){3}", text)
    assert "its GFLOPs" in str(results)
    assert TOP5_HEADING not in text
    assert page.count('alt="attention at') == 9
    assert page.count('alt="features at') == 9


@pytest.mark.plots
def test_one_sources_plots_are_drawn_and_end_at_100_percent(mislabelled_sweep):
    results, _ = mislabelled_sweep
    plots = sweep_plots(results)
    assert [plot.title for plot in plots] == ["Against size", "Against measured latency", "Against compute"]
    for plot in plots:
        assert plot.figure.axes[0].get_ylim()[1] <= 100
        svg = as_svg(plot.figure)
        assert ElementTree.fromstring(svg).tag.endswith("svg")
        assert b"rescale (saves no compute)" in svg


@pytest.mark.plots
def test_two_sources_get_a_line_each_and_a_plot_each(trained):
    results = vitpe.evaluate([trained, trained / "last.ckpt"], sizes=[8, 16], methods=["timm", "crop", "rescale"])
    plots = sweep_plots(results)
    # One line of each plot marks the native score.
    assert [len(plot.figure.axes[0].lines) - 1 for plot in plots] == [2, 2, 2, 3, 3]
    assert b"trained/last.ckpt" in as_svg(plots[0].figure)


def test_a_fine_tunes_files_show_its_holdout_and_its_start(cli, trained, stripes):
    flags = ("--data.dataset", stripes / "val", "--size", 8, "--trainer.max_steps", 1, "--sweep.sizes", "[8]")
    cli("finetune", trained, *flags, "--out", "run")

    holdout = vitpe.ImageDataModule(stripes / "val").splits.val.images
    rows = read_csv("run/predictions.csv")
    assert [str(stripes / row["file"]) for row in rows] == [holdout.name(index) for index in range(len(holdout))]
    assert {row["split"] for row in rows} == {"holdout"}

    results = read_results("run")
    text = html.unescape(page_text("run/report.html"))
    assert f"Fine-tuning trained at size 8 took its top-1 from {results['before']['top1']:.1f}%" in text
    headline, *_, change, next_step = results["recommendation"]
    assert "before fine-tuning" in change
    assert text.count(change) == 1
    assert text.index(change) < text.index(headline) < text.index(next_step)


def test_the_next_command_copies_from_the_page_as_it_was_printed(cli, trained, stripes):
    shutil.copytree(trained, "my  <b>run")
    shutil.copytree(stripes, "set")
    printed = cli("eval", "my  <b>run", "--data.dataset", "set", "--sizes", 8, "--out", "report").out
    markup = re.search("<code>(.*)</code>", Path("report/report.html").read_text())[1]
    copied = html.unescape(re.sub("</?span>", "", markup))
    assert "<b>" not in markup
    assert "my  <b>run" in copied
    assert f"Next: {copied}\n" in printed


def test_a_sources_name_stays_text_in_the_terminal_the_csv_and_the_page(cli, trained):
    formula = "=1+1"
    markup = "<script>[bold]$x^$"
    shutil.copytree(trained, formula)
    shutil.copytree(trained, markup)
    printed = cli("eval", formula, markup, "--sizes", 8, "--methods", "timm", "--out", "report").out
    assert markup in printed
    assert read_csv("report/results.csv")[0]["source"] == "'=1+1"

    tags = []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(Path("report/report.html").read_text())
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert {attributes["src"][:5] for tag, attributes in tags if tag == "img"} == {"data:"}


def test_many_classes_give_a_small_matrix_and_outputs_that_the_data_lacks_keep_their_names():
    names = [f"class{number}" for number in range(60)]
    write_stripes(Path("set"), names[10:50], counts=[("val", 2)], side=8)
    model = create_tiny(num_classes=60)
    model.classes = names[::-1]
    model.backbone.head.weight.data.normal_()
    results = vitpe.evaluate(model, "set", sizes=[16], methods=["timm"], out="report")

    vitpe.export(model, "exported")
    stock = timm.create_model("local-dir:exported", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    rows = read_csv("report/predictions.csv")
    images = torch.stack([transform(Image.open(row["file"])) for row in rows])
    assert [row["prediction"] for row in rows] == [model.classes[index] for index in stock(images).argmax(1)]

    matrix = confusion_matrix(results)
    assert len(matrix.names) == 20
    assert {sum(row) for row in matrix.counts} <= {0, 2}
    assert TOP5_HEADING in page_text("report/report.html")


@pytest.mark.parametrize(
    ("head_classes", "in_the_file", "on_the_page"),
    [("abcd", "3", "a taken for d"), ("0175", "5", "0 taken for 5"), (placeholder_names(4), "3", "0 taken for 3")],
)
def test_numbered_labels_stay_numbers_in_the_files_and_are_named_on_the_page(
    stripes, head_classes, in_the_file, on_the_page
):
    shutil.copytree(stripes / "val/down", "set/val")
    Path("set/val.txt").write_text("".join(f"{number}.png {int(number > 14)}\n" for number in range(20)))
    model = create_tiny(num_classes=4)
    model.classes = list(head_classes)
    model.backbone.head.bias.data[3] = 100
    vitpe.evaluate(model, "set", sizes=[16], methods=["timm"], out="report")
    pairs = {(row["label"], row["prediction"]) for row in read_csv("report/predictions.csv")}
    assert pairs == {("0", in_the_file), ("1", in_the_file)}
    assert f"{on_the_page}: 15 of its 15 images" in page_text("report/report.html")


def test_knn_predictions_are_written(trained, stripes):
    results = vitpe.evaluate(trained, stripes, sizes=[16], methods=["timm"], knn=True, out="report")
    hits = [row["correct"] == "True" for row in read_csv("report/predictions.csv")]
    assert 100 * np.mean(hits) == pytest.approx(results.native.top1)


def test_unlabelled_images_get_predictions_and_no_per_class_file(trained, stripes):
    vitpe.evaluate(trained, stripes / "val/down", sizes=[8], methods=["timm"], out="report")
    assert {(row["label"], row["prediction"]) for row in read_csv("report/predictions.csv")} == {("", "down")}
    assert not Path("report/per_class.csv").exists()


def inspect_grid(cells):
    return inspect_table(StoredTable("table", cells.flatten(0, 1), (6, 6), 0, 1, 1, None, 0.02))


def test_rounding_errors_are_not_drawn_as_a_pattern():
    nearly_constant = inspect_grid(1 + 1e-6 * torch.randn(6, 6, 8))
    figures = {plot.title: plot.figure for plot in structure_plots(nearly_constant)}
    for title in ("Row norms", "The leading components", "Similarity to the neighbours, by position"):
        image = figures[title].axes[0].images[0]
        assert np.ptp(image.norm(image.get_array())) < 0.01
    flat_curve = plot_curves({"a": ([0, 1], [0.8, 0.800001])}, {"a": ""}, PlotText("", "Mean cosine", ""))
    assert np.ptp(flat_curve.figure.axes[0].get_ylim()) > 0.1


def test_inspect_gives_a_verdict_on_a_table(cli, trained):
    def verdict(cells):
        return table_verdict(inspect_grid(cells).profile)[0]

    smooth = tiny_vit((24, 24), position="sincos").position.weight[0, 1:].view(6, 6, -1)
    assert "is smooth" in verdict(smooth)
    assert "no order" in verdict(0.02 * torch.randn(6, 6, 64))
    assert "the same" in verdict(torch.ones(6, 6, 8))
    printed = cli("inspect", trained, "--out", "table").out
    assert "The table " in printed.splitlines()[0]
    assert "vitpe eval measures" in page_text("table/report.html")

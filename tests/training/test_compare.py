import json
import statistics
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from tests.support.builders import TINY_FLAGS, read_csv, read_results
from vitpe.config.schema import OptimConfig
from vitpe.training.classifier import Classifier
from vitpe.training.comparison import Comparison, SeedScores, VariantSummary, describe_winners, welch_p_value

STUDY = """
seeds: [3, 4]
variants:
  "=<b>lr 0.5": {optim.lr: 5e-3}
  rope:
    model: {position: none, relative: rope}
"""


@pytest.fixture
def compare(cli, stripes):
    def run(text, *flags):
        Path("study.yaml").write_text(text)
        shared = (*TINY_FLAGS, "--data.dataset", stripes, "--trainer.max_steps", 8, "--sweep.sizes", "[8]")
        return cli.attempt("compare", "--config", "study.yaml", *shared, "--out", "study", *flags)

    return run


def test_a_study_goes_on_where_it_stopped_and_reports_the_spread(compare, monkeypatch):
    steps, original = [], Classifier.training_step

    def step(module, *args):
        steps.append(module.global_step)
        if len(steps) == 16:
            raise KeyboardInterrupt
        return original(module, *args)

    monkeypatch.setattr(Classifier, "training_step", step)
    assert compare(STUDY).status == 130
    outcome = compare(STUDY)
    assert outcome.status == 0, outcome.err
    assert steps == [*range(8), *range(8), 6, 7, *range(8), *range(8)]

    table, rope = json.loads(Path("study/comparison.json").read_text())["variants"]
    scores = [read_results(f"study/rope/seed{seed}")["rows"][0]["top1"] for seed in (3, 4)]
    assert rope["rows"][0] == {
        "size": [8, 8],
        "method": "timm",
        "top1": scores,
        "mean": pytest.approx(statistics.mean(scores)),
        "std": pytest.approx(statistics.stdev(scores)),
    }
    assert table["parameters"] - rope["parameters"] == 17 * 32
    assert read_csv("study/comparison.csv")[0]["variant"] == "'=<b>lr 0.5"
    assert "=<b>lr 0.5" in outcome.out and "<b>" not in Path("study/report.html").read_text()

    assert compare(STUDY, "--only", "rope").status == 0 and len(steps) == 34
    assert "optim.lr 0.005, and the config now says 0.006" in compare(STUDY.replace("5e-3", "6e-3")).err


@pytest.mark.parametrize("format_1", [False, True])
def test_a_study_keeps_the_defaults_that_it_began_with(compare, monkeypatch, format_1):
    study = "seeds: [0]\nvariants: {a: {optim.lr: 5e-3}}"
    assert compare(study).status == 0
    assert "optim.lr 0.005, and the config now says 0.001" in compare(study.replace("optim.lr: 5e-3", "")).err
    if format_1:
        Path("study/a/said.yaml").unlink()
    defaults = tuple(0.3 if value == 0.05 else value for value in OptimConfig.__init__.__defaults__)
    monkeypatch.setattr(OptimConfig.__init__, "__defaults__", defaults)
    outcome = compare(study.replace("[0]", "[0, 1]"))
    assert outcome.status == 0 and "keeps the optim.weight_decay that it began with, 0.05" in outcome.err
    assert "weight_decay: 0.05" in Path("study/a/seed1/config.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("size: 16", "needs variants"),
        ("variants: [a, b]", "needs variants"),
        ("variants: {a: {}, b: {optim.lrr: 1}}", "variant 'b': Unknown key optim.lrr"),
        ("variants: {a: {}, b: {size: 30}}", "variant 'b': Size 30"),
        ("variants: {a: {seed: 1}}", "study's to set"),
        ("variants: {a b: {}, A_b: {}}", "share a folder"),
        ("variants: {a: {}}\nseeds: 3", "list of different"),
    ],
)
def test_a_mistake_in_any_variant_is_found_before_training(compare, text, words):
    outcome = compare(text)
    assert outcome.status == 2 and words in outcome.err
    assert not Path("study").exists()


def simulated_study(rng, seeds, means, spreads, images, sizes):
    variants = []
    for number, (mean, spread) in enumerate(zip(means, spreads, strict=True)):
        rows = []
        for side in range(1, sizes + 1):
            top1 = (100 * np.round(rng.normal(mean, spread, seeds) * images / 100) / images).tolist()
            rows.append(SeedScores((side, side), "timm", top1, statistics.fmean(top1), statistics.stdev(top1)))
        variants.append(VariantSummary(f"variant {number}", {}, 1, [1.0], "set", "val", images, rows))
    return Comparison(list(range(seeds)), [], variants)


@pytest.mark.parametrize("seeds", [2, 3])
@pytest.mark.parametrize(
    ("spreads", "images", "sizes"),
    [((1, 1), 10_000, 1), ((1, 1), 100, 1), ((1, 1, 1, 1), 10_000, 3), ((0.5, 1), 10_000, 1)],
)
def test_equal_variants_get_a_winner_no_more_often_than_is_stated(seeds, spreads, images, sizes):
    rng = np.random.default_rng(0)
    studies = (simulated_study(rng, seeds, [70] * len(spreads), spreads, images, sizes) for _ in range(400))
    assert np.mean([any(" wins " in line for line in describe_winners(study)) for study in studies]) <= 0.05


def test_a_real_gain_wins_and_a_tie_does_not():
    rng = np.random.default_rng(0)
    assert "variant 1 wins" in describe_winners(simulated_study(rng, 3, (60, 70), (1, 1), 10_000, 1))[0]
    assert "no winner" in describe_winners(simulated_study(rng, 3, (70, 70), (0, 0), 10_000, 1))[0]


def test_the_p_value_is_scipys():
    ours, theirs = [70.1, 71.3, 69.8], [68.2, 69.9, 66.0, 67.5]
    expected = scipy.stats.ttest_ind(ours, theirs, equal_var=False).pvalue
    assert welch_p_value(ours, theirs, 10_000) == pytest.approx(expected)

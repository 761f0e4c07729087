"""The results of a study: the test for a winner, and the report in the terminal and as a page."""

import re
import statistics
from base64 import b64decode
from pathlib import Path

import numpy as np
import pytest
import scipy.stats

from vitpe.training.compare_report import (
    Comparison,
    SeedScores,
    VariantSummary,
    describe_winners,
    print_comparison,
    welch_p_value,
    write_comparison,
)


def simulate_study(rng, num_seeds, means, stds, num_images=10_000, num_sizes=1):
    """Draw each variant's accuracies from a normal distribution, rounded to whole images."""
    variants = []
    for index, (mean, std) in enumerate(zip(means, stds, strict=True)):
        rows = []
        for side in range(1, num_sizes + 1):
            num_correct = np.round(rng.normal(mean, std, num_seeds) * num_images / 100)
            top1 = (100 * num_correct / num_images).tolist()
            rows.append(SeedScores((side, side), "timm", top1, statistics.fmean(top1), statistics.stdev(top1)))
        variant = VariantSummary(
            name=f"variant {index}",
            changes={},
            parameters=1,
            seconds=[1.0],
            dataset="photos",
            split="val",
            n=num_images,
            rows=rows,
        )
        variants.append(variant)
    return Comparison(seeds=list(range(num_seeds)), hardware=[], variants=variants)


@pytest.mark.parametrize("num_seeds", [2, 3])
@pytest.mark.parametrize(
    ("stds", "num_images", "num_sizes"),
    [
        ((1, 1), 10_000, 1),
        ((1, 1), 100, 1),
        pytest.param((1, 1, 1, 1), 10_000, 3, marks=pytest.mark.slow),
        ((0.5, 1), 10_000, 1),
    ],
)
def test_equal_variants_get_a_winner_no_more_often_than_is_stated(num_seeds, stds, num_images, num_sizes):
    rng = np.random.default_rng(0)
    means = [70 for _ in stds]
    has_winner = []
    for _ in range(400):
        study = simulate_study(rng, num_seeds, means, stds, num_images, num_sizes)
        has_winner.append(any(" wins " in line for line in describe_winners(study)))
    assert np.mean(has_winner) <= 0.05


def test_a_real_gain_wins_and_a_tie_does_not():
    rng = np.random.default_rng(0)
    gain = simulate_study(rng, num_seeds=3, means=(60, 70), stds=(1, 1))
    assert "variant 1 wins" in describe_winners(gain)[0]
    tie = simulate_study(rng, num_seeds=3, means=(70, 70), stds=(0, 0))
    assert "no winner" in describe_winners(tie)[0]


def test_the_p_value_is_scipys():
    first = [70.1, 71.3, 69.8]
    second = [68.2, 69.9, 66.0, 67.5]
    expected = scipy.stats.ttest_ind(first, second, equal_var=False).pvalue
    assert welch_p_value(first, second, num_images=10_000) == pytest.approx(expected)


@pytest.fixture
def comparison():
    at_8 = SeedScores((8, 8), "timm", [59.0, 60.0, 61.0], mean=60.0, std=1.0)
    at_16 = SeedScores((16, 16), "timm", [79.0, 80.0, 81.0], mean=80.0, std=1.0)
    shared = {"changes": {}, "seconds": [10.0], "dataset": "photos", "split": "val", "n": 1000}
    variants = [
        VariantSummary(name="[red]table", parameters=12_345, rows=[at_8, at_16], **shared),
        VariantSummary(name="rope", parameters=678, rows=[at_16], **shared),
    ]
    return Comparison(seeds=[0, 1, 2], hardware=["CPU"], variants=variants)


def test_a_narrow_terminal_gets_whole_aligned_rows_without_markup(comparison, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    print_comparison(comparison)
    assert capsys.readouterr().out.splitlines()[3:8] == [
        "variant                8            16  parameters    training",
        "[red]table  60.0 +/- 1.0  80.0 +/- 1.0      12,345  10 seconds",
        "rope                   -  80.0 +/- 1.0         678  10 seconds",
        "",
        "At 8, [red]table scores 60.0%.",
    ]


@pytest.mark.plots
def test_the_page_plots_each_variant(comparison):
    write_comparison(comparison, Path("study"), replace=False)
    (encoded,) = re.findall(r'data:image/svg\+xml;base64,([^"]+)', Path("study/report.html").read_text())
    svg = b64decode(encoded).decode()
    for text in ("[red]table", "rope", "Top-1 accuracy (%)"):
        assert text in svg

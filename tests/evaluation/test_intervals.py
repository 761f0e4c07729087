"""Confidence intervals, for independent images and where those of one patient are right or wrong together."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import vitpe
from vitpe.evaluation.intervals import (
    _t95,
    accuracy_interval,
    design_effect,
    paired_difference,
    wilson_interval,
    z_score,
)

NUM_DRAWS = 400
# 5%, and twice the standard error of that share over the draws.
MAX_ERROR_RATE = 0.072


def draw_hits(rng, groups, accuracy, correlation):
    """Each image has its group's result with probability `correlation`, and otherwise an independent one."""
    group_draws = rng.random(groups.max() + 1)[groups]
    follows_group = rng.random(len(groups)) < correlation
    return np.where(follows_group, group_draws, rng.random(len(groups))) < accuracy


@pytest.mark.parametrize(("num_hits", "num_images"), [(0, 10), (7, 10), (417, 500), (20, 20)])
def test_wilsons_interval_matches_scipy(num_hits, num_images):
    expected = stats.binomtest(num_hits, num_images).proportion_ci(method="wilson")
    interval = wilson_interval(100 * num_hits / num_images, num_images)
    assert interval == pytest.approx((100 * expected.low, 100 * expected.high), abs=1e-4)


@pytest.mark.parametrize(
    ("degrees_of_freedom", "expected"), [(1, 12.706), (2, 4.303), (19, 2.093), (120, 1.980), (999, 1.962)]
)
def test_students_t_matches_the_published_values(degrees_of_freedom, expected):
    assert _t95(degrees_of_freedom) == pytest.approx(expected, abs=1e-3)


def test_pairing_finds_a_gain_that_separate_intervals_would_hide():
    baseline = np.arange(500) < 250
    better = np.arange(500) < 262
    gain = paired_difference(better, baseline)
    assert gain.points == pytest.approx(2.4)
    assert gain.is_significant
    assert not paired_difference(np.roll(better, 100), baseline).is_significant
    assert not paired_difference(np.ones(2, bool), np.zeros(2, bool)).is_significant


@pytest.mark.parametrize("num_patients", [3, 10, 60])
@pytest.mark.parametrize("correlation", [0, 0.7, 1])
def test_over_many_draws_the_intervals_cover_the_truth_and_no_winner_is_named(num_patients, correlation):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(num_patients), rng.integers(5, 30, num_patients))
    num_misses = 0
    num_false_differences = 0
    num_false_winners = 0
    for _ in range(NUM_DRAWS):
        hits = draw_hits(rng, groups, 0.8, correlation)
        baseline = draw_hits(rng, groups, 0.8, correlation)
        low, high = accuracy_interval(hits, groups)
        difference = paired_difference(hits, baseline, groups=groups)
        num_misses += not low <= 80 <= high
        num_false_differences += difference.is_significant
        num_false_winners += abs(z_score(difference, len(groups), margin=0)) > 1.96
    assert max(num_misses, num_false_differences, num_false_winners) / NUM_DRAWS < MAX_ERROR_RATE


@pytest.mark.parametrize(("num_patients", "images_per_patient"), [(20, 50), (30, 20), (100, 5)])
def test_a_few_patients_that_are_wholly_lost_are_allowed_for(num_patients, images_per_patient):
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(num_patients), images_per_patient)
    native = np.ones(len(groups), bool)
    num_misses = 0
    num_false_holds = 0
    for _ in range(NUM_DRAWS):
        difference = paired_difference(draw_hits(rng, groups, 0.95, correlation=1), native, groups=groups)
        num_misses += not -100 <= difference.low <= -5 <= difference.high <= 100
        num_false_holds += z_score(difference, len(groups), margin=-5) > 1.96
    assert max(num_misses, num_false_holds) / NUM_DRAWS < MAX_ERROR_RATE


def test_many_groups_of_independent_images_cost_little():
    groups = np.arange(5_000) // 5
    hits = draw_hits(np.random.default_rng(0), groups, 0.8, correlation=0)
    assert design_effect(hits, groups) < 1.2
    assert design_effect(hits, np.arange(5_000)) == 1


def test_evaluate_widens_its_intervals_for_a_column_of_patients(trained, stripes):
    files = sorted((stripes / "val").glob("*/*"))
    Path("data").mkdir()
    lines = ["file,label,patient_id"]
    for index, file in enumerate(files):
        shutil.copy(file, f"data/{index}.png")
        lines.append(f"{index}.png,{file.parent.name},p{index // 10}")
    Path("data/labels.csv").write_text("\n".join(lines))

    def evaluate_row(**settings):
        data = {"dataset": "data", "holdout": 0, **settings}
        return vitpe.evaluate(trained, data, sizes=[8], methods=["timm"]).rows[0]

    grouped = evaluate_row()
    independent = evaluate_row(group_column="none", label_column="label")
    assert grouped.top1 == independent.top1
    assert independent.top1_interval == pytest.approx(wilson_interval(independent.top1, len(files)))
    assert np.ptp(grouped.top1_interval) > 1.3 * np.ptp(independent.top1_interval)
    assert grouped.versus_native.low < independent.versus_native.low

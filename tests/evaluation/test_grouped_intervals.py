"""Intervals and claims where the images of one patient are right or wrong together."""

from pathlib import Path

import numpy as np
import pytest

import vitpe
from vitpe.evaluation.intervals import (
    _t95,
    accuracy_interval,
    design_effect,
    evidence,
    paired_difference,
    wilson_interval,
)


def draw_hits(rng, groups, accuracy, alike):
    """Each image has its group's result with probability `alike`, and otherwise one of its own."""
    of_group = rng.random(groups.max() + 1)[groups]
    return np.where(rng.random(len(groups)) < alike, of_group, rng.random(len(groups))) < accuracy


@pytest.mark.parametrize("patients", [3, 10, 60])
@pytest.mark.parametrize("alike", [0, 0.7, 1])
def test_over_many_draws_the_intervals_cover_the_truth_and_no_winner_is_named(patients, alike):
    rng, draws = np.random.default_rng(0), 400
    groups = np.repeat(np.arange(patients), rng.integers(5, 30, patients))
    missed = false_differences = false_winners = 0
    for _ in range(draws):
        ours, theirs = (draw_hits(rng, groups, 0.8, alike) for _ in range(2))
        low, high = accuracy_interval(ours, groups)
        difference = paired_difference(ours, theirs, groups=groups)
        missed += not low <= 80 <= high
        false_differences += difference.clear
        false_winners += abs(evidence(difference, len(groups), 0)) > 1.96
    # 5%, and twice the standard error of that share over these draws.
    assert max(missed, false_differences, false_winners) / draws < 0.072


@pytest.mark.parametrize(("patients", "size"), [(20, 50), (30, 20), (100, 5)])
def test_a_few_patients_that_are_wholly_lost_are_allowed_for(patients, size):
    rng, draws = np.random.default_rng(0), 400
    groups, native = np.repeat(np.arange(patients), size), np.ones(patients * size, bool)
    missed = wrongly_holds = 0
    for _ in range(draws):
        difference = paired_difference(draw_hits(rng, groups, 0.95, alike=1), native, groups=groups)
        missed += not -100 <= difference.low <= -5 <= difference.high <= 100
        wrongly_holds += evidence(difference, len(groups), -5) > 1.96
    assert max(missed, wrongly_holds) / draws < 0.072


def test_many_groups_of_independent_images_cost_little():
    groups = np.arange(5_000) // 5
    hits = draw_hits(np.random.default_rng(0), groups, 0.8, alike=0)
    assert design_effect(hits, groups) < 1.2
    assert design_effect(hits, np.arange(5_000)) == 1


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (19, 2.093), (120, 1.980), (999, 1.962)])
def test_students_t_is_the_tables(freedom, tabled):
    assert _t95(freedom) == pytest.approx(tabled, abs=1e-3)


def test_eval_widens_its_intervals_for_a_column_of_patients(trained, stripes):
    files = sorted((stripes / "val").glob("*/*"))
    Path("data").mkdir()
    rows = []
    for index, file in enumerate(files):
        Path("data", f"{index}.png").write_bytes(file.read_bytes())
        rows.append(f"{index}.png,{file.parent.name},p{index // 10}")
    Path("data/labels.csv").write_text("\n".join(["file,label,patient_id", *rows]))

    def row(**keys):
        data = {"dataset": "data", "holdout": 0, **keys}
        return vitpe.evaluate(trained, data, sizes=[8], methods=["timm"]).rows[0]

    grouped, independent = row(), row(group_column="none", label_column="label")
    assert grouped.top1 == independent.top1
    assert independent.top1_interval == pytest.approx(wilson_interval(independent.top1, len(files)))
    assert np.ptp(grouped.top1_interval) > 1.3 * np.ptp(independent.top1_interval)
    assert grouped.versus_native.low < independent.versus_native.low

"""What a sweep recommends where the right answer is known, and the commands that it suggests."""

import ast
import json
import re
import shlex
from typing import NamedTuple

import numpy as np
import pytest
import torch

import vitpe
from tests.support.builders import NAME, TINY
from vitpe.evaluation.intervals import SIGNIFICANCE_LEVEL, paired_difference
from vitpe.evaluation.recommend import recommend
from vitpe.evaluation.results import Row, SweepResults

NATIVE_SIDE = 32
NATIVE_HITS = np.arange(2000) < 1600


class Scored(NamedTuple):
    side: int
    method: str
    hits: np.ndarray
    source: str = "a"


def advise(native_hits, *scored_rows):
    native = Scored(NATIVE_SIDE, "timm", native_hits)

    def difference(hits, other_hits):
        return None if hits is other_hits else paired_difference(hits, other_hits)

    def make_row(scored):
        baseline = next(other for other in (*scored_rows, native) if other.side == scored.side)
        return Row(
            source=scored.source,
            size=(scored.side, scored.side),
            method=scored.method,
            n=len(scored.hits),
            scored_by="head",
            top1=100 * scored.hits.mean(),
            top1_interval=None,
            top5=None,
            loss=None,
            calibration_error=None,
            agreement=0,
            tokens=0,
            gflops=1.0 if scored.method == "rescale" else (scored.side / NATIVE_SIDE) ** 2,
            images_per_second=0,
            preprocessing={},
            versus_reference=difference(scored.hits, native_hits),
            versus_baseline=difference(scored.hits, baseline.hits),
        )

    rows = [make_row(scored) for scored in scored_rows]
    return recommend(SweepResults(rows, make_row(native), dataset="", split="", images=len(native_hits), hardware=""))


def flip(hits, lost, won=0):
    flipped = hits.copy()
    flipped[np.flatnonzero(hits)[:lost]] = False
    flipped[np.flatnonzero(~hits)[:won]] = True
    return flipped


def test_it_names_the_cheapest_size_that_holds_the_score():
    advice = advise(
        NATIVE_HITS,
        Scored(8, "timm", flip(NATIVE_HITS, lost=600)),
        Scored(16, "timm", flip(NATIVE_HITS, lost=20, won=10)),
        Scored(24, "timm", flip(NATIVE_HITS, lost=5, won=5)),
    )
    headline, at_8, at_16, at_24 = advice.lines
    assert headline.startswith("Run at 16 with timm")
    assert "25% of the compute" in headline
    assert "that is -30.0 (" in at_8
    assert "adapt or finetune" in at_8
    assert at_16.endswith("No training is needed.")
    assert at_24.endswith("No training is needed.")


def test_a_method_wins_only_by_more_than_the_noise_and_never_at_the_native_cost():
    baseline = Scored(16, "timm", flip(NATIVE_HITS, lost=400))
    rescale = Scored(16, "rescale", NATIVE_HITS.copy())

    slightly_better = Scored(16, "crop", flip(baseline.hits, lost=40, won=50))
    assert "use timm: 60.0%" in advise(NATIVE_HITS, baseline, rescale, slightly_better).lines[1]

    much_better = Scored(16, "crop", flip(NATIVE_HITS, lost=200))
    headline, at_16 = advise(NATIVE_HITS, baseline, rescale, much_better).lines
    assert "use crop: 70.0% top-1, 10.0 points above timm" in at_16
    assert "Every cheaper row loses" in headline


def test_an_interval_that_spans_the_tolerance_is_unclear_until_there_are_as_many_images_as_it_says():
    native = np.arange(200) < 160
    hits = flip(native, lost=6, won=5)

    def advise_on_copies(num_copies):
        return advise(np.tile(native, num_copies), Scored(16, "timm", np.tile(hits, num_copies)))

    advice = advise_on_copies(1)
    assert advice.verdict == "unclear"
    assert f"about {advice.images_needed:,} would" in advice.lines[1]
    assert advise_on_copies(advice.images_needed // 200 + 1).verdict == "holds"
    assert advise_on_copies(advice.images_needed // 300).verdict == "unclear"


def test_an_unclear_verdict_is_explained_if_the_rows_interval_seems_to_settle_it():
    native = np.arange(1000) < 800
    rows = [Scored(side, "timm", flip(native, lost=33, won=33)) for side in (8, 12, 16, 20, 24)]
    assert advise(native, rows[2]).verdict == "holds"
    among_many = advise(native, *rows)
    assert among_many.verdict == "unclear"
    assert among_many.row.versus_reference.low > -2
    assert "Allowing for the number of rows compared, 1,000 images are too few" in among_many.lines[1]
    assert "Allowing" not in advise(native, Scored(16, "timm", flip(native, lost=43, won=23))).lines[1]


def test_it_says_whether_sources_differ_and_never_overlooks_a_row():
    baseline = flip(NATIVE_HITS, lost=60)
    advice = advise(
        NATIVE_HITS,
        Scored(16, "timm", baseline),
        Scored(16, "timm", flip(NATIVE_HITS, lost=70, won=38), source="b"),
        Scored(16, "timm", flip(baseline, lost=100), source="c"),
        Scored(16, "timm", flip(baseline, lost=9, won=11), source="d"),
    )
    assert "too few to tell whether 16" in advice.lines[0]
    assert [line.partition(" at ")[0] for line in advice.lines[-3:]] == [
        "b is better than a",
        "c is worse than a",
        "d cannot be told apart from a",
    ]


@pytest.mark.parametrize("num_images", [60, 300, 3000])
@pytest.mark.parametrize("churn", [0, 0.1])
@pytest.mark.parametrize(("loss", "false_claim"), [(0.0199, "can narrow"), (0.0201, "No training")])
def test_over_many_draws_advice_is_wrong_no_more_often_than_it_states(num_images, churn, loss, false_claim):
    """Twelve equal rows stand at the tolerance, where every claim is as hard as it can be."""
    rng = np.random.default_rng(0)
    num_draws = 200
    num_wrong = 0
    for _ in range(num_draws):
        native = rng.random(num_images) < 0.8
        flip_probabilities = np.where(native, (loss + churn / 2) / 0.8, churn / 2 / 0.2)
        rows = [
            Scored(side, method, native ^ (rng.random(num_images) < flip_probabilities))
            for side in (8, 16, 24)
            for method in "abcd"
        ]
        text = " ".join(advise(native, *rows).lines)
        if "points above" in text or false_claim in text:
            num_wrong += 1
    assert num_wrong / num_draws <= SIGNIFICANCE_LEVEL


def test_the_advice_gives_the_export_flags_of_what_auto_chose(trained):
    results = vitpe.evaluate(trained, sizes=[8], methods=["auto"])
    flags = re.search(r"export with (.*?)\)", results.recommendation[1])[1].split()
    settings = results.rows[0].settings
    rows, columns = settings["span"]
    assert flags[1::2] == ["8", f"{rows}x{columns}", f"{settings['temperature']:g}", settings["method"]]


def suggested_command(printed):
    return shlex.split(re.search(r"^Next: vitpe (.*)", printed, re.MULTILINE)[1])


@pytest.fixture
def bare_weights(trained, stripes):
    """A source that needs quoting, and flags that every later command has to repeat."""
    torch.save(vitpe.to_timm(vitpe.load(trained)).state_dict(), "my model.pth")
    model_flags = ("--model.name", NAME, "--model.args", json.dumps(TINY))
    return ("my model.pth", *model_flags, "--data.dataset", stripes, "--data.crop_pct", 1)


def test_the_suggested_export_runs_as_it_is_printed(cli, bare_weights):
    command = suggested_command(cli("eval", *bare_weights, "--sizes", 16, 24).out)
    assert command[0] == "export"
    cli(*command)


def test_the_suggested_adapt_runs_as_it_is_printed(cli, bare_weights):
    command = suggested_command(cli("eval", *bare_weights, "--sizes", 8).out)
    assert command[0] == "adapt"
    cli(*command, "--steps", 1)


def test_the_suggested_finetune_runs_as_it_is_printed_with_a_higher_learning_rate(cli, bare_weights, monkeypatch):
    monkeypatch.setattr("vitpe.evaluation.recommend._MIN_LABELS_FOR_FINETUNE", 96)
    command = suggested_command(cli("eval", *bare_weights, "--sizes", 8).out)
    assert command[0] == "finetune"
    cli(*command, "--trainer.max_steps", 1, "--out", "tuned")
    assert vitpe.load("tuned").provenance.recipe["optim"]["lr"] == 1e-4


def test_the_suggested_python_finetune_names_the_data_for_a_model_with_no_recipe(trained, stripes, monkeypatch):
    monkeypatch.setattr("vitpe.evaluation.recommend._MIN_LABELS_FOR_FINETUNE", 96)
    vitpe.export(trained, "published")
    model = vitpe.load("published")
    results = vitpe.evaluate(model, {"dataset": stripes, "crop_pct": 1}, sizes=[8])
    call = re.search(r"^Next: vitpe.finetune\(model, (.*)\)", str(results), re.MULTILINE)
    settings = ast.literal_eval(call[1])
    assert settings["data.dataset"] == str(stripes)
    assert vitpe.finetune(model, settings | {"trainer.max_steps": 1}).model.size == (8, 8)


def test_the_suggested_eval_runs_as_it_is_printed_and_scores_more_images(cli, trained):
    command = suggested_command(cli("eval", trained, "--sizes", 12, "--methods", "timm", "--data.limit_val", 9).out)
    assert command[0] == "eval"
    assert "on 60 images" in cli(*command).out

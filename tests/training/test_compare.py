"""`vitpe compare`: running a study, and resuming it."""

import json
import statistics
from pathlib import Path

import pytest

from tests.support.builders import TINY_FLAGS, read_csv, read_results
from vitpe.training.classifier import Classifier

# The first name would be a formula in a spreadsheet, and a tag in a page.
TWO_VARIANTS = """
seeds: [3, 4]
variants:
  "=<b>lr 0.5": {optim.lr: 5e-3}
  rope:
    model: {position: none, relative: rope}
"""
ONE_RUN = "seeds: [0]\nvariants: {a: {optim.lr: 5e-3}}"


@pytest.fixture
def compare(cli, stripes):
    def run(study, *flags, status=0):
        Path("study.yaml").write_text(study)
        shared = (*TINY_FLAGS, "--data.dataset", stripes, "--trainer.max_steps", 8, "--sweep.sizes", "[8]")
        outcome = cli.attempt("compare", "--config", "study.yaml", *shared, "--out", "study", *flags)
        assert outcome.status == status, outcome.err
        return outcome

    return run


@pytest.mark.slow
def test_a_study_resumes_where_it_stopped_and_reports_the_spread_over_seeds(compare, monkeypatch):
    steps = []
    training_step = Classifier.training_step

    def interrupt_the_second_run(module, *args):
        steps.append(module.global_step)
        if len(steps) == 16:
            raise KeyboardInterrupt
        return training_step(module, *args)

    monkeypatch.setattr(Classifier, "training_step", interrupt_the_second_run)
    compare(TWO_VARIANTS, status=130)
    outcome = compare(TWO_VARIANTS)
    # The second run repeats the two steps since the end of its first epoch.
    assert steps == [*range(8), *range(8), 6, 7, *range(8), *range(8)]

    with_table, with_rope = json.loads(Path("study/comparison.json").read_text())["variants"]
    scores = [read_results(f"study/rope/seed{seed}")["rows"][0]["top1"] for seed in (3, 4)]
    assert with_rope["rows"][0] == {
        "size": [8, 8],
        "method": "timm",
        "top1": scores,
        "mean": pytest.approx(statistics.mean(scores)),
        "std": pytest.approx(statistics.stdev(scores)),
    }
    assert with_table["parameters"] - with_rope["parameters"] == 17 * 32

    assert "=<b>lr 0.5" in outcome.out
    assert read_csv("study/comparison.csv")[0]["variant"] == "'=<b>lr 0.5"
    assert "<b>" not in Path("study/report.html").read_text()

    steps.clear()
    assert "=<b>lr 0.5" not in compare(TWO_VARIANTS, "--only", "rope").out
    assert not steps


def test_a_variant_that_has_begun_cannot_be_changed(compare):
    compare(ONE_RUN)
    with_another_lr = compare(ONE_RUN.replace("5e-3", "6e-3"), status=2)
    assert "optim.lr 0.005, and the config now says 0.006" in with_another_lr.err
    with_the_default_lr = compare(ONE_RUN.replace("optim.lr: 5e-3", ""), status=2)
    assert "optim.lr 0.005, and the config now says 0.001" in with_the_default_lr.err


@pytest.mark.parametrize("is_format_1", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_study_keeps_the_defaults_that_it_began_with(compare, is_format_1):
    compare(ONE_RUN)
    # As if a release with another default had begun the study.
    stored = Path("study/a/variant.yaml")
    stored.write_text(stored.read_text().replace("weight_decay: 0.05", "weight_decay: 0.3"))
    if is_format_1:
        Path("study/a/said.yaml").unlink()

    outcome = compare(ONE_RUN, "--seeds", 0, 1)
    assert "keeps the optim.weight_decay that it began with, 0.3. The default is 0.05." in outcome.err
    assert "weight_decay: 0.3" in Path("study/a/seed1/config.yaml").read_text()


@pytest.mark.parametrize(
    ("study", "message"),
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
def test_a_mistake_in_any_variant_is_refused_before_training(compare, study, message):
    assert message in compare(study, status=2).err
    assert not Path("study").exists()

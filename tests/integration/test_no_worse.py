"""No job leaves its user with a worse model than they brought, where it has labels to tell by."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import vitpe
from tests.support.builders import assert_same_outputs, read_adaptation, read_results
from tests.support.mishaps import suggested
from vitpe.adaptation.distill import distill
from vitpe.evaluation.results import Difference

HARMFUL_FINETUNE = {"optim.lr": 0.5, "optim.warmup": 0, "trainer.max_steps": 6, "sweep.sizes": [16]}


def assert_same_model(model, expected_model):
    images = torch.randn(2, 3, 16, 16)
    assert_same_outputs(model(images), expected_model(images))


def test_after_a_significant_drop_a_fine_tunes_folder_loads_the_starting_weights(cli, trained):
    start = vitpe.load(trained)
    run = vitpe.finetune(trained, HARMFUL_FINETUNE | {"out": "tuned"})
    assert run.results.change.high < 0
    assert_same_model(run.model, start)
    assert_same_model(vitpe.load("tuned"), start)

    # The scores are still those of the last weights.
    last_top1 = vitpe.evaluate("tuned/last.ckpt", sizes=16, methods="timm").native.top1
    assert run.results.native.top1 == last_top1
    assert read_results("tuned")["native"]["top1"] == last_top1

    cli(*suggested(str(run.results)))
    assert_same_model(vitpe.load("tuned_16"), start)
    cli("train", "--resume", "tuned")
    assert_same_model(vitpe.load("tuned"), start)


def test_after_a_significant_drop_a_fine_tune_with_no_folder_returns_the_starting_weights(trained):
    assert_same_model(vitpe.finetune(trained, HARMFUL_FINETUNE).model, vitpe.load(trained))


def test_a_large_drop_counts_even_if_it_is_not_significant(trained, monkeypatch):
    monkeypatch.setattr("vitpe.training.finetune.compare_outcomes", lambda *outcomes: Difference(-30, -90, 30))
    run = vitpe.finetune(trained, HARMFUL_FINETUNE | {"out": "tuned"})
    assert "within the noise, but a large fall" in str(run.results)
    assert torch.equal(vitpe.load("tuned").position.weight, vitpe.load(trained).position.weight)


@pytest.fixture
def harmful_distillation(monkeypatch):
    """The student seems closer to the teacher than auto does, and gets every class wrong."""

    def distill_and_negate_head(*args):
        outcome = distill(*args)
        model = copy.deepcopy(outcome.model)
        model.backbone.head.weight.data.neg_()
        return replace(outcome, model=model)

    monkeypatch.setattr("vitpe.adaptation.adapt.distill", distill_and_negate_head)


@pytest.mark.usefixtures("harmful_distillation")
@pytest.mark.parametrize(
    "subfolder", [pytest.param("", id="two splits"), pytest.param("train", id="one split", marks=pytest.mark.slow)]
)
def test_adapt_keeps_auto_if_the_labels_show_a_drop(trained, stripes, subfolder):
    vitpe.adapt(trained, stripes / subfolder, size=12, steps=1, out="small")
    assert read_adaptation("small")["kept"] == "auto"
    assert "less accurate than auto" in Path("small/README.md").read_text()
    assert vitpe.evaluate("small", stripes, sizes=12, methods="timm").native.top1 > 60


@pytest.mark.usefixtures("harmful_distillation")
def test_adapt_checks_the_labels_of_multi_label_data(trained, stripes):
    shutil.copytree(stripes / "val", "set")
    rows = [f"{path.relative_to('set')},{path.parent.name}" for path in Path("set").glob("*/*")]
    Path("set/labels.csv").write_text("\n".join(["file,label", *rows]))
    vitpe.adapt(trained, {"dataset": "set/labels.csv", "multi_label": True}, size=12, steps=1, out="small")
    assert read_adaptation("small")["less_accurate"]


def test_a_search_that_is_measured_to_miss_its_budget_fails_and_keeps_its_model(cli, trained, monkeypatch):
    clear_drop = Difference(points=-7, low=-9, high=-5)
    monkeypatch.setattr("vitpe.adaptation.validation.paired_difference", lambda *hits, groups: clear_drop)
    outcome = cli.attempt("adapt", trained, "--within", 1, "--steps", 1, "--out", "small")
    assert outcome.status == 2
    assert "not within 1" in outcome.err
    assert "Wrote small" in outcome.out
    assert read_adaptation("small")["final"]["verdict"] == "loses"

    with pytest.raises(ValueError, match="not within 1") as raised:
        vitpe.adapt(trained, within=1, steps=1)
    assert raised.value.model.checksum() == vitpe.load("small").checksum()
    with pytest.raises(ValueError, match="raise --compute"):
        vitpe.adapt(trained, within=1, compute=0.5, steps=1)

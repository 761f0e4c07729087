"""No job leaves its user with a worse model than they brought, where it has labels to tell by."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from vitpe.adaptation.job import Job

import vitpe
from tests.support.builders import assert_same_outputs, read_adaptation, read_results
from tests.support.mishaps import suggested
from vitpe.evaluation.results import Difference

RUINOUS = {"optim.lr": 0.5, "optim.warmup": 0, "trainer.max_steps": 6, "sweep.sizes": [16]}


def test_a_fine_tune_that_clearly_falls_stands_for_its_start(cli, trained):
    images = torch.randn(2, 3, 16, 16)
    start = vitpe.load(trained)(images)
    run = vitpe.finetune(trained, RUINOUS | {"out": "tuned"})
    assert run.results.change.high < 0 and read_results("tuned")["native"]["top1"] == run.results.native.top1
    cli(*suggested(str(run.results)))
    for model in (run.model, vitpe.load("tuned"), vitpe.load("tuned_16"), vitpe.finetune(trained, RUINOUS).model):
        assert_same_outputs(model(images), start)
    assert vitpe.evaluate("tuned/last.ckpt", sizes=16, methods="timm").native.top1 == run.results.native.top1
    cli("train", "--resume", "tuned")
    assert_same_outputs(vitpe.load("tuned")(images), start)


@pytest.fixture
def ruinous_training(monkeypatch):
    """The student seems closer to the teacher than auto does, and gets every class wrong."""
    run = Job.run

    def ruined(job, *arguments):
        model, record = run(job, *arguments)
        model = copy.deepcopy(model)
        model.backbone.head.weight.data.neg_()
        return model, replace(record, kept="adapted")

    monkeypatch.setattr(Job, "run", ruined)


@pytest.mark.usefixtures("ruinous_training")
@pytest.mark.parametrize("part", ["", "train"])
def test_adapt_keeps_auto_if_the_labels_show_a_fall(cli, trained, stripes, part):
    cli("adapt", trained, "--size", 12, "--steps", 1, "--data.dataset", stripes / part, "--out", "small")
    assert read_adaptation("small")["kept"] == "auto"
    assert "less accurate than auto" in Path("small/README.md").read_text()
    assert vitpe.evaluate("small", stripes, sizes=12, methods="timm").native.top1 > 60


def test_a_search_that_is_measured_to_miss_its_budget_fails_and_keeps_its_model(cli, trained, monkeypatch):
    monkeypatch.setattr("vitpe.adaptation.verdict.evidence", lambda *arguments: -10)
    monkeypatch.setattr("vitpe.adaptation.verdict.paired_difference", lambda *arguments, groups: Difference(0, -9, -5))
    assert "not within 1" in cli.refusal("adapt", trained, "--within", 1, "--steps", 1, "--out", "small")
    assert read_adaptation("small")["final"]["verdict"] == "loses"


@pytest.mark.usefixtures("ruinous_training")
def test_adapt_goes_by_the_labels_where_an_image_may_have_several(cli, trained, stripes):
    shutil.copytree(stripes / "val", "set")
    rows = [f"{path.relative_to('set')},{path.parent.name}" for path in Path("set").glob("*/*")]
    Path("set/labels.csv").write_text("\n".join(["file,label", *rows]))
    data = ("--data.dataset", "set/labels.csv", "--data.multi_label", "true")
    cli("adapt", trained, "--size", 12, "--steps", 1, *data, "--out", "small")
    assert read_adaptation("small")["less_accurate"]


def test_a_large_fall_counts_even_where_too_few_images_make_it_unclear(cli, trained, monkeypatch):
    monkeypatch.setattr("vitpe.training.before_after.gain", lambda *outcomes: Difference(-30, -90, 30))
    run = vitpe.finetune(trained, RUINOUS | {"out": "tuned"})
    assert "within the noise, but a large fall" in str(run.results)
    assert torch.equal(vitpe.load("tuned").position.weight, vitpe.load(trained).position.weight)

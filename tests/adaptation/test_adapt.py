"""`adapt` to a size: what it learns, what it writes, and what it refuses."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from torch.testing import assert_close

import vitpe
from tests.support.builders import assert_same_outputs, column, read_adaptation, read_results, save_timm, tiny_timm
from vitpe.adaptation.module import DistillationModule


def load_in_timm(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).eval()


@pytest.mark.parametrize(
    ("size", "metric"),
    [("8", "agreement"), pytest.param("12x24", "agreement", marks=pytest.mark.slow), ("32", "patch_agreement")],
)
def test_adapting_brings_a_model_nearer_its_native_outputs(cli, stripes, size, metric):
    source = save_timm(tiny_timm(num_classes=0), "source")
    flags = ("--size", size, "--data.dataset", stripes / "train", "--steps", 60, "--out", "adapted")
    assert "held-out" in cli("adapt", source, *flags).out

    results = read_adaptation("adapted")
    assert results["kept"] == "adapted"
    assert results["steps"] == 60
    assert results["images"] + results["held_out"] == 96
    assert column("adapted/adaptation", "val_agreement")
    assert len(column("adapted/adaptation", "train_loss")) > 5
    assert sorted(path.name for path in Path("adapted/adaptation").iterdir()) == ["metrics.csv", "report.html"]
    page_opening, _, _ = Path("adapted/adaptation/report.html").read_text().partition("<h2>")
    assert f"native model is {results['agreement']['adapted']:.1f} out of 100" in page_opening

    cli("eval", source, "adapted", "--sizes", size, "--methods", "auto", "--data.dataset", stripes, "--out", "report")
    source_row, adapted_row = read_results("report")["rows"]
    assert adapted_row[metric] > source_row[metric]

    images = torch.randn(2, 3, *results["size"])
    assert_same_outputs(load_in_timm("adapted")(images), vitpe.load("adapted")(images))


def test_a_model_with_a_new_patch_size_loads_in_stock_timm(trained):
    model = vitpe.adapt(trained, size=16, patch=8, steps=3, out="adapted")
    stock = load_in_timm("adapted")
    assert stock.patch_embed.patch_size == (8, 8)
    assert stock.pos_embed.shape[1] == 5
    images = torch.randn(2, 3, 16, 16)
    assert_same_outputs(stock(images), model(images))


@pytest.mark.parametrize("loss_factor", [-1, torch.nan])
def test_a_result_worse_than_auto_is_never_returned(cli, trained, monkeypatch, loss_factor):
    training_step = DistillationModule.training_step
    monkeypatch.setattr(DistillationModule, "training_step", lambda *args: loss_factor * training_step(*args))
    assert "did not improve" in cli("adapt", trained, "--size", 12, "--steps", 30, "--out", "adapted").out
    assert read_adaptation("adapted")["kept"] == "auto"
    assert_close(vitpe.load("adapted").backbone.norm.state_dict(), vitpe.load(trained).backbone.norm.state_dict())


def test_labels_tell_whether_training_helped(cli, trained):
    printed = cli("adapt", trained, "--size", 8, "--steps", 40, "--out", "small").out
    check = read_adaptation("small")["by_labels"]
    assert check["native"] == pytest.approx(vitpe.evaluate(trained, sizes=16, methods="timm").native.top1)
    assert check["adapted"] == pytest.approx(vitpe.evaluate("small", sizes=8, methods="timm").native.top1)
    assert check["change"]["points"] == pytest.approx(check["adapted"] - check["auto"])
    assert check["change"]["won"] > 0
    assert f"to {check['adapted']:.1f}%" in printed


@pytest.mark.parametrize(("num_epochs", "expected_distance"), [pytest.param(30, 15, marks=pytest.mark.slow), (200, 20)])
def test_only_a_long_job_is_decayed_towards_its_start(trained, monkeypatch, num_epochs, expected_distance):
    """Under a constant gradient, Adam moves a weight by the learning rate, which is half its peak on average.

    The distance is in multiples of that peak, and weight decay limits it to 20.
    """
    peak_lr = 2e-3
    monkeypatch.setattr("vitpe.adaptation.module._BASE_NUM_SAMPLES", 80 * num_epochs)
    initial_bias = vitpe.load(trained).backbone.norm.bias
    distances = []

    def step_with_constant_gradient(module, batch, batch_idx):
        bias = module.student.backbone.norm.bias
        distances.append((initial_bias - bias).mean().item())
        return bias.sum()

    monkeypatch.setattr(DistillationModule, "training_step", step_with_constant_gradient)
    # A batch holds all the training images, so that a step is an epoch.
    model = vitpe.adapt(trained, {"batch_size": 80}, size=8, steps=num_epochs)
    assert model.provenance.history["adapted"]["images"] == 80
    assert distances[-1] / peak_lr == pytest.approx(expected_distance, rel=0.15)


def test_unreadable_images_are_left_out_and_too_few_are_refused(cli, trained, stripes):
    shutil.copytree(stripes / "train", "photos")
    for path in Path("photos/down").iterdir():
        path.write_bytes(b"broken")
    command = ("adapt", trained, "--size", 8, "--data.dataset", "photos")
    assert "Left out" in cli(*command, "--steps", 9, "--data.max_unreadable", 0.4, "--out", "adapted").err

    shutil.rmtree("photos/plain")
    assert "32 readable images" in cli.refusal(*command)
    assert not Path("runs").exists()


@pytest.mark.parametrize("command", ["adapt", "export"])
def test_a_runs_folder_does_not_get_a_second_model(cli, trained, command):
    shutil.copytree(trained, "run")
    assert "already holds a run" in cli.refusal(command, "run", "--size", 8, "--out", "run")


def test_flip_with_no_flip_is_refused(cli, trained):
    assert "--flip or --no_flip" in cli.refusal("adapt", trained, "--size", 8, "--flip", "--no_flip")


def test_a_mistyped_source_is_not_taken_for_the_jobs_own_folder(cli, trained):
    shutil.copytree(trained, "runs/stripes")
    assert "Did you mean runs/stripes? " in cli.refusal("adapt", "runs/stirpes", "--size", 8)


def test_a_limit_that_comes_from_the_source_and_a_budget_with_no_step_are_named(cli, train):
    train("--data.limit_train", 60)
    outcome = cli("adapt", "run", "--size", 8, "--passes", 1)
    assert "Using 60 of the 96 training images" in outcome.err
    assert "no room for a training step" in outcome.out
    folder = Path("runs/run_adapted_8")
    assert "by auto, with no training" in (folder / "README.md").read_text()
    assert "Trained from auto" not in (folder / "adaptation/report.html").read_text()
    cli("adapt", "run", "--size", 8, "--steps", 20, "--data.limit_train", "null", "--out", "all")
    assert read_adaptation("all")["images"] == 80


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "either --size"),
        (("--size", 8, "--within", 2), "either --size"),
        (("--compute", 33), "such as 0.33"),
        (("--compute", 0.01), "smallest grid"),
        (("--within", "2%"), '"within": Expected'),
        (("--size", 8, "--data", "photos"), "Did you mean data.dataset?"),
        (("--within", 2, "--patch", 2), "search chooses"),
        (("--size", 16, "--patch", 5), "multiple"),
    ],
)
def test_an_impossible_size_or_budget_is_refused(cli, trained, flags, message):
    assert message in cli.refusal("adapt", trained, *flags)
    assert not Path("runs").exists()

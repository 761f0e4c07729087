"""Budgets of native passes, and of time on a fake clock."""

import itertools

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import vitpe
from tests.support.builders import column, read_adaptation
from vitpe.adaptation.data import DistillationDataModule
from vitpe.adaptation.student import choose_trainable
from vitpe.adaptation.targets import TargetStream


def test_the_learning_rate_has_decayed_when_the_time_is_up(cli, trained, monkeypatch):
    seconds = 0.0
    make_batch = DistillationDataModule.batch

    def make_batch_in_one_second(data, step):
        nonlocal seconds
        seconds += 1
        return make_batch(data, step)

    monkeypatch.setattr("time.monotonic", lambda: seconds)
    monkeypatch.setattr(DistillationDataModule, "batch", make_batch_in_one_second)
    cli("adapt", trained, "--size", 8, "--minutes", 0.5, "--data.memory_gb", 0.001, "--out", "adapted")
    assert read_adaptation("adapted")["steps"] == 30
    lrs = column("adapted/adaptation", "lr")
    assert lrs[-1] < 0.1 * max(lrs)


def test_a_job_with_no_time_left_to_train_still_writes_a_model(cli, trained, monkeypatch):
    clock = itertools.count(step=100)
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    cli("adapt", trained, "--size", 8, "--minutes", 1, "--out", "adapted")
    assert read_adaptation("adapted")["steps"] == 0
    assert vitpe.load("adapted").size == (8, 8)


@pytest.mark.parametrize(
    ("passes", "num_images", "target", "classes"),
    [
        (400, 80, {"size": 8}, None),
        (400, 5_000, {"size": 12}, None),
        (900, 50_000, {"compute": 0.4}, None),
        (900, 80, {"size": 24}, None),
        (2000, 80, {"size": 24}, []),
    ],
)
def test_a_job_takes_the_native_passes_that_it_was_given_as_torch_counts_them(
    trained, stripes, monkeypatch, passes, num_images, target, classes
):
    monkeypatch.setattr("vitpe.adaptation.schedule._VIEWS_PER_ROUND", 32)
    monkeypatch.setattr("vitpe.adaptation.schedule.choose_trainable", lambda *_: choose_trainable(num_images, 1))
    # At a tiny model's size, cutting the images and the tokens would be a large share of the operations.
    monkeypatch.setattr("vitpe.adaptation.data.random_boxes", lambda *_: None)
    monkeypatch.setattr("vitpe.adaptation.start.should_crop", lambda *_: False)
    # The last block skips the tokens that the head does not read, and that saving is not counted.
    monkeypatch.setattr("vitpe.models.attention.can_run_prefix_only", lambda *_: False)
    source = vitpe.load(trained, classes=classes)
    with FlopCounterMode(display=False) as native:
        source(torch.zeros(1, 3, 16, 16))
    with FlopCounterMode(display=False) as job:
        model = vitpe.adapt(source, {"dataset": stripes / "train", "batch_size": 4}, passes=passes, **target)

    results = model.provenance.history["adapted"]
    assert results["steps"] > 0
    assert 0.85 * passes < results["passes"] < 1.03 * passes
    assert job.get_total_flops() / native.get_total_flops() == pytest.approx(results["passes"], rel=0.12)


def test_a_larger_budget_reads_more_images_before_it_repeats_any(trained, stripes):
    jobs = [vitpe.adapt(trained, stripes / "train", size=8, passes=passes) for passes in (130, 160, 600)]
    small, medium, large = (job.provenance.history["adapted"] for job in jobs)
    assert small["lessons"] == small["images"] < medium["images"] == medium["lessons"] < large["images"] == 80
    assert large["lessons"] < 100


def test_no_round_is_begun_that_the_time_left_could_not_use(trained, monkeypatch):
    seconds = 0.0
    compute_targets = TargetStream._targets
    make_batch = DistillationDataModule.batch

    def take_a_second_for_each_view(stream, teacher_images, images, labels):
        nonlocal seconds
        seconds += len(images)
        return compute_targets(stream, teacher_images, images, labels)

    def take_longer_than_planned(data, step):
        nonlocal seconds
        seconds += 8
        return make_batch(data, step)

    monkeypatch.setattr("time.monotonic", lambda: seconds)
    monkeypatch.setattr("vitpe.adaptation.schedule._VIEWS_PER_ROUND", 32)
    monkeypatch.setattr(TargetStream, "_targets", take_a_second_for_each_view)
    monkeypatch.setattr(DistillationDataModule, "batch", take_longer_than_planned)
    vitpe.adapt(trained, {"batch_size": 8}, size=8, minutes=2.4)
    assert 130 < seconds <= 150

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


@pytest.mark.parametrize("target", [{"size": 8}, {"size": 12}])
def test_minutes_to_spare_do_not_loosen_a_limit_on_passes(trained, stripes, monkeypatch, target):
    monkeypatch.setattr("vitpe.adaptation.schedule._VIEWS_PER_ROUND", 32)
    monkeypatch.setattr("vitpe.adaptation.targets._MAX_BATCH_SIZE", 3)
    monkeypatch.setattr("time.monotonic", itertools.count(step=0.001).__next__)
    data = {"dataset": stripes / "train", "batch_size": 4}
    alone = vitpe.adapt(trained, data, passes=400, **target).provenance.history["adapted"]
    with_minutes = vitpe.adapt(trained, data, passes=400, minutes=60, **target).provenance.history["adapted"]
    assert with_minutes["passes"] == pytest.approx(400, rel=0.04)
    assert with_minutes["lessons"] == pytest.approx(alone["lessons"], rel=0.1)


@pytest.mark.parametrize(
    ("budget", "most_passes"), [({"size": 32, "passes": 1_500}, 1_600), ({"size": 8, "steps": 1}, 200)]
)
def test_the_final_score_leaves_the_budget_to_training(trained, stripes, monkeypatch, budget, most_passes):
    monkeypatch.setattr("vitpe.adaptation.start._MIN_TEST_IMAGES", 10)
    results = vitpe.adapt(trained, {"dataset": stripes, "batch_size": 4}, **budget).provenance.history["adapted"]
    test_passes = results["by_labels"]["images"] * (1 + 2 * results["compute"])
    assert test_passes < 0.15 * most_passes
    assert results["steps"] > 0
    assert results["passes"] < most_passes


def test_every_affordable_image_is_read_where_the_memory_holds_only_some(trained, stripes, monkeypatch):
    monkeypatch.setattr("vitpe.adaptation.targets._MAX_BATCH_SIZE", 4)
    source = vitpe.load(trained)
    view_bytes = []
    compute = TargetStream.compute

    def compute_and_measure(stream, *args):
        targets, num_views = compute(stream, *args)
        view_bytes.append(sum(tensor[0].nbytes for tensor in targets))
        return targets, num_views

    monkeypatch.setattr(TargetStream, "compute", compute_and_measure)
    vitpe.adapt(source, stripes / "train", size=8, steps=1)
    monkeypatch.setattr("vitpe.adaptation.targets.preload_bytes", lambda _: 60 * view_bytes[0])
    results = vitpe.adapt(source, stripes / "train", size=8, passes=400).provenance.history["adapted"]
    assert results["images"] == 80
    assert len(view_bytes) == 3


class FakeClock:
    """Time passes only for the teacher, at a second a view, and for the student's steps."""

    def __init__(self, monkeypatch, seconds_per_step):
        self.num_views = 0
        self.num_steps = 0
        self.seconds_per_step = seconds_per_step
        compute_targets = TargetStream._targets
        make_batch = DistillationDataModule.batch

        def count_views(stream, teacher_images, images, labels):
            self.num_views += len(images)
            return compute_targets(stream, teacher_images, images, labels)

        def count_steps(data, step):
            self.num_steps += 1
            return make_batch(data, step)

        monkeypatch.setattr("time.monotonic", self.seconds)
        monkeypatch.setattr("vitpe.adaptation.schedule._VIEWS_PER_ROUND", 32)
        monkeypatch.setattr(TargetStream, "_targets", count_views)
        monkeypatch.setattr(DistillationDataModule, "batch", count_steps)

    def seconds(self):
        return self.num_views + self.num_steps * self.seconds_per_step


@pytest.mark.parametrize("seconds_per_step", [1, 5, 8, 20])
def test_the_teacher_keeps_to_its_share_of_the_time_whatever_the_students_speed(trained, monkeypatch, seconds_per_step):
    clock = FakeClock(monkeypatch, seconds_per_step)
    results = vitpe.adapt(trained, {"batch_size": 8}, size=8, minutes=2.4).provenance.history["adapted"]
    assert clock.seconds() == pytest.approx(144, abs=max(seconds_per_step, 6))
    assert 32 <= clock.num_views <= 0.67 * 144
    assert results["lessons"] == clock.num_views

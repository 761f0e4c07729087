"""Time budgets, on a fake clock."""

import itertools

import vitpe
from tests.support.builders import column, read_adaptation
from vitpe.adaptation.data import DistillationDataModule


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

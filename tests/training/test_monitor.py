"""What a run reports as it goes: the time left, a divergence, and in the end its plots."""

import itertools
import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import vitpe
from tests.support.builders import create_tiny, weights
from tests.support.mishaps import suggested
from tests.training.helpers import saved_step
from vitpe.data.config import ResolutionConfig
from vitpe.data.sampler import BatchSchedule, SizeSchedule
from vitpe.report.page import as_svg
from vitpe.training import monitor
from vitpe.training.classifier import Classifier
from vitpe.training.monitor import TABLE_COLUMNS, TrainingMonitor
from vitpe.training.plots import training_plots
from vitpe.training.trainer import TrainingHistory


def test_the_time_estimate_allows_for_the_sizes_to_come(train, monkeypatch):
    """On a fake clock, a step takes a second for each 256 pixels."""
    clock = SimpleNamespace(now=0.0)
    on_train_batch_end = TrainingMonitor.on_train_batch_end

    def advance_clock(callback, trainer, module, outputs, batch, batch_idx):
        num_pixels = batch[0][:, 0].numel()
        clock.now += num_pixels / 256
        on_train_batch_end(callback, trainer, module, outputs, batch, batch_idx)

    monkeypatch.setattr(monitor, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(TrainingMonitor, "on_train_batch_end", advance_clock)
    outcome = train("--resolution.grow_from", 0.5, "--trainer.max_epochs", 2)
    # The estimate comes after two steps of four seconds.
    assert f"training will take about {clock.now - 8:.0f} seconds" in outcome.err


def test_the_pixel_counts_behind_the_estimate_are_those_of_the_batches():
    sizes = SizeSchedule(sizes=((8, 8), (12, 20)), shares=(0.5, 0.5))
    schedule = BatchSchedule(50, sizes, batch_sizes=[16, 7], seed=0, max_epochs=3, batches_per_step=2)
    plans = [plan for epoch in range(3) for plan in schedule.plans(epoch)]
    pixels_per_batch = [len(plan.indices) * math.prod(plan.size) for plan in plans]
    pixels_before_batch = list(itertools.accumulate(pixels_per_batch, initial=0))
    assert [schedule.pixels_before(step) for step in range(schedule.num_steps + 1)] == pixels_before_batch[::2]


@pytest.mark.slow
def test_only_a_shortened_run_says_how_long_all_its_epochs_would_take(train):
    shortened = train("--trainer.max_epochs", 10**7, "--trainer.max_steps", 2, out="shortened")
    assert re.search(r"it would take about [\d,]+ days", shortened.err)
    assert "would take" not in train().err


def test_a_loss_that_is_not_finite_stops_the_run_before_it_saves(train, monkeypatch):
    training_step = Classifier.training_step

    def infinite_in_the_second_epoch(module, *args):
        return training_step(module, *args) / (1 - module.current_epoch)

    monkeypatch.setattr(Classifier, "training_step", infinite_in_the_second_epoch)
    outcome = train("--trainer.max_epochs", 2, status=2)
    assert "The loss became NaN or infinite at step 7" in outcome.err
    assert "lower optim.lr" in outcome.err
    assert suggested(outcome.err) is None
    assert saved_step("run") == 6
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


def test_a_runs_report_has_its_training_plots(trained):
    report = (trained / "report.html").read_text()
    for title in ("Loss", "Validation accuracy", "Learning rate", "Speed", "A training batch", "Table: "):
        assert title in report


@pytest.mark.plots
def test_the_training_plots_draw_every_curve_and_table_map_and_a_batch(stripes):
    accuracy_columns = ("val_top1", "val_top1_8", "val_balanced_top1", "val_map")
    columns = ("train_loss", "val_loss", *accuracy_columns, "lr", "images_per_second", *TABLE_COLUMNS)
    curves = {name: ([500, 1000], [index + 1.0, index + 2.0]) for index, name in enumerate(columns)}
    table_maps = {0: torch.rand(4, 4), 1000: torch.rand(4, 4)}
    history = TrainingHistory(1000, True, 1.0, curves, table_maps, 1000, start_score=SimpleNamespace(top1=2.5))
    data = vitpe.ImageDataModule(stripes, batch_size=8, augment={"crop_scale": 1, "crop_ratio": 1})
    loader = data.plan_training(create_tiny(), ResolutionConfig(), seed=0, max_epochs=1, max_steps=None)

    plots = training_plots(history, loader)
    assert [plot.is_detail for plot in plots] == [plot.title.startswith("Table") for plot in plots]
    lines = [(list(line.get_xdata()), list(line.get_ydata())) for plot in plots for line in plot.figure.axes[0].lines]
    assert lines.pop(6) == ([0, 1000], [2.5, 2.5])
    assert lines == list(curves.values())

    first_image = loader.split.images.open(next(loader.schedule.plans(0)).indices[0])
    shown = plots.pop(4).figure.axes[0].images[0].get_array()[1:17, 1:17]
    assert np.abs(255 * shown - np.asarray(first_image)).max() < 1

    texts_by_plot = [
        ("Cross-entropy", "training", "validation"),
        ("Top-1 (%)", "at its own size", "at 8", "balanced", "mAP", "before fine-tuning"),
        ("nearest the head",),
        ("Images per second",),
        ("Mean cosine",),
        ("Directions",),
        ("Times the patch embeddings",),
        ("step 0", "step 1,000"),
    ]
    for plot, texts in zip(plots, texts_by_plot, strict=True):
        svg = as_svg(plot.figure).decode()
        for text in texts:
            assert text in svg

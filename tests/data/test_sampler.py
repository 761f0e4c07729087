"""Which images each training step sees, and at what size."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import column, read_checkpoint, read_results
from vitpe.data.augment import draw_augmentation
from vitpe.data.config import ResolutionConfig
from vitpe.data.sampler import BatchSchedule, SizeSchedule
from vitpe.training.classifier import Classifier

ORDERS = ["even", "random", "progressive"]


def plans_from(schedule, step=0):
    """Return the plans of all ranks, from a step to the end of the run."""
    first_epoch = schedule.epoch_of(step)
    plans = list(schedule.plans(first_epoch, skip_steps=step - schedule.first_step(first_epoch)))
    for epoch in schedule.epochs_after(first_epoch):
        plans += schedule.plans(epoch)
    return plans


def comparable(plans):
    return [plan._replace(indices=plan.indices.tolist()) for plan in plans]


@st.composite
def schedules(draw):
    batch_sizes = draw(st.lists(st.integers(1, 30), min_size=1, max_size=3))
    num_sizes = len(batch_sizes)
    size_schedule = SizeSchedule(
        sizes=((4, 4), (8, 8), (12, 12))[:num_sizes],
        shares=(1 / num_sizes,) * num_sizes,
        order=draw(st.sampled_from(ORDERS)),
    )
    return BatchSchedule(
        num_images=draw(st.integers(1, 120)),
        size_schedule=size_schedule,
        batch_sizes=batch_sizes,
        seed=0,
        max_epochs=draw(st.integers(1, 4)),
        batches_per_step=draw(st.integers(1, 4)),
    )


@given(schedules())
def test_each_image_is_seen_once_per_epoch(schedule):
    indices = np.concatenate([plan.indices for plan in plans_from(schedule) if plan.loss_weight])
    indices_by_epoch = indices.reshape(schedule.max_epochs, schedule.num_images)
    assert (np.sort(indices_by_epoch) == np.arange(schedule.num_images)).all()


@given(schedules())
def test_the_batches_of_a_step_have_one_size_different_seeds_and_a_mean_weight_of_one(schedule):
    plans = plans_from(schedule)
    assert len(plans) == schedule.num_steps * schedule.batches_per_step
    assert len({plan.seed for plan in plans}) == len(plans)
    for start in range(0, len(plans), schedule.batches_per_step):
        step_plans = plans[start : start + schedule.batches_per_step]
        assert len({plan.size for plan in step_plans}) == 1
        assert np.mean([plan.loss_weight * len(plan.indices) for plan in step_plans]) == pytest.approx(1)


@given(schedules(), st.floats(0, 1))
def test_starting_at_any_step_gives_the_rest_of_the_run(schedule, progress):
    step = int(progress * schedule.num_steps)
    expected = plans_from(schedule)[step * schedule.batches_per_step :]
    assert comparable(plans_from(schedule, step)) == comparable(expected)


@pytest.mark.parametrize("length", [{"max_steps": 400}, {"max_epochs": 8}])
@pytest.mark.parametrize("order", ORDERS)
def test_sizes_get_their_shares_of_the_steps(length, order):
    size_schedule = SizeSchedule(sizes=((8, 8), (16, 16)), shares=(0.25, 0.75), order=order)
    schedule = BatchSchedule(1000, size_schedule, batch_sizes=[20, 5], seed=0, **length)
    sides = [plan.size[0] for plan in plans_from(schedule)]
    assert sides.count(8) / len(sides) == pytest.approx(0.25, abs=0.05)
    assert (sides == sorted(sides)) == (order == "progressive")


@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.integers(1, 60))
def test_in_even_order_every_window_of_steps_has_about_the_shares(weights, window):
    sizes = tuple((side, side) for side in range(1, len(weights) + 1))
    shares = tuple(weight / sum(weights) for weight in weights)
    size_schedule = SizeSchedule(sizes, shares, order="even")
    plans = plans_from(BatchSchedule(100, size_schedule, batch_sizes=[4] * len(sizes), seed=0, max_steps=120))
    for size, share in zip(sizes, shares, strict=True):
        is_at_size = [plan.size == size for plan in plans]
        counts = np.convolve(is_at_size, np.ones(window), "valid")
        assert np.abs(counts - share * window).max() < 2.5


@pytest.mark.parametrize(("epoch_limit", "num_steps"), [(3, 6), (0.5, 10), (1.0, 20), (50, 20)])
def test_an_epoch_can_be_cut_short(epoch_limit, num_steps):
    size_schedule = SizeSchedule(sizes=((8, 8),))
    schedule = BatchSchedule(100, size_schedule, batch_sizes=[10], seed=0, max_epochs=2, epoch_limit=epoch_limit)
    assert schedule.num_steps == num_steps


def test_a_range_holds_every_multiple_of_the_patch_within_the_aspect():
    config = ResolutionConfig(range=(7, 17), aspect=1.5)
    shares = dict(config.training_sizes(native_size=(8, 8), patch=(4, 4)))
    assert set(shares) == {(8, 8), (8, 12), (12, 8), (12, 12), (12, 16), (16, 12), (16, 16)}
    assert shares[8, 8] + shares[8, 12] == pytest.approx(1 / 3)


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 16), st.floats(0.01, 1))
def test_growing_adds_a_patch_at_a_time_with_as_many_pixels_at_each_size(rows, columns, patch, grow_from):
    native_size = (rows * patch, columns * patch)
    shares = dict(ResolutionConfig(grow_from=grow_from).training_sizes(native_size, (patch, patch)))
    sizes = list(shares)
    assert sizes[-1] == native_size

    longer_sides = [max(size) for size in sizes]
    assert abs(longer_sides[0] - grow_from * max(native_size)) <= patch
    assert longer_sides == list(range(longer_sides[0], max(native_size) + 1, patch))

    pixels = [math.prod(size) * share for size, share in shares.items()]
    assert min(pixels) == pytest.approx(max(pixels))


@given(st.integers(1, 600), st.integers(1, 3))
def test_however_short_a_growing_run_is_it_ends_at_its_size(num_images, max_epochs):
    size_schedule = SizeSchedule.from_config(ResolutionConfig(grow_from=0.5), native_size=(32, 32), patch=(4, 4))
    batch_sizes = [96] * len(size_schedule.sizes)
    schedule = BatchSchedule(num_images, size_schedule, batch_sizes, seed=0, max_epochs=max_epochs)
    assert plans_from(schedule)[-1].size == (32, 32)


def test_a_run_trains_and_validates_at_several_sizes(train, monkeypatch):
    training_step = Classifier.training_step
    shapes = []

    def record_shape(module, batch, batch_idx):
        shapes.append(tuple(batch.images.shape))
        return training_step(module, batch, batch_idx)

    monkeypatch.setattr(Classifier, "training_step", record_shape)
    flags = ("--resolution.sizes", "[8,16x32]", "--resolution.batch_follows", "true", "--resolution.val_sizes", "[8]")
    train(*flags, "--trainer.max_epochs", 4, "--sweep.sizes", "[8]")
    assert {(64, 3, 8, 8), (8, 3, 16, 32)} <= set(shapes)
    assert sum(shape[0] for shape in shapes) == 4 * 96
    assert read_checkpoint("run/last.ckpt")["vitpe"]["model"]["grid"] == (4, 4)
    assert column("run", "val_top1_8")[-1] == pytest.approx(read_results("run")["rows"][0]["top1"], abs=1e-3)


def test_only_the_largest_size_is_blurred(train, monkeypatch):
    blur_by_side = {}

    def record_blur(count, size, config, seed):
        blur_by_side[size[0]] = config.blur
        return draw_augmentation(count, size, config, seed)

    monkeypatch.setattr("vitpe.data.train_batches.draw_augmentation", record_blur)
    train("--resolution.grow_from", 0.5, "--augment.blur", 0.7, "--trainer.max_epochs", 2)
    assert blur_by_side == {8: 0, 12: 0, 16: 0.7}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--resolution.sizes", "[16,30]"), "Use 28 or 32"),
        (("--resolution.val_sizes", "[30]"), "Use 28 or 32"),
        (("--resolution.sizes", "[8,16]", "--resolution.shares", "[1]"), "one number"),
        (("--resolution.range", "[24,8]"), "[least, most]"),
        (("--resolution.range", "[8,99999999]"), "limit"),
        (("--resolution.range", "[8,24]", "--resolution.sizes", "[8]"), "both set"),
        (("--trainer.max_epochs", 10**9), "limit"),
    ],
)
def test_an_impossible_schedule_is_refused(train, flags, message):
    assert message in train(*flags, status=2).err


def test_the_training_sizes_must_span_the_native_size(train):
    assert "trains only at 8, 12" in train("--resolution.sizes", "[8,12]", status=2).err
    assert "at size 8, 20 " in train("--resolution.sizes", "[8,20]", out="spanned").err

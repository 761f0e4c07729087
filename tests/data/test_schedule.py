import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import column, read_checkpoint, read_results
from vitpe.data.augment import draw_augmentation
from vitpe.data.config import ResolutionConfig
from vitpe.data.sampler import BatchSchedule
from vitpe.training.classifier import Classifier

ORDERS = ["even", "random", "progressive"]


def every_plan(schedule, step=0):
    plans = []
    while step < schedule.steps:
        epoch = list(schedule.plans(step))
        plans, step = plans + epoch, step + len(epoch) // schedule.parts
    return plans


def comparable(plans):
    return [(plan.indices.tolist(), *plan[1:]) for plan in plans]


schedules = st.builds(
    lambda images, batches, parts, order, epochs: BatchSchedule(
        images,
        [Stage((4 * (place + 1),) * 2, 1 / len(batches), batch) for place, batch in enumerate(batches)],
        seed=0,
        max_epochs=epochs,
        order=order,
        parts=parts,
    ),
    st.integers(1, 120),
    st.lists(st.integers(1, 30), min_size=1, max_size=3),
    st.integers(1, 4),
    st.sampled_from(ORDERS),
    st.integers(1, 4),
)


@given(schedules)
def test_each_image_is_seen_once_per_epoch_and_each_step_weighs_one(schedule):
    plans = every_plan(schedule)
    seen = np.concatenate([plan.indices for plan in plans if plan.weight]).reshape(schedule.max_epochs, schedule.images)
    assert (np.sort(seen) == np.arange(schedule.images)).all()
    assert len(plans) == schedule.steps * schedule.parts
    for start in range(0, len(plans), schedule.parts):
        step = plans[start : start + schedule.parts]
        assert len({plan.size for plan in step}) == 1
        assert np.mean([plan.weight * len(plan.indices) for plan in step]) == pytest.approx(1)
    assert len({plan.seed for plan in plans}) == len(plans)


@given(schedules, st.floats(0, 1))
def test_starting_at_any_step_gives_the_rest(schedule, share):
    step = int(share * schedule.steps)
    assert comparable(every_plan(schedule, step)) == comparable(every_plan(schedule))[step * schedule.parts :]


@pytest.mark.parametrize("length", [{"max_steps": 400}, {"max_epochs": 8}])
@pytest.mark.parametrize("order", ORDERS)
def test_sizes_get_their_shares_of_the_steps(length, order):
    stages = [Stage((8, 8), 0.25, 20), Stage((16, 16), 0.75, 5)]
    sides = [plan.size[0] for plan in every_plan(BatchSchedule(1000, stages, 0, order=order, **length))]
    assert np.mean(np.equal(sides, 8)) == pytest.approx(0.25, abs=0.05)
    assert (sides == sorted(sides)) == (order == "progressive")


@given(st.lists(st.integers(1, 9), min_size=2, max_size=5), st.integers(1, 60))
def test_in_even_order_every_stretch_of_steps_has_about_the_shares(weights, stretch):
    stages = [Stage((place, place), weight / sum(weights), 4) for place, weight in enumerate(weights)]
    places = [plan.size[0] for plan in every_plan(BatchSchedule(100, stages, 0, max_steps=120, order="even"))]
    for place, stage in enumerate(stages):
        counts = np.convolve(np.equal(places, place), np.ones(stretch), "valid")
        assert np.abs(counts - stage.share * stretch).max() < 2.5


@pytest.mark.parametrize(("limit", "steps"), [(3, 6), (0.5, 10), (1.0, 20), (50, 20)])
def test_an_epoch_can_be_cut_short(limit, steps):
    assert BatchSchedule(100, [Stage((8, 8), 1, 10)], 0, max_epochs=2, limit=limit).steps == steps


def test_a_range_holds_every_multiple_within_the_aspect():
    sizes = dict(ResolutionConfig(range=(7, 17), aspect=1.5).training_sizes((8, 8), (4, 4)))
    assert set(sizes) == {(8, 8), (8, 12), (12, 8), (12, 12), (12, 16), (16, 12), (16, 16)}
    assert sizes[8, 8] + sizes[8, 12] == pytest.approx(1 / 3)


def test_a_run_trains_and_validates_at_several_sizes(train, monkeypatch):
    shapes, original = [], Classifier.training_step

    def step(module, batch, index):
        shapes.append(tuple(batch[0].shape))
        return original(module, batch, index)

    monkeypatch.setattr(Classifier, "training_step", step)
    flags = ("--resolution.sizes", "[8,16x32]", "--resolution.batch_follows", "true", "--resolution.val_sizes", "[8]")
    train(*flags, "--trainer.max_epochs", 4, "--sweep.sizes", "[8]")
    assert {(64, 3, 8, 8), (8, 3, 16, 32)} <= set(shapes)
    assert sum(shape[0] for shape in shapes) == 4 * 96
    assert read_checkpoint("run/last.ckpt")["vitpe"]["model"]["grid"] == (4, 4)
    assert column("run", "val_top1_8")[-1] == pytest.approx(read_results("run")["rows"][0]["top1"], abs=1e-3)


@pytest.mark.parametrize(
    ("flags", "words"),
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
def test_impossible_schedules_are_refused(train, flags, words):
    assert words in train(*flags, status=2).err


@given(st.integers(1, 20), st.integers(1, 20), st.integers(1, 16), st.floats(0.01, 1))
def test_growing_ends_at_the_size_with_equal_compute_on_the_way(rows, columns, patch, start):
    own = (rows * patch, columns * patch)
    stages = ResolutionConfig(grow_from=start).training_sizes(own, (patch, patch))
    longest = [max(size) for size, _ in stages]
    assert stages[-1][0] == own and longest == list(range(longest[0], max(own) + 1, patch))
    assert abs(longest[0] - start * max(own)) <= patch
    assert [size[0] * size[1] * share for size, share in stages] == pytest.approx(
        [own[0] * own[1] * stages[-1][1]] * len(stages)
    )


def test_a_size_that_the_training_sizes_do_not_span_is_refused(train):
    assert "trains only at 8, 12" in train("--resolution.sizes", "[8,12]", status=2).err
    assert "at size 8, 20 " in train("--resolution.sizes", "[8,20]", out="spanned").err.replace("20, 8", "8, 20")


def test_only_the_largest_size_is_blurred(train, monkeypatch):
    blurs = {}

    def recording(count, size, config, seed):
        blurs[size[0]] = config.blur
        return draw_augmentation(count, size, config, seed)

    monkeypatch.setattr("vitpe.data.loading.train_batches.draw_augmentation", recording)
    train("--resolution.grow_from", 0.5, "--augment.blur", 0.7, "--trainer.max_epochs", 2)
    assert blurs == {8: 0, 12: 0, 16: 0.7}


@given(st.integers(1, 600), st.integers(1, 3))
def test_however_short_a_growing_run_is_it_ends_at_its_size(images, epochs):
    stages = [
        Stage(size, share, 96) for size, share in ResolutionConfig(grow_from=0.5).training_sizes((32, 32), (4, 4))
    ]
    schedule = BatchSchedule(images, stages, 0, max_epochs=epochs, order="progressive")
    assert next(schedule.plans(schedule.steps - 1)).size == (32, 32)

"""`adapt` to a budget of accuracy or of compute."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vitpe
from tests.support.builders import read_adaptation, tiny_vit, write_stripes
from vitpe.adaptation import job
from vitpe.adaptation.search import candidate_patches, compute_share, search, smaller_grids
from vitpe.adaptation.targets import TargetStream
from vitpe.adaptation.validation import ValidationMetrics
from vitpe.evaluation.auto import initial_resize
from vitpe.evaluation.metrics import expected_accuracy_loss
from vitpe.models.resize import resize_model, with_patch_size
from vitpe.models.vit import forward_flops


def test_the_best_at_a_share_of_the_compute_is_scored_as_eval_scores_it(cli, trained):
    printed = cli("adapt", trained, "--compute", 0.65, "--steps", 20, "--out", "cheap").out
    record, (row,) = (
        read_adaptation("cheap"),
        vitpe.evaluate("cheap", sizes=[vitpe.load("cheap").size], methods="timm").rows,
    )
    native = vitpe.evaluate(trained, sizes=[16], methods="timm").native
    assert (row.tokens, row.gflops / native.gflops) == (10, pytest.approx(record["compute"])) and record[
        "compute"
    ] <= 0.65
    assert len({tuple(each["patch"]) for each in record["candidates"]}) > 1
    final = record["final"]
    assert (final["images"], final["top1"], final["native"]) == pytest.approx((60, row.top1, native.top1))
    assert "(chosen)" in printed and "did not use" in Path("cheap/adaptation/report.html").read_text()


def test_the_search_the_training_and_the_score_share_no_image(trained, monkeypatch):
    used, set_exam, teach = [], job.set_exam, TargetStream.teach

    def names(split):
        used.append({split.images.name(index) for index in range(len(split))})

    monkeypatch.setattr(job, "set_exam", lambda *given, **more: names(given[1]) or set_exam(*given, **more))
    monkeypatch.setattr(TargetStream, "teach", lambda *given: names(given[0].split) or teach(*given))
    data = write_stripes(Path("more"), counts=(("unused", 60), ("new", 32))) / "new"
    final = vitpe.adapt(trained, data, within=100, steps=2).provenance.history["adapted"]["final"]
    assert len(used) == 3 and sum(map(len, used)) == len(set.union(*used)) == 96
    assert (final["images"], final["verdict"]) == (len(used[2]), "holds")


def test_without_labels_the_score_is_called_an_estimate_and_few_images_prove_nothing(cli, trained):
    Path("photos").mkdir()
    for path in (write_stripes(Path("more"), counts=(("unused", 60), ("new", 32))) / "new").rglob("*.png"):
        Path("photos", f"{path.parent.name}{path.name}").write_bytes(path.read_bytes())
    printed = cli("adapt", trained, "--within", 0.5, "--steps", 2, "--data.dataset", "photos", "--out", "cheap").out
    assert "an estimated" in printed and read_adaptation("cheap")["final"]["verdict"] != "holds"


@pytest.mark.parametrize(("within", "compute", "side"), [(0, None, 11), (2.1, None, 9), (99, None, 2), (2.1, 0.2, 6)])
def test_the_search_finds_a_planted_grid_and_patch(within, compute, side):
    model = tiny_vit((48, 48))

    def mark(moved):
        loss = torch.tensor([(12 - moved.grid_at(moved.size)[0]) / 100])
        return ValidationMetrics(1 - loss, torch.tensor([-abs(moved.patch[0] - 3.0)]), loss, loss)

    calibration = SimpleNamespace(choose=lambda size: initial_resize(model, size))
    move, _ = search(SimpleNamespace(teacher=model, mark=mark, calibration=lambda: calibration), within, compute)
    assert (move.size, move.patch) == ((3 * side, 3 * side), (3, 3))


@given(st.integers(3, 9), st.integers(1, 9), st.data())
def test_every_candidate_is_smaller_and_costs_what_the_search_says(rows, columns, data):
    model = tiny_vit((4 * rows, 4 * columns))
    grid = data.draw(st.sampled_from(smaller_grids(model)))
    patch = data.draw(st.sampled_from(candidate_patches(model, grid)))
    moved = resize_model(model, with_patch_size(initial_resize(model, (4 * grid[0], 4 * grid[1])), model, patch))
    assert (moved.grid_at(moved.size), moved.patch) == (grid, patch)
    assert moved.size[0] <= model.size[0] and moved.size[1] <= model.size[1]
    share = forward_flops(moved, moved.size) / forward_flops(model, model.size)
    assert compute_share(model, grid, patch) == pytest.approx(share) and share < 1


def test_the_estimate_is_near_the_true_loss_of_a_calibrated_model_and_not_below_it():
    native = 4 * torch.randn(40_000, 10)
    truth, other = torch.multinomial(native.softmax(1), 1)[:, 0], native + 2 * torch.randn_like(native)
    lost = np.subtract(*((logits.argmax(1) == truth).double().mean().item() for logits in (native, other)))
    assert lost <= expected_accuracy_loss(other, native, True).mean() < 1.3 * lost


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ((), "either --size"),
        (("--size", 8, "--within", 2), "either --size"),
        (("--compute", 33), "such as 0.33"),
        (("--compute", 0.01), "smallest grid"),
        (("--within", "2%"), "--within cannot be"),
        (("--within", 2, "--patch", 2), "search chooses"),
        (("--size", 16, "--patch", 5), "multiple"),
    ],
)
def test_a_budget_that_cannot_be_met_or_read_is_refused(cli, trained, flags, cause):
    assert cause in cli.refusal("adapt", trained, *flags)
    assert not Path("runs").exists()

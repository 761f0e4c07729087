"""`adapt` to a budget of accuracy or of compute."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vitpe
from tests.support.builders import read_adaptation, tiny_vit, write_stripes
from vitpe.adaptation.search import candidate_patches, compute_share, search, smaller_grids
from vitpe.adaptation.targets import TargetStream
from vitpe.adaptation.validation import ValidationMetrics, ValidationSet
from vitpe.evaluation.auto import initial_resize
from vitpe.models.resize import resize_model, with_patch_size
from vitpe.models.vit import forward_flops


@pytest.fixture(scope="module")
def unseen_stripes(tmp_path_factory):
    """Class folders of 96 images that `trained` has not seen."""
    # The first split takes the random draws that made `stripes`.
    root = write_stripes(tmp_path_factory.mktemp("data"), counts=(("unused", 60), ("new", 32)))
    return root / "new"


def test_the_best_model_at_a_share_of_the_compute_is_scored_as_eval_scores_it(cli, trained):
    printed = cli("adapt", trained, "--compute", 0.65, "--steps", 20, "--out", "cheap").out
    results = read_adaptation("cheap")
    row = vitpe.evaluate("cheap", sizes=[vitpe.load("cheap").size], methods="timm").native
    native_row = vitpe.evaluate(trained, sizes=[16], methods="timm").native

    assert row.tokens == 10
    assert results["compute"] == pytest.approx(row.gflops / native_row.gflops)
    assert results["compute"] <= 0.65
    assert len({tuple(candidate["patch"]) for candidate in results["candidates"]}) > 1
    assert results["final"]["images"] == 60
    assert results["final"]["top1"] == pytest.approx(row.top1)
    assert results["final"]["native"] == pytest.approx(native_row.top1)
    assert "(chosen)" in printed
    assert "did not use" in Path("cheap/adaptation/report.html").read_text()


def test_the_search_the_training_and_the_final_score_share_no_image(trained, unseen_stripes, monkeypatch):
    compute_validation_set = ValidationSet.compute
    compute_targets = TargetStream.compute
    splits = []

    def record_validation_split(teacher, split, *args, **kwargs):
        splits.append(split)
        return compute_validation_set(teacher, split, *args, **kwargs)

    def record_training_split(stream, *args):
        splits.append(stream.split)
        return compute_targets(stream, *args)

    monkeypatch.setattr(ValidationSet, "compute", record_validation_split)
    monkeypatch.setattr(TargetStream, "compute", record_training_split)
    model = vitpe.adapt(trained, unseen_stripes, within=100, steps=2)

    val_split, train_split, test_split = splits
    assert len(val_split) + len(train_split) + len(test_split) == 96
    assert len({split.images.name(index) for split in splits for index in range(len(split))}) == 96
    final = model.provenance.history["adapted"]["final"]
    assert final["images"] == len(test_split)
    assert final["verdict"] == "holds"


def test_within_does_not_judge_a_size_by_images_that_the_source_has_learned(trained, stripes, monkeypatch):
    compute_validation_set = ValidationSet.compute
    names = []

    def record_names(teacher, split, *args, **kwargs):
        names.append({split.images.name(index) for index in range(len(split))})
        return compute_validation_set(teacher, split, *args, **kwargs)

    monkeypatch.setattr(ValidationSet, "compute", record_names)
    model = vitpe.adapt(trained, within=100, steps=20)
    searched, scored = names
    assert searched | scored <= {str(path) for path in stripes.glob("val/*/*.png")}
    assert not searched & scored
    assert model.provenance.history["adapted"]["images"] == 96
    assert vitpe.evaluate(model, sizes=[model.size], methods="timm").native.n == 60 - len(searched)

    with pytest.raises(ValueError, match="images that are new to the model"):
        vitpe.adapt(trained, stripes / "train", within=100, steps=1)


def test_without_labels_the_score_is_called_an_estimate_and_few_images_prove_nothing(cli, trained, unseen_stripes):
    Path("photos").mkdir()
    for path in unseen_stripes.glob("*/*.png"):
        shutil.copy(path, f"photos/{path.parent.name}{path.name}")
    printed = cli("adapt", trained, "--within", 0.5, "--steps", 2, "--data.dataset", "photos", "--out", "cheap").out
    assert "estimated without labels" in printed
    assert "an estimated" in printed
    assert read_adaptation("cheap")["final"]["verdict"] != "holds"


class FakeValidationSet:
    """A model loses a point for each row that its grid lacks, and is most similar to the teacher at patch size 3."""

    def __init__(self, teacher):
        self.teacher = teacher

    def evaluate(self, model):
        teacher_rows, _ = self.teacher.grid_at(self.teacher.size)
        rows, _ = model.grid_at(model.size)
        loss = torch.tensor([(teacher_rows - rows) / 100])
        similarity = torch.tensor([-abs(model.patch[0] - 3.0)])
        return ValidationMetrics(agreement=1 - loss, similarity=similarity, expected_loss=loss, outputs=None)

    def calibrate(self, size):
        return initial_resize(self.teacher, size)


@pytest.mark.parametrize(("within", "compute", "rows"), [(0, None, 11), (2.1, None, 9), (99, None, 2), (2.1, 0.2, 6)])
def test_the_search_finds_a_planted_grid_and_patch(within, compute, rows):
    resize, _ = search(FakeValidationSet(tiny_vit((48, 48))), within, compute)
    assert resize.size == (3 * rows, 3 * rows)
    assert resize.patch == (3, 3)


@pytest.mark.parametrize(
    ("within", "compute", "warning"),
    [
        (2.1, None, None),
        (0.7, None, None),
        (0.5, None, "--within 0.5. The largest is taken: 33, which loses 1.0 points"),
        (2.1, 0.2, "--within 2.1. The largest that --compute 0.2 allows is taken: 18, which loses 6.0 points"),
    ],
)
def test_the_search_warns_if_no_size_should_meet_the_budget(within, compute, warning, caplog):
    search(FakeValidationSet(tiny_vit((48, 48))), within, compute)
    assert warning in caplog.text if warning else "No size" not in caplog.text


@given(st.integers(3, 9), st.integers(1, 9), st.data())
def test_every_candidate_is_smaller_and_costs_what_the_search_says(rows, columns, data):
    model = tiny_vit((4 * rows, 4 * columns))
    grid = data.draw(st.sampled_from(smaller_grids(model)))
    patch = data.draw(st.sampled_from(candidate_patches(model, grid)))
    resize = with_patch_size(initial_resize(model, (4 * grid[0], 4 * grid[1])), model, patch)
    resized = resize_model(model, resize)

    assert resized.grid_at(resized.size) == grid
    assert resized.patch == patch
    assert resized.size[0] <= model.size[0]
    assert resized.size[1] <= model.size[1]
    share = forward_flops(resized, resized.size) / forward_flops(model, model.size)
    assert compute_share(model, grid, patch) == pytest.approx(share)
    assert share < 1


def test_with_labels_the_search_measures_each_loss(trained, monkeypatch):
    monkeypatch.setattr("vitpe.adaptation.validation.expected_accuracy_loss", lambda outputs, *_: torch.ones(1))
    estimated = vitpe.adapt(trained, within=2, steps=1, labels=False)
    measured = vitpe.adapt(trained, within=2, steps=1)
    assert {candidate["loss"] for candidate in estimated.provenance.history["adapted"]["candidates"]} == {100}
    results = measured.provenance.history["adapted"]
    images_lost = [candidate["loss"] * results["held_out"] / 100 for candidate in results["candidates"]]
    assert images_lost == pytest.approx([round(count) for count in images_lost])
    assert max(images_lost) < results["held_out"]


def test_within_asks_for_labels_where_an_image_may_have_several():
    model = tiny_vit((48, 48))
    model.spec = replace(model.spec, multi_label=True)
    with pytest.raises(ValueError, match="needs labelled images"):
        search(FakeValidationSet(model), within=2, compute=None)

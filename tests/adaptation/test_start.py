"""Choosing the size that the teacher runs at."""

import pytest
import torch

import vitpe
from tests.support.builders import read_adaptation, tiny_vit
from tests.support.mishaps import interrupt_at
from vitpe.adaptation.start import choose_teacher
from vitpe.adaptation.validation import ValidationMetrics
from vitpe.evaluation.auto import initial_resize
from vitpe.models.resize import resize_model


class FakeValidationSet:
    """A model's similarity to the source is a given one for each number of rows in its grid."""

    def __init__(self, similarities):
        self.teacher = tiny_vit((56, 56))
        self.similarities = similarities

    def calibrate(self, size):
        return initial_resize(self.teacher, size)

    def evaluate(self, model):
        rows, _ = model.grid_at(model.size)
        return ValidationMetrics(None, torch.tensor([self.similarities(rows)]), None, None)


@pytest.mark.parametrize(
    ("similarities", "student_side", "num_images", "passes", "teacher_side"),
    [
        pytest.param(lambda rows: 0.9, 16, 50_000, 2_500, 36, id="the cheapest"),
        pytest.param(lambda rows: 0.9 if rows > 9 else 0.7, 16, 50_000, 2_500, 44, id="the cheapest is too far off"),
        pytest.param(lambda rows: 0.7, 16, 50_000, 2_500, None, id="all are too far off"),
        pytest.param(lambda rows: 0.9, 40, 50_000, 2_500, None, id="the student is nearly as large"),
        pytest.param(lambda rows: 0.9, 16, 50_000, 40_000, 44, id="a larger one can read every image"),
        pytest.param(lambda rows: 0.9, 16, 500, 2_500, None, id="few images"),
        pytest.param(lambda rows: 0.9, 16, 50_000, 300, None, id="a short job"),
    ],
)
def test_the_teacher_is_the_cheapest_that_is_much_nearer_the_source_than_the_student(
    similarities, student_side, num_images, passes, teacher_side
):
    val_set = FakeValidationSet(similarities)
    student = resize_model(val_set.teacher, val_set.calibrate((student_side, student_side)))
    resize = choose_teacher(val_set, student, student_similarity=40, num_images=num_images, passes=passes)
    assert (resize and resize.size[0]) == teacher_side


def test_a_job_with_a_smaller_teacher_resumes_to_the_same_weights(trained, monkeypatch):
    def smaller_teacher(val_set, *args):
        return initial_resize(val_set.teacher, (12, 12))

    native = vitpe.adapt(trained, size=8, steps=12)
    monkeypatch.setattr("vitpe.adaptation.start.choose_teacher", smaller_teacher)
    whole = vitpe.adapt(trained, size=8, steps=12)
    assert whole.checksum() != native.checksum()

    interrupt_at(monkeypatch, 5)
    vitpe.adapt(trained, size=8, steps=12, out="job")
    assert vitpe.adapt(resume="job").checksum() == whole.checksum()
    assert read_adaptation("job")["teacher_size"] == [12, 12]

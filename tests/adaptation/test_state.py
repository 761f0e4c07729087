"""The stored forms of a job. Their keys are fixed, whatever the fields are called."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import vitpe
from tests.support.builders import read_adaptation
from tests.support.mishaps import interrupt_at
from vitpe.adaptation.search import Candidate
from vitpe.adaptation.state import AdaptResults
from vitpe.adaptation.validation import FinalScore, LabelAccuracy
from vitpe.evaluation.results import Difference


def assert_keys(stored, keys):
    assert sorted(stored) == sorted(keys.split())


def test_the_keys_of_plan_json(trained, monkeypatch):
    interrupt_at(monkeypatch, 1)
    vitpe.adapt(trained, within=100, steps=4, out="job")
    stored = json.loads(Path("job/adaptation/plan.json").read_text())
    assert_keys(stored, "format request plan")
    assert stored["format"] == 2

    request = stored["request"]
    assert_keys(request, "source architecture native_size data goal setting")
    assert_keys(request["goal"], "size patch within compute minutes steps passes flip labels batch_size")
    assert_keys(
        request["data"],
        """
        mean std crop_pct crop_mode interpolation channels value_range orientation transparency crop_rounding
        dataset root classes holdout limit_train limit_val seed batch_size workers memory_gb cache cache_side
        label_file file_column label_column label_separator multi_label labels_as_written split_column val_fold
        group_column balance max_unreadable
        """,
    )

    plan = stored["plan"]
    assert_keys(
        plan,
        """
        move held scored agreement closeness candidates uses_labels allows_crops teacher setup_passes
        validates_on_test timetable budget
        """,
    )
    assert_keys(plan["move"], "size kernel span temperature patch")
    assert_keys(plan["agreement"], "timm auto")
    assert_keys(plan["candidates"][0], "size patch compute loss closeness")
    assert_keys(
        plan["timetable"],
        """
        batch_size lessons steps_per_round steps_per_epoch num_samples trainable cropped num_rounds round_time_share
        crowded_share
        """,
    )
    assert_keys(plan["timetable"]["trainable"], "depth_share lora_rank lr_scale")
    assert_keys(plan["budget"], "steps seconds")


def test_the_keys_of_an_exports_adapted_entry(trained):
    vitpe.adapt(trained, within=100, steps=1, out="searched")
    stored = read_adaptation("searched")
    assert_keys(
        stored,
        """
        native_size size images held_out steps auto agreement kept patch compute measure lessons learned hardware
        finished within candidates final by_labels less_accurate teacher_size used_labels crowded_share passes
        """,
    )
    assert_keys(stored["agreement"], "timm auto adapted")
    assert_keys(stored["candidates"][0], "size patch compute loss closeness")
    assert_keys(stored["final"], "split images measure native top1 agreement change verdict")
    assert_keys(stored["final"]["change"], "points low high won lost")
    assert_keys(stored["by_labels"], "split images native auto adapted change")
    assert_keys(stored["by_labels"]["change"], "points low high won lost")

    vitpe.adapt(trained, size=12, patch=6, steps=1, out="sized")
    assert_keys(read_adaptation("sized")["auto"], "span temperature method patch")


RESULTS_AT_A_SIZE = AdaptResults(
    native_size=(16, 24),
    size=(8, 12),
    images=80,
    held_out=16,
    steps=40,
    auto={"span": [2, 3], "temperature": 1.1, "method": "timm"},
    agreement={"timm": 50.0, "auto": 62.5, "adapted": 75.0},
    kept="adapted",
    patch=(4, 4),
    compute=0.28,
    measure="class",
    num_views=140,
    teacher_size=(12, 16),
    used_labels=False,
    crowded_share=0.0,
    passes=900,
    learned="the table, tokens, norms and biases",
    hardware="CPU, float32",
    finished=False,
    within=None,
    candidates=[],
    curves={"train_loss": ([1, 2], [3.0, 2.0])},
)
RESULTS_OF_A_SEARCH = replace(
    RESULTS_AT_A_SIZE,
    finished=True,
    within=2.0,
    candidates=[Candidate(size=(8, 12), patch=(4, 4), compute=0.28, loss=1.5, similarity=90.0)],
    final=FinalScore("val", 60, "top-1", 95.0, 90.0, 91.7, Difference(-5.0, -12.0, 1.0, won=1, lost=4), "unclear"),
    by_labels=LabelAccuracy("val", 60, 95.0, 90.0, 85.0, Difference(-5.0, -13.0, 3.0, won=2, lost=5)),
    less_accurate=True,
)


@pytest.mark.parametrize("results", [RESULTS_AT_A_SIZE, RESULTS_OF_A_SEARCH], ids=["size", "search"])
def test_from_dict_undoes_to_dict_apart_from_the_curves(results):
    stored = json.loads(json.dumps(results.to_dict()))
    assert AdaptResults.from_dict(stored) == replace(results, curves={})

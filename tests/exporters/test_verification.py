"""The check that an export passes before it is written."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest

import vitpe
from tests.support.builders import tiny_vit
from tests.support.predictions import make_input_sensitive
from vitpe.errors import UserError
from vitpe.exporters import verification
from vitpe.exporters.card import render_prediction_code


@pytest.mark.parametrize(
    ("preprocessing_changes", "multi_label"),
    [({"orientation": "stored"}, False), ({"transparency": "ignored"}, False), ({}, True)],
    ids=["orientation", "transparency", "sigmoid"],
)
def test_a_mistake_anywhere_between_file_and_probability_is_caught(monkeypatch, preprocessing_changes, multi_label):
    def render_wrong_code(model, *args, **kwargs):
        wrong_model = model.shallow_copy()
        preprocessing = replace(model.preprocessing, **preprocessing_changes)
        wrong_model.spec = replace(model.spec, preprocessing=preprocessing, multi_label=multi_label)
        return render_prediction_code(wrong_model, *args, **kwargs)

    monkeypatch.setattr(verification, "render_prediction_code", render_wrong_code)
    with pytest.raises(UserError, match="nothing was written"):
        vitpe.export(make_input_sensitive(tiny_vit()), "a")
    assert not Path("a").exists()


@pytest.mark.slow
def test_a_saturated_sigmoid_passes_in_onnxruntime():
    model = tiny_vit(scheme={"multi_label": True}, depth=1)
    model.backbone.head.bias.data[0] = -20
    assert vitpe.export(model, "a", "onnx", with_preprocessing=True).difference < 1e-3


def test_a_model_for_high_bit_depths_passes_without_imagecodecs(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert vitpe.export(tiny_vit(), "a", preprocessing={"value_range": [0, 4095]}).difference < 1e-3

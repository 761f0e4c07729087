"""Per-class counts and attention maps, against scikit-learn and timm."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import vitpe
from tests.support.builders import tiny_vit
from vitpe.evaluation.error_analysis import Predictions, TopPredictions
from vitpe.evaluation.visualize import compute_patch_maps


def make_predictions(num_classes, labels, native):
    classes = [str(index) for index in range(num_classes)]
    return Predictions(files=[], classes=classes, display_names=classes, labels=labels, rows=[native])


@given(st.integers(0, 999))
def test_several_labels_are_counted_as_scikit_learn_does(seed):
    labels, multi_hot = np.random.default_rng(seed).random((2, 30, 4)) < 0.3
    native = TopPredictions(row=None, classes=multi_hot.argmax(1), probabilities=np.ones(30), multi_hot=multi_hot)
    counts = make_predictions(4, labels, native).class_counts(native)
    precision, recall, _, _ = metrics.precision_recall_fscore_support(labels, multi_hot, zero_division=np.nan)
    assert np.allclose(counts.precision, 100 * precision, equal_nan=True)
    assert np.allclose(counts.recall, 100 * recall, equal_nan=True)


def test_chance_seldom_singles_out_a_class():
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(20), 40)

    def draw_predictions():
        # Class 20 has no images, so it is always wrong.
        classes = np.where(rng.random(len(labels)) < 0.7, labels, 20)
        return TopPredictions(row=None, classes=classes, probabilities=None, multi_hot=None)

    num_false_alarms = 0
    for _ in range(200):
        predictions = make_predictions(21, labels, draw_predictions())
        num_false_alarms += predictions.recall_change(draw_predictions(), num_rows=1).is_significant.any()
    assert num_false_alarms <= 10


@pytest.mark.parametrize("args", [{}, {"global_pool": "avg"}, {"reg_tokens": 2}, {"name": "eva02_tiny_patch14_224"}])
def test_attention_is_that_of_timms_own_layer(args):
    model = tiny_vit((16, 24), **args)
    pixels = torch.randint(256, (3, 16, 24), dtype=torch.uint8)
    stock = vitpe.to_timm(model)
    last_attention = stock.blocks[-1].attn
    last_attention.fused_attn = False
    recorded = []
    last_attention.attn_drop.register_forward_hook(lambda layer, inputs, output: recorded.append(output))
    stock(model.preprocessing.normalize(pixels[None]))

    mean_over_heads = recorded[0][0].mean(0)
    expected = mean_over_heads[0] if stock.global_pool == "token" else mean_over_heads.mean(0)
    assert torch.allclose(compute_patch_maps(model, pixels).attention, expected[-24:].view(4, 6), atol=1e-6)


def test_attention_includes_a_relative_bias():
    model = tiny_vit(scheme={"relative": "bias"}, global_pool="avg")
    pixels = torch.randint(256, (3, 16, 16), dtype=torch.uint8)
    even_share = 1 / 17 - 1e-6
    assert not (compute_patch_maps(model, pixels).attention >= even_share).all()
    # With this bias, each patch attends to itself alone.
    model.relative.table.data[-1, :, 3, 3] += 50
    assert (compute_patch_maps(model, pixels).attention >= even_share).all()

"""Frozen matrices in 8-bit integers."""

import pytest
import torch
from torch import nn

import vitpe
from tests.support.builders import assert_same_outputs
from vitpe.adaptation import int8


def test_outputs_and_gradients_are_near_the_exact_ones_despite_an_outlier_channel():
    layer = nn.Linear(64, 96)
    layer.weight.data[:, 5] /= 100
    inputs = torch.randn(3, 20, 64)
    inputs[..., 5] *= 100
    quantized_layer = int8.Int8Linear(layer, input_maxima=inputs.abs().amax((0, 1)))

    inputs.requires_grad_()
    outputs = quantized_layer(inputs)
    exact_outputs = layer(inputs)
    assert_same_outputs(outputs, exact_outputs, tolerance=0.02)

    grad_outputs = torch.randn(3, 20, 96)
    gradients = torch.autograd.grad(outputs, (inputs, layer.bias), grad_outputs)
    exact_gradients = torch.autograd.grad(exact_outputs, (inputs, layer.bias), grad_outputs)
    for gradient, exact_gradient in zip(gradients, exact_gradients, strict=True):
        assert_same_outputs(gradient, exact_gradient, tolerance=0.02)


@pytest.mark.parametrize(
    ("precision", "min_cosine", "expect_int8"),
    [("auto", 0.9, True), ("auto", 2, False), pytest.param("32", 0, False, marks=pytest.mark.slow)],
)
def test_int8_is_used_only_under_auto_precision_and_if_it_keeps_the_features(
    trained, monkeypatch, precision, min_cosine, expect_int8
):
    monkeypatch.setattr(torch.cpu, "_is_vnni_supported", lambda: True)
    monkeypatch.setattr(int8, "_MIN_EMBED_DIM", 1)
    monkeypatch.setattr(int8, "_MIN_COSINE_SIMILARITY", min_cosine)
    model = vitpe.adapt(trained, size=8, steps=20, precision=precision)
    results = model.provenance.history["adapted"]
    assert ("int8" in results["hardware"]) == expect_int8
    assert results["kept"] == "adapted"
    assert type(model.backbone.blocks[0].attn.qkv) is nn.Linear

    # The teacher's share of the budget comes from the cost of the plain models, so each view is repeated.
    num_samples = 20 * 32
    assert results["lessons"] < num_samples / 2

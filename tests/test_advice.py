"""What `auto` chooses and what a sweep recommends, where the right answer is known."""

from dataclasses import replace

import numpy as np
import pytest

from tests.builders import noise, shake, tiny_vit
from vitpe.data.images.arrays import ImageArray
from vitpe.data.loading.views import View, read_view
from vitpe.data.split import Split
from vitpe.hardware import choose_hardware
from vitpe.transfer.advice import recommend
from vitpe.transfer.auto import Calibration, by_rule
from vitpe.transfer.inference import infer
from vitpe.transfer.methods import apply_move, sampled_move
from vitpe.transfer.results import Difference, Row, SweepResults


@pytest.mark.parametrize(("span", "temperature"), [(8, 1.0), (7, 0.679), (4, 1.0), (5, 0.561)])
def test_auto_finds_the_span_that_was_planted_and_nearly_its_outputs(span, temperature):
    model, hardware = shake(tiny_vit((32, 32), classes=tuple("abcdefgh")), 0.15), choose_hardware("cpu")
    # A smooth table, as trained ones are, so that nearby spans give nearby outputs.
    model.position.weight.data = type(model.position)((8, 8), 32, prefix=1, init="sincos", scale=2).weight.data
    split, planted = (
        Split("train", ImageArray(noise(32)), np.zeros(32)),
        sampled_move(model, (16, 16), (span, span), temperature),
    )
    images = read_view(split, View((16, 16), model.preprocessing))
    outputs = infer(apply_move(model, planted), images, hardware)

    def error(move):
        return (infer(apply_move(model, move), images, hardware) - outputs).square().mean()

    chosen = Calibration(model, split, hardware, outputs).choose((16, 16))
    assert chosen.span == planted.span and error(chosen) < 0.1 * error(by_rule(model, (16, 16)))


def row(side, method, top1, noise=1.0, baseline=None):
    def gain(points):
        return Difference(points, points - noise, points + noise)

    gflops = 1.0 if method == "rescale" else (side / 32) ** 2
    blank = Row("a", (side, side), method, 500, "head", top1, None, None, None, None, 0, 0, gflops, 0, {})
    return replace(blank, versus_native=gain(top1 - 80), versus_baseline=baseline and gain(top1 - baseline))


def advice(*rows):
    native = row(32, "timm", 80)
    return recommend(SweepResults([native, *rows], native, "", "", 500, ""))


def test_it_names_the_cheapest_size_that_holds_the_score():
    headline, at_8, at_16, at_24 = advice(row(8, "timm", 50), row(16, "timm", 79.5), row(24, "timm", 80))
    assert headline.startswith("Run at 16 with timm") and "25% of the compute" in headline
    assert "30.0 below the native size; adapt or finetune" in at_8
    assert at_16.endswith("No training is needed.") and at_24.endswith("No training is needed.")


def test_a_method_wins_only_by_more_than_the_noise_and_never_at_the_native_cost():
    rows = row(16, "timm", 60), row(16, "rescale", 80, baseline=60)
    assert "use timm: 60.0%" in advice(*rows, row(16, "crop", 60.5, baseline=60))[1]
    headline, line = advice(*rows, row(16, "crop", 70, baseline=60))
    assert "use crop: 70.0% top-1, 10.0 points above timm" in line and "No cheaper row" in headline


def test_a_loss_within_the_noise_is_called_unclear():
    assert "too few to tell" in advice(row(16, "timm", 76, noise=6))[1]

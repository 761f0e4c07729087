"""What `auto` chooses and what a sweep recommends, where the right answer is known."""

import json
import re
import shlex
from dataclasses import asdict

import numpy as np
import pytest
import torch

import vitpe
from tests.support.builders import NAME, TINY, noise, read_results, shake, tiny_vit
from vitpe.data.images.arrays import ImageArray
from vitpe.data.loading.views import EvalTransform, read_view
from vitpe.data.split import Split
from vitpe.evaluation.auto import Calibration, first_guess
from vitpe.evaluation.inference import infer, infer_with_patches
from vitpe.evaluation.intervals import paired_difference
from vitpe.evaluation.recommend import RISK, recommend
from vitpe.evaluation.results import Row, SweepResults
from vitpe.models.resize import resize_model, sampled_resize
from vitpe.utils.hardware import choose_hardware


@pytest.mark.parametrize(("span", "temperature"), [(8, 1.0), (7, 0.679), (4, 1.0), (5, 0.561)])
def test_auto_finds_the_span_that_was_planted_and_nearly_its_outputs(span, temperature):
    model, hardware = shake(tiny_vit((32, 32), classes=tuple("abcdefgh")), 0.15), choose_hardware("cpu")
    # A smooth table, as trained ones are, so that nearby spans give nearby outputs.
    model.position.weight.data = type(model.position)((8, 8), 32, prefix=1, init="sincos", scale=2).weight.data
    split, planted = (
        Split("train", ImageArray(noise(32)), np.zeros(32)),
        sampled_resize(model, (16, 16), (span, span), temperature),
    )
    images = read_view(split, EvalTransform((16, 16), model.preprocessing))
    seen = infer_with_patches(resize_model(model, planted), images, hardware, (4, 4))

    def error(move):
        return (infer(resize_model(model, move), images, hardware) - seen.outputs).square().mean()

    chosen = Calibration(model, split, hardware, seen).choose((16, 16))
    assert chosen.span == planted.span and error(chosen) < 0.1 * error(first_guess(model, (16, 16)))


def sweep(native_hits, *cells, source="a"):
    """Each cell is a side, a method, each image's hits and perhaps a source."""

    def row(side, method, hits, name=source):
        first = next(cell[2] for cell in (*cells, (32, "timm", native_hits)) if cell[0] == side)
        gains = {"versus_reference": native_hits, "versus_baseline": first}
        gains = {key: None if hits is other else paired_difference(hits, other) for key, other in gains.items()}
        gflops = 1.0 if method == "rescale" else (side / 32) ** 2
        return Row(
            name,
            (side, side),
            method,
            len(hits),
            "head",
            100 * hits.mean(),
            None,
            None,
            None,
            None,
            0,
            0,
            gflops,
            0,
            {},
            **gains,
        )

    return SweepResults([row(*cell) for cell in cells], row(32, "timm", native_hits), "", "", len(native_hits), "")


def changed(hits, lost, won=0):
    other = hits.copy()
    other[np.flatnonzero(hits)[:lost]], other[np.flatnonzero(~hits)[:won]] = False, True
    return other


NATIVE = np.arange(2000) < 1600


def test_it_names_the_cheapest_size_that_holds_the_score():
    cells = (
        (8, "timm", changed(NATIVE, 600)),
        (16, "timm", changed(NATIVE, 20, 10)),
        (24, "timm", changed(NATIVE, 5, 5)),
    )
    headline, at_8, at_16, at_24 = recommend(sweep(NATIVE, *cells)).lines
    assert headline.startswith("Run at 16 with timm") and "25% of the compute" in headline
    assert "that is -30.0 (" in at_8 and "adapt or finetune" in at_8
    assert at_16.endswith("No training is needed.") and at_24.endswith("No training is needed.")


def test_a_method_wins_only_by_more_than_the_noise_and_never_at_the_native_cost():
    base = changed(NATIVE, 400)
    cells = (16, "timm", base), (16, "rescale", NATIVE.copy())
    assert "use timm: 60.0%" in recommend(sweep(NATIVE, *cells, (16, "crop", changed(base, 40, 50)))).lines[1]
    headline, line = recommend(sweep(NATIVE, *cells, (16, "crop", changed(NATIVE, 200)))).lines
    assert "use crop: 70.0% top-1, 10.0 points above timm" in line and "Every cheaper row loses" in headline


def test_an_interval_that_spans_the_tolerance_is_unclear_until_there_are_as_many_images_as_it_says():
    few = np.arange(200) < 160
    advice = recommend(sweep(few, (16, "timm", changed(few, 6, 5))))
    assert advice.verdict == "unclear" and f"about {advice.images_needed:,} would" in advice.lines[1]
    for copies, verdict in ((advice.images_needed // 200 + 1, "holds"), (advice.images_needed // 300, "unclear")):
        assert (
            recommend(sweep(np.tile(few, copies), (16, "timm", np.tile(changed(few, 6, 5), copies)))).verdict == verdict
        )


def test_an_interval_that_seems_to_settle_it_is_explained():
    native = np.arange(1000) < 800
    alone, among = (
        recommend(sweep(native, *((side, "timm", changed(native, 33, 33)) for side in sides)))
        for sides in ((16,), (8, 12, 16, 20, 24))
    )
    assert (alone.verdict, among.verdict) == ("holds", "unclear") and among.row.versus_reference.low > -2
    assert "Allowing for the number of rows compared, 1,000 images are too few" in among.lines[1]
    assert "Allowing" not in recommend(sweep(native, (16, "timm", changed(native, 43, 23)))).lines[1]


def test_it_says_whether_sources_differ_and_never_overlooks_a_row():
    base = changed(NATIVE, 60)
    cells = (16, "timm", base), (16, "timm", changed(NATIVE, 70, 38), "b"), (16, "timm", changed(base, 100), "c")
    lines = recommend(sweep(NATIVE, *cells, (16, "timm", changed(base, 9, 11), "d"))).lines
    assert "too few to tell whether 16" in lines[0]
    assert [line.partition(" at ")[0] for line in lines[-3:]] == [
        "b is better than a",
        "c is worse than a",
        "d cannot be told apart from a",
    ]


@pytest.mark.parametrize("images", [60, 300, 3000])
@pytest.mark.parametrize("churn", [0, 0.1])
@pytest.mark.parametrize("loss", [0.0199, 0.0201])
def test_over_many_draws_advice_is_wrong_no_more_often_than_it_states(images, churn, loss):
    """Twelve equal rows stand at the tolerance, where every claim is as hard as it can be."""
    rng, wrong, draws = np.random.default_rng(0), 0, 200
    for _ in range(draws):
        native = rng.random(images) < 0.8
        flips = np.where(native, (loss + churn / 2) / 0.8, churn / 2 / 0.2)
        cells = [(side, method, native ^ (rng.random(images) < flips)) for side in (8, 16, 24) for method in "abcd"]
        said = " ".join(recommend(sweep(native, *cells)).lines)
        wrong += "points above" in said or ("No training" if loss > 0.02 else "can narrow") in said
    assert wrong / draws <= RISK


def follow(cli, printed):
    words = shlex.split(re.search(r"^Next: vitpe (.*)", printed, re.MULTILINE)[1])
    return words[0], cli(*words, *["--steps", 1] * (words[0] == "adapt"))


def test_the_next_command_runs_as_it_is_printed(cli, trained, stripes):
    torch.save(vitpe.to_timm(vitpe.load(trained)).state_dict(), "my model.pth")
    source = (
        "my model.pth",
        "--model.name",
        NAME,
        "--model.args",
        json.dumps(TINY),
        "--data.dataset",
        stripes,
        "--data.crop_pct",
        1,
    )
    assert follow(cli, cli("eval", *source, "--sizes", 16, 24).out)[0] == "export"
    name, again = follow(cli, cli("eval", trained, "--sizes", 12, "--methods", "timm", "--data.limit_val", 9).out)
    assert name == "eval" and "on 60 images" in again.out
    assert follow(cli, cli("eval", *source, "--sizes", 8).out)[0] == "adapt"


def test_a_fine_tune_that_does_harm_says_so_and_keeps_the_starting_weights(cli, trained):
    flags = ("--optim.lr", 1, "--trainer.max_epochs", 1, "--sweep.sizes", "[16]", "--out", "run")
    printed, results = cli("finetune", trained, *flags).out, read_results("run")
    assert "run now stands for the starting weights" in printed
    assert torch.equal(vitpe.load("run/best.ckpt").position.weight, vitpe.load(trained).position.weight)
    paired = vitpe.evaluate(["run", "run/last.ckpt"], sizes=16, methods="timm").rows[1].versus_baseline
    assert results["change"] == asdict(paired) and paired.high < 0 and str(paired) in printed
    cli("train", "--resume", "run")
    assert read_results("run")["change"] == results["change"]


def test_a_harmful_fine_tune_keeps_its_start_even_if_partial_validation_flatters_it(cli, trained, monkeypatch):
    monkeypatch.setattr("vitpe.training.trainer.SaveCheckpoints.on_validation_end", keep_as_best)
    flags = ("--optim.lr", 1, "--trainer.max_epochs", 1, "--trainer.limit_val_batches", 1, "--sweep.sizes", "[16]")
    printed = cli("finetune", trained, *flags, "--out", "run").out
    assert "run now stands for the starting weights, in start.ckpt" in printed
    start, best, kept = (vitpe.load(source).position.weight for source in (trained, "run/best.ckpt", "run"))
    assert torch.equal(kept, start) and not torch.equal(best, start)


def keep_as_best(saver, trainer, module):
    saver.best_step = trainer.global_step
    saver._save(trainer, "best.ckpt", weights_only=True)

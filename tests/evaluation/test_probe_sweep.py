"""A sweep in which each size is scored by a linear probe of its own."""

import copy
from dataclasses import replace

import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision

import vitpe
from vitpe.evaluation.evaluate import score_models
from vitpe.evaluation.recommend import CommandContext
from vitpe.models.vit import ViT
from vitpe.utils.hardware import Hardware

CPU = Hardware(torch.device("cpu"), torch.float32)
OVERRIDES = {"tune": "probe", "size": 16, "out": "run", "sweep": {"sizes": [12]}, "data": {"dataset": "my photos"}}
CONTEXT = CommandContext(probe_source="backbone", probe_overrides=OVERRIDES)


@pytest.fixture
def sweep(trained, stripes):
    """A function that scores the trained run beside some probes."""

    def score(probes, context=CONTEXT, error_analysis=False, **data_settings):
        data = vitpe.ImageDataModule(stripes, **data_settings)
        sizes = [*probes, (16, 16)]
        arguments = ({"run": vitpe.load(trained)}, data.splits, data.config, CPU, sizes, ["auto", "crop"])
        return score_models(*arguments, probes=probes, context=context, error_analysis=error_analysis)

    return score


def with_rolled_head(model):
    """Return a model that is wrong wherever this one is right."""
    model = copy.deepcopy(model)
    for parameter in model.backbone.head.parameters():
        parameter.data = parameter.data.roll(1, 0)
    return model


@torch.no_grad()
def loss_in_timm(model, folder):
    stock = vitpe.to_timm(model)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(stock))
    images, labels = torch.utils.data.default_collate(list(torchvision.datasets.ImageFolder(folder, transform)))
    return F.cross_entropy(stock(images), labels).item()


def test_each_size_is_scored_by_its_own_head(sweep, trained, stripes):
    probes = {(8, 8): with_rolled_head(vitpe.load(trained, size=8)), (12, 12): vitpe.load(trained, size=12)}
    results = sweep(probes, error_analysis=True)
    assert [(row.size[0], row.method) for row in results.rows] == [(8, "probe"), (12, "probe"), (16, "probe")]
    expected = [loss_in_timm(model, stripes / "val") for model in (*probes.values(), vitpe.load(trained))]
    assert [row.loss for row in results.rows] == pytest.approx(expected, rel=1e-4)
    assert "Fits a new linear head" in (results.save("report") / "report.html").read_text()


def test_the_native_size_alone_costs_one_forward_pass(sweep, monkeypatch):
    batch_sizes = []
    original_embed = ViT.embed

    def embed(model, images, *args):
        batch_sizes.append(len(images))
        return original_embed(model, images, *args)

    monkeypatch.setattr(ViT, "embed", embed)
    results = sweep({})
    assert sum(batch_sizes) == 60
    assert results.recommendation == [
        f"At 16, the probe scores {results.native.top1:.1f}% top-1.",
        "Next: vitpe export run --size 16 --method timm --out run_16",
    ]


def test_if_every_smaller_size_loses_the_run_is_exported(sweep, trained):
    headline, at_12, next_step = sweep({(12, 12): with_rolled_head(vitpe.load(trained, size=12))}).recommendation
    assert "Every smaller size loses" in headline
    assert "adapt" not in at_12
    assert next_step.startswith("Next: vitpe export run --size 16 --method timm")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "vitpe finetune backbone --tune probe --size 12 --data.dataset 'my photos'"),
        ({"probe_source": None}, "vitpe.finetune(model, {'tune': 'probe', 'size': '12', 'data.dataset': 'my photos'})"),
        (
            {"probe_overrides": {"data": {"dataset": torch.utils.data.Dataset()}}},
            "vitpe.finetune('backbone', {'tune': 'probe', 'size': '12', 'data.dataset': ...})",
        ),
    ],
)
def test_a_smaller_size_that_holds_is_fitted_next(sweep, trained, monkeypatch, changes, expected):
    monkeypatch.setattr("vitpe.evaluation.selection.SignificanceTest.verdict", lambda test, row: "holds")
    results = sweep({(12, 12): vitpe.load(trained, size=12)}, replace(CONTEXT, **changes))
    assert results.recommendation[0].startswith("Images can be as small as 12")
    assert results.recommendation[-1] == f"Next: {expected}"


def test_too_few_images_ask_for_the_same_probes_on_more(sweep, trained):
    next_step = sweep({(12, 12): vitpe.load(trained, size=12)}, limit_val=9).recommendation[-1]
    assert next_step.startswith("""Next: vitpe finetune backbone --tune probe --size 16 --sweep.sizes '["12"]'""")
    assert "--data.limit_val" in next_step

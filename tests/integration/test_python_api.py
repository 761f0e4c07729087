"""train, finetune, evaluate, adapt and export, called as functions."""

import copy
import html
import logging
import multiprocessing
import os
import random
import signal
import warnings
from dataclasses import asdict, replace
from pathlib import Path

import lightning
import numpy as np
import pytest
import timm
import torch
from torch.testing import assert_close
from torchmetrics.functional.classification import multiclass_accuracy

import vitpe
from tests.support.builders import (
    NAME,
    TINY,
    assert_same_outputs,
    create_tiny,
    own_trainer,
    read_adaptation,
    read_results,
    shake,
    weights,
    write_stripes,
)
from tests.support.mishaps import at_batch
from vitpe.utils.settings import to_jsonable

NATIVE_SIZE_ONLY = {"sizes": [16], "methods": ["timm"]}
STEPS_PER_EPOCH = 6


@pytest.fixture
def config(stripes):
    """Return the settings that the `train` fixture gives as flags."""
    return {
        "size": 16,
        "model": {"name": NAME, "args": TINY},
        "data": {"dataset": stripes, "batch_size": 16},
        "augment.flip": 0,
        "sweep": NATIVE_SIZE_ONLY,
        "trainer.max_epochs": 1,
    }


def global_state():
    """Return all that a job must leave as it found it."""
    # Importing a job's module may add to the warning filters, which is not the job's doing.
    for name in ("train", "evaluate", "adapt"):
        getattr(vitpe, name)
    return {
        "torch generator": torch.get_rng_state().tolist(),
        "numpy generator": np.random.get_state()[1].tolist(),
        "python generator": random.getstate(),
        "signal handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "benchmark": torch.backends.cudnn.benchmark,
        "grad enabled": torch.is_grad_enabled(),
        "warning filters": list(warnings.filters),
        "logging disabled": logging.root.manager.disable,
        "log levels": [logging.getLogger(name).level for name in ("vitpe", "lightning.pytorch", "lightning.fabric")],
        "environment": {name: value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")},
    }


def test_train_does_what_the_command_does(train, config):
    train(out="command")
    run = vitpe.train(config, {"out": Path("function")})
    assert_close(weights("function"), weights("command"), rtol=0, atol=0)
    assert run.folder == Path("function")
    assert not run.model.training
    assert torch.equal(run.model.position.weight, weights("command")["model.position.weight"])
    assert to_jsonable(asdict(run.results)) | {"format": 2} == read_results("function")

    repeated = vitpe.train(run.config, {"out": None})
    assert repeated.results.native.loss == run.results.native.loss


def test_jobs_write_nothing_unasked_and_leave_the_process_and_the_model_as_they_were(config, stripes, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *args: pytest.fail("A function changed the allocator's settings."))
    model = shake(create_tiny()).train()
    model.position.requires_grad_(False)
    original = copy.deepcopy(model)
    finetune_settings = {"size": 8, "data.dataset": stripes, "sweep": NATIVE_SIZE_ONLY, "trainer.max_steps": 2}

    with torch.no_grad():
        state_before = global_state()
        run = vitpe.train(config, {"trainer.deterministic": True, "trainer.benchmark": True})
        finetuned = vitpe.finetune(model, finetune_settings)
        adapted = vitpe.adapt(model, stripes, size=8, steps=2)
        vitpe.evaluate(model, {"dataset": stripes, "crop_pct": 0.5}, sizes=[8])
        assert global_state() == state_before
    assert run.folder is None
    assert list(Path().iterdir()) == []
    assert finetuned.model.size == adapted.size == (8, 8)
    assert finetuned.results.before is not None
    assert all(parameter.requires_grad for parameter in adapted.parameters())

    # This would show in the model if they shared any weight with it.
    shake(finetuned.model)
    shake(adapted)
    assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert model.spec == original.spec
    assert model.training
    assert not model.position.weight.requires_grad


@pytest.mark.slow
def test_no_worker_outlives_its_job(config, stripes):
    children_before = set(multiprocessing.active_children())
    vitpe.train(config, {"data.workers": 1, "data.memory_gb": 0, "trainer.max_steps": 2})
    own_trainer().fit(vitpe.Classifier(create_tiny()), vitpe.ImageDataModule(stripes, workers=1))
    assert set(multiprocessing.active_children()) <= children_before


def test_ctrl_c_raises_keyboard_interrupt_and_the_run_then_resumes(config, monkeypatch):
    uninterrupted = vitpe.train(config)
    state_before = global_state()
    at_batch(3, lambda: signal.raise_signal(signal.SIGINT), monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        vitpe.train(config, {"out": "run"})
    assert global_state() == state_before

    resumed = vitpe.train(resume="run")
    assert_close(resumed.model.state_dict(), uninterrupted.model.state_dict(), rtol=0, atol=0)


def test_lightning_takes_the_counters_of_a_resumed_run(config, monkeypatch):
    steps_and_epochs = []

    def record_counters(module, batch, batch_idx):
        steps_and_epochs.append((module.global_step, module.current_epoch))

    monkeypatch.setattr(vitpe.Classifier, "on_train_batch_start", record_counters)
    vitpe.train(config, {"out": "run", "trainer.max_epochs": 2, "trainer.max_time": "00:00:00:00"})
    assert steps_and_epochs == [(0, 0)]

    hint = f"Lightning {lightning.__version__} stores its counters in another way. Mend ResumeAtStep."
    try:
        vitpe.train(overrides={"trainer.max_time": None}, resume="run")
    except (KeyError, RuntimeError) as error:
        raise AssertionError(hint) from error
    assert steps_and_epochs == [(step, step // STEPS_PER_EPOCH) for step in range(2 * STEPS_PER_EPOCH)], hint


def test_a_model_in_memory_scores_as_its_source_does(cli, trained, stripes):
    cli("eval", trained, "--sizes", 8, 16, "--out", "report")
    expected = [(row["method"], row["top1"], row["loss"]) for row in read_results("report")["rows"]]
    for data in (None, stripes, vitpe.ImageDataModule(stripes, size=8)):
        results = vitpe.evaluate(vitpe.load(trained), data, sizes=[8, 16])
        assert [(row.method, row.top1, row.loss) for row in results.rows] == expected
        assert results.rows[0].size == (8, 8)


def test_models_in_memory_get_different_names(stripes):
    results = vitpe.evaluate([create_tiny(), create_tiny()], stripes, **NATIVE_SIZE_ONLY)
    assert [row.source for row in results.rows] == ["model", "model (2)"]


def test_top5_matches_torchmetrics():
    num_classes = 12
    classes = [f"class{number:02}" for number in range(num_classes)]
    data = vitpe.ImageDataModule(write_stripes(Path("set"), classes, counts=(("train", 1), ("val", 4))), size=16)
    model = shake(create_tiny(num_classes=num_classes), spread=0.5)
    ((images, labels),) = data.test_dataloader()
    expected = 100 * multiclass_accuracy(model(images), labels, num_classes, average="micro", top_k=5).item()

    row = vitpe.evaluate(model, data, **NATIVE_SIZE_ONLY).native
    assert row.top5 == pytest.approx(expected)
    assert row.top1 < row.top5 < 100


def test_results_print_show_in_a_notebook_and_save_once(trained):
    model = vitpe.load(trained)
    model.provenance = replace(model.provenance, name="<script>")
    results = vitpe.evaluate(model, **NATIVE_SIZE_ONLY)
    assert f"{results.native.top1:.1f}" in str(results)
    assert len(repr(results)) < 300

    # The page is escaped once, as the content of a frame.
    page = html.unescape(results._repr_html_())
    assert "<table>" in page
    assert "<script>" not in page

    assert results.save("report") == Path("report")
    assert read_results("report")["native"]["top1"] == results.native.top1
    with pytest.raises(ValueError, match="already holds"):
        results.save("report")


def test_an_adapted_model_exports_to_stock_timm(trained, stripes):
    adapted = vitpe.adapt(trained, stripes / "train", size=8, steps=3)
    exported = vitpe.export(adapted, "small")
    timm_model = timm.create_model(f"local-dir:{exported}", pretrained=True).eval()
    images = torch.randn(2, 3, 8, 8)
    assert_same_outputs(timm_model(images), adapted(images))
    assert exported.difference < 1e-5
    assert read_adaptation(exported)["steps"] == 3


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: vitpe.evaluate(torch.nn.Linear(2, 2), "fashion_sample"), "not a timm VisionTransformer"),
        (lambda: vitpe.evaluate(create_tiny(), torch.utils.data.DataLoader([])), "Pass the DataLoader's dataset"),
        (lambda: vitpe.evaluate(create_tiny()), "No data is named"),
        (lambda: vitpe.export(create_tiny(), "out", format="coreml"), "coreml"),
        (lambda: vitpe.train("quickstart.yaml", {"trainer.epochs": 1}), "trainer.max_epochs"),
    ],
)
def test_a_mistake_is_named(job, message):
    with pytest.raises(ValueError, match=message):
        job()

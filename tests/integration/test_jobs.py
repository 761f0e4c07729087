"""train, finetune, evaluate, adapt and export, as functions."""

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
    read_results,
    shake,
    tiny_timm,
    weights,
    write_stripes,
)
from vitpe.utils.settings import to_jsonable

ONE_CELL = {"sizes": [16], "methods": ["timm"]}


@pytest.fixture
def settings(stripes):
    data = {"dataset": stripes, "batch_size": 16}
    return {
        "size": 16,
        "model": {"name": NAME, "args": TINY},
        "data": data,
        "augment.flip": 0,
        "sweep": ONE_CELL,
        "trainer.max_epochs": 1,
    }


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        random.getstate(),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark, torch.is_grad_enabled()),
        (list(warnings.filters), logging.root.manager.disable, logging.getLogger("lightning.pytorch").level),
        {name: value for name, value in os.environ.items() if not name.startswith("TORCHINDUCTOR")},
    )


def test_train_does_what_the_command_does(train, settings):
    train()
    run = vitpe.train(settings, {"out": Path("python")})
    assert_close(weights("python"), weights("run"), rtol=0, atol=0)
    assert run.folder == Path("python") and not run.model.training
    assert torch.equal(run.model.position.weight, weights("run")["model.position.weight"])
    assert to_jsonable(asdict(run.results)) | {"format": 2} == read_results("python")
    assert vitpe.train(run.config, {"out": None}).results.native.loss == run.results.native.loss


def test_jobs_write_nothing_unasked_and_leave_the_process_and_the_model_as_they_were(settings, stripes, monkeypatch):
    monkeypatch.setattr("ctypes.CDLL", lambda *_: pytest.fail("set the allocator"))
    model = shake(create_tiny()).train()
    model.position.requires_grad_(False)
    untouched, _ = copy.deepcopy(model), (vitpe.train, vitpe.evaluate, vitpe.adapt)
    with torch.no_grad():
        state = global_state()
        run = vitpe.train(settings, {"trainer.deterministic": True, "trainer.benchmark": True})
        tuned = vitpe.finetune(model, {"size": 8, "data.dataset": stripes, "sweep": ONE_CELL, "trainer.max_steps": 2})
        small = vitpe.adapt(model, stripes, size=8, steps=2)
        vitpe.evaluate(model, {"dataset": stripes, "crop_pct": 0.5}, sizes=[8])
        assert global_state() == state
    assert (run.folder, list(Path().iterdir())) == (None, [])
    assert tuned.model.size == small.size == (8, 8) and tuned.results.before is not None
    assert all(parameter.requires_grad for parameter in small.parameters())
    for each in (tuned.model, small):
        shake(each)
    assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert (model.training, model.spec, model.position.weight.requires_grad) == (True, untouched.spec, False)


def test_no_worker_outlives_its_job(settings, stripes):
    before = set(multiprocessing.active_children())
    vitpe.train(settings, {"data.workers": 1, "data.memory_gb": 0, "trainer.max_steps": 2})
    own_trainer().fit(vitpe.Classifier(create_tiny()), vitpe.ImageDataModule(stripes, workers=1))
    assert set(multiprocessing.active_children()) <= before


def test_ctrl_c_is_an_interrupt_after_which_the_run_resumes(settings, monkeypatch):
    whole, state = vitpe.train(settings), global_state()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop = lambda module, *_: module.global_step == 2 and signal.raise_signal(signal.SIGINT)  # noqa: E731
        patch.setattr(vitpe.Classifier, "on_train_batch_start", stop)
        vitpe.train(settings, {"out": "run"})
    assert global_state() == state
    assert_close(vitpe.train(resume="run").model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)


def test_lightning_takes_the_counters_of_a_resumed_run(settings, monkeypatch):
    seen = []
    monkeypatch.setattr(
        vitpe.Classifier, "on_train_batch_start", lambda own, *_: seen.append((own.global_step, own.current_epoch))
    )
    vitpe.train(settings, {"out": "run", "trainer.max_epochs": 2, "trainer.max_time": "00:00:00:00"})
    complaint = f"Lightning {lightning.__version__} lays out its checkpoints anew. Mend vitpe/training/exact_resume.py."
    try:
        vitpe.train(overrides={"trainer.max_time": None}, resume="run")
    except (KeyError, RuntimeError) as error:
        raise AssertionError(complaint) from error
    assert seen == [(step, step // 6) for step in range(12)], complaint


def test_a_run_keeps_the_users_compiled_graphs(settings, monkeypatch):
    graphs, real = [], torch.compile
    own = torch.compile(lambda values: values + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    own(torch.ones(1))
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend="eager"))
    vitpe.train(settings, {"trainer.compile": True, "trainer.max_steps": 1})
    own(torch.ones(1))
    assert len(graphs) == 1


def test_a_model_in_memory_scores_as_its_source_does(cli, trained, stripes):
    cli("eval", trained, "--sizes", 8, 16, "--out", "report")
    expected = [(row["method"], row["top1"], row["loss"]) for row in read_results("report")["rows"]]
    for data in (None, stripes, vitpe.ImageDataModule(stripes, size=8)):
        results = vitpe.evaluate(vitpe.load(trained), data, sizes=[8, 16])
        assert [(row.method, row.top1, row.loss) for row in results.rows] == expected
    assert results.rows[0].size == (8, 8)
    twins = vitpe.evaluate([create_tiny(), create_tiny()], stripes, **ONE_CELL)
    assert [row.source for row in twins.rows] == ["model", "model (2)"]


def test_top5_is_torchmetrics_over_many_classes():
    names = [f"class{number:02}" for number in range(12)]
    data, model = (
        vitpe.ImageDataModule(write_stripes(Path("set"), names, (("train", 1), ("val", 4))), 16),
        shake(create_tiny(num_classes=12), 0.5),
    )
    ((images, labels),) = data.test_dataloader()
    row = vitpe.evaluate(model, data, **ONE_CELL).native
    assert row.top1 < row.top5 == pytest.approx(100 * multiclass_accuracy(model(images), labels, 12, "micro", 5).item())
    assert row.top5 < 100


def test_results_print_show_in_a_notebook_and_save_once(trained):
    model = vitpe.load(trained)
    model.provenance = replace(model.provenance, name="<script>")
    results = vitpe.evaluate(model, **ONE_CELL)
    assert f"{results.native.top1:.1f}" in str(results) and len(repr(results)) < 300
    assert results.save("report") == Path("report") and read_results("report")["native"]["top1"] == results.native.top1
    shown = html.unescape(results._repr_html_())
    assert "<table>" in shown and "<script>" not in shown
    with pytest.raises(ValueError, match="already holds"):
        results.save("report")


def test_an_adapted_model_exports_to_stock_timm(trained, stripes):
    small = vitpe.adapt(trained, stripes / "train", size=8, steps=3)
    written, images = vitpe.export(small, "small"), torch.randn(2, 3, 8, 8)
    assert_same_outputs(timm.create_model(f"local-dir:{written}", pretrained=True).eval()(images), small(images))
    assert written.difference < 1e-5 and '"adapted"' in Path(written, "config.json").read_text()


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (lambda: vitpe.evaluate(tiny_timm(), "fashion_sample"), "not a VisionTransformer"),
        (lambda: vitpe.evaluate(create_tiny(), torch.utils.data.DataLoader([])), "not a DataLoader"),
        (lambda: vitpe.evaluate(create_tiny()), "No data is named"),
        (lambda: vitpe.export(create_tiny(), "out", format="coreml"), "coreml"),
        (lambda: vitpe.train("quickstart.yaml", {"trainer.epochs": 1}), "trainer.max_epochs"),
    ],
)
def test_a_mistake_is_named(job, message):
    with pytest.raises(ValueError, match=message):
        job()

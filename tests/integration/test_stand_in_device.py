"""Every command, on a device that is not the host and that holds values. It must give the CPU's results."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import vitpe
from tests.support.builders import (
    EVERYTHING,
    TINY,
    create_tiny,
    own_trainer,
    read_adaptation,
    read_csv,
    read_results,
    save_timm,
    tiny_timm,
    weights,
)
from tests.support.stand_in_device import DEVICE, StandInDevice
from vitpe.adaptation.module import DistillationModule


@pytest.fixture
def device(monkeypatch, trained):
    with StandInDevice().install(monkeypatch) as mode:
        yield mode
    assert mode.operations, "nothing ran on the device"


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ("same device", lambda values: values + torch.ones(3)),
        ("same device", lambda values: torch.cat([values, torch.ones(3)])),
        ("same device", lambda values: torch.ones(3)[values.long()]),
        ("same device", lambda values: torch.nn.Linear(3, 3)(values)),
        ("same device", lambda values: torch.nn.Linear(3, 3).to(DEVICE).cpu()(values)),
        ("to numpy", lambda values: values[:2].numpy()),
        ("to numpy", lambda values: np.mean(np.asarray(values))),
        ("float64", lambda values: values.double()),
        ("float64", lambda values: values.sum(dtype=torch.float64)),
        ("float64", lambda values: torch.from_numpy(np.ones(3)).to(values.device)),
    ],
)
def test_the_device_refuses_what_a_real_one_does(message, fault, device):
    values = torch.ones(3, device=DEVICE) * torch.tensor(2.0)
    assert values[torch.tensor([0])].cpu().double().numpy() == [2]
    with pytest.raises((RuntimeError, TypeError), match=message):
        fault(values)


def scores(folder):
    return [(row["size"], row["method"], row["top1"], row["agreement"]) for row in read_results(folder)["rows"]]


@pytest.mark.parametrize(
    "flags",
    [
        (*EVERYTHING, "--optim.name", "muon", "--resolution.grow_from", 0.5, "--data.balance", "loss"),
        ("--data.memory_gb", 0, "--data.workers", 1, "--model.relative", "rope", "--model.position", "learned_2d"),
        ("--data.memory_gb", 0, "--data.cache", "cache", "--model.relative", "bias", "--augment.policy", "trivial"),
    ],
)
def test_train_and_resume(flags, device, train, cli):
    flags = (*flags, "--data.limit_train", 38)
    assert "on MPS" in train(*flags, "--trainer.max_time", "00:00:00:00").err
    cli("train", "--resume", "run", "--trainer.max_time", "null")
    train(*flags, "--trainer.accelerator", "cpu", out="cpu")
    assert_close(weights("run"), weights("cpu"), atol=1e-3, rtol=0)


def test_several_labels_for_an_image(device, train, cli, stripes):
    shutil.copytree(stripes / "val", "set")
    files = sorted(path.relative_to("set") for path in Path("set").glob("*/*"))
    rows = [f"{file},{int(file.parent.name == 'down')},{int(file.parent.name != 'plain')}" for file in files]
    Path("set/labels.csv").write_text("\n".join(["file,down,striped", *rows]))
    train("--data.dataset", "set/labels.csv", "--data.balance", "loss")
    cli("finetune", "run", "--new_head", "true", "--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--out", "tuned")
    assert read_results("tuned")["native"]["map"] > 60


def test_finetune(device, cli, trained):
    flags = ("finetune", trained, "--size", "16x24", "--new_head", "true", "--trainer.max_steps", 2)
    flags += ("--sweep.sizes", "[16]")
    assert "on MPS" in cli(*flags, "--out", "tuned").err
    cli(*flags, "--trainer.accelerator", "cpu", "--out", "cpu")
    assert_close(weights("tuned"), weights("cpu"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("flags", [("--methods", "all"), ("--methods", "auto", "--knn")])
def test_eval(flags, device, cli, trained):
    command = ("eval", trained, "--sizes", 8, 24, "--data.limit_val", 12, *flags)
    cli(*command, "--out", "report")
    cli(*command, "--device", "cpu", "--out", "cpu")
    assert read_results("report")["hardware"].startswith("MPS") and scores("report") == scores("cpu")


def test_predict(device, cli, trained, stripes):
    command = ("predict", trained, stripes / "val/down", "--size", 24)
    assert "MPS" in cli(*command, "--out", "mps.csv", "--embeddings", "mps.npz").err
    cli(*command, "--out", "cpu.csv", "--embeddings", "cpu.npz", "--device", "cpu")
    assert read_csv("mps.csv") == read_csv("cpu.csv")
    assert_close(np.load("mps.npz")["features"], np.load("cpu.npz")["features"])


def test_export_and_inspect(device, cli, trained, stripes):
    command = ("export", trained, "--size", 24, "--method", "auto", "--calibration", stripes, "--score_on", stripes)
    cli(*command, "--out", "exported")
    cli(*command, "--out", "cpu", "--device", "cpu")
    assert_close(vitpe.load("exported").state_dict(), vitpe.load("cpu").state_dict())
    assert "6x6" in cli("inspect", "exported").out + cli("check", stripes).out


def test_compare(device, cli, stripes):
    Path("study.yaml").write_text(
        f"size: 16\nseeds: [0]\nmodel: {{name: vit_tiny_patch16_224, args: {TINY}}}\ntrainer: {{max_steps: 1}}\n"
        "sweep: {sizes: [16]}\nvariants: {table: {}, alibi: {model.relative: alibi}}"
    )
    cli("compare", "--config", "study.yaml", "--data.dataset", stripes, "--out", "study")
    assert read_results("study/alibi/seed0")["hardware"].startswith("MPS")


@pytest.mark.parametrize("goal", [("--size", 8), ("--within", 20), ("--compute", 0.3)])
def test_adapt(goal, device, cli, trained):
    command = ("adapt", trained, *goal, "--steps", 3)
    cli(*command, "--out", "adapted")
    cli(*command, "--out", "cpu", "--device", "cpu")
    assert read_adaptation("adapted")["hardware"].startswith("MPS")
    assert read_adaptation("adapted")["agreement"] == pytest.approx(read_adaptation("cpu")["agreement"])


@pytest.mark.parametrize("goal", [("--size", 24), ("--compute", 0.3)])
def test_adapt_a_model_without_a_head(goal, device, cli, stripes):
    source = save_timm(tiny_timm(num_classes=0), "features", model_args=TINY | {"img_size": 16, "num_classes": 0})
    cli("adapt", source, *goal, "--steps", 2, "--data.dataset", stripes, "--out", "adapted")
    assert read_adaptation("adapted")["steps"] == 2


def test_a_search_that_diverges_before_its_first_save_gives_autos_model(device, cli, trained, monkeypatch):
    step = DistillationModule.training_step
    monkeypatch.setattr(DistillationModule, "training_step", lambda *arguments: step(*arguments) * torch.nan)
    cli("adapt", trained, "--compute", 0.3, "--steps", 3, "--out", "adapted")
    record = read_adaptation("adapted")
    assert record["kept"] == "auto" and record["final"]["top1"] > 50


def test_the_modules_in_a_users_own_trainer(device, stripes):
    data = vitpe.ImageDataModule(stripes, batch_size=48, balance="loss")
    module = vitpe.Classifier(create_tiny(), patch_drop=0.2, ema_decay=0.9, resolution={"grow_from": 0.5})
    trainer = own_trainer(accelerator="mps")
    trainer.fit(module, data)
    (tested,) = trainer.test(module, data, verbose=False)
    assert tested["test_top1"] == pytest.approx(vitpe.evaluate(module.model, data, sizes=[16]).native.top1)

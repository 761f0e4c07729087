"""Every command, on a device that is not the host and that holds values. It must give the CPU's results."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.testing import assert_close

import vitpe
from tests.support.builders import (
    EVERYTHING,
    NAME,
    TINY,
    create_tiny,
    own_trainer,
    read_adaptation,
    read_csv,
    read_results,
    save_timm,
    slow,
    tiny_timm,
    weights,
)
from tests.support.stand_in_device import DEVICE, StandInDevice
from vitpe.adaptation.module import DistillationModule

STREAM = ["--data.memory_gb", 0]
TRAINING_FLAGS = {
    "preloaded": [*EVERYTHING, "--optim.name", "muon", "--resolution.grow_from", 0.5, "--data.balance", "loss"],
    "streamed": [*STREAM, "--data.workers", 1, "--model.relative", "rope", "--model.position", "learned_2d"],
    "cached": [*STREAM, "--data.cache", "cache", "--model.relative", "bias", "--augment.policy", "trivial"],
}


@pytest.fixture(autouse=True)
def _stand_in_device(monkeypatch):
    with StandInDevice().install(monkeypatch) as device:
        yield
    assert device.num_operations > 0, "Nothing ran on the device."


def scores(folder):
    return [(row["size"], row["method"], row["top1"], row["agreement"]) for row in read_results(folder)["rows"]]


@pytest.mark.parametrize(
    ("message", "operation"),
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
def test_the_device_refuses_what_a_real_one_does(message, operation):
    values = torch.ones(3, device=DEVICE) + 1
    with pytest.raises((RuntimeError, TypeError), match=message):
        operation(values)


def test_the_device_takes_scalars_and_indices_from_the_host():
    values = torch.ones(3, device=DEVICE) * torch.tensor(2.0)
    assert values[torch.tensor([0])].cpu().double().numpy() == [2]


@pytest.mark.parametrize("case", ["preloaded", slow("streamed"), slow("cached")])
def test_train_and_resume(case, train, cli):
    flags = [*TRAINING_FLAGS[case], "--data.limit_train", 38]
    assert "on MPS" in train(*flags, "--trainer.max_time", "00:00:00:00", out="mps").err
    cli("train", "--resume", "mps", "--trainer.max_time", "null")
    train(*flags, "--trainer.accelerator", "cpu", out="cpu")
    assert_close(weights("mps"), weights("cpu"), atol=1e-3, rtol=0)


@pytest.mark.slow
def test_multi_label_training(train, cli, stripes):
    shutil.copytree(stripes / "val", "set")
    lines = ["file,down,striped"]
    for path in sorted(Path("set").glob("*/*")):
        is_down = path.parent.name == "down"
        is_striped = path.parent.name != "plain"
        lines.append(f"{path.relative_to('set')},{is_down:d},{is_striped:d}")
    Path("set/labels.csv").write_text("\n".join(lines))

    train("--data.dataset", "set/labels.csv", "--data.balance", "loss")
    cli("finetune", "run", "--new_head", "true", "--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--out", "tuned")
    assert read_results("tuned")["native"]["map"] > 60


def test_finetune(cli, trained):
    command = ["finetune", trained, "--size", "16x24", "--new_head", "true"]
    command += ["--trainer.max_steps", 2, "--sweep.sizes", "[16]"]
    assert "on MPS" in cli(*command, "--out", "mps").err
    cli(*command, "--out", "cpu", "--trainer.accelerator", "cpu")
    assert_close(weights("mps"), weights("cpu"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("flags", [["--methods", "auto", "--knn"], slow(["--methods", "all"])], ids=["knn", "all"])
def test_eval(flags, cli, trained):
    command = ["eval", trained, "--sizes", 8, 24, "--data.limit_val", 12, *flags]
    cli(*command, "--out", "mps")
    cli(*command, "--out", "cpu", "--device", "cpu")
    assert read_results("mps")["hardware"].startswith("MPS")
    assert scores("mps") == scores("cpu")


def test_predict(cli, trained, stripes):
    command = ["predict", trained, stripes / "val/down", "--size", 24]
    assert "MPS" in cli(*command, "--out", "mps.csv", "--embeddings", "mps.npz").err
    cli(*command, "--out", "cpu.csv", "--embeddings", "cpu.npz", "--device", "cpu")
    assert read_csv("mps.csv") == read_csv("cpu.csv")
    assert_close(np.load("mps.npz")["features"], np.load("cpu.npz")["features"])


def test_export_inspect_and_check(cli, trained, stripes):
    command = ["export", trained, "--size", 24, "--method", "auto", "--calibration", stripes, "--score_on", stripes]
    cli(*command, "--out", "mps")
    cli(*command, "--out", "cpu", "--device", "cpu")
    assert_close(vitpe.load("mps").state_dict(), vitpe.load("cpu").state_dict())
    assert "6x6" in cli("inspect", "mps").out
    cli("check", stripes)


def test_compare(cli, stripes):
    study = {
        "size": 16,
        "model": {"name": NAME, "args": TINY},
        "trainer": {"max_steps": 1},
        "sweep": {"sizes": [16]},
        "seeds": [0],
        "variants": {"table": {}, "alibi": {"model.relative": "alibi"}},
    }
    Path("study.yaml").write_text(yaml.dump(study, sort_keys=False))
    cli("compare", "--config", "study.yaml", "--data.dataset", stripes, "--out", "study")
    assert read_results("study/alibi/seed0")["hardware"].startswith("MPS")


@pytest.mark.parametrize(("flag", "value"), [("--size", 8), slow("--within", 20), slow("--compute", 0.3)])
def test_adapt(flag, value, cli, trained):
    command = ["adapt", trained, flag, value, "--steps", 3]
    cli(*command, "--out", "mps")
    cli(*command, "--out", "cpu", "--device", "cpu")
    assert read_adaptation("mps")["hardware"].startswith("MPS")
    assert read_adaptation("mps")["agreement"] == pytest.approx(read_adaptation("cpu")["agreement"])


@pytest.mark.parametrize(("flag", "value"), [("--size", 24), slow("--compute", 0.3)])
def test_adapt_a_model_without_a_head(flag, value, cli, stripes):
    source = save_timm(tiny_timm(num_classes=0), "features", model_args=TINY | {"img_size": 16, "num_classes": 0})
    cli("adapt", source, flag, value, "--steps", 2, "--data.dataset", stripes, "--out", "adapted")
    assert read_adaptation("adapted")["steps"] == 2


def test_a_search_that_diverges_before_its_first_save_keeps_the_untrained_student(cli, trained, monkeypatch):
    training_step = DistillationModule.training_step
    monkeypatch.setattr(DistillationModule, "training_step", lambda *args: training_step(*args) * torch.nan)
    outcome = cli("adapt", trained, "--compute", 0.3, "--steps", 3, "--out", "adapted")
    assert "became NaN or infinite" in outcome.err
    results = read_adaptation("adapted")
    assert results["kept"] == "auto"
    assert results["final"]["top1"] > 50


def test_the_module_and_the_datamodule_in_a_users_trainer(stripes):
    data = vitpe.ImageDataModule(stripes, batch_size=48, balance="loss")
    module = vitpe.Classifier(create_tiny(), patch_drop=0.2, ema_decay=0.9, resolution={"grow_from": 0.5})
    trainer = own_trainer(accelerator="mps")
    trainer.fit(module, data)
    (test_scores,) = trainer.test(module, data, verbose=False)
    assert test_scores["test_top1"] == pytest.approx(vitpe.evaluate(module.model, data, sizes=[16]).native.top1)

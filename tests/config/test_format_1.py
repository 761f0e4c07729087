"""What format 1 stored has to open in every later release. Never regenerate the files in format_1/."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
import yaml
from torch.testing import assert_close

import vitpe
from tests.support.builders import read_checkpoint, read_results
from tests.support.stored import STORED, holds, wave
from vitpe.utils import hardware

EXPECTED = json.loads((STORED / "expected.json").read_text())
FINISHED_RUN = "study/table/seed0"
COMPARE = ("compare", "--config", "study.yaml", "--out", "study")


@pytest.fixture(autouse=True)
def _copy_stored_files(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)


def assert_stored_logits(model, source):
    logits = model(wave(28, 42))[0]
    assert_close(logits, torch.tensor(EXPECTED["logits"][source]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("source", [FINISHED_RUN, f"{FINISHED_RUN}/best.ckpt", "stopped", "exported"])
def test_a_stored_model_gives_its_logits_at_another_size(source):
    model = vitpe.load(source)
    assert list(model.spec.classes) == EXPECTED["classes"]
    assert_stored_logits(model, source)


def test_a_stored_export_and_table_load_into_stock_timm():
    timm_model = timm.create_model("local-dir:exported", pretrained=True).eval()
    assert_stored_logits(timm_model, "exported")
    timm_model.pos_embed.data.zero_()
    vitpe.load_table(timm_model, "table.safetensors")
    assert_stored_logits(timm_model, "exported")


def test_a_stopped_run_resumes_to_its_result(cli):
    cli("train", "--resume", "stopped", "--trainer.max_time", "00:01:00:00")
    results = read_results("stopped")
    assert results["training"]["finished"]
    assert results["native"]["loss"] == pytest.approx(EXPECTED["resumed_loss"], rel=1e-3)


def test_a_run_that_stored_auto_precision_resumes_in_float32_on_a_cpu_with_bf16(cli, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(hardware, "_MIN_PARAMETERS_FOR_BF16", 1)
    assert yaml.safe_load(Path("stopped/config.yaml").read_text())["trainer"]["precision"] == "auto"
    cli("train", "--resume", "stopped", "--trainer.max_time", "null")
    assert read_results("stopped")["hardware"] == "CPU, float32"


def test_a_stored_config_trains_and_its_results_have_every_stored_field(cli):
    cli("train", "--config", f"{FINISHED_RUN}/config.yaml", "--out", "again")
    assert holds(read_results("again"), read_results(FINISHED_RUN))


def test_a_stored_run_still_gets_its_stored_scores(cli):
    cli("eval", FINISHED_RUN, "--sizes", 14, 28, "--methods", "timm", "--out", "report")
    for row, stored_row in zip(read_results("report")["rows"], read_results(FINISHED_RUN)["rows"], strict=True):
        assert row["top1"] == pytest.approx(stored_row["top1"], rel=1e-4)
        assert row["loss"] == pytest.approx(stored_row["loss"], rel=1e-4)


def test_a_stored_study_is_reported_without_training(cli):
    assert "finished already" in cli(*COMPARE).err
    (variant,) = json.loads(Path("study/comparison.json").read_text())["variants"]
    stored_rows = read_results(FINISHED_RUN)["rows"]
    assert [row["top1"] for row in variant["rows"]] == [[row["top1"]] for row in stored_rows]


@pytest.mark.parametrize(
    "command", [("train", "--resume", "stopped"), ("eval", "exported"), COMPARE], ids=lambda command: command[0]
)
def test_a_newer_format_asks_for_a_newer_vitpe(cli, command):
    checkpoint = read_checkpoint("stopped/last.ckpt")
    checkpoint["vitpe"]["format"] = 99
    torch.save(checkpoint, "stopped/last.ckpt")
    for path in (Path(FINISHED_RUN, "results.json"), Path("exported/config.json")):
        path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    assert "has format 99, and this vitpe reads up to format" in cli.refusal(*command)

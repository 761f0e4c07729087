"""What format 1 stored has to open in every later release. Never regenerate the files in format_1/."""

import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from torch.testing import assert_close

import vitpe
from tests.support.builders import read_checkpoint, read_results
from tests.support.stored import STORED, holds, wave

EXPECTED = json.loads((STORED / "expected.json").read_text())
FINISHED = "study/table/seed0"


@pytest.fixture(autouse=True)
def _copies(_fresh_folder_and_seed):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def assert_logits(logits, name):
    assert_close(logits[0], torch.tensor(EXPECTED["logits"][name]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("source", [FINISHED, f"{FINISHED}/best.ckpt", "stopped", "exported"])
def test_a_stored_model_gives_its_logits_at_another_size(source):
    model = vitpe.load(source)
    assert list(model.spec.classes) == EXPECTED["classes"]
    assert_logits(model(wave(28, 42)), source)


def test_a_stored_export_and_table_load_into_stock_timm():
    stock = timm.create_model("local-dir:exported", pretrained=True).eval()
    assert_logits(stock(wave(28, 42)), "exported")
    stock.pos_embed.data.zero_()
    vitpe.load_table(stock, "table.safetensors")
    assert_logits(stock(wave(28, 42)), "exported")


def test_a_stopped_run_resumes_to_its_result(cli):
    cli("train", "--resume", "stopped", "--trainer.max_time", "00:01:00:00")
    results = read_results("stopped")
    assert results["training"]["finished"]
    assert results["native"]["loss"] == pytest.approx(EXPECTED["resumed_loss"], rel=1e-3)


def test_a_stored_config_trains_and_stored_results_keep_their_fields_and_figures(cli):
    cli("train", "--config", f"{FINISHED}/config.yaml", "--out", "again")
    assert holds(read_results("again"), read_results(FINISHED))
    cli("eval", FINISHED, "--sizes", 14, 28, "--methods", "timm", "--out", "report")
    new, old = ([(row["top1"], row["loss"]) for row in read_results(out)["rows"]] for out in ("report", FINISHED))
    assert new == [pytest.approx(row, rel=1e-4) for row in old]


def test_a_stored_study_is_reported_without_training(cli):
    assert "finished already" in cli("compare", "--config", "study.yaml", "--out", "study").err
    (variant,) = json.loads(Path("study/comparison.json").read_text())["variants"]
    assert [row["top1"] for row in variant["rows"]] == [[row["top1"]] for row in read_results(FINISHED)["rows"]]


def test_a_newer_format_asks_for_a_newer_vitpe(cli):
    content = read_checkpoint("stopped/last.ckpt")
    content["vitpe"]["format"] = 99
    torch.save(content, "stopped/last.ckpt")
    for path in (Path(FINISHED, "results.json"), Path("exported/config.json")):
        path.write_text(path.read_text().replace('"format": 1', '"format": 99'))
    for command in (
        ("train", "--resume", "stopped"),
        ("eval", "exported"),
        ("compare", "--config", "study.yaml", "--out", "study"),
    ):
        assert "has format 99, and this vitpe reads up to format" in cli.refusal(*command)

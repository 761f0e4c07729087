"""The keys and files that format 1 has gained must open in every later release. Never regenerate the stored ones."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import vitpe
from tests.support.builders import read_adaptation, read_csv, read_results
from tests.support.mishaps import zero
from tests.support.stored import holds, wave
from vitpe.adaptation.data import DistillationDataModule
from vitpe.adaptation.module import DistillationModule
from vitpe.adaptation.state import load_state
from vitpe.adaptation.student import TrainableWeights
from vitpe.data.config import DataConfig
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing
from vitpe.utils.settings import build_config

STORED = Path(__file__).parents[1] / "format_1_with_images"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def _copy_stored_files(_fresh_folder_and_seed):
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def assert_stored_logits(source):
    expected = torch.tensor(EXPECTED["logits"][source])
    assert_close(vitpe.load(source)(wave(16, 16))[0], expected, atol=1e-4, rtol=0)


def scored_images(folder):
    return {Path(row["file"]).read_bytes() for row in read_csv(f"{folder}/predictions.csv")}


@pytest.mark.parametrize("source", ["run", "timm", "transformers"])
def test_a_stored_model_gives_its_logits(source):
    assert_stored_logits(source)


def test_a_stored_run_keeps_its_holdout_through_a_renaming(cli):
    held_out = scored_images("run")
    assert len(held_out) == 12
    Path("images").rename("moved")
    Path("moved/down").rename("moved/Down")
    cli("eval", "run", "--data.dataset", "moved", "--sizes", 16, "--methods", "timm", "--out", "report")
    assert scored_images("report") == held_out

    row = read_results("report")["native"]
    stored_row = read_results("run")["native"]
    assert holds(row, stored_row)
    assert row["loss"] == pytest.approx(stored_row["loss"], rel=1e-4)


def test_a_stored_checksum_still_finds_damage():
    zero("timm/model.safetensors", 0.9, 4)
    with pytest.raises(UserError, match="checksum"):
        vitpe.load("timm")


def test_an_interrupted_adaptation_goes_on_from_its_step_its_weights_and_its_optimizer(cli, monkeypatch):
    stored = torch.load("adapting/adaptation/last.ckpt")
    training_step = DistillationModule.training_step
    steps = []

    def check_first_step(module, *args):
        if not steps:
            weights = module.state_dict()
            assert_close({key: weights[key] for key in stored["state_dict"]}, dict(stored["state_dict"]))
            assert_close(module.trainer.optimizers[0].state_dict()["state"], stored["optimizer_states"][0]["state"])
        steps.append(module.global_step)
        return training_step(module, *args)

    monkeypatch.setattr(DistillationModule, "training_step", check_first_step)
    cli("adapt", "--resume", "adapting")
    assert 0 < stored["global_step"] < 40
    assert steps == list(range(stored["global_step"], 40))
    assert not read_adaptation("adapting")["used_labels"]
    assert read_adaptation("adapting")["finished"]


@pytest.mark.parametrize(
    ("num_images", "trainable"),
    [("1,515", TrainableWeights()), ("1,516", TrainableWeights(0.4, 16)), ("20,016", TrainableWeights(1.0, None))],
)
def test_a_stored_job_trains_the_weights_that_it_began_with(num_images, trainable):
    path = Path("adapting/adaptation/plan.json")
    path.write_text(path.read_text().replace("52 images", f"{num_images} images"))
    _, state = load_state(Path("adapting"))
    assert state.schedule.trainable == trainable


def test_a_stored_job_of_several_rounds_keeps_to_them(cli, monkeypatch):
    path = Path("adapting/adaptation/plan.json")
    stored = json.loads(path.read_text())
    stored["plan"]["timetable"]["steps_per_round"] = 3
    path.write_text(json.dumps(stored))
    first_step = torch.load("adapting/adaptation/last.ckpt")["global_step"]
    assert first_step > 3

    make_batch = DistillationDataModule.batch
    rounds = {}

    def make_and_record_batch(data, step):
        batch = make_batch(data, step)
        rounds[step] = (data.round.number, step - data.round.first_step)
        return batch

    monkeypatch.setattr(DistillationDataModule, "batch", make_and_record_batch)
    cli("adapt", "--resume", "adapting")
    assert rounds == {step: divmod(step, 3) for step in range(first_step, 40)}


def test_a_stored_job_reads_images_as_it_did_whatever_its_source_now_says():
    config, _ = load_state(Path("adapting"))
    data_config = build_config(DataConfig, config.data)
    source_preprocessing = Preprocessing(transparency="ignored", crop_rounding="down")
    assert data_config.preprocessing(source_preprocessing) == Preprocessing()

"""Interrupting `adapt`, and resuming it."""

import shlex
import shutil
import signal
from pathlib import Path

import pytest

import vitpe
from tests.support.builders import column, read_adaptation
from tests.support.mishaps import interrupt_at
from vitpe.adaptation.targets import TargetStream


def checksum(folder):
    return vitpe.load(folder).checksum()


@pytest.mark.parametrize(
    ("signal_number", "memory_gb"), [pytest.param(signal.SIGINT, 2, marks=pytest.mark.slow), (signal.SIGTERM, 0)]
)
def test_an_interrupted_job_writes_a_model_and_resumes_to_the_same_weights(
    cli, trained, monkeypatch, signal_number, memory_gb
):
    # With no memory, a round of targets is one of the teacher's batches, so there are many rounds.
    monkeypatch.setattr("vitpe.adaptation.targets._MAX_BATCH_SIZE", 24)
    monkeypatch.setattr("vitpe.adaptation.module._EPOCHS_WITHOUT_DECAY", 2)
    command = ("adapt", trained, "--size", 8, "--steps", 40, "--data.memory_gb", memory_gb)
    assert "images of 'train'" in cli(*command, "--out", "whole").err
    assert read_adaptation("whole")["kept"] == "adapted"
    assert read_adaptation("whole")["lessons"] >= 80

    interrupt_at(monkeypatch, 25, signal_number)
    interrupted = cli.attempt(*command, "--out", "my job")
    assert interrupted.status == 128 + signal_number
    assert "Wrote my job" in interrupted.out
    results = read_adaptation("my job")
    assert not results["finished"]
    assert results["kept"] == "adapted"
    assert results["steps"] == 26
    assert vitpe.load("my job").size == (8, 8)
    assert checksum("my job") != checksum("whole")

    assert "--resume 'my job'" in cli.refusal(*command, "--out", "my job")
    assert "takes no steps" in cli.refusal("adapt", "--resume", "my job", "--steps", 50)

    _, _, hint = interrupted.err.partition("To resume: vitpe ")
    cli(*shlex.split(hint.splitlines()[0]))
    assert checksum("my job") == checksum("whole")
    assert read_adaptation("my job") == read_adaptation("whole")
    assert column("my job/adaptation", "train_loss") == column("whole/adaptation", "train_loss")
    assert "has finished" in cli.refusal("adapt", "--resume", "my job")


def test_a_job_interrupted_before_it_trains_writes_auto_and_resumes(cli, trained, monkeypatch):
    # Not the signal itself, which is ignored where a shell has started the suite in the background.
    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TargetStream, "compute", interrupt)
        assert cli.attempt("adapt", trained, "--size", 8, "--steps", 5, "--out", "job").status == 130
    assert read_adaptation("job")["kept"] == "auto"
    assert vitpe.load("job").size == (8, 8)

    cli("adapt", "--resume", "job")
    assert read_adaptation("job")["steps"] == 5


def test_resuming_is_refused_with_other_weights_or_images(trained, stripes, monkeypatch):
    model = vitpe.load(trained)
    shutil.copytree(stripes / "train", "photos")
    interrupt_at(monkeypatch, 2)
    interrupted = vitpe.adapt(model, "photos", size=8, steps=6, out="job")
    assert not interrupted.provenance.history["adapted"]["finished"]

    with pytest.raises(ValueError, match="model in memory"):
        vitpe.adapt(resume="job")

    other_model = vitpe.load(trained)
    other_model.backbone.cls_token.data += 1
    with pytest.raises(ValueError, match="cannot be resumed unchanged"):
        vitpe.adapt(other_model, resume="job")

    Path("photos/down/0.png").rename("0.png")
    with pytest.raises(ValueError, match=r"now has .* 95 images"):
        vitpe.adapt(model, resume="job")

    Path("0.png").rename("photos/down/0.png")
    resumed = vitpe.adapt(model, resume="job")
    assert resumed.provenance.history["adapted"]["steps"] == 6

"""After a job fails, no result is lost, the error names the cause, and a command is suggested only if it works."""

import json
import re
import shutil
from pathlib import Path

import pytest
from torch.testing import assert_close

import vitpe
from tests.support.builders import column, read_adaptation, read_checkpoint, read_results, slow, weights
from tests.support.mishaps import (
    at_batch,
    contents,
    disk_full_at,
    during_the_first,
    interrupt_at,
    killed_at,
    suggested,
    zero,
)
from vitpe.evaluation.sweep import Sweep

# Moments of a one-epoch run, as `mishaps.at_moment` counts them.
BEFORE_THE_FIRST_STEP = 5
WITHIN_THE_EPOCH = 9
WRITING_BEST = 13
WRITING_LAST = 15
WRITING_RESULTS = 17


# Failures after which the job resumes


@pytest.mark.parametrize("moment", [slow(BEFORE_THE_FIRST_STEP), slow(WITHIN_THE_EPOCH), WRITING_LAST])
def test_a_run_that_is_killed_before_its_first_save_resumes_as_every_message_says(cli, train, moment):
    folder = Path("my run")
    with killed_at(moment):
        train(out=folder)
    assert not (folder / "last.ckpt").exists()
    assert (folder / "best.ckpt").exists() == (moment == WRITING_LAST)

    resume = ["train", "--resume", "my run"]
    assert suggested(train(out=folder, status=2).err) == resume
    assert suggested(cli.refusal("eval", folder)) == resume
    cli(*resume)
    assert read_results(folder)["training"]["finished"]


@pytest.mark.parametrize(
    ("moment", "path"),
    [slow(WRITING_BEST, "run/best.ckpt"), (WRITING_LAST, "run/last.ckpt"), slow(WRITING_RESULTS, "run")],
)
def test_a_run_resumes_after_a_full_disk(cli, train, moment, path):
    with disk_full_at(moment):
        message = train(status=2).err
    assert f"Cannot write {path}: No space left" in message
    assert suggested(message) == ["train", "--resume", "run"]
    cli(*suggested(message))
    assert read_results("run")["training"]["finished"]


@pytest.mark.parametrize(("name", "flags"), [("eval", ["--sizes", 16]), ("export", []), ("inspect", [])])
def test_after_a_full_disk_the_same_command_works(cli, trained, name, flags):
    command = [name, trained, "--out", "out", *flags]
    with disk_full_at(3):
        message = cli.refusal(*command)
    assert message.endswith("Make room. Then run the command again.\n")
    assert ".partial" not in message
    cli(*command)


def test_scores_that_cannot_be_written_are_printed(cli, trained):
    with disk_full_at(3):
        outcome = cli.attempt("eval", trained, "--sizes", 16, "--out", "out")
    assert outcome.status == 2
    assert "top-1" in outcome.err.lower()


@pytest.mark.parametrize("lost_images", ["train/down/*", slow("train/*/*")])
def test_images_that_vanish_stop_a_run_which_resumes_once_they_are_back(cli, train, stripes, monkeypatch, lost_images):
    def delete_images():
        for path in Path("set").glob(lost_images):
            path.unlink()

    shutil.copytree(stripes, "set")
    flags = ["--data.dataset", "set", "--data.memory_gb", 0, "--trainer.max_epochs", 2]
    train(*flags, out="uninterrupted")
    steps_per_epoch = 6
    with monkeypatch.context() as patch:
        at_batch(steps_per_epoch + 1, delete_images, patch)
        message = train(*flags, status=2).err
    assert read_checkpoint("run/last.ckpt")["global_step"] == steps_per_epoch
    # A batch with no readable image must not be logged as one of zero loss.
    assert min(column("run", "train_loss")) > 0.1

    shutil.copytree(stripes, "set", dirs_exist_ok=True)
    cli(*suggested(message))
    assert_close(weights("run"), weights("uninterrupted"), rtol=0, atol=0)


def test_an_interrupted_second_evaluation_leaves_the_first(cli, train, monkeypatch):
    train("--trainer.max_steps", 1)
    files_before = contents("run")
    score_batch = Sweep._score_batch

    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    def score_one_batch(*args):
        score_batch(*args)
        monkeypatch.setattr(Sweep, "_score_batch", interrupt)

    monkeypatch.setattr(Sweep, "_score_batch", score_one_batch)
    assert cli.attempt("train", "--resume", "run").status == 130
    assert contents("run") == files_before


# Failures after which it cannot


@pytest.mark.parametrize(
    ("deleted", "cause"),
    [
        (["last.ckpt"], "last.ckpt is gone"),
        (["last.ckpt", "results.json"], "last.ckpt is gone"),
        (["last.ckpt", "best.ckpt", "results.json"], "last.ckpt is gone"),
        (["config.yaml"], "has no config.yaml"),
    ],
)
def test_a_run_that_has_lost_files_is_not_resumed_or_overwritten(cli, train, trained, deleted, cause):
    shutil.copytree(trained, "run")
    for name in deleted:
        Path("run", name).unlink()
    files_before = contents("run")

    message = cli.refusal("train", "--resume", "run")
    assert cause in message
    assert suggested(message) is None
    assert suggested(train(status=2).err) is None
    assert contents("run") == files_before


def test_best_weights_in_place_of_the_last_can_be_fine_tuned_but_not_resumed(cli, trained):
    shutil.copytree(trained, "run")
    shutil.copy("run/best.ckpt", "run/last.ckpt")
    files_before = contents("run")
    message = cli.refusal("train", "--resume", "run")
    assert "holds weights, but not a run's state. vitpe finetune can start from them" in message
    cli("finetune", "run", "--trainer.max_steps", 1, "--sweep.sizes", "[16]")
    assert contents("run") == files_before


def test_no_message_suggests_resuming_a_run_that_diverged(cli, train):
    flags = ["--optim.lr", 100, "--optim.weight_decay", 100, "--optim.warmup", 0]
    first_attempt = train(*flags, status=2).err
    assert "became NaN or infinite" in first_attempt
    assert "lower optim.lr" in first_attempt

    files_before = contents("run")
    second_attempt = train(*flags, status=2).err
    assert "already holds a run" in second_attempt
    evaluation = cli.refusal("eval", "run")
    assert "has no last.ckpt" in evaluation
    assert contents("run") == files_before

    resumed = cli.refusal("train", "--resume", "run")
    assert "became NaN or infinite" in resumed
    for message in (first_attempt, second_attempt, evaluation, resumed):
        assert suggested(message) is None


@pytest.mark.parametrize("stage", ["training", slow("evaluation")])
def test_weights_are_saved_elsewhere_when_the_folder_becomes_a_file(train, monkeypatch, stage):
    def replace_folder():
        shutil.rmtree("run")
        Path("run").write_text("a file")

    train(out="uninterrupted")
    if stage == "training":
        last_batch = 6
        at_batch(last_batch, replace_folder, monkeypatch)
        message = train(status=2).err
    else:
        with during_the_first(Sweep, "run", replace_folder):
            message = train(status=2).err

    rescued = re.search(r"run is no longer a folder. The latest weights are saved in (\S+)\.\n", message)[1]
    assert vitpe.load(rescued).checksum() == vitpe.load("uninterrupted").checksum()
    assert suggested(message) is None
    assert Path("run").read_text() == "a file"


# adapt


def test_adapt_resumes_on_moved_images_or_past_a_damaged_checkpoint_but_not_on_other_images(
    cli, trained, stripes, monkeypatch
):
    shutil.copytree(stripes / "train", "set")
    command = ["adapt", trained, "--size", 8, "--steps", 12, "--data.dataset", "set"]
    cli(*command, "--out", "uninterrupted")
    expected_checksum = vitpe.load("uninterrupted").checksum()
    interrupt_at(monkeypatch, step=5)
    assert cli.attempt(*command, "--out", "stopped").status == 130
    Path("set").rename("moved")

    shutil.copytree("moved", "other")
    shutil.copy(stripes / "val/down/0.png", "other/down/0.png")
    files_before = contents("stopped")
    message = cli.refusal("adapt", "--resume", "stopped", "--data.dataset", "other")
    assert "cannot be resumed unchanged" in message
    assert suggested(message) is None
    assert contents("stopped") == files_before

    shutil.copytree("stopped", "copy")
    zero("copy/adaptation/last.ckpt", count=512)
    assert "last.ckpt is damaged" in cli("adapt", "--resume", "copy", "--data.dataset", "moved").err
    assert vitpe.load("copy").checksum() == expected_checksum

    cli("adapt", "--resume", "stopped", "--data.dataset", "moved")
    assert vitpe.load("stopped").checksum() == expected_checksum


@pytest.mark.parametrize("step", [9, 10, 14])
def test_adapt_resumes_exactly_at_the_end_of_a_round_and_within_a_later_one(cli, trained, monkeypatch, step):
    monkeypatch.setattr("vitpe.adaptation.schedule._VIEWS_PER_ROUND", 32)
    command = ["adapt", trained, "--size", 8, "--steps", 30, "--data.batch_size", 4]
    cli(*command, "--out", "uninterrupted")
    interrupt_at(monkeypatch, step=step)
    assert cli.attempt(*command, "--out", "stopped").status == 130
    plan = json.loads(Path("stopped/adaptation/plan.json").read_text())["plan"]
    assert plan["timetable"]["steps_per_round"] == 10

    cli("adapt", "--resume", "stopped")
    assert vitpe.load("stopped").checksum() == vitpe.load("uninterrupted").checksum()
    assert read_adaptation("stopped")["lessons"] == read_adaptation("uninterrupted")["lessons"]


def test_adapt_resumes_after_ctrl_c_during_its_export(cli, trained, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr("vitpe.adaptation.adapt.write_export", interrupt)
        outcome = cli.attempt("adapt", trained, "--size", 8, "--steps", 1, "--out", "out")
    assert outcome.status == 130
    assert suggested(outcome.err) == ["adapt", "--resume", "out"]
    Path("out/adaptation/last.ckpt").write_bytes(b"damaged")
    cli(*suggested(outcome.err))
    assert read_adaptation("out")["finished"]

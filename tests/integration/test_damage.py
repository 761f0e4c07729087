"""Bad numbers never pass, no command destroys a result, and the command that an error suggests works."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from vitpe.training.run import Runner

import vitpe
from tests.support.builders import column, read_checkpoint, read_results, save_timm, tiny_timm, weights
from tests.support.mishaps import at_batch, contents, disk_full_at, interrupt_at, killed_at, suggested, zero
from vitpe.errors import UserError
from vitpe.evaluation.sweep import Sweep


def uses(source, stripes):
    yield "predict", source, stripes / "val/down/0.png"
    yield "export", source, "--out", "out"
    yield "eval", source, "--data.dataset", stripes
    yield "finetune", source, "--data.dataset", stripes
    yield "adapt", source, "--size", 8, "--data.dataset", stripes
    yield "inspect", source


@pytest.fixture
def run(trained):
    return Path(shutil.copytree(trained, "run"))


def test_a_zeroed_checkpoint_is_refused_by_every_command(cli, run, stripes):
    zero(run / "last.ckpt")
    for command in (*uses(run, stripes), ("train", "--resume", run)):
        message = cli.refusal(*command)
        assert "last.ckpt is damaged" in message
    with pytest.raises(UserError, match="checksum"):
        vitpe.Classifier.load_from_checkpoint(run / "last.ckpt")
    cli(*suggested(message))


@pytest.mark.parametrize("flags", [(), ("--format", "transformers"), ("--table-only",)])
def test_an_export_shows_one_changed_number(cli, trained, flags):
    cli("export", trained, "--out", "a", *flags)
    (file,) = Path("a").glob("*.safetensors")
    zero(file, 0.9, 4)
    with pytest.raises(UserError, match="checksum"):
        vitpe.load_table(tiny_timm(), "a")
    # Weights that somebody saves over it are theirs to change.
    save_file({key: value.clone() for key, value in load_file(file).items()}, file)
    assert flags[:1] == ("--table-only",) or vitpe.load("a").num_classes == 3


def test_a_file_that_torch_wrote_without_checksums_opens(run):
    checkpoint = read_checkpoint(run / "last.ckpt")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(checkpoint, "plain.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert vitpe.load("plain.ckpt").checksum() == vitpe.load(run).checksum()


@pytest.mark.parametrize(("value", "words"), [(torch.nan, "weights that are not finite"), (3e38, "not finite")])
def test_numbers_that_are_not_finite_stop_every_command(cli, stripes, value, words):
    model = tiny_timm(num_classes=3)
    model.patch_embed.proj.weight.data.fill_(value)
    save_timm(model, "a")
    for command in list(uses("a", stripes))[: None if value != value else -1]:
        assert words in cli.refusal(*command)
    assert not Path("out").exists()


@pytest.mark.parametrize("lost", ["train/*/*", "train/down/*"])
def test_images_that_vanish_stop_a_run_with_its_checkpoint_whole(cli, train, stripes, monkeypatch, lost):
    flags = ("--data.dataset", shutil.copytree(stripes, "set"), "--data.memory_gb", 0, "--trainer.max_epochs", 3)
    train(*flags, out="whole")
    with monkeypatch.context() as patch:
        at_batch(7, lambda: [path.unlink() for path in Path("set").glob(lost)], patch)
        message = train(*flags, status=2).err
    assert read_checkpoint("run/last.ckpt")["global_step"] == 6 and min(column("run", "train_loss")) > 0.1
    shutil.copytree(stripes, "set", dirs_exist_ok=True)
    cli(*suggested(message))
    assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


@pytest.mark.parametrize("split", ["train", "val"])
def test_the_share_of_unreadable_images_is_the_users_to_set(train, stripes, split):
    for path in Path(shutil.copytree(stripes, "set")).glob(f"{split}/down/*"):
        path.write_bytes(b"broken")
    assert "data.max_unreadable allows 20%" in train("--data.dataset", "set", status=2).err
    train("--data.dataset", "set", "--data.max_unreadable", 0.4, out="allowed")


@pytest.mark.parametrize(
    "gone",
    [
        ["last.ckpt"],
        ["last.ckpt", "results.json"],
        ["last.ckpt", "best.ckpt", "results.json"],
        ["config.yaml"],
    ],
)
def test_a_resume_overwrites_nothing_when_files_are_gone(cli, run, gone):
    for name in gone:
        (run / name).unlink()
    before = contents(run)
    cli(*suggested(cli.refusal("train", "--resume", run)), "--trainer.max_steps", 1)
    assert contents(run) == before


def test_the_best_weights_in_place_of_the_last_point_to_finetune(cli, run):
    shutil.copy(run / "best.ckpt", run / "last.ckpt")
    command = suggested(cli.refusal("train", "--resume", run))
    assert command == ["finetune", "run"]
    cli(*command)


def test_an_interrupted_second_sweep_leaves_the_first(cli, train, monkeypatch):
    train()
    before, score, calls = contents("run"), Sweep._score_batch, []

    def interrupted(*args):
        if calls:
            raise KeyboardInterrupt
        calls.append(score(*args))

    monkeypatch.setattr(Sweep, "_score_batch", interrupted)
    assert cli.attempt("train", "--resume", "run").status == 130
    assert contents("run") == before


# Before a step, within the epoch, and between best.ckpt and last.ckpt.
@pytest.mark.parametrize("moment", [5, 9, 15])
def test_after_an_early_kill_every_message_leads_on(cli, train, moment):
    with killed_at(moment):
        train(out="my run")
    assert not Path("my run/last.ckpt").exists() and Path("my run/best.ckpt").exists() == (moment == 15)
    commands = [suggested(train(out="my run", status=2).err), suggested(cli.refusal("eval", "my run"))]
    assert commands == [["train", "--resume", "my run"]] * 2
    cli(*commands[0])
    assert read_results("my run")["training"]["finished"]


def test_after_a_divergence_every_message_leads_on(cli, train):
    flags = ("--optim.lr", 100, "--optim.weight_decay", 100, "--optim.warmup", 0)
    first = suggested(train(*flags, status=2).err)
    assert first == suggested(train(*flags, status=2).err) == suggested(cli.refusal("eval", "run"))
    assert first == suggested(cli.refusal("train", "--resume", "run"))
    cli(*first)
    assert read_results("run-2")["training"]["finished"]


@pytest.mark.parametrize("name", ["eval", "export", "inspect"])
def test_after_a_failed_write_the_same_command_works(cli, trained, name):
    command = (name, trained, "--out", "out", *(("--sizes", 16) if name == "eval" else ()))
    with disk_full_at(3):
        outcome = cli.attempt(*command)
    assert outcome.status == 2 and outcome.err.endswith("Make room. Then run the command again.\n")
    assert ".partial" not in outcome.err and (name != "eval" or "top-1" in outcome.err.lower())
    cli(*command)


@pytest.mark.parametrize("moment", [13, 15, 17])
def test_after_a_runs_failed_write_the_suggested_command_works(cli, train, moment):
    with disk_full_at(moment):
        message = train(status=2).err
    cli(*suggested(message))
    assert read_results("run")["training"]["finished"]


@pytest.mark.parametrize("when", ["training", "scoring"])
def test_weights_are_saved_elsewhere_when_the_folder_becomes_a_file(cli, train, monkeypatch, when):
    def replace_folder():
        shutil.rmtree("run")
        Path("run").write_text("a file")

    score = Runner.score
    with monkeypatch.context() as patch:
        if when == "training":
            at_batch(6, replace_folder, patch)
        else:
            patch.setattr(Runner, "score", lambda *args: replace_folder() or score(*args))
        message = train(status=2).err.splitlines()[-1]
    train(out="whole")
    assert vitpe.load(re.search(r"saved in (\S+)\.", message)[1]).checksum() == vitpe.load("whole").checksum()
    cli(*suggested(message))


def test_adapt_resumes_on_moved_images_or_without_a_damaged_checkpoint_and_refuses_other_images(
    cli, trained, stripes, monkeypatch
):
    flags = ("--size", 8, "--steps", 12, "--data.dataset", shutil.copytree(stripes / "train", "set"))
    cli("adapt", trained, *flags, "--out", "whole")
    interrupt_at(monkeypatch, 5)
    assert cli.attempt("adapt", trained, *flags, "--out", "a").status == 130
    Path("set").rename("moved")
    shutil.copy(stripes / "val/down/0.png", shutil.copytree("moved", "other") + "/down/0.png")
    assert "cannot go on unchanged" in cli.refusal("adapt", "--resume", "a", "--data.dataset", "other")
    zero(shutil.copytree("a", "b") + "/adaptation/last.ckpt", count=512)
    assert "damaged" in cli("adapt", "--resume", "b", "--data.dataset", "moved").err
    cli("adapt", "--resume", "a", "--data.dataset", "moved")
    assert vitpe.load("a").checksum() == vitpe.load("b").checksum() == vitpe.load("whole").checksum()


def test_an_export_whose_patch_was_edited_says_what_was_resized(cli, trained, stripes):
    cli("export", trained, "--out", "a")
    assert "resized none" in cli("predict", "a", stripes / "val/down/0.png").err
    config = json.loads(Path("a/config.json").read_text())
    config["model_args"]["patch_size"] = 8
    Path("a/config.json").write_text(json.dumps(config))
    assert "resized patch_embed.proj.weight" in cli("predict", "a", stripes / "val/down/0.png").err

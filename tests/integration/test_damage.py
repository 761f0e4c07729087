"""Damaged weights and unreadable images are noticed, whichever command meets them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import vitpe
from tests.support.builders import read_checkpoint, save_timm, slow, tiny_timm
from tests.support.mishaps import contents, suggested, zero
from vitpe.errors import UserError


def commands_that_run_the_model(source, stripes):
    return [
        ["predict", source, stripes / "val/down/0.png"],
        ["export", source, "--out", "out"],
        ["eval", source, "--data.dataset", stripes],
        ["finetune", source, "--data.dataset", stripes],
        ["adapt", source, "--size", 8, "--data.dataset", stripes],
    ]


def save_model_with_patch_weights(value):
    model = tiny_timm(num_classes=3)
    model.patch_embed.proj.weight.data.fill_(value)
    return save_timm(model, "model")


def test_a_zeroed_checkpoint_is_refused_by_every_command(cli, trained, stripes):
    shutil.copytree(trained, "run")
    zero("run/last.ckpt")
    files_before = contents("run")
    for command in (*commands_that_run_the_model("run", stripes), ["inspect", "run"], ["train", "--resume", "run"]):
        message = cli.refusal(*command)
        assert "last.ckpt is damaged" in message
        assert suggested(message) is None
    with pytest.raises(UserError, match="checksum"):
        vitpe.Classifier.load_from_checkpoint("run/last.ckpt")
    assert contents("run") == files_before


def test_a_file_that_torch_wrote_without_checksums_opens(trained):
    checkpoint = read_checkpoint(trained / "last.ckpt")
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(checkpoint, "plain.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert vitpe.load("plain.ckpt").checksum() == vitpe.load(trained).checksum()


@pytest.mark.parametrize("flags", [[], ["--format", "transformers"], ["--table-only"]])
def test_one_changed_number_in_an_export_is_noticed(cli, trained, flags):
    cli("export", trained, "--out", "exported", *flags)
    (file,) = Path("exported").glob("*.safetensors")
    zero(file, share=0.9, count=4)
    with pytest.raises(UserError, match="checksum"):
        vitpe.load_table(tiny_timm(), "exported")


@pytest.mark.parametrize("flags", [[], ["--format", "transformers"], ["--table-only"]])
def test_weights_that_a_user_saves_over_an_export_are_not_damage(cli, trained, flags):
    cli("export", trained, "--out", "exported", *flags)
    (file,) = Path("exported").glob("*.safetensors")
    save_file({key: 2 * tensor for key, tensor in load_file(file).items()}, file)
    target = tiny_timm()
    vitpe.load_table(target, "exported")
    assert torch.equal(target.pos_embed, 2 * vitpe.load(trained).position.weight)


def test_an_export_whose_patch_size_was_edited_says_what_was_resized(cli, trained, stripes):
    cli("export", trained, "--out", "exported")
    predict = ["predict", "exported", stripes / "val/down/0.png"]
    assert "resized none" in cli(*predict).err

    config_file = Path("exported/config.json")
    config = json.loads(config_file.read_text())
    config["model_args"]["patch_size"] = 8
    config_file.write_text(json.dumps(config))
    assert "resized patch_embed.proj.weight" in cli(*predict).err


def test_nan_weights_stop_every_command(cli, stripes):
    source = save_model_with_patch_weights(torch.nan)
    for command in (*commands_that_run_the_model(source, stripes), ["inspect", source]):
        assert "weights that are not finite" in cli.refusal(*command)
    assert not Path("out").exists()


def test_outputs_that_overflow_stop_every_command_that_runs_the_model(cli, stripes):
    source = save_model_with_patch_weights(3e38)
    for command in commands_that_run_the_model(source, stripes):
        assert "not finite" in cli.refusal(*command)
    assert not Path("out").exists()


@pytest.mark.parametrize("split", ["train", slow("val")])
def test_the_share_of_unreadable_images_is_the_users_to_set(train, stripes, split):
    shutil.copytree(stripes, "set")
    for path in Path("set", split, "down").iterdir():
        path.write_bytes(b"broken")
    assert "data.max_unreadable allows 20%" in train("--data.dataset", "set", status=2).err
    train("--data.dataset", "set", "--data.max_unreadable", 0.4, "--trainer.max_steps", 1, out="allowed")

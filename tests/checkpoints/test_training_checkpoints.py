"""Files that people's own training wrote."""

import datetime
import os
import re
from argparse import Namespace
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import timm
import torch
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.callbacks import WeightAveraging
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, read_checkpoint, shake, tiny_timm
from tests.support.checkpoint_files import IMAGES, features, read, train_with_lightning, under
from vitpe.checkpoints.files import read_weights_file
from vitpe.checkpoints.load import read_source
from vitpe.checkpoints.weight_sets import stored_tensors
from vitpe.errors import UserError
from vitpe.models.config import Architecture

DINOV2 = "vit_small_patch14_dinov2"


def assert_gives(source, oracle):
    assert_same_outputs(source.model(IMAGES), oracle(IMAGES))


def assert_all_accounted_for(source, path):
    assert len(source.model.state_dict()) + len(source.dropped) == len(
        list(stored_tensors(read_weights_file(Path(path))))
    )


def train_with_timm(model=NAME, **given):
    """Save as timm's train.py does. Gives the live model, its arguments, and the file."""
    unset = dict.fromkeys(("img_size", "input_size", "mean", "std", "crop_pct", "gp", "in_chans"))
    args = Namespace(**unset | {"model": model, "interpolation": "", "model_kwargs": TINY | {"img_size": 16}} | given)
    live = shake(timm.create_model(model, num_classes=5, global_pool=args.gp, **args.model_kwargs))
    optimizer = torch.optim.AdamW(live.parameters())
    sum(parameter.sum() for parameter in live.parameters()).backward()
    optimizer.step()
    ema = shake(ModelEmaV3(live))
    CheckpointSaver(live, optimizer, args, ema, checkpoint_dir=".").save_checkpoint(0, metric=1.0)
    return live, args, "model_best.pth.tar"


@pytest.mark.parametrize(
    "given",
    [
        {"mean": [0.1, 0.2, 0.3], "std": [0.4], "crop_pct": 0.8, "interpolation": "bilinear", "img_size": 16},
        {"model": "vit_base_patch16_clip_224.openai", "gp": "avg", "img_size": 16},
        {"model_kwargs": TINY | {"img_size": (8, 32), "act_layer": "relu"}, "input_size": [3, 8, 32]},
        {"model_kwargs": TINY | {"img_size": 16, "dynamic_img_size": True}, "img_size": 24},
    ],
)
def test_timms_checkpoint_gives_timms_logits_and_preprocessing(given):
    _, args, path = train_with_timm(**given)
    oracle = timm.create_model(
        args.model, num_classes=5, global_pool=args.gp, checkpoint_path=path, **args.model_kwargs
    ).eval()
    expected, source = timm.data.resolve_data_config(vars(args), model=oracle), read_source(path)
    images = torch.randn(2, *expected.pop("input_size"))
    assert (source.model.size, source.model.preprocessing.for_timm()) == (images.shape[2:], expected)
    assert_same_outputs(source.model(images), oracle(images))
    assert all(
        words in source.report() for words in ("Took the weights 'ema'", "state_dict.* (", "optimizer.state.* (")
    )
    assert_all_accounted_for(source, path)


@pytest.mark.parametrize("stored", ["my_own_vit", f"{NAME}.no_such_tag"])
def test_a_name_that_timm_does_not_know_is_asked_for(stored):
    live, _, path = train_with_timm(mean=[0.25])
    content = read_weights_file(Path(path))
    content["arch"] = content["args"].model = stored
    torch.save(content, "a.ckpt")
    with pytest.raises(UserError, match=r"--model\.name"):
        vitpe.load("a.ckpt")
    source = read_source("a.ckpt", Architecture(NAME, weights="last"))
    assert_gives(source, live)
    assert source.model.preprocessing.mean == (0.25, 0.25, 0.25)


def test_a_fine_tune_starts_from_the_chosen_set_and_records_it(cli, stripes):
    live, _, path = train_with_timm()
    brief = ["--trainer.max_steps", 1, "--data.limit_val", 6, "--sweep.sizes", "[16]", "--tune", "head"]
    cli("finetune", path, "--model.weights", "last", "--data.dataset", stripes, "--out", "run", *brief)
    model = vitpe.load("run")
    assert torch.equal(model.position.weight, live.pos_embed)
    assert model.provenance.recipe["model"]["weights"] == "last"


def test_the_key_chooses_in_python_and_in_commands(cli):
    live, _, path = train_with_timm()
    assert_same_outputs(vitpe.load(path, weights="last")(IMAGES), live(IMAGES))
    assert_same_outputs(vitpe.create_model(path, pretrained=True, weights="last")(IMAGES), live(IMAGES))
    cli("export", path, "--out", "b", "--model.weights", "last")
    assert_same_outputs(vitpe.load("b")(IMAGES), live(IMAGES))
    assert "sets of weights: last, ema." in cli.refusal("export", path, "--out", "c", "--model.weights", "teacher")
    assert "one set of weights" in cli.refusal("export", "b", "--out", "c", "--model.weights", "ema")
    with pytest.raises(UserError, match="chooses among a SOURCE's weights"):
        vitpe.create_model(NAME, weights=path)


def test_load_table_takes_the_same_set(capsys):
    path, target = train_with_timm()[2], tiny_timm()
    vitpe.load_table(target, path)
    assert torch.equal(target.pos_embed, timm.models.load_state_dict(path)["pos_embed"])
    assert "Took the weights 'ema'" in capsys.readouterr().err


def test_the_key_chooses_in_a_run_of_vitpes(train, trained):
    train("--optim.ema_decay", 0.9)
    state = read_checkpoint("run/last.ckpt")["state_dict"]
    assert not torch.equal(state["model.position.weight"], state["ema.module.position.weight"])
    for weights, prefix in [(None, "ema.module."), ("ema", "ema.module."), ("last", "model.")]:
        model = vitpe.load("run", weights=weights)
        assert torch.equal(model.position.weight, state[prefix + "position.weight"])
        assert model.provenance.weights == (weights or "ema")
    with pytest.raises(UserError, match=r"sets of weights: last\.$"):
        vitpe.load(trained, weights="ema")


@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"backbone": features(), "head": nn.Linear(32, 3)},
        lambda: {"encoder": features(), "classifier": nn.Sequential(nn.Dropout(), nn.Linear(32, 3))},
        lambda: {"net": nn.Sequential(features(), nn.Linear(32, 3))},
        lambda: {"dino": nn.Sequential(features(), nn.Linear(32, 3))},
        lambda: {"model": tiny_timm(num_classes=3)},
    ],
)
def test_a_lightning_modules_head_is_kept(parts):
    module, source = train_with_lightning(**parts()), read()
    assert_gives(source, module)
    assert "criterion.weight" in source.report() and "optimizer_states" in source.report()
    assert_all_accounted_for(source, "a.ckpt")


def test_lightnings_weight_averaging_gives_the_average():
    # The callback leaves the average in the module.
    module = train_with_lightning([WeightAveraging()], backbone=features(), head=nn.Linear(32, 3))
    assert_gives(read(), module)
    assert "Took the weights 'ema'" in read().report()
    module.load_state_dict(read_weights_file(Path("a.ckpt"))["current_model_state"])
    assert_gives(read(weights="last"), module)


@pytest.mark.parametrize("name", [NAME, "deit_tiny_distilled_patch16_224"])
def test_a_head_in_its_own_entry_and_with_no_bias(name):
    backbone, head = features(name), nn.Linear(32, 3, bias=False)
    torch.save({"backbone": backbone.state_dict(), "fc": head.state_dict()}, "a.ckpt")
    assert_gives(read(name=name), nn.Sequential(backbone, head))


def test_a_head_that_was_replaced_inside_the_vit():
    model = tiny_timm()
    model.head = nn.Sequential(nn.Dropout(), nn.Linear(32, 3)).eval()
    torch.save(model.state_dict(), "a.ckpt")
    assert_gives(read(), model)


def test_each_set_gets_its_own_head():
    live, average = (nn.Sequential(features(), nn.Linear(32, 3)) for _ in range(2))
    torch.save({"state_dict": under("ema.module.", average) | under("model.", live)}, "a.ckpt")
    assert_gives(read(), live)
    assert_gives(read(weights="ema"), average)


@pytest.mark.parametrize(
    "head",
    [
        lambda: nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3)),
        lambda: nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 3)),
        lambda: nn.Linear(64, 3),
    ],
)
def test_a_head_that_timm_cannot_hold_is_dropped_with_a_note(head):
    backbone = features()
    torch.save(under("backbone.", backbone) | under("head.", head()), "a.ckpt")
    source = read()
    assert_gives(source, backbone)
    assert "Only features are kept" in source.report() and "dropped head." in source.report()
    assert_all_accounted_for(source, "a.ckpt")


def test_two_heads_stop_the_load_until_one_is_named():
    backbone, head = tiny_timm(), nn.Linear(32, 3)
    torch.save({"state_dict": under("backbone.", backbone) | under("head.", head)}, "a.ckpt")
    with pytest.raises(UserError, match=r"--model.weights: backbone\.head, head\."):
        read()
    assert_gives(read(weights="backbone.head"), backbone)
    backbone.head = head
    assert_gives(read(weights="head"), backbone)


def test_a_layer_that_may_change_the_outputs_stops_the_load():
    torch.save(under("stem.", nn.Conv2d(3, 3, 1)) | under("vit.", tiny_timm()), "a.ckpt")
    with pytest.raises(UserError, match=r"also has stem.*--model\.weights vit\.head"):
        vitpe.load("a.ckpt", name=NAME, args=TINY)


def test_an_unused_layer_inside_the_vit_can_be_set_aside():
    model = tiny_timm()
    model.fc = nn.Linear(32, 3)
    torch.save(model.state_dict(), "a.ckpt")
    assert_gives(read(weights="head"), model)
    assert read(weights="head").dropped == ["fc.weight", "fc.bias"]


def test_a_layer_on_top_of_the_vits_head_stops_the_load():
    torch.save(under("backbone.", tiny_timm()) | under("fc.", nn.Linear(1000, 3)), "a.ckpt")
    with pytest.raises(UserError, match=r"own head, backbone\.head, and fc"):
        read()


def as_dinov2_trains(model, prefix):
    """Two chunks of one block, a mask token and a projection head."""
    state = {re.sub(r"^blocks\.(\d)", r"blocks.\1.\1", key): value for key, value in model.state_dict().items()}
    backbone = {f"{prefix}backbone.{key}": value for key, value in (state | {"mask_token": torch.zeros(1, 32)}).items()}
    return backbone | under(f"{prefix}dino_head.mlp.", nn.Linear(32, 8))


@pytest.mark.parametrize(
    "layout",
    [
        lambda student, teacher: {
            "model": as_dinov2_trains(student, "student.") | as_dinov2_trains(teacher, "teacher.")
        },
        lambda student, teacher: under("student_backbone.", student) | under("teacher_backbone.", teacher),
        lambda student, teacher: {
            "student": under("module.backbone.", student),
            "teacher": under("backbone.", teacher),
        },
    ],
)
def test_the_teacher_comes_before_the_student(layout):
    student, teacher = features(DINOV2), features(DINOV2)
    torch.save(layout(student, teacher), "a.ckpt")
    source = read(name=DINOV2)
    assert_gives(source, teacher)
    assert "Took the weights 'teacher'. It also holds 'student'" in source.report()
    assert_all_accounted_for(source, "a.ckpt")
    assert_gives(read(name=DINOV2, weights="student"), student)


@pytest.mark.parametrize("entry", ["teacher", "model"])
def test_dinov2s_chunked_blocks_load_with_its_convention(entry):
    teacher = features(DINOV2)
    torch.save({entry: as_dinov2_trains(teacher, "")}, "a.ckpt")
    source = read(name=DINOV2)
    assert_gives(source, teacher)
    assert source.model.spec.method == "dino"
    assert source.dropped == ["mask_token", "dino_head.mlp.weight", "dino_head.mlp.bias"]


@pytest.mark.parametrize(
    "layout",
    [
        lambda model, other: {"model_ema": other.state_dict(), "model": model.state_dict()},
        lambda model, other: {"best": other.state_dict(), "model": model.state_dict()},
        lambda model, other: under("module.momentum_encoder.", other) | under("module.base_encoder.", model),
        lambda model, other: under("teacher.", other) | under("model.", model),
        lambda model, other: under("net.vit.", model) | under("vit.", model),
    ],
)
def test_other_scripts_get_the_weights_that_they_train(layout):
    model = tiny_timm()
    torch.save(layout(model, tiny_timm()), "a.ckpt")
    assert_gives(read(), model)
    assert "--model.weights chooses" in read().report()


@pytest.mark.parametrize(("names", "depth"), [(("left", "right"), 2), (("student", "teacher"), 3)])
def test_a_file_that_does_not_say_which_set_is_the_model_is_refused(names, depth):
    first = tiny_timm()
    torch.save({"state_dict": under(f"{names[0]}.", first) | under(f"{names[1]}.", tiny_timm(depth=depth))}, "a.ckpt")
    with pytest.raises(UserError, match=f"--model.weights: {', '.join(names)}"):
        read()
    assert_gives(read(weights=names[0]), first)


@pytest.mark.parametrize("zipped", [True, False])
def test_plain_values_are_read_without_their_classes(zipped):
    values = [np.float32(0.5), np.int64(3), np.bool_(True), np.str_("a"), np.array([1.0, 2.0]), np.array([])]
    values += [Path("/a/b"), PureWindowsPath("a/b"), AttributeDict(a=1), datetime.date(2020, 1, 1), range(3)]
    torch.save([*values, np.array([{}])], "a.ckpt", _use_new_zipfile_serialization=zipped)
    expected = [0.5, 3, True, "a", [1.0, 2.0], [], "/a/b", "a/b", {"a": 1}, None, None, [None]]
    assert read_weights_file(Path("a.ckpt")) == expected


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_code_inside_an_array_is_still_refused():
    torch.save({"state_dict": tiny_timm().state_dict(), "hyper_parameters": np.array([RunsCode()])}, "a.ckpt")
    with pytest.raises(UserError, match="would run code"):
        read()
    assert not Path("ran").exists()

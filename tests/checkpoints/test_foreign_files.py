"""Ordinary files of other libraries load, and sound files of other formats are called by their names."""

import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import vitpe
from tests.support.answers import (
    FAMILIES,
    HF,
    RESIZE_TOLERANCE,
    assert_same_answers,
    draw_classifier,
    draw_files_for,
    draw_processor,
    pipeline_answers,
    predicted,
)
from tests.support.builders import NAME, TINY, assert_same_outputs, create_tiny, shake, tiny_timm, write_image
from tests.support.checkpoint_files import IMAGES, OwnModule, features, read, train_with_lightning, under
from vitpe.errors import UserError


def save_in_lightning(**parts):
    torch.save({"state_dict": OwnModule(parts).state_dict(), "epoch": 1}, "a.ckpt")


@pytest.mark.parametrize("family", FAMILIES)
def test_lightning_around_transformers_answers_as_the_pipeline(cli, family):
    rng = random.Random(family)
    model, processor = draw_classifier(rng, family), draw_processor(rng)
    model.config.save_pretrained("base")
    processor.save_pretrained("base")
    save_in_lightning(model=model)
    files = draw_files_for(rng, processor)
    assert "--model.base" in cli.refusal("predict", "a.ckpt", *files)
    theirs = pipeline_answers(files, model=model, image_processor=processor)
    assert_same_answers(predicted(cli, "a.ckpt", files, "--model.base", "base"), theirs, RESIZE_TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("ViTForImageClassification", NAME),
        ("DeiTForImageClassificationWithTeacher", "deit_tiny_distilled_patch16_224"),
        ("Dinov2ForImageClassification", "vit_small_patch14_dinov2"),
    ],
)
def test_transformers_keys_load_by_timms_name(kind, name):
    model_class = getattr(transformers, kind)
    oracle = shake(model_class(model_class.config_class(**HF, intermediate_size=50)))
    save_in_lightning(net=oracle)
    assert_same_outputs(read(name=name).model(IMAGES), oracle(IMAGES).logits)
    save_file(oracle.state_dict(), "a.safetensors")
    assert_same_outputs(read("a.safetensors", name).model(IMAGES), oracle(IMAGES).logits)
    with pytest.raises(UserError, match="width of 32"):
        vitpe.load("a.ckpt", name=name)


def test_a_head_beside_transformers_pooler_is_asked_about():
    backbone, head = shake(transformers.ViTModel(transformers.ViTConfig(**HF))), nn.Linear(32, 3)
    save_in_lightning(vit=backbone, fc=head)
    with pytest.raises(UserError, match=r"pooler_output.*--model\.weights fc"):
        vitpe.load("a.ckpt", name=NAME, args=TINY)
    model = vitpe.load("a.ckpt", name=NAME, args=TINY, weights="fc")
    assert_same_outputs(model(IMAGES), head(backbone(IMAGES).last_hidden_state[:, 0]))
    assert vitpe.load("a.ckpt", name=NAME, args=TINY, classes=[]).preprocessing.transparency == "white"

    backbone.pooler = None
    torch.save(under("vit.", backbone) | under("fc.", head) | {"logit_scale": torch.ones(())}, "a.ckpt")
    with pytest.raises(UserError, match="also has logit_scale"):
        vitpe.load("a.ckpt", name=NAME, args=TINY)


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@pytest.mark.parametrize("names", [("encoder", "fc"), ("vision_model", "classifier")])
def test_a_users_head_on_a_tower_reads_its_pooled_output(family, names):
    config = getattr(transformers, f"{family}VisionConfig")(**HF, intermediate_size=50)
    config.save_pretrained("base")
    tower, head = shake(getattr(transformers, f"{family}VisionModel")(config)), nn.Linear(32, 3)
    state = under(f"{names[0]}.", tower) | under(f"{names[1]}.", head)
    torch.save({"state_dict": state, "pytorch-lightning_version": "2.6"}, "a.ckpt")
    assert_same_outputs(vitpe.load("a.ckpt", base="base")(IMAGES), head(tower(IMAGES).pooler_output))


def test_a_transformers_classifier_behind_dropout_is_one_linear_layer():
    oracle = draw_classifier(random.Random(0), "ViT", labels=3)
    oracle.classifier = nn.Sequential(nn.Dropout(), oracle.classifier).eval()
    oracle.save_pretrained("model")
    assert_same_outputs(vitpe.load("model")(IMAGES), oracle(IMAGES).logits)


def test_a_stored_mean_and_std_are_followed():
    settings = {"hyper_parameters": {"mean": [0.1, 0.2, 0.3], "std": (0.4, 0.4, 0.4)}}
    for model in (tiny_timm(), transformers.ViTForImageClassification(transformers.ViTConfig(**HF))):
        torch.save({"state_dict": model.state_dict()} | settings, "a.ckpt")
        assert read().model.preprocessing.mean == (0.1, 0.2, 0.3)


@pytest.mark.parametrize("keys", [{}, {"position": "learned_2d"}, {"position": "none", "relative": "alibi"}])
def test_a_module_around_a_vitpe_model_describes_itself(keys):
    model = shake(create_tiny(size=(16, 8), **keys))
    model.classes = ["b", "a", "c"]
    model.preprocessing = vitpe.Preprocessing((0.1, 0.2, 0.3), crop_mode="squash")
    module = train_with_lightning(encoder=model)
    loaded = vitpe.load("a.ckpt")
    assert loaded.spec == model.spec
    assert_same_outputs(loaded(IMAGES), module(IMAGES))


def test_a_module_with_its_own_head_on_a_vitpe_model(cli):
    module = train_with_lightning(backbone=shake(create_tiny(num_classes=0)), head=nn.Linear(32, 3))
    assert_same_outputs(vitpe.load("a.ckpt")(IMAGES), module(IMAGES))
    assert "--data.mean" in cli.refusal("export", "a.ckpt", "--out", "a")
    target = tiny_timm()
    vitpe.load_table(target, "a.ckpt")
    assert torch.equal(target.pos_embed, module.backbone.position.weight)
    # As an earlier release saved it, and as safetensors does: with no metadata.
    save_file(dict(module.state_dict()), "a.safetensors")
    assert_same_outputs(read("a.safetensors").model(IMAGES), module(IMAGES))


@pytest.mark.parametrize("affine", [False, True])
def test_a_linear_probes_batch_norm_is_folded_in(affine):
    model = tiny_timm()
    model.head = nn.Sequential(nn.BatchNorm1d(32, affine=affine, eps=1e-5 if affine else 1e-6), nn.Linear(32, 3))
    shake(model.head).train()(0.01 * torch.randn(8, 32) + 1)
    model.head[0].running_var.mul_(1e-4)
    torch.save({"model": model.state_dict()}, "a.ckpt")
    for weights in (None, "head.1"):
        assert_same_outputs(vitpe.load("a.ckpt", name=NAME, args=TINY, weights=weights)(IMAGES), model.eval()(IMAGES))


@pytest.mark.parametrize(
    ("beside", "message"),
    [
        (lambda: under("head.", nn.Sequential(nn.Linear(32, 3), nn.BatchNorm1d(3, affine=False))), "one linear layer"),
        (lambda: under("head.", nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3))), "one linear layer"),
        (lambda: under("head.", nn.Linear(32, 3)) | {"temperature": torch.tensor(2.0)}, "also has temperature"),
        (lambda: under("head.", nn.Linear(32, 3)) | {"pixel_mean": torch.ones(3)}, "also has pixel_mean"),
    ],
)
def test_a_head_that_may_answer_otherwise_stops_an_export_and_no_fine_tune(cli, stripes, beside, message):
    torch.save(under("backbone.", features()) | beside(), "a.ckpt")
    with pytest.raises(UserError, match=message):
        vitpe.export("a.ckpt", "a", architecture={"name": NAME, "args": TINY})
    brief = {"trainer": {"max_steps": 1}, "sweep": {"sizes": [16]}, "model": {"name": NAME, "args": TINY}}
    assert vitpe.finetune("a.ckpt", brief | {"data": {"dataset": stripes}}).model.num_classes == 3


def test_attention_heads_are_read_where_stated_and_else_listed_as_assumed(capsys):
    args = {"patch_size": 4, "embed_dim": 48, "depth": 1}
    oracle = shake(timm.create_model("vit_small_patch16_224", img_size=16, num_classes=0, num_heads=12, **args))
    state = under("module.base_encoder.", oracle) | under("module.momentum_encoder.", oracle)
    state |= under("module.base_encoder.head.", nn.Sequential(nn.Linear(48, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)))
    for stated in ({"arch": "vit_small"}, {"hyper_parameters": {"num_heads": 12}}):
        torch.save({"state_dict": state} | stated, "a.pth")
        assert_same_outputs(vitpe.load("a.pth", name="vit_small_patch16_224", args=args)(IMAGES), oracle(IMAGES))
    assert "it has 12 attention heads" in capsys.readouterr().err
    torch.save({"state_dict": oracle.state_dict(), "arch": "vit_small"}, "a.pth")
    with pytest.raises(UserError, match="num_heads 12, or 6"):
        vitpe.load("a.pth", name="vit_small_patch16_224", args=args)
    torch.save({"state_dict": state, "hyper_parameters": {"pool": {"num_heads": 4}}}, "a.pth")
    vitpe.load("a.pth", name="vit_small_patch16_224", args=args)
    assert "Assumed: 6 attention heads" in capsys.readouterr().err


@pytest.mark.parametrize("tower", ["open_clip", "timm"])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_an_open_clip_training_checkpoint_gives_its_image_features(cli, tower, prefix):
    vision = {"image_size": 16, "layers": 2, "width": 32, "head_width": 16, "patch_size": 4}
    name = "vit_base_patch32_clip_224"
    if tower == "timm":
        vision = {"image_size": 16, "timm_model_name": NAME, "timm_pool": "token", "timm_proj": "linear"}
        vision["timm_model_kwargs"] = TINY | {"img_size": 16}
        name = NAME
    text = {"context_length": 4, "vocab_size": 8, "width": 32, "heads": 1, "layers": 1}
    oracle = shake(open_clip.CLIP(8, vision, text))
    optimizer = torch.optim.AdamW(oracle.parameters())
    torch.save(
        {"epoch": 1, "name": "run", "state_dict": under(prefix, oracle), "optimizer": optimizer.state_dict()}, "a.pt"
    )
    model = vitpe.load("a.pt", name=name, args=TINY)
    assert model.classes == ()
    assert_same_outputs(model(IMAGES), oracle.encode_image(IMAGES))
    theirs = open_clip.transform.PreprocessCfg()
    assert model.preprocessing == vitpe.Preprocessing(theirs.mean, theirs.std, 1.0, "center", theirs.interpolation)


def write_npz(path, prefix="", **more):
    """A ViT of 2 blocks, width 32 and 4 heads, under the names of google-research/vision_transformer."""
    shapes = {"cls": (1, 1, 32), "embedding/kernel": (4, 4, 3, 32), "embedding/bias": (32,)}
    shapes |= {"Transformer/posembed_input/pos_embedding": (1, 17, 32), "head/kernel": (32, 5), "head/bias": (5,)}
    norms = ["Transformer/encoder_norm"]
    for block in ("Transformer/encoderblock_0", "Transformer/encoderblock_1"):
        norms += [f"{block}/LayerNorm_0", f"{block}/LayerNorm_2"]
        attention = f"{block}/MultiHeadDotProductAttention_1"
        for part in ("query", "key", "value"):
            shapes |= {f"{attention}/{part}/kernel": (32, 4, 8), f"{attention}/{part}/bias": (4, 8)}
        shapes |= {f"{attention}/out/kernel": (4, 8, 32), f"{attention}/out/bias": (32,)}
        for number, shape in enumerate([(32, 64), (64, 32)]):
            dense = f"{block}/MlpBlock_3/Dense_{number}"
            shapes |= {f"{dense}/kernel": shape, f"{dense}/bias": shape[1:]}
    shapes |= {f"{norm}/{part}": (32,) for norm in norms for part in ("scale", "bias")} | more
    rng = np.random.default_rng(0)
    np.savez(path, **{prefix + key: rng.normal(0, 0.3, shape).astype(np.float32) for key, shape in shapes.items()})


@pytest.mark.parametrize("prefix", ["", "opt/target/"])
def test_googles_npz_loads_as_in_timm_with_no_flags(cli, prefix):
    write_npz("a.npz", prefix)
    oracle = tiny_timm(num_classes=5, num_heads=4, mlp_ratio=2)
    oracle.load_pretrained("a.npz")
    assert_same_outputs(vitpe.load("a.npz")(IMAGES), oracle(IMAGES))
    target = tiny_timm()
    vitpe.load_table(target, "a.npz")
    assert torch.equal(target.pos_embed, oracle.pos_embed)
    cli("inspect", "a.npz", "--out", "inspected")


def test_a_head_behind_pre_logits_is_not_taken_for_a_classifier():
    write_npz("a.npz", **{"pre_logits/kernel": (32, 32)})
    assert vitpe.load("a.npz").classes == ()


@pytest.mark.parametrize(
    ("name", "write", "called"),
    [
        ("a.pt", lambda path: torch.jit.save(torch.jit.trace(nn.Linear(2, 2), torch.ones(2)), path), "TorchScript"),
        (
            "a.pt2",
            lambda path: torch.export.save(torch.export.export(nn.Linear(2, 2), (torch.ones(2),)), path),
            "torch.export",
        ),
        ("a.pth", lambda path: torch.save({"a": torch.ones(2)}, path, pickle_protocol=5), "safe loader"),
        ("a.pth", lambda path: Path(path).write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS"),
        ("a.pth", lambda path: save_file({"a": torch.ones(2)}, path), "safetensors file"),
        ("a.safetensors", lambda path: torch.save({"a": torch.ones(2)}, path), "torch.save"),
        ("a.h5", lambda path: Path(path).write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(99)), "Keras"),
        ("a.gguf", lambda path: Path(path).write_bytes(b"GGUF" + bytes(99)), "GGUF"),
        ("a.msgpack", lambda path: Path(path).write_bytes(b"\x81\xa1a\x01"), "Flax"),
        ("a.pkl", lambda path: Path(path).write_bytes(pickle.dumps({"a": 1})), "pickle"),
        ("a.pth", lambda path: Path(path).write_bytes(pickle.dumps({"a": 1})), "pickle"),
        ("a.webp", write_image, "an image"),
        ("a.npy", lambda path: np.save(path, np.ones(2)), "NumPy array"),
        ("a.npz", lambda path: np.savez(path, features=np.ones(2)), "NumPy archive"),
        (
            "a.zip",
            lambda path: shutil.make_archive("a", "zip", Path(__file__).parents[1] / "format_1/exported"),
            "archive",
        ),
        (
            "a.tar",
            lambda path: shutil.make_archive("a", "tar", Path(__file__).parents[1] / "format_1/exported"),
            "archive",
        ),
        ("a.jpg", write_image, "an image"),
        ("a.yaml", lambda path: Path(path).write_text("size: 3\n"), "text"),
    ],
)
def test_a_sound_file_is_called_by_its_name(cli, name, write, called):
    write(name)
    message = cli.refusal("export", name, "--out", "out")
    assert called in message and "damaged" not in message


def test_lora_layers_with_no_settings_are_named():
    torch.save(tiny_timm().state_dict() | {"blocks.0.attn.qkv.lora_A.default.weight": torch.ones(2, 32)}, "a.ckpt")
    with pytest.raises(UserError, match="LoRA layers without their settings"):
        read()

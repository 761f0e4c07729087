import argparse
import json
import os
import shutil
from pathlib import Path

import pytest
import timm
import torch
import torchvision
import transformers
from huggingface_hub.errors import EntryNotFoundError
from safetensors.torch import save_file

import vitpe
from tests.support.builders import (
    NAME,
    TINY,
    assert_same_outputs,
    assert_same_pixels,
    read_checkpoint,
    save_timm,
    shake,
    tiny_timm,
)
from vitpe.checkpoints import files
from vitpe.checkpoints.load import read_source
from vitpe.errors import UserError

TIMM_FAMILIES = [
    "vit_base_patch16_224.orig_in21k_ft_in1k",
    "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "deit_tiny_patch16_224.fb_in1k",
    "deit_tiny_distilled_patch16_224.fb_in1k",
    "deit3_small_patch16_224.fb_in1k",
    "vit_small_patch16_224.dino",
    "vit_small_patch14_dinov2.lvd142m",
    "vit_small_patch14_reg4_dinov2.lvd142m",
    "vit_base_patch16_224.mae",
    "vit_base_patch16_clip_224.openai",
    "vit_base_patch16_siglip_224.webli",
    "flexivit_small.1200ep_in1k",
]
HF = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
HF_VIT = HF | {"intermediate_size": 50, "num_labels": 5}
HF_MODELS = {
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**HF_VIT)),
    "vit without a head": lambda: transformers.ViTModel(transformers.ViTConfig(**HF_VIT, hidden_act="gelu_new")),
    "deit": lambda: transformers.DeiTForImageClassification(transformers.DeiTConfig(**HF_VIT)),
    "distilled deit": lambda: transformers.DeiTForImageClassificationWithTeacher(transformers.DeiTConfig(**HF_VIT)),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**HF)),
    "dinov2 with swiglu": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**HF, use_swiglu_ffn=True)),
    "dinov2 with registers": lambda: transformers.Dinov2WithRegistersModel(
        transformers.Dinov2WithRegistersConfig(**HF)
    ),
}


def load_bare(path, name=NAME, **options):
    return vitpe.load(path, name=name, args=TINY, **options)


@pytest.mark.parametrize("name", TIMM_FAMILIES)
def test_each_timm_family_matches_timm(name):
    oracle = tiny_timm(name, dynamic_img_size=True)
    model = vitpe.load(save_timm(oracle, "folder"))
    for size in [(16, 16), (12, 24)]:
        images = torch.randn(2, 3, *size)
        assert_same_outputs(model(images), oracle(images))
    expected = timm.data.resolve_model_data_config(oracle)
    assert (model.spec.preprocessing.mean, model.spec.preprocessing.crop_pct) == (
        expected["mean"],
        expected["crop_pct"],
    )
    assert len(model.spec.classes) == (1000 if name.endswith("in1k") else 0)


def test_a_timm_name_and_a_hub_id_load_pretrained_weights(monkeypatch):
    oracle = shake(timm.create_model("test_vit.r160_in1k"), 0.02)
    folder = Path(save_timm(oracle, "folder"))

    def download(repo_id, filename, **_):
        if not (folder / filename).exists():
            raise EntryNotFoundError(filename)
        return str(folder / filename)

    for module in (files, timm.models._hub):
        monkeypatch.setattr(module, "hf_hub_download", download)
    images = torch.randn(1, 3, 160, 160)
    for source in ("test_vit.r160_in1k", "hf-hub:timm/test_vit.r160_in1k", "timm/test_vit.r160_in1k"):
        assert_same_outputs(vitpe.load(source)(images), oracle(images))


@pytest.mark.parametrize("kind", HF_MODELS)
def test_each_transformers_model_matches_transformers(kind):
    oracle = shake(HF_MODELS[kind](), 0.03)
    oracle.save_pretrained("folder")
    model = vitpe.load("folder")
    for size in [(16, 16), (12, 24)]:
        images = torch.randn(2, 3, *size)
        expected = oracle(images, **({} if "dino" in kind else {"interpolate_pos_encoding": True}))
        expected = expected.logits if "logits" in expected else expected.last_hidden_state[:, 0]
        assert_same_outputs(model(images), expected)
        assert_same_outputs(vitpe.to_timm(model, size)(images), expected)


def test_a_transformers_id_is_fetched_with_its_shards_and_class_names(monkeypatch):
    config = transformers.ViTConfig(**HF, intermediate_size=50, id2label={0: "cat", 1: "dog"})
    transformers.ViTForImageClassification(config).save_pretrained("folder", max_shard_size="20KB")

    def download(repository, name, revision):
        if not Path("folder", name).exists():
            raise EntryNotFoundError(name)
        return f"folder/{name}"

    monkeypatch.setattr(files, "hf_hub_download", download)
    assert vitpe.load("owner/pets").spec.classes == ("cat", "dog")


@pytest.mark.parametrize(
    ("kind", "processor"),
    [
        ("vit", lambda: transformers.ViTImageProcessor(size={"height": 16, "width": 16})),
        ("deit", lambda: transformers.DeiTImageProcessor(size={"height": 20, "width": 20}, crop_size=16)),
        ("dinov2", lambda: transformers.BitImageProcessor(size={"shortest_edge": 20}, crop_size=16)),
    ],
)
def test_pixels_match_the_image_processor(kind, processor):
    HF_MODELS[kind]().save_pretrained("folder")
    processor().save_pretrained("folder")
    assert_same_pixels("folder", processor())


def test_a_torchvision_state_dict_matches_torchvision():
    options = {"patch_size": 4, "num_layers": 2, "num_heads": 2, "hidden_dim": 32, "mlp_dim": 128, "num_classes": 7}
    oracle, larger = (shake(torchvision.models.VisionTransformer(side, **options)) for side in (16, 24))
    larger.load_state_dict(torchvision.models.vision_transformer.interpolate_embeddings(24, 4, oracle.state_dict()))
    torch.save(oracle.state_dict(), "a.pth")
    for expected, images in ((oracle, torch.randn(2, 3, 16, 16)), (larger, torch.randn(2, 3, 24, 24))):
        assert_same_outputs(load_bare("a.pth")(images), expected(images))


@pytest.mark.parametrize("wrapper", [None, "model", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model."])
def test_wrapped_keys_load(wrapper, prefix):
    oracle, images = tiny_timm(), torch.randn(1, 3, 16, 16)
    state = {prefix + key: value for key, value in oracle.state_dict().items()}
    torch.save({wrapper: state, "epoch": 3, "args": argparse.Namespace(lr=1.0)} if wrapper else state, "a.pth")
    assert_same_outputs(load_bare("a.pth")(images), oracle(images))


def test_an_mae_checkpoint_reports_what_it_dropped_and_assumed(capsys):
    spare = {"mask_token": torch.zeros(1, 1, 8), "decoder_pos_embed": torch.zeros(1, 17, 8)}
    torch.save({"model": tiny_timm(num_classes=0).state_dict() | spare}, "a.pth")
    spec = load_bare("a.pth").spec
    report = capsys.readouterr().err
    assert (spec.method, spec.preprocessing.mean[0]) == ("bicubic", 0.485)
    assert all(words in report for words in ("Kept 30", "decoder_pos_embed", "mask_token", "square, 4x4"))


def test_deit_iii_and_fine_tuned_mae_keys():
    images = torch.randn(1, 3, 16, 16)
    for name, oracle in (
        ("deit3_small_patch16_224", tiny_timm("deit3_small_patch16_224")),
        (NAME, tiny_timm(global_pool="avg")),
    ):
        state = {key.replace("ls1.gamma", "gamma_1"): value for key, value in oracle.state_dict().items()}
        torch.save({"model": state}, "a.pth")
        assert_same_outputs(load_bare("a.pth", name)(images), oracle(images))


def test_a_bare_rectangle_asks_for_its_grid():
    oracle, images = tiny_timm(img_size=(16, 24)), torch.randn(1, 3, 16, 24)
    save_file(oracle.state_dict(), "a.safetensors")
    with pytest.raises(UserError, match=r"24 rows.*--model.grid"):
        load_bare("a.safetensors")
    assert_same_outputs(load_bare("a.safetensors", grid="4x6")(images), oracle(images))


def test_a_stored_rectangle_is_not_read_as_a_square():
    assert vitpe.load(save_timm(tiny_timm(img_size=(16, 64)), "folder")).position.grid == (4, 16)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"weight": torch.zeros(2)}, "holds no ViT"),
        (lambda state: {key: value for key, value in state.items() if key != "pos_embed"}, "no position table"),
        (lambda state: {key: value for key, value in state.items() if "blocks.1" not in key}, r"lacks blocks\.1"),
        (lambda state: state | {"blocks.2.norm1.weight": torch.ones(32)}, r"also holds blocks\.2"),
        (lambda state: state | {"norm.weight": torch.ones(3)}, r"another shape for norm\.weight"),
    ],
)
def test_a_file_that_does_not_fit_is_an_error_and_never_random_weights(change, message):
    torch.save(change(tiny_timm().state_dict()), "a.pth")
    with pytest.raises(UserError, match=message):
        load_bare("a.pth")


def test_a_bare_file_asks_for_its_architecture(cli):
    torch.save(tiny_timm().state_dict(), "a.pth")
    assert "--model.name" in cli.refusal("export", "a.pth", "--out", "b")
    cli("export", "a.pth", "--out", "b", "--model.name", NAME, "--model.args", json.dumps(TINY))


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_a_pickle_that_would_run_code_is_refused():
    torch.save({"model": RunsCode()}, "evil.pth")
    with pytest.raises(UserError, match=r"evil\.pth.*would run code"):
        load_bare("evil.pth")
    assert not Path("ran").exists()


def test_truncated_files_are_refused_by_name(trained):
    save_file(tiny_timm().state_dict(), "cut.safetensors")
    shutil.copy(trained / "last.ckpt", "cut.ckpt")
    for name in ("cut.safetensors", "cut.ckpt"):
        os.truncate(name, Path(name).stat().st_size // 2)
        with pytest.raises(UserError, match=f"{name} is truncated"):
            load_bare(name)


def test_a_checkpoint_describes_itself(trained):
    described = read_checkpoint(trained / "last.ckpt")["vitpe"]
    model = described["model"]
    assert (described["format"], described["prefix_rows"], model["name"]) == (2, 1, NAME)
    assert (model["grid"], model["position"], model["method"]) == ((4, 4), "learned_1d", "timm")
    assert model["classes"] == ("across", "down", "plain")
    assert model["preprocessing"]["crop_pct"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda described: described.update(format=3), "format 3.*Upgrade"),
        (lambda described: described["model"].update(name="hf-hub:someone/else"), "no model"),
        (lambda described: described["model"]["args"].update(checkpoint_path="x.pth"), "Unknown key"),
        (lambda described: described.pop("model"), "lacks a part"),
    ],
)
def test_a_description_that_cannot_be_trusted_is_refused(trained, change, message):
    content = read_checkpoint(trained / "last.ckpt")
    change(content["vitpe"])
    torch.save(content, "a.ckpt")
    with pytest.raises(UserError, match=message):
        read_source("a.ckpt")


def test_a_mistyped_run_folder_suggests_the_real_one(trained):
    shutil.copytree(trained, "runs/first")
    with pytest.raises(UserError, match="Did you mean runs/first"):
        read_source("runs/frist")


def test_a_windowed_transformers_model_is_refused_by_name():
    transformers.SwinConfig().save_pretrained("folder")
    with pytest.raises(UserError, match="swin attends within windows"):
        read_source("folder")

"""timm's folders, and Google's .npz files."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers

import vitpe
from tests.support.builders import assert_same_outputs, save_timm, tiny_timm
from tests.support.checkpoint_files import IMAGES
from tests.support.predictions import (
    assert_same_predictions,
    make_input_sensitive,
    predict_with_cli,
    predict_with_pipeline,
    write_random_images,
)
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


@pytest.mark.parametrize("name", TIMM_FAMILIES)
def test_each_timm_family_matches_timm(name):
    oracle = tiny_timm(name, dynamic_img_size=True)
    model = vitpe.load(save_timm(oracle, "folder"))
    for size in [(16, 16), (12, 24)]:
        images = torch.randn(2, 3, *size)
        assert_same_outputs(model(images), oracle(images))
    expected = timm.data.resolve_model_data_config(oracle)
    assert model.spec.preprocessing.mean == expected["mean"]
    assert model.spec.preprocessing.crop_pct == expected["crop_pct"]
    assert len(model.spec.classes) == (1000 if name.endswith("in1k") else 0)


def test_a_stored_rectangle_is_not_read_as_a_square():
    assert vitpe.load(save_timm(tiny_timm(img_size=(16, 64)), "folder")).position.grid == (4, 16)


def test_a_timm_model_that_transformers_trained_predicts_as_its_pipeline(cli):
    save_timm(tiny_timm(num_classes=4), "base")
    config = json.loads(Path("base/config.json").read_text())
    del config["model_args"]["num_classes"]  # transformers passes its own.
    Path("base/config.json").write_text(json.dumps(config))
    head = {"num_labels": 2, "id2label": {0: "dog", 1: "cat"}, "problem_type": "multi_label_classification"}
    model = transformers.AutoModelForImageClassification.from_pretrained("base", ignore_mismatched_sizes=True, **head)
    make_input_sensitive(model).save_pretrained("model")
    files = write_random_images(random.Random(0), "images")
    assert_same_predictions(predict_with_cli(cli, "model", files), predict_with_pipeline(files, model="model"), 1e-4)


def write_npz(path, prefix="", **extra_shapes):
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
    shapes |= {f"{norm}/{part}": (32,) for norm in norms for part in ("scale", "bias")} | extra_shapes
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


def test_an_npz_that_lacks_its_mlps_is_refused():
    write_npz("a.npz")
    with np.load("a.npz") as arrays:
        np.savez("b.npz", **{key: arrays[key] for key in arrays if "Dense_0" not in key})
    with pytest.raises(UserError, match="lacks a part"):
        vitpe.load("b.npz")


def test_a_head_behind_pre_logits_is_not_taken_for_a_classifier():
    write_npz("a.npz", **{"pre_logits/kernel": (32, 32)})
    assert vitpe.load("a.npz").classes == ()

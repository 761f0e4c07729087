"""The image towers of transformers' CLIP and SigLIP."""

import json
from pathlib import Path

import pytest
import timm
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import vitpe
from tests.support.builders import assert_same_outputs, assert_same_pixels, shake
from vitpe.checkpoints.load import read_source
from vitpe.errors import UserError

SMALL = {"hidden_size": 32, "intermediate_size": 50, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = SMALL | {"image_size": 16, "patch_size": 4}
TEXT = SMALL | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 1}
BOTH_TOWERS = {"vision_config": VISION, "text_config": TEXT}
PETS = {"id2label": {0: "cat", 1: "dog", 2: "eel"}}
MODELS = {
    "clip": lambda: transformers.CLIPModel(transformers.CLIPConfig(**BOTH_TOWERS, projection_dim=12)),
    "clip tower": lambda: transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**VISION, hidden_act="gelu")),
    "clip projection": lambda: transformers.CLIPVisionModelWithProjection(
        transformers.CLIPVisionConfig(**VISION, projection_dim=12)
    ),
    "clip classifier": lambda: transformers.CLIPForImageClassification(transformers.CLIPConfig(**BOTH_TOWERS, **PETS)),
    "siglip": lambda: transformers.SiglipModel(transformers.SiglipConfig(**BOTH_TOWERS)),
    "siglip tower": lambda: transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION)),
    "siglip without a pool": lambda: transformers.SiglipVisionModel(
        transformers.SiglipVisionConfig(**VISION, vision_use_head=False)
    ),
    "siglip classifier": lambda: transformers.SiglipForImageClassification(
        transformers.SiglipConfig(**BOTH_TOWERS, **PETS)
    ),
}


def save_tower(kind):
    oracle = shake(MODELS[kind]())
    oracle.save_pretrained("folder")
    return oracle


def transformers_outputs(oracle, images):
    forward = getattr(oracle, "get_image_features", oracle)
    output = forward(images, interpolate_pos_encoding=True)
    for key in ("logits", "image_embeds", "pooler_output"):
        if key in output:
            return output[key]
    return output.last_hidden_state.mean(1)


@pytest.mark.parametrize("kind", MODELS)
def test_each_tower_matches_transformers_here_and_in_stock_timm(kind):
    oracle = save_tower(kind)
    model = vitpe.load("folder")
    for size in [(16, 16), (12, 24)]:
        # Small inputs, on which the norms' epsilon shows.
        images = torch.randn(2, 3, *size) / 10
        assert_same_outputs(model(images), transformers_outputs(oracle, images), 1e-5)
    vitpe.export("folder", "exported", size=size)
    stock = timm.create_model("local-dir:exported", pretrained=True).eval()
    assert_same_outputs(stock(images), transformers_outputs(oracle, images), 1e-5)
    assert stock.blocks[0].norm1.eps == (1e-6 if "siglip" in kind else 1e-5)
    classes = ("cat", "dog", "eel") if "classifier" in kind else ()
    assert model.classes == classes
    assert vitpe.load("exported").classes == classes


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_the_text_tower_is_named_as_dropped(kind):
    save_tower(kind)
    source = read_source("folder")
    text_keys = {key for key in load_file("folder/model.safetensors") if key.startswith(("text_", "logit_"))}
    assert set(source.dropped) == text_keys
    assert "text_model.* (" in source.report()
    assert "logit_scale" in source.report()


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_config_may_leave_out_its_defaults(kind):
    oracle = save_tower(kind)
    images = torch.randn(1, 3, 16, 16)
    Path("folder/config.json").write_text(json.dumps({"model_type": kind, "vision_config": VISION}))
    assert_same_outputs(vitpe.load("folder")(images), transformers_outputs(oracle, images), 1e-5)


@pytest.mark.parametrize("joint", [False, True])
@pytest.mark.parametrize(
    ("kind", "processor"),
    [
        ("clip", lambda: transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)),
        (
            "siglip",
            lambda: transformers.SiglipImageProcessor(
                size={"height": 16, "width": 16}, image_std=[0.2] * 3, resample=2
            ),
        ),
    ],
)
def test_pixels_match_the_image_processor(kind, processor, joint):
    save_tower(kind)
    processor().save_pretrained("folder")
    if joint:
        alone = Path("folder/preprocessor_config.json")
        Path("folder/processor_config.json").write_text(f'{{"image_processor": {alone.read_text()}}}')
        alone.unlink()
    assert_same_pixels("folder", processor())


def test_a_size_that_is_no_multiple_of_the_patch_is_rounded_down(capsys):
    oracle = shake(transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**VISION | {"image_size": 18})))
    oracle.save_pretrained("folder")
    model = vitpe.load("folder")
    images = torch.randn(1, 3, 18, 18)
    assert model.size == (16, 16)
    assert "no multiple of its patch" in capsys.readouterr().err
    assert_same_outputs(model(images[..., :16, :16]), oracle(images).pooler_output)


def test_siglip_2_for_any_aspect_ratio_is_refused():
    transformers.Siglip2Config().save_pretrained("folder")
    with pytest.raises(UserError, match=r"type 'siglip2'.*reads .*siglip"):
        vitpe.load("folder")


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_a_tower_is_inspected_and_fine_tuned(kind, cli, stripes):
    save_tower(kind)
    cli("inspect", "folder", "--out", "report")
    assert json.loads(Path("report/table.json").read_text())["shape"] == [17 if kind == "clip" else 16, 32]
    short_run = ["--trainer.max_steps", 1, "--data.limit_val", 6, "--sweep.sizes", "[16]", "--method", "bicubic"]
    cli("finetune", "folder", "--data.dataset", stripes, "--out", "run", *short_run)
    assert vitpe.load("run").classes == ("across", "down", "plain")


@pytest.mark.hub
@torch.no_grad()
@pytest.mark.parametrize(
    "name", [pytest.param("google/siglip-base-patch16-224", marks=pytest.mark.slow), "openai/clip-vit-base-patch32"]
)
def test_a_published_model_matches_transformers(name):
    try:
        hf_hub_download(name, "config.json")
    except Exception as error:
        pytest.skip(f"cannot get {name}: {type(error).__name__}")
    model = vitpe.load(name)
    oracle = transformers.AutoModel.from_pretrained(name).eval()
    for size in [(224, 224), (96, 160)]:
        images = torch.randn(1, 3, *size)
        assert_same_outputs(model(images), transformers_outputs(oracle, images))

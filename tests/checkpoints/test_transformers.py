"""transformers' ViT, DeiT, BEiT and DINOv2 folders, and their image processors."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from transformers.processing_utils import ImagesKwargs

import vitpe
from tests.support.builders import assert_same_outputs, assert_same_pixels, shake
from tests.support.checkpoint_files import IMAGES
from tests.support.predictions import (
    HF_FAMILIES,
    HF_VISION_CONFIG,
    RESIZE_TOLERANCE,
    assert_same_predictions,
    predict_with_cli,
    predict_with_pipeline,
    random_hf_classifier,
    random_image_processor,
    write_images_for_processor,
)
from vitpe.checkpoints.image_processor import PROCESSOR_DEFAULTS
from vitpe.checkpoints.load import read_source
from vitpe.errors import UserError

HF_VIT = HF_VISION_CONFIG | {"intermediate_size": 50, "num_labels": 5}
HF_MODELS = {
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**HF_VIT)),
    "vit without a head": lambda: transformers.ViTModel(transformers.ViTConfig(**HF_VIT, hidden_act="gelu_new")),
    "deit": lambda: transformers.DeiTForImageClassification(transformers.DeiTConfig(**HF_VIT)),
    "distilled deit": lambda: transformers.DeiTForImageClassificationWithTeacher(transformers.DeiTConfig(**HF_VIT)),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**HF_VISION_CONFIG)),
    "dinov2 with swiglu": lambda: transformers.Dinov2Model(
        transformers.Dinov2Config(**HF_VISION_CONFIG, use_swiglu_ffn=True)
    ),
    "dinov2 with registers": lambda: transformers.Dinov2WithRegistersModel(
        transformers.Dinov2WithRegistersConfig(**HF_VISION_CONFIG)
    ),
}


@pytest.mark.parametrize("kind", HF_MODELS)
def test_each_transformers_model_matches_transformers(kind):
    oracle = shake(HF_MODELS[kind](), 0.03)
    oracle.save_pretrained("folder")
    model = vitpe.load("folder")
    for size in [(16, 16), (12, 24)]:
        images = torch.randn(2, 3, *size)
        options = {} if "dino" in kind else {"interpolate_pos_encoding": True}
        output = oracle(images, **options)
        expected = output.logits if "logits" in output else output.last_hidden_state[:, 0]
        assert_same_outputs(model(images), expected)
        assert_same_outputs(vitpe.to_timm(model, size)(images), expected)


@pytest.mark.parametrize("seed", range(28))
def test_a_transformers_folder_predicts_as_its_pipeline(cli, seed):
    rng = random.Random(seed)
    model = random_hf_classifier(rng, HF_FAMILIES[seed % len(HF_FAMILIES)])
    model.save_pretrained("model", save_original_format=rng.random() < 0.5)
    processor = random_image_processor(rng)
    processor.save_pretrained("model")
    files = write_images_for_processor(rng, processor)
    assert_same_predictions(
        predict_with_cli(cli, "model", files), predict_with_pipeline(files, model="model"), RESIZE_TOLERANCE
    )


def test_the_drawn_models_notice_one_pixel_and_a_hidden_color(cli):
    """Without this, the tolerance could hide what the other tests are for."""
    rng = random.Random(0)
    random_hf_classifier(rng, "ViT", labels=3).save_pretrained("model")
    processor = transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size=16)
    processor.save_pretrained("model")
    files = write_images_for_processor(rng, processor)
    expected = predict_with_pipeline(files, model="model")
    assert_same_predictions(predict_with_cli(cli, "model", files), expected, RESIZE_TOLERANCE)
    for flags in (
        ["--data.crop_rounding", "nearest"],
        ["--data.transparency", "white"],
        ["--data.orientation", "stored"],
    ):
        with pytest.raises(AssertionError):
            assert_same_predictions(predict_with_cli(cli, "model", files, *flags), expected, RESIZE_TOLERANCE)


def test_a_transformers_classifier_behind_dropout_is_one_linear_layer():
    oracle = random_hf_classifier(random.Random(0), "ViT", labels=3)
    oracle.classifier = nn.Sequential(nn.Dropout(), oracle.classifier).eval()
    oracle.save_pretrained("model")
    assert_same_outputs(vitpe.load("model")(IMAGES), oracle(IMAGES).logits)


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


@pytest.mark.parametrize("kind", PROCESSOR_DEFAULTS)
def test_a_processors_defaults_match_transformers(kind):
    expected = getattr(transformers, f"{kind}ImageProcessor")()
    actual = getattr(transformers, f"{kind}ImageProcessor")(**PROCESSOR_DEFAULTS[kind])
    pixels = torch.randint(256, (3, 300, 250), dtype=torch.uint8)
    assert torch.allclose(
        actual(pixels, return_tensors="pt").pixel_values, expected(pixels, return_tensors="pt").pixel_values
    )
    # A setting that transformers adds has to be followed, or named in an error as do_pad is.
    runtime_settings = {"data_format", "input_data_format", "device", "return_tensors", "disable_grouping"}
    others = {"do_convert_rgb", "do_pad", "pad_size", "image_seq_length"}
    assert set(ImagesKwargs.__annotations__) - set(PROCESSOR_DEFAULTS[kind]) == runtime_settings | others


@pytest.mark.parametrize(
    ("file", "settings", "name_in_message"),
    [
        ("preprocessor_config", {"do_pad": True}, "do_pad"),
        ("preprocessor_config", {"do_flip_channel_order": True}, "do_flip_channel_order"),
        ("preprocessor_config", {"do_resize": False}, "do_resize"),
        ("preprocessor_config", {"size": {"shortest_edge": 16}}, "shortest_edge"),
        ("preprocessor_config", {"size": {"shortest_edge": 16, "longest_edge": 20}}, "longest_edge"),
        ("preprocessor_config", {"size": [20, 30], "do_center_crop": True, "crop_size": 16}, "crop_size"),
        ("preprocessor_config", {"image_mean": [124, 116, 104]}, "image_mean"),
        ("preprocessor_config", {"image_processor_type": "ConvNextImageProcessor"}, "ConvNextImageProcessor"),
        ("config", {"problem_type": "regression"}, "problem_type"),
    ],
)
def test_an_unsupported_setting_is_named_but_can_be_fine_tuned_from(cli, stripes, file, settings, name_in_message):
    random_hf_classifier(random.Random(0), "ViT", labels=2).save_pretrained("model")
    transformers.ViTImageProcessor(size=16).save_pretrained("model")
    path = Path("model", f"{file}.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    for command in (
        ["predict", "model", stripes],
        ["eval", "model", "--data.dataset", stripes],
        ["export", "model", "--out", "a"],
    ):
        assert name_in_message in cli.refusal(*command)
    with pytest.raises(ValueError, match=name_in_message):
        vitpe.load("model")
    assert vitpe.create_model("model", pretrained=True, num_classes=3).num_classes == 3


def test_a_beit_with_relative_positions_is_refused_by_that_setting(cli):
    transformers.BeitConfig(use_relative_position_bias=True).save_pretrained("model")
    assert "use_relative_position_bias" in cli.refusal("export", "model", "--out", "a")


def test_a_windowed_transformers_model_is_refused_by_name():
    transformers.SwinConfig().save_pretrained("folder")
    with pytest.raises(UserError, match="swin attends within windows"):
        read_source("folder")

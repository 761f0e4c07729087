"""PEFT's LoRA adapters, merged into their base models."""

import dataclasses
import json
import random
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers

from tests.support.builders import save_timm, tiny_timm
from tests.support.checkpoint_files import draw_timm_data_config, read_tiny, timm_predictions
from tests.support.predictions import (
    CLASS_NAMES,
    HF_FAMILIES,
    IMAGE_KINDS,
    RESIZE_TOLERANCE,
    assert_same_predictions,
    make_input_sensitive,
    predict_with_cli,
    predict_with_pipeline,
    random_hf_classifier,
    random_image_processor,
    write_images_for_processor,
    write_random_images,
)
from vitpe.checkpoints.lora import KNOWN_SETTINGS
from vitpe.errors import UserError


def draw_lora(rng, targets, **settings):
    return peft.LoraConfig(
        r=rng.choice([1, 4]),
        lora_alpha=rng.choice([2, 8]),
        target_modules=targets,
        use_rslora=rng.random() < 0.3,
        rank_pattern=rng.choice([{}, {targets[0]: 2}]),
        alpha_pattern=rng.choice([{}, {rf"1\..*{targets[0]}": 5}]),
        **rng.choice([{}, {"use_dora": True}, {"bias": "all"}, {"bias": "lora_only"}]) | settings,
    )


def train_adapter(model, config):
    tuned = peft.get_peft_model(model, config)
    with torch.no_grad():
        for parameter in tuned.parameters():
            noise = torch.randn_like(parameter) * 0.1
            if parameter.requires_grad:
                parameter.add_(noise)
    return tuned.eval()


@pytest.mark.parametrize("seed", range(14))
def test_a_peft_adapter_predicts_as_its_pipeline(cli, seed):
    rng = random.Random(seed)
    family = HF_FAMILIES[seed % len(HF_FAMILIES)]
    random_hf_classifier(rng, family).save_pretrained("base")
    processor = random_image_processor(rng)
    processor.save_pretrained("base")
    kernel = "patch_embedding" if family in ("CLIP", "Siglip") else "projection"
    targets = rng.choice([["q_proj", "v_proj"], ["v_proj", "k_proj", kernel], ["q_proj", "fc1", "fc2"]])
    base = transformers.AutoModelForImageClassification.from_pretrained("base")
    tuned = train_adapter(base, draw_lora(rng, targets, modules_to_save=["classifier"]))
    folder = rng.choice(["base", "adapter"])
    tuned.save_pretrained(folder, safe_serialization=rng.random() < 0.7)
    files = write_images_for_processor(rng, processor)
    expected = predict_with_pipeline(files, model=tuned, image_processor=processor)
    assert_same_predictions(predict_with_cli(cli, folder, files), expected, RESIZE_TOLERANCE)


@pytest.mark.parametrize("seed", range(8))
def test_a_timm_folder_and_an_adapter_on_it_predict_as_timm(cli, seed):
    rng = random.Random(seed)
    data_args = draw_timm_data_config(rng)
    model = make_input_sensitive(
        tiny_timm(img_size=data_args["input_size"][1:], num_classes=3, global_pool=rng.choice(["token", "avg"]))
    )
    names = rng.sample(CLASS_NAMES, 3)
    data_config = timm.data.resolve_data_config(data_args, model=model)
    save_timm(model, "model", label_names=names, pretrained_cfg=data_config)
    files = write_random_images(rng, "images", [kind for kind in IMAGE_KINDS if kind != "turned"])
    assert_same_predictions(
        predict_with_cli(cli, "model", files), timm_predictions(model, files, names, data_config), 1e-4
    )

    tuned = train_adapter(model, draw_lora(rng, ["qkv", "fc2"], modules_to_save=["head"]))
    tuned.save_pretrained("adapter")
    assert "--model.base" in cli.refusal("predict", "adapter", *files)
    expected = timm_predictions(tuned, files, names, data_config)
    assert_same_predictions(predict_with_cli(cli, "adapter", files, "--model.base", "model"), expected, 1e-4)


def save_adapter_with_new_head(**settings):
    rng = random.Random(0)
    random_hf_classifier(rng, "ViT", labels=5).vit.save_pretrained("base")
    processor = transformers.ViTImageProcessor(size=16)
    processor.save_pretrained("base")
    model = transformers.ViTForImageClassification.from_pretrained(
        "base", id2label={0: "dog", 1: "cat"}, problem_type=None
    )
    tuned = train_adapter(model, peft.LoraConfig(**{"target_modules": ["q_proj", "v_proj"]} | settings))
    tuned.save_pretrained("adapter")
    files = write_random_images(rng, "images")
    return files, predict_with_pipeline(files, model=tuned, image_processor=processor)


def test_an_adapter_with_a_new_head_old_keys_and_a_base_that_moved(cli):
    files, expected = save_adapter_with_new_head(modules_to_save=["classifier"], lora_bias=True)
    assert set(predict_with_cli(cli, "adapter", files)[0]) == {"LABEL_0", "LABEL_1"}
    version_4_state = {
        key.replace("layers.", "encoder.layer.")
        .replace("q_proj", "attention.query")
        .replace("v_proj", "attention.value"): value
        for key, value in peft.load_peft_weights("adapter").items()
    }
    Path("adapter/adapter_model.safetensors").unlink()
    torch.save(version_4_state, "adapter/adapter_model.bin")
    Path("base").rename("moved")
    assert "--model.base" in cli.refusal("predict", "adapter", *files)
    flags = ["--model.base", "moved", "--model.classes", "[dog, cat]"]
    assert_same_predictions(
        predict_with_cli(cli, "adapter/adapter_model.bin", files, *flags), expected, RESIZE_TOLERANCE
    )


def test_an_adapter_that_lost_its_head_says_so(cli):
    files, _ = save_adapter_with_new_head()
    assert "modules_to_save" in cli.refusal("predict", "adapter", *files)


def test_every_lora_setting_is_followed_or_named(cli):
    files, _ = save_adapter_with_new_head(modules_to_save=["classifier"])
    path = Path("adapter/adapter_config.json")
    stored = json.loads(path.read_text())
    unknown = {
        field.name: {"a": 1} for field in dataclasses.fields(peft.LoraConfig) if field.name not in KNOWN_SETTINGS
    }
    assert "layer_replication" in unknown
    for key, value in (unknown | {"peft_type": "LOHA", "init_lora_weights": "pissa"}).items():
        path.write_text(json.dumps(stored | {key: value}))
        assert key in cli.refusal("predict", "adapter", *files)


def test_lora_layers_with_no_settings_are_named():
    torch.save(tiny_timm().state_dict() | {"blocks.0.attn.qkv.lora_A.default.weight": torch.ones(2, 32)}, "a.ckpt")
    with pytest.raises(UserError, match="LoRA layers without their settings"):
        read_tiny()

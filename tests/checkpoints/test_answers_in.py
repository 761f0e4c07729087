"""For each way in, `vitpe predict` gives the answers of the model's own library, on drawn settings and files."""

import dataclasses
import json
import random
from argparse import Namespace
from pathlib import Path

import peft
import pytest
import timm
import torch
import transformers
from timm.data import ImageDataset
from timm.utils import CheckpointSaver
from transformers.processing_utils import ImagesKwargs

import vitpe
from tests.support.answers import (
    FAMILIES,
    NAMES,
    ORDINARY,
    RESIZE_TOLERANCE,
    assert_same_answers,
    draw_classifier,
    draw_files_for,
    draw_ordinary_files,
    draw_processor,
    pipeline_answers,
    predicted,
    sharpen,
)
from tests.support.builders import NAME, TINY, save_timm, tiny_timm
from vitpe.checkpoints.image_processor import PROCESSORS
from vitpe.checkpoints.lora import KNOWN_SETTINGS


@pytest.mark.parametrize("seed", range(28))
def test_a_transformers_folder_answers_as_its_pipeline(cli, seed):
    rng = random.Random(seed)
    model = draw_classifier(rng, FAMILIES[seed % len(FAMILIES)])
    model.save_pretrained("model", save_original_format=rng.random() < 0.5)
    processor = draw_processor(rng)
    processor.save_pretrained("model")
    files = draw_files_for(rng, processor)
    assert_same_answers(predicted(cli, "model", files), pipeline_answers(files, model="model"), RESIZE_TOLERANCE)


def test_the_drawn_models_notice_one_pixel_and_a_hidden_colour(cli):
    """Without this, the tolerance could hide what the other tests are for."""
    rng = random.Random(0)
    draw_classifier(rng, "ViT", labels=3).save_pretrained("model")
    processor = transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size=16)
    processor.save_pretrained("model")
    files = draw_files_for(rng, processor)
    theirs = pipeline_answers(files, model="model")
    assert_same_answers(predicted(cli, "model", files), theirs, RESIZE_TOLERANCE)
    for flags in (
        ["--data.crop_rounding", "nearest"],
        ["--data.transparency", "white"],
        ["--data.orientation", "stored"],
    ):
        with pytest.raises(AssertionError):
            assert_same_answers(predicted(cli, "model", files, *flags), theirs, RESIZE_TOLERANCE)


@pytest.mark.parametrize("kind", PROCESSORS)
def test_a_processors_defaults_are_transformers_own(kind):
    theirs = getattr(transformers, f"{kind}ImageProcessor")()
    ours = getattr(transformers, f"{kind}ImageProcessor")(**PROCESSORS[kind])
    pixels = torch.randint(256, (3, 300, 250), dtype=torch.uint8)
    assert torch.allclose(*(each(pixels, return_tensors="pt").pixel_values for each in (ours, theirs)))
    # A setting that transformers adds has to be followed, or named in an error as do_pad is.
    only_how_it_runs = {"data_format", "input_data_format", "device", "return_tensors", "disable_grouping"}
    others = {"do_convert_rgb", "do_pad", "pad_size", "image_seq_length"}
    assert set(ImagesKwargs.__annotations__) - set(PROCESSORS[kind]) == only_how_it_runs | others


@pytest.mark.parametrize(
    ("file", "settings", "named"),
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
def test_a_setting_that_is_not_followed_is_named_but_can_be_fine_tuned_from(cli, stripes, file, settings, named):
    draw_classifier(random.Random(0), "ViT", labels=2).save_pretrained("model")
    transformers.ViTImageProcessor(size=16).save_pretrained("model")
    path = Path("model", f"{file}.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    for command in (
        ["predict", "model", stripes],
        ["eval", "model", "--data.dataset", stripes],
        ["export", "model", "--out", "a"],
    ):
        assert named in cli.refusal(*command)
    with pytest.raises(ValueError, match=named):
        vitpe.load("model")
    assert vitpe.create_model("model", pretrained=True, num_classes=3).num_classes == 3


def test_a_beit_with_relative_positions_is_refused_by_that_setting(cli):
    transformers.BeitConfig(use_relative_position_bias=True).save_pretrained("model")
    assert "use_relative_position_bias" in cli.refusal("export", "model", "--out", "a")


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
            parameter.add_(torch.randn_like(parameter) * 0.1 * parameter.requires_grad)
    return tuned.eval()


@pytest.mark.parametrize("seed", range(14))
def test_a_peft_adapter_answers_as_its_pipeline(cli, seed):
    rng = random.Random(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    draw_classifier(rng, family).save_pretrained("base")
    processor = draw_processor(rng)
    processor.save_pretrained("base")
    kernel = "patch_embedding" if family in ("CLIP", "Siglip") else "projection"
    targets = rng.choice([["q_proj", "v_proj"], ["v_proj", "k_proj", kernel], ["q_proj", "fc1", "fc2"]])
    base = transformers.AutoModelForImageClassification.from_pretrained("base")
    tuned = train_adapter(base, draw_lora(rng, targets, modules_to_save=["classifier"]))
    folder = rng.choice(["base", "adapter"])
    tuned.save_pretrained(folder, safe_serialization=rng.random() < 0.7)
    files = draw_files_for(rng, processor)
    theirs = pipeline_answers(files, model=tuned, image_processor=processor)
    assert_same_answers(predicted(cli, folder, files), theirs, RESIZE_TOLERANCE)


def adapter_with_a_new_head(**settings):
    rng = random.Random(0)
    draw_classifier(rng, "ViT", labels=5).vit.save_pretrained("base")
    processor = transformers.ViTImageProcessor(size=16)
    processor.save_pretrained("base")
    model = transformers.ViTForImageClassification.from_pretrained(
        "base", id2label={0: "dog", 1: "cat"}, problem_type=None
    )
    tuned = train_adapter(model, peft.LoraConfig(**{"target_modules": ["q_proj", "v_proj"]} | settings))
    tuned.save_pretrained("adapter")
    files = draw_ordinary_files(rng, "images")
    return files, pipeline_answers(files, model=tuned, image_processor=processor)


def test_an_adapter_with_a_new_head_old_keys_and_a_base_that_moved(cli):
    files, theirs = adapter_with_a_new_head(modules_to_save=["classifier"], lora_bias=True)
    assert set(predicted(cli, "adapter", files)[0]) == {"LABEL_0", "LABEL_1"}
    as_in_version_4 = {
        key.replace("layers.", "encoder.layer.")
        .replace("q_proj", "attention.query")
        .replace("v_proj", "attention.value"): value
        for key, value in peft.load_peft_weights("adapter").items()
    }
    Path("adapter/adapter_model.safetensors").unlink()
    torch.save(as_in_version_4, "adapter/adapter_model.bin")
    Path("base").rename("moved")
    assert "--model.base" in cli.refusal("predict", "adapter", *files)
    flags = ["--model.base", "moved", "--model.classes", "[dog, cat]"]
    assert_same_answers(predicted(cli, "adapter/adapter_model.bin", files, *flags), theirs, RESIZE_TOLERANCE)


def test_an_adapter_that_lost_its_head_says_so(cli):
    files, _ = adapter_with_a_new_head()
    assert "modules_to_save" in cli.refusal("predict", "adapter", *files)


def test_every_lora_setting_is_followed_or_named(cli):
    files, _ = adapter_with_a_new_head(modules_to_save=["classifier"])
    path = Path("adapter/adapter_config.json")
    stored = json.loads(path.read_text())
    unknown = {
        field.name: {"a": 1} for field in dataclasses.fields(peft.LoraConfig) if field.name not in KNOWN_SETTINGS
    }
    assert "layer_replication" in unknown
    for key, value in (unknown | {"peft_type": "LOHA", "init_lora_weights": "pissa"}).items():
        path.write_text(json.dumps(stored | {key: value}))
        assert key in cli.refusal("predict", "adapter", *files)


def timm_answers(model, files, names, data_config, sigmoid=False):
    """As timm's inference.py, whose data set opens each file and converts it to RGB."""
    dataset = ImageDataset(str(Path(files[0]).parent), transform=timm.data.create_transform(**data_config))
    with torch.no_grad():
        logits = model.eval()(torch.stack([image for image, _ in dataset]))
    return [dict(zip(names, row, strict=True)) for row in (logits.sigmoid() if sigmoid else logits.softmax(1)).tolist()]


def draw_timm_data_config(rng):
    return {
        "mean": rng.choice([None, [0.2, 0.4, 0.6], [0.3]]),
        "std": rng.choice([None, [0.3, 0.2, 0.4]]),
        "crop_pct": rng.choice([None, 1.0, 0.83]),
        "crop_mode": rng.choice([None, "squash", "border"]),
        "interpolation": rng.choice(["", "bilinear", "nearest", "lanczos"]),
        "input_size": [3, 16, rng.choice([16, 24])],
    }


@pytest.mark.parametrize("seed", range(10))
def test_a_checkpoint_of_timms_script_answers_as_timm(cli, seed):
    rng = random.Random(seed)
    args = Namespace(model=rng.choice([NAME, "deit3_small_patch16_224"]), **draw_timm_data_config(rng))
    args.gp = rng.choice([None, "avg", "max"])
    args.task = rng.choice(["classification", "multilabel"])
    args.model_kwargs = TINY | {"img_size": args.input_size[1:], "num_heads": rng.choice([1, 4])}
    model = sharpen(timm.create_model(args.model, num_classes=3, global_pool=args.gp, **args.model_kwargs))
    CheckpointSaver(model, torch.optim.SGD(model.parameters()), args, checkpoint_dir=".").save_checkpoint(0, 1.0)
    files = draw_ordinary_files(rng, "images")
    data_config = timm.data.resolve_data_config(vars(args), model=model)
    theirs = timm_answers(model, files, ["LABEL_0", "LABEL_1", "LABEL_2"], data_config, args.task == "multilabel")
    assert_same_answers(predicted(cli, "last.pth.tar", files), theirs, 1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_a_timm_folder_and_an_adapter_on_it_answer_as_timm(cli, seed):
    rng = random.Random(seed)
    drawn = draw_timm_data_config(rng)
    model = sharpen(
        tiny_timm(img_size=drawn["input_size"][1:], num_classes=3, global_pool=rng.choice(["token", "avg"]))
    )
    names = rng.sample(NAMES, 3)
    data_config = timm.data.resolve_data_config(drawn, model=model)
    save_timm(model, "model", label_names=names, pretrained_cfg=data_config)
    files = draw_ordinary_files(rng, "images", [kind for kind in ORDINARY if kind != "turned"])
    assert_same_answers(predicted(cli, "model", files), timm_answers(model, files, names, data_config), 1e-4)

    tuned = train_adapter(model, draw_lora(rng, ["qkv", "fc2"], modules_to_save=["head"]))
    tuned.save_pretrained("adapter")
    assert "--model.base" in cli.refusal("predict", "adapter", *files)
    theirs = timm_answers(tuned, files, names, data_config)
    assert_same_answers(predicted(cli, "adapter", files, "--model.base", "model"), theirs, 1e-4)


def test_a_timm_model_that_transformers_trained_answers_as_its_pipeline(cli):
    save_timm(tiny_timm(num_classes=4), "base")
    config = json.loads(Path("base/config.json").read_text())
    del config["model_args"]["num_classes"]  # transformers passes its own.
    Path("base/config.json").write_text(json.dumps(config))
    head = {"num_labels": 2, "id2label": {0: "dog", 1: "cat"}, "problem_type": "multi_label_classification"}
    model = transformers.AutoModelForImageClassification.from_pretrained("base", ignore_mismatched_sizes=True, **head)
    sharpen(model).save_pretrained("model")
    files = draw_ordinary_files(random.Random(0), "images")
    assert_same_answers(predicted(cli, "model", files), pipeline_answers(files, model="model"), 1e-4)


@pytest.mark.parametrize(
    ("given", "named"),
    [({"naflex_loader": True}, "--naflex-loader"), ({"input_img_mode": "YCbCr"}, "--input-img-mode")],
)
def test_an_argument_of_timms_that_is_not_followed_is_named(given, named):
    args = Namespace(model=NAME, model_kwargs=TINY | {"img_size": 16}, **given)
    torch.save({"arch": NAME, "args": args, "state_dict": tiny_timm().state_dict()}, "a.pth")
    with pytest.raises(ValueError, match=named):
        vitpe.load("a.pth")

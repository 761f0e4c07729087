"""The transformers format, against transformers' own classes, image processors and pipeline."""

import random
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

import vitpe
from tests.support.builders import NAME, assert_same_outputs, assert_same_pixels, save_timm, tiny_timm, tiny_vit
from tests.support.predictions import (
    assert_same_predictions,
    predict_with_cli,
    predict_with_pipeline,
    random_hf_classifier,
    save_as_checkpoint,
    write_random_images,
)
from vitpe.errors import UserError
from vitpe.preprocessing import Preprocessing


def export_and_run_the_printed_line(cli, source):
    outcome = cli("export", source, "--format", "transformers", "--out", "a")
    last_line = outcome.out.splitlines()[-1]
    return eval(last_line.strip(), {"transformers": transformers})


@pytest.mark.parametrize(
    ("model_options", "size", "class_name"),
    [
        ({"position": "learned_2d"}, (16, 24), "ViTForImageClassification"),
        ({"name": "deit3_small_patch16_224", "init_values": 0.5}, (24, 24), "ViTForImageClassification"),
        ({"position": "none", "qkv_bias": False, "act_layer": "quick_gelu"}, (8, 8), "ViTForImageClassification"),
        ({"name": "deit_tiny_distilled_patch16_224"}, (24, 16), "DeiTForImageClassificationWithTeacher"),
        ({"global_pool": "avg"}, (24, 24), "BeitForImageClassification"),
        ({"name": "vit_small_patch14_reg4_dinov2"}, (24, 24), "Dinov2WithRegistersForImageClassification"),
        ({"reg_tokens": 2}, (16, 16), "Dinov2WithRegistersForImageClassification"),
    ],
)
def test_a_classifier_gives_the_same_logits(model_options, size, class_name):
    model = tiny_vit(**model_options)
    images = torch.randn(2, 3, *size)
    vitpe.export(model, "a", "transformers", size=size)
    exported, loading_info = transformers.AutoModelForImageClassification.from_pretrained("a", output_loading_info=True)
    assert type(exported).__name__ == class_name
    assert not any(loading_info.values())
    assert_same_outputs(exported.eval()(images).logits, model(images))


@pytest.mark.parametrize("timm_args", [{}, {"global_pool": "avg"}, {"reg_tokens": 1}])
def test_a_model_with_no_head_gives_the_same_tokens(timm_args):
    model = tiny_vit(classes=(), **timm_args)
    images = torch.randn(2, 3, 16, 16)
    vitpe.export(model, "a", "transformers")
    exported = transformers.AutoModel.from_pretrained("a").eval()
    assert_same_outputs(exported(images).last_hidden_state, model.forward_features(images))


@pytest.mark.parametrize("preprocessing", [{"crop_pct": 0.8}, {"crop_mode": "squash", "interpolation": "bilinear"}])
def test_the_image_processor_gives_the_same_pixels(preprocessing):
    vitpe.export(tiny_vit(), "a", "transformers", preprocessing=preprocessing)
    assert vitpe.load("a").preprocessing == Preprocessing(**preprocessing)
    assert_same_pixels("a", transformers.AutoImageProcessor.from_pretrained("a"))


def test_a_pipeline_predicts_as_vitpe_does(cli, trained, stripes):
    files = [str(stripes / "val/down/0.png")]
    vitpe.export(trained, "a", "transformers")
    assert_same_predictions(predict_with_pipeline(files, model="a"), predict_with_cli(cli, trained, files), 1e-4)


@pytest.mark.parametrize("family", ["Dinov2", "Dinov2WithRegisters"])
def test_dinov2s_classifier_goes_to_transformers_and_needs_another_head_for_timm(cli, stripes, family):
    rng = random.Random(2)
    source = random_hf_classifier(rng, family, labels=3)
    assert not source.config.use_swiglu_ffn
    source.config.layer_norm_eps = 1e-6
    source.save_pretrained("model")
    transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size=16).save_pretrained("model")
    files = write_random_images(rng, "images", ("jpeg", "turned", "transparent"))
    expected = predict_with_pipeline(files, model="model")
    vitpe.export("model", "a", "transformers")
    assert_same_predictions(predict_with_pipeline(files, model="a"), expected, 1e-4)

    # Both of the refusal's remedies for timm work: no head, or a fine-tuned one.
    assert "--format transformers or onnx" in cli.refusal("export", "model", "--out", "b")
    cli("export", "model", "--model.classes", "[]", "--out", "b")
    assert vitpe.load("b").classes == ()
    one_step = ["--trainer.max_steps", 1, "--sweep.sizes", "[16]"]
    cli("finetune", "model", "--data.dataset", stripes, *one_step, "--out", "run")
    vitpe.export("run", "c")
    assert vitpe.load("c").preprocessing.transparency == "white"


def test_the_printed_line_opens_a_pipeline_for_an_rgb_classifier(cli):
    pipeline = export_and_run_the_printed_line(cli, save_as_checkpoint(tiny_vit()))
    (file,) = write_random_images(random.Random(0), "images", ["grey"])
    assert len(pipeline(file)) == 3


def test_the_printed_line_opens_the_model_for_a_gray_classifier(cli):
    model = tiny_vit(scheme={"preprocessing": Preprocessing().with_channels(1)})
    exported = export_and_run_the_printed_line(cli, save_as_checkpoint(model))
    (file,) = write_random_images(random.Random(0), "images", ["grey"])
    inputs = transformers.AutoImageProcessor.from_pretrained("a")(Image.open(file), return_tensors="pt")
    assert exported(**inputs).logits.shape == (1, 3)


def test_the_printed_line_adds_no_head_to_a_model_without_one(cli):
    source = save_timm(tiny_timm(num_classes=0), "source")
    assert type(export_and_run_the_printed_line(cli, source)).__name__ == "ViTModel"


@pytest.mark.parametrize(
    ("model_options", "part"),
    [
        ({"scheme": {"relative": "alibi"}}, "'alibi' in attention"),
        ({"name": "eva02_tiny_patch14_224"}, "rotary positions"),
        ({"name": "vit_base_patch16_siglip_224"}, "a pool that"),
        ({"name": "vit_base_patch16_clip_224"}, "a norm before its blocks"),
        ({"qk_norm": True}, "within their attention"),
    ],
)
def test_an_unsupported_part_is_refused_by_name(model_options, part):
    architecture = model_options.get("name", NAME)
    with pytest.raises(ValueError, match=f"This {architecture} has .*{part}.*--format onnx"):
        vitpe.export(tiny_vit(**model_options), "a", "transformers")
    assert not Path("a").exists()


def test_a_rectangle_is_refused_where_the_class_holds_only_squares():
    with pytest.raises(UserError, match="square"):
        vitpe.export(tiny_vit(global_pool="avg"), "a", "transformers", size=(16, 24))

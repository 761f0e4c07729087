"""Bare weights files under each library's keys, and the settings that are stored beside them."""

import random
from argparse import Namespace
from pathlib import Path

import open_clip
import pytest
import timm
import torch
import torchvision
import transformers
from safetensors.torch import save_file
from timm.utils import CheckpointSaver
from torch import nn

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, create_tiny, shake, tiny_timm
from tests.support.checkpoint_files import (
    IMAGES,
    UserModule,
    assert_every_tensor_is_kept_or_dropped,
    assert_source_matches,
    draw_timm_data_config,
    load_tiny,
    prefixed_state,
    read_tiny,
    timm_predictions,
    train_with_lightning,
    train_with_timm,
)
from tests.support.predictions import (
    HF_FAMILIES,
    HF_VISION_CONFIG,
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
from vitpe.checkpoints.load import read_source
from vitpe.checkpoints.weights_file import read_weights_file
from vitpe.errors import UserError
from vitpe.models.config import Architecture


@pytest.mark.parametrize("wrapper", [None, "model", "state_dict"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "model."])
def test_wrapped_keys_load(wrapper, prefix):
    oracle = tiny_timm()
    images = torch.randn(1, 3, 16, 16)
    content = prefixed_state(prefix, oracle)
    if wrapper:
        content = {wrapper: content, "epoch": 3, "args": Namespace(lr=1.0)}
    torch.save(content, "a.pth")
    assert_same_outputs(load_tiny("a.pth")(images), oracle(images))


def test_a_torchvision_state_dict_matches_torchvision():
    options = {"patch_size": 4, "num_layers": 2, "num_heads": 2, "hidden_dim": 32, "mlp_dim": 128, "num_classes": 7}
    oracle = shake(torchvision.models.VisionTransformer(16, **options))
    larger = shake(torchvision.models.VisionTransformer(24, **options))
    larger.load_state_dict(torchvision.models.vision_transformer.interpolate_embeddings(24, 4, oracle.state_dict()))
    torch.save(oracle.state_dict(), "a.pth")
    for expected, images in ((oracle, torch.randn(2, 3, 16, 16)), (larger, torch.randn(2, 3, 24, 24))):
        assert_same_outputs(load_tiny("a.pth")(images), expected(images))


def test_an_mae_checkpoint_reports_what_it_dropped_and_assumed(capsys):
    pretraining_tensors = {"mask_token": torch.zeros(1, 1, 8), "decoder_pos_embed": torch.zeros(1, 17, 8)}
    torch.save({"model": tiny_timm(num_classes=0).state_dict() | pretraining_tensors}, "a.pth")
    spec = load_tiny("a.pth").spec
    report = capsys.readouterr().err
    assert spec.method == "bicubic"
    assert spec.preprocessing.mean[0] == 0.485
    for phrase in ("Kept 30", "decoder_pos_embed", "mask_token", "square, 4x4"):
        assert phrase in report


def test_deit_iii_and_fine_tuned_mae_keys():
    images = torch.randn(1, 3, 16, 16)
    for name, oracle in (
        ("deit3_small_patch16_224", tiny_timm("deit3_small_patch16_224")),
        (NAME, tiny_timm(global_pool="avg")),
    ):
        state = {key.replace("ls1.gamma", "gamma_1"): value for key, value in oracle.state_dict().items()}
        torch.save({"model": state}, "a.pth")
        assert_same_outputs(load_tiny("a.pth", name)(images), oracle(images))


def test_a_bare_rectangle_asks_for_its_grid():
    oracle = tiny_timm(img_size=(16, 24))
    images = torch.randn(1, 3, 16, 24)
    save_file(oracle.state_dict(), "a.safetensors")
    with pytest.raises(UserError, match=r"24 rows.*--model.grid"):
        load_tiny("a.safetensors")
    assert_same_outputs(load_tiny("a.safetensors", grid="4x6")(images), oracle(images))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"weight": torch.zeros(2)}, "holds no ViT"),
        (lambda state: {key: value for key, value in state.items() if key != "pos_embed"}, "no position embedding"),
        (lambda state: {key: value for key, value in state.items() if "blocks.1" not in key}, r"lacks blocks\.1"),
        (lambda state: state | {"blocks.2.norm1.weight": torch.ones(32)}, r"also holds blocks\.2"),
        (lambda state: state | {"norm.weight": torch.ones(3)}, r"another shape for norm\.weight"),
    ],
)
def test_a_file_that_does_not_fit_is_an_error_and_never_random_weights(change, message):
    torch.save(change(tiny_timm().state_dict()), "a.pth")
    with pytest.raises(UserError, match=message):
        load_tiny("a.pth")


@pytest.mark.parametrize("tower", ["open_clip", "timm"])
@pytest.mark.parametrize("prefix", ["", "module."])
def test_an_open_clip_training_checkpoint_gives_its_image_features(tower, prefix):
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
        {"epoch": 1, "name": "run", "state_dict": prefixed_state(prefix, oracle), "optimizer": optimizer.state_dict()},
        "a.pt",
    )
    model = vitpe.load("a.pt", name=name, args=TINY)
    assert model.classes == ()
    assert_same_outputs(model(IMAGES), oracle.encode_image(IMAGES))
    expected = open_clip.transform.PreprocessCfg()
    assert model.preprocessing == vitpe.Preprocessing(
        expected.mean, expected.std, 1.0, "center", expected.interpolation
    )


def test_attention_heads_are_read_where_stored_and_else_listed_as_assumed(capsys):
    args = {"patch_size": 4, "embed_dim": 48, "depth": 1}
    oracle = shake(timm.create_model("vit_small_patch16_224", img_size=16, num_classes=0, num_heads=12, **args))
    state = prefixed_state("module.base_encoder.", oracle) | prefixed_state("module.momentum_encoder.", oracle)
    state |= prefixed_state(
        "module.base_encoder.head.", nn.Sequential(nn.Linear(48, 8), nn.BatchNorm1d(8), nn.Linear(8, 4))
    )
    for settings in ({"arch": "vit_small"}, {"hyper_parameters": {"num_heads": 12}}):
        torch.save({"state_dict": state} | settings, "a.pth")
        assert_same_outputs(vitpe.load("a.pth", name="vit_small_patch16_224", args=args)(IMAGES), oracle(IMAGES))
    assert "it has 12 attention heads" in capsys.readouterr().err
    torch.save({"state_dict": oracle.state_dict(), "arch": "vit_small"}, "a.pth")
    with pytest.raises(UserError, match="num_heads 12, or 6"):
        vitpe.load("a.pth", name="vit_small_patch16_224", args=args)
    torch.save({"state_dict": state, "hyper_parameters": {"pool": {"num_heads": 4}}}, "a.pth")
    vitpe.load("a.pth", name="vit_small_patch16_224", args=args)
    assert "Assumed: 6 attention heads" in capsys.readouterr().err


def test_a_stored_mean_and_std_are_followed():
    settings = {"hyper_parameters": {"mean": [0.1, 0.2, 0.3], "std": (0.4, 0.4, 0.4)}}
    for model in (tiny_timm(), transformers.ViTForImageClassification(transformers.ViTConfig(**HF_VISION_CONFIG))):
        torch.save({"state_dict": model.state_dict()} | settings, "a.ckpt")
        assert read_tiny().model.preprocessing.mean == (0.1, 0.2, 0.3)


@pytest.mark.parametrize(
    "script_args",
    [
        {"mean": [0.1, 0.2, 0.3], "std": [0.4], "crop_pct": 0.8, "interpolation": "bilinear", "img_size": 16},
        {"model": "vit_base_patch16_clip_224.openai", "gp": "avg", "img_size": 16},
        {"model_kwargs": TINY | {"img_size": (8, 32), "act_layer": "relu"}, "input_size": [3, 8, 32]},
        {"model_kwargs": TINY | {"img_size": 16, "dynamic_img_size": True}, "img_size": 24},
    ],
)
def test_timms_checkpoint_gives_timms_logits_and_preprocessing(script_args):
    _, args, path = train_with_timm(**script_args)
    oracle = timm.create_model(
        args.model, num_classes=5, global_pool=args.gp, checkpoint_path=path, **args.model_kwargs
    ).eval()
    expected = timm.data.resolve_data_config(vars(args), model=oracle)
    source = read_source(path)
    images = torch.randn(2, *expected.pop("input_size"))
    assert source.model.size == images.shape[2:]
    assert source.model.preprocessing.timm_fields() == expected
    assert_same_outputs(source.model(images), oracle(images))
    for phrase in ("Took the weights 'ema'", "state_dict.* (", "optimizer.state.* ("):
        assert phrase in source.report()
    assert_every_tensor_is_kept_or_dropped(source, path)


@pytest.mark.parametrize("seed", range(10))
def test_a_checkpoint_of_timms_script_predicts_as_timm(cli, seed):
    rng = random.Random(seed)
    args = Namespace(model=rng.choice([NAME, "deit3_small_patch16_224"]), **draw_timm_data_config(rng))
    args.gp = rng.choice([None, "avg", "max"])
    args.task = rng.choice(["classification", "multilabel"])
    args.model_kwargs = TINY | {"img_size": args.input_size[1:], "num_heads": rng.choice([1, 4])}
    model = make_input_sensitive(timm.create_model(args.model, num_classes=3, global_pool=args.gp, **args.model_kwargs))
    CheckpointSaver(model, torch.optim.SGD(model.parameters()), args, checkpoint_dir=".").save_checkpoint(0, 1.0)
    files = write_random_images(rng, "images")
    data_config = timm.data.resolve_data_config(vars(args), model=model)
    expected = timm_predictions(model, files, ["LABEL_0", "LABEL_1", "LABEL_2"], data_config, args.task == "multilabel")
    assert_same_predictions(predict_with_cli(cli, "last.pth.tar", files), expected, 1e-4)


@pytest.mark.parametrize("stored", ["my_own_vit", f"{NAME}.no_such_tag"])
def test_a_name_that_timm_does_not_know_is_asked_for(stored):
    live, _, path = train_with_timm(mean=[0.25])
    content = read_weights_file(Path(path))
    content["arch"] = content["args"].model = stored
    torch.save(content, "a.ckpt")
    with pytest.raises(UserError, match=r"--model\.name"):
        vitpe.load("a.ckpt")
    source = read_source("a.ckpt", Architecture(NAME, weights="last"))
    assert_source_matches(source, live)
    assert source.model.preprocessing.mean == (0.25, 0.25, 0.25)


@pytest.mark.parametrize(
    ("script_args", "name_in_message"),
    [({"naflex_loader": True}, "--naflex-loader"), ({"input_img_mode": "YCbCr"}, "--input-img-mode")],
)
def test_an_unsupported_argument_of_timms_script_is_named(script_args, name_in_message):
    args = Namespace(model=NAME, model_kwargs=TINY | {"img_size": 16}, **script_args)
    torch.save({"arch": NAME, "args": args, "state_dict": tiny_timm().state_dict()}, "a.pth")
    with pytest.raises(ValueError, match=name_in_message):
        vitpe.load("a.pth")


def save_lightning_checkpoint(**parts):
    torch.save({"state_dict": UserModule(parts).state_dict(), "epoch": 1}, "a.ckpt")


@pytest.mark.parametrize("family", HF_FAMILIES)
def test_a_lightning_module_around_transformers_predicts_as_the_pipeline(cli, family):
    rng = random.Random(family)
    model = random_hf_classifier(rng, family)
    processor = random_image_processor(rng)
    model.config.save_pretrained("base")
    processor.save_pretrained("base")
    save_lightning_checkpoint(model=model)
    files = write_images_for_processor(rng, processor)
    assert "--model.base" in cli.refusal("predict", "a.ckpt", *files)
    expected = predict_with_pipeline(files, model=model, image_processor=processor)
    assert_same_predictions(predict_with_cli(cli, "a.ckpt", files, "--model.base", "base"), expected, RESIZE_TOLERANCE)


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
    oracle = shake(model_class(model_class.config_class(**HF_VISION_CONFIG, intermediate_size=50)))
    save_lightning_checkpoint(net=oracle)
    assert_same_outputs(read_tiny(name=name).model(IMAGES), oracle(IMAGES).logits)
    save_file(oracle.state_dict(), "a.safetensors")
    assert_same_outputs(read_tiny("a.safetensors", name).model(IMAGES), oracle(IMAGES).logits)
    with pytest.raises(UserError, match="width of 32"):
        vitpe.load("a.ckpt", name=name)


def test_a_head_beside_transformers_pooler_is_asked_about():
    backbone = shake(transformers.ViTModel(transformers.ViTConfig(**HF_VISION_CONFIG)))
    head = nn.Linear(32, 3)
    save_lightning_checkpoint(vit=backbone, fc=head)
    with pytest.raises(UserError, match=r"pooler_output.*--model\.weights fc"):
        load_tiny("a.ckpt")
    model = load_tiny("a.ckpt", weights="fc")
    assert_same_outputs(model(IMAGES), head(backbone(IMAGES).last_hidden_state[:, 0]))
    assert load_tiny("a.ckpt", classes=[]).preprocessing.transparency == "white"

    backbone.pooler = None
    torch.save(
        prefixed_state("vit.", backbone) | prefixed_state("fc.", head) | {"logit_scale": torch.ones(())}, "a.ckpt"
    )
    with pytest.raises(UserError, match="also has logit_scale"):
        load_tiny("a.ckpt")


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
@pytest.mark.parametrize(("tower_name", "head_name"), [("encoder", "fc"), ("vision_model", "classifier")])
def test_a_users_head_on_a_tower_reads_its_pooled_output(family, tower_name, head_name):
    config = getattr(transformers, f"{family}VisionConfig")(**HF_VISION_CONFIG, intermediate_size=50)
    config.save_pretrained("base")
    tower = shake(getattr(transformers, f"{family}VisionModel")(config))
    head = nn.Linear(32, 3)
    state = prefixed_state(f"{tower_name}.", tower) | prefixed_state(f"{head_name}.", head)
    torch.save({"state_dict": state, "pytorch-lightning_version": "2.6"}, "a.ckpt")
    assert_same_outputs(vitpe.load("a.ckpt", base="base")(IMAGES), head(tower(IMAGES).pooler_output))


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
    assert_same_outputs(read_tiny("a.safetensors").model(IMAGES), module(IMAGES))

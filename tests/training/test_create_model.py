import pytest
import timm
import torch
import yaml
from timm.optim import param_groups_layer_decay
from torch import nn
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, create_tiny, save_timm, shake, tiny_timm, tiny_vit
from vitpe.models.param_groups import parameter_roles


@pytest.fixture
def pretrained():
    model = tiny_timm(num_classes=7, pretrained_cfg_overlay={"input_size": (3, 16, 16)})
    return save_timm(model, "source", model_args=TINY | {"img_size": 16})


def test_a_new_model_takes_timms_keywords_and_vitpes():
    model = vitpe.create_model(NAME, size=(8, 24), num_classes=5, position="learned_2d", drop_path_rate=0.1, **TINY)
    assert model.training and model(torch.zeros(1, 3, 8, 24)).shape == (1, 5)
    assert (model.position.rows.shape, model.backbone.blocks[1].drop_path1.drop_prob) == ((2, 16), pytest.approx(0.1))
    usual = vitpe.create_model(NAME, depth=1)
    assert (usual.size, usual.num_classes) == ((224, 224), 1000)


@pytest.mark.parametrize("classes", [None, 7, 4, 0])
def test_a_source_is_moved_as_timm_moves_it_and_keeps_its_head_if_that_fits(pretrained, classes):
    model = vitpe.create_model(pretrained, pretrained=True, size=24, num_classes=classes, method="timm").eval()
    stock, images = (
        timm.create_model("local-dir:source", pretrained=True, img_size=24).eval(),
        torch.randn(2, 3, 24, 24),
    )
    assert_same_outputs(model.forward_features(images), stock.forward_features(images))
    if classes in (None, 7):
        assert_same_outputs(model(images), stock(images))
    else:
        assert model(images).shape == (2, classes or 32)


def test_the_default_rate_suits_the_weights_however_they_are_trained(cli, pretrained, trained):
    def optim(*command):
        printed = yaml.safe_load(cli(*command, "--print_config").out)["optim"]
        return printed["lr"], printed["layer_decay"], printed["warmup"]

    def in_python(model):
        chosen = vitpe.Classifier(model).hparams
        return chosen.lr, chosen.layer_decay, chosen.warmup

    assert optim("train") == in_python(create_tiny()) == (1e-3, 1, 0.05)
    for source, expected in ((pretrained, (3e-5, 0.8, 0.1)), (trained, (8e-4, 1, 0.1))):
        assert optim("finetune", source) == optim("train", "--source", source) == expected
        assert in_python(vitpe.load(source)) == in_python(vitpe.create_model(source, True, num_classes=2)) == expected
    assert optim("finetune", pretrained, "--tune", "head") == (1e-3, 1, 0.1)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("facebook/dinov2-small", {}, "pretrained=True"),
        ("vit_tiny_patch16_22", {}, "Did you mean vit_tiny_patch16_224"),
        (NAME, {"img_size": 32}, "Set size"),
        (NAME, {"size": 30}, "multiple of the patch"),
        (NAME, {"position": "2d"}, "learned_2d"),
        (NAME, {"norm_layer": nn.LayerNorm}, "no file could store"),
    ],
)
def test_a_mistake_is_named(name, keys, message):
    with pytest.raises(ValueError, match=message):
        vitpe.create_model(name, **keys)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"name": "deit3_small_patch16_224"},
        {"name": "deit_tiny_distilled_patch16_224"},
        {"position": "none", "scheme": {"relative": "rope"}},
    ],
)
@pytest.mark.parametrize("way", ["forward", "forward_features", "forward_intermediates"])
def test_the_backbone_refuses_to_run_without_its_position(keys, way):
    with pytest.raises(ValueError, match="to_timm"):
        getattr(tiny_vit(**keys).backbone, way)(torch.zeros(1, 3, 16, 16))


def test_timm_reads_the_models_own_preprocessing(trained):
    model = vitpe.create_model(trained, True, size=(8, 24))
    model.preprocessing = vitpe.Preprocessing((0.1, 0.2, 0.3), crop_pct=0.8)
    for each in (model, model.backbone, vitpe.to_timm(model)):
        config = timm.data.resolve_model_data_config(each)
        assert (config["input_size"], config["mean"], config["crop_pct"]) == ((3, 8, 24), (0.1, 0.2, 0.3), 0.8)
    assert vitpe.load(trained).size == (16, 16)


@pytest.mark.parametrize("args", [{}, {"reg_tokens": 2, "pre_norm": True, "init_values": 0.1, "global_pool": "avg"}])
def test_levels_and_decay_are_timms_but_for_the_last_norm(args):
    model = tiny_vit(**args)
    stock, roles = vitpe.to_timm(model), parameter_roles(model)
    names = {parameter: name for name, parameter in stock.named_parameters()}
    for group in param_groups_layer_decay(stock, 1.0, stock.no_weight_decay(), layer_decay=0.5):
        for name in map(names.get, group["params"]):
            role = roles["position.weight" if name == "pos_embed" else f"backbone.{name}"]
            assert (role.kind == "matrix") == bool(group["weight_decay"]), name
            assert 0.5**role.depth == (1 if name.startswith("norm.") else group["lr_scale"]), name


def test_a_wrapped_layer_is_never_bypassed():
    class Doubled(nn.Linear):
        def forward(self, tokens):
            return 2 * super().forward(tokens)

    model, images = shake(create_tiny()), torch.randn(2, 3, 16, 16)
    model.backbone.blocks[1].attn.qkv = Doubled(32, 96)
    assert_close(model(images, prune_last_block=True), model(images))

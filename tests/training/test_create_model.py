"""`vitpe.create_model`, and the model that it gives to a user's own training code."""

import pytest
import timm
import torch
import yaml
from torch import nn
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, create_tiny, save_timm, shake, tiny_timm, tiny_vit


@pytest.fixture
def pretrained():
    """A timm folder with a model of seven classes at size 16."""
    model = tiny_timm(num_classes=7, pretrained_cfg_overlay={"input_size": (3, 16, 16)})
    return save_timm(model, "source", model_args=TINY | {"img_size": 16})


def test_a_new_model_takes_timms_keywords_and_vitpes():
    model = vitpe.create_model(NAME, size=(8, 24), num_classes=5, position="learned_2d", drop_path_rate=0.1, **TINY)
    assert model.training
    assert model(torch.zeros(1, 3, 8, 24)).shape == (1, 5)
    assert model.position.rows.shape == (2, 16)
    assert model.backbone.blocks[1].drop_path1.drop_prob == pytest.approx(0.1)


def test_a_new_model_has_timms_size_and_classes_by_default():
    model = vitpe.create_model(NAME, depth=1)
    assert model.size == (224, 224)
    assert model.num_classes == 1000


@pytest.mark.parametrize("num_classes", [None, 7])
def test_a_source_is_resized_as_timm_resizes_it_and_keeps_a_head_that_fits(pretrained, num_classes):
    model = vitpe.create_model(pretrained, pretrained=True, size=24, num_classes=num_classes, method="timm").eval()
    timm_model = timm.create_model(f"local-dir:{pretrained}", pretrained=True, img_size=24).eval()
    images = torch.randn(2, 3, 24, 24)
    assert_same_outputs(model.forward_features(images), timm_model.forward_features(images))
    assert_same_outputs(model(images), timm_model(images))


@pytest.mark.parametrize(("num_classes", "num_outputs"), [(4, 4), (0, TINY["embed_dim"])])
def test_another_number_of_classes_changes_only_the_head(pretrained, num_classes, num_outputs):
    model = vitpe.create_model(pretrained, pretrained=True, size=24, num_classes=num_classes, method="timm").eval()
    timm_model = timm.create_model(f"local-dir:{pretrained}", pretrained=True, img_size=24).eval()
    images = torch.randn(2, 3, 24, 24)
    assert_same_outputs(model.forward_features(images), timm_model.forward_features(images))
    assert model(images).shape == (2, num_outputs)


def optim_of_command(cli, *command):
    optim = yaml.safe_load(cli(*command, "--print_config").out)["optim"]
    return {key: optim[key] for key in ("lr", "layer_decay", "warmup")}


def optim_of_classifier(model):
    hparams = vitpe.Classifier(model).hparams
    return {key: hparams[key] for key in ("lr", "layer_decay", "warmup")}


def test_a_new_models_default_learning_rate_is_the_same_in_a_command_and_in_python(cli):
    expected = {"lr": 1e-3, "layer_decay": 1, "warmup": 0.05}
    assert optim_of_command(cli, "train") == expected
    assert optim_of_classifier(create_tiny()) == expected


def assert_default_optim(cli, source, expected):
    assert optim_of_command(cli, "finetune", source) == expected
    assert optim_of_command(cli, "train", "--source", source) == expected
    assert optim_of_classifier(vitpe.load(source)) == expected
    assert optim_of_classifier(vitpe.create_model(source, pretrained=True, num_classes=2)) == expected


def test_weights_from_elsewhere_get_a_low_learning_rate_however_they_are_loaded(cli, pretrained):
    assert_default_optim(cli, pretrained, {"lr": 3e-5, "layer_decay": 0.8, "warmup": 0.1})


def test_a_runs_weights_get_a_fifth_of_its_learning_rate_however_they_are_loaded(cli, trained):
    assert_default_optim(cli, trained, {"lr": 8e-4, "layer_decay": 1, "warmup": 0.1})


def test_tuning_only_the_head_has_a_higher_default_learning_rate(cli, pretrained):
    optim = optim_of_command(cli, "finetune", pretrained, "--tune", "head")
    assert optim == {"lr": 1e-3, "layer_decay": 1, "warmup": 0.1}


@pytest.mark.parametrize(
    ("name", "kwargs", "message"),
    [
        ("facebook/dinov2-small", {}, "pretrained=True"),
        ("vit_tiny_patch16_22", {}, "Did you mean vit_tiny_patch16_224"),
        (NAME, {"img_size": 32}, "Set size"),
        (NAME, {"size": 30}, "multiple of the patch"),
        (NAME, {"position": "2d"}, "learned_2d"),
        (NAME, {"norm_layer": nn.LayerNorm}, "no file could store"),
    ],
)
def test_a_wrong_argument_is_refused(name, kwargs, message):
    with pytest.raises(ValueError, match=message):
        vitpe.create_model(name, **kwargs)


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"name": "deit3_small_patch16_224"},
        {"name": "deit_tiny_distilled_patch16_224"},
        {"position": "none", "scheme": {"relative": "rope"}},
    ],
)
@pytest.mark.parametrize("method", ["forward", "forward_features", "forward_intermediates"])
def test_the_backbone_refuses_to_run_without_its_position_encoding(kwargs, method):
    backbone = tiny_vit(**kwargs).backbone
    with pytest.raises(ValueError, match="to_timm"):
        getattr(backbone, method)(torch.zeros(1, 3, 16, 16))


def test_timm_reads_the_models_preprocessing(trained):
    model = vitpe.create_model(trained, pretrained=True, size=(8, 24))
    model.preprocessing = vitpe.Preprocessing((0.1, 0.2, 0.3), crop_pct=0.8)
    for module in (model, model.backbone, vitpe.to_timm(model)):
        data_config = timm.data.resolve_model_data_config(module)
        assert data_config["input_size"] == (3, 8, 24)
        assert data_config["mean"] == (0.1, 0.2, 0.3)
        assert data_config["crop_pct"] == 0.8
    assert vitpe.load(trained).size == (16, 16)


def test_pruning_the_last_block_never_bypasses_a_layer_that_the_user_replaced():
    class DoubledLinear(nn.Linear):
        def forward(self, tokens):
            return 2 * super().forward(tokens)

    model = shake(create_tiny())
    model.backbone.blocks[1].attn.qkv = DoubledLinear(32, 96)
    images = torch.randn(2, 3, 16, 16)
    assert_close(model(images, prune_last_block=True), model(images))

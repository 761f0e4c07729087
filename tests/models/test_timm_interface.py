"""timm's model interface on a `ViT`. The oracle is the timm model that `to_timm` gives."""

import copy

import pytest
import timm
import torch
from timm.models._features import FeatureGetterNet
from timm.optim import create_optimizer_v2
from torch import nn
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, RELATIVE, TINY, assert_same_outputs, shake, tiny_vit
from vitpe.checkpoints.convert import to_timm_key
from vitpe.data.classes import is_unnamed
from vitpe.errors import UserError
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT

DISTILLED = "deit_tiny_distilled_patch16_224"
EVA = "eva02_tiny_patch14_224"
MIXED_ROPE = "vit_small_patch16_rope_mixed_ape_224"
NAFLEX = "naflexvit_base_patch16_siglip"
MODELS = {
    "plain": (NAME, {}),
    "registers": (NAME, {"reg_tokens": 2, "no_embed_class": True, "pre_norm": True, "global_pool": "avg"}),
    "distilled": (DISTILLED, {}),
    "hybrid": ("vit_tiny_r_s16_p8_224", {"patch_size": 1}),
    "eva": (EVA, {}),
    "mixed_rope": (MIXED_ROPE, {}),
    "grouped_queries": ("vit_base_patch16_sapiens2", {"num_kv_heads": [2, 1, 1]}),
    "naflex": (NAFLEX, {}),
}
IMAGES = torch.randn(2, 3, 16, 16)


def create(name=NAME, **args):
    return shake(vitpe.create_model(name, size=16, num_classes=3, **TINY | {"depth": 3} | args))


@pytest.fixture(params=MODELS)
def model(request):
    name, args = MODELS[request.param]
    return create(name, **args)


def assert_stored_truly(model):
    """Check that a saved state dict and `to_timm` give the outputs of the model."""
    images = torch.randn(2, 3, *model.size)
    torch.save(model.state_dict(), "saved.pth")
    loaded = vitpe.load("saved.pth")
    assert loaded.spec == model.spec
    assert_close(loaded(images), model(images))
    if model.relative is None:
        assert_same_outputs(vitpe.to_timm(model)(images), model(images), 1e-5)


def test_the_attributes_are_timms(model):
    stock = vitpe.to_timm(model)
    names = ("num_features", "head_hidden_size", "num_prefix_tokens", "num_classes", "in_chans", "global_pool")
    for name in (*names, "feature_info"):
        assert getattr(model, name) == getattr(stock, name), name
    assert model.default_cfg.items() <= stock.default_cfg.items()
    assert repr(model.get_classifier()) == repr(stock.get_classifier())
    assert model.get_submodule(model.feature_info[-1]["module"]) is model.backbone.blocks[-1]
    assert model.head is model.backbone.head


def test_feature_maps_are_timms_at_any_size(model):
    for size in [(16, 16), (12, 28)]:
        stock = vitpe.to_timm(model, size, model.spec.method)
        images = torch.randn(2, 3, *size)
        for args in [
            {},
            {"indices": 2, "intermediates_only": True, "norm": True},
            {"indices": [-1, 0], "output_fmt": "NLC", "return_prefix_tokens": model.num_prefix_tokens > 0},
            {"indices": [1], "stop_early": True},
        ]:
            assert_close(model.forward_intermediates(images, **args), stock.forward_intermediates(images, **args))


@pytest.mark.parametrize("name", [NAME, NAFLEX])
@pytest.mark.parametrize("intermediates_only", [True, False])
def test_feature_maps_as_a_dictionary(name, intermediates_only):
    model = create(name)
    args = {"output_dict": True, "return_prefix_tokens": True, "intermediates_only": intermediates_only}
    assert_close(
        model.forward_intermediates(IMAGES, **args), vitpe.to_timm(model).forward_intermediates(IMAGES, **args)
    )


def test_dinos_name_for_feature_maps():
    model = create()
    args = {"n": 2, "reshape": True, "return_prefix_tokens": True, "norm": True}
    expected = vitpe.to_timm(model).get_intermediate_layers(IMAGES, **args)
    assert_close(model.get_intermediate_layers(IMAGES, **args), expected)


@pytest.mark.parametrize("args", [{"is_causal": True}, {"attn_mask": torch.eye(17, dtype=torch.bool).roll(1, 0)}])
def test_attention_masks(args):
    for name in (NAME, EVA):
        model = create(name)
        stock = vitpe.to_timm(model)
        model.set_grad_checkpointing()
        assert_close(model.forward_intermediates(IMAGES, **args), stock.forward_intermediates(IMAGES, **args))
        assert_close(model.forward_features(IMAGES, **args), stock.forward_features(IMAGES, **args))

    # With slopes of zero, ALiBi runs vitpe's own attention and changes nothing.
    model = create(relative="alibi", relative_scale=0.0)
    plain = create()
    plain.load_state_dict(model.state_dict(), strict=False)
    assert_close(model.forward_features(IMAGES, **args), vitpe.to_timm(plain).forward_features(IMAGES, **args))


def optimizer_settings(model, **args):
    optimizer = create_optimizer_v2(model, "adamw", lr=1.0, weight_decay=0.05, **args)
    groups = {id(weight): group for group in optimizer.param_groups for weight in group["params"]}
    return {
        to_timm_key(name).replace("embeds.pos_embed", "pos_embed"): (
            groups[id(weight)]["weight_decay"],
            groups[id(weight)].get("lr_scale"),
        )
        for name, weight in model.named_parameters()
    }


@pytest.mark.parametrize("args", [{}, {"layer_decay": 0.5}])
def test_timms_optimiser_gives_each_parameter_the_decay_and_rate_of_its_own(model, args):
    assert optimizer_settings(model, **args) == optimizer_settings(vitpe.to_timm(model), **args)


def test_timms_optimiser_treats_every_position_scheme_as_a_table():
    settings = optimizer_settings(create(position="learned_2d", relative="bias"), layer_decay=0.5)
    position = {value for name, value in settings.items() if name.startswith(("position.", "relative."))}
    assert position == {(0.0, 0.5**4)}


@pytest.mark.parametrize(("num_classes", "global_pool"), [(5, None), (0, None), (2, "avg"), (0, "")])
def test_reset_classifier(model, num_classes, global_pool):
    if model.spec.name == DISTILLED and global_pool == "avg":
        global_pool = "token"
    stock = vitpe.to_timm(model)
    for module in (model, stock):
        torch.manual_seed(1)
        module.reset_classifier(num_classes, global_pool)
    assert_same_outputs(model(IMAGES), stock(IMAGES), 1e-5)
    assert model.num_classes == model.pretrained_cfg["num_classes"] == num_classes
    assert is_unnamed(model.classes)
    assert_stored_truly(model)


def test_reset_classifier_replaces_a_head_that_reads_the_mean_patch():
    model = ViT(ModelSpec(NAME, (16, 16), TINY, classes=("a", "b"), concat_mean_patch=True, multi_label=True)).eval()
    assert model.head_hidden_size == model.forward_head(model.forward_features(IMAGES), pre_logits=True).shape[1] == 64
    model.reset_classifier(4)
    assert model.head_hidden_size == 32 and not model.spec.multi_label
    assert_stored_truly(model)


@pytest.mark.parametrize("args", [{"prune_norm": True}, {"prune_head": False}])
def test_prune_intermediate_layers(model, args):
    stock = vitpe.to_timm(model)
    assert model.prune_intermediate_layers([0, -2], **args) == stock.prune_intermediate_layers([0, -2], **args)
    assert_same_outputs(model(IMAGES), stock(IMAGES), 1e-5)
    assert len(model.feature_info) == 2
    assert_stored_truly(model)


@pytest.mark.parametrize("scheme", RELATIVE)
def test_pruning_keeps_the_relative_scheme_of_the_first_blocks(scheme):
    model = tiny_vit(scheme=scheme, depth=3).requires_grad_(False)
    expected = model.forward_intermediates(IMAGES, [1], intermediates_only=True)
    model.prune_intermediate_layers([1])
    assert_close(model.forward_intermediates(IMAGES, 1, intermediates_only=True), expected)
    assert not any(weight.requires_grad for weight in model.parameters())
    assert_stored_truly(model)


def test_timms_feature_getter_takes_the_model():
    model = create()
    expected = FeatureGetterNet(vitpe.to_timm(model, (12, 20), "timm"), out_indices=(0, 1))
    getter = FeatureGetterNet(model, out_indices=(0, 1))
    images = torch.randn(2, 3, 12, 20)
    assert_close(getter(images), expected(images))
    assert getter.feature_info.get_dicts() == expected.feature_info.get_dicts()


@pytest.mark.parametrize("name", [NAME, DISTILLED, EVA])
@pytest.mark.parametrize("args", [{"img_size": (12, 28)}, {"patch_size": 8}, {"img_size": 36, "patch_size": (6, 4)}])
def test_set_input_size(name, args):
    model = create(name).requires_grad_(False)
    stock = vitpe.to_timm(model)
    model.set_input_size(**args)
    stock.set_input_size(**args)
    assert model.default_cfg["input_size"] == (3, *stock.patch_embed.img_size)
    images = torch.randn(2, 3, *model.size)
    assert_same_outputs(model(images), stock(images), 1e-5)
    assert not any(weight.requires_grad for weight in model.parameters())
    assert_stored_truly(model)


def test_set_input_size_keeps_the_outputs_at_that_size(model):
    images = torch.randn(2, 3, 12, 28)
    expected = model(images)
    model.set_input_size((12, 28))
    assert_same_outputs(model(images), expected, 1e-5)
    assert_stored_truly(model)


@pytest.mark.parametrize("export_format", ["timm", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("prune_head", [True, False])
def test_a_changed_model_is_exported(export_format, prune_head):
    model = create()
    model.set_input_size(24, patch_size=8)
    model.reset_classifier(5, "avg")
    model.prune_intermediate_layers([1], prune_head=prune_head)
    images = torch.randn(2, 3, 24, 24)
    folder = vitpe.export(model, "out", export_format)
    assert_same_outputs(vitpe.load(folder)(images), model(images), 1e-5)
    if export_format == "timm":
        assert_same_outputs(timm.create_model(f"local-dir:{folder}", pretrained=True)(images), model(images), 1e-5)


def test_distilled_training_gives_both_heads():
    model = create(DISTILLED)
    stock = vitpe.to_timm(model)
    for module in (model, stock):
        module.train().set_distilled_training()
    assert_close(model(IMAGES), stock(IMAGES))


def test_timms_utilities_take_the_model():
    model = create()
    timm.utils.freeze(model, ["patch_embed", "blocks.0"])
    assert not model.backbone.blocks[0].norm1.weight.requires_grad and model.head.weight.requires_grad
    average = timm.utils.ModelEmaV3(model, decay=0.0)
    average.update(shake(model))
    assert_close(average.module(IMAGES), model(IMAGES))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.reset_classifier(2, "map"), "cannot take global_pool='map'"),
        (lambda model: model.reset_classifier(-1), "num_classes"),
        (lambda model: model.set_input_size(20, patch_size=8), "not a multiple"),
        (lambda model: model.prune_intermediate_layers([3]), "among 3 blocks"),
        (lambda model: model.forward_intermediates(IMAGES, 4), "among 3 blocks"),
        (lambda model: model.forward_intermediates(IMAGES, output_fmt="NHWC"), "NCHW or NLC"),
        (lambda model: model.set_distilled_training(), "no distillation token"),
        (lambda model: setattr(model, "head", nn.Linear(32, 2)), "Use model.reset_classifier"),
    ],
)
def test_a_refused_call_changes_nothing(change, message):
    model = create()
    before = copy.deepcopy(model)
    with pytest.raises(UserError, match=message):
        change(model)
    assert model.spec == before.spec
    assert torch.equal(model(IMAGES), before(IMAGES))

"""A timm model in memory as a source. The oracle is that model."""

import copy
from functools import partial

import pytest
import timm
import torch
from timm.layers import SwiGLUPacked
from timm.models.deit import VisionTransformerDistilled
from timm.models.eva import Eva
from timm.models.naflexvit import NaFlexVit
from torch import nn

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, save_timm, shake, tiny_timm, tiny_vit
from vitpe.checkpoints.load import from_timm, open_source, read_source
from vitpe.errors import UserError

DISTILLED = "deit_tiny_distilled_patch16_224"
EVA = "eva02_tiny_patch14_224"
MIXED_ROPE = "vit_small_patch16_rope_mixed_ape_224"
NAFLEX = "naflexvit_base_patch16_siglip"
IMAGES = torch.randn(2, 3, 16, 16)


def assert_converts(stock, size=(16, 16), channels=3):
    """Check the copy, and a model that is built again from what the copy stores."""
    model = from_timm(stock)
    images = torch.randn(2, channels, *size)
    assert model.size == size
    assert_same_outputs(model(images), stock.eval()(images), 1e-5)
    assert_same_outputs(read_source(model.state_dict()).model(images), stock(images), 1e-5)
    return model


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(
    ("name", "args"),
    [
        (NAME, {"mlp_ratio": 2.6, "qk_norm": True, "init_values": 0.1, "reg_tokens": 2, "qkv_bias": False}),
        (NAME, {"global_pool": "avg", "fc_norm": False, "no_embed_class": True, "pre_norm": True}),
        (NAME, {"global_pool": "map", "class_token": False, "pos_embed": "none", "proj_bias": False}),
        (NAME, {"act_layer": nn.ReLU, "norm_layer": partial(nn.LayerNorm, eps=0.01), "dynamic_img_size": True}),
        (NAME, {"act_layer": partial(nn.GELU, approximate="tanh"), "norm_layer": "rmsnorm"}),
        ("vit_giant_patch14_dinov2", {}),
        (DISTILLED, {}),
        (EVA, {"num_reg_tokens": 2, "mlp_ratio": 3, "global_pool": "token"}),
        ("vit_small_patch16_dinov3", {}),
        ("vit_base_patch16_sapiens2", {"num_kv_heads": (2, 1)}),
        (NAFLEX, {"pos_embed_grid_size": (3, 5), "reg_tokens": 1}),
    ],
)
def test_the_arguments_are_recovered(name, args, is_recorded):
    # Only `timm.create_model` records its keywords.
    create = partial(timm.create_model, name) if is_recorded else timm.models.model_entrypoint(name)
    assert_converts(shake(create(img_size=(16, 24), num_classes=3, **TINY | args)), (16, 24))


@pytest.mark.parametrize(
    ("timm_class", "args"),
    [
        (timm.models.VisionTransformer, {}),
        (VisionTransformerDistilled, {}),
        (Eva, {"use_rot_pos_emb": True, "swiglu_mlp": True, "scale_mlp": True, "ref_feat_shape": (2, 2)}),
        (NaFlexVit, {"class_token": True, "global_pool": "token", "pos_embed_grid_size": (4, 4)}),
    ],
)
def test_a_model_that_was_built_from_its_class_has_no_known_preprocessing(timm_class, args):
    stock = shake(timm_class(img_size=16, **TINY, **args))
    assert assert_converts(stock).classes[999] == "LABEL_999"
    with pytest.raises(UserError, match="normalised is not known"):
        open_source(stock)
    assert open_source(stock, data={"mean": [0.1] * 3, "std": [0.2] * 3}).model.preprocessing.mean == (0.1,) * 3


def test_a_hybrid_and_another_number_of_channels():
    stock = tiny_timm("vit_tiny_r_s16_p8_224", img_size=32, patch_size=2, in_chans=1)
    assert assert_converts(stock, (32, 32), channels=1).preprocessing.mean == (0.5,)


@pytest.mark.parametrize("name", [NAME, EVA, MIXED_ROPE])
def test_changes_by_timms_methods_are_followed(name):
    stock = tiny_timm(name, depth=3)
    stock.set_input_size((24, 36), patch_size=6)
    stock.reset_classifier(4, "max")
    assert_converts(stock, (24, 36))
    stock.prune_intermediate_layers([1], prune_norm=True)
    assert_converts(stock, (24, 36))


def test_a_size_that_is_no_multiple_of_the_patch_is_rounded_down(capsys):
    assert from_timm(tiny_timm(img_size=18)).size == (16, 16)
    assert "no multiple of its patch" in capsys.readouterr().err


def test_dropout_rates_are_kept():
    rates = {"drop_rate": 0.1, "pos_drop_rate": 0.2, "attn_drop_rate": 0.3, "proj_drop_rate": 0.4}
    stock = tiny_timm(drop_path_rate=0.5, patch_drop_rate=0.25, **rates).train()
    model = from_timm(stock).train()
    torch.manual_seed(1)
    expected = stock(IMAGES)
    torch.manual_seed(1)
    assert_same_outputs(model(IMAGES), expected)
    assert_converts(tiny_timm(EVA, patch_drop_rate=0.25))


@pytest.mark.parametrize(
    ("create_head", "classes"),
    [
        (lambda: nn.Linear(32, 2), ("LABEL_0", "LABEL_1")),
        (lambda: nn.Linear(32, 1, bias=False), ("LABEL_0",)),
        (lambda: nn.Sequential(nn.Dropout(0.3), nn.Linear(32, 2)), ("LABEL_0", "LABEL_1")),
        (nn.Identity, ()),
    ],
)
def test_a_head_that_was_replaced_by_hand(create_head, classes):
    stock = tiny_timm()
    stock.head = create_head()
    assert assert_converts(stock).classes == classes


def test_a_head_of_several_layers_leaves_only_the_features():
    stock = tiny_timm()
    stock.head = nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(UserError, match="Its head is Linear, ReLU, Linear"):
        from_timm(stock)
    features = stock.forward_head(stock.forward_features(IMAGES), pre_logits=True)
    assert_same_outputs(open_source(stock, {"classes": []}).model(IMAGES), features)
    assert_same_outputs(open_source(stock, for_training=True).model(IMAGES), features)
    assert len(stock.head) == 3


def test_preprocessing_and_names_come_from_the_pretrained_cfg():
    stock = tiny_timm("deit_tiny_patch16_224")
    model = from_timm(stock)
    assert model.classes[0] == "n01440764"
    expected = timm.data.resolve_model_data_config(stock) | {"input_size": (3, 16, 16)}
    assert timm.data.resolve_model_data_config(model) == expected

    folder = save_timm(tiny_timm(num_classes=2), "pets", label_names=["cat", "dog"])
    stock = timm.create_model(f"local-dir:{folder}", pretrained=True)
    assert from_timm(stock).classes == ("cat", "dog")
    stock.reset_classifier(1)
    assert from_timm(stock).classes == ("LABEL_0",)


def test_a_new_head_gets_neither_imagenets_names_nor_the_role_of_a_projection():
    stock = tiny_timm()
    stock.reset_classifier(1000)
    assert from_timm(stock).classes[0] == "LABEL_0"
    assert from_timm(tiny_timm("vit_small_patch14_dinov2", num_classes=1000)).classes[0] == "LABEL_0"

    clip = "vit_base_patch32_clip_224.openai"
    assert from_timm(tiny_timm(clip)).spec.projection == 512
    assert from_timm(tiny_timm(clip, num_classes=2)).classes == ("LABEL_0", "LABEL_1")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", [NAME, EVA])
def test_the_model_is_left_as_it_was(name, dtype):
    stock = tiny_timm(name, drop_rate=0.5).to(dtype).train()
    stock.blocks[0].eval().requires_grad_(False)
    stock.pos_embed.requires_grad_(False)
    before = copy.deepcopy(stock)
    rng_state = torch.get_rng_state()

    model = from_timm(stock)
    vitpe.to_timm(stock, size=24)
    assert open_source(stock, {"classes": []}).model.head_hidden_size == 32
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert [layer.training for layer in stock.modules()] == [layer.training for layer in before.modules()]
    assert not any(layer._forward_hooks for layer in stock.modules())
    assert stock.pretrained_cfg == before.pretrained_cfg and stock.patch_embed.img_size == (16, 16)

    assert not model.training
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    frozen = {name for name, weight in model.named_parameters() if not weight.requires_grad}
    assert frozen == {"position.weight", *dict(stock.blocks[0].named_parameters("backbone.blocks.0"))}
    assert_same_outputs(model(IMAGES.to(dtype)), before.eval()(IMAGES.to(dtype)), 0.05)
    shake(model)
    torch.testing.assert_close(stock.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_wrappers_are_opened(tmp_path):
    stock = tiny_timm(num_classes=3)
    expected = stock(IMAGES)
    torch.distributed.init_process_group("gloo", init_method=(tmp_path / "group").as_uri(), rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(stock), backend="eager")
        assert_same_outputs(from_timm(wrapped)(IMAGES), expected)
    finally:
        torch.distributed.destroy_process_group()
    for wrap in (nn.DataParallel, timm.utils.ModelEmaV3, vitpe.Classifier):
        assert_same_outputs(open_source(wrap(stock)).model(IMAGES), expected)

    stock.blocks[1] = torch.compile(stock.blocks[1], backend="eager")
    assert_same_outputs(from_timm(stock)(IMAGES), expected)


def test_a_difference_that_the_outputs_hide_is_found_and_named():
    stock = timm.create_model(NAME, img_size=16, init_values=1e-6, **TINY)
    stock.blocks[1].mlp.act = nn.Tanh()
    nn.init.zeros_(stock.head.weight)
    with pytest.raises(UserError, match=r"its blocks\.1\.mlp\.act \(Tanh\) gives other outputs"):
        from_timm(stock)


def test_a_hook_or_a_subclass_that_changes_the_outputs_is_refused():
    stock = tiny_timm()
    stock.norm.register_forward_hook(lambda layer, inputs, output: 2 * output)
    with pytest.raises(UserError, match=r"its norm \(LayerNorm\)"):
        from_timm(stock)

    class WithSoftmax(timm.models.VisionTransformer):
        def forward(self, images):
            return super().forward(images).softmax(1)

    with pytest.raises(UserError, match="WithSoftmax: its forward gives other outputs"):
        from_timm(WithSoftmax(img_size=16, **TINY))


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: timm.create_model("test_resnet"), r"ResNet \(test_resnet\) is not a timm VisionTransformer"),
        (lambda: timm.create_model("swin_tiny_patch4_window7_224", depths=(1,), num_heads=(1,)), "within windows"),
        (lambda: tiny_timm(features_only=True, out_indices=1), "features_only=True"),
        (lambda: tiny_timm(mlp_layer=SwiGLUPacked), "cannot store its mlp_layer"),
        (lambda: tiny_timm().to("meta"), "meta device"),
        (lambda: NAME, "not a str"),
    ],
)
def test_what_cannot_be_held_is_refused_in_one_line(create, message):
    with pytest.raises(UserError, match=message) as error:
        from_timm(create())
    assert "\n" not in str(error.value)


def test_lora_layers_have_to_be_merged():
    peft = pytest.importorskip("peft")
    tuned = shake(peft.get_peft_model(tiny_timm(), peft.LoraConfig(target_modules=["qkv"])))
    expected = tuned(IMAGES)
    with pytest.raises(UserError, match="merge_and_unload"):
        from_timm(tuned)
    assert_same_outputs(from_timm(tuned.merge_and_unload())(IMAGES), expected)


def test_a_model_with_no_pool_is_not_scored(stripes):
    with pytest.raises(UserError, match="an output for each token"):
        vitpe.evaluate(tiny_timm(num_classes=0, global_pool=""), stripes)


def test_to_timm_takes_a_timm_model_or_a_source():
    stock = tiny_timm(num_classes=3)
    folder = save_timm(stock, "source")
    images = torch.randn(2, 3, 24, 32)
    expected = timm.create_model(f"local-dir:{folder}", pretrained=True, img_size=(24, 32)).eval()(images)
    for source in (stock, folder):
        assert_same_outputs(vitpe.to_timm(source, (24, 32), "timm")(images), expected)


def test_a_round_trip_through_timm_keeps_the_classes_and_the_preprocessing():
    model = tiny_vit()
    model.preprocessing = vitpe.Preprocessing((0.1, 0.2, 0.3), (0.4, 0.5, 0.6), crop_pct=0.8, transparency="ignored")
    copied = from_timm(vitpe.to_timm(model))
    assert (copied.classes, copied.preprocessing) == (model.classes, model.preprocessing)


def test_the_jobs_take_a_timm_model(stripes):
    stock = tiny_timm(num_classes=3)
    stock.pretrained_cfg["label_names"] = ["across", "down", "plain"]
    folder = vitpe.export(stock, "out")
    assert_same_outputs(timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(IMAGES), stock(IMAGES))
    in_memory, from_files = (vitpe.evaluate(source, stripes, sizes=[16]).native for source in (stock, folder))
    assert in_memory.top1 == from_files.top1


@pytest.mark.slow
def test_a_timm_model_is_fine_tuned_and_adapted(stripes):
    stock = tiny_timm(drop_path_rate=0.1)
    before = copy.deepcopy(stock.state_dict())
    brief = {"data.dataset": str(stripes), "size": 20, "trainer.max_steps": 1, "sweep.sizes": [20]}
    assert vitpe.finetune(stock, brief).model.classes == ("across", "down", "plain")
    stock.reset_classifier(0)
    assert vitpe.adapt(stock, stripes, size=12, steps=1).size == (12, 12)
    assert all(torch.equal(weight, before[key]) for key, weight in stock.state_dict().items())


def test_load_create_model_and_evaluate_take_what_is_in_memory(stripes):
    stock = tiny_timm(num_classes=2)
    assert_same_outputs(vitpe.from_timm(stock)(IMAGES), stock(IMAGES))
    assert vitpe.load(stock, size=24, classes=["a", "b"]).classes == ("a", "b")
    assert_same_outputs(vitpe.create_model(stock, pretrained=True)(IMAGES), stock(IMAGES))
    assert vitpe.create_model(stock, pretrained=True, size=24, num_classes=5).num_classes == 5
    with pytest.raises(UserError, match="add pretrained=True"):
        vitpe.create_model(stock)
    assert vitpe.evaluate(tiny_vit(classes=()).state_dict(), stripes, sizes=[16]).native.n == 60

    stock.head = nn.Sequential(nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 2))
    brief = {"data.dataset": str(stripes), "trainer.max_steps": 1, "sweep.sizes": [16]}
    assert vitpe.finetune(stock, brief).model.num_classes == 3

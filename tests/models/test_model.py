import pytest
import timm
import torch
from einops import rearrange
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import vitpe
from tests.support.builders import TINY, assert_same_outputs, shake, tiny_vit
from vitpe.errors import UserError
from vitpe.models.cost import forward_flops
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT

LAYOUTS = [
    ("vit_tiny_patch16_224", {}),
    ("vit_tiny_patch16_224", {"class_token": False, "global_pool": "avg"}),
    ("vit_tiny_patch16_224", {"reg_tokens": 4}),
    ("vit_tiny_patch16_224", {"reg_tokens": 2, "no_embed_class": True}),
    ("vit_tiny_patch16_224", {"patch_size": [4, 2]}),
    ("deit_tiny_distilled_patch16_224", {}),
    ("deit3_small_patch16_224", {}),
    ("vit_base_patch16_clip_224", {}),
    ("vit_base_patch16_siglip_224", {}),
    ("vit_base_patch16_rpn_224", {}),
    ("vit_base_patch16_xp_224", {}),
    ("vit_small_patch16_18x2_224", {}),
]


@pytest.mark.parametrize(("name", "args"), LAYOUTS)
def test_matches_timm_at_any_size(name, args):
    model = tiny_vit((16, 24), name, **args)
    oracle = timm.create_model(name, img_size=(16, 24), num_classes=3, dynamic_img_size=True, **TINY | args).eval()
    oracle.load_state_dict(model.backbone.state_dict() | {"pos_embed": model.position.weight})
    for size in [(16, 24), (24, 16), (8, 8), (32, 40)]:
        images = torch.randn(2, 3, *size)
        assert_same_outputs(model(images), oracle(images))


@pytest.mark.parametrize("position", ["learned_1d", "learned_2d", "none"])
@pytest.mark.parametrize(("name", "args"), LAYOUTS[:7])
def test_to_timm_is_a_plain_independent_model(name, args, position):
    model, images = tiny_vit((16, 16), name, position, **args), torch.randn(2, 3, 24, 32)
    stock, expected = vitpe.to_timm(model, size="24x32"), model(images)
    assert all(type(module).__module__.startswith(("timm.", "torch.")) for module in stock.modules())
    assert_same_outputs(stock(images), expected)
    shake(stock)
    assert torch.equal(model(images), expected)
    assert timm.data.resolve_model_data_config(stock)["input_size"] == (3, 24, 32)


def test_a_hybrid_runs_at_another_size():
    spec = ModelSpec("vit_tiny_r_s16_p8_224", (64, 64), {"embed_dim": 24, "depth": 1}, classes=("a", "b"))
    model, images = ViT(spec).eval(), torch.randn(1, 3, 96, 64)
    assert_same_outputs(vitpe.to_timm(model, (96, 64))(images), model(images))


def test_only_a_table_sees_the_order_of_patches():
    images = torch.randn(1, 3, 16, 16)
    shuffled = rearrange(images, "n c (h p) (w q) -> n c (w p) (h q)", p=4, q=4)
    blind, sighted = tiny_vit(position="none"), tiny_vit()
    assert_close(blind(images), blind(shuffled))
    assert not torch.allclose(sighted(images), sighted(shuffled), atol=1e-4)


def test_a_size_between_patches_is_refused():
    with pytest.raises(UserError, match="28 or 32"):
        tiny_vit()(torch.randn(1, 3, 30, 30))


def test_compiled_matches_eager_with_a_bounded_number_of_compiles():
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = tiny_vit((32, 32), depth=1)
    compiled = torch.compile(model, backend=counting, fullgraph=True)
    for side in (32, 48, 64, 32, 16, 40, 56):
        images = torch.randn(2, 3, side, side)
        outputs = [run(images) for run in (compiled, model)]
        assert_close(*outputs)
        assert_close(*(torch.autograd.grad(output.sum(), model.position.weight) for output in outputs))
    assert len(graphs) <= 3


def test_flops_match_torchs_counter():
    model = tiny_vit()
    for block in model.backbone.blocks:
        block.attn.fused_attn = False
    with FlopCounterMode(display=False) as counter:
        model(torch.randn(1, 3, 16, 16))
    assert forward_flops(model, (16, 16)) == counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("vit_smal_patch16_224", {}, "Did you mean vit_small_patch16_224"),
        ("resnet18", {}, "not a timm VisionTransformer"),
        ("swin_tiny_patch4_window7_224", {}, "swin_tiny.* within windows"),
        ("samvit_base_patch16", {}, "within windows"),
        ("hiera_tiny_224", {}, "within windows"),
        ("vit_tiny_patch16_224", {"dept": 2}, "Did you mean depth"),
        ("vit_tiny_patch16_224", {"checkpoint_path": "x.pth"}, "Unknown key"),
        ("vit_tiny_patch16_224", {"img_size": 32}, "Set size"),
        ("vit_tiny_patch16_224", {"num_heads": 5}, "divisible"),
    ],
)
def test_wrong_architectures_are_named(name, args, message):
    with pytest.raises(UserError, match=message):
        ViT(ModelSpec(name, (32, 32), args))


@pytest.mark.parametrize(
    ("name", "args"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"qkv_bias": False, "reg_tokens": 2, "init_values": 0.5}),
        ("vit_tiny_patch16_224", {"qk_norm": True}),
        ("vit_tiny_patch16_224", {"global_pool": "avg"}),
        ("deit_tiny_distilled_patch16_224", {}),
    ],
)
@pytest.mark.parametrize("checkpointing", [False, True])
def test_the_lean_pass_has_the_full_ones_outputs_and_gradients(name, args, checkpointing):
    model, images = tiny_vit(name=name, **args).double(), torch.randn(3, 3, 16, 24).double()

    def outcome(run):
        outputs = run(images)
        return outputs, *torch.autograd.grad(outputs.square().sum(), list(model.parameters()))

    full = outcome(model)
    model.set_grad_checkpointing(checkpointing)
    assert_close(outcome(lambda images: model(images, lean=True)), full)

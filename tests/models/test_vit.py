import pytest
import timm
import torch
from einops import rearrange
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import vitpe
from tests.support.builders import TINY, assert_same_outputs, shake, tiny_vit
from vitpe.errors import UserError
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT, forward_flops

ARCHITECTURES = [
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


@pytest.mark.parametrize(("name", "args"), ARCHITECTURES)
def test_matches_timm_at_any_size(name, args):
    model = tiny_vit((16, 24), name, **args)
    oracle = timm.create_model(name, img_size=(16, 24), num_classes=3, dynamic_img_size=True, **TINY | args).eval()
    oracle.load_state_dict(model.backbone.state_dict() | {"pos_embed": model.position.weight})
    for size in [(16, 24), (24, 16), (8, 8), (32, 40)]:
        images = torch.randn(2, 3, *size)
        assert_same_outputs(model(images), oracle(images))


@pytest.mark.parametrize("position", ["learned_1d", "learned_2d", "none"])
@pytest.mark.parametrize(("name", "args"), ARCHITECTURES[:7])
def test_to_timm_is_a_plain_independent_model(name, args, position):
    model = tiny_vit((16, 16), name, position, **args)
    images = torch.randn(2, 3, 24, 32)
    stock = vitpe.to_timm(model, size="24x32")
    expected = model(images)
    assert all(type(module).__module__.startswith(("timm.", "torch.")) for module in stock.modules())
    assert_same_outputs(stock(images), expected)
    shake(stock)
    assert torch.equal(model(images), expected)
    assert timm.data.resolve_model_data_config(stock)["input_size"] == (3, 24, 32)


def test_a_hybrid_runs_at_another_size():
    spec = ModelSpec("vit_tiny_r_s16_p8_224", (64, 64), {"embed_dim": 24, "depth": 1}, classes=("a", "b"))
    model = ViT(spec).eval()
    images = torch.randn(1, 3, 96, 64)
    assert_same_outputs(vitpe.to_timm(model, (96, 64))(images), model(images))


def test_only_a_model_with_a_table_depends_on_the_order_of_patches():
    images = torch.randn(1, 3, 16, 16)
    shuffled = rearrange(images, "n c (h p) (w q) -> n c (w p) (h q)", p=4, q=4)
    without_table = tiny_vit(position="none")
    with_table = tiny_vit()
    assert_close(without_table(images), without_table(shuffled))
    assert not torch.allclose(with_table(images), with_table(shuffled), atol=1e-4)


def test_a_size_that_is_no_multiple_of_the_patch_is_refused():
    with pytest.raises(UserError, match="28 or 32"):
        tiny_vit()(torch.randn(1, 3, 30, 30))


def test_compiled_matches_eager_with_a_bounded_number_of_compiles():
    graphs = []

    def counting_backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    model = tiny_vit((32, 32), depth=1)
    compiled = torch.compile(model, backend=counting_backend, fullgraph=True)
    for side in (32, 48, 64, 32, 16, 40, 56):
        images = torch.randn(2, 3, side, side)
        compiled_logits = compiled(images)
        eager_logits = model(images)
        assert_close(compiled_logits, eager_logits)
        compiled_gradient = torch.autograd.grad(compiled_logits.sum(), model.position.weight)
        eager_gradient = torch.autograd.grad(eager_logits.sum(), model.position.weight)
        assert_close(compiled_gradient, eager_gradient)
    assert len(graphs) <= 3


def test_flops_match_torchs_counter():
    model = tiny_vit()
    for block in model.backbone.blocks:
        block.attn.fused_attn = False
    with FlopCounterMode(display=False) as counter:
        model(torch.randn(1, 3, 16, 16))
    assert forward_flops(model, (16, 16)) == counter.get_total_flops()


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
def test_pruning_the_last_block_changes_no_output_or_gradient(name, args, checkpointing):
    model = tiny_vit(name=name, **args).double()
    images = torch.randn(3, 3, 16, 24).double()

    def logits_and_gradients(**options):
        logits = model(images, **options)
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    expected = logits_and_gradients()
    model.set_grad_checkpointing(checkpointing)
    assert_close(logits_and_gradients(prune_last_block=True), expected)

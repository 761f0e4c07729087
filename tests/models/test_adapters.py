"""The adapters for timm's Eva and NaFlexVit, with timm as the oracle."""

from argparse import Namespace

import pytest
import timm
import torch
from torch._dynamo.testing import CompileCounter
from torch.testing import assert_close

import vitpe
from tests.support.builders import TINY, assert_same_outputs, read_results, save_timm, shake, tiny_timm
from tests.support.pretend_gpu import META, Watch
from vitpe.choices import ALL_METHODS
from vitpe.errors import UserError
from vitpe.models.param_groups import parameter_roles
from vitpe.models.resize import ResizeSpec, resize_model

EVA = "eva02_tiny_patch14_224"
DINO = "vit_small_patch16_dinov3"
PE = "vit_pe_core_tiny_patch16_384"
MIXED_ROPE = "vit_small_patch16_rope_mixed_ape_224"
SAPIENS = "vit_base_patch16_sapiens2"
SIGLIP = "naflexvit_base_patch16_siglip"
RADIO = "naflexvit_base_patch16_radio_v3"
FACTORIZED = "naflexvit_base_patch16_parfac_gap"
ARCHITECTURES = [
    (EVA, {}),
    ("eva02_base_patch14_224", {}),
    ("eva02_enormous_patch14_clip_224", {}),
    (DINO, {}),
    (PE, {}),
    (MIXED_ROPE, {}),
    (SAPIENS, {"num_kv_heads": 1}),
    (SIGLIP, {}),
    (SIGLIP, {"rope_type": "axial", "pos_embed": "none", "embed_proj_type": "conv"}),
    (RADIO, {"pos_embed_grid_size": (4, 7)}),
    (FACTORIZED, {}),
]


def timm_and_vitpe_models(name, **args):
    stock = tiny_timm(name, num_classes=3, **args)
    stock.pretrained_cfg["input_size"] = (3, 16, 16)
    return stock, vitpe.load(save_timm(stock, "source"))


def create(name, **args):
    return vitpe.create_model(name, size=16, num_classes=3, **TINY | args)


def load_with_timm(folder, **args):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **args).eval()


@pytest.mark.parametrize(("name", "args"), ARCHITECTURES)
def test_a_checkpoint_of_timms_training_script_gives_the_same_outputs(name, args):
    stock = tiny_timm(name, num_classes=3, **args)
    images = torch.randn(2, 3, 16, 16)
    script_args = Namespace(model=name, img_size=16, model_kwargs=TINY | args)
    torch.save({"arch": name, "args": script_args, "state_dict": stock.state_dict()}, "last.pth.tar")
    model = vitpe.load("last.pth.tar")
    assert model.size == (16, 16)
    assert_same_outputs(model(images), stock(images))


@pytest.mark.parametrize(("name", "args"), ARCHITECTURES)
def test_outputs_match_timm_at_any_size_and_after_export(name, args):
    _, model = timm_and_vitpe_models(name, **args)
    for size in [(16, 16), (24, 24), (16, 28), (20, 12)]:
        images = torch.randn(2, 3, *size)
        expected = load_with_timm("source", img_size=size)(images)
        assert_same_outputs(model(images), expected, 1e-5)
        assert_same_outputs(vitpe.to_timm(model, size)(images), expected, 1e-5)

    # The export is checked at the last of those sizes.
    vitpe.export(model, "out", size=size)
    assert_same_outputs(load_with_timm("out")(images), expected, 1e-5)
    assert_same_outputs(vitpe.load("out")(images), expected, 1e-5)


@pytest.mark.parametrize(("name", "args"), ARCHITECTURES[:8])
def test_a_temperature_is_folded_into_the_weights(name, args):
    stock, model = timm_and_vitpe_models(name, **args)
    for block in stock.blocks:
        block.attn.fused_attn = False
        block.attn.scale = block.attn.scale * 3
    images = torch.randn(2, 3, 16, 16)
    resized = resize_model(model, ResizeSpec((16, 16), model.spec.method, temperature=3))
    assert_same_outputs(vitpe.to_timm(resized)(images), stock(images), 1e-5)


@pytest.mark.parametrize(
    ("name", "args"),
    [(EVA, {}), (SIGLIP, {}), (SIGLIP, {"patchify_channels_last": False}), (SIGLIP, {"embed_proj_type": "conv"})],
)
def test_a_larger_patch_gives_the_same_outputs_on_enlarged_patches(name, args):
    _, model = timm_and_vitpe_models(name, **args)
    images = torch.randn(2, 3, 16, 16)
    patches = images.unflatten(3, (4, 4)).unflatten(2, (4, 4)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    patches = torch.nn.functional.interpolate(patches, (8, 12), mode="bicubic", antialias=True)
    enlarged = patches.unflatten(0, (2, 4, 4)).permute(0, 3, 1, 4, 2, 5).reshape(2, 3, 32, 48)
    assert_same_outputs(vitpe.to_timm(model, (32, 48), "patch")(enlarged), model(images))


@pytest.mark.parametrize("name", [EVA, MIXED_ROPE])
def test_patch_dropout_keeps_each_patchs_rotary_embedding(name):
    stock, model = timm_and_vitpe_models(name)
    images = torch.randn(2, 3, 16, 16)
    keep_indices = torch.tensor([[0, 3, 7, 12], [1, 2, 9, 15]])
    # Hiding the other patches from every query equals dropping them.
    visible = torch.cat([torch.zeros(2, 1, dtype=torch.long), keep_indices + 1], dim=1)
    mask = torch.zeros(2, 17, dtype=torch.bool).scatter(1, visible, True)
    tokens = stock.forward_features(images, attn_mask=mask[:, None, None])[mask].unflatten(0, (2, 5))
    assert_same_outputs(model(images, keep_indices), stock.forward_head(tokens), 1e-5)


def test_random_rotary_embeddings_are_drawn_once_for_a_pass_even_if_blocks_are_recomputed():
    stock, model = timm_and_vitpe_models(SAPIENS, num_kv_heads=1)
    images = torch.randn(2, 3, 16, 16)
    model.set_grad_checkpointing()

    def seeded_gradient(module, parameter):
        torch.manual_seed(1)
        return torch.autograd.grad(module.train()(images).square().sum(), parameter)

    assert_close(seeded_gradient(model, model.backbone.reg_token), seeded_gradient(stock, stock.reg_token))


@pytest.mark.parametrize("name", [EVA, DINO, FACTORIZED])
def test_a_new_model_has_timms_parameters_and_its_backbone_refuses_to_run_alone(name):
    model = create(name)
    args = {"pos_embed_grid_size": (4, 4)} if name == FACTORIZED else {}
    stock = timm.create_model(name, img_size=16, num_classes=3, **TINY, **args)
    assert sorted(map(torch.numel, model.parameters())) == sorted(map(torch.numel, stock.parameters()))
    if model.position is not None:
        with pytest.raises(UserError, match="no position of its own"):
            model.backbone(torch.zeros(1, 3, 16, 16))


@pytest.mark.parametrize(("name", "position"), [(DINO, "learned_2d"), (EVA, "none"), (SIGLIP, "sincos")])
def test_another_table_is_exported(name, position):
    model = shake(create(name, position=position))
    images = torch.randn(2, 3, 12, 20)
    assert_same_outputs(load_with_timm(vitpe.export(model, "out", size=(12, 20)))(images), model(images), 1e-5)


def test_an_exported_naflex_resamples_as_the_model_did():
    model = shake(create(SIGLIP))
    images = torch.randn(2, 3, 12, 28)
    assert_same_outputs(load_with_timm(vitpe.export(model, "out"))(images), model(images), 1e-5)


def test_parameters_have_their_roles():
    roles = parameter_roles(create(MIXED_ROPE)) | parameter_roles(create(RADIO, pre_norm=True))
    expected = {
        "rope.freqs": ("position", 3, False, 0),
        "blocks.1.gamma_1": ("layer_scale", 1, False, 0),
        "blocks.0.attn.qkv.weight": ("matrix", 2, False, 3),
        "embeds.reg_token": ("token", 3, False, 0),
        "embeds.proj.weight": ("matrix", 3, False, 1),
        "norm_pre.weight": ("norm", 3, False, 0),
        "head.weight": ("matrix", 0, True, 0),
    }
    assert {name: roles[f"backbone.{name}"] for name in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", [DINO, FACTORIZED])
def test_all_sizes_share_one_unbroken_graph(name):
    torch.compiler.reset()
    model = shake(create(name))
    counter = CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for size in [(24, 20), (12, 28), (32, 24)]:
        images = torch.randn(2, 3, *size)
        assert_same_outputs(compiled(images), model(images), 1e-5)
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", [EVA, DINO, MIXED_ROPE, FACTORIZED])
def test_a_pass_stays_on_the_device(name):
    model = create(name).to(META)
    images = torch.zeros(2, 3, 12, 20, device=META)
    with Watch() as watch:
        model(images)
    assert watch.operators
    assert watch.faults == []


@pytest.mark.parametrize("name", [DINO, pytest.param(SIGLIP, marks=pytest.mark.slow)])
def test_every_command_takes_the_architecture(name, cli, train, stripes):
    train("--model.name", name, "--augment.patch_drop", 0.3, "--trainer.max_steps", 2, "--data.limit_val", 6)
    data_limits = ("--data.limit_val", 6, "--data.limit_train", 48)
    finetune_flags = (
        "--optim.name",
        "muon",
        "--optim.layer_decay",
        0.8,
        "--sweep.sizes",
        "[24]",
        "--trainer.max_steps",
        2,
    )
    cli("finetune", "run", "--size", 24, "--out", "tuned", *finetune_flags, *data_limits)
    cli("eval", "tuned", "--sizes", 12, "--methods", "all", "--out", "scores", *data_limits)
    assert {row["method"] for row in read_results("scores")["rows"]} == set(ALL_METHODS)
    cli("adapt", "tuned", "--size", 12, "--steps", 1, "--out", "adapted")
    images = torch.randn(2, 3, 12, 12)
    model = vitpe.load("adapted")
    assert (model.position is None) == (name == DINO)
    assert_same_outputs(load_with_timm("adapted")(images), model(images), 1e-5)


def test_a_naflex_table_is_inspected_and_loaded_by_its_own_method(cli):
    stock, model = timm_and_vitpe_models(SIGLIP, pos_embed_grid_size=(5, 5))
    assert "5x5" in cli("inspect", "source").out
    for source in ("source", stock):
        target = tiny_timm(EVA, img_size=(12, 24))
        vitpe.load_table(target, source)
        assert_close(target.pos_embed[:, 1:], model.position((3, 6)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create(EVA, patch_drop_rate=0.2), "Use augment.patch_drop"),
        (lambda: create(EVA, relative="alibi"), f"standard blocks, which {EVA}"),
        (lambda: create(DINO, use_abs_pos_emb=True), "Set model.position"),
        (lambda: create(SIGLIP, pos_embed_interp_mode="bilinear"), "cannot be set"),
        (lambda: create(SIGLIP, reg_token=1), "Did you mean reg_tokens"),
        (lambda: timm_and_vitpe_models(SIGLIP, pos_embed_align_corners=True), "no convention that does the same"),
        (lambda: timm_and_vitpe_models(FACTORIZED, pos_embed_grid_size=(4, 7)), "only on a square grid"),
        (lambda: vitpe.load_table(tiny_timm(), create(DINO)), "its positions are rotary"),
    ],
)
def test_unsupported_settings_are_refused(call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_a_class_that_the_environment_swaps_is_refused(monkeypatch):
    monkeypatch.setenv("TIMM_USE_NAFLEX", "1")
    with pytest.raises(UserError, match="Unset TIMM_USE_NAFLEX"):
        create(EVA)

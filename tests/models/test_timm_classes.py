"""timm's Eva and NaFlexVit, with timm as the oracle."""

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

EVA, DINO, PE = "eva02_tiny_patch14_224", "vit_small_patch16_dinov3", "vit_pe_core_tiny_patch16_384"
MIXED, SAPIENS = "vit_small_patch16_rope_mixed_ape_224", "vit_base_patch16_sapiens2"
SIGLIP, RADIO = "naflexvit_base_patch16_siglip", "naflexvit_base_patch16_radio_v3"
FACTORISED = "naflexvit_base_patch16_parfac_gap"
ARCHITECTURES = [
    (EVA, {}),
    ("eva02_base_patch14_224", {}),
    ("eva02_enormous_patch14_clip_224", {}),
    (DINO, {}),
    (PE, {}),
    (MIXED, {}),
    (SAPIENS, {"num_kv_heads": 1}),
    (SIGLIP, {}),
    (SIGLIP, {"rope_type": "axial", "pos_embed": "none", "embed_proj_type": "conv"}),
    (RADIO, {"pos_embed_grid_size": (4, 7)}),
    (FACTORISED, {}),
]


def stock_and_ours(name, **args):
    stock = tiny_timm(name, num_classes=3, **args)
    stock.pretrained_cfg["input_size"] = (3, 16, 16)
    return stock, vitpe.load(save_timm(stock, "source"))


def opened(folder, **args):
    return timm.create_model(f"local-dir:{folder}", pretrained=True, **args).eval()


@pytest.mark.parametrize(("name", "args"), ARCHITECTURES)
def test_a_checkpoint_of_timms_training_script_gives_the_same_outputs(name, args):
    stock, images = tiny_timm(name, num_classes=3, **args), torch.randn(2, 3, 16, 16)
    said = Namespace(model=name, img_size=16, model_kwargs=TINY | args)
    torch.save({"arch": name, "args": said, "state_dict": stock.state_dict()}, "last.pth.tar")
    model = vitpe.load("last.pth.tar")
    assert model.size == (16, 16)
    assert_same_outputs(model(images), stock(images))


def create(name, **keys):
    return vitpe.create_model(name, size=16, num_classes=3, **TINY | keys)


@pytest.mark.parametrize(("name", "args"), ARCHITECTURES)
def test_outputs_are_timms_at_any_size_and_after_export(name, args):
    _, model = stock_and_ours(name, **args)
    for size in [(16, 16), (24, 24), (16, 28), (20, 12)]:
        images = torch.randn(2, 3, *size)
        expected = opened("source", img_size=size)(images)
        assert_same_outputs(model(images), expected, 1e-5)
        assert_same_outputs(vitpe.to_timm(model, size)(images), expected, 1e-5)
    vitpe.export(model, "out", size=size)
    assert_same_outputs(opened("out")(images), expected, 1e-5)
    assert_same_outputs(vitpe.load("out")(images), expected, 1e-5)


@pytest.mark.parametrize(("name", "args"), ARCHITECTURES[:8])
def test_a_temperature_is_folded_into_the_weights(name, args):
    stock, model = stock_and_ours(name, **args)
    for block in stock.blocks:
        block.attn.fused_attn, block.attn.scale = False, block.attn.scale * 3
    images = torch.randn(2, 3, 16, 16)
    hot = resize_model(model, ResizeSpec((16, 16), model.spec.method, temperature=3))
    assert_same_outputs(vitpe.to_timm(hot)(images), stock(images), 1e-5)


@pytest.mark.parametrize(
    ("name", "args"),
    [(EVA, {}), (SIGLIP, {}), (SIGLIP, {"patchify_channels_last": False}), (SIGLIP, {"embed_proj_type": "conv"})],
)
def test_a_larger_patch_gives_the_same_outputs_on_enlarged_patches(name, args):
    _, model = stock_and_ours(name, **args)
    images = torch.randn(2, 3, 16, 16)
    cells = images.unflatten(3, (4, 4)).unflatten(2, (4, 4)).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    cells = torch.nn.functional.interpolate(cells, (8, 12), mode="bicubic", antialias=True)
    enlarged = cells.unflatten(0, (2, 4, 4)).permute(0, 3, 1, 4, 2, 5).reshape(2, 3, 32, 48)
    assert_same_outputs(vitpe.to_timm(model, (32, 48), "patch")(enlarged), model(images))


@pytest.mark.parametrize("name", [EVA, MIXED])
def test_kept_patches_keep_their_rotations(name):
    stock, model = stock_and_ours(name)
    images, kept = torch.randn(2, 3, 16, 16), torch.tensor([[0, 3, 7, 12], [1, 2, 9, 15]])
    # Hiding the other patches from every query equals dropping them.
    shown = torch.cat([torch.zeros(2, 1, dtype=torch.long), kept + 1], dim=1)
    mask = torch.zeros(2, 17, dtype=torch.bool).scatter(1, shown, True)
    tokens = stock.forward_features(images, attn_mask=mask[:, None, None])[mask].unflatten(0, (2, 5))
    assert_same_outputs(model(images, kept), stock.forward_head(tokens), 1e-5)


def test_random_rotations_are_drawn_once_for_a_pass_even_if_blocks_are_recomputed():
    stock, model = stock_and_ours(SAPIENS, num_kv_heads=1)
    images, gradients = torch.randn(2, 3, 16, 16), []
    model.set_grad_checkpointing()
    for each, backbone in [(stock, stock), (model, model.backbone)]:
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(each.train()(images).square().sum(), backbone.reg_token))
    assert_close(*gradients)


@pytest.mark.parametrize("name", [EVA, DINO, FACTORISED])
def test_a_new_model_has_timms_parameters_and_its_backbone_refuses_to_run_alone(name):
    model = create(name)
    stock = timm.create_model(
        name, img_size=16, num_classes=3, **TINY, **({"pos_embed_grid_size": (4, 4)} if name == FACTORISED else {})
    )
    assert sorted(map(torch.numel, model.parameters())) == sorted(map(torch.numel, stock.parameters()))
    if model.position is not None:
        with pytest.raises(UserError, match="no position of its own"):
            model.backbone(torch.zeros(1, 3, 16, 16))


@pytest.mark.parametrize(("name", "position"), [(DINO, "learned_2d"), (EVA, "none"), (SIGLIP, "sincos")])
def test_another_table_is_exported(name, position):
    model, images = shake(create(name, position=position)), torch.randn(2, 3, 12, 20)
    assert_same_outputs(opened(vitpe.export(model, "out", size=(12, 20)))(images), model(images), 1e-5)


def test_an_exported_naflex_resamples_as_the_model_did():
    model, images = shake(create(SIGLIP)), torch.randn(2, 3, 12, 28)
    assert_same_outputs(opened(vitpe.export(model, "out"))(images), model(images), 1e-5)


def test_parameters_have_their_roles():
    roles = parameter_roles(create(MIXED)) | parameter_roles(create(RADIO, pre_norm=True))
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


@pytest.mark.parametrize("name", [DINO, FACTORISED])
def test_all_sizes_share_one_unbroken_graph(name):
    torch.compiler.reset()
    model, counter = shake(create(name)), CompileCounter()
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for size in [(24, 20), (12, 28), (32, 24)]:
        images = torch.randn(2, 3, *size)
        assert_same_outputs(compiled(images), model(images), 1e-5)
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", [EVA, DINO, MIXED, FACTORISED])
def test_a_pass_stays_on_the_device(name):
    model, images = create(name).to(META), torch.zeros(2, 3, 12, 20, device=META)
    with Watch() as watch:
        model(images)
    assert watch.operators and watch.faults == []


@pytest.mark.parametrize("name", [DINO, SIGLIP])
def test_every_job_takes_one(name, cli, train, stripes):
    train("--model.name", name, "--augment.patch_drop", 0.3, "--trainer.max_steps", 2, "--data.limit_val", 6)
    few = ("--data.limit_val", 6, "--data.limit_train", 48)
    tuning = ("--optim.name", "muon", "--optim.layer_decay", 0.8, "--sweep.sizes", "[24]", "--trainer.max_steps", 2)
    cli("finetune", "run", "--size", 24, "--out", "tuned", *tuning, *few)
    cli("eval", "tuned", "--sizes", 12, "--methods", "all", "--out", "scores", *few)
    assert {row["method"] for row in read_results("scores")["rows"]} == set(ALL_METHODS)
    cli("adapt", "tuned", "--size", 12, "--steps", 1, "--out", "adapted")
    images, model = torch.randn(2, 3, 12, 12), vitpe.load("adapted")
    assert (model.position is None) == (name == DINO)
    assert_same_outputs(opened("adapted")(images), model(images), 1e-5)


def test_a_table_is_inspected_and_lent_by_its_own_convention(cli):
    stock, model = stock_and_ours(SIGLIP, pos_embed_grid_size=(5, 5))
    assert "5x5" in cli("inspect", "source").out
    for source in ("source", stock):
        target = tiny_timm(EVA, img_size=(12, 24))
        vitpe.load_table(target, source)
        assert_close(target.pos_embed[:, 1:], model.position((3, 6)))


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: create(EVA, patch_drop_rate=0.2), "Use augment.patch_drop"),
        (lambda: create(EVA, relative="alibi"), f"standard blocks, which {EVA}"),
        (lambda: create(DINO, use_abs_pos_emb=True), "Set model.position"),
        (lambda: create(SIGLIP, pos_embed_interp_mode="bilinear"), "cannot be set"),
        (lambda: create(SIGLIP, reg_token=1), "Did you mean reg_tokens"),
        (lambda: stock_and_ours(SIGLIP, pos_embed_align_corners=True), "no convention that does the same"),
        (lambda: stock_and_ours(FACTORISED, pos_embed_grid_size=(4, 7)), "only on a square grid"),
        (lambda: vitpe.load_table(tiny_timm(), create(DINO)), "its positions are rotary"),
    ],
)
def test_what_cannot_be_held_is_refused(job, words):
    with pytest.raises(UserError, match=words):
        job()


def test_a_class_that_the_environment_swaps_is_refused(monkeypatch):
    monkeypatch.setenv("TIMM_USE_NAFLEX", "1")
    with pytest.raises(UserError, match="Unset TIMM_USE_NAFLEX"):
        create(EVA)

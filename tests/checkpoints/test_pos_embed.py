"""Loading a position embedding into a stock timm model."""

import pytest
import timm
import torch
from timm.layers import resample_abs_pos_embed
from torch.testing import assert_close

import vitpe
from tests.support.builders import NAME, TINY, save_timm, tiny_timm, tiny_vit
from tests.support.checkpoint_files import train_with_timm
from vitpe.errors import UserError

# Each with the number of prefix rows in its table.
TARGETS = [
    (NAME, {}, 1),
    (NAME, {"reg_tokens": 4}, 5),
    (NAME, {"class_token": False, "global_pool": "avg"}, 0),
    ("deit_tiny_distilled_patch16_224", {}, 2),
    ("deit3_small_patch16_224", {}, 0),
    ("eva02_tiny_patch14_224", {}, 1),
    ("cait_xxs24_224", {}, 0),
]


def resampled_by_timm(model, grid):
    patch_rows = model.position()[:, model.num_prefix_rows :]
    return resample_abs_pos_embed(patch_rows, list(grid), list(model.position.grid), num_prefix_tokens=0)


@pytest.mark.parametrize("source_args", [{}, {"reg_tokens": 2, "no_embed_class": True}])
@pytest.mark.parametrize(("name", "args", "prefix"), TARGETS)
def test_the_table_lands_on_the_targets_grid_whatever_the_prefixes(name, args, prefix, source_args):
    source = tiny_vit((16, 64), **source_args)
    target = tiny_timm(name, img_size=32, **args)
    parameter = target.pos_embed
    before = target.pos_embed.detach().clone()
    vitpe.load_table(target, source)
    assert target.pos_embed is parameter
    assert_close(parameter[:, prefix:], resampled_by_timm(source, (8, 8)))
    copied = min(prefix, source.num_prefix_rows)
    assert torch.equal(parameter[:, :copied], source.position()[:, :copied])
    assert torch.equal(parameter[:, copied:prefix], before[:, copied:prefix])


def test_a_naflex_vit_takes_the_table():
    source = tiny_vit()
    target = timm.create_model("naflexvit_base_patch16_gap", pos_embed_grid_size=(6, 5), **TINY)
    vitpe.load_table(target, source)
    assert_close(target.embeds.pos_embed.flatten(1, 2), resampled_by_timm(source, (6, 5)))


def test_dtype_is_kept_and_the_method_is_used(trained):
    target = tiny_timm(img_size=8).to(torch.bfloat16)
    vitpe.load_table(target, trained, method="crop")
    expected = vitpe.load(trained).position.weight[0, [0, 6, 7, 10, 11]].bfloat16()
    assert torch.equal(target.pos_embed[0], expected)


@pytest.mark.parametrize("out", ["table.safetensors", "folder"])
def test_an_exported_table_keeps_its_grid(cli, trained, out):
    cli("export", trained, "--size", "16x64", "--table-only", "--out", out)
    target = tiny_timm(img_size=32)
    vitpe.load_table(target, out)
    wide = vitpe.load(trained).position((4, 16))
    assert_close(target.pos_embed, resample_abs_pos_embed(wide, [8, 8], [4, 16]))


def test_a_timm_folder_or_model_is_a_source():
    source = tiny_timm()
    for table_source in (source, save_timm(source, "folder")):
        target = tiny_timm()
        vitpe.load_table(target, table_source)
        assert torch.equal(target.pos_embed, source.pos_embed)


def test_a_bare_table_asks_for_its_grid():
    rows = torch.randn(1, 24, 32)
    target = tiny_timm(img_size=(16, 24))
    torch.save({"pos_embed": rows}, "a.pth")
    with pytest.raises(UserError, match=r"24 rows.*grid="):
        vitpe.load_table(target, "a.pth")
    vitpe.load_table(target, "a.pth", grid=(4, 6))
    assert torch.equal(target.pos_embed[:, 1:], rows)


def test_the_table_comes_from_the_default_set_of_weights(capsys):
    _, _, path = train_with_timm()
    target = tiny_timm()
    vitpe.load_table(target, path)
    assert torch.equal(target.pos_embed, timm.models.load_state_dict(path)["pos_embed"])
    assert "Took the weights 'ema'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (NAME, "32 wide.*vit_tiny_patch16_224.*192 wide"),
        ("swin_tiny_patch4_window7_224", "swin_tiny.*windows"),
        ("samvit_base_patch16", "samvit.*windows"),
        ("hiera_tiny_224", "hiera_tiny.*windows"),
        ("resnet18", "resnet18 has no"),
    ],
)
def test_a_model_that_cannot_take_it_is_refused_by_name(name, message):
    with torch.device("cpu" if "hiera" in name else "meta"):
        target = timm.create_model(name)
    with pytest.raises(UserError, match=message):
        vitpe.load_table(target, tiny_vit())


@pytest.mark.parametrize("method", ["auto", "patch", "rescale"])
def test_methods_that_change_more_are_refused(method):
    with pytest.raises(UserError, match="more than the table"):
        vitpe.load_table(tiny_timm(), tiny_vit(), method=method)


@pytest.mark.parametrize(
    "as_source",
    [
        lambda model: model.pos_embed,
        lambda model: model.pos_embed[0].detach(),
        lambda model: model.state_dict(),
        lambda model: {"state_dict": {f"module.{key}": value for key, value in model.state_dict().items()}},
        lambda model: {"pos_embed": model.pos_embed},
    ],
)
@pytest.mark.parametrize(("args", "prefix"), [({}, 1), ({"reg_tokens": 2}, 3), ({"no_embed_class": True}, 0)])
def test_a_tensor_or_a_state_dict_is_a_source(as_source, args, prefix):
    source = tiny_timm(img_size=(16, 28), **args)
    before = source.pos_embed.detach().clone()
    target = tiny_timm(img_size=32, **args)
    with pytest.raises(UserError, match="grid="):
        vitpe.load_table(target, as_source(source))
    vitpe.load_table(target, as_source(source), grid=(4, 7))
    assert_close(target.pos_embed, resample_abs_pos_embed(before, [8, 8], [4, 7], prefix))
    assert torch.equal(source.pos_embed, before)


def test_a_tensor_on_a_grid_and_a_vitpe_state_dict_bring_their_grids():
    source = tiny_vit((8, 32))
    for table_source in (source.state_dict(), source.position()[:, 1:].unflatten(1, (2, 8))):
        target = tiny_timm()
        vitpe.load_table(target, table_source)
        assert_close(target.pos_embed[:, 1:], resampled_by_timm(source, (4, 4)))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (torch.zeros(32), r"shape \[32\]"),
        (torch.zeros(2, 8, 32), r"shape \[2, 8, 32\]"),
        (torch.full((17, 32), torch.nan), "not finite"),
        (torch.zeros(9, 32), "with or without some prefix rows"),
        ({"weight": torch.zeros(17, 32)}, "holds no position embedding"),
        ([1, 2], "not a list"),
    ],
)
def test_what_is_no_table_is_refused(source, message):
    with pytest.raises(UserError, match=message):
        vitpe.load_table(tiny_timm(reg_tokens=4), source)


@pytest.mark.parametrize("name", [NAME, "eva02_tiny_patch14_224"])
def test_a_features_only_model_takes_and_gives_a_table(name):
    source = tiny_vit()
    target = tiny_timm(name, img_size=32, features_only=True, out_indices=2)
    vitpe.load_table(torch.nn.DataParallel(target), source)
    assert_close(target.model.pos_embed[:, 1:], resampled_by_timm(source, (8, 8)))

    plain = tiny_timm(img_size=32)
    vitpe.load_table(plain, target)
    assert torch.equal(plain.pos_embed, target.model.pos_embed)


def test_swapped_arguments_are_refused():
    with pytest.raises(UserError, match="source comes second"):
        vitpe.load_table(torch.zeros(17, 32), tiny_timm())
    with pytest.raises(UserError, match="this one is vitpe's"):
        vitpe.load_table(tiny_vit(), tiny_timm())

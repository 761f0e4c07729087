import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import PatchDropout as TimmPatchDropout

import vitpe
from tests.support.builders import RELATIVE, assert_same_outputs, grids, read_results, tiny_timm, tiny_vit
from vitpe.models.vit import ViT
from vitpe.training.patch_dropout import PatchDropout


@given(grids, st.floats(0, 0.99), st.none() | st.integers(1, 40))
def test_each_image_keeps_different_patches_within_both_limits(grid, drop_rate, max_patches):
    num_patches = grid[0] * grid[1]
    keep_indices = PatchDropout(drop_rate, max_patches).sample(64, grid, "cpu")
    num_kept = keep_indices.shape[1]
    expected = min(num_patches * (1 - drop_rate), max_patches or num_patches)
    assert num_kept == pytest.approx(max(expected, 1), abs=0.5)
    for indices in keep_indices.tolist():
        assert len(set(indices)) == num_kept
        assert set(indices) <= set(range(num_patches))
    images_differ = len(keep_indices.unique(dim=0)) > 1
    assert images_differ == (num_kept < num_patches)


@pytest.mark.parametrize("args", [{}, {"reg_tokens": 2, "no_embed_class": True}])
def test_keep_indices_match_timms_patch_dropout(args):
    model = tiny_vit(**args)
    images = torch.randn(3, 3, 16, 16)
    stock = vitpe.to_timm(model)
    stock.patch_drop = TimmPatchDropout(0.5, stock.num_prefix_tokens)
    torch.manual_seed(1)
    keep_indices = torch.randn(3, 16).argsort(1)[:, :8]
    torch.manual_seed(1)
    assert_same_outputs(model(images, keep_indices, prune_last_block=True), stock(images))


@pytest.mark.parametrize(
    ("name", "args"),
    [("vit_tiny_patch16_224", {}), ("eva02_tiny_patch14_224", {"use_rot_pos_emb": False})],
)
def test_timms_patch_drop_rate_drops_the_same_patches_as_in_timm(name, args):
    model = tiny_vit(name=name, patch_drop_rate=0.5, **args).train()
    stock = tiny_timm(name, num_classes=3, patch_drop_rate=0.5, **args).train()
    stock.load_state_dict(model.backbone.state_dict() | {"pos_embed": model.position.weight})
    images = torch.randn(3, 3, 16, 16)
    torch.manual_seed(1)
    tokens = model.forward_features(images)
    assert tokens.shape[1] == 1 + 8
    torch.manual_seed(1)
    assert_same_outputs(tokens, stock.forward_features(images))


@pytest.mark.parametrize("scheme", RELATIVE, ids=lambda scheme: "-".join(scheme.values()))
def test_a_relative_scheme_knows_where_the_kept_patches_are(scheme):
    model = tiny_vit(position="none", scheme=scheme | {"offsets": "extend"}, depth=3)
    images = torch.randn(2, 3, 16, 16)
    shuffled = torch.stack([torch.randperm(16), torch.randperm(16)])
    assert_same_outputs(model(images, shuffled, prune_last_block=True), model(images))
    top_left = torch.arange(16).view(4, 4)[:2, :3].flatten()[torch.randperm(6)].expand(2, -1)
    assert_same_outputs(model(images, top_left, prune_last_block=True), model(images[:, :, :8, :12]))


def test_only_training_drops_patches(train, monkeypatch):
    calls = set()
    original_embed = ViT.embed

    def embed(model, images, keep_indices=None):
        tokens = original_embed(model, images, keep_indices)
        calls.add((model.training, images.shape[2], tokens.shape[1] - 1))
        return tokens

    monkeypatch.setattr(ViT, "embed", embed)
    sizes = ("--resolution.sizes", "[16,24]", "--resolution.order", "progressive", "--resolution.max_patches", 20)
    train(*sizes, "--augment.patch_drop", 0.25)
    assert calls == {(True, 16, 12), (True, 24, 20), (False, 16, 16)}
    assert read_results("run")["rows"][0]["tokens"] == 17

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import PatchDropout

import vitpe
from tests.support.builders import RELATIVE, assert_same_outputs, grids, read_results, tiny_vit
from vitpe.models.vit import ViT
from vitpe.training.patch_drop import PatchDrop


@given(grids, st.floats(0, 0.99), st.none() | st.integers(1, 40))
def test_each_image_keeps_different_patches_within_both_limits(grid, share, most):
    patches, kept = grid[0] * grid[1], PatchDrop(share, most).draw(64, grid, "cpu")
    count = kept.shape[1]
    assert count == pytest.approx(max(min(patches * (1 - share), most or patches), 1), abs=0.5)
    assert all(len(set(row)) == count and set(row) <= set(range(patches)) for row in kept.tolist())
    assert (len(kept.unique(dim=0)) > 1) == (count < patches)


@pytest.mark.parametrize("args", [{}, {"reg_tokens": 2, "no_embed_class": True}])
def test_dropping_is_timms(args):
    model, images = tiny_vit(**args), torch.randn(3, 3, 16, 16)
    stock = vitpe.to_timm(model)
    stock.patch_drop = PatchDropout(0.5, stock.num_prefix_tokens)
    torch.manual_seed(1)
    kept = torch.randn(3, 16).argsort(1)[:, :8]
    torch.manual_seed(1)
    assert_same_outputs(model(images, kept, lean=True), stock(images))


@pytest.mark.parametrize("scheme", RELATIVE, ids=lambda scheme: "-".join(scheme.values()))
def test_a_relative_scheme_knows_where_the_kept_patches_are(scheme):
    model = tiny_vit(position="none", scheme=scheme | {"offsets": "extend"}, depth=3)
    images = torch.randn(2, 3, 16, 16)
    shuffled = torch.stack([torch.randperm(16), torch.randperm(16)])
    assert_same_outputs(model(images, shuffled, lean=True), model(images))
    top_left = torch.arange(16).view(4, 4)[:2, :3].flatten()[torch.randperm(6)].expand(2, -1)
    assert_same_outputs(model(images, top_left, lean=True), model(images[:, :, :8, :12]))


def test_only_training_drops_patches(train, monkeypatch):
    seen, original = set(), ViT.embed

    def embed(model, images, kept=None):
        tokens = original(model, images, kept)
        seen.add((model.training, images.shape[2], tokens.shape[1] - 1))
        return tokens

    monkeypatch.setattr(ViT, "embed", embed)
    sizes = ("--resolution.sizes", "[16,24]", "--resolution.order", "progressive", "--resolution.max_patches", 20)
    train(*sizes, "--augment.patch_drop", 0.25)
    assert seen == {(True, 16, 12), (True, 24, 20), (False, 16, 16)}
    assert read_results("run")["rows"][0]["tokens"] == 17

"""The benchmark's baseline has to be right for the comparison to be fair."""

import torch
from token_merging import TokenMerging, merge
from torch.testing import assert_close

from tests.support.builders import tiny_timm


def test_merging_twins_changes_nothing():
    model, images = tiny_timm(), torch.randn(2, 3, 16, 16)
    assert_close(TokenMerging(model, 0)(images), model(images))
    assert not torch.allclose(TokenMerging(model, 3)(images), model(images), atol=1e-4)
    # With no position, a patch and its copy to the right stay equal in every block.
    model.pos_embed.data.zero_()
    twins = torch.randn(2, 3, 16, 2, 1, 4).expand(-1, -1, -1, -1, 2, -1).flatten(3)
    assert_close(TokenMerging(model, 3)(twins), model(twins))


def test_the_closest_pair_is_averaged_by_its_patches_and_the_class_token_is_spared():
    tokens, patches = torch.arange(5.0).view(1, 5, 1), torch.tensor([[1.0, 3, 1, 1, 1]])
    keys = torch.tensor([[[1, 0], [1, 0], [-1, 1], [0, 1], [1, 0.1]]])
    merged, counts = merge(tokens, patches, keys, 1)
    assert (merged.flatten().tolist(), counts.tolist()) == ([0, 2, 1.75, 3], [[1, 1, 4, 1]])

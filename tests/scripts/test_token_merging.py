"""The benchmark's baseline has to be right for the comparison to be fair."""

import torch
from token_merging import TokenMerging, merge_tokens
from torch.testing import assert_close

from tests.support.builders import tiny_timm


def test_merging_identical_tokens_changes_nothing():
    model = tiny_timm()
    images = torch.randn(2, 3, 16, 16)
    assert_close(TokenMerging(model, num_merges=0)(images), model(images))
    assert not torch.allclose(TokenMerging(model, num_merges=3)(images), model(images), atol=1e-4)
    # With no position embedding, a patch and its copy to the right stay equal in every block.
    model.pos_embed.data.zero_()
    doubled_patches = torch.randn(2, 3, 16, 2, 1, 4).expand(-1, -1, -1, -1, 2, -1).flatten(3)
    assert_close(TokenMerging(model, num_merges=3)(doubled_patches), model(doubled_patches))


def test_the_closest_pair_is_averaged_by_its_patch_counts_and_the_class_token_is_kept():
    tokens = torch.arange(5.0).view(1, 5, 1)
    patch_counts = torch.tensor([[1.0, 3, 1, 1, 1]])
    keys = torch.tensor([[[1, 0], [1, 0], [-1, 1], [0, 1], [1, 0.1]]])
    merged, merged_counts = merge_tokens(tokens, patch_counts, keys, num_merges=1)
    assert merged.flatten().tolist() == [0, 2, 1.75, 3]
    assert merged_counts.tolist() == [[1, 1, 4, 1]]

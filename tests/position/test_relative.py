from pathlib import Path

import pytest
import torch
from einops import rearrange
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import RelPosBias, RotaryEmbeddingCat, apply_rot_embed_cat, resize_rel_pos_bias_table_simple
from timm.layers.pos_embed_sincos import RotaryEmbeddingMixed
from torch.testing import assert_close

from tests.support.builders import RELATIVE, assert_same_outputs, grids, read_results, tiny_vit, weights
from vitpe.position.relative import Alibi, RelativeBias, Rope

offset_kinds = st.sampled_from(["stretch", "extend"])


def assert_depends_on_the_offset_alone(scores, grid):
    scores = rearrange(scores, "n (a b) (c d) -> n a b c d", a=grid[0], c=grid[0])
    assert_close(scores[:, 1:, :, 1:], scores[:, :-1, :, :-1], atol=1e-4, rtol=0)
    assert_close(scores[:, :, 1:, :, 1:], scores[:, :, :-1, :, :-1], atol=1e-4, rtol=0)


@given(grids, grids, offset_kinds, st.booleans())
def test_rotary_scores_depend_only_on_the_offset(trained_grid, grid, offsets, mixed):
    rope = Rope(trained_grid, depth=1, num_heads=2, head_dim=8, num_prefix_tokens=1, offsets=offsets, mixed=mixed)
    query, key = torch.randn(2, 1, 2, 1, 8).expand(-1, -1, -1, 1 + grid[0] * grid[1], -1)
    queries = rope.rotate(query, grid, 0)
    keys = rope.rotate(key, grid, 0)
    assert torch.equal(queries[:, :, 0], query[:, :, 0])
    assert_close(queries.norm(dim=-1), query.norm(dim=-1))
    assert_depends_on_the_offset_alone((queries @ keys.mT)[0, :, 1:, 1:], grid)


@given(grids, grids, offset_kinds)
def test_biases_depend_only_on_the_offset(trained_grid, grid, offsets):
    options = {"num_heads": 2, "num_prefix_tokens": 1, "offsets": offsets}
    for scheme in (Alibi(trained_grid, **options), RelativeBias(trained_grid, depth=1, **options)):
        bias = scheme.bias(grid, 0)
        assert not bias[:, 0].any()
        assert not bias[:, :, 0].any()
        assert_depends_on_the_offset_alone(bias[:, 1:, 1:], grid)


@pytest.mark.parametrize(("offsets", "reference_grid"), [("extend", None), ("stretch", [3, 5])])
def test_axial_rope_matches_timm(offsets, reference_grid):
    vectors = torch.randn(2, 3, 6 * 7, 16)
    theirs = RotaryEmbeddingCat(16, temperature=100, in_pixels=False, feat_shape=[6, 7], ref_feat_shape=reference_grid)
    ours = Rope((3, 5), depth=1, num_heads=3, head_dim=16, offsets=offsets)
    assert_close(ours.rotate(vectors, (6, 7), 0), apply_rot_embed_cat(vectors, theirs.get_embed()), atol=1e-5, rtol=0)


def test_mixed_rope_matches_timm():
    vectors = torch.randn(2, 3, 4 * 5, 16)
    theirs = RotaryEmbeddingMixed(48, depth=2, num_heads=3, feat_shape=[4, 5], grid_indexing="ij")
    ours = Rope((4, 5), depth=2, num_heads=3, head_dim=16, mixed=True)
    assert_close(ours.frequencies.norm(dim=-1), theirs.freqs.norm(dim=0))
    ours.frequencies.data = theirs.freqs.data.movedim(0, -1)
    assert_close(
        ours.rotate(vectors, (4, 5), 1), apply_rot_embed_cat(vectors, theirs.get_embed()[1]), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("grid", [(3, 4), (5, 7), (2, 2)])
def test_the_relative_bias_and_its_resampling_match_timm(grid):
    ours = RelativeBias((3, 4), depth=1, num_heads=2)
    theirs = RelPosBias(grid, num_heads=2)
    table = ours.table.data[0]
    resized = resize_rel_pos_bias_table_simple(table, grid, (2, 2 * grid[0] - 1, 2 * grid[1] - 1))
    theirs.relative_position_bias_table.data = rearrange(resized, "n h w -> (h w) n")
    assert_close(ours.bias(grid, 0), theirs.get_bias()[0])


def test_alibi_has_the_papers_slopes_on_euclidean_distance():
    from transformers.models.bloom.modeling_bloom import build_alibi_tensor

    slopes = build_alibi_tensor(torch.ones(1, 2), 8, torch.float32)[:, 0, 1]
    assert_close(Alibi((4, 5), num_heads=8).bias((4, 5), 0)[:, 0, -1], -5 * slopes)
    assert_close(Alibi((2, 1), num_heads=8).bias((4, 1), 0)[:, 0, 2], -slopes)


@pytest.mark.parametrize("scheme", [{}, *RELATIVE])
def test_only_a_model_with_no_scheme_ignores_the_order_of_patches(scheme):
    model = tiny_vit(position="none", scheme=scheme)
    images = torch.randn(2, 3, 16, 24)
    assert torch.allclose(model(images), model(images.roll(4, 3)), atol=1e-5) == (not scheme)


@pytest.mark.parametrize("args", [{}, {"qk_norm": True, "init_values": 0.5, "reg_tokens": 2}])
def test_a_scheme_that_does_nothing_gives_timms_blocks(args):
    model = tiny_vit(scheme={"relative": "bias"}, **args)
    images = torch.randn(2, 3, 16, 24)
    model.relative.table.data.zero_()
    ours = model(images)
    model.relative = None
    assert_same_outputs(ours, model(images), 1e-5)


@pytest.mark.parametrize("scheme", RELATIVE, ids=lambda scheme: "-".join(scheme.values()))
def test_a_relative_scheme_trains_fine_tunes_and_is_refused_by_export(cli, train, scheme):
    flags = [f"--model.{key}={value}" for key, value in scheme.items()]
    position = "learned_1d" if scheme["relative"] == "bias" else "none"
    train(*flags, "--model.position", position, "--trainer.precision", "bf16-mixed", "--trainer.max_steps", 2)
    cli("finetune", "run", "--size", "16x24", "--trainer.max_steps", 2, "--sweep.sizes", "[8]", "--out", "wide")
    before = weights("run")
    after = weights("wide")
    is_learned = scheme["relative"] == "bias" or scheme.get("rope") == "mixed"
    has_changed = any(not torch.equal(before[key], after[key]) for key in before if "relative" in key)
    assert has_changed == is_learned
    cli("eval", "wide", "--sizes", "16x24", "--methods", "timm", "--out", "report")
    assert read_results("report")["native"]["loss"] == pytest.approx(read_results("wide")["native"]["loss"], rel=1e-5)
    assert "no place" in cli.refusal("export", "wide", "--out", "exported")
    assert "no place" in cli.refusal("adapt", "wide", "--size", 8)
    assert not Path("exported").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--model.relative", "rope", "--model.args.num_heads", 16), "multiple of 4"),
        (("--model.relative", "rope", "--model.args.patch_drop_rate", 0.5), "patch_drop_rate"),
        (("--model.relative", "alibi", "--size", 512), "limit is 8,192"),
    ],
)
def test_what_a_scheme_cannot_do_is_refused(train, flags, message):
    assert message in train(*flags, status=2).err

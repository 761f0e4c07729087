"""Parsing sizes, and fitting them to a patch size."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vitpe.errors import UserError
from vitpe.sizes import format_size, parse_size, patch_grid, scaled_sizes, sort_by_area

SIDES = st.integers(1, 500)


@given(st.tuples(SIDES, SIDES))
def test_a_formatted_size_parses_back(size):
    assert parse_size(format_size(size)) == parse_size(list(size)) == size


@pytest.mark.parametrize("text", ["32x48", "32X48", " 32 x 48 ", "32\u00d748"])
def test_height_comes_first(text):
    assert parse_size(text) == (32, 48)


@given(st.text(max_size=8))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        assert min(parse_size(text)) >= 1
    except UserError as error:
        assert "HEIGHTxWIDTH" in str(error)


@pytest.mark.parametrize("value", [0, -4, "32x", "3.5", "32x32x3", "", [32, 0]])
def test_an_invalid_size_is_refused(value):
    with pytest.raises(UserError):
        parse_size(value)


def test_the_nearest_multiples_are_suggested():
    with pytest.raises(UserError, match="28 or 32"):
        patch_grid((30, 30), (4, 4))


def test_a_size_below_the_patch_size_gets_one_suggestion():
    with pytest.raises(UserError, match=r"Use 4\.$"):
        patch_grid((3, 3), (4, 4))


def test_sizes_are_sorted_by_area_without_repeats():
    assert sort_by_area([(8, 8), (16, 2), (2, 16), (8, 8)]) == [(2, 16), (16, 2), (8, 8)]


def test_too_many_patches_are_refused():
    with pytest.raises(UserError, match="limit"):
        patch_grid((40_000, 40_000), (4, 4))


@given(st.tuples(st.integers(1, 40), st.integers(1, 40)), st.integers(1, 32))
def test_scaled_sizes_hold_whole_patches(grid, patch):
    size = (grid[0] * patch, grid[1] * patch)
    sizes = scaled_sizes(size, (patch, patch), [0.5, 0.75, 1, 2])
    assert size in sizes
    assert all(min(patch_grid(scaled, (patch, patch))) >= 1 for scaled in sizes)

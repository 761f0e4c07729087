import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn
from torch.testing import assert_close

from vitpe.analysis import statistics
from vitpe.analysis.profile import compare_resampling_methods

grids = st.lists(st.integers(2, 9), min_size=1, max_size=2)


def circle(length, step):
    angles = step * torch.arange(length)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def test_rows_on_a_circle_have_the_cosine_of_their_angle():
    cells = 3 * circle(20, 0.3)
    assert statistics.neighbor_similarity(cells) == pytest.approx(math.cos(0.3))
    assert_close(statistics.neighbor_similarity_by_position(cells), torch.full((20,), math.cos(0.3)))
    assert statistics.similarity_by_distance(cells) == pytest.approx([math.cos(0.3 * d) for d in range(20)], abs=1e-6)


def test_neighbors_are_found_on_the_grid_and_not_along_the_list():
    by_column = torch.eye(5).expand(3, 5, 5)
    assert statistics.neighbor_similarity(by_column) == pytest.approx(10 / 22)
    anchors, maps = statistics.similarity_maps(by_column, max_anchors=3)
    assert anchors == [[0, 1, 2], [0, 2, 4]]
    assert torch.equal(maps[0, 1], statistics.center_similarity_map(by_column))
    assert maps[0, 1].tolist() == [[0, 0, 1, 0, 0]] * 3


@given(grids)
def test_similarities_match_the_matrix_of_all_pairs(grid):
    cells = torch.randn(*grid, 70) + 0.5
    unit_rows = F.normalize(cells.flatten(0, -2))
    cosines = unit_rows @ unit_rows.T
    coordinates = torch.ones(grid).nonzero().float()
    distances = (coordinates[:, None] - coordinates).norm(dim=-1)
    expected = [cosines[distances.ceil() == d].mean().item() for d in range(int(distances.max().ceil()) + 1)]
    assert statistics.similarity_by_distance(cells) == pytest.approx(expected, abs=1e-5)
    assert statistics.mean_similarity(cells) == pytest.approx(cosines[distances > 0].mean().item(), abs=1e-5)
    assert statistics.neighbor_similarity(cells) == pytest.approx(cosines[distances == 1].mean().item(), abs=1e-5)


def test_components_of_known_strength():
    waves = circle(64, 2 * math.pi / 64)
    directions = torch.linalg.qr(torch.randn(32, 2)).Q.T
    even = statistics.principal_components(waves @ directions + 5)
    assert even.effective_rank == pytest.approx(2, abs=1e-3)
    assert even.num_components_for(0.9) == 2
    cells = waves * torch.tensor([4.0, 1.0]) @ directions
    uneven = statistics.principal_components(cells)
    assert uneven.variance_explained[:3].tolist() == pytest.approx([16 / 17, 1 / 17, 0], abs=1e-6)
    assert uneven.num_components_for(0.9) == 1
    assert_close(uneven.project(cells, 1)[0].abs(), 4 * waves[:, 0].abs(), atol=1e-4, rtol=0)
    assert statistics.principal_components(torch.ones(4, 4, 3)).effective_rank == 0


def test_the_low_frequency_share_matches_scipy():
    cells = torch.randn(8, 12, 400)
    power = torch.from_numpy(dctn(cells.numpy(), axes=(0, 1), norm="ortho")).square().sum(-1)
    power[0, 0] = 0
    share, noise_share = statistics.low_frequency_share(cells)
    assert share == pytest.approx((power[:2, :3].sum() / power.sum()).item(), rel=1e-4)
    assert noise_share == 5 / 95
    assert noise_share == pytest.approx(share, rel=0.1)
    assert statistics.low_frequency_share(circle(64, 0.1))[0] > 0.99
    assert statistics.low_frequency_share(circle(64, 3.0))[0] < 0.01


def test_rows_with_an_outlying_norm_are_found():
    cells = torch.randn(200, 64)
    cells[0] *= 3
    cells[150] *= 0.1
    assert statistics.outlying_rows(cells).nonzero().flatten().tolist() == [0, 150]
    assert not statistics.outlying_rows(circle(50, 0.3)).any()


@pytest.mark.parametrize("decay", [1.0, 0.3])
def test_rows_that_were_never_trained_are_found(decay):
    cells = 0.02 * decay * torch.randn(200, 256)
    # Trained, but no longer than they began: their norms alone would not tell.
    cells[:120] = 0.5 * cells[:120] + 0.01 * decay * circle(120, 0.1) @ torch.randn(2, 256)
    untrained = statistics.rows_like_noise(cells, 0.02)
    assert not untrained[:120].any()
    assert untrained[120:].float().mean() > 0.97
    assert not statistics.rows_like_noise(torch.randn(50, 256), 0.02).any()


def test_rows_that_kept_their_initial_direction_are_found():
    initial = torch.randn(4, 4, 64)
    cells = 0.8 * initial
    cells[0] += torch.randn(4, 64)
    assert statistics.unchanged_rows(cells, initial).tolist() == [[False] * 4] + [[True] * 4] * 3


def test_resampling_loses_noise_and_keeps_what_is_smooth():
    noise = {effect.method: effect for effect, _ in compare_resampling_methods(torch.randn(9, 500), (17,))}
    assert "crop" not in noise
    assert noise["nearest"].norm_kept == pytest.approx(1, abs=0.02)
    # Nine rows are copied, and eight are the mean of two.
    assert noise["big_vision"].norm_kept == pytest.approx((9 + 8 * 0.5**0.5) / 17, abs=0.02)
    assert noise["big_vision"].round_trip_similarity == pytest.approx(1)
    for effect, cells in compare_resampling_methods(circle(64, 0.02), (32,)):
        assert cells.shape == (32, 2)
        assert effect.norm_kept == pytest.approx(1, abs=1e-3)

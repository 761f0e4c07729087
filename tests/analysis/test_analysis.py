import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn
from torch.testing import assert_close

from vitpe.analysis import rows, similarity, spectrum
from vitpe.analysis.resampling import resample_by_every_method

grids = st.lists(st.integers(2, 9), min_size=1, max_size=2)


def circle(length, step):
    angles = step * torch.arange(length)
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def test_rows_on_a_circle_have_the_cosine_of_their_angle():
    cells = 3 * circle(20, 0.3)
    assert similarity.neighbour_similarity(cells) == pytest.approx(math.cos(0.3))
    assert_close(similarity.neighbour_similarity_by_position(cells), torch.full((20,), math.cos(0.3)))
    assert similarity.similarity_by_distance(cells) == pytest.approx([math.cos(0.3 * d) for d in range(20)], abs=1e-6)


def test_neighbours_are_found_on_the_grid_and_not_along_the_list():
    by_column = torch.eye(5).expand(3, 5, 5)
    assert similarity.neighbour_similarity(by_column) == pytest.approx(10 / 22)
    anchors, maps = similarity.similarity_maps(by_column, most=3)
    assert anchors == [[0, 1, 2], [0, 2, 4]]
    assert torch.equal(maps[0, 1], similarity.centre_map(by_column))
    assert maps[0, 1].tolist() == [[0, 0, 1, 0, 0]] * 3


@given(grids)
def test_similarities_match_the_matrix_of_all_pairs(grid):
    cells = torch.randn(*grid, 70) + 0.5
    units = F.normalize(cells.flatten(0, -2))
    cosines, places = units @ units.T, torch.ones(grid).nonzero().float()
    distances = (places[:, None] - places).norm(dim=-1)
    expected = [cosines[distances.ceil() == d].mean().item() for d in range(int(distances.max().ceil()) + 1)]
    assert similarity.similarity_by_distance(cells) == pytest.approx(expected, abs=1e-5)
    assert similarity.mean_similarity(cells) == pytest.approx(cosines[distances > 0].mean().item(), abs=1e-5)
    assert similarity.neighbour_similarity(cells) == pytest.approx(cosines[distances == 1].mean().item(), abs=1e-5)


def test_components_of_known_strength():
    waves = circle(64, 2 * math.pi / 64)
    directions = torch.linalg.qr(torch.randn(32, 2)).Q.T
    even = spectrum.principal_components(waves @ directions + 5)
    assert (even.effective_rank, even.needed_for(0.9)) == (pytest.approx(2, abs=1e-3), 2)
    cells = waves * torch.tensor([4.0, 1.0]) @ directions
    uneven = spectrum.principal_components(cells)
    assert uneven.shares[:3].tolist() == pytest.approx([16 / 17, 1 / 17, 0], abs=1e-6)
    assert uneven.needed_for(0.9) == 1
    assert_close(uneven.scores(cells, 1)[0].abs(), 4 * waves[:, 0].abs(), atol=1e-4, rtol=0)
    assert spectrum.principal_components(torch.ones(4, 4, 3)).effective_rank == 0


def test_the_low_frequency_share_is_scipys():
    cells = torch.randn(8, 12, 400)
    power = torch.from_numpy(dctn(cells.numpy(), axes=(0, 1), norm="ortho")).square().sum(-1)
    power[0, 0] = 0
    share, of_noise = spectrum.low_frequency_share(cells)
    assert share == pytest.approx((power[:2, :3].sum() / power.sum()).item(), rel=1e-4)
    assert of_noise == 5 / 95 == pytest.approx(share, rel=0.1)
    assert spectrum.low_frequency_share(circle(64, 0.1))[0] > 0.99
    assert spectrum.low_frequency_share(circle(64, 3.0))[0] < 0.01


def test_rows_that_stand_apart():
    cells = torch.randn(200, 64)
    cells[0] *= 3
    cells[150] *= 0.1
    assert rows.outlying_rows(cells).nonzero().flatten().tolist() == [0, 150]
    assert not rows.outlying_rows(circle(50, 0.3)).any()


@pytest.mark.parametrize("decay", [1.0, 0.3])
def test_rows_that_were_never_trained(decay):
    cells = 0.02 * decay * torch.randn(200, 256)
    # Trained, but no longer than they began: their norms alone would not tell.
    cells[:120] = 0.5 * cells[:120] + 0.01 * decay * circle(120, 0.1) @ torch.randn(2, 256)
    untouched = rows.rows_like_noise(cells, 0.02)
    assert not untouched[:120].any() and untouched[120:].float().mean() > 0.97
    assert not rows.rows_like_noise(torch.randn(50, 256), 0.02).any()


def test_rows_that_kept_a_known_start():
    initial = torch.randn(4, 4, 64)
    cells = 0.8 * initial
    cells[0] += torch.randn(4, 64)
    assert rows.unmoved_rows(cells, initial).tolist() == [[False] * 4] + [[True] * 4] * 3


def test_resampling_loses_noise_and_keeps_what_is_smooth():
    noise = {effect.method: effect for effect, _ in resample_by_every_method(torch.randn(9, 500), (17,))}
    assert "crop" not in noise
    assert noise["nearest"].norm_kept == pytest.approx(1, abs=0.02)
    # Nine rows are copied, and eight are the mean of two.
    assert noise["big_vision"].norm_kept == pytest.approx((9 + 8 * 0.5**0.5) / 17, abs=0.02)
    assert noise["big_vision"].round_trip_similarity == pytest.approx(1)
    for effect, cells in resample_by_every_method(circle(64, 0.02), (32,)):
        assert cells.shape == (32, 2) and effect.norm_kept == pytest.approx(1, abs=1e-3)

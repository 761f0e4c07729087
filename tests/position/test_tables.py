import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import vitpe
from tests.support.builders import assert_same_outputs
from vitpe.position import METHODS, LearnedTable1D, LearnedTable2D

grids = st.tuples(st.integers(1, 9), st.integers(1, 9))


@pytest.mark.parametrize("table_class", [LearnedTable1D, LearnedTable2D])
@pytest.mark.parametrize(("scale", "expected"), [(None, 0.02), (0.3, 0.3)])
def test_normal_initialization_has_the_scale_asked_for(table_class, scale, expected):
    rows = table_class((14, 14), 256, prefix=1, scale=scale)()
    assert rows.shape == (1, 197, 256)
    assert rows.std().item() == pytest.approx(expected, rel=0.05)


def test_2d_is_a_row_table_beside_a_column_table():
    table = LearnedTable2D((3, 5), 7)
    cells = table()[0].view(3, 5, 7)
    assert sum(parameter.numel() for parameter in table.parameters()) == 3 * 3 + 5 * 4
    assert torch.equal(cells[1, 4], torch.cat([table.rows[1], table.columns[4]]))


def test_2d_can_sum_two_full_tables():
    table = LearnedTable2D((3, 5), 6, prefix=2, combine="sum")
    assert torch.equal(table()[0, 2 + 1 * 5 + 4], table.rows[1] + table.columns[4])


def test_sincos_similarity_depends_only_on_the_offset():
    cells = LearnedTable1D((6, 7), 32, init="sincos")()[0].view(6, 7, 32)
    assert_close(cells[0, 0] @ cells[1, 2], cells[4, 3] @ cells[5, 5])
    assert cells[0, 0] @ cells[0, 1] > cells[0, 0] @ cells[0, 4]


@pytest.mark.parametrize("combine", ["concat", "sum"])
def test_every_kind_starts_from_the_same_sines(combine):
    options = {"prefix": 1, "init": "sincos"}
    assert_close(LearnedTable2D((3, 4), 10, combine=combine, **options)(), LearnedTable1D((3, 4), 10, **options)())


@given(old=grids, new=grids, method=st.sampled_from(METHODS), kind=st.sampled_from(["1d", "concat", "sum"]))
def test_regridding_stores_what_forward_computes(old, new, method, kind):
    if method == "crop":
        new = (min(old[0], new[0]), min(old[1], new[1]))
    table = LearnedTable1D(old, 6, prefix=1) if kind == "1d" else LearnedTable2D(old, 6, prefix=1, combine=kind)
    expected = table(new, method)
    assert_close(table.regrid(new, method)(), expected)
    assert table.grid == new


def test_sincos_stays_fixed_and_exports_as_a_table(cli, train):
    train("--model.position", "sincos")
    model = vitpe.load("run")
    assert_close(model.position(), LearnedTable1D((4, 4), 32, prefix=1, init="sincos")().detach())
    cli("export", "run", "--size", "16x24", "--out", "exported")
    images = torch.randn(2, 3, 16, 24)
    assert_same_outputs(timm.create_model("local-dir:exported", pretrained=True).eval()(images), model(images))

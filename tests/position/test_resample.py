from collections import OrderedDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from timm.layers import resample_abs_pos_embed
from torch.testing import assert_close
from torchvision.models.vision_transformer import interpolate_embeddings

from vitpe import resize_table
from vitpe.position import METHODS

INTERPOLATING_METHODS = [method for method in METHODS if method != "crop"]
grids = st.tuples(st.integers(1, 12), st.integers(1, 12))
GRID_PAIRS = [((7, 7), (12, 12)), ((14, 14), (6, 6)), ((3, 5), (6, 7)), ((8, 8), (8, 3)), ((9, 4), (5, 11))]


def random_table(grid, prefix=0, dim=6):
    return torch.randn(1, prefix + grid[0] * grid[1], dim)


def resize_each_channel(rows, old, resize):
    planes = rows[0].T.reshape(-1, *old).numpy()
    return torch.from_numpy(np.stack([resize(plane) for plane in planes])).flatten(1).T[None]


@pytest.mark.parametrize(("old", "new"), GRID_PAIRS)
class TestAgainstTheLibraries:
    def test_timm(self, old, new):
        rows = random_table(old, 2)
        expected = resample_abs_pos_embed(rows, list(new), list(old), num_prefix_tokens=2)
        assert_close(resize_table(rows, old, new, prefix=2, method="timm"), expected)

    def test_bicubic_is_transformers_vit(self, old, new):
        config = transformers.ViTConfig(image_size=old[0] * 2, patch_size=2, hidden_size=6, num_attention_heads=1)
        embeddings = transformers.models.vit.modeling_vit.ViTEmbeddings(config)
        expected = embeddings.interpolate_pos_encoding(random_table(new, 1), new[0] * 2, new[1] * 2)
        ours = resize_table(embeddings.position_embeddings, (old[0], old[0]), new, prefix=1, method="bicubic")
        assert_close(ours, expected)

    def test_dino_is_one_call_with_the_offset_scale_factor(self, old, new):
        rows = random_table(old)
        factors = ((new[0] + 0.1) / old[0], (new[1] + 0.1) / old[1])
        expected = F.interpolate(rows.mT.reshape(1, -1, *old), scale_factor=factors, mode="bicubic").flatten(2).mT
        assert_close(resize_table(rows, old, new, method="dino"), expected)

    def test_torchvision(self, old, new):
        old = (old[0], old[0])
        new = (new[1], new[1])
        rows = random_table(old, 1)
        expected = interpolate_embeddings(new[0], 1, OrderedDict({"encoder.pos_embedding": rows}))
        assert_close(resize_table(rows, old, new, 1, "torchvision"), expected["encoder.pos_embedding"])

    def test_big_vision_is_scipy_zoom(self, old, new):
        rows = random_table(old)
        zoom = (new[0] / old[0], new[1] / old[1])
        expected = resize_each_channel(rows, old, lambda plane: ndimage.zoom(plane, zoom, order=1, mode="nearest"))
        assert_close(resize_table(rows, old, new, method="big_vision"), expected)

    def test_bilinear_aa_is_naflex(self, old, new):
        old = (old[0], old[0])
        rows = random_table(old)
        embeddings = transformers.models.siglip2.modeling_siglip2.Siglip2VisionEmbeddings
        expected = embeddings.resize_positional_embeddings(rows.view(*old, -1), torch.tensor([new]), new[0] * new[1])
        assert_close(resize_table(rows, old, new, method="bilinear_aa"), expected)

    def test_nearest_is_pillow(self, old, new):
        rows = random_table(old)

        def resize_with_pillow(plane):
            return np.array(Image.fromarray(plane).resize(new[::-1], Image.Resampling.NEAREST))

        expected = resize_each_channel(rows, old, resize_with_pillow)
        assert torch.equal(resize_table(rows, old, new, method="nearest"), expected)


def test_crop_takes_the_center_and_cannot_grow():
    rows = torch.arange(20.0)[:, None]
    assert resize_table(rows, (4, 5), (2, 3), method="crop").flatten().tolist() == [6, 7, 8, 11, 12, 13]
    with pytest.raises(ValueError, match="smaller"):
        resize_table(rows, (4, 5), (2, 6), method="crop")


@pytest.mark.parametrize("new", [(4, 4), (8, 2)])
def test_an_equal_count_of_cells_is_still_resampled(new):
    rows = random_table((2, 8))
    assert not torch.allclose(resize_table(rows, (2, 8), new), rows)


@given(old=grids, new=grids, method=st.sampled_from(INTERPOLATING_METHODS))
def test_rows_stay_rows_and_constants_stay_constant(old, new, method):
    row, column = torch.meshgrid(torch.arange(old[0]), torch.arange(old[1]), indexing="ij")
    rows = torch.stack([row, column, torch.ones(old)], dim=-1).flatten(0, 1)
    cells = resize_table(rows, old, new, method=method).view(*new, 3)
    assert_close(cells[..., 0], cells[:, :1, 0].expand(new))
    assert_close(cells[..., 1], cells[:1, :, 1].expand(new))
    assert_close(cells[..., 2], torch.ones(new))
    assert cells[-1, 0, 0] >= cells[0, 0, 0] - 1e-5


@pytest.mark.parametrize("method", INTERPOLATING_METHODS)
@pytest.mark.parametrize(("old", "new"), [(14, 61), (14, 115), (37, 39)])
def test_awkward_ratios_give_exactly_the_size_asked_for(old, new, method):
    assert resize_table(random_table((old, old)), (old, old), (new, new), method=method).shape == (1, new * new, 6)


@given(prefix=st.sampled_from([0, 1, 2, 5]), method=st.sampled_from(METHODS))
def test_prefix_rows_are_copied_and_leave_no_trace(prefix, method):
    rows = random_table((5, 6), prefix)
    rows[:, :prefix] = 1000
    resized = resize_table(rows, (5, 6), (3, 4), prefix=prefix, method=method)
    assert torch.equal(resized[:, :prefix], rows[:, :prefix])
    assert torch.equal(resized[:, prefix:], resize_table(rows[:, prefix:], (5, 6), (3, 4), method=method))


@pytest.mark.parametrize("method", METHODS)
def test_the_same_grid_is_bit_identical(method):
    rows = random_table((4, 6), 1)
    assert torch.equal(resize_table(rows, (4, 6), (4, 6), 1, method), rows)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_half_precision_is_computed_in_float32(dtype, autocast):
    rows = random_table((6, 6), 1).to(dtype).requires_grad_()
    expected = resize_table(rows.detach().float(), (6, 6), (9, 4), 1).to(dtype)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        resized = resize_table(rows, (6, 6), (9, 4), 1)
    resized.sum().backward()
    assert resized.dtype == dtype
    assert torch.equal(resized, expected)
    assert rows.grad.isfinite().all()


def test_every_cell_gets_gradient_through_a_downsize():
    rows = random_table((8, 8)).requires_grad_()
    resize_table(rows, (8, 8), (2, 2)).square().sum().backward()
    assert (rows.grad.abs().sum(-1) > 0).all()


def test_gradient_matches_finite_differences():
    rows = random_table((3, 4), 1, dim=2).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda rows: resize_table(rows, (3, 4), (5, 2), 1), rows)


def test_a_matrix_cached_in_inference_mode_can_be_trained_through():
    rows = random_table((13, 17)).requires_grad_()
    with torch.inference_mode():
        resize_table(rows, (13, 17), (19, 23))
    resize_table(rows, (13, 17), (19, 23)).sum().backward()
    assert rows.grad is not None


@pytest.mark.parametrize("new", [5, 40])
def test_one_axis_matches_pillow(new):
    rows = torch.randn(2 + 16, 3)
    expected = np.array(Image.fromarray(rows[2:].numpy()).resize((3, new), Image.Resampling.BICUBIC))
    assert_close(resize_table(rows, (16,), (new,), prefix=2), torch.cat([rows[:2], torch.from_numpy(expected)]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((4, 4), (2, 2), 0), "17 rows"),
        (((4, 4), (0, 2), 1), "1 or more"),
        (((4, 4), (4,), 1), "same number of axes"),
        ((4, 2, 1), "height, width"),
        (((4, 4), (2, 2), 1, "cubic"), "bicubic"),
        (((4, 4), (2, 2), 1, "auto"), "more than the table"),
        (((4, 4), (2, 2), 1, "patch"), "more than the table"),
        (((4, 4), (2, 2), 1, "rescale"), "more than the table"),
    ],
)
def test_wrong_arguments_are_refused_with_their_cause(arguments, message):
    with pytest.raises(ValueError, match=message):
        resize_table(random_table((4, 4), 1), *arguments)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_grid_may_come_from_numpy_or_from_a_traced_shape():
    table = torch.randn(17, 8)
    expected = resize_table(table, (4, 4), (6, 5), 1)
    assert torch.equal(resize_table(table, (4, 4), tuple(np.array([6, 5])), 1), expected)
    image = torch.zeros(6, 5)
    traced = torch.jit.trace(lambda table, image: resize_table(table, (4, 4), image.shape, 1), (table, image))
    assert torch.allclose(traced(table, image), expected)


def test_torch_func_differentiates_through_a_compiled_resize():
    table = torch.randn(17, 8)
    gradient = torch.func.grad(lambda table: resize_table(table, (4, 4), (6, 5), 1).square().sum())
    compiled = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    assert torch.allclose(compiled(table), gradient(table), atol=1e-5)


@pytest.mark.parametrize("method", ["timm", "dino"])
def test_a_compiled_resize_has_the_eager_gradient(method):
    rows = random_table((4, 4), 1).requires_grad_()

    def loss(rows):
        return resize_table(rows, (4, 4), (6, 3), 1, method).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_close(torch.autograd.grad(compiled(rows), rows), torch.autograd.grad(loss(rows), rows))

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from vitpe.data.augment import draw_crop_boxes
from vitpe.data.config import AugmentConfig
from vitpe.data.resize import crop_batch, resize_batch

shapes = st.tuples(st.integers(4, 400), st.integers(4, 400))


def resize_with_pillow(pixels, size, interpolation, box=None):
    return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling[interpolation.upper()], box=box))


@given(shapes, shapes, st.sampled_from(["bilinear", "bicubic", "lanczos", "hamming"]), st.integers(0, 99))
def test_a_batched_crop_matches_pillows(shape, size, interpolation, seed):
    rng = np.random.default_rng(seed)
    pixels = rng.uniform(80, 180, (2, 3, *shape)).astype(np.float32)
    boxes = draw_crop_boxes(np.array([shape] * 2), size, AugmentConfig(crop_scale=0.08), rng)
    crops = crop_batch(torch.from_numpy(pixels), torch.tensor(boxes).float(), size, interpolation)
    corners = (boxes[1].reshape(2, 2).cumsum(0).clip(0, 1) * shape[::-1]).flatten().tolist()
    expected = resize_with_pillow(pixels[1, 2], size, interpolation, corners)
    assert np.abs(crops[1, 2].numpy() - expected).max() < 0.05


@pytest.mark.parametrize("interpolation", ["nearest", "box", "hamming", "bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [(7, 9), (37, 53)])
def test_a_resized_batch_matches_pillows(interpolation, size):
    pixels = torch.rand(1, 1, 19, 23)
    expected = resize_with_pillow(pixels[0, 0].numpy(), size, interpolation)
    assert_close(resize_batch(pixels, size, interpolation)[0, 0], torch.tensor(expected), atol=1e-4, rtol=0)

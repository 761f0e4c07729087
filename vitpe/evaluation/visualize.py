"""The images in a sweep's report: attention maps, feature maps, and thumbnails of mistakes.

Each is returned as a data URI, so that the page needs no other file.
"""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from PIL import Image
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vitpe.data.eval_batches import EvalBatches, EvalTransform
from vitpe.data.split import Split
from vitpe.evaluation.inference import tokens_to_feature_map
from vitpe.evaluation.results import Row, SweepResults
from vitpe.evaluation.selection import choose_rows
from vitpe.evaluation.sweep import ScoredRow
from vitpe.models.vit import ViT
from vitpe.report.page import to_data_uri
from vitpe.sizes import Size
from vitpe.utils.hardware import to_device

_NUM_MAPPED_IMAGES = 3
_MAX_MAPPED_SIZES = 5
# Attention between every pair of tokens would not fit at a large size, and a sample gives nearly the same mean.
_MAX_QUERIES = 64
# A few patches take much of the attention whatever they show, and would leave all others dark.
_BRIGHTEST_QUANTILE = 0.98
_HEATMAP_OPACITY = 0.65

# These three are an image's longer side, in pixels.
_THUMBNAIL_SIDE = 128
_MAX_IMAGE_SIDE = 192
# JPEG's blocks would be plain to see in a tiny image that the page enlarges.
_MAX_TINY_SIDE = 64


class MapPanel(NamedTuple):
    """One image under one row of a sweep, as data URIs: what the model was shown, its attention, and its features."""

    row: Row
    image: str
    attention: str | None
    features: str


class PatchMaps(NamedTuple):
    """A model's attention and features for each patch of one image, on the CPU.

    Attributes:
        attention: `[rows, columns]`. None if timm was told not to use torch's fused kernel, where it is read.
        features: `[D, rows, columns]`, from the last layer.
    """

    attention: Tensor | None
    features: Tensor


def draw_maps(results: SweepResults, scored_rows: Sequence[ScoredRow], split: Split) -> dict[str, list[MapPanel]]:
    """Draw the attention and the features of a few images, at the native size and a few others.

    Args:
        results: The sweep.
        scored_rows: The native row, and then each of the others.
        split: The images that were scored.

    Returns:
        For each image's name, a panel for each size, smallest first.
    """
    native = scored_rows[0]
    shown_rows = [native, *_choose_other_rows(results, scored_rows)]
    sizes = [scored.row.size for scored in shown_rows]
    maps = {}
    for index, views in _read_images(split, _choose_images(split), native.model, sizes).items():
        patch_maps = [compute_patch_maps(scored.model, view) for scored, view in zip(shown_rows, views, strict=True)]
        native_features = patch_maps[0].features
        panels = []
        for scored, pixels, (attention, features) in zip(shown_rows, views, patch_maps, strict=True):
            panel = MapPanel(
                scored.row,
                image=_encode_image(pixels, "JPEG"),
                attention=None if attention is None else _encode_image(_overlay_attention(attention, pixels), "JPEG"),
                features=_encode_image(255 * _feature_colors(features, native_features), "PNG"),
            )
            panels.append(panel)
        maps[split.images.name(index)] = sorted(panels, key=lambda panel: math.prod(panel.row.size))
    return maps


def draw_thumbnails(split: Split, indices: list[int], native: ScoredRow) -> dict[int, str]:
    """Return thumbnails by image index, cropped as the native model saw them but with the detail of the files."""
    height, width = (max(round(_THUMBNAIL_SIDE * side / max(native.row.size)), 1) for side in native.row.size)
    images = _read_images(split, indices, native.model, [(height, width)])
    return {index: _encode_image(views[0], "JPEG") for index, views in images.items()}


@torch.no_grad()
def compute_patch_maps(model: ViT, pixels: Tensor) -> PatchMaps:
    """Run a model on one `[C, H, W]` image, and return its attention and its features for each patch.

    The attention is the last that is paid by the tokens that the head reads, averaged over the attention heads.
    """
    grid = model.grid_at(model.size)
    images = model.preprocessing.normalize(to_device(pixels[None], model.device))
    with _AttentionRecorder() as recorder:
        tokens = model.forward_features(images)
        # A head that pools by attention has the last attention layer.
        model.forward_head(tokens)
    features = tokens_to_feature_map(model, tokens, grid)[0].float().cpu()
    if recorder.last_inputs is None:
        return PatchMaps(None, features)

    queries, keys, bias = recorder.last_inputs
    if model.adapter.head_reads_prefix_only:
        query_rows = slice(1)
    else:
        query_rows = slice(None, None, 1 + queries.shape[2] // _MAX_QUERIES)
    logits = queries[:, :, query_rows] @ keys.mT * queries.shape[-1] ** -0.5
    if bias is not None:
        logits = logits + bias[..., query_rows, :]
    token_attention = logits.softmax(-1).mean((0, 1, 2))
    patch_attention = token_attention[-math.prod(grid) :].view(grid)
    return PatchMaps(patch_attention.float().cpu(), features)


class _AttentionRecorder(TorchFunctionMode):
    """A context that records the queries, keys and bias of the last call to `scaled_dot_product_attention`.

    Every architecture's attention ends in that function, with its rotations and biases applied.
    """

    last_inputs: tuple[Tensor, Tensor, Tensor | None] | None = None

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            bias = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            self.last_inputs = (args[0], args[1], bias)
        return function(*args, **kwargs)


def _choose_other_rows(results: SweepResults, scored_rows: Sequence[ScoredRow]) -> list[ScoredRow]:
    """Return the first source's chosen row at a few sizes other than the native one, spread evenly over the sweep."""
    chosen = choose_rows(results, results.native.source)
    candidates = [
        scored
        for size, row in chosen.items()
        for scored in scored_rows
        # With `rescale`, the model sees the native size again.
        if scored.row is row and size != results.native.size and row.method != "rescale"
    ]
    num_rows = min(len(candidates), _MAX_MAPPED_SIZES - 1)
    indices = np.unique(np.linspace(0, len(candidates) - 1, num_rows).round().astype(int))
    return [candidates[index] for index in indices]


def _choose_images(split: Split) -> list[int]:
    """Return a few images, of different classes if there are enough, and the same in every report on this split."""
    _, first_of_each_class = np.unique(split.strata(), return_index=True)
    candidates = first_of_each_class if len(first_of_each_class) >= _NUM_MAPPED_IMAGES else np.arange(len(split))
    chosen = np.random.default_rng(0).permutation(candidates)[:_NUM_MAPPED_IMAGES]
    return np.sort(chosen).tolist()


def _read_images(split: Split, indices: list[int], model: ViT, sizes: list[Size]) -> dict[int, list[Tensor]]:
    """Return each image at every size, with the model's preprocessing. Any that can no longer be read is left out."""
    if not indices:
        return {}
    transforms = [EvalTransform(size, model.preprocessing) for size in sizes]
    batch = EvalBatches(split, transforms, 1)[np.array(indices)]
    return {index: [view[position] for view in batch.views] for position, index in enumerate(batch.indices.tolist())}


def _overlay_attention(attention: Tensor, pixels: Tensor) -> Tensor:
    """Return a heat map of the attention over the image in grey. Its scale starts at zero, so even looks even."""
    strength = (attention / attention.quantile(_BRIGHTEST_QUANTILE).clamp_min(1e-12)).clamp(0, 1)
    colors = colormaps["inferno"](strength.numpy())[..., :3]
    heatmap = torch.from_numpy(colors).permute(2, 0, 1).float()
    heatmap = F.interpolate(heatmap[None], pixels.shape[1:])[0]
    return _HEATMAP_OPACITY * 255 * heatmap + (1 - _HEATMAP_OPACITY) * pixels.float().mean(0)


def _feature_colors(features: Tensor, native_features: Tensor) -> Tensor:
    """Return `[3, rows, columns]` colours from 0 to 1, for `[D, rows, columns]` features.

    The colours are the three principal components of the native size's features, so that they compare across sizes.
    """
    patches = F.normalize(features.flatten(1).T)
    native_patches = F.normalize(native_features.flatten(1).T)
    native_patches = native_patches - native_patches.mean(0)
    components = torch.linalg.svd(native_patches, full_matrices=False).Vh[:3]
    native_std = (native_patches @ components.T).square().mean(0).sqrt()

    # Each map is centred on its own mean: a shift that all its patches share would tint the whole picture.
    projections = (patches - patches.mean(0)) @ components.T
    colors = (1.5 * projections / native_std.clamp_min(1e-3)).sigmoid()
    # A grid of one or two patches has fewer than three components.
    colors = F.pad(colors, (0, 3 - len(components)), value=0.5)
    return colors.T.unflatten(1, features.shape[1:])


def _encode_image(pixels: Tensor, image_format: str) -> str:
    """Return a data URI for `[C, H, W]` values up to 255. Any number of channels but three is shown as their mean."""
    if len(pixels) != 3:
        pixels = pixels.float().mean(0).expand(3, -1, -1)
    image = Image.fromarray(pixels.byte().permute(1, 2, 0).numpy())
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    if max(image.size) <= _MAX_TINY_SIDE:
        image_format = "PNG"
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=85)
    return to_data_uri(buffer.getvalue(), f"image/{image_format.lower()}")

"""Statistics of a position embedding: similarity between positions, spectra, unusual rows, and scale.

`cells` is always the table without its prefix rows, as `[*grid, D]`.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vitpe.models.vit import ViT
from vitpe.sizes import Size

_FFT_CHANNELS_PER_CHUNK = 64
_RMS_ROWS_PER_CHUNK = 4096
# This fraction of each axis's frequencies counts as low.
_LOW_FREQUENCY_FRACTION = 0.25

_OUTLIER_DEVIATIONS = 5
# Converts a median absolute deviation to a normal distribution's standard deviation.
_MAD_TO_STD = 1.4826
_MIN_UNCHANGED_COSINE = 0.99

_NUM_NOISE_IMAGES = 16
_MAX_NOISE_SIDE = 224
# Photographs have about this brightness and contrast, and their channels vary mostly together.
_PHOTO_BRIGHTNESS = 0.45
_PHOTO_CONTRAST = 0.25
_PHOTO_COLOR_VARIATION = 0.3
# Their amplitude falls as this power of the frequency.
_PHOTO_SPECTRUM_EXPONENT = 1.2


# Cosine similarity between positions.


def neighbor_similarity(cells: Tensor) -> float | None:
    """Return the mean cosine of rows that are one step apart, or None for a table of one row."""
    cosines = torch.cat([axis_cosines.flatten() for axis_cosines in _neighbor_cosines(cells)])
    return cosines.mean().item() if len(cosines) else None


def neighbor_similarity_by_position(cells: Tensor) -> Tensor:
    """Return each row's mean cosine with the rows next to it, as `[*grid]`."""
    total = torch.zeros(cells.shape[:-1])
    count = torch.zeros(cells.shape[:-1])
    for axis, cosines in enumerate(_neighbor_cosines(cells)):
        # Each pair counts for its first row and for its second.
        for start in (0, 1):
            total.narrow(axis, start, cosines.shape[axis]).add_(cosines)
            count.narrow(axis, start, cosines.shape[axis]).add_(1)
    return total / count.clamp_min(1)


def _neighbor_cosines(cells: Tensor) -> list[Tensor]:
    """Return, for each axis, the cosine of every row with the next one along it."""
    unit_rows = F.normalize(cells, dim=-1)
    return [
        (unit_rows.narrow(axis, 0, side - 1) * unit_rows.narrow(axis, 1, side - 1)).sum(-1)
        for axis, side in enumerate(cells.shape[:-1])
    ]


def mean_similarity(cells: Tensor) -> float | None:
    """Return the mean cosine over all pairs of different rows, which is the baseline for the neighbours' cosine."""
    unit_rows = F.normalize(cells.flatten(0, -2).double(), dim=-1)
    num_pairs = len(unit_rows) * (len(unit_rows) - 1)
    if not num_pairs:
        return None
    cosine_sum = unit_rows.sum(0).square().sum() - unit_rows.square().sum()
    return (cosine_sum / num_pairs).item()


def similarity_by_distance(cells: Tensor) -> list[float]:
    """Return the mean cosine of the pairs of rows whose distance rounds up to 0, 1, 2 and so on."""
    grid = cells.shape[:-1]
    padded_grid = [2 * side - 1 for side in grid]
    axis_offsets = [torch.fft.fftfreq(side, 1 / side).round() for side in padded_grid]
    offsets = torch.stack(torch.meshgrid(*axis_offsets, indexing="ij"))
    distances = offsets.square().sum(0).double().sqrt().ceil().long().flatten()

    cosine_sums = _autocorrelation(F.normalize(cells, dim=-1).double(), padded_grid)
    pair_counts = _autocorrelation(torch.ones(*grid, 1).double(), padded_grid)
    return (distances.bincount(cosine_sums) / distances.bincount(pair_counts)).tolist()


def _autocorrelation(cells: Tensor, padded_grid: list[int]) -> Tensor:
    """Sum the dot products of the pairs of rows at each offset, without the square matrix of all pairs."""
    axes = tuple(range(cells.ndim - 1))
    chunks = cells.split(_FFT_CHANNELS_PER_CHUNK, -1)
    power = sum(torch.fft.rfftn(chunk, padded_grid, axes).abs().square().sum(-1) for chunk in chunks)
    return torch.fft.irfftn(power, padded_grid).flatten()


def similarity_maps(cells: Tensor, max_anchors: int) -> tuple[list[list[int]], Tensor]:
    """Compute the cosine of evenly spaced anchor rows, at most `max_anchors` along each axis, with every row.

    Returns:
        The anchors' indices along each axis, and the cosines as `[*anchors, *grid]`.
    """
    unit_rows = F.normalize(cells, dim=-1)
    anchor_indices = [list(range(0, side, math.ceil(side / max_anchors))) for side in cells.shape[:-1]]
    anchors = unit_rows
    for axis, indices in enumerate(anchor_indices):
        anchors = anchors.index_select(axis, torch.tensor(indices))
    return anchor_indices, torch.tensordot(anchors, unit_rows.movedim(-1, 0), dims=1)


def center_similarity_map(cells: Tensor) -> Tensor:
    """Return the cosine of the central row with every row, as `[*grid]`."""
    unit_rows = F.normalize(cells, dim=-1)
    center = tuple(side // 2 for side in cells.shape[:-1])
    return unit_rows @ unit_rows[center]


# How the variance is spread over directions, and over frequencies.


@dataclass
class PrincipalComponents:
    """A table's principal components, strongest first.

    Attributes:
        mean: The `[D]` mean row.
        directions: `[num_components, D]` unit vectors.
        variance_explained: Each component's fraction of the variance. They sum to one, or are all zero.
    """

    mean: Tensor
    directions: Tensor
    variance_explained: Tensor

    @property
    def effective_rank(self) -> float:
        """The exponential of the entropy of `variance_explained`: k for k equal components, 0 for a constant table."""
        if not self.variance_explained.any():
            return 0.0
        return torch.special.entr(self.variance_explained).sum().exp().item()

    def num_components_for(self, fraction: float) -> int:
        """Return how many leading components explain that fraction of the variance."""
        if not self.variance_explained.any():
            return 0
        return int((self.variance_explained.cumsum(0) < fraction - 1e-6).sum()) + 1

    def project(self, cells: Tensor, num_components: int) -> Tensor:
        """Project each row onto the leading components, as `[num_components, *grid]`."""
        return ((cells - self.mean) @ self.directions[:num_components].T).movedim(-1, 0)


def principal_components(cells: Tensor) -> PrincipalComponents:
    """Compute the principal components of a table's rows."""
    rows = cells.flatten(0, -2).double()
    mean = rows.mean(0)
    _, singular_values, directions = torch.linalg.svd(rows - mean, full_matrices=False)
    variances = singular_values.square()
    total_variance = variances.sum().clamp_min(torch.finfo(variances.dtype).tiny)
    return PrincipalComponents(mean.float(), directions.float(), variances / total_variance)


def low_frequency_share(cells: Tensor) -> tuple[float, float]:
    """Measure how much of the variance is in the lowest quarter of each axis's cosine frequencies.

    Returns:
        That fraction for the table, and for white noise on the same grid.
    """
    centered = cells.double() - cells.double().flatten(0, -2).mean(0)
    coefficients = centered
    for axis, side in enumerate(cells.shape[:-1]):
        coefficients = (coefficients.movedim(axis, -1) @ _low_frequency_basis(side).T).movedim(-1, axis)
    total_power = centered.square().sum().item()
    share = coefficients.square().sum().item() / total_power if total_power else 0.0

    # Noise is spread evenly over all frequencies but the constant one, which centring removes.
    num_low_frequencies = math.prod(coefficients.shape[:-1])
    num_frequencies = math.prod(cells.shape[:-1])
    return share, (num_low_frequencies - 1) / max(num_frequencies - 1, 1)


def _low_frequency_basis(side: int) -> Tensor:
    """Return the first orthonormal rows of the cosine transform, which unlike Fourier's sees no jump at the edges."""
    num_frequencies = min(max(math.ceil(side * _LOW_FREQUENCY_FRACTION), 2), side)
    basis = (torch.arange(num_frequencies)[:, None] * (torch.arange(side).double() + 0.5) * math.pi / side).cos()
    return basis / basis.norm(dim=1, keepdim=True)


# Rows that stand apart, and rows that training hardly touched. Each function returns a `[*grid]` mask.


def outlying_rows(cells: Tensor) -> Tensor:
    """Mark the rows whose norm is far from the median, both in robust standard deviations and by a quarter of it."""
    norms = cells.norm(dim=-1)
    deviations = (norms - norms.median()).abs()
    threshold = torch.maximum(_OUTLIER_DEVIATIONS * _MAD_TO_STD * deviations.median(), norms.median() / 4)
    return deviations > threshold


def rows_like_noise(cells: Tensor, init_std: float) -> Tensor:
    """Mark the rows that could still be a draw from N(0, init_std), which weight decay may have shrunk.

    Such a row is no longer than it began, and no more like its neighbours or the table's mean than chance makes it.
    """
    # The standard deviation of the cosine between two random rows.
    chance_std = cells.shape[-1] ** -0.5
    is_short = cells.square().mean(-1).sqrt() <= init_std * (1 + 3 * chance_std)
    sum_of_others = cells.flatten(0, -2).sum(0) - cells
    unlike_mean = F.cosine_similarity(cells, sum_of_others, dim=-1).abs() < 4 * chance_std
    unlike_neighbors = neighbor_similarity_by_position(cells).abs() < 3 * chance_std
    return is_short & unlike_mean & unlike_neighbors


def unchanged_rows(cells: Tensor, initial_cells: Tensor) -> Tensor:
    """Mark the rows that still point in their initial direction, for a table whose initial values are known."""
    return F.cosine_similarity(cells, initial_cells, dim=-1) > _MIN_UNCHANGED_COSINE


# The scale of a table, and of the embeddings that it is added to.


def root_mean_square(values: Tensor) -> float:
    """Return the root mean square of a tensor of any floating-point dtype."""
    # In chunks, since token embeddings can be hundreds of megabytes of half precision.
    sum_of_squares = sum(chunk.float().square().sum().item() for chunk in values.split(_RMS_ROWS_PER_CHUNK))
    return (sum_of_squares / max(values.numel(), 1)) ** 0.5


@torch.no_grad()
def patch_embedding_rms(model: ViT) -> float:
    """Estimate the root mean square of a model's patch embeddings without data, from noise that is like photographs."""
    height = _noise_side(model.size[0], model.patch[0])
    width = _noise_side(model.size[1], model.patch[1])
    pixels = _photo_like_noise(model.channels, (height, width))
    # A copy, since a hybrid's stem in training mode would take the noise into its batch statistics.
    adapter = model.shallow_copy().eval().adapter
    images = model.preprocessing.normalize(pixels.to(model.device))
    embeddings = adapter.embed_patches(images, model.grid_at((height, width)))
    return embeddings.float().square().mean().sqrt().item()


def _noise_side(native_side: int, patch_side: int) -> int:
    """Limit a side to the whole patches that fit in `_MAX_NOISE_SIDE`, but to no fewer than one."""
    max_patches = max(_MAX_NOISE_SIDE // patch_side, 1)
    return min(native_side, max_patches * patch_side)


def _photo_like_noise(num_channels: int, size: Size) -> Tensor:
    """Return a seeded NCHW batch, from 0 to 255, with the spectrum, brightness and contrast of photographs."""
    height, width = size
    generator = torch.Generator().manual_seed(0)
    # The first plane is shared by all channels, and each channel has one more.
    white_noise = torch.randn(_NUM_NOISE_IMAGES, 1 + num_channels, height, width, generator=generator)
    frequencies = torch.fft.fftfreq(height)[:, None].hypot(torch.fft.rfftfreq(width)).clamp_min(1 / max(size))
    pink_noise = torch.fft.irfft2(torch.fft.rfft2(white_noise) / frequencies**_PHOTO_SPECTRUM_EXPONENT, size)
    pixels = pink_noise[:, :1] + _PHOTO_COLOR_VARIATION * pink_noise[:, 1:]
    return 255 * (_PHOTO_BRIGHTNESS + _PHOTO_CONTRAST * pixels / pixels.std()).clamp(0, 1)

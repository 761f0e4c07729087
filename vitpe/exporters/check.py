"""Checking an export from the image file to the answer, by running the code of its model card."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tifffile
import torch
from PIL import ExifTags, Image

from vitpe.data.loading.views import EvalTransform, read_view
from vitpe.data.split import Split
from vitpe.data.transforms.resize import resize_batch
from vitpe.errors import UserError, import_extra
from vitpe.evaluation.inference import require_finite
from vitpe.exporters.card import prediction_code
from vitpe.exporters.formats import TIMM, TRANSFORMERS, Format
from vitpe.models.vit import ViT

# Rounding, and a layer norm's epsilon that timm cannot store, stay far below this.
_MAX_DISTANCE = 0.02
# onnxruntime's sigmoid is good to about 1e-7, however small its result.
_LEAST_SIGMOID = 1e-4
_LEAST_SOFTMAX = 1e-20
_QUARTER_TURN = 6


@torch.no_grad()
def check_export(model: ViT, kind: Format, export: Path, source: str) -> float:
    """Refuse an export that answers otherwise than the model. Return the difference, over the largest output."""
    with TemporaryDirectory() as folder:
        files = _write_images(model, Path(folder))
        pixels = read_view(Split.of_files("images", "", files), EvalTransform(model.size, model.preprocessing))
        outputs = require_finite(model(model.preprocessing.normalize(pixels)), source, model.size)
        program: dict[str, Any] = {}
        with _quiet(kind):
            exec(prediction_code(model, kind, export, str(export)), program)
            theirs = torch.from_numpy(np.stack([program["predict"](file) for file in files]))
    ours = model.probabilities(outputs)
    differences = theirs - ours
    if model.classes:
        # A difference of logarithms is one of logits, which a small probability would hide.
        least = _LEAST_SIGMOID if model.spec.uses_sigmoid else _LEAST_SOFTMAX
        differences = theirs.clamp_min(least).log() - ours.clamp_min(least).log()
    distance = (differences.abs().max() / outputs.abs().max().clamp_min(1e-2)).item()
    if not distance < _MAX_DISTANCE:
        eps = model.spec.norm_eps
        cause = f" timm cannot store its layer norms' epsilon, {eps:g}." if kind is TIMM and eps else ""
        raise UserError(
            f"In {kind.runner}, the outputs of this {model.spec.name} differ from vitpe's by {distance:.0e} of the "
            f"largest, so nothing was written.{cause} Try another --format."
        )
    names = [program["classes"][index] for index in range(model.num_classes)]
    if names not in (list(model.classes), [model.spec.descriptions.get(name, name) for name in model.classes]):
        raise UserError(f"In {kind.runner}, this model's classes have other names, so nothing was written.")
    return distance


def _write_images(model: ViT, folder: Path) -> list[str]:
    """Write files of the kinds that the model takes, in shapes that need resizing and cropping."""
    preprocessing = model.preprocessing
    height, width = model.size
    coarse = torch.rand(1, preprocessing.channels + 3, 6, 6, generator=torch.Generator().manual_seed(0))
    shades = resize_batch(coarse, (height * 5 // 4 + 1, width * 7 // 4), "bilinear")[0].permute(1, 2, 0).numpy()
    pixels = (255 * shades).astype(np.uint8)
    if preprocessing.channels in (1, 3):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = _QUARTER_TURN
        Image.fromarray(pixels[..., :3]).save(folder / "turned.jpg", exif=exif)
        Image.fromarray(pixels[..., :4]).save(folder / "transparent.png")
    if preprocessing.value_range or preprocessing.channels not in (1, 3):
        black, white = preprocessing.value_range or (0, 1)
        bands = black + shades[..., : preprocessing.channels].squeeze() * np.float32(white - black)
        layout: Any = "contig" if preprocessing.channels > 1 else None
        tifffile.imwrite(folder / "bands.tif", bands, photometric="minisblack", planarconfig=layout)
    return sorted(str(path) for path in folder.iterdir())


@contextmanager
def _quiet(kind: Format) -> Iterator[None]:
    """Keep transformers' progress bars and advice out of the command's output."""
    if kind is not TRANSFORMERS:
        yield
        return
    logging = import_extra("transformers", "transformers").logging
    verbosity = logging.get_verbosity()
    had_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()

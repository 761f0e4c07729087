"""Verify an export from the image file to the probabilities, by running the code of its model card."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tifffile
import torch
from PIL import ExifTags, Image
from torch import Tensor

from vitpe.data.eval_batches import EvalTransform, read_all_images
from vitpe.data.resize import resize_batch
from vitpe.data.split import Split
from vitpe.errors import UserError, import_extra
from vitpe.evaluation.inference import require_finite
from vitpe.exporters.card import render_prediction_code
from vitpe.exporters.formats import TIMM, TRANSFORMERS, ExportFormat
from vitpe.models.vit import ViT

# Rounding, and a layer norm's epsilon that timm cannot store, stay far below this.
_MAX_DIFFERENCE = 0.02
# Differences are divided by the largest output, or by this if all outputs are near zero.
_MIN_OUTPUT_SCALE = 1e-2
# onnxruntime's sigmoid is accurate to about 1e-7, however small its result.
_MIN_SIGMOID_PROBABILITY = 1e-4
_MIN_SOFTMAX_PROBABILITY = 1e-20
_EXIF_ROTATE_90 = 6


@torch.no_grad()
def verify_export(model: ViT, export_format: ExportFormat, export_dir: Path, source: str) -> float:
    """Run an export and the model on a few image files, and compare their outputs and class names.

    Args:
        model: The model that was exported.
        export_format: The format that it was written in.
        export_dir: Where the export's files are.
        source: The model's name in error messages.

    Returns:
        The largest difference in a log-probability or a feature, relative to the model's largest output.

    Raises:
        UserError: If the outputs or the class names differ.
    """
    with TemporaryDirectory() as image_dir:
        files = _write_sample_images(model, Path(image_dir))
        pixels = read_all_images(Split.from_files("images", "", files), EvalTransform(model.size, model.preprocessing))
        model_outputs = require_finite(model(model.preprocessing.normalize(pixels)), source, model.size)

        code = render_prediction_code(model, export_format, export_dir, load_from=str(export_dir))
        namespace: dict[str, Any] = {}
        with _quiet_transformers() if export_format is TRANSFORMERS else nullcontext():
            exec(code, namespace)
            predictions = [namespace["predict"](file) for file in files]

    difference = _relative_difference(model, model_outputs, torch.from_numpy(np.stack(predictions)))
    if not difference < _MAX_DIFFERENCE:  # NaN fails too.
        cause = ""
        if export_format is TIMM and model.spec.norm_eps:
            cause = f" timm cannot store its layer norms' epsilon, {model.spec.norm_eps:g}."
        raise UserError(
            f"In {export_format.runtime}, the outputs of this {model.spec.name} differ from vitpe's by "
            f"{difference:.0e} of the largest, so nothing was written.{cause} Try another --format."
        )

    # transformers labels a class with its description, if it has one.
    descriptions = [model.spec.descriptions.get(name, name) for name in model.classes]
    exported_names = [namespace["classes"][index] for index in range(model.num_classes)]
    if exported_names not in (list(model.classes), descriptions):
        raise UserError(f"In {export_format.runtime}, this model's classes have other names, so nothing was written.")
    return difference


def _relative_difference(model: ViT, model_outputs: Tensor, predictions: Tensor) -> float:
    """Compare the model's logits or features with the export's probabilities or features, both `[N, outputs]`."""
    expected = model.probabilities(model_outputs)
    if model.classes:
        # A difference of log-probabilities is one of logits, which a small probability would hide.
        min_probability = _MIN_SIGMOID_PROBABILITY if model.spec.uses_sigmoid else _MIN_SOFTMAX_PROBABILITY
        predictions = predictions.clamp_min(min_probability).log()
        expected = expected.clamp_min(min_probability).log()
    scale = model_outputs.abs().max().clamp_min(_MIN_OUTPUT_SCALE)
    return ((predictions - expected).abs().max() / scale).item()


def _write_sample_images(model: ViT, folder: Path) -> list[str]:
    """Write image files of the kinds that the model takes, in a shape that needs resizing and cropping."""
    preprocessing = model.preprocessing
    channels = preprocessing.channels
    height, width = model.size
    image_size = (height * 5 // 4 + 1, width * 7 // 4)
    # Smooth noise from 0 to 1. With three spare channels, even a grey model has enough for an RGBA file.
    noise = torch.rand(1, channels + 3, 6, 6, generator=torch.Generator().manual_seed(0))
    values = resize_batch(noise, image_size, "bilinear")[0].permute(1, 2, 0).numpy()

    is_gray_or_rgb = channels in (1, 3)
    if is_gray_or_rgb:
        pixels = (255 * values).astype(np.uint8)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = _EXIF_ROTATE_90
        Image.fromarray(pixels[..., :3]).save(folder / "rotated.jpg", exif=exif)
        Image.fromarray(pixels[..., :4]).save(folder / "rgba.png")
    if preprocessing.value_range or not is_gray_or_rgb:
        black, white = preprocessing.value_range or (0, 1)
        float_pixels = black + values[..., :channels].squeeze() * np.float32(white - black)
        planar_config: Any = "contig" if channels > 1 else None
        tifffile.imwrite(folder / "float.tif", float_pixels, photometric="minisblack", planarconfig=planar_config)
    return sorted(str(path) for path in folder.iterdir())


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Keep transformers' progress bars and advice out of the command's output."""
    transformers_logging = import_extra("transformers", "transformers").logging
    verbosity = transformers_logging.get_verbosity()
    had_progress_bars = transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if had_progress_bars:
            transformers_logging.enable_progress_bar()

"""`vitpe.export` and `vitpe.to_timm`: resize a model, and hand it to stock timm, ONNX or transformers."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from vitpe.checkpoints.load import ModelLike, from_timm, open_source, read_source
from vitpe.checkpoints.native import scores_from_results, scores_from_text
from vitpe.checkpoints.pos_embed import TABLE_FILE, write_table
from vitpe.checkpoints.timm_model import unwrap_model
from vitpe.choices import check_methods
from vitpe.errors import UserError
from vitpe.evaluation.auto import ResizePlanner, calibration_sample, read_calibration_images
from vitpe.evaluation.evaluate import evaluate
from vitpe.evaluation.results import NATIVE_COST_METHODS
from vitpe.evaluation.seen_images import record_as_learned
from vitpe.exporters.card import write_card
from vitpe.exporters.formats import MODEL_FILES, TIMM, ExportFormat, get_format
from vitpe.exporters.timm import build_timm_model, check_timm_support
from vitpe.exporters.verification import verify_export
from vitpe.models.resize import ResizeSpec, plan_resize, plan_span_resize, resize_model
from vitpe.models.vit import ViT
from vitpe.sizes import SizeLike, format_size, parse_size
from vitpe.utils.atomic import atomic_dir
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.hardware import Hardware, choose_hardware
from vitpe.utils.run_folder import ADAPT_STATE, lock_dir, lock_file_for_writing
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Export:
    """The folder or file that `export` wrote. It can be used wherever a path can.

    Attributes:
        difference: How far the written model's outputs are from vitpe's, as a share of the largest. None for a table.
        classifies: Whether it is a model with a classifier.
        takes_rgb: Whether its images are 8-bit RGB, as transformers' pipeline makes them.
    """

    path: Path
    difference: float | None = None
    classifies: bool = False
    takes_rgb: bool = False

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


@restore_global_state()
def export(
    model: ModelLike,
    out: str | os.PathLike[str],
    format: str = "timm",
    *,
    size: SizeLike | None = None,
    method: str | None = None,
    span: SizeLike | None = None,
    temperature: float | None = None,
    calibration: Any = None,
    table_only: bool = False,
    with_preprocessing: bool = False,
    score_on: Any = None,
    preprocessing: Settings | None = None,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Export:
    """Write a model and its model card for timm, ONNX or transformers, and verify its outputs in that library.

    Args:
        model: A model, which is left unchanged, or a SOURCE.
        out: The folder to write. One that holds an export already is refused.
        format: timm, onnx or transformers.
        size: The size that the table is baked in for. By default, the model's native size.
        method: A resampling convention, auto or patch. By default, auto, or with `table_only` the model's convention.
        span: The grid to which the table is resampled before it is cropped, as `evaluate` reports it for auto.
        temperature: A factor on the attention logits, as `evaluate` reports it for auto.
        calibration: A folder, a name or a `Dataset` of images, on which auto chooses its settings.
        table_only: Write only the table and its grid, for `load_table`.
        with_preprocessing: For ONNX, write a graph that takes a decoded image of any size, and gives probabilities.
        score_on: Labelled data, as for `evaluate`, on which to score the exported model for its card.
        preprocessing: Changes to the preprocessing that is recorded, such as `{"crop_pct": 1.0}`.
        native_size: As for `evaluate`, like `architecture`, `device` and `precision`.
    """
    export_format = get_format(format, with_preprocessing)
    if table_only and (export_format is not TIMM or score_on is not None):
        raise UserError(
            "A table alone has one format, and no score. Leave out --table_only, or --format and --score_on."
        )
    _check_resize_options(method, span, temperature, calibrates=calibration is not None, table_only=table_only)

    with _lock_output(out, table_only) as out_path:
        # Load the model, and the images on which auto calibrates.
        hardware = choose_hardware(device, precision)
        images = read_calibration_images(calibration)
        source = open_source(model, architecture, preprocessing, native_size, allow_unpooled=not images)
        logger.info(source.report())
        original = source.model
        if images:
            hardware = hardware.with_auto_precision(original)
            logger.info(f"Calibrating on {hardware.description}.")
            original = original.to(hardware.device)

        # Resize it.
        if span is not None or temperature is not None:
            resize = _plan_explicit_resize(original, size, method, span, temperature)
        else:
            default_method = original.spec.method if table_only else "auto"
            resize = ResizePlanner(original, hardware, images).plan_new_size(size, method or default_method)
        resized = resize_model(original, resize).cpu()
        logger.info(f"Size {format_size(resize.size)}: {resize}.")
        if table_only:
            write_table(resized, out_path)
            return Export(out_path)
        export_format.check_support(resized)

        # Record what was done to it, and its score.
        known_scores = _known_scores(original)
        origin_notes = _describe_resize(original, resize, known_scores)
        score = known_scores.get(resize)
        if images:
            record_as_learned(resized, calibration_sample(images))
            # A score that was measured earlier may have included the calibration images.
            score = None
        if score_on is not None:
            score = _measure_score(resized, score_on, device, precision)
        history = resized.provenance.history | {"moved": resize.settings(resized)}
        resized.provenance = dataclasses.replace(
            resized.provenance, history=history, scores=scores_from_text(resized, score)
        )

        # Write it, verify it, and add its model card.
        difference = write_export(resized, export_format, out_path, source.name, origin_notes)
        takes_rgb = resized.channels == 3 and resized.preprocessing.value_range is None
        return Export(out_path, difference, classifies=bool(resized.classes), takes_rgb=takes_rgb)


def to_timm(model: ModelLike, size: SizeLike | None = None, method: str | None = None) -> torch.nn.Module:
    """Return a plain timm model with the table baked in. It shares no weights with `model`.

    Args:
        model: A vitpe model or a timm model, whose device and dtype the result has, or a SOURCE.
        size: 48, "32x48" or (32, 48). By default, the model's native size.
        method: A resampling convention, "auto" or "patch". By default, "auto".
    """
    with torch.random.fork_rng(devices=[]):
        original = _as_vit(unwrap_model(model))
        planner = ResizePlanner(original, Hardware(original.device, torch.float32))
        resized = resize_model(original, planner.plan_new_size(size, method))
        check_timm_support(resized)
        return build_timm_model(resized)


def write_export(
    model: ViT,
    export_format: ExportFormat,
    folder: Path,
    source: str,
    origin_notes: Sequence[str],
    replace: bool = False,
) -> float:
    """Write a model and its card. Nothing reaches `folder` unless the written model passes verification.

    Args:
        model: The model, already resized. The caller has checked that the format supports it.
        export_format: The format to write.
        folder: The export's folder, which the caller has locked.
        source: The name of the SOURCE that the model came from.
        origin_notes: Sentences for the card, which say what was done to the source.
        replace: Overwrite the files of an earlier export.

    Returns:
        The largest difference between the export's outputs and the model's, relative to the largest output.
    """
    with torch.no_grad(), atomic_dir(folder, export_format.files[0], replace) as staging_dir:
        export_format.write(model, staging_dir)
        difference = verify_export(model, export_format, staging_dir, source)
        write_card(model, export_format, folder, staging_dir, source=source, origin_notes=origin_notes)
    return difference


def _as_vit(model: ModelLike) -> ViT:
    if isinstance(model, ViT):
        return model
    if isinstance(model, torch.nn.Module):
        return from_timm(model)
    source = read_source(model)
    source.require_same_outputs()
    return source.model


def _check_resize_options(
    method: str | None, span: SizeLike | None, temperature: float | None, *, calibrates: bool, table_only: bool
) -> None:
    """Refuse an unknown method, and resizing options that contradict each other."""
    if method:
        check_methods([method])
    is_explicit = span is not None or temperature is not None
    calibration_is_unused = calibrates and method not in (None, "auto")
    settings_are_unused = is_explicit and method in ("crop", *NATIVE_COST_METHODS)
    if calibration_is_unused or settings_are_unused:
        raise UserError(f"--span, --temperature and --calibration do not apply to {method}. Leave --method out.")
    changes_other_weights = method in ("auto", "patch") or temperature is not None or calibrates
    if table_only and changes_other_weights:
        raise UserError("auto and patch change more than the table. Leave out --table_only, or use another method.")


def _lock_output(out: str | os.PathLike[str], table_only: bool) -> AbstractContextManager[Path]:
    """Return a context manager that locks the export's folder, or the table's file, and yields its path."""
    if not table_only:
        return lock_dir(out, (*MODEL_FILES, ADAPT_STATE))
    table_path = Path(out)
    if table_path.suffix != ".safetensors":
        table_path = table_path / TABLE_FILE
    return lock_file_for_writing(table_path.expanduser())


def _plan_explicit_resize(
    model: ViT, size: SizeLike | None, method: str | None, span: SizeLike | None, temperature: float | None
) -> ResizeSpec:
    """Plan a resize from the user's span and temperature. Either may be missing."""
    new_size = model.size if size is None else parse_size(size)
    span_grid = model.grid_at(new_size) if span is None else parse_size(span)
    if temperature is None:
        temperature = 1.0
    interpolation = None if method == "auto" else method
    return plan_span_resize(model, new_size, span_grid, temperature, interpolation)


def _known_scores(model: ViT) -> dict[ResizeSpec, str]:
    """Return the scores, as text, that these exact weights have earned, keyed by the resize that was scored."""
    if not model.provenance.scores:
        return {}
    checksum = model.checksum()
    return {
        plan_resize(model, score.size, score.method): score.text
        for score in model.provenance.scores
        if score.checksum == checksum and score.method != "rescale"
    }


def _describe_resize(model: ViT, resize: ResizeSpec, known_scores: dict[ResizeSpec, str]) -> list[str]:
    """Return the card's sentences about the resize and the score before it, or none if the model is unchanged."""
    identity = plan_resize(model, model.size, model.spec.method)
    if resize == identity:
        return []
    notes = [f"Resized from size {format_size(model.size)} to {format_size(resize.size)}, with no training: {resize}."]
    if identity in known_scores:
        notes.append(f"Before that, it scored {known_scores[identity]}.")
    return notes


def _measure_score(model: ViT, data: Any, device: str, precision: str) -> str:
    """Evaluate the model at its native size, and return the score as text for its card."""
    results = evaluate(model, data, sizes=[model.size], methods=[model.spec.method], device=device, precision=precision)
    scores = scores_from_results(dataclasses.asdict(results), model)
    if not scores:
        raise UserError(f"The images of {results.dataset} have no labels to score. Leave out --score_on.")
    for note in results.notes:
        logger.info(note)
    return scores[0].text

"""`vitpe.export` and `vitpe.to_timm`: ending in stock timm, ONNX or transformers."""

import logging
import os
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from vitpe.checkpoints.load import ModelLike, open_source
from vitpe.checkpoints.pos_embed import TABLE_FILE, write_table
from vitpe.checkpoints.scores import own_score, scores_in
from vitpe.choices import check_methods
from vitpe.errors import UserError
from vitpe.evaluation.auto import ResizePlanner, calibration_images, calibration_sample
from vitpe.evaluation.evaluate import evaluate
from vitpe.evaluation.results import NATIVE_COST_METHODS
from vitpe.evaluation.seen_images import record_as_learned
from vitpe.exporters.card import write_card
from vitpe.exporters.check import check_export
from vitpe.exporters.formats import MODEL_FILES, TIMM, Format, format_named
from vitpe.exporters.timm_writer import bake
from vitpe.models.resize import ResizeSpec, plan_resize, resize_model, sampled_resize
from vitpe.models.vit import ViT
from vitpe.sizes import SizeLike, format_size, parse_size
from vitpe.utils.atomic import atomic_dir
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.hardware import Hardware, choose_hardware
from vitpe.utils.run_folder import ADAPT_STATE, lock_dir, lock_file_for_writing
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)


def to_timm(model: ViT, size: SizeLike | None = None, method: str | None = None) -> torch.nn.Module:
    """A plain timm model with the table baked in. It shares nothing with `model`.

    Args:
        model: What `vitpe.load` gives.
        size: 48, "32x48" or (32, 48). By default, the model's own.
        method: A resampling convention, "auto" or "patch". By default, "auto".
    """
    if not isinstance(model, ViT):
        raise UserError(f"to_timm takes a model from vitpe.load(source), not a {type(model).__name__}.")
    return bake(
        resize_model(model, ResizePlanner(model, Hardware(model.device, torch.float32)).plan_new_size(size, method))
    )


@dataclass(frozen=True)
class Export:
    """What was written. It can stand wherever a path does.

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

    __str__ = __fspath__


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
    calibration: str | os.PathLike[str] | None = None,
    table_only: bool = False,
    with_preprocessing: bool = False,
    score_on: Any = None,
    preprocessing: Settings | None = None,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Export:
    """Write a folder with a model card, for a library that knows nothing of vitpe, and check it in that library.

    Args:
        model: A model, which is left as it was, or a SOURCE.
        out: The folder. One that holds an export already is refused.
        format: timm, onnx or transformers.
        size: The size that the table is baked in for. By default, the model's own.
        method: A resampling convention, auto or patch. By default, auto, or with `table_only` the model's convention.
        span: With `temperature`, the settings that `evaluate` reports for auto.
        calibration: Images on which auto chooses its settings.
        table_only: Write only the table and its grid, for `load_table`.
        with_preprocessing: For ONNX, write a graph that takes a decoded image of any size, and gives probabilities.
        score_on: Labelled data, as for `evaluate`, on which to score the exported model for its card.
        preprocessing: Changes to the preprocessing that is recorded, such as `{"crop_pct": 1.0}`.
        native_size: As for `evaluate`, like `architecture`, `device` and `precision`.
    """
    kind = format_named(format, with_preprocessing)
    if table_only and (kind is not TIMM or score_on is not None):
        raise UserError(
            "A table alone has one format, and no score. Leave out --table-only, or --format and --score_on."
        )
    check_methods([method] if method else [])
    stated = span is not None or temperature is not None
    if (calibration and method not in (None, "auto")) or (stated and method in ("crop", *NATIVE_COST_METHODS)):
        raise UserError(f"--span, --temperature and --calibration do not apply to {method}. Leave --method out.")
    if table_only and (method in ("auto", "patch") or temperature is not None or calibration):
        raise UserError("auto and patch change more than the table. Leave out --table-only, or use another method.")
    if not table_only:
        claim = lock_dir(out, (*MODEL_FILES, ADAPT_STATE))
    elif Path(out).suffix == ".safetensors":
        claim = lock_file_for_writing(Path(out).expanduser())
    else:
        claim = lock_file_for_writing(Path(out, TABLE_FILE).expanduser())
    with claim as target:
        hardware = choose_hardware(device, precision)
        images = calibration_images(None if calibration is None else os.fspath(calibration))
        loaded = open_source(model, architecture, preprocessing, native_size)
        logger.info(loaded.report())
        if images:
            hardware = hardware.suited_to(loaded.model)
            logger.info(f"Calibrating on {hardware.explained}.")

        native = loaded.model.to(hardware.device) if images else loaded.model
        if stated:
            wanted = native.spec.size if size is None else parse_size(size)
            grid = native.grid_at(wanted) if span is None else parse_size(span)
            kernel = None if method == "auto" else method
            move = sampled_resize(native, wanted, grid, 1.0 if temperature is None else temperature, kernel)
        else:
            default = native.spec.method if table_only else "auto"
            move = ResizePlanner(native, hardware, images).plan_new_size(size, method or default)
        moved = resize_model(native, move).cpu()
        logger.info(f"Size {format_size(move.size)}: {move}.")
        if table_only:
            write_table(moved, target)
            return Export(target)
        kind.require(moved)
        story, score = _story(native, move)
        if images:
            record_as_learned(moved, calibration_sample(images))
            # A score that was measured before may have used them.
            score = None
        if score_on is not None:
            results = evaluate(
                moved, score_on, sizes=[move.size], methods=[moved.spec.method], device=device, precision=precision
            )
            if not (found := scores_in(asdict(results), moved)):
                raise UserError(f"The images of {results.dataset} have no labels to score. Leave out --score_on.")
            score = found[0].words
            for line in results.notes:
                logger.info(line)
        history = moved.provenance.history | {"moved": move.settings(moved)}
        moved.provenance = replace(moved.provenance, history=history, scores=own_score(moved, score))
        difference = write_export(moved, kind, target, loaded.name, story)
        takes_rgb = moved.channels == 3 and moved.preprocessing.value_range is None
        return Export(target, difference, bool(moved.classes), takes_rgb)


def write_export(model: ViT, kind: Format, folder: Path, source: str, story: list[str], replace: bool = False) -> float:
    """Only what passes the check reaches the folder. Gives the largest difference, over the largest output."""
    with torch.no_grad(), atomic_dir(folder, kind.files[0], replace) as stage:
        kind.write(model, stage)
        distance = check_export(model, kind, stage, source)
        write_card(model, kind, folder, stage, source, story)
    return distance


def _story(native: ViT, move: ResizeSpec) -> tuple[list[str], str | None]:
    """What was done to the source, and the moved model's score if one is known."""
    scores, story = native.provenance.scores, []
    checksum = scores and native.checksum()
    known = {
        plan_resize(native, score.size, score.method): score.words
        for score in scores
        if score.of == checksum and score.method != "rescale"
    }
    unmoved = plan_resize(native, native.size, native.spec.method)
    if move != unmoved:
        story.append(
            f"Moved from size {format_size(native.size)} to {format_size(move.size)}, with no training: {move}."
        )
        story += [f"Before that, it scored {known[unmoved]}."] if unmoved in known else []
    return story, known.get(move)

"""`vitpe.export` and `vitpe.to_timm`: ending in stock timm."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import timm
import torch

from vitpe.checkpoints.tables import TABLE_FILE, write_table
from vitpe.checkpoints.timm_writer import FILES, bake, write_timm_folder
from vitpe.choices import check_methods
from vitpe.console import note
from vitpe.errors import UserError
from vitpe.folders import free_folder
from vitpe.hardware import Hardware, choose_hardware
from vitpe.model.vit import ViT
from vitpe.settings import Settings
from vitpe.sizes import SizeLike, format_size, parse_size
from vitpe.transfer.methods import Move, apply_move, sampled_move
from vitpe.transfer.results import NATIVE_COST_METHODS
from vitpe.workflows.isolation import isolated
from vitpe.workflows.moves import Mover, calibration_images
from vitpe.workflows.sources import ModelLike, open_source


def to_timm(model: ViT, size: SizeLike | None = None, method: str | None = None) -> torch.nn.Module:
    """A plain timm model with the table baked in. It shares nothing with `model`.

    Args:
        model: What `vitpe.load` gives.
        size: 48, "32x48" or (32, 48). By default, the model's own.
        method: A resampling convention, "auto" (by its rule) or "patch". By default, the model's own convention.
    """
    if not isinstance(model, ViT):
        raise UserError(f"to_timm takes a model from vitpe.load(source), not a {type(model).__name__}.")
    return bake(apply_move(model, _plan(Mover(model, Hardware(model.device, torch.float32)), size, method)))


@dataclass(frozen=True)
class Export:
    """What was written. It can stand wherever a path does.

    Attributes:
        difference: How far stock timm's outputs are from vitpe's, as a share of the largest. None for a table.
    """

    path: Path
    difference: float | None = None

    def __fspath__(self) -> str:
        return str(self.path)

    __str__ = __fspath__


@isolated()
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
    preprocessing: Settings | None = None,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Export:
    """Write a folder that `timm.create_model("local-dir:...", pretrained=True)` opens, and check it there.

    Args:
        model: A model, which is left as it was, or a SOURCE.
        out: The folder. One that holds an export already is refused.
        format: timm.
        size: The size that the table is baked in for. By default, the model's own.
        method: A resampling convention, auto or patch. By default, the model's own convention.
        span: With `temperature`, the settings that `evaluate` reports for auto.
        calibration: Images on which auto chooses its settings.
        table_only: Write only the table and its grid, for `load_table`.
        preprocessing: Changes to the preprocessing that is recorded, such as `{"crop_pct": 1.0}`.
        native_size: As for `evaluate`, like `architecture`, `device` and `precision`.
    """
    if format != "timm":
        raise UserError(f"vitpe cannot export to '{format}'. The format that it writes is timm.")
    check_methods([method] if method else [])
    stated = span is not None or temperature is not None
    if (calibration and method not in (None, "auto")) or (stated and method in ("crop", *NATIVE_COST_METHODS)):
        raise UserError(f"--span, --temperature and --calibration do not apply to {method}. Leave --method out.")
    if table_only and (method in ("auto", "patch") or temperature is not None or calibration):
        raise UserError("auto and patch change more than the table. Leave out --table-only, or use another method.")
    if table_only:
        path = Path(out) if Path(out).suffix == ".safetensors" else Path(out, TABLE_FILE)
        target = free_folder(path.parent, [path.name]) / path.name
    else:
        target = free_folder(out, FILES)
    hardware = choose_hardware(device, precision)
    images = calibration_images(None if calibration is None else os.fspath(calibration))
    loaded = open_source(model, architecture, preprocessing, native_size)
    note(loaded.report())
    if images:
        hardware = hardware.suited_to(loaded.model)
        note(f"Calibrating on {hardware.explained}.")

    native = loaded.model.to(hardware.device) if images else loaded.model
    if stated:
        wanted = native.spec.size if size is None else parse_size(size)
        grid = native.grid_at(wanted) if span is None else parse_size(span)
        kernel = None if method == "auto" else method
        move = sampled_move(native, wanted, grid, 1.0 if temperature is None else temperature, kernel)
    else:
        move = _plan(Mover(native, hardware, images), size, "auto" if images else method)
    moved = apply_move(native, move).cpu()
    note(f"Size {format_size(move.size)}: {move}.")
    if table_only:
        write_table(moved, target)
        return Export(target)
    moved.provenance = replace(moved.provenance, history=moved.provenance.history | {"moved": move.settings(moved)})
    write_timm_folder(moved, target)
    return Export(target, _distance_from_timm(moved, target))


def _plan(mover: Mover, size: SizeLike | None, method: str | None) -> Move:
    if method == "rescale":
        raise UserError("'rescale' resizes the images and leaves the model as it is. Export at the model's own size.")
    return mover.plan(mover.model.spec.size if size is None else parse_size(size), method)


@torch.no_grad()
def _distance_from_timm(model: ViT, folder: Path) -> float:
    """Open the folder as its user will, in float32. Gives the largest difference, over the largest output."""
    stock = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    images = torch.randn(1, model.channels, *model.spec.size, generator=torch.Generator().manual_seed(0))
    ours = model(images)
    return ((stock(images) - ours).abs().max() / ours.abs().max().clamp_min(1e-6)).item()

"""`vitpe.adapt`: a new size without labels."""

import os
import time
from dataclasses import asdict, replace
from typing import Any

from vitpe.checkpoints.timm_writer import FILES, require_exportable, write_timm_folder
from vitpe.choices import ADAPT_MINUTES
from vitpe.config.resolve import resolve_data
from vitpe.console import note
from vitpe.data.readers.dataset import choose_splits, read_images
from vitpe.errors import UserError, require_range
from vitpe.folders import free_folder
from vitpe.hardware import choose_hardware
from vitpe.model.vit import ViT
from vitpe.settings import Settings, plain
from vitpe.sizes import SizeLike, format_size, parse_size
from vitpe.transfer.adapt import adapt_model
from vitpe.transfer.distil import Budget
from vitpe.workflows.isolation import isolated
from vitpe.workflows.sources import ModelLike, data_settings, open_source


@isolated()
def adapt(
    model: ModelLike,
    data: Any = None,
    *,
    size: SizeLike,
    minutes: float | None = None,
    steps: int | None = None,
    flip: bool = True,
    out: str | os.PathLike[str] | None = None,
    native_size: SizeLike | None = None,
    architecture: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> ViT:
    """A copy of a model that has learned, without labels, to see at `size` what it sees at its native size.

    It is on the CPU and in eval mode. Its `provenance.history["adapted"]` says how well it agrees with the first.

    Args:
        model: A model, which is left as it was, or a SOURCE.
        data: As for `evaluate`. Its training split is learned from, or its only split.
        size: 96, "96x128" or (96, 128).
        minutes: The most time to take. By default 9.4, unless `steps` is given.
        steps: Training steps. Unlike a time budget, this repeats exactly.
        flip: Mirror images at random. Turn it off for text, digits and the like.
        out: A folder to export the result to.
        native_size: As for `evaluate`, like `architecture`, `device` and `precision`.
    """
    require_range("--minutes", minutes, 0.01)
    require_range("--steps", steps, 1)
    if minutes is None and steps is None:
        minutes = ADAPT_MINUTES
    budget = Budget(steps, None if minutes is None else time.monotonic() + 60 * minutes)
    new_size = parse_size(size)
    folder = None if out is None else free_folder(out, FILES)
    hardware, said = choose_hardware(device, precision), data_settings(data)

    loaded = open_source(model, architecture, said, native_size)
    require_exportable(loaded.model)
    loaded.model.grid_at(new_size)
    if new_size == loaded.model.spec.size:
        raise UserError(f"{format_size(new_size)} is the model's own size already. Give another --size.")
    config = resolve_data([loaded.model.provenance], said)
    splits = read_images(config)
    if config.holdout:
        splits = choose_splits(splits, config, need_both=True)
    split = splits.train or splits.val
    assert split is not None
    hardware = hardware.suited_to(loaded.model)
    note(f"{loaded.report()}\nRunning on {hardware.explained}, on the images of '{split.name}'.")

    split = split.balanced_subset(config.limit_train, config.seed)
    adapted, record = adapt_model(loaded.model.to(hardware.device), split, new_size, budget, config, hardware, flip)
    made = adapted.provenance
    adapted.provenance = replace(made, name=f"{made.name}, adapted", history={"adapted": plain(asdict(record))})
    adapted.cpu().requires_grad_().zero_grad()
    if folder is not None:
        write_timm_folder(adapted, folder)
    return adapted

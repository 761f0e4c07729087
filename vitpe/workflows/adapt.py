"""`vitpe adapt`: a new size without labels, ending in a timm folder."""

import time
from dataclasses import asdict, replace
from pathlib import Path

from vitpe.checkpoints.timm_writer import FILES, require_exportable, write_timm_folder
from vitpe.choices import ADAPT_MINUTES
from vitpe.console import note
from vitpe.data.readers.dataset import choose_splits, locate, read_dataset
from vitpe.errors import UserError, require_range
from vitpe.hardware import choose_hardware
from vitpe.settings import Settings
from vitpe.sizes import SizeLike, format_size, parse_size
from vitpe.transfer.adapt import Adaptation, adapt_model
from vitpe.transfer.distil import Budget
from vitpe.workflows.folders import free_folder, short_name
from vitpe.workflows.sources import data_for, open_source


def adapt(
    source: str,
    *,
    size: SizeLike,
    out: str | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    no_flip: bool = False,
    native_size: SizeLike | None = None,
    data: Settings | None = None,
    model: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> tuple[Adaptation, Path]:
    require_range("--minutes", minutes, 0.01)
    require_range("--steps", steps, 1)
    if minutes is None and steps is None:
        minutes = ADAPT_MINUTES
    budget = Budget(steps, None if minutes is None else time.monotonic() + 60 * minutes)
    new_size = parse_size(size)
    folder = free_folder(out, f"runs/{short_name(source)}_adapted_{format_size(new_size)}", FILES)
    hardware = choose_hardware(device, precision)
    if data and "dataset" in data:
        locate(data["dataset"])

    loaded = open_source(source, model, data, native_size)
    require_exportable(loaded.model)
    loaded.model.grid_at(new_size)
    if new_size == loaded.model.spec.size:
        raise UserError(f"{format_size(new_size)} is the model's own size already. Give another --size.")
    config = data_for([loaded], data)
    splits = read_dataset(config)
    if config.holdout:
        splits = choose_splits(splits, config, need_both=True)
    split = splits.train or splits.val
    assert split is not None
    hardware = hardware.suited_to(loaded.model)
    note(f"{loaded.report()}\nRunning on {hardware.explained}, on the images of '{split.name}'.")

    split = split.balanced_subset(config.limit_train, config.seed)
    adapted, record = adapt_model(
        loaded.model.to(hardware.device), split, new_size, budget, config, hardware, not no_flip
    )
    write_timm_folder(replace(loaded, model=adapted), folder, {"adapted": asdict(record)})
    return record, folder

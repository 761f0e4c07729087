"""`vitpe finetune`: start from weights, with a new size, patch, data set or head, and a fresh schedule."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.source import read_source
from vitpe.config.run import RunConfig
from vitpe.console import note
from vitpe.data.class_map import names_every_class
from vitpe.errors import UserError
from vitpe.model.config import SCHEME_KEYS, TRAINING_ARGS, ModelConfig
from vitpe.model.vit import ViT
from vitpe.sizes import Size, format_grid, format_size, parse_size
from vitpe.training.new_head import fit_head
from vitpe.transfer.methods import apply_move
from vitpe.transfer.patches import change_patch
from vitpe.transfer.results import Results
from vitpe.workflows.folders import short_name
from vitpe.workflows.moves import Mover
from vitpe.workflows.run import Run, check_sizes
from vitpe.workflows.sources import overlap_warning


def finetune(config: RunConfig, source: Source | None = None, resuming: Path | None = None) -> tuple[Results, Path]:
    assert config.source is not None
    source = source or read_source(config.source, config.model)
    model, size = source.model, check_fine_tune(config, source)
    path = Path(source.name).expanduser()
    config = replace(config, source=str(path.resolve()) if path.exists() else source.name)
    run = Run(config, f"runs/{short_name(source.name)}_{format_size(size)}", resuming, model)
    splits = run.read_data()
    splits = replace(splits, notes=(*splits.notes, *overlap_warning(source, splits, run.config.data)))
    assert splits.train is not None

    torch.manual_seed(config.seed)
    method = config.method or "auto"
    move = Mover(model.to(run.hardware.device), run.hardware, splits.train).plan(size, method)
    moved = apply_move(model, move)
    if model.position and moved.position and model.position.grid != moved.position.grid:
        grids = f"{format_grid(model.position.grid)} to {format_grid(moved.position.grid)}"
        source.resized.append(f"the table ({grids}, {move})")
    new_head = config.new_head or not names_every_class(splits, model.spec.classes, model.spec.descriptions)
    start = _trainable_copy(moved, config.model, splits.classes if new_head else None)
    if new_head:
        source.reinitialised.append(f"the head ({len(splits.classes)} classes, from a linear probe)")
    note(source.report())
    if new_head:
        fit_head(start, splits.train, run.hardware, config.data.workers)

    zero_shot = run.score(source.name, start, splits, [size], [start.spec.method])
    if zero_shot.partial:
        raise KeyboardInterrupt
    before = replace(zero_shot.native, method=method, settings=move.settings(start))
    note(f"Before fine-tuning: {before.top1:.1f}% top-1 at {format_size(size)}.")
    # Recorded, so that a resumed run trains the same parameters.
    run.config = replace(run.config, new_head=new_head)
    freeze(start, run.config)
    return run.fit(start, splits, before), run.out


def check_fine_tune(config: RunConfig, source: Source) -> Size:
    """Give the source its new preprocessing and patch, and find mistakes before any data is read. Gives the size."""
    model = source.model
    _check_same_architecture(config.model, model)
    model.spec = replace(model.spec, preprocessing=config.data.preprocessing(model.spec.preprocessing))
    size = model.spec.size if config.size is None else parse_size(config.size)
    _follow_patch_size(source, config.model)
    model.grid_at(size)
    check_sizes(config, model, size)
    if config.method in ("patch", "rescale"):
        raise UserError(f"A fine-tune cannot start by '{config.method}'. For a new patch, set model.args.patch_size.")
    return size


def freeze(model: ViT, config: RunConfig) -> None:
    """Leave trainable only what `tune` names."""
    for name, parameter in model.named_parameters():
        is_head = name.startswith("backbone.head")
        is_table_or_norm = name.startswith(("position.", "relative.")) or "norm" in name.rpartition(".")[0]
        trains = {"all": True, "head": is_head, "table_norms": is_table_or_norm or (is_head and config.new_head)}
        parameter.requires_grad_(trains[config.tune])


def _follow_patch_size(source: Source, config: ModelConfig) -> None:
    model = source.model
    wanted: Any = config.args.get("patch_size")
    # A hybrid's patch_size counts its stem's cells, so the argument is compared as well as the patch.
    if wanted not in (None, model.spec.args.get("patch_size")) and parse_size(wanted) != model.patch:
        source.resized.append(f"the patch kernel ({format_size(model.patch)} to {format_size(parse_size(wanted))})")
        change_patch(model, parse_size(wanted))


def _check_same_architecture(config: ModelConfig, model: ViT) -> None:
    spec = model.spec
    asked: dict[str, Any] = {"name": (config.name or spec.name).partition(".")[0]}
    asked |= {key: getattr(config, key) for key in SCHEME_KEYS}
    asked |= {f"args.{key}": value for key, value in config.args.items() if key not in ("patch_size", *TRAINING_ARGS)}
    own: dict[str, Any] = {"name": spec.name.partition(".")[0]} | {key: getattr(spec, key) for key in SCHEME_KEYS}
    own |= {f"args.{key}": value for key, value in spec.args.items()}
    for key, value in asked.items():
        if value != own.get(key):
            raise UserError(
                f"model.{key} is {value}, but the source's is {own.get(key, 'the default')}. A fine-tune keeps the "
                "source's architecture, apart from the patch size and dropout, so leave that key out."
            )


def _trainable_copy(moved: ViT, config: ModelConfig, new_classes: tuple[str, ...] | None) -> ViT:
    """With the config's dropout, and with timm's norm epsilon, so that the result exports exactly."""
    dropout = {key: value for key, value in config.timm_args().items() if key in TRAINING_ARGS}
    spec = replace(moved.spec, args=moved.spec.args | dropout, norm_eps=None)
    state = moved.state_dict()
    if new_classes is not None:
        spec = replace(spec, classes=new_classes, descriptions={}, projection=0)
        state = {key: value for key, value in state.items() if not key.startswith("backbone.head")}
    model = ViT(spec, weight_init="skip")
    model.load_state_dict(state, strict=new_classes is None)
    return model.to(moved.device).eval()

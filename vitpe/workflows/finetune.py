"""`vitpe finetune`: start from weights, with a new size, patch, data set or head, and a fresh schedule."""

from dataclasses import replace
from pathlib import Path

import torch

from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.source import read_source
from vitpe.console import note
from vitpe.data.class_map import names_every_class
from vitpe.data.config import PREPROCESSING_KEYS
from vitpe.errors import UserError
from vitpe.model.config import TRAINING_ARGS, Architecture, ModelConfig
from vitpe.model.vit import ViT
from vitpe.sizes import format_grid, format_size, parse_size
from vitpe.training.new_head import fit_head
from vitpe.transfer.methods import apply_move
from vitpe.transfer.patches import change_patch
from vitpe.transfer.results import Results
from vitpe.workflows.config import RunConfig
from vitpe.workflows.folders import short_name
from vitpe.workflows.moves import Mover
from vitpe.workflows.run import Run
from vitpe.workflows.settings import Settings, build, layered, remembered_data

# For weights from elsewhere, which bring no recipe.
_PRETRAINED_DEFAULTS: Settings = {
    "data": {"batch_size": 32},
    "augment": {"crop_scale": 0.5},
    "optim": {"lr": 3e-5, "layer_decay": 0.8},
}
_SHORT_RUN: Settings = {"optim": {"warmup": 0.1}}
_RATE_OF_THE_SOURCE = 0.2
# A few parameters that are not matrices need, and bear, a higher rate than the whole model.
_PARTIAL_TUNING: Settings = {"optim": {"name": "adamw", "lr": 1e-3, "layer_decay": 1.0}}


def finetune_config(given: Settings) -> tuple[RunConfig, Source]:
    """The user's settings, over a short run's, over those that the source remembers."""
    stated = build(RunConfig, given)
    if stated.source is None:
        raise UserError("Name the weights to start from: vitpe finetune SOURCE --size 48")
    source = _read(stated)
    card, recipe = source.model.card, source.recipe
    if recipe is None:
        inherited = _PRETRAINED_DEFAULTS
    else:
        # The preprocessing comes from the model, since an export may have changed it.
        data = {key: value for key, value in recipe["data"].items() if key not in PREPROCESSING_KEYS}
        inherited = {
            "seed": recipe["seed"],
            "data": remembered_data(data, given.get("data", {})),
            "augment": recipe["augment"],
            "optim": recipe["optim"],
            "trainer": {key: recipe["trainer"][key] for key in ("accumulate_grad_batches", "gradient_clip_val")},
        }
        # A fine-tune's rate is low already.
        if recipe["source"] is None:
            inherited = layered(
                inherited, {"optim": {"lr": float(f"{recipe['optim']['lr'] * _RATE_OF_THE_SOURCE:.3g}")}}
            )
        elif recipe["tune"] != "all":
            inherited = layered(inherited, {"optim": _PRETRAINED_DEFAULTS["optim"]})
    described = {"model": {"name": card.name, "args": card.args, "position": card.position, "combine": card.combine}}
    partial = {} if stated.tune == "all" else _PARTIAL_TUNING
    return build(RunConfig, layered(inherited, _SHORT_RUN, partial, described, given)), source


def finetune(config: RunConfig, source: Source | None = None, resuming: Path | None = None) -> tuple[Results, Path]:
    source = source or _read(config)
    model = source.model
    _check_same_architecture(config.model, model)
    model.card = replace(model.card, preprocessing=config.data.preprocessing(model.card.preprocessing))
    size = model.card.size if config.size is None else parse_size(config.size)
    patch = parse_size(config.model.args.get("patch_size") or model.patch)  # type: ignore[arg-type]
    if patch != model.patch and config.model.args["patch_size"] != model.card.args.get("patch_size"):
        source.resized.append(f"the patch kernel ({format_size(model.patch)} to {format_size(patch)})")
        change_patch(model, patch)
    model.grid_at(size)
    if config.method in ("patch", "rescale"):
        raise UserError(f"A fine-tune cannot start by '{config.method}'. For a new patch, set model.args.patch_size.")
    path = Path(source.name).expanduser()
    config = replace(config, source=str(path.resolve()) if path.exists() else source.name)
    run = Run(config, f"runs/{short_name(source.name)}_{format_size(size)}", resuming)
    run.sweep_sizes(model)
    catalogue = run.read_data()
    assert catalogue.train is not None

    torch.manual_seed(config.seed)
    method = config.method or "auto"
    move = Mover(model.to(run.hardware.device), run.hardware, catalogue.train).plan(size, method)
    moved = apply_move(model, move)
    if model.position and moved.position and model.position.grid != moved.position.grid:
        grids = f"{format_grid(model.position.grid)} to {format_grid(moved.position.grid)}"
        source.resized.append(f"the table ({grids}, {move})")
    new_head = config.new_head or not names_every_class(catalogue, model.card.classes, model.card.descriptions)
    start = _trainable_copy(moved, config.model, catalogue.classes if new_head else None)
    if new_head:
        source.reinitialised.append(f"the head ({len(catalogue.classes)} classes, from a linear probe)")
    note(source.report())
    if new_head:
        fit_head(start, catalogue.train, run.hardware, config.data.workers)

    zero_shot = run.score(source.name, start, catalogue, [size], [start.card.method])
    if zero_shot.partial:
        raise KeyboardInterrupt
    before = replace(zero_shot.native, method=method, settings=move.settings(start))
    note(f"Before fine-tuning: {before.top1:.1f}% top-1 at {format_size(size)}.")
    # Recorded, so that a resumed run trains the same parameters.
    run.config = replace(run.config, new_head=new_head)
    freeze(start, run.config)
    return run.fit(start, catalogue, before), run.out


def freeze(model: ViT, config: RunConfig) -> None:
    """Leave trainable only what `tune` names."""
    for name, parameter in model.named_parameters():
        is_head = name.startswith("backbone.head")
        is_table_or_norm = name.startswith("position.") or "norm" in name.rpartition(".")[0]
        trains = {"all": True, "head": is_head, "table_norms": is_table_or_norm or (is_head and config.new_head)}
        parameter.requires_grad_(trains[config.tune])


def _read(config: RunConfig) -> Source:
    assert config.source is not None
    return read_source(config.source, Architecture(config.model.name, config.model.args, config.model.grid))


def _check_same_architecture(config: ModelConfig, model: ViT) -> None:
    card = model.card
    asked = {"name": (config.name or card.name).partition(".")[0], "position": config.position}
    asked |= {f"args.{key}": value for key, value in config.args.items() if key not in ("patch_size", *TRAINING_ARGS)}  # type: ignore[misc]
    own = {"name": card.name.partition(".")[0], "position": card.position}
    own |= {f"args.{key}": value for key, value in card.args.items()}  # type: ignore[misc]
    for key, value in asked.items():
        if value != own.get(key):
            raise UserError(
                f"model.{key} is {value}, but the source's is {own.get(key, 'the default')}. A fine-tune keeps the "
                "source's architecture, apart from the patch size and dropout, so leave that key out."
            )


def _trainable_copy(moved: ViT, config: ModelConfig, new_classes: tuple[str, ...] | None) -> ViT:
    """With the config's dropout, and with timm's norm epsilon, so that the result exports exactly."""
    dropout = {key: value for key, value in config.timm_args().items() if key in TRAINING_ARGS}
    card = replace(moved.card, args=moved.card.args | dropout, norm_eps=None)
    state = moved.state_dict()
    if new_classes is not None:
        card = replace(card, classes=new_classes, descriptions={}, projection=0)
        state = {key: value for key, value in state.items() if not key.startswith("backbone.head")}
    model = ViT(card, weight_init="skip")
    model.load_state_dict(state, strict=new_classes is None)
    return model.to(moved.device).eval()

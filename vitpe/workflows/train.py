"""`vitpe train`: a new model, or an interrupted run."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from vitpe.checkpoints.native import LAST
from vitpe.checkpoints.source import read_source
from vitpe.errors import UserError
from vitpe.model.card import ModelCard
from vitpe.model.config import SCHEME_KEYS, ModelConfig
from vitpe.model.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import format_size, parse_size
from vitpe.transfer.results import Results, Row
from vitpe.workflows.config import RunConfig
from vitpe.workflows.config_files import read_config
from vitpe.workflows.finetune import finetune, freeze
from vitpe.workflows.folders import short_name
from vitpe.workflows.run import CONFIG, Run, check_sizes
from vitpe.workflows.settings import Settings, build, flattened, layered

# Where and how fast a run computes may change when it resumes. What it computes may not.
FREE_ON_RESUME = (
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.precision", "trainer.max_time"),
    *("trainer.enable_progress_bar", "trainer.compile", "trainer.gradient_checkpointing", "trainer.checkpoint_minutes"),
    *("data.workers", "data.root"),
)


def train(config: RunConfig, resuming: Path | None = None) -> tuple[Results, Path]:
    if config.source is not None:
        return finetune(config, resuming=resuming)
    card = check_new_model(config)
    run = Run(config, f"runs/{short_name(config.data.dataset or '')}_{format_size(card.size)}", resuming)
    catalogue = run.read_data()
    torch.manual_seed(config.seed)
    return run.fit(_new_model(replace(card, classes=catalogue.classes), config.model), catalogue), run.out


def check_new_model(config: RunConfig) -> ModelCard:
    """Find a wrong size or argument before any data is read. Gives the card, without classes."""
    if config.model.name is None or config.size is None:
        raise UserError("Training needs model.name and size. Start from a config: vitpe train --config quickstart.yaml")
    if config.tune != "all" or config.method or config.new_head:
        raise UserError(
            "tune, method and new_head apply to a model that is trained already. Use vitpe finetune SOURCE."
        )
    card = ModelCard(
        name=config.model.name,
        size=parse_size(config.size),
        args=config.model.timm_args(),
        preprocessing=config.data.preprocessing(Preprocessing()),
        **{key: getattr(config.model, key) for key in SCHEME_KEYS},
    )
    with torch.device("meta"):
        check_sizes(config, ViT(card, weight_init="skip"), card.size)
    return card


def resume_config(folder: Path, given: Settings) -> RunConfig:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} holds no run to resume: it has no {CONFIG}. Give the folder that a run wrote.")
    stored = read_config(folder / CONFIG)
    config = build(RunConfig, layered(stored, given))
    for key, before, now in changes(build(RunConfig, stored), config, FREE_ON_RESUME):
        raise UserError(
            f"--resume goes on with a run unchanged, and its {key} is {before}, not {now}. "
            f"To start from its weights with other settings, use: vitpe finetune {folder} --{key} {now}"
        )
    return config


def resume(folder: Path, config: RunConfig) -> tuple[Results, Path]:
    if not (folder / LAST).is_file():
        return train(config, resuming=folder)
    source = read_source(folder)
    trained = build(RunConfig, source.recipe or {})
    for key, before, now in changes(trained, config, (*FREE_ON_RESUME, "out", "data.dataset")):
        raise UserError(
            f"{folder / CONFIG} was edited: its {key} is {now}, and the run had {before}. "
            f"Put it back, or start from the weights with: vitpe finetune {folder}"
        )
    run = Run(config, resuming=folder)
    freeze(source.model, config)
    before = Row(**source.before) if source.before else None
    return run.fit(source.model, run.read_data(), before, source.trained_on), run.out


def changes(old: RunConfig, new: RunConfig, free: Collection[str]) -> Iterator[tuple[str, Any, Any]]:
    """Each key that differs and is not `free`, with its old and new values."""
    before, now = (dict(flattened(config.to_settings())) for config in (old, new))
    for key in before | now:
        # A cache holds the same pixels in any folder, but not those of the files.
        moved_cache = key == "data.cache" and before.get(key) and now.get(key)
        if before.get(key) != now.get(key) and key not in free and not moved_cache:
            yield key, before.get(key), now.get(key)


def _new_model(card: ModelCard, config: ModelConfig) -> ViT:
    model = ViT(
        card, table_init=config.table_init, table_scale=config.table_scale, relative_scale=config.relative_scale
    )
    for name, weight in model.backbone.blocks.named_parameters() if config.mlp_init == "fan_in" else ():
        if name.endswith("mlp.fc1.weight"):
            torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
    return model

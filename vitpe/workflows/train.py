"""`vitpe train`: a new model, or an interrupted run."""

from dataclasses import replace
from pathlib import Path

import torch

from vitpe.checkpoints.native import LAST
from vitpe.checkpoints.source import read_source
from vitpe.errors import UserError
from vitpe.model.card import ModelCard
from vitpe.model.config import ModelConfig
from vitpe.model.mimetic import init_mimetic
from vitpe.model.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import format_size, parse_size
from vitpe.transfer.results import Results
from vitpe.workflows.config import RunConfig
from vitpe.workflows.config_files import read_config
from vitpe.workflows.finetune import finetune, freeze
from vitpe.workflows.folders import short_name
from vitpe.workflows.run import CONFIG, Run
from vitpe.workflows.settings import Settings, build, flattened, layered

# Where and how fast a run computes may change when it resumes. What it computes may not.
_FREE_ON_RESUME = (
    *("trainer.accelerator", "trainer.devices", "trainer.precision", "trainer.enable_progress_bar"),
    *("trainer.max_time", "data.workers", "data.root"),
)


def train(config: RunConfig, resuming: Path | None = None) -> tuple[Results, Path]:
    if config.source is not None:
        return finetune(config, resuming=resuming)
    if config.model.name is None or config.size is None:
        raise UserError("Training needs model.name and size. Start from a config: vitpe train --config quickstart.yaml")
    if config.tune != "all" or config.method or config.new_head:
        raise UserError(
            "tune, method and new_head apply to a model that is trained already. Use vitpe finetune SOURCE."
        )
    size = parse_size(config.size)
    run = Run(config, f"runs/{short_name(config.data.dataset or '')}_{format_size(size)}", resuming)
    card = ModelCard(
        name=config.model.name,
        size=size,
        args=config.model.timm_args(),
        position=config.model.position,
        combine=config.model.combine,
        preprocessing=config.data.preprocessing(Preprocessing()),
    )
    # A model with no head and no initialisation finds a wrong size or argument before any data is read.
    run.sweep_sizes(ViT(card, weight_init="skip"))
    catalogue = run.read_data()
    torch.manual_seed(config.seed)
    return run.fit(_new_model(replace(card, classes=catalogue.classes), config.model), catalogue), run.out


def resume_config(folder: Path, given: Settings) -> RunConfig:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} holds no run to resume: it has no {CONFIG}. Give the folder that a run wrote.")
    stored = read_config(folder / CONFIG)
    config = build(RunConfig, layered(stored, given))
    before = dict(flattened(build(RunConfig, stored).to_settings()))
    for key, value in flattened(config.to_settings()):
        if value != before.get(key) and key not in _FREE_ON_RESUME:
            raise UserError(
                f"--resume goes on with a run unchanged, and its {key} is {before.get(key)}, not {value}. "
                f"To start from its weights with other settings, use: vitpe finetune {folder} --{key} {value}"
            )
    return config


def resume(folder: Path, config: RunConfig) -> tuple[Results, Path]:
    if not (folder / LAST).is_file():
        return train(config, resuming=folder)
    source = read_source(folder)
    trained = dict(flattened(source.recipe or {}))
    for key, value in flattened(config.to_settings()):
        if value != trained.get(key, value) and key not in (*_FREE_ON_RESUME, "out", "data.dataset"):
            raise UserError(
                f"{folder / CONFIG} was edited: its {key} is {value}, and the run had {trained[key]}. "
                f"Put it back, or start from the weights with: vitpe finetune {folder}"
            )
    run = Run(config, resuming=folder)
    freeze(source.model, config)
    return run.fit(source.model, run.read_data()), run.out


def _new_model(card: ModelCard, config: ModelConfig) -> ViT:
    model = ViT(card, table_init=config.table_init, table_scale=config.table_scale)
    if config.attention_init == "mimetic":
        init_mimetic(model.backbone)
    return model

"""`vitpe train`: a new model, or an interrupted run."""

from dataclasses import replace
from pathlib import Path

import torch

from vitpe.checkpoints.native import LAST
from vitpe.checkpoints.source import read_source
from vitpe.config.run import CONFIG, RunConfig
from vitpe.config.stored import FREE_ON_RESUME, changes
from vitpe.console import note
from vitpe.errors import UserError
from vitpe.model.config import SCHEME_KEYS, ModelConfig
from vitpe.model.spec import ModelSpec
from vitpe.model.vit import ViT
from vitpe.preprocessing import Preprocessing
from vitpe.settings import build
from vitpe.sizes import format_size, parse_size
from vitpe.transfer.results import Results, Row
from vitpe.workflows.cpu_advice import advice_for_a_cpu
from vitpe.workflows.finetune import finetune, freeze
from vitpe.workflows.folders import short_name
from vitpe.workflows.run import Run, check_sizes


def train(config: RunConfig, resuming: Path | None = None) -> tuple[Results, Path]:
    if config.source is not None:
        return finetune(config, resuming=resuming)
    spec = check_new_model(config)
    outline = _outline(spec)
    run = Run(config, f"runs/{short_name(config.data.dataset or '')}_{format_size(spec.size)}", resuming, outline)
    if run.hardware.device.type == "cpu" and (advice := advice_for_a_cpu(config, outline)):
        note(advice)
    splits = run.read_data()
    torch.manual_seed(config.seed)
    return run.fit(_new_model(replace(spec, classes=splits.classes), config.model), splits), run.out


def check_new_model(config: RunConfig) -> ModelSpec:
    """Find a wrong size or argument before any data is read. Gives the spec, without classes."""
    if config.model.name is None or config.size is None:
        raise UserError("Training needs model.name and size. Start from a config: vitpe train --config quickstart.yaml")
    if config.tune != "all" or config.method or config.new_head:
        raise UserError(
            "tune, method and new_head apply to a model that is trained already. Use vitpe finetune SOURCE."
        )
    spec = ModelSpec(
        name=config.model.name,
        size=parse_size(config.size),
        args=config.model.timm_args(),
        preprocessing=config.data.preprocessing(Preprocessing()),
        **{key: getattr(config.model, key) for key in SCHEME_KEYS},
    )
    check_sizes(config, _outline(spec), spec.size)
    return spec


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
    run = Run(_in_its_own_precision(config, trained), "", folder, source.model)
    freeze(source.model, config)
    before = Row(**source.before) if source.before else None
    return run.fit(source.model, run.read_data(), before, source.trained_on), run.out


def _in_its_own_precision(config: RunConfig, trained: RunConfig) -> RunConfig:
    """Unless the user names another, or it is fp16 and the GPU is gone."""
    began, trainer = trained.trainer.precision, config.trainer
    if trainer.precision not in ("auto", began):
        return config
    if replace(trainer, precision="auto").start_hardware().device.type == "cpu":
        if began == "16-mixed":
            note("The run began in fp16, which needs a GPU. It goes on in float32.")
        # Format 1 stored auto itself, which on a CPU meant float32.
        began = "32-true" if began in ("auto", "16-mixed") else began
    return replace(config, trainer=replace(trainer, precision=began))


def _outline(spec: ModelSpec) -> ViT:
    with torch.device("meta"):
        return ViT(spec, weight_init="skip")


def _new_model(spec: ModelSpec, config: ModelConfig) -> ViT:
    model = ViT(
        spec, table_init=config.table_init, table_scale=config.table_scale, relative_scale=config.relative_scale
    )
    for name, weight in model.backbone.blocks.named_parameters() if config.mlp_init == "fan_in" else ():
        if name.endswith("mlp.fc1.weight"):
            torch.nn.init.kaiming_normal_(weight, nonlinearity="linear")
    return model

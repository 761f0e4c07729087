"""Checking a run's config before any data is read or downloaded, so that a mistake costs no time."""

import logging
import math

import torch

from vitpe.checkpoints.source import Source
from vitpe.config.schema import RunConfig
from vitpe.data.config import DataConfig
from vitpe.data.in_memory import is_in_memory
from vitpe.errors import UserError, first_few
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT, forward_flops
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, format_size, parse_size
from vitpe.training.create_model import new_spec, prepare_source
from vitpe.utils.hardware import cpu_has_bf16
from vitpe.utils.run_folder import format_command

logger = logging.getLogger(__name__)

# For one training image over all epochs. On 50,000 images, two fast cores need half a day for this.
_MAX_FLOPS_ON_CPU = 1e11
_FORWARD_PASSES_PER_STEP = 3


def check_new_model(config: RunConfig) -> ModelSpec:
    """Check a run from scratch, and return its model's spec, which has no classes yet."""
    if config.model.name is None or config.size is None:
        raise UserError("Training needs model.name and size. Start from a config: vitpe train --config quickstart.yaml")
    if config.tune not in ("auto", "all") or config.method or config.new_head:
        raise UserError(
            "tune, method and new_head apply to a model that is trained already. Use vitpe finetune SOURCE."
        )
    spec = new_spec(config.model, parse_size(config.size), config.data.preprocessing(Preprocessing()))
    _check_sizes(config, meta_model(spec), spec.size)
    return spec


def check_finetune(config: RunConfig, source: Source) -> Size:
    """Check a fine-tune, and return its size. The source's model gets the config's preprocessing and patch size."""
    preprocessing = config.data.preprocessing(source.model.preprocessing)
    size = prepare_source(source, config.model, config.size, config.method, preprocessing)
    _check_sizes(config, source.model, size)
    depth = len(source.model.adapter.blocks)
    if config.tune_blocks is not None and config.tune != "last_blocks":
        raise UserError("tune_blocks goes with --tune last_blocks.")
    if config.tune_blocks is not None and config.tune_blocks > depth:
        raise UserError(f"tune_blocks is {config.tune_blocks}, and this model has {depth} blocks.")
    if config.lora_rank != RunConfig.lora_rank and config.tune != "lora":
        raise UserError("lora_rank goes with --tune lora.")
    return size


def meta_model(spec: ModelSpec) -> ViT:
    """Build a model without weights, to check sizes and count parameters."""
    with torch.device("meta"):
        return ViT(spec, weight_init="skip")


def _check_sizes(config: RunConfig, model: ViT, native_size: Size) -> None:
    """Refuse a training, validation or evaluation size that the model cannot take."""
    sizes = [size for size, _ in config.resolution.training_sizes(native_size, model.patch)]
    sizes += config.resolution.validation_sizes(native_size)
    sizes += config.sweep.size_list
    for size in sizes:
        model.grid_at(size)


def require_size_is_trained(config: RunConfig, patch: Size, native_size: Size) -> None:
    """Refuse a run that would be scored and exported at a size outside those that it trains at."""
    sizes = sorted((size for size, _ in config.resolution.training_sizes(native_size, patch)), key=math.prod)
    if not math.prod(sizes[0]) <= math.prod(native_size) <= math.prod(sizes[-1]):
        raise UserError(
            f"size is {format_size(native_size)}, at which the model is scored and exported, but the resolution "
            f"section trains only at {first_few([format_size(size) for size in sizes])}. Set size to one of those."
        )


def suggest_cpu_recipes(config: RunConfig, model: ViT) -> None:
    """Name the shipped configs that suit a CPU, if this one would take many hours on it."""
    epochs = max(config.trainer.max_epochs or 0, 0)
    if _FORWARD_PASSES_PER_STEP * forward_flops(model, model.size) * epochs < _MAX_FLOPS_ON_CPU:
        return
    data_flags = ["--data.dataset", "FOLDER" if is_in_memory(config.data.dataset) else config.data.dataset or ""]
    if config.data.root != DataConfig.root:
        data_flags += ["--data.root", config.data.root]
    recipes = {"cifar10_cpu.yaml": "a small model at 32 px, in minutes"}
    if cpu_has_bf16():
        recipes["vit_narrow.yaml"] = "a narrow model at 32 px, trained in full, in hours"

    lines = [
        "This recipe is meant for a GPU, and is about to run on the CPU. Ctrl-C stops it. These suit this machine:"
    ]
    for name, description in recipes.items():
        lines.append(f"  {format_command('train', '--config', name, *data_flags)}    # {description}")
    lines.append("  vitpe train --config quickstart.yaml    # a built-in sample, in a minute")
    logger.info("\n".join(lines))

"""The commands that train from a config: `train`, `finetune` and `compare`."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

import vitpe
from vitpe.cli.allocator import keep_freed_memory
from vitpe.cli.parser import SOURCE_HELP, CommandParser
from vitpe.config.parsing import read_settings
from vitpe.config.resolve import finetune_defaults, resolve_run, resume_config
from vitpe.config.schema import RunConfig
from vitpe.errors import UserError, did_you_mean
from vitpe.utils.console import show
from vitpe.utils.settings import Settings, build_config

if TYPE_CHECKING:
    from vitpe.training.train import Run

logger = logging.getLogger(__name__)

_RUNS_FOLDER = "runs"
_CONFIG_HELP = "A YAML file, or a shipped config's name. Later files and flags win."
_PRINT_CONFIG_HELP = "Print the whole config and stop."

_TRAIN_DESCRIPTION = """Train a ViT from a config, and score it across sizes.

examples:
  vitpe train --config quickstart.yaml
  vitpe train --config vit_small.yaml --data.dataset photos --trainer.max_epochs 30 --out runs/photos
  vitpe train --resume runs/photos
"""
_FINETUNE_DESCRIPTION = """Start from weights, with a new size, patch, dataset or head, and a fresh schedule.

The defaults below are for weights from elsewhere. A run of vitpe's brings its own data and recipe, at a fifth of
the learning rate if it was trained from scratch. --print_config shows what a command comes to.

examples:
  vitpe finetune runs/quickstart --size 48 --out runs/quickstart48
  vitpe finetune facebook/dinov2-small --data.dataset photos --tune probe --sweep.sizes 56 112
"""
_COMPARE_DESCRIPTION = """Train variants of one config over several seeds, and compare them across sizes in one report.

The config is a run's, with two more keys, seeds and variants. A variant's keys win over the files' and the flags'.
Run the command again, and it resumes where it stopped.

example:
  vitpe compare --config schemes.yaml --out studies/schemes

where the config has:
  seeds: [0, 1, 2]
  variants:
    table: {}
    rope: {model.position: none, model.relative: rope}
"""
_COMMON_KEYS = ("data.dataset", "size", "out", "trainer.max_epochs", "data.batch_size", "optim.lr")


def run_train(arguments: list[str]) -> None:
    """Run `vitpe train`."""
    flags = build_train_parser().parse(arguments)
    print_config = flags.pop("print_config", False)
    resume = flags.pop("resume", None) or None
    settings = read_settings(flags.pop("config", None), flags)

    # Checked here as well, so that a mistake is answered before torch is imported.
    config = resume_config(Path(resume).expanduser(), settings) if resume else build_config(RunConfig, settings)
    if print_config:
        print((config if resume else _resolve(settings)).to_yaml(), end="")
        return
    _announce(config)
    keep_freed_memory()
    _show_run(vitpe.train(settings, resume=resume, default_root_dir=_RUNS_FOLDER))


def build_train_parser() -> CommandParser:
    """Return the parser of `vitpe train`."""
    parser = CommandParser("train", "--config NAME", _TRAIN_DESCRIPTION)
    parser.add("--config", _CONFIG_HELP, action="append")
    parser.add("--print_config", _PRINT_CONFIG_HELP, action="store_true")
    parser.add("--resume", "Continue the interrupted run in this folder, unchanged.")
    parser.add_section(RunConfig, common=(*_COMMON_KEYS, "model.name", "trainer.devices"))
    return parser


def run_finetune(arguments: list[str]) -> None:
    """Run `vitpe finetune`."""
    flags = build_finetune_parser().parse(arguments)
    print_config = flags.pop("print_config", False)
    if flags.get("source") is None:
        flags.pop("source", None)
    settings = read_settings(flags.pop("config", None), flags)

    source = build_config(RunConfig, settings).source
    if source is None:
        raise UserError("Name the weights to start from: vitpe finetune SOURCE --size 48")
    if print_config:
        print(_resolve(settings).to_yaml(), end="")
        return
    keep_freed_memory()
    _show_run(vitpe.finetune(source, settings, default_root_dir=_RUNS_FOLDER))


def build_finetune_parser() -> CommandParser:
    """Return the parser of `vitpe finetune`."""
    parser = CommandParser("finetune", "SOURCE", _FINETUNE_DESCRIPTION)
    parser.add("source", SOURCE_HELP, nargs="?")
    parser.add("--config", _CONFIG_HELP, action="append")
    parser.add("--print_config", _PRINT_CONFIG_HELP, action="store_true")
    common = (*_COMMON_KEYS, "tune", "optim.layer_decay")
    parser.add_section(RunConfig, skip=("source",), common=common, defaults=finetune_defaults())
    return parser


def run_compare(arguments: list[str]) -> None:
    """Run `vitpe compare`."""
    flags = build_compare_parser().parse(arguments)
    only = flags.pop("only", None)
    settings = read_settings(flags.pop("config", None), flags)
    variants = settings.get("variants")
    if only and isinstance(variants, dict):
        for name in only:
            if name not in variants:
                raise UserError(f"The config has no variant '{name}'.{did_you_mean(name, variants)}")
        settings["variants"] = {name: variants[name] for name in only}

    from vitpe.training.compare import compare
    from vitpe.training.compare_report import print_comparison

    keep_freed_memory()
    comparison, folder = compare(settings)
    print_comparison(comparison)
    show(f"\nWrote comparison.json, comparison.csv and report.html to {folder}.")


def build_compare_parser() -> CommandParser:
    """Return the parser of `vitpe compare`."""
    parser = CommandParser("compare", "--config NAME --out FOLDER", _COMPARE_DESCRIPTION)
    parser.add("--config", _CONFIG_HELP, action="append")
    parser.add("--seeds", "In place of the config's. By default 0 1 2.", type=int, nargs="+")
    parser.add("--only", "Compare only the variants of these names.", nargs="+")
    parser.add_section(RunConfig, skip=("seed",), common=("out", "data.dataset"))
    return parser


def _resolve(settings: Settings) -> RunConfig:
    """Return the config that a run would have. A source is read for its defaults, but no rank is started."""
    config = build_config(RunConfig, settings)
    if config.source is None:
        return resolve_run(settings)
    from vitpe.checkpoints.load import read_source

    return resolve_run(settings, read_source(config.source, config.model).model)


def _announce(config: RunConfig) -> None:
    """Say something before the imports, which take seconds."""
    # The ranks have not met yet, so the environment tells them apart.
    is_first_rank = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    if is_first_rank and config.model.name and config.data.dataset:
        logger.info(f"Loading PyTorch, to train {config.model.name} on {config.data.dataset}.")


def _show_run(run: "Run") -> None:
    show(f"\n{run.results}")
    if run.folder is not None:
        show(f"\nThe run is in {run.folder}, with its report in {run.folder / 'report.html'}.")
    if run.results.partial:
        raise KeyboardInterrupt

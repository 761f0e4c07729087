"""What `train` and `finetune` share on the command line."""

import logging
import os
from pathlib import Path

from vitpe.cli.allocator import keep_freed_memory
from vitpe.cli.parser import CommandParser
from vitpe.config.parsing import read_settings
from vitpe.config.resolve import resolve_run
from vitpe.config.schema import RunConfig
from vitpe.config.stored import resume_config
from vitpe.utils.console import show
from vitpe.utils.settings import Settings

logger = logging.getLogger(__name__)


def add_config_option(parser: CommandParser) -> None:
    parser.add("--config", "A YAML file, or a shipped config's name. Later files and flags win.", action="append")


def add_run_options(parser: CommandParser) -> None:
    add_config_option(parser)
    parser.add("--print_config", "Print the whole config and stop.", action="store_true")


def under_flags(flags: Settings) -> Settings:
    """The config files' settings, then the command line's."""
    return read_settings(flags.pop("config", None), flags)


def run_and_print(said: Settings, only_print: bool, resuming: Path | None = None) -> None:
    config, source = (resume_config(resuming, said), None) if resuming else resolve_run(said, will_run=not only_print)
    if only_print:
        print(config.to_yaml(), end="")
        return
    if source is None:
        _announce(config)
    from vitpe.training.start import start_run

    keep_freed_memory()
    run = start_run(config, source, resuming)
    results = run.results
    show(f"\n{results}")
    if run.folder is not None:
        show(f"\nThe run is in {run.folder}, with its report in {run.folder / 'report.html'}.")
    if results.partial:
        raise KeyboardInterrupt


def _announce(config: RunConfig) -> None:
    """The imports that follow take seconds. The ranks have not met yet, so the environment tells them apart."""
    first_rank = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    if first_rank and config.model.name and config.data.dataset:
        logger.info(f"Loading PyTorch, to train {config.model.name} on {config.data.dataset}.")

"""What `train` and `finetune` share on the command line."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from vitpe.cli.parser import CommandParser
from vitpe.config.files import read_config
from vitpe.config.run import RunConfig
from vitpe.console import show
from vitpe.settings import Settings, layered
from vitpe.sizes import format_size

if TYPE_CHECKING:
    from vitpe.transfer.results import Results


def add_config_option(parser: CommandParser) -> None:
    parser.add("--config", "A YAML file, or a shipped config's name. Later files and flags win.", action="append")


def add_run_options(parser: CommandParser, skip: tuple[str, ...] = ()) -> None:
    add_config_option(parser)
    parser.add("--print_config", "Print the whole config and stop.", action="store_true")
    parser.add_section(RunConfig, skip=skip)


def under_flags(flags: Settings) -> Settings:
    """The config files' settings, then the command line's."""
    files = [read_config(name) for name in flags.pop("config", None) or ()]
    return layered(*files, flags)


def quieten_lightning() -> None:
    """Its start-up lines repeat ours. Call this after importing it, which sets the level."""
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)


def print_run(results: "Results", folder: Path) -> None:
    from vitpe.report.terminal import print_results

    print_results(results)
    if results.before is not None:
        show(
            f"\nTop-1 at {format_size(results.native.size)}: {results.before.top1:.1f}% before fine-tuning, "
            f"{results.native.top1:.1f}% after."
        )
    show(f"\nThe run is in {folder}, with its report in {folder / 'report.html'}.")
    if results.partial:
        raise KeyboardInterrupt

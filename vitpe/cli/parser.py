"""The argument parser that every command uses, and the help texts that they share."""

import itertools
import json
import re
import shutil
import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter
from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from vitpe.errors import UserError
from vitpe.models.config import Architecture
from vitpe.utils.settings import Settings, config_keys, field_docs, flatten, format_parser_error, unknown_key_error

SOURCE_HELP = "A run folder, a checkpoint, an exported folder, a timm name, or a Hugging Face id or folder."
SIZE_HELP = "The image size, as 224 or HEIGHTxWIDTH."
METHOD_HELP = "timm, bicubic, dino, torchvision, big_vision, bilinear_aa, nearest, crop, auto, patch or rescale."
NATIVE_SIZE_HELP = "The resolution that the model was trained at. By default, the one that the source states."
CALIBRATION_HELP = "A dataset or a folder of images, labelled or not, on which auto chooses its settings."

_MIN_HELP_WIDTH = 50
_MAX_HELP_WIDTH = 120
_SIZE_LIST_FLAGS = ("--sweep.sizes", "--resolution.sizes", "--resolution.val_sizes")
_SIZE = re.compile(r"[0-9]{1,9}([xX][0-9]{1,9})?")
_CLASSES_FLAG = "--model.classes"


class CommandParser:
    """A jsonargparse parser that returns only the options that were given, and raises a UserError for a mistake.

    `--help` prints one screen, which explains the *common* options and names the rest. `--help_all` explains them all.

    Args:
        command: The command's name, such as "eval".
        usage: What follows the name in the usage line, such as "SOURCE".
        description: The help's opening text. Its line breaks are kept.

    Attributes:
        option_help: The help text of each of the command's own options, under its flag or its positional name.
        config_keys: The dotted config keys that the command takes as flags too.
    """

    def __init__(self, command: str, usage: str, description: str) -> None:
        self._parser = ArgumentParser(
            prog=f"vitpe {command}",
            usage=f"vitpe {command} {usage} [options]",
            description=description,
            formatter_class=_RawDescriptionFormatter,
            exit_on_error=False,
            allow_abbrev=False,
            print_config=None,
        )
        self.command = command
        self.usage = self._parser.usage
        self.description = description
        self.option_help: dict[str, str] = {}
        self.config_keys: list[str] = []
        # The dotted name of every option, without its dashes.
        self._keys: list[str] = []
        # The help text of each common option, under its flag or its positional name.
        self._common_help: dict[str, str] = {}
        # The command's own defaults, by dotted key. They are only shown, and never returned.
        self._shown_defaults: Settings = {}

    def add(self, name: str, help: str, common: bool = True, **options: Any) -> None:
        """Add an option or a positional argument.

        Args:
            name: A flag such as "--native_size", which is also accepted with hyphens, or a positional's name.
            help: The help text.
            common: Whether `--help` explains the option. It always explains a positional argument.
            **options: Passed to `add_argument`.
        """
        if not name.startswith("--"):
            metavar = name.upper().removesuffix("S")
            self.option_help[metavar] = help
            self._common_help[metavar] = help
            self._parser.add_argument(name, metavar=metavar, help=help, **options)
            return
        self.option_help[name] = help
        self._keys.append(name.removeprefix("--"))
        if common:
            self._common_help[name] = help
        flags = [name]
        if "_" in name:
            flags.append(name.replace("_", "-"))
        self._parser.add_argument(*flags, help=help, default=SUPPRESS, **options)

    def add_section(
        self,
        config_class: Any,
        key: str | None = None,
        skip: Sequence[str] = (),
        common: Sequence[str] = (),
        defaults: Settings | None = None,
    ) -> None:
        """Add an option for each field of a config dataclass.

        Args:
            config_class: The dataclass. Its docstring gives the help texts.
            key: The options' prefix, such as "data" for `--data.dataset`.
            skip: The fields to leave out.
            common: The fields that `--help` explains, dotted if they are in a nested section.
            defaults: The defaults to show, where this command's differ from the dataclass's.
        """
        self._parser.add_class_arguments(config_class, key, skip=set(skip), sub_configs=False)
        prefix = f"{key}." if key else ""
        keys = [prefix + name for name in config_keys(config_class) if name not in skip]
        self.config_keys += keys
        self._keys += keys
        self._shown_defaults.update(flatten(defaults or {}, prefix))
        for name in common:
            help_text, class_default = _field_help_and_default(config_class, name)
            default = self._shown_defaults.get(prefix + name, class_default)
            if default is not None:
                help_text += f" (default: {default})"
            self._common_help[f"--{prefix}{name}"] = help_text

    def add_model_options(self) -> None:
        """Add the options of a command that loads and runs a model: `--device`, `--precision` and `--model.*`."""
        self.add("--device", "auto, cpu, cuda, cuda:N or mps. auto takes the GPU when there is one.")
        self.add(
            "--precision", "auto, bf16-mixed, 16-mixed or 32-true. auto is mixed where that is faster.", common=False
        )
        self.add_section(Architecture, "model")

    def parse(self, arguments: Sequence[str]) -> Settings:
        """Parse a command line into nested settings, or print the help and exit if it asks for that."""
        if "--help_all" in arguments or "--help-all" in arguments:
            self._parser.set_defaults(self._shown_defaults)
            self._parser.print_help()
            sys.exit(0)
        if "--help" in arguments or "-h" in arguments:
            self._print_short_help()
            sys.exit(0)

        self._check_flags(arguments)
        try:
            parsed = self._parser.parse_args(_join_size_lists(_quote_class_names(arguments)), defaults=False)
        except ArgumentError as error:
            problem = format_parser_error(error).rstrip(".")
            raise UserError(f"{problem}. {self._parser.prog} --help shows an example.") from error
        # jsonargparse keeps its own metadata under keys such as `__path__`.
        return {key: value for key, value in parsed.as_dict().items() if not key.startswith("__")}

    def _check_flags(self, arguments: Sequence[str]) -> None:
        """Refuse an unknown flag with a suggestion, which jsonargparse would not give."""
        for argument in arguments:
            if not argument.startswith("--"):
                continue
            key = argument.removeprefix("--").partition("=")[0]
            if key and not self._is_known_key(key):
                raise unknown_key_error(key, self._keys)

    def _is_known_key(self, key: str) -> bool:
        # These go to timm, and are checked when the model is built.
        if key.startswith("model.args."):
            return True
        # Only an option outside a section may be spelled with hyphens.
        if "." not in key:
            key = key.replace("-", "_")
        return key in self._keys

    def _print_short_help(self) -> None:
        """Print the usage, the description, the common options, and the names of the rest by section."""
        other_names: dict[str, list[str]] = {}
        for key in self._keys:
            if f"--{key}" not in self._common_help:
                section, _, name = key.rpartition(".")
                flag = f"--{section}.KEY" if section else "--KEY"
                other_names.setdefault(flag, []).append(name)

        print(f"usage: {self.usage}\n\n{self.description.rstrip()}")
        _print_options("common options:", self._common_help)
        _print_options(
            "other options, which --help_all explains:",
            {flag: ", ".join(names) for flag, names in other_names.items()},
        )


class _RawDescriptionFormatter(DefaultHelpFormatter):
    """jsonargparse's help formatter, which here keeps the line breaks of a description and its examples."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "".join(indent + line for line in text.splitlines(keepends=True))


def _field_help_and_default(config_class: Any, dotted_name: str) -> tuple[str, Any]:
    """Return the description and the default of a field such as "optim.lr"."""
    *section_names, field_name = dotted_name.split(".")
    section = config_class()
    for name in section_names:
        section = getattr(section, name)
    return field_docs(type(section))[field_name], getattr(section, field_name)


def _print_options(heading: str, help_texts: dict[str, str]) -> None:
    """Print a heading, and under it each flag beside its wrapped help text."""
    grid = Table.grid(padding=(0, 2))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    for flag, help_text in help_texts.items():
        grid.add_row(flag, help_text)
    terminal_width = shutil.get_terminal_size(fallback=(_MAX_HELP_WIDTH, 24)).columns
    width = max(_MIN_HELP_WIDTH, min(terminal_width, _MAX_HELP_WIDTH))
    console = Console(width=width, markup=False, emoji=False, highlight=False)
    console.print(f"\n{heading}")
    console.print(Padding.indent(grid, 2))


def _join_size_lists(arguments: Sequence[str]) -> list[str]:
    """Turn `--sweep.sizes 28 32` into `--sweep.sizes [28, 32]`, so that config keys take sizes as `--sizes` does."""
    words = []
    remaining = list(arguments)
    while remaining:
        words.append(remaining.pop(0))
        if words[-1] in _SIZE_LIST_FLAGS:
            sizes = list(itertools.takewhile(_SIZE.fullmatch, remaining))
            if sizes:
                words.append(json.dumps([int(size) if size.isdigit() else size for size in sizes]))
                del remaining[: len(sizes)]
    return words


def _quote_class_names(arguments: Sequence[str]) -> list[str]:
    """Quote the names in a list for `--model.classes`, where YAML would read `no` as false and `010` as 8."""
    words = []
    for argument in arguments:
        if argument.startswith(f"{_CLASSES_FLAG}="):
            words += argument.split("=", 1)
        else:
            words.append(argument)
    for index in range(1, len(words)):
        if words[index - 1] == _CLASSES_FLAG and words[index].startswith("["):
            words[index] = _quote_list_items(words[index])
    return words


def _quote_list_items(yaml_list: str) -> str:
    """Rewrite a YAML list with every item as a string. Invalid YAML is left for the parser to report."""
    try:
        return json.dumps(yaml.load(yaml_list, yaml.BaseLoader))
    except yaml.YAMLError:
        return yaml_list

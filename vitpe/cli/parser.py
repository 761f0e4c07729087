"""What the commands' parsers share."""

import json
import re
import shutil
import sys
from argparse import SUPPRESS
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from textwrap import fill
from typing import Any, NoReturn

import yaml
from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter

from vitpe.errors import UserError, first_line
from vitpe.models.config import Architecture
from vitpe.utils.settings import Settings, explain, field_docs, flatten, known_keys, unknown_key

SOURCE_HELP = "A run folder, a checkpoint, an exported folder, a timm name, or a Hugging Face id or folder."
SIZE_HELP = "The image size, as 224 or HEIGHTxWIDTH."
METHOD_HELP = "timm, bicubic, dino, torchvision, big_vision, bilinear_aa, nearest, crop, auto, patch or rescale."
NATIVE_SIZE_HELP = "The size at which the model is taken to be at home. By default, the source's own."
CALIBRATION_HELP = "A data set or a folder of images, labelled or not, on which auto chooses its settings."


class _Formatter(DefaultHelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return "".join(indent + line for line in text.splitlines(keepends=True))


class CommandParser:
    """Gives only what the user said, as nested settings, and turns every mistake into one message."""

    def __init__(self, command: str, usage: str, description: str) -> None:
        self._parser = ArgumentParser(
            prog=f"vitpe {command}",
            usage=f"vitpe {command} {usage} [options]",
            description=description,
            formatter_class=_Formatter,
            exit_on_error=False,
            allow_abbrev=False,
            print_config=None,
        )
        self._keys: list[str] = []
        self._sections: dict[str, Any] = {}
        self._common: dict[str, str] = {}
        self._defaults: Settings = {}

    def add(self, name: str, help: str, common: bool = True, **options: Any) -> None:
        """What is `common` is on the first screen of the help."""
        if not name.startswith("--"):
            self._common[name.upper().removesuffix("S")] = help
            self._parser.add_argument(name, metavar=name.upper().removesuffix("S"), help=help, **options)
            return
        self._keys.append(name[2:])
        self._common |= {name: help} if common else {}
        spellings = dict.fromkeys([name, name.replace("_", "-")])
        self._parser.add_argument(*spellings, help=help, default=SUPPRESS, **options)

    def add_section(
        self,
        kind: Any,
        key: str | None = None,
        skip: Sequence[str] = (),
        common: Sequence[str] = (),
        defaults: Settings | None = None,
    ) -> None:
        """`defaults` are this command's, where they are not the dataclass's."""
        self._parser.add_class_arguments(kind, key, skip=set(skip), sub_configs=False)
        prefix = f"{key}." if key else ""
        self._keys += [name for name in known_keys(kind, prefix) if name.removeprefix(prefix) not in skip]
        self._sections[prefix] = kind
        self._defaults |= dict(flatten(defaults or {}, prefix))
        for name in common:
            *path, last = name.split(".")
            section = reduce(getattr, path, kind())
            default = self._defaults.get(prefix + name, getattr(section, last))
            shown = "" if default is None else f" (default: {default})"
            self._common[f"--{prefix}{name}"] = field_docs(type(section))[last] + shown

    def add_model_options(self) -> None:
        self.add("--device", "auto, cpu, cuda, cuda:N or mps. auto takes the GPU when there is one.")
        self.add(
            "--precision", "auto, bf16-mixed, 16-mixed or 32-true. auto is mixed where that is faster.", common=False
        )
        self.add_section(Architecture, "model")

    def _show_help(self, in_full: bool) -> NoReturn:
        if in_full:
            self._parser.set_defaults(self._defaults)
            self._parser.print_help()
            sys.exit(0)
        width, indent = min(shutil.get_terminal_size((120, 24)).columns, 120), max(map(len, self._common)) + 4

        def entry(name: str, text: str) -> str:
            first, rest = f"  {name}".ljust(indent), " " * indent
            return fill(
                text, max(width, indent + 20), initial_indent=first, subsequent_indent=rest, break_on_hyphens=False
            )

        others: dict[str, list[str]] = {}
        for key in (key for key in self._keys if f"--{key}" not in self._common):
            section, _, name = key.rpartition(".")
            others.setdefault(f"--{section}.KEY" if section else "--KEY", []).append(name)
        lines = [f"usage: {self._parser.usage}", "", self._parser.description or "", "common options:"]
        lines += [entry(name, text) for name, text in self._common.items()]
        lines += ["", "other options, which --help_all explains:"]
        print(*lines, *(entry(name, ", ".join(keys)) for name, keys in others.items()), sep="\n")
        sys.exit(0)

    def parse(self, arguments: Sequence[str]) -> Settings:
        if asked := {"-h", "--help", "--help_all", "--help-all"} & set(arguments):
            self._show_help(in_full=any(word.endswith("all") for word in asked))
        for word in arguments:
            key = word[2:].partition("=")[0]
            known = key in self._keys or (key.replace("-", "_") in self._keys and "." not in key)
            if word.startswith("--") and key and not known and not key.startswith("model.args."):
                raise unknown_key(key, self._keys)
        try:
            return _said(self._parser.parse_args(_with_names_as_text(arguments), defaults=False).as_dict())
        except ArgumentError as error:
            for prefix, kind in self._sections.items():
                if f'Parser key "{prefix}' in str(error):
                    raise UserError(explain(error, kind, prefix)) from error
            flag = re.match(r'Parser key "(\w+)"', str(error))
            problem = f"--{flag[1]} cannot be that" if flag else first_line(error).rstrip(".")
            raise UserError(f"{problem}. {self._parser.prog} --help shows an example.") from error


def _with_names_as_text(arguments: Sequence[str]) -> list[str]:
    """Quote the names in a list for --model.classes, where YAML would take no for false and 010 for 8."""
    words = []
    for word in arguments:
        words += word.split("=", 1) if word.startswith("--model.classes=") else [word]
    for index, word in enumerate(words[1:], start=1):
        if words[index - 1] == "--model.classes" and word.startswith("["):
            with suppress(yaml.YAMLError):
                words[index] = json.dumps(yaml.load(word, yaml.BaseLoader))
    return words


def _said(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if not key.startswith("__")}

"""What the commands' parsers share."""

from argparse import SUPPRESS
from collections.abc import Sequence
from typing import Any

from jsonargparse import ArgumentError, ArgumentParser, DefaultHelpFormatter

from vitpe.errors import UserError, first_line
from vitpe.model.config import Architecture
from vitpe.settings import Settings, explain, known_keys, unknown_key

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

    def add(self, name: str, help: str, **options: Any) -> None:
        if not name.startswith("--"):
            self._parser.add_argument(name, metavar=name.upper().removesuffix("S"), help=help, **options)
            return
        self._keys.append(name[2:])
        spellings = dict.fromkeys([name, name.replace("_", "-")])
        self._parser.add_argument(*spellings, help=help, default=SUPPRESS, **options)

    def add_section(self, kind: Any, key: str | None = None, skip: Sequence[str] = ()) -> None:
        self._parser.add_class_arguments(kind, key, skip=set(skip), sub_configs=False)
        prefix = f"{key}." if key else ""
        self._keys += known_keys(kind, prefix)
        self._sections[prefix] = kind

    def add_model_options(self) -> None:
        self.add("--device", "auto, cpu, cuda, cuda:N or mps. auto takes the GPU when there is one.")
        self.add("--precision", "auto, bf16-mixed, 16-mixed or 32-true. auto is mixed where that is faster.")
        self.add_section(Architecture, "model")

    def parse(self, arguments: Sequence[str]) -> Settings:
        for word in arguments:
            key = word[2:].partition("=")[0]
            known = key in self._keys or (key.replace("-", "_") in self._keys and "." not in key)
            if word.startswith("--") and key not in ("", "help") and not known and not key.startswith("model.args."):
                raise unknown_key(key, self._keys)
        try:
            return _said(self._parser.parse_args(arguments, defaults=False).as_dict())
        except ArgumentError as error:
            for prefix, kind in self._sections.items():
                if f'Parser key "{prefix}' in str(error):
                    raise UserError(explain(error, kind, prefix)) from error
            raise UserError(f"{first_line(error).rstrip('.')}. {self._parser.prog} --help shows an example.") from error


def _said(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if not key.startswith("__")}

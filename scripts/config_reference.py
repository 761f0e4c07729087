"""Write docs/config.md from the dataclasses that check a config. A test fails when the page is out of date."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from vitpe.config.schema import RunConfig
from vitpe.utils.settings import field_docs

HEAD = """# Config reference

Every key is also a flag, such as `--optim.lr 1e-3`. [Training](training.md#configs) says how files and flags combine.
A fine-tune has [defaults of its own](training.md#fine-tuning). `scripts/config_reference.py` writes this page.
"""


def section(title: str, kind: Any) -> str:
    said = field_docs(kind)
    lines, defaults = [f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|"], kind()
    for field in fields(kind):
        if not is_dataclass(field.type):
            default = json.dumps(getattr(defaults, field.name)).strip('"')
            lines.append(f"| `{field.name}` | `{default}` | {said[field.name]}{choices(field.type)} |")
    return "\n".join(lines) + "\n"


def choices(kind: Any) -> str:
    words = [word for each in (kind, *get_args(kind)) if get_origin(each) is Literal for word in get_args(each)]
    return f" One of {', '.join(f'`{word}`' for word in words)}." if len(words) > 1 else ""


def page() -> str:
    sections = [section(field.name, field.type) for field in fields(RunConfig) if is_dataclass(field.type)]
    return "\n".join([HEAD, section("Top level", RunConfig), *sections])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/config.md").write_text(page())

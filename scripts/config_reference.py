"""Write docs/config.md from the dataclasses that check a config. A test fails when the page is out of date."""

import json
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from vitpe.config.schema import RunConfig
from vitpe.utils.settings import field_docs

INTRODUCTION = """# Config reference

Every key is also a flag, such as `--optim.lr 1e-3`. [Training](training.md#configs) says how files and flags combine.
A fine-tune has [defaults of its own](training.md#fine-tuning). `scripts/config_reference.py` writes this page.
"""


def page() -> str:
    """Return the whole page as Markdown."""
    sections = [format_section("Top level", RunConfig)]
    for field in fields(RunConfig):
        if is_dataclass(field.type):
            sections.append(format_section(field.name, field.type))
    return "\n".join([INTRODUCTION, *sections])


def format_section(title: str, config_class: Any) -> str:
    """Format a dataclass's keys, with their defaults and meanings. Its nested sections are left out."""
    descriptions = field_docs(config_class)
    defaults = config_class()
    lines = [f"## {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
    for field in fields(config_class):
        if is_dataclass(field.type):
            continue
        default = json.dumps(getattr(defaults, field.name)).strip('"')
        lines.append(f"| `{field.name}` | `{default}` | {descriptions[field.name]}{format_choices(field.type)} |")
    return "\n".join(lines) + "\n"


def format_choices(field_type: Any) -> str:
    """Return " One of `a`, `b`." for a Literal of several values, alone or in a union, and otherwise ""."""
    choices = []
    for member_type in (field_type, *get_args(field_type)):
        if get_origin(member_type) is Literal:
            choices += [f"`{value}`" for value in get_args(member_type)]
    if len(choices) <= 1:
        return ""
    return f" One of {', '.join(choices)}."


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/config.md").write_text(page())

"""Write the pages of docs/reference from the parsers and the docstrings. A test fails when one is out of date."""

import inspect
import json
import textwrap
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import docstring_parser
import jinja2

import vitpe
from vitpe.adaptation.state import STORED_KEYS, AdaptResults
from vitpe.analysis.profile import TableProfile
from vitpe.cli import adapt, check, export, predict, train
from vitpe.cli import eval as evaluate
from vitpe.cli import inspect as inspect_table
from vitpe.cli.parser import CommandParser
from vitpe.config.schema import RunConfig
from vitpe.evaluation.predict import PredictionResults
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.results import Difference, Row, SweepResults, TrainingSummary
from vitpe.exporters.export import Export
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.models.vit import ViT
from vitpe.training.train import Run
from vitpe.utils.settings import field_docs

FOLDER = Path(__file__).parents[1] / "docs/reference"
FORMATS_TEMPLATE = Path(__file__).with_name("formats.md.jinja")
NOTICE = "<!-- scripts/write_reference.py writes this page. -->"
SIGNATURE_WIDTH = 76

COMMANDS_INTRODUCTION = """# Commands

`vitpe COMMAND --help` shows a command's common options, with examples, and `--help_all` explains every one.
`python train.py` is `vitpe train`. A mistake ends with status 2, Ctrl-C with 130, and SIGTERM with 143.
"""
CONFIG_INTRODUCTION = """# Config keys

Every key is also a flag, such as `--optim.lr 1e-3`. [Training](../training.md#configs) says how files and flags
combine. A fine-tune has [defaults of its own](../training.md#fine-tuning). The *table* is the position embedding.
"""
PYTHON_INTRODUCTION = """# Python API

These names keep working in every later release, and the rest of the package is internal. [The guide](../python.md)
shows them in use. A wrong argument raises a `ValueError`. The *table* is the position embedding.
"""
PARSERS = (
    check.build_parser,
    train.build_train_parser,
    train.build_finetune_parser,
    evaluate.build_parser,
    adapt.build_parser,
    export.build_parser,
    predict.build_parser,
    inspect_table.build_parser,
    train.build_compare_parser,
)
# The classes that public functions return, and that users do not construct.
RETURNED_CLASSES = (ViT, Results, Row, Run, Export, PredictionResults)
# The methods and properties that the page lists for each class.
PUBLIC_MEMBERS = {
    "ViT": (
        "size",
        "preprocessing",
        "classes",
        "pretrained_cfg",
        "forward_features",
        "forward_head",
        "forward_intermediates",
        "feature_info",
        "no_weight_decay",
        "group_matcher",
        "get_classifier",
        "reset_classifier",
        "prune_intermediate_layers",
        "set_input_size",
        "set_grad_checkpointing",
    ),
    "Results": ("save",),
    "PredictionResults": ("top_classes",),
    "Classifier": ("forward", "compute_loss", "predict_step", "load_from_checkpoint"),
    "ImageDataModule": ("classes", "multi_label", "class_weights", "follow", "test_dataloader"),
}


def pages() -> dict[Path, str]:
    """Return each page's Markdown, under its path."""
    texts = {"commands": commands_page(), "config": config_page(), "python": python_page(), "formats": formats_page()}
    return {FOLDER / f"{name}.md": f"{NOTICE}\n\n{text}" for name, text in texts.items()}


def commands_page() -> str:
    """Return the page of the commands and their options."""
    return "\n".join([COMMANDS_INTRODUCTION, *(format_command(build_parser()) for build_parser in PARSERS)])


def format_command(parser: CommandParser) -> str:
    """Format a command's usage, its description without the examples, its options, and the config keys it takes."""
    description = parser.description.partition("\nexample")[0].strip()
    sections = dict.fromkeys(key.partition(".")[0] for key in parser.config_keys if "." in key)
    links = ", ".join(f"[`--{section}.KEY`](config.md#{section})" for section in sections)
    if any("." not in key for key in parser.config_keys):
        links = f"[`--size`, `--out` and the other top-level keys](config.md#top-level), {links}"
    options = format_table(["Option", "Meaning"], [[f"`{flag}`", text] for flag, text in parser.option_help.items()])
    return f"## {parser.command}\n\n```text\n{parser.usage}\n```\n\n{description}\n\n{options}\nConfig keys: {links}.\n"


def config_page() -> str:
    """Return the page of the config's keys."""
    sections = [format_section("Top level", RunConfig)]
    for field in fields(RunConfig):
        if is_dataclass(field.type):
            sections.append(format_section(field.name, field.type))
    return "\n".join([CONFIG_INTRODUCTION, *sections])


def format_section(title: str, config_class: Any) -> str:
    """Format a dataclass's keys, with their defaults and meanings. Its nested sections are left out."""
    descriptions = field_docs(config_class)
    defaults = config_class()
    rows = []
    for field in fields(config_class):
        if is_dataclass(field.type):
            continue
        default = json.dumps(getattr(defaults, field.name)).strip('"')
        rows.append([f"`{field.name}`", f"`{default}`", descriptions[field.name] + format_choices(field.type)])
    return f"## {title}\n\n{format_table(['Key', 'Default', 'Meaning'], rows)}"


def format_choices(field_type: Any) -> str:
    """Return " One of `a`, `b`." for a Literal of several values, alone or in a union, and otherwise ""."""
    choices = []
    for member_type in (field_type, *get_args(field_type)):
        if get_origin(member_type) is Literal:
            choices += [f"`{value}`" for value in get_args(member_type)]
    if len(choices) <= 1:
        return ""
    return f" One of {', '.join(choices)}."


def python_page() -> str:
    """Return the page of the public names."""
    position_names = [name for name in vitpe.position.__all__ if name not in ("METHODS", *vitpe.__all__)]
    public = [format_entry(getattr(vitpe, name), "vitpe") for name in vitpe.__all__]
    returned = [format_entry(cls, None) for cls in RETURNED_CLASSES]
    position = [format_entry(getattr(vitpe.position, name), "vitpe.position") for name in position_names]
    methods = f"`METHODS` names the resampling conventions: {', '.join(vitpe.position.METHODS)}.\n"
    parts = ["## vitpe\n", *public, "## What they return\n", *returned, "## vitpe.position\n", methods, *position]
    return "\n".join([PYTHON_INTRODUCTION, *parts])


def format_entry(function_or_class: Any, module: str | None) -> str:
    """Format a heading, the description, the parameters and the public members. With a module, the signature too."""
    name = function_or_class.__name__
    docstring = docstring_parser.parse(inspect.getdoc(function_or_class) or "")
    bullets = [f"- `{parameter.arg_name}`: {on_one_line(parameter.description)}" for parameter in docstring.params]
    bullets += [format_member(function_or_class, member_name) for member_name in PUBLIC_MEMBERS.get(name, ())]

    paragraphs: list[str | None] = [f"### {name}"]
    if module:
        call = f"{module}.{name}{format_parameters(function_or_class)}"
        paragraphs.append(f"```text\n{textwrap.fill(call, SIGNATURE_WIDTH, subsequent_indent='    ')}\n```")
    paragraphs += [docstring.short_description, docstring.long_description, "\n".join(bullets)]
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph) + "\n"


def format_member(cls: type, name: str) -> str:
    """Format a method or a property as a bullet, with its docstring."""
    member = getattr(cls, name)
    parameters = "" if isinstance(member, property) else format_parameters(member)
    return f"- `.{name}{parameters}`: {on_one_line(inspect.getdoc(member))}"


def format_parameters(function: Any) -> str:
    """Format a callable's parameters and defaults in brackets, without annotations or `self`."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def formats_page() -> str:
    """Return the page of the file formats, whose lists of fields come from the dataclasses that are stored."""
    template = jinja2.Template(
        FORMATS_TEMPLATE.read_text(), undefined=jinja2.StrictUndefined, keep_trailing_newline=True
    )
    return template.render(
        format=FORMAT,
        model=format_fields(ModelSpec),
        results=format_fields(SweepResults),
        row=format_fields(Row),
        difference=format_fields(Difference),
        training=format_fields(TrainingSummary),
        adapted=format_fields(AdaptResults, STORED_KEYS, skip="curves"),
        table=format_fields(TableProfile),
    )


def format_fields(stored_class: Any, stored_keys: Mapping[str, str] | None = None, skip: str | None = None) -> str:
    """Format a dataclass's fields, under the keys that files have for them. Raises if one has no description."""
    descriptions = field_docs(stored_class)
    names = [field.name for field in fields(stored_class) if field.name != skip]
    rows = [[f"`{(stored_keys or {}).get(name, name)}`", descriptions[name].replace("None", "Null")] for name in names]
    return format_table(["Key", "Meaning"], rows).rstrip()


def format_table(headers: list[str], rows: list[list[str]]) -> str:
    """Format a Markdown table."""
    lines = [headers, ["---"] * len(headers), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def on_one_line(text: str | None) -> str:
    """Replace each run of whitespace by a space."""
    return " ".join((text or "").split())


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page)

"""Write docs/reference.md from the docstrings of the public names. A test fails when the page is out of date."""

import inspect
from pathlib import Path
from typing import Any

import docstring_parser

import vitpe
from vitpe.evaluation.predict import PredictionResults
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.results import Row
from vitpe.exporters.export import Export
from vitpe.models.vit import ViT
from vitpe.training.train import Run

INTRODUCTION = """# Python reference

These names, and those of [`vitpe.position`](position.md#python), keep working in every later release. The rest of the
package is internal. [The guide](python.md) shows them in use. A wrong argument raises a `ValueError`.
`scripts/python_reference.py` writes this page.
"""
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
    "Classifier": ("forward", "compute_loss", "predict_step", "load_from_checkpoint"),
    "ImageDataModule": ("classes", "multi_label", "class_weights", "follow", "test_dataloader"),
}


def page() -> str:
    """Return the whole page as Markdown."""
    public = [format_entry(getattr(vitpe, name), with_signature=True) for name in vitpe.__all__]
    returned = [format_entry(cls, with_signature=False) for cls in RETURNED_CLASSES]
    return "\n".join([INTRODUCTION, "## Names\n", *public, "## What they return\n", *returned])


def format_entry(function_or_class: Any, with_signature: bool) -> str:
    """Format a heading, the signature, the description, and a list of the parameters and public members."""
    name = function_or_class.__name__
    docstring = docstring_parser.parse(inspect.getdoc(function_or_class) or "")
    bullets = [f"- `{parameter.arg_name}`: {on_one_line(parameter.description)}" for parameter in docstring.params]
    bullets += [format_member(function_or_class, member_name) for member_name in PUBLIC_MEMBERS.get(name, ())]

    paragraphs: list[str | None] = [f"### {name}"]
    if with_signature:
        paragraphs.append(f"```\nvitpe.{name}{format_parameters(function_or_class)}\n```")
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


def on_one_line(text: str | None) -> str:
    """Replace each run of whitespace by a space."""
    return " ".join((text or "").split())


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/reference.md").write_text(page())

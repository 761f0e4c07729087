"""Write docs/reference.md from the docstrings of the public names. A test fails when the page is out of date."""

import inspect
from pathlib import Path
from typing import Any

from docstring_parser import parse

import vitpe
from vitpe.evaluation.report.results import Results
from vitpe.evaluation.results import Row
from vitpe.exporters.export import Export
from vitpe.models.vit import ViT
from vitpe.training.run import Run

HEAD = """# Python reference

These names, and those of [`vitpe.position`](position.md#python), keep working in every later release. The rest of the
package is internal. [The guide](python.md) shows them in use. A wrong argument raises a `ValueError`.
`scripts/python_reference.py` writes this page.
"""
RETURNED = (ViT, Results, Row, Run, Export)
MEMBERS = {
    "ViT": "size preprocessing classes pretrained_cfg forward_features forward_head set_grad_checkpointing",
    "Results": "save",
    "Classifier": "forward compute_loss predict_step load_from_checkpoint",
    "ImageDataModule": "classes multi_label class_weights follow test_dataloader",
}


def call(name: str, thing: Any) -> str:
    parameters = [each.replace(annotation=each.empty) for each in inspect.signature(thing).parameters.values()]
    return f"{name}{inspect.Signature([each for each in parameters if each.name != 'self'])}"


def entry(thing: Any, public: bool) -> str:
    name, described = thing.__name__, parse(inspect.getdoc(thing) or "")
    signature = f"```\n{call(f'vitpe.{name}', thing)}\n```" if public else None
    lines = [f"- `{each.arg_name}`: {' '.join((each.description or '').split())}" for each in described.params]
    for member in MEMBERS.get(name, "").split():
        found = getattr(thing, member)
        shown = member if isinstance(found, property) else call(member, found)
        lines.append(f"- `.{shown}`: {' '.join((inspect.getdoc(found) or '').split())}")
    parts = (f"### {name}", signature, described.short_description, described.long_description, "\n".join(lines))
    return "\n\n".join(part for part in parts if part) + "\n"


def page() -> str:
    public = [entry(getattr(vitpe, name), True) for name in vitpe.__all__]
    return "\n".join([HEAD, "## Names\n", *public, "## What they return\n", *(entry(kind, False) for kind in RETURNED)])


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs/reference.md").write_text(page())

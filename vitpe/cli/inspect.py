"""Show what a position embedding has learned, in a vision, text or speech model.

examples:
  vitpe inspect runs/quickstart --size 48
  vitpe inspect openai-community/gpt2 --out reports/gpt2
"""

from vitpe.cli.parser import SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.models.config import Architecture
from vitpe.utils.console import show


def run(arguments: list[str]) -> None:
    """Run `vitpe inspect`."""
    options = build_parser().parse(arguments)

    from vitpe.analysis.inspect import inspect
    from vitpe.analysis.summary import print_profile

    inspections, folder = inspect(**options)
    for inspection in inspections:
        print_profile(inspection.profile)
    show(f"Wrote table.json and report.html to {folder}.")


def build_parser() -> CommandParser:
    """Return the parser of `vitpe inspect`."""
    parser = CommandParser("inspect", "SOURCE", __doc__)
    parser.add("source", SOURCE_HELP)
    parser.add("--out", "The folder for table.json and report.html. By default, a new one under reports/.")
    parser.add("--size", f"Also show what each resampling method does. {SIZE_HELP} For a sequence, a length.")
    parser.add_section(Architecture, "model")
    return parser

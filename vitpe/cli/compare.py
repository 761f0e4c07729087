"""Train variants of one config over several seeds, and compare them across sizes in one report.

The config is a run's, with two more keys:
  seeds: [0, 1, 2]
  variants:
    table: {}
    rope: {model.position: none, model.relative: rope}
A variant's keys win over the files' and the flags'. Run the command again, and it goes on where it stopped.

example:
  vitpe compare --config schemes.yaml --out studies/schemes
"""

from vitpe.cli.allocator import keep_freed_memory
from vitpe.cli.parser import CommandParser
from vitpe.cli.runs import add_config_option, under_flags
from vitpe.config.schema import RunConfig
from vitpe.errors import UserError, did_you_mean
from vitpe.utils.console import show


def run(arguments: list[str]) -> None:
    parser = CommandParser("compare", "--config NAME --out FOLDER", __doc__)
    add_config_option(parser)
    parser.add("--seeds", "In place of the config's. By default 0 1 2.", type=int, nargs="+")
    parser.add("--only", "Compare only the variants of these names.", nargs="+")
    parser.add_section(RunConfig, skip=("seed",), common=("out", "data.dataset"))
    flags = parser.parse(arguments)
    only = flags.pop("only", None)
    settings = under_flags(flags)
    if only and isinstance(variants := settings.get("variants"), dict):
        for name in set(only) - set(variants):
            raise UserError(f"The config has no variant '{name}'.{did_you_mean(name, variants)}")
        settings["variants"] = {name: variants[name] for name in only}
    from vitpe.training.compare import compare
    from vitpe.training.comparison_report import print_comparison

    keep_freed_memory()
    comparison, folder = compare(settings)
    print_comparison(comparison)
    show(f"\nWrote comparison.json, comparison.csv and report.html to {folder}.")

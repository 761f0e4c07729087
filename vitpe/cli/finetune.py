"""Start from weights, with a new size, patch, data set or head, and a fresh schedule.

A source that was trained here brings its data and recipe. The defaults listed below are those of vitpe train;
--print_config shows a fine-tune's own.

examples:
  vitpe finetune runs/quickstart --size 48 --out runs/quickstart48
  vitpe finetune facebook/dinov2-small --data.dataset imagenette --size 112
"""

from vitpe.cli.parser import SOURCE_HELP, CommandParser
from vitpe.cli.runs import add_run_options, print_run, quieten_lightning, under_flags


def run(arguments: list[str]) -> None:
    parser = CommandParser("finetune", "SOURCE", __doc__)
    parser.add("source", SOURCE_HELP, nargs="?")
    add_run_options(parser, skip=("source",))
    flags = parser.parse(arguments)
    only_print = flags.pop("print_config", False)
    if flags.get("source") is None:
        flags.pop("source", None)
    from vitpe.config.resolve import finetune_config
    from vitpe.workflows.finetune import finetune

    quieten_lightning()
    config, source = finetune_config(under_flags(flags), will_run=not only_print)
    if only_print:
        print(config.to_yaml(), end="")
    else:
        print_run(*finetune(config, source))

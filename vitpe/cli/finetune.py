"""Start from weights, with a new size, patch, data set or head, and a fresh schedule.

The defaults below are for weights from elsewhere. A run of vitpe's brings its own data and recipe, at a fifth of
the rate. --print_config shows what a command comes to.

examples:
  vitpe finetune runs/quickstart --size 48 --out runs/quickstart48
  vitpe finetune facebook/dinov2-small --data.dataset imagenette --size 112
"""

from vitpe.cli.parser import SOURCE_HELP, CommandParser
from vitpe.cli.runs import add_run_options, run_and_print, under_flags
from vitpe.config.resolve import fine_tuning_defaults
from vitpe.config.schema import RunConfig
from vitpe.errors import UserError

_COMMON = (
    "data.dataset",
    "size",
    "out",
    "tune",
    "trainer.max_epochs",
    "data.batch_size",
    "optim.lr",
    "optim.layer_decay",
)


def run(arguments: list[str]) -> None:
    parser = CommandParser("finetune", "SOURCE", __doc__)
    parser.add("source", SOURCE_HELP, nargs="?")
    add_run_options(parser)
    parser.add_section(RunConfig, skip=("source",), common=_COMMON, defaults=fine_tuning_defaults())
    flags = parser.parse(arguments)
    only_print = flags.pop("print_config", False)
    said = under_flags({key: value for key, value in flags.items() if key != "source" or value is not None})
    if said.get("source") is None:
        raise UserError("Name the weights to start from: vitpe finetune SOURCE --size 48")
    run_and_print(said, only_print)

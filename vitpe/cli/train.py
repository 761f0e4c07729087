"""Train a ViT from a config, and score it across sizes.

examples:
  vitpe train --config quickstart.yaml
  vitpe train --config vit_small.yaml --data.dataset photos --trainer.max_epochs 30 --out runs/photos
  vitpe train --resume runs/photos
"""

from pathlib import Path

from vitpe.cli.parser import CommandParser
from vitpe.cli.runs import add_run_options, run_and_print, under_flags
from vitpe.config.schema import RunConfig

_COMMON = (
    "data.dataset",
    "size",
    "out",
    "model.name",
    "trainer.max_epochs",
    "data.batch_size",
    "optim.lr",
    "trainer.devices",
)


def run(arguments: list[str]) -> None:
    parser = CommandParser("train", "--config NAME", __doc__)
    add_run_options(parser)
    parser.add("--resume", "Go on with the interrupted run in this folder, unchanged.")
    parser.add_section(RunConfig, common=_COMMON)
    flags = parser.parse(arguments)
    only_print, resuming = flags.pop("print_config", False), flags.pop("resume", None)
    run_and_print(under_flags(flags), only_print, Path(resuming).expanduser() if resuming else None)

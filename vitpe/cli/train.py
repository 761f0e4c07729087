"""Train a ViT from a config, and score it across sizes.

examples:
  vitpe train --config quickstart.yaml
  vitpe train --config vit_small.yaml --data.dataset photos --trainer.max_epochs 30 --out runs/photos
  vitpe train --resume runs/photos
"""

import os
from pathlib import Path

from vitpe.cli.parser import CommandParser
from vitpe.cli.runs import add_run_options, print_run, quieten_lightning, under_flags
from vitpe.config.run import RunConfig
from vitpe.config.stored import resume_config
from vitpe.console import note
from vitpe.settings import build


def run(arguments: list[str]) -> None:
    parser = CommandParser("train", "--config NAME", __doc__)
    parser.add("--resume", "Go on with the interrupted run in this folder, unchanged.")
    add_run_options(parser)
    flags = parser.parse(arguments)
    only_print, resuming = flags.pop("print_config", False), flags.pop("resume", None)
    settings = under_flags(flags)
    folder = Path(resuming).expanduser() if resuming else None
    config = resume_config(folder, settings) if folder else build(RunConfig, settings)
    if only_print:
        print(config.to_yaml(), end="")
        return
    _announce(config)
    from vitpe.workflows.train import resume, train

    quieten_lightning()
    print_run(*(resume(folder, config) if folder else train(config)))


def _announce(config: RunConfig) -> None:
    """The imports that follow take seconds. The ranks have not met yet, so the environment tells them apart."""
    first_rank = all(os.environ.get(name, "0") == "0" for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
    if first_rank and config.model.name and config.data.dataset:
        note(f"Loading PyTorch, to train {config.model.name} on {config.data.dataset}.")

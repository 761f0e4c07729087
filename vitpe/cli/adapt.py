"""Distill a model at its native size into the same model at a new size. Labels help, and are not needed.

Give a size, or a budget for which it searches sizes and patch sizes. The result is a folder that stock timm opens,
and that every vitpe command takes as SOURCE. Ctrl-C writes the best model so far.

examples:
  vitpe adapt google/vit-base-patch16-224 --size 96 --data.dataset photos --out vit96
  vitpe adapt google/vit-base-patch16-224 --within 2 --data.dataset photos
  vitpe adapt google/vit-base-patch16-224 --compute 0.33 --data.dataset photos --minutes 60
  vitpe adapt --resume vit96
"""

from pathlib import Path
from typing import TYPE_CHECKING

import vitpe
from vitpe.choices import ADAPT_MINUTES
from vitpe.cli.allocator import keep_freed_memory
from vitpe.cli.parser import NATIVE_SIZE_HELP, SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.data.config import CACHE_KEYS, DataConfig
from vitpe.errors import UserError
from vitpe.sizes import format_size, parse_size
from vitpe.utils.atomic import unused_folder
from vitpe.utils.console import show
from vitpe.utils.run_folder import short_name

if TYPE_CHECKING:
    from vitpe.models.vit import ViT


def run(arguments: list[str]) -> None:
    """Run `vitpe adapt`."""
    options = build_parser().parse(arguments)

    source = options.pop("source", None)
    if source and "resume" not in options and "out" not in options:
        name = f"{short_name(source)}_adapted"
        if "size" in options:
            name += f"_{format_size(parse_size(options['size']))}"
        options["out"] = unused_folder(f"runs/{name}")
    if options.pop("no_flip", False):
        if options.get("flip"):
            raise UserError("Give --flip or --no_flip, and not both.")
        options["flip"] = False
    if options.pop("no_labels", False):
        options["labels"] = False
    options["architecture"] = options.pop("model", None)
    options.setdefault("devices", 1)

    folder = Path(options.get("resume") or options.get("out", "")).expanduser()

    from vitpe.adaptation.adapt import AdaptTerminated, BudgetMissed

    keep_freed_memory()
    try:
        model = vitpe.adapt(source, **options)
    except (AdaptTerminated, BudgetMissed) as error:
        _show_results(error.model, folder)
        raise
    _show_results(model, folder)
    if not model.provenance.history["adapted"]["finished"]:
        raise KeyboardInterrupt


def build_parser() -> CommandParser:
    """Return the parser of `vitpe adapt`."""
    parser = CommandParser("adapt", "SOURCE (--size SIZE | --within POINTS | --compute SHARE)", __doc__)
    parser.add("source", SOURCE_HELP, nargs="?")
    parser.add("--size", SIZE_HELP)
    parser.add("--within", "Search for the cheapest model that loses no more than this many points.", type=float)
    parser.add("--compute", "Search for the best model at this share of the native compute, such as 0.33.", type=float)
    parser.add("--patch", "With --size, a new patch size.", common=False)
    parser.add("--out", "The folder to write. By default, a new one under runs/.")
    parser.add("--minutes", f"The time to take. By default at most {ADAPT_MINUTES}.", type=float)
    parser.add("--passes", "In place of a time, the compute to take, in native forward passes.", type=float)
    parser.add("--steps", "In place of a time, the training steps to take.", type=int, common=False)
    parser.add("--no_labels", "Neither learn from the labels, nor search by them.", action="store_true", common=False)
    parser.add("--resume", "Continue the interrupted job in this folder, unchanged.")
    flip_help = "Mirror the images at random. By default, only for a named dataset or a model of ImageNet or CIFAR-10."
    parser.add("--flip", flip_help, action="store_true")
    parser.add("--no_flip", "Never mirror the images.", action="store_true", common=False)
    parser.add("--native_size", NATIVE_SIZE_HELP, common=False)
    parser.add("--devices", "Train on this many devices on each node.", type=int)
    parser.add("--num_nodes", "Machines, for a job that SLURM starts.", type=int, common=False)
    parser.add_model_options()
    parser.add_section(DataConfig, "data", skip=("balance", *CACHE_KEYS), common=("dataset",))
    return parser


def _show_results(model: "ViT", folder: Path) -> None:
    from vitpe.adaptation.report import PAGE, format_results
    from vitpe.adaptation.state import SUBFOLDER, AdaptResults

    show(f"\n{format_results(AdaptResults.from_dict(model.provenance.history['adapted']))}")
    show(f"\nWrote {folder}, with its report in {folder / SUBFOLDER / PAGE}. Open it with:")
    show(f"  timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)")

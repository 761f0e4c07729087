"""Teach a model at a new size what it sees at its native size. No labels are needed.

Give a size, or a budget for which it searches sizes and patch sizes. The result is a folder that stock timm opens,
and that every vitpe command takes as SOURCE. Ctrl-C writes the best model so far.

examples:
  vitpe adapt google/vit-base-patch16-224 --size 96 --data.dataset photos --out vit96
  vitpe adapt google/vit-base-patch16-224 --within 2 --data.dataset photos
  vitpe adapt google/vit-base-patch16-224 --compute 0.33 --data.dataset photos --minutes 60
  vitpe adapt --resume vit96
"""

from pathlib import Path

from vitpe.choices import ADAPT_MINUTES
from vitpe.cli.allocator import keep_freed_memory
from vitpe.cli.parser import NATIVE_SIZE_HELP, SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.data.config import CACHE_KEYS, DataConfig
from vitpe.errors import Stopped
from vitpe.sizes import format_size, parse_size
from vitpe.utils.console import show


def run(arguments: list[str]) -> None:
    parser = CommandParser("adapt", "SOURCE (--size SIZE | --within POINTS | --compute SHARE)", __doc__)
    parser.add("source", SOURCE_HELP, nargs="?")
    parser.add("--size", SIZE_HELP)
    parser.add("--within", "Search for the cheapest model that loses no more than this many points.", type=float)
    parser.add("--compute", "Search for the best model at this share of the native compute, such as 0.33.", type=float)
    parser.add("--patch", "With --size, a new patch size.", common=False)
    parser.add("--out", "The folder to write. By default, a new one under runs/.")
    parser.add(
        "--minutes", f"The time to take. By default at most {ADAPT_MINUTES}, unless --steps is given.", type=float
    )
    parser.add("--steps", "Training steps. Unlike a time budget, this repeats exactly.", type=int)
    parser.add("--resume", "Go on with the interrupted job in this folder, unchanged.")
    flip_help = "Mirror the images at random. By default, only for a named set or a model of ImageNet or CIFAR-10."
    parser.add("--flip", flip_help, action="store_true")
    parser.add("--no_flip", "Never mirror the images.", action="store_true", common=False)
    parser.add("--native_size", NATIVE_SIZE_HELP, common=False)
    parser.add("--devices", "Train on this many devices on each node.", type=int)
    parser.add("--num_nodes", "Machines, for a job that SLURM starts.", type=int, common=False)
    parser.add_model_options()
    parser.add_section(DataConfig, "data", skip=("balance", *CACHE_KEYS), common=("dataset",))
    options = parser.parse(arguments)
    from vitpe.adaptation.adapt import run_adapt
    from vitpe.adaptation.report import PAGE, adaptation_text
    from vitpe.adaptation.state import FOLDER
    from vitpe.utils.atomic import unused_folder
    from vitpe.utils.run_folder import short_name

    source = options.pop("source", None)
    if source and "resume" not in options:
        size = f"_{format_size(parse_size(options['size']))}" if "size" in options else ""
        options.setdefault("out", unused_folder(f"runs/{short_name(source)}_adapted{size}"))
    if options.pop("no_flip", False):
        options["flip"] = False
    options["architecture"] = options.pop("model", None)
    keep_freed_memory()
    adapted = run_adapt(source, devices=options.pop("devices", 1), **options)
    folder = Path(options.get("resume") or options["out"]).expanduser()
    show(f"\n{adaptation_text(adapted.record)}")
    show(f"\nWrote {folder}, with its report in {folder / FOLDER / PAGE}. Open it with:")
    show(f"  timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)")
    if adapted.stop is not None:
        raise adapted.stop if isinstance(adapted.stop, Stopped) else KeyboardInterrupt

"""Teach a model at a new size what it sees at its native size. No labels are needed.

The result is a folder that stock timm opens, and that every vitpe command takes as SOURCE.

example:
  vitpe adapt google/vit-base-patch16-224 --size 96 --data.dataset photos --out vit96
"""

from pathlib import Path

from vitpe.choices import ADAPT_MINUTES
from vitpe.cli.parser import NATIVE_SIZE_HELP, SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.console import show
from vitpe.data.config import CACHE_KEYS, DataConfig
from vitpe.sizes import format_size, parse_size


def run(arguments: list[str]) -> None:
    parser = CommandParser("adapt", "SOURCE --size SIZE --data.dataset FOLDER", __doc__)
    parser.add("source", SOURCE_HELP)
    parser.add("--size", SIZE_HELP, required=True)
    parser.add("--out", "The folder to write. By default, a new one under runs/.")
    parser.add("--minutes", f"The most time to take. By default {ADAPT_MINUTES}, unless --steps is given.", type=float)
    parser.add("--steps", "Training steps. Unlike a time budget, this repeats exactly.", type=int)
    parser.add("--no_flip", "Never mirror the images. For text, digits and the like.", action="store_true")
    parser.add("--native_size", NATIVE_SIZE_HELP, common=False)
    parser.add_model_options()
    parser.add_section(
        DataConfig, "data", skip=("batch_size", "limit_val", "balance", *CACHE_KEYS), common=("dataset",)
    )
    options = parser.parse(arguments)
    from vitpe.folders import short_name, unused_folder
    from vitpe.transfer.adapt import Adaptation
    from vitpe.workflows.adapt import adapt

    source, size = options.pop("source"), format_size(parse_size(options["size"]))
    folder = Path(options.setdefault("out", unused_folder(f"runs/{short_name(source)}_adapted_{size}"))).expanduser()
    model = adapt(source, flip=not options.pop("no_flip", False), architecture=options.pop("model", None), **options)
    record = Adaptation(**model.provenance.history["adapted"])
    show(
        f"Agreement (%) at {format_size(record.size)} with the model at {format_size(record.native_size)}, "
        f"on {record.held_out} held-out images, before and after {record.steps:,} steps:"
    )
    for name, agreement in record.agreement.items():
        show(f"  {name:<8}{agreement:5.1f}" + ("  (kept)" if name == record.kept else ""))
    if record.kept == "auto":
        show("Training did not improve on auto. More images or more time may.")
    show(f"Wrote {folder}. Open it with:\n  timm.create_model({f'local-dir:{folder}'!r}, pretrained=True)")

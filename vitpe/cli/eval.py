"""Score models across sizes and methods, and say which to use and whether to train.

examples:
  vitpe eval runs/quickstart
  vitpe eval runs/quickstart --sizes 16 28 24x48 --methods timm auto --out reports/a
  vitpe eval google/vit-base-patch16-224 vit96 --sizes 96 --data.dataset imagenet
"""

from vitpe.cli.parser import CALIBRATION_HELP, METHOD_HELP, NATIVE_SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.data.config import CACHE_KEYS, DataConfig
from vitpe.utils.console import show


def run(arguments: list[str]) -> None:
    """Run `vitpe eval`, and print the results."""
    options = build_parser().parse(arguments)
    # Imported after parsing, so that --help does not wait for torch.
    from vitpe.evaluation.evaluate import evaluate
    from vitpe.utils.atomic import unused_folder
    from vitpe.utils.run_folder import short_name

    sources = options.pop("sources")
    architecture = options.pop("model", None)
    options.setdefault("devices", 1)
    options.setdefault("out", unused_folder(f"reports/{short_name(sources[0])}"))
    results = evaluate(sources, architecture=architecture, **options)

    show(f"\n{results}")
    show(f"\nWrote report.html, results.json and the CSV files to {options['out']}.")
    if results.partial:
        # The sweep caught the interrupt to save its work, and the exit status still has to report it.
        raise KeyboardInterrupt


def build_parser() -> CommandParser:
    """Return the parser of `vitpe eval`."""
    parser = CommandParser("eval", "SOURCE [SOURCE ...]", __doc__)
    parser.add("sources", f"{SOURCE_HELP} The first is the reference for the rest.", nargs="+")
    parser.add("--sizes", "Each 224 or HEIGHTxWIDTH. By default, half to twice the native size.", nargs="+")
    parser.add("--methods", f"all, or any of {METHOD_HELP} By default: its own, crop, auto and rescale.", nargs="+")
    parser.add("--out", "The folder for the results. By default, a new one under reports/.")
    parser.add("--native_size", NATIVE_SIZE_HELP, common=False)
    parser.add(
        "--calibration",
        f"{CALIBRATION_HELP} By default, the training split; none chooses as export does.",
        common=False,
    )
    parser.add("--knn", "Score by nearest neighbours even if the model has a head.", action="store_true")
    parser.add(
        "--mask_logits", "Rule out the outputs for classes that the data lacks.", action="store_true", common=False
    )
    parser.add("--devices", "Share the images among this many devices on each node.", type=int)
    parser.add("--num_nodes", "Machines, for a job that SLURM starts.", type=int, common=False)
    parser.add_model_options()
    parser.add_section(DataConfig, "data", skip=("balance", *CACHE_KEYS), common=("dataset", "limit_val"))
    return parser

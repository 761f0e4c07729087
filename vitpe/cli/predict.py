"""Give the likeliest classes of images, or their embeddings.

examples:
  vitpe predict runs/photos cat.jpg more/ --size 64
  vitpe predict runs/photos photos --out answers.csv
  vitpe predict facebook/dinov2-small photos --embeddings features.npz
"""

from typing import TYPE_CHECKING

from vitpe.cli.parser import CALIBRATION_HELP, METHOD_HELP, NATIVE_SIZE_HELP, SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.data.config import PreprocessingConfig
from vitpe.errors import UserError
from vitpe.utils.console import show

if TYPE_CHECKING:
    from vitpe.evaluation.prediction_files import ClassProbability


def run(arguments: list[str]) -> None:
    """Run `vitpe predict`, and print the predictions or the names of the files that hold them."""
    options = build_parser().parse(arguments)
    # Imported after parsing, so that --help does not wait for torch.
    from vitpe.evaluation.prediction_files import predict_files

    counts = predict_files(show=_print_prediction, **options)

    interrupted = counts.num_done < counts.num_files
    written = [options[key] for key in ("out", "embeddings") if key in options]
    if written:
        num_files = f"{counts.num_files:,}"
        if interrupted:
            num_files = f"the first {counts.num_done:,} of {num_files}"
        show(f"Wrote {' and '.join(written)}, for {num_files} files.")
    if interrupted:
        # `predict_files` caught the interrupt to save its work, and the exit status still has to report it.
        raise KeyboardInterrupt
    if counts.num_unreadable:
        raise UserError(
            f"{counts.num_unreadable:,} of {counts.num_files:,} files could not be read. They are named above."
        )


def build_parser() -> CommandParser:
    """Return the parser of `vitpe predict`."""
    parser = CommandParser("predict", "SOURCE IMAGE [IMAGE ...]", __doc__)
    parser.add("source", SOURCE_HELP)
    parser.add("images", "Image files, or folders to search.", nargs="+")
    parser.add("--out", "A .csv or .jsonl file to write, with a row for each image. By default, they are printed.")
    parser.add("--embeddings", "An .npz file to write, with the arrays files and features.")
    parser.add("--per_patch", "Write each patch's embedding, and not the image's pooled one.", action="store_true")
    parser.add("--size", f"{SIZE_HELP} By default, the source's own.")
    parser.add("--method", f"{METHOD_HELP} By default, auto.")
    parser.add("--top", "How many classes to give. By default, 3.", type=int)
    parser.add("--calibration", f"{CALIBRATION_HELP} By default, it chooses without any.", common=False)
    parser.add("--native_size", NATIVE_SIZE_HELP, common=False)
    parser.add_model_options()
    parser.add_section(PreprocessingConfig, "data")
    return parser


def _print_prediction(file: str, top_classes: list["ClassProbability"]) -> None:
    classes = ", ".join(_format_class(top_class) for top_class in top_classes)
    show(f"{file}: {classes}")


def _format_class(top_class: "ClassProbability") -> str:
    """Return a class with its probability, such as "cat 91.2%" or "tench (n01440764) 91.2%"."""
    name = top_class.name
    if top_class.description:
        first_synonym = top_class.description.partition(",")[0]
        name = f"{first_synonym} ({name})"
    return f"{name} {top_class.probability:.1%}"

"""Give the likeliest classes of images, or their embeddings.

examples:
  vitpe predict runs/photos cat.jpg more/ --size 64
  vitpe predict runs/photos photos --out answers.csv
  vitpe predict facebook/dinov2-small photos --embeddings features.npz
"""

from typing import TYPE_CHECKING

from vitpe.cli.parser import METHOD_HELP, SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.data.config import PreprocessingConfig
from vitpe.errors import UserError
from vitpe.utils.console import show

if TYPE_CHECKING:
    from vitpe.evaluation.prediction_files import Guess, Prediction


def run(arguments: list[str]) -> None:
    parser = CommandParser("predict", "SOURCE IMAGE [IMAGE ...]", __doc__)
    parser.add("source", SOURCE_HELP)
    parser.add("images", "Image files, or folders to search.", nargs="+")
    parser.add("--out", "A .csv or .jsonl file to write, with a row for each image. By default, they are printed.")
    parser.add("--embeddings", "An .npz file to write, with the arrays files and features.")
    parser.add("--per_patch", "Write each patch's embedding, and not the image's pooled one.", action="store_true")
    parser.add("--size", f"{SIZE_HELP} By default, the source's own.")
    parser.add("--method", f"{METHOD_HELP} By default, auto.")
    parser.add("--top", "How many classes to give. By default, 3.", type=int)
    parser.add_model_options()
    parser.add_section(PreprocessingConfig, "data")
    options = parser.parse(arguments)
    from vitpe.evaluation.predict import predict

    tally = predict(show=_show, **options)
    if written := [options[key] for key in ("out", "embeddings") if key in options]:
        images = f"{tally.files:,}" if tally.done == tally.files else f"the first {tally.done:,} of {tally.files:,}"
        show(f"Wrote {' and '.join(written)}, for {images} files.")
    if tally.done < tally.files:
        raise KeyboardInterrupt
    if tally.unreadable:
        raise UserError(f"{tally.unreadable:,} of {tally.files:,} files could not be read. They are named above.")


def _show(found: "Prediction") -> None:
    if found.guesses:
        show(f"{found.file}: {', '.join(_words(guess) for guess in found.guesses)}")


def _words(guess: "Guess") -> str:
    name = f"{guess.description.partition(',')[0]} ({guess.name})" if guess.description else guess.name
    return f"{name} {guess.probability:.1%}"

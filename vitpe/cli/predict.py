"""Print the likeliest classes of images, one line each.

example:
  vitpe predict runs/photos cat.jpg more/ --size 64
"""

from typing import TYPE_CHECKING

from vitpe.cli.parser import METHOD_HELP, SIZE_HELP, SOURCE_HELP, CommandParser
from vitpe.console import show
from vitpe.data.config import PreprocessingConfig

if TYPE_CHECKING:
    from vitpe.workflows.predict import Guess


def run(arguments: list[str]) -> None:
    parser = CommandParser("predict", "SOURCE IMAGE [IMAGE ...]", __doc__)
    parser.add("source", SOURCE_HELP)
    parser.add("images", "Image files, or folders to search.", nargs="+")
    parser.add("--size", f"{SIZE_HELP} By default, the source's own.")
    parser.add("--method", f"{METHOD_HELP} By default, the source's own.")
    parser.add("--top", "How many classes to print. By default, 3.", type=int)
    parser.add_model_options()
    parser.add_section(PreprocessingConfig, "data")
    options = parser.parse(arguments)
    from vitpe.workflows.predict import predict

    for path, guesses in predict(**options):
        show(f"{path}: {', '.join(_words(guess) for guess in guesses)}")


def _words(guess: "Guess") -> str:
    name = f"{guess.description.partition(',')[0]} ({guess.name})" if guess.description else guess.name
    return f"{name} {guess.probability:.1%}"

"""`vitpe predict`: the likeliest classes of some images."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from vitpe.console import note
from vitpe.data.loading.views import View, ViewBatches, read_batches
from vitpe.data.readers.listing import list_images
from vitpe.data.split import Split
from vitpe.errors import UserError, require_range
from vitpe.hardware import choose_hardware
from vitpe.settings import Settings
from vitpe.sizes import SizeLike, parse_size
from vitpe.transfer.inference import images_per_pass, infer
from vitpe.transfer.methods import apply_move
from vitpe.workflows.moves import Mover
from vitpe.workflows.sources import open_source


@dataclass
class Guess:
    name: str
    description: str
    probability: float


def predict(
    source: str,
    images: Sequence[str],
    *,
    size: SizeLike | None = None,
    method: str | None = None,
    top: int = 3,
    model: Settings | None = None,
    data: Settings | None = None,
    device: str = "auto",
    precision: str = "auto",
) -> Iterator[tuple[str, list[Guess]]]:
    """Each image's path and guesses. Unreadable files are named, and raise an error after all the others are done."""
    require_range("--top", top, 1)
    files = Split.of_files("images", "", [path for given in images for path in _expand(Path(given).expanduser())])
    hardware = choose_hardware(device, precision)
    loaded = open_source(source, model, data)
    spec, hardware = loaded.model.spec, hardware.suited_to(loaded.model)
    if not spec.classes:
        raise UserError(f"{source} has no classifier. Train one with: vitpe finetune {source} --data.dataset FOLDER")
    view = View(spec.size if size is None else parse_size(size), spec.preprocessing)
    moved = apply_move(loaded.model, Mover(loaded.model, hardware).plan(view.size, method)).to(hardware.device)
    note(f"{loaded.report()}\nRunning on {hardware.explained}.")

    unreadable: list[str] = []
    batches = ViewBatches(files, [view], min(images_per_pass(moved, hardware), 128))
    for batch in read_batches(batches, "Classifying", None, hardware.device, unreadable):
        logits = infer(moved, batch.views[0], hardware)
        best = (logits.sigmoid() if spec.multi_label else logits.softmax(1)).topk(min(top, len(spec.classes)))
        for index, chances, outputs in zip(*(part.tolist() for part in (batch.indices, *best)), strict=True):
            names = [spec.classes[output] for output in outputs]
            guesses = zip(names, chances, strict=True)
            yield (
                files.images.name(index),
                [Guess(name, spec.descriptions.get(name, ""), chance) for name, chance in guesses],
            )
    if unreadable:
        raise UserError(f"{len(unreadable)} of {len(files)} files could not be read. They are named above.")


def _expand(path: Path) -> list[str]:
    if path.is_file():
        return [str(path)]
    if not path.is_dir():
        raise UserError(f"There is no file or folder {path}. Give images, or folders of them.")
    if not (found := list_images(path)):
        raise UserError(f"There are no images in {path}. Give images, or folders of them.")
    return [str(path / name) for name in found]

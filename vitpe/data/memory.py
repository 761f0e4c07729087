"""Decoding a small split once."""

from dataclasses import replace

import numpy as np
from PIL import Image

from vitpe.console import note, progress_bar
from vitpe.data.decode import UnreadableImage
from vitpe.data.split import Split
from vitpe.errors import UserError

_SAMPLE = 32


def keep_in_memory(split: Split, gigabytes: float, short_side: int | None = None) -> Split:
    """The split as uint8 pixels if they fit, else unchanged. Unreadable files are named and left out.

    Images are shrunk to `short_side`, where it is given, to save the memory for detail that no crop would use.
    """
    if not split.on_disk:
        return split
    room = gigabytes * 2**30
    sample = []
    for index in np.linspace(0, len(split) - 1, min(len(split), _SAMPLE), dtype=int):
        try:
            sample.append(_pixels(split.image(index), short_side).nbytes)
        except UnreadableImage:
            continue
    if sample and np.mean(sample) * len(split) > room:
        return split

    decoded: dict[int, np.ndarray] = {}
    with progress_bar() as bar:
        for index in bar.track(range(len(split)), task_id=bar.add_task(f"Decoding {split.name}", detail="")):
            try:
                decoded[index] = _pixels(split.image(index), short_side)
            except UnreadableImage as error:
                note(f"Left out {error}")
                continue
            room -= decoded[index].nbytes
            if room < 0:
                return split
    if not decoded:
        raise UserError(f"No image in {split.folder} can be read. vitpe check lists the causes.")
    if len({pixels.shape for pixels in decoded.values()}) == 1:
        images = np.stack(list(decoded.values()))
    else:
        images = np.fromiter(decoded.values(), dtype=object, count=len(decoded))
    return replace(split, images=images, labels=split.labels[list(decoded)])


def _pixels(image: Image.Image, short_side: int | None) -> np.ndarray:
    if short_side and (factor := short_side / min(image.size)) < 1:
        image = image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)
    return np.asarray(image)

"""The README.md of an export: what the model is, what it scored, and how to load it."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from vitpe.checkpoints.files import read_json
from vitpe.exporters.formats import TRANSFORMERS, Format
from vitpe.models.cost import forward_flops
from vitpe.models.vit import ViT
from vitpe.report.page import render_text
from vitpe.utils.atomic import write_atomically
from vitpe.utils.console import printable
from vitpe.utils.private_paths import public_name

logger = logging.getLogger(__name__)

CARD = "README.md"
_MOST_CLASSES = 100
_CROPS = {
    "center": "Resize each image, keeping its shape, until it covers {scaled}, and cut out the central {size}",
    "squash": "Stretch each image to {scaled}, and cut out the central {size}",
    "border": "Resize each image, keeping its shape, until it fits {scaled}, and pad or cut it to {size}",
}


def write_card(model: ViT, kind: Format, folder: Path, stage: Path, source: str, story: Sequence[str]) -> None:
    """Write the card of `folder` into `stage`, unless it has a README.md. `story` is what was done to the source."""
    if (folder / CARD).exists():
        logger.info(f"{folder / CARD} is there already, so no model card was written.")
        return
    spec, made, how = model.spec, model.provenance, model.preprocessing
    size, scaled = ("{}x{}".format(*sides) for sides in (spec.size, how.resized_size(spec.size)))
    crop = _CROPS[how.crop_mode].format(size=size, scaled=scaled)
    base, dataset = (made.recipe or {}).get("source"), (made.data or {}).get("dataset")
    names = [f"{name}: {spec.descriptions[name]}" if name in spec.descriptions else name for name in spec.classes]
    text = render_text(
        "card.md",
        model=model,
        kind=kind,
        title=_plain(folder.resolve().name),
        source=_plain(public_name(source)),
        base=base and _plain(public_name(base)),
        dataset=dataset and _plain(public_name(dataset)),
        story=[_plain(line) for line in story],
        score=_plain(made.scores[0].words) if made.scores else None,
        size=size,
        crop=crop.partition(", and cut")[0] if how.crop_mode == "squash" and size == scaled else crop,
        parameters=sum(weight.numel() for weight in model.parameters()),
        gflops=forward_flops(model, spec.size) / 1e9,
        classes=[printable(json.dumps(name, ensure_ascii=False)) for name in names[:_MOST_CLASSES]],
        example=prediction_code(model, kind, stage, folder.resolve().name),
    )
    write_atomically(stage / CARD, text)


def prediction_code(model: ViT, kind: Format, export: Path, folder: str) -> str:
    """Return Python that defines `predict(path)`, from an image file to probabilities, with no use of vitpe.

    Args:
        export: Where the export's files are now.
        folder: Where the code is to find them.
    """
    architecture = read_json(export / "config.json")["architectures"][0] if kind is TRANSFORMERS else None
    return render_text(
        "predict.py",
        spec=model.spec,
        preprocessing=model.preprocessing,
        format=kind,
        architecture=architecture,
        folder=folder,
        repr=repr,
    )


def remove_card(folder: Path) -> None:
    """Only one that vitpe wrote."""
    if (folder / CARD).is_file() and b"tags: [vision-transformer, vitpe]" in (folder / CARD).read_bytes():
        (folder / CARD).unlink()


def _plain(text: str) -> str:
    """Users' text, which Markdown is to show as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text).replace("\n", " "))

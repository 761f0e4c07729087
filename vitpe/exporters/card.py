"""Write an export's model card: a README.md that says what the model is, what it scored, and how to run it.

The text is in vitpe/report/card.md.jinja, and its example code in vitpe/report/predict.py.jinja.
"""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path

from vitpe.checkpoints.folder import read_json
from vitpe.exporters.formats import TRANSFORMERS, ExportFormat
from vitpe.exporters.timm import CONFIG_FILE
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT, forward_flops
from vitpe.report.page import render_template
from vitpe.utils.atomic import write_atomically
from vitpe.utils.console import printable
from vitpe.utils.private_paths import public_name

logger = logging.getLogger(__name__)

CARD_FILE = "README.md"
_MAX_LISTED_CLASSES = 100
# The line of a card's front matter that tells it from a user's README.md.
_VITPE_TAGS = b"tags: [vision-transformer, vitpe]"
# An underscore between two letters or digits is not markup.
_MARKDOWN_SYNTAX = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")


def write_card(
    model: ViT,
    export_format: ExportFormat,
    folder: Path,
    staging_dir: Path,
    *,
    source: str,
    origin_notes: Sequence[str],
) -> None:
    """Write the model card of an export, unless its folder has a README.md already.

    Args:
        model: The exported model.
        export_format: The format that it was written in.
        folder: The export's final folder, after which the card is titled.
        staging_dir: Where the export's files wait until they are complete. The card is written here.
        source: The name of the SOURCE that the model came from.
        origin_notes: Sentences that say what was done to the source.
    """
    if (folder / CARD_FILE).exists():
        logger.info(f"{folder / CARD_FILE} is there already, so no model card was written.")
        return
    provenance = model.provenance
    folder_name = folder.resolve().name
    recipe = provenance.recipe or {}
    data_settings = provenance.data or {}
    card = render_template(
        "card.md",
        model=model,
        format=export_format,
        title=_escape_markdown(folder_name),
        source=_display_name(source),
        base_model=_display_name(recipe.get("source")),
        dataset=_display_name(data_settings.get("dataset")),
        origin_notes=[_escape_markdown(note) for note in origin_notes],
        score=_escape_markdown(provenance.scores[0].text) if provenance.scores else None,
        num_parameters=sum(parameter.numel() for parameter in model.parameters()),
        gflops=forward_flops(model, model.size) / 1e9,
        class_names=_list_classes(model.spec),
        prediction_code=render_prediction_code(model, export_format, staging_dir, load_from=folder_name),
    )
    write_atomically(staging_dir / CARD_FILE, card)


def render_prediction_code(model: ViT, export_format: ExportFormat, export_dir: Path, load_from: str) -> str:
    """Return Python source that defines `predict(path)`, from an image file to probabilities, without vitpe.

    For a model with a classifier it also defines `classes`.

    Args:
        model: The exported model.
        export_format: The format that it was written in.
        export_dir: Where the export's files are at present.
        load_from: The path from which the code will load them.
    """
    transformers_class = None
    if export_format is TRANSFORMERS:
        transformers_class = read_json(export_dir / CONFIG_FILE)["architectures"][0]
    return render_template(
        "predict.py",
        spec=model.spec,
        preprocessing=model.preprocessing,
        format=export_format,
        transformers_class=transformers_class,
        folder=load_from,
        repr=repr,
    )


def remove_card(folder: Path) -> None:
    """Delete the folder's README.md, but only if it is a model card that vitpe wrote."""
    card_path = folder / CARD_FILE
    if card_path.is_file() and _VITPE_TAGS in card_path.read_bytes():
        card_path.unlink()


def _list_classes(spec: ModelSpec) -> list[str]:
    """Return the first classes with their descriptions, each quoted so that it stays on one line of a code block."""
    lines = []
    for name in spec.classes[:_MAX_LISTED_CLASSES]:
        label = f"{name}: {spec.descriptions[name]}" if name in spec.descriptions else name
        lines.append(printable(json.dumps(label, ensure_ascii=False)))
    return lines


def _display_name(name_or_path: str | None) -> str | None:
    """Return the name of a model or dataset as Markdown, without the user's paths."""
    if not name_or_path:
        return name_or_path
    return _escape_markdown(public_name(name_or_path))


def _escape_markdown(text: str) -> str:
    """Escape a user's text, so that Markdown shows it literally and on one line."""
    one_line = printable(text).replace("\n", " ")
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", one_line)

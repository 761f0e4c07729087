"""SOURCE, which means the same in every command."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import timm
from timm.models import split_model_name_tag

from vitpe.checkpoints import native
from vitpe.checkpoints.bare_reader import read_bare
from vitpe.checkpoints.files import find_file, read_json, read_weights_file
from vitpe.checkpoints.integrity import require_intact
from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.timm_reader import read_timm_folder, read_timm_name
from vitpe.checkpoints.transformers_reader import read_transformers
from vitpe.errors import UserError, did_you_mean
from vitpe.model.config import Architecture
from vitpe.run_folder import BEST, LAST, START, default_checkpoint, way_on

_FILE_SUFFIXES = (".ckpt", ".pth", ".pt", ".bin", ".safetensors", ".tar")


class Folder(NamedTuple):
    """A timm or transformers folder, on this machine or the Hub, and its config.json."""

    home: Path | str
    config: dict[str, Any]


def read_source(
    source: str | os.PathLike[str], architecture: Architecture | None = None, *, without_blocks: bool = False
) -> Source:
    """`without_blocks` leaves the blocks' weights unread where the format allows. Such a model cannot run."""
    text, architecture = os.fspath(source), architecture or Architecture()
    with reporting_damage(text):
        place = locate_source(text, architecture)
        loaded = _read(place, architecture, without_blocks)
    if isinstance(place, Path) and place.name in (BEST, START) and place.name != Path(text).name:
        loaded.notes.append(
            f"Its score fell in fine-tuning, so these are the weights of {place.name}, and not of {LAST}."
        )
    loaded.model.provenance = replace(loaded.model.provenance, name=text, trained=True)
    return loaded


def locate_source(text: str, architecture: Architecture) -> Path | Folder | str:
    """A weights file, a described folder, or a timm name."""
    if text.startswith(("hf-hub:", "hf_hub:")):
        return _folder(text.partition(":")[2])
    path = Path(text.removeprefix("local-dir:")).expanduser()
    if path.is_dir():
        return default_checkpoint(path) if (path / LAST).is_file() else _folder(path)
    if path.is_file():
        # The weights of a timm or transformers folder are described by the file beside them.
        described = path.name == "model.safetensors" and path.with_name("config.json").is_file()
        return _folder(path.parent) if described and not architecture.name else path
    if timm.is_model(split_model_name_tag(text)[0]):
        return text
    # A mistyped run folder looks like a Hub id, but its parent exists.
    if re.fullmatch(r"\w[\w.-]*/[\w.@-]+", text) and not path.parent.is_dir() and not text.endswith(_FILE_SUFFIXES):
        return _folder(text)
    neighbours = [str(entry) for entry in path.parent.glob("*")]
    raise UserError(
        f"There is no file, folder or timm model '{text}'.{did_you_mean(text, neighbours + timm.list_models())} "
        "Give a run folder, a checkpoint, an exported folder, a timm name, or a Hugging Face id with its owner, "
        "such as openai-community/gpt2."
    )


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{name} is damaged or incomplete: reading it gave {error!r}. Copy it again.") from error


def _read(place: Path | Folder | str, architecture: Architecture, without_blocks: bool) -> Source:
    if isinstance(place, Path):
        content = read_weights_file(place)
        if isinstance(content, dict) and native.KEY in content:
            return native.read_native(content, place, without_blocks, architecture.weights)
        return read_bare(content, place, architecture, without_blocks)
    exported = place.config.get(native.KEY, {}) if isinstance(place, Folder) else {}
    if architecture.weights is not None and architecture.weights != exported.get("weights"):
        raise UserError(
            f"model.weights is '{architecture.weights}', but {place if isinstance(place, str) else place.home} "
            "holds one set of weights. Leave that key out."
        )
    if isinstance(place, str):
        return read_timm_name(place)
    if isinstance(place.home, Path) and (weights := place.home / "model.safetensors").is_file():
        require_intact(weights)  # timm reads it without read_weights_file.
    reader = read_timm_folder if "architecture" in place.config else read_transformers
    return reader(place.home, place.config, without_blocks)


def _folder(home: Path | str) -> Folder:
    described = find_file(home, "config.json")
    if described is None and isinstance(home, Path) and (then := way_on(home)):
        raise UserError(f"The run in {home} has no {LAST}. {then}")
    if described is None:
        raise UserError(
            f"{home} holds neither {LAST}, as a run that has saved once does, nor config.json, "
            "as a timm or transformers folder does. Give the path of the weights file."
        )
    config = read_json(described)
    if "architecture" not in config and "model_type" not in config:
        raise UserError(f"{described} is neither timm's nor transformers' description of a model.")
    return Folder(home, config)

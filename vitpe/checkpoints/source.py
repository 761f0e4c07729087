"""SOURCE, which means the same in every command."""

import os
import re
from dataclasses import replace
from pathlib import Path

import timm
from timm.models import split_model_name_tag

from vitpe.checkpoints import native
from vitpe.checkpoints.bare_reader import read_bare
from vitpe.checkpoints.files import find_file, read_json, read_weights_file
from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.timm_reader import read_timm
from vitpe.checkpoints.transformers_reader import read_transformers
from vitpe.console import note
from vitpe.errors import UserError, did_you_mean
from vitpe.model.config import Architecture, Plain
from vitpe.model.vit import ViT
from vitpe.sizes import SizeLike, format_grid, parse_size

_FILE_SUFFIXES = (".ckpt", ".pth", ".pt", ".bin", ".safetensors", ".tar")


def load(
    source: str | os.PathLike[str],
    *,
    name: str | None = None,
    args: dict[str, Plain] | None = None,
    grid: SizeLike | None = None,
) -> ViT:
    """Open a model, on the CPU and in eval mode. It takes normalised NCHW images at any multiple of its patch.

    Args:
        source: A run folder, a checkpoint, an exported folder, a timm name, or a Hugging Face id or folder.
        name: The timm architecture, for a file of weights that does not describe itself.
        args: timm's arguments for that architecture.
        grid: The grid of that file's table, if it is not square.
    """
    stated_grid = None if grid is None else format_grid(parse_size(grid))
    loaded = read_source(source, Architecture(name, args or {}, stated_grid))
    note(loaded.report())
    return loaded.model


def read_source(source: str | os.PathLike[str], architecture: Architecture | None = None) -> Source:
    text = os.fspath(source)
    try:
        return replace(_read(text, architecture or Architecture()), name=text)
    except (KeyError, TypeError, IndexError) as error:
        raise UserError(f"{text} is damaged or incomplete: reading it gave {error!r}. Copy it again.") from error


def _read(text: str, architecture: Architecture) -> Source:
    if text.startswith(("hf-hub:", "hf_hub:")):
        return _read_folder(text.partition(":")[2])
    path = Path(text.removeprefix("local-dir:")).expanduser()
    if path.is_dir() and (path / native.LAST).is_file():
        path /= native.LAST
    if path.is_file():
        content = read_weights_file(path)
        if isinstance(content, dict) and native.KEY in content:
            return native.read_native(content, path)
        # The weights of a timm or transformers folder are described by the file beside them.
        if path.name == "model.safetensors" and not architecture.name and path.with_name("config.json").is_file():
            return _read_folder(path.parent)
        return read_bare(content, path, architecture)
    if path.is_dir():
        return _read_folder(path)
    if timm.is_model(split_model_name_tag(text)[0]):
        return read_timm(text, {"architecture": text})
    # A mistyped run folder looks like a Hub id, but its parent exists.
    if re.fullmatch(r"\w[\w.-]*/[\w.@-]+", text) and not path.parent.is_dir() and not text.endswith(_FILE_SUFFIXES):
        return _read_folder(text)
    neighbours = [str(entry) for entry in path.parent.glob("*")]
    raise UserError(
        f"There is no file, folder or timm model '{text}'.{did_you_mean(text, neighbours + timm.list_models())} "
        "Give a run folder, a checkpoint, an exported folder, a timm name or a Hugging Face id."
    )


def _read_folder(home: Path | str) -> Source:
    described = find_file(home, "config.json")
    if described is None:
        raise UserError(
            f"{home} holds neither {native.LAST}, as a run that has finished an epoch does, nor config.json, "
            "as a timm or transformers folder does. Give the path of the weights file."
        )
    config = read_json(described)
    if "architecture" in config:
        return read_timm(f"local-dir:{home}" if isinstance(home, Path) else f"hf-hub:{home}", config)
    if "model_type" in config:
        return read_transformers(home, config)
    raise UserError(f"{described} is neither timm's nor transformers' description of a model.")

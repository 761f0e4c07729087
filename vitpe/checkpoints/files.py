"""Reading stored tensors and settings, from a folder or the Hugging Face Hub, without running any of their code."""

import json
import os
import pickle
import re
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from safetensors.torch import load_file
from torch import Tensor

from vitpe.checkpoints.inert_values import STAND_INS
from vitpe.checkpoints.integrity import require_intact, unreadable
from vitpe.errors import UserError, first_line

_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")


def read_weights_file(path: Path) -> Any:
    """Tensors are mapped where the format allows, so one that is never used takes no memory."""
    require_intact(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals(STAND_INS):
            # Windows cannot replace a mapped file, as a resumed run must.
            return torch.load(path, map_location="cpu", weights_only=True, mmap=os.name != "nt" and is_zipfile(path))
    except Exception as error:  # A damaged pickle can raise nearly anything.
        if isinstance(error, pickle.UnpicklingError) and (called := re.search(r"GLOBAL (\S+)", str(error))):
            raise UserError(
                f"{path} was not opened, because loading it would run code ({called[1]}). "
                "If you trust it, load it yourself and save its state_dict alone."
            ) from error
        raise unreadable(path) from error


def has_weights(home: Path | str) -> bool:
    return any(find_file(home, name + end) for name in _WEIGHTS_FILES for end in ("", ".index.json"))


def read_folder_tensors(home: Path | str) -> dict[str, Tensor]:
    for name in _WEIGHTS_FILES:
        if whole := find_file(home, name):
            return read_weights_file(whole)
        if index := find_file(home, f"{name}.index.json"):
            state: dict[str, Tensor] = {}
            for part in sorted(set(read_json(index)["weight_map"].values())):
                if (shard := find_file(home, Path(part).name)) is None:
                    raise UserError(f"{home} lacks {part}, which its index names. Copy or download it again.")
                state |= read_weights_file(shard)
            return state
    raise UserError(
        f"{home} has a config.json but no PyTorch weights. It needs model.safetensors or pytorch_model.bin."
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not describe a model.")
    return content


def find_file(home: Path | str, name: str, replaceable: bool = True) -> Path | None:
    """A file of a folder, or of a Hub repository given as `owner/name[@revision]`. None if it has no such file.

    With no network, a file that is not cached counts as absent only if it is `replaceable` by another format.
    """
    if isinstance(home, Path):
        return home / name if (home / name).is_file() else None
    repository, _, revision = home.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # The Hub's client has changed its HTTP library, and so its errors, between releases.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        cached = partial(try_to_load_from_cache, repository, revision=revision or None)
        if isinstance(error, LocalEntryNotFoundError) and isinstance(cached("config.json"), str):
            # The cache also records which files the repository lacks.
            if replaceable or cached(name) is not None:
                return None
            raise UserError(
                f"The Hub cannot be reached, and the cached copy of {home} has no {name}, which says how to prepare "
                "its images. Load it once with a connection, or give the path of a whole local copy."
            ) from error
        raise UserError(
            why_the_hub_refused(home, error)
            or f"'{home}' is no file or folder here, and the Hugging Face Hub did not give it: {first_line(error)}\n"
            "Check the connection, or give the path of a local copy."
        ) from error


def why_the_hub_refused(name: str, error: Exception) -> str | None:
    """None if the error is no refusal. The Hub answers alike for a private repository and for none."""
    if isinstance(error, GatedRepoError):
        return f"'{name}' is gated. Ask for access on its page on the Hugging Face Hub, then run: hf auth login"
    if isinstance(error, RevisionNotFoundError):
        return f"'{name}' names a branch, tag or commit that the repository lacks. Check the part after the @."
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"'{name}' is no file or folder here, and the Hugging Face Hub has no such repository. "
            "Check the spelling. If it is private, run: hf auth login"
        )
    return None

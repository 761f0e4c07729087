"""Read the files of a model folder, on disk or on the Hugging Face Hub: timm's, transformers' or a PEFT adapter's.

A folder's `location` is a `Path`, or the id of a Hub repository as `owner/name[@revision]`.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from torch import Tensor

from vitpe.checkpoints.weights_file import read_weights_file
from vitpe.errors import UserError, first_line
from vitpe.utils.run_folder import CONFIG, LAST, resume_hint

MODEL_CONFIG = "config.json"
WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class Folder(NamedTuple):
    """A model folder's location, and its config.json or, if it holds an adapter, its adapter_config.json."""

    location: Path | str
    config: dict[str, Any]

    @property
    def is_adapter(self) -> bool:
        """Whether the folder holds a PEFT adapter."""
        return "peft_type" in self.config

    @property
    def is_transformers(self) -> bool:
        """Whether the folder holds a transformers model. Its wrapper around a timm model is saved as timm's are."""
        return "model_type" in self.config and "architecture" not in self.config


def open_folder(location: Path | str) -> Folder:
    """Read a model folder's config. As in transformers, an adapter that lies beside a model is applied to it."""
    config_path = find_file(location, MODEL_CONFIG)
    adapter_config_path = find_file(location, ADAPTER_CONFIG)
    if adapter_config_path:
        return Folder(location, {"peft_type": None} | read_json(adapter_config_path))

    if config_path is None:
        if isinstance(location, Path) and (location / CONFIG).is_file():
            raise UserError(f"The run in {location} has no {LAST}. {resume_hint(location)}".rstrip())
        raise UserError(
            f"{location} holds neither {LAST}, as a run that has saved once does, nor config.json, "
            "as a timm or transformers folder does. Give the path of the weights file."
        )
    config = read_json(config_path)
    if "architecture" not in config and "model_type" not in config:
        raise UserError(f"{config_path} is neither timm's nor transformers' description of a model.")
    return Folder(location, config)


def read_folder_tensors(location: Path | str) -> dict[str, Tensor]:
    """Read a model folder's weights, from one file or from the shards that an index names."""
    for name in WEIGHTS_FILES:
        path = find_file(location, name)
        if path:
            return read_weights_file(path)
        index_path = find_file(location, f"{name}.index.json")
        if index_path:
            return _read_shards(location, index_path)
    raise UserError(
        f"{location} has a config.json but no PyTorch weights. It needs model.safetensors or pytorch_model.bin."
    )


def has_weights(location: Path | str) -> bool:
    """Return whether a model folder has a weights file, or an index of shards."""
    return any(find_file(location, name) or find_file(location, f"{name}.index.json") for name in WEIGHTS_FILES)


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON file that holds an object, and raise a `UserError` for any other."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not describe a model.")
    return content


def find_file(location: Path | str, name: str, *, replaceable: bool = True) -> Path | None:
    """Return the path of a file in a folder, downloading it from the Hub if need be. None if there is no such file.

    Args:
        location: A folder, or a Hub repository.
        name: The file's name.
        replaceable: A file of another format can stand in for this one. With no network, a file that is not cached
            counts as absent only then.
    """
    if isinstance(location, Path):
        path = location / name
        return path if path.is_file() else None
    return _download(location, name, replaceable)


def explain_hub_refusal(name: str, error: Exception) -> str | None:
    """Return a message for the Hub's refusal to give a model. None if the error is no refusal."""
    if isinstance(error, GatedRepoError):
        return f"'{name}' is gated. Ask for access on its page on the Hugging Face Hub, then run: hf auth login"
    if isinstance(error, RevisionNotFoundError):
        return f"'{name}' names a branch, tag or commit that the repository lacks. Check the part after the @."
    # The Hub answers alike for a private repository and for none.
    if isinstance(error, RepositoryNotFoundError):
        return (
            f"'{name}' is no file or folder here, and the Hugging Face Hub has no such repository. "
            "Check the spelling. If it is private, run: hf auth login"
        )
    return None


def _read_shards(location: Path | str, index_path: Path) -> dict[str, Tensor]:
    state: dict[str, Tensor] = {}
    for shard_name in sorted(set(read_json(index_path)["weight_map"].values())):
        shard_path = find_file(location, Path(shard_name).name)
        if shard_path is None:
            raise UserError(f"{location} lacks {shard_name}, which its index names. Copy or download it again.")
        state |= read_weights_file(shard_path)
    return state


def _download(hub_id: str, name: str, replaceable: bool) -> Path | None:
    repo_id, _, revision = hub_id.partition("@")

    def look_in_cache(filename: str) -> object:
        """Return the file's path, a marker if the repository is known to lack it, or None if nothing is known."""
        return try_to_load_from_cache(repo_id, filename, revision=revision or None)

    try:
        return Path(hf_hub_download(repo_id, name, revision=revision or None))
    except Exception as error:  # The Hub's client has changed its HTTP library, and so its errors, between releases.
        is_offline = isinstance(error, LocalEntryNotFoundError)
        if isinstance(error, EntryNotFoundError) and not is_offline:
            return None
        if is_offline and isinstance(look_in_cache(MODEL_CONFIG), str):
            if replaceable or look_in_cache(name) is not None:
                return None
            raise UserError(
                f"The Hub cannot be reached, and the cached copy of {hub_id} has no {name}, which says how to prepare "
                "its images. Load it once with a connection, or give the path of a whole local copy."
            ) from error
        refusal = explain_hub_refusal(hub_id, error)
        if refusal:
            raise UserError(refusal) from error
        raise UserError(
            f"'{hub_id}' is no file or folder here, and the Hugging Face Hub did not give it: {first_line(error)}\n"
            "Check the connection, or give the path of a local copy."
        ) from error

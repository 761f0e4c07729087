"""A model's folder, on this machine or the Hub: timm's, transformers' or a PEFT adapter's."""

from pathlib import Path
from typing import Any, NamedTuple

from vitpe.checkpoints.files import find_file, read_json
from vitpe.checkpoints.lora import ADAPTER_CONFIG
from vitpe.errors import UserError
from vitpe.utils.run_folder import LAST, resume_hint


class Folder(NamedTuple):
    """A folder and its config.json or, if it holds an adapter, its adapter_config.json."""

    home: Path | str
    config: dict[str, Any]

    @property
    def is_adapter(self) -> bool:
        return "peft_type" in self.config

    @property
    def is_transformers(self) -> bool:
        """transformers' wrapper around a timm model is saved as timm's own are."""
        return "model_type" in self.config and "architecture" not in self.config


def open_folder(home: Path | str) -> Folder:
    """As in transformers, an adapter that lies beside a model is applied to it."""
    described = find_file(home, "config.json")
    if adapter := find_file(home, ADAPTER_CONFIG):
        return Folder(home, {"peft_type": None} | read_json(adapter))
    if described is None and isinstance(home, Path) and (then := resume_hint(home)):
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

"""A PEFT adapter on its base model, which may be transformers' or any other SOURCE."""

from dataclasses import replace
from pathlib import Path

from vitpe.checkpoints.assemble import assemble
from vitpe.checkpoints.files import find_file, has_weights, read_folder_tensors, read_json
from vitpe.checkpoints.folder import Folder
from vitpe.checkpoints.head_classes import base_classes_note
from vitpe.checkpoints.lora import merge_lora, read_adapter_tensors
from vitpe.checkpoints.renaming import rename
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.transformers_reader import key_renames, read_transformers, require_vision_type
from vitpe.data.class_map import unnamed
from vitpe.errors import UserError

# From the keys of a timm model, also inside transformers' wrapper, to those of a vitpe model, which stay.
_VITPE_KEYS = {
    r"^timm_model\.": "",
    r"^(?!backbone\.|position\.)": "backbone.",
    r"^backbone\.pos_embed$": "position.weight",
}


def base_beside(adapter: Folder) -> Folder | None:
    """Return the model in the adapter's own folder, if it has one."""
    config = find_file(adapter.home, "config.json")
    return Folder(adapter.home, read_json(config)) if config and has_weights(adapter.home) else None


def base_name(adapter: Folder) -> str:
    """Return the SOURCE that the adapter names as its base."""
    name = adapter.config.get("base_model_name_or_path")
    if not name:
        raise UserError(f"{adapter.home} is a PEFT adapter that does not name its base model. Add --model.base SOURCE.")
    revision = adapter.config.get("revision")
    return f"{name}@{revision}" if revision and not Path(name).exists() else name


def merge_into_transformers(adapter: Folder, base: Folder, without_blocks: bool) -> Source:
    """The adapter's folder may have a config.json and an image processor of its own, which come before the base's."""
    own_config = find_file(adapter.home, "config.json")
    config = read_json(own_config) if own_config else base.config
    require_vision_type(config, base.home)
    tensors = read_adapter_tensors(adapter.home)
    merged = merge_lora(read_folder_tensors(base.home), tensors, adapter.config, key_renames(config), adapter.home)
    trained_class = str((adapter.config.get("auto_mapping") or {}).get("base_model_class"))
    source = read_transformers(merged, config, [adapter.home, base.home], adapter.home, without_blocks)
    if own_config is None and "classifier.weight" in tensors:
        source.notes += base_classes_note(source)
    if "ForImageClassification" in trained_class and not source.model.classes and not source.head_problem:
        source.head_problem = "Its classifier was not saved with it: modules_to_save does not name that."
    return source


def merge_into_source(adapter: Folder, base: Source) -> Source:
    """Apply an adapter that was trained on a timm model, or on a vitpe model."""
    tensors = rename(read_adapter_tensors(adapter.home), _VITPE_KEYS)
    merged = merge_lora(base.model.state_dict(), tensors, adapter.config, {}, adapter.home)
    spec = base.model.spec
    outputs = len(merged.get("backbone.head.weight", ()))
    if outputs != spec.outputs:
        spec = spec.with_new_head(unnamed(outputs))
    source = assemble(spec, merged, adapter.home)
    source.model.provenance = replace(base.model.provenance, scores=())
    source.notes += base.notes
    if "backbone.head.weight" in tensors:
        source.notes += base_classes_note(source)
    source.unfollowed += base.unfollowed
    return source

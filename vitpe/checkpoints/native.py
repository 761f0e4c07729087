"""Write and read what vitpe stores about a model, in its checkpoints and its exports.

A checkpoint is Lightning's, with metadata under one more key, `KEY`. An export has its metadata under that key too, in
its config.json or among its ONNX properties.
"""

import hashlib
import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from torch import Tensor

from vitpe.checkpoints.convert import StateDict
from vitpe.checkpoints.folder import read_json
from vitpe.checkpoints.source import Source, blocks_to_meta, build_source
from vitpe.checkpoints.state_dict.weight_sets import unknown_weights_error, weights_choice_notes
from vitpe.checkpoints.weights_file import damaged_file_error
from vitpe.choices import PROBE_METHOD
from vitpe.config import migrations
from vitpe.errors import UserError, check_format, import_extra
from vitpe.models.lora import merge_lora_state_dict
from vitpe.models.spec import FORMAT, ModelSpec, Provenance, RecordedScore
from vitpe.models.vit import ViT
from vitpe.preprocessing import NON_TIMM_FIELDS, Preprocessing
from vitpe.sizes import parse_size
from vitpe.utils.image_record import ImageRecord
from vitpe.utils.private_paths import (
    load_from_user_cache,
    paths_to_tokens,
    public_name,
    save_to_user_cache,
    tokens_to_paths,
)
from vitpe.utils.run_folder import CONFIG

KEY = "vitpe"
ONNX_FILE = "model.onnx"

_MAX_CONFIG_BYTES = 1_000_000
# Where each set of weights is in a checkpoint's state dict.
_WEIGHTS_PREFIXES = {"last": "model.", "ema": "ema.module."}
# The fields for which neither timm's config nor transformers' has a place.
_EXTRA_SPEC_FIELDS = ("method", "multi_label", "class_order")
_METRIC_NAMES = {"head": "top-1 accuracy", "knn": "k-NN top-1 accuracy"}


# Checkpoints


def read_native(
    content: dict[str, Any], path: Path, *, without_blocks: bool = False, weights: str | None = None
) -> Source:
    """Build the model of a checkpoint that vitpe wrote.

    Args:
        content: The checkpoint.
        path: Its file. The run's config and results are read from the same folder.
        without_blocks: As for `read_source`.
        weights: "last" or "ema". By default, the set that the checkpoint names.
    """
    metadata = content[KEY]
    check_format(metadata, FORMAT, path)
    stored = strip_compile_prefix(content["state_dict"])
    available = [name for name, prefix in _WEIGHTS_PREFIXES.items() if any(key.startswith(prefix) for key in stored)]
    if weights is not None:
        if weights not in available:
            raise unknown_weights_error(weights, available, path)
        metadata = metadata | {"weights": weights}

    prefix = _WEIGHTS_PREFIXES[metadata["weights"]]
    state = {key.removeprefix(prefix): tensor for key, tensor in stored.items() if key.startswith(prefix)}
    state = merge_lora_state_dict(state)
    if without_blocks:
        state = blocks_to_meta(state)
    spec = migrations.upgrade_class_order(ModelSpec.from_dict(metadata["model"]), metadata)
    source = build_source(spec, state, path)

    source.model.provenance = read_provenance(metadata, _read_run_config(Path(path)))
    if not without_blocks:
        _add_scores_and_selection(source.model, content, Path(path))
    source.dropped += [key for key in stored if not key.startswith(tuple(_WEIGHTS_PREFIXES.values()))]
    source.notes += weights_choice_notes(metadata["weights"], available)
    source.resumable = "optimizer_states" in content
    source.trained_on = metadata.get("trained_on")
    source.validated_on = metadata.get("validated_on")
    source.before = metadata.get("before")
    source.before_outcome = metadata.get("before_outcome")
    source.start_was_selected = bool(metadata.get("start_was_selected"))
    return source


def describe_checkpoint(model: ViT, weights: str | None, run_record: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's metadata, in plain values, so that `torch.load(weights_only=True)` opens the file.

    Args:
        model: The model that is being saved.
        weights: The set that a load takes by default, "last" or "ema".
        run_record: What a run adds, such as its recipe.
    """
    metadata = {
        "format": FORMAT,
        "model": model.spec.to_dict(),
        "prefix_rows": model.num_prefix_rows,
        "weights": weights,
        "recipe": None,
        "data": model.provenance.data,
        "images": model.provenance.images.to_dict(),
        "knows_preprocessing": model.provenance.knows_preprocessing is not False,
    }
    return paths_to_tokens(metadata | run_record)


def is_native_checkpoint(content: Any) -> bool:
    """Return whether the content of a weights file is a checkpoint that vitpe wrote."""
    return isinstance(content, dict) and KEY in content


def strip_compile_prefix(state: dict[str, Any]) -> dict[str, Any]:
    """Return a state dict without the prefix that `torch.compile` gives a module's keys."""
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def read_provenance(metadata: dict[str, Any], run_config: Any = None) -> Provenance:
    """Return the provenance in a checkpoint's or an export's metadata.

    Args:
        metadata: What is stored under `KEY`. It has tokens in place of paths.
        run_config: The config.yaml of the run's folder, which has those paths.
    """
    metadata = tokens_to_paths(metadata, {"recipe": run_config})
    recipe = metadata["recipe"]
    if recipe:
        recipe = migrations.upgrade_recipe(recipe)
    images = metadata.get("images")
    if isinstance(images, str):  # An export's token for a record in the user's cache.
        images = json.loads(load_from_user_cache(images) or "null")
    return Provenance(
        trained=True,
        recipe=recipe,
        data=recipe["data"] if recipe else metadata.get("data"),
        weights=metadata["weights"],
        images=ImageRecord.from_dict(images),
        selected=bool(metadata.get("selected")),
        knows_preprocessing=bool(metadata.get("knows_preprocessing", True)),
    )


def _read_run_config(checkpoint: Path) -> Any:
    """Return the config.yaml beside a checkpoint. None if there is none that can be read."""
    path = checkpoint.with_name(CONFIG)
    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        if path.stat().st_size <= _MAX_CONFIG_BYTES:
            return yaml.safe_load(path.read_bytes())
    return None


def _add_scores_and_selection(model: ViT, content: dict[str, Any], path: Path) -> None:
    """Give the model its run's final scores if it is that run's last, and else note whether validation chose it."""
    provenance = model.provenance
    metadata = content[KEY]
    if provenance.recipe:
        step = content.get("global_step")
        scores = read_run_scores(path.parent, step, model)
        # Of a run's checkpoints, only best.ckpt lacks the optimiser.
        is_best = "optimizer_states" not in content and not scores
        selected = is_best and bool(step or metadata.get("start_was_selected"))
    else:
        scores = ()
        selected = _was_kept_for_its_score(content.get("callbacks", {}), path)
    if migrations.has_leaked_scores(metadata, provenance.images) or provenance.weights != metadata["weights"]:
        scores = ()
    model.provenance = replace(provenance, scores=scores, selected=selected)


def _was_kept_for_its_score(callback_states: dict[str, Any], path: Path) -> bool:
    """Return whether one of Lightning's `ModelCheckpoint`s kept this file for a validation score."""
    for state in callback_states.values():
        if not isinstance(state, dict) or not str(state.get("monitor")).startswith("val"):
            continue
        if path.name in {Path(best).name for best in state.get("best_k_models", ())}:
            return True
    return False


# Scores, for an export's model card


def scores_from_results(results: Mapping[str, Any], model: ViT) -> tuple[RecordedScore, ...]:
    """Return a model's scores, from the fields of its results.json.

    Rows with no labels, and rows whose method `auto` chose or that have another size's probe, give none.
    """
    checksum = model.checksum()
    split = f"'{results['split']}' in {public_name(results['dataset'])}"
    scores = []
    for row in (results["native"], *results["rows"]):
        if row["top1"] is None or row["method"] in ("auto", PROBE_METHOD):
            continue
        metric = "mean average precision" if row.get("map") else _METRIC_NAMES[row["scored_by"]]
        value = row.get("map") or row["top1"]
        low, high = row.get("map_interval") or row["top1_interval"]
        text = f"{value:.1f}% {metric} (95% interval {low:.1f} to {high:.1f}) on {row['n']:,} images of {split}"
        scores.append(RecordedScore(checksum, parse_size(row["size"]), row["method"], text))
    return tuple(scores)


def read_run_scores(folder: Path, step: int | None, model: ViT) -> tuple[RecordedScore, ...]:
    """Return the scores in a run's results.json, if its final sweep was complete and of this step's weights.

    A damaged results.json gives none, and does not stop a load.
    """
    with suppress(UserError, LookupError, TypeError, ValueError):
        results = read_json(folder / "results.json")
        if results["training"]["steps"] == step and not results["partial"]:
            return scores_from_results(results, model)
    return ()


def scores_from_text(model: ViT, text: str | None) -> tuple[RecordedScore, ...]:
    """Return one score for the model at its present size and method, or none if there is no text."""
    if not text:
        return ()
    return (RecordedScore(model.checksum(), model.size, model.spec.method, text),)


# Exports


def describe_export(provenance: Provenance) -> dict[str, Any]:
    """Return the part of an export's metadata that `read_provenance` reads.

    An export is for sharing, so paths and the record of images become tokens.
    """
    training: dict[str, Any] = {"recipe": provenance.recipe}
    if not provenance.recipe:
        training["data"] = provenance.data
    if provenance.images or len(provenance.images.other):
        training["images"] = save_to_user_cache(json.dumps(provenance.images.to_dict()).encode())
    return {"format": FORMAT, "weights": provenance.weights, "selected": provenance.selected} | paths_to_tokens(
        training
    )


def extra_spec_fields(spec: ModelSpec) -> dict[str, Any]:
    """Return the fields of a spec for which neither timm's config nor transformers' has a place."""
    preprocessing = {key: getattr(spec.preprocessing, key) for key in NON_TIMM_FIELDS}
    return preprocessing | {key: getattr(spec, key) for key in _EXTRA_SPEC_FIELDS}


def restore_extra_spec_fields(spec: ModelSpec, metadata: Mapping[str, Any]) -> ModelSpec:
    """Complete the spec that a library's config gave, with what `extra_spec_fields` stored in an export's metadata.

    Format 1 lacks some of those fields.
    """
    defaults = Preprocessing()
    preprocessing = {key: metadata.get(key, getattr(defaults, key)) for key in NON_TIMM_FIELDS}
    spec_fields = {key: metadata[key] for key in _EXTRA_SPEC_FIELDS if key in metadata}
    spec = replace(spec, preprocessing=replace(spec.preprocessing, **preprocessing), **spec_fields)
    return migrations.upgrade_class_order(spec, metadata)


def read_onnx(path: Path) -> Source:
    """Build the model of an ONNX file that vitpe exported."""
    onnx_ir = import_extra("onnx_ir", "onnx", f"{path} is an ONNX model, and opening it")
    try:
        onnx_model = onnx_ir.load(path)
    except Exception as error:  # protobuf and onnx_ir each have errors of their own.
        raise damaged_file_error(path, "truncated, damaged or not an ONNX model") from error

    hint = "Give the model that it was exported from."
    if KEY not in onnx_model.metadata_props:
        raise UserError(f"{path} is an ONNX model that does not describe its weights as vitpe's exports do. {hint}")
    metadata = json.loads(onnx_model.metadata_props[KEY])
    check_format(metadata, FORMAT, path)

    weights_changed = f"{path} is an ONNX export whose weights have changed since, as by quantising. {hint}"
    try:
        state = _collect_onnx_weights(metadata["tensors"], onnx_model.graph)
    except KeyError:
        raise UserError(weights_changed) from None
    source = build_source(ModelSpec.from_dict(metadata["model"]), state, path)
    if source.model.checksum() != metadata["checksum"]:
        raise UserError(weights_changed)
    scores = scores_from_text(source.model, metadata["score"])
    source.model.provenance = replace(read_provenance(metadata), scores=scores)
    return source


def index_onnx_weights(state: Mapping[str, Tensor], graph: Any) -> dict[str, dict[str, Any]]:
    """Return where each tensor of a model is in its ONNX graph, so that `read_onnx` can rebuild the model.

    The graph's optimiser renames, transposes, merges and folds tensors. Each entry has the tensor's shape, and the
    initializer that has its values, or the values themselves if they were folded away.
    """
    name_by_hash = {_hash_array(value.const_value.numpy()): name for name, value in graph.initializers.items()}
    index = {}
    for key, tensor in state.items():
        values = tensor.detach().float().numpy()
        entry: dict[str, Any] = {"shape": values.shape}
        if name := name_by_hash.get(_hash_array(values)):
            entry["initializer"] = name
        elif name := name_by_hash.get(_hash_array(values.T)):
            entry["transposed"] = name
        else:
            entry["float32"] = b64encode(values.astype("<f4").tobytes()).decode()
        index[key] = entry
    return index


def _collect_onnx_weights(index: Mapping[str, Mapping[str, Any]], graph: Any) -> StateDict:
    """Return the state dict that `index_onnx_weights` described. Raises `KeyError` if an initializer is gone."""
    state = {}
    for key, entry in index.items():
        if "initializer" in entry:
            values = graph.initializers[entry["initializer"]].const_value.numpy()
        elif "transposed" in entry:
            values = graph.initializers[entry["transposed"]].const_value.numpy().T
        else:
            values = np.frombuffer(b64decode(entry["float32"]), "<f4")
        state[key] = torch.tensor(values).reshape(entry["shape"])
    return state


def _hash_array(values: np.ndarray) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(values).data).digest()

"""vitpe's own checkpoint: Lightning's, with a description of the model under one more key."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from vitpe.checkpoints.assemble import assemble, blocks_on_meta
from vitpe.checkpoints.scores import scores_of_a_run
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.weight_sets import choice_note, no_such_set
from vitpe.config import migrations
from vitpe.errors import check_format
from vitpe.models.provenance import Provenance
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.models.vit import ViT
from vitpe.utils.image_record import ImageRecord
from vitpe.utils.private_paths import recall, remember, with_paths, with_tokens
from vitpe.utils.run_folder import CONFIG

KEY = "vitpe"
_MAX_CONFIG_BYTES = 1_000_000
_STATE_PREFIX = {"last": "model.", "ema": "ema.module."}


def describe(model: ViT, weights: str | None, run_record: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's entry, in plain values, so that `torch.load(weights_only=True)` opens the file."""
    description = {
        "format": FORMAT,
        "model": model.spec.to_dict(),
        "prefix_rows": model.prefix_rows,
        "weights": weights,
        "recipe": None,
        "data": model.provenance.data,
        "images": model.provenance.images.to_dict(),
        "knows_preprocessing": model.provenance.knows_preprocessing is not False,
    }
    return with_tokens(description | run_record)


def uncompiled(state: dict[str, Any]) -> dict[str, Any]:
    """Without the prefix that torch.compile gives a module's keys."""
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def describe_export(made: Provenance) -> dict[str, Any]:
    """What `stored_provenance` reads. An export is for sharing, so paths and the record of images become tokens."""
    origin: dict[str, Any] = {"recipe": made.recipe} | ({} if made.recipe else {"data": made.data})
    if made.images or len(made.images.other):
        origin |= {"images": remember(json.dumps(made.images.to_dict()).encode())}
    return {"format": FORMAT, "weights": made.weights, "selected": made.selected} | with_tokens(origin)


def stored_provenance(description: dict[str, Any], run_config: Any = None) -> Provenance:
    """From a checkpoint's or an export's entry. The config of the run's folder has the paths that it lacks."""
    description = with_paths(description, {"recipe": run_config})
    recipe = description["recipe"]
    if recipe:
        recipe = migrations.upgrade_recipe(recipe)
    data = recipe["data"] if recipe else description.get("data")
    images = description.get("images")
    if isinstance(images, str):
        images = json.loads(recall(images) or "null")
    return Provenance(
        trained=True,
        recipe=recipe,
        data=data,
        weights=description["weights"],
        images=ImageRecord.from_dict(images),
        selected=bool(description.get("selected")),
        knows_preprocessing=bool(description.get("knows_preprocessing", True)),
    )


def read_native(
    content: dict[str, Any], path: Path, without_blocks: bool = False, weights: str | None = None
) -> Source:
    check_format(content[KEY], FORMAT, path)
    stored = uncompiled(content["state_dict"])
    held = [name for name, start in _STATE_PREFIX.items() if any(key.startswith(start) for key in stored)]
    if weights is not None and weights not in held:
        raise no_such_set(weights, held, path)
    description = content[KEY] | ({"weights": weights} if weights else {})
    prefix = _STATE_PREFIX[description["weights"]]
    state = {key.removeprefix(prefix): value for key, value in stored.items() if key.startswith(prefix)}
    spec = migrations.upgrade_class_order(ModelSpec.from_dict(description["model"]), description)
    source = assemble(spec, blocks_on_meta(state, without_blocks), path)
    source.model.provenance = stored_provenance(description, _config_beside(Path(path)))
    if not without_blocks:
        _add_scores_and_selection(source.model, content, Path(path))
    source.dropped += [key for key in stored if not key.startswith(tuple(_STATE_PREFIX.values()))]
    source.notes += choice_note(description["weights"], held)
    source.trained_on, source.before = description.get("trained_on"), description.get("before")
    source.validated_on, source.resumable = description.get("validated_on"), "optimizer_states" in content
    source.before_outcome = description.get("before_outcome")
    return source


def _config_beside(checkpoint: Path) -> Any:
    path = checkpoint.with_name(CONFIG)
    with suppress(OSError, ValueError, RecursionError, yaml.YAMLError):
        if path.stat().st_size <= _MAX_CONFIG_BYTES:
            return yaml.safe_load(path.read_bytes())
    return None


def _add_scores_and_selection(model: ViT, content: dict[str, Any], path: Path) -> None:
    """Give the model its run's closing scores if it is that run's last, and else note whether validation chose it."""
    made = model.provenance
    step = content.get("global_step")
    scores = scores_of_a_run(path.parent, step, model) if made.recipe else ()
    if made.recipe:
        # Of a run's checkpoints, only best.ckpt lacks the optimiser.
        is_best = "optimizer_states" not in content and not scores
        selected = is_best and bool(step or content[KEY].get("start_was_selected"))
    else:
        selected = _is_among_the_best(content.get("callbacks", {}), path)
    if migrations.has_leaked_scores(content[KEY], made.images) or made.weights != content[KEY]["weights"]:
        scores = ()
    model.provenance = replace(made, scores=scores, selected=selected)


def _is_among_the_best(callbacks: dict[str, Any], path: Path) -> bool:
    """Return whether one of Lightning's `ModelCheckpoint`s kept this file for a validation score."""
    for state in callbacks.values():
        if not isinstance(state, dict) or not str(state.get("monitor")).startswith("val"):
            continue
        if path.name in {Path(kept).name for kept in state.get("best_k_models", ())}:
            return True
    return False

"""vitpe's own checkpoint: Lightning's, with a description of the model under one more key."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitpe.checkpoints.assemble import assemble, blocks_on_meta
from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.scores import scores_of_a_run
from vitpe.checkpoints.weight_sets import choice_note, no_such_set
from vitpe.errors import check_format
from vitpe.image_record import ImageRecord
from vitpe.model.provenance import Provenance
from vitpe.model.spec import ModelSpec
from vitpe.model.vit import ViT
from vitpe.private_paths import recall, remember, with_paths, with_tokens

# In format 2, the data settings may have a `memory_gb` of None.
FORMAT = 2
KEY = "vitpe"
_STATE_PREFIX = {"last": "model.", "ema": "ema.module."}


def describe(model: ViT, weights: str | None) -> dict[str, Any]:
    """Plain values only, so that `torch.load(weights_only=True)` opens the file."""
    return {
        "format": FORMAT,
        "model": model.spec.to_dict(),
        "prefix_rows": model.prefix_rows,
        "weights": weights,
        "recipe": None,
        "data": model.provenance.data,
        "images": model.provenance.images.to_dict(),
    }


def uncompiled(state: dict[str, Any]) -> dict[str, Any]:
    """Without the prefix that torch.compile gives a module's keys."""
    return {key.replace("_orig_mod.", ""): value for key, value in state.items()}


def describe_export(made: Provenance) -> dict[str, Any]:
    """What `stored_provenance` reads. An export is for sharing, so paths and the record of images become tokens."""
    origin: dict[str, Any] = {"recipe": made.recipe} | ({} if made.recipe else {"data": made.data})
    if made.images or len(made.images.other):
        origin |= {"images": remember(json.dumps(made.images.to_dict()).encode())}
    return {"format": FORMAT, "weights": made.weights} | with_tokens(origin)


def stored_provenance(description: dict[str, Any]) -> Provenance:
    """From a checkpoint's or an export's entry."""
    description = with_paths(description)
    recipe = description["recipe"]
    if recipe:
        # Format 1 passed over such a column, so following it would score a run on images that it was trained on.
        recipe = recipe | {"data": {"split_column": False} | recipe["data"]}
    data = recipe["data"] if recipe else description.get("data")
    images = description.get("images")
    if isinstance(images, str):
        images = json.loads(recall(images) or "null")
    return Provenance(
        trained=True, recipe=recipe, data=data, weights=description["weights"], images=ImageRecord.from_dict(images)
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
    source = assemble(ModelSpec.from_dict(description["model"]), blocks_on_meta(state, without_blocks), path)
    source.model.provenance = stored_provenance(description)
    if description["recipe"] and description["weights"] == content[KEY]["weights"] and not without_blocks:
        scores = scores_of_a_run(Path(path).parent, content.get("global_step"), source.model)
        source.model.provenance = replace(source.model.provenance, scores=scores)
    source.dropped += [key for key in stored if not key.startswith(tuple(_STATE_PREFIX.values()))]
    source.notes += choice_note(description["weights"], held)
    source.trained_on, source.before = description.get("trained_on"), description.get("before")
    source.validated_on, source.resumable = description.get("validated_on"), "optimizer_states" in content
    source.before_outcome = description.get("before_outcome")
    return source

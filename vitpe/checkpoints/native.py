"""vitpe's own checkpoint: Lightning's, with a description of the model under one more key."""

from pathlib import Path
from typing import Any

from vitpe.checkpoints.assemble import assemble, blocks_on_meta
from vitpe.checkpoints.loaded import Source
from vitpe.errors import check_format
from vitpe.model.spec import ModelSpec
from vitpe.model.vit import ViT

FORMAT = 1
KEY = "vitpe"
LAST, BEST = "last.ckpt", "best.ckpt"
_STATE_PREFIX = {"last": "model.", "ema": "ema.module."}


def describe(model: ViT, weights: str | None) -> dict[str, Any]:
    """Plain values only, so that `torch.load(weights_only=True)` opens the file."""
    return {
        "format": FORMAT,
        "model": model.spec.to_dict(),
        "prefix_rows": model.prefix_rows,
        "weights": weights,
    }


def read_native(content: dict[str, Any], path: Path, without_blocks: bool) -> Source:
    description = content[KEY]
    check_format(description, FORMAT, path)
    prefix = _STATE_PREFIX[description["weights"]]
    state = {key.removeprefix(prefix): value for key, value in content["state_dict"].items() if key.startswith(prefix)}
    source = assemble(ModelSpec.from_dict(description["model"]), blocks_on_meta(state, without_blocks), path)
    source.recipe, source.weights = description["recipe"], description["weights"]
    source.trained_on, source.before = description.get("trained_on"), description.get("before")
    return source

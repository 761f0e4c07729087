"""Files of weights that do not describe themselves: timm's, torchvision's, and DeiT's, MAE's and DINO's scripts'."""

import math
from pathlib import Path
from typing import Any

from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor

from vitpe.checkpoints.assemble import assemble_from_timm_keys, blocks_on_meta
from vitpe.checkpoints.class_names import name_outputs
from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.renaming import rename
from vitpe.checkpoints.timm_reader import registered_preprocessing
from vitpe.errors import UserError, first_few
from vitpe.model.backbone import create_backbone
from vitpe.model.config import Architecture
from vitpe.model.spec import ModelSpec
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, format_grid, parse_size

_WRAPPERS = ("model", "state_dict", "model_state_dict", "module", "teacher", "net")
_KERNEL = "patch_embed.proj.weight"
_TORCHVISION = {
    r"^class_token": "cls_token",
    r"^conv_proj": "patch_embed.proj",
    r"^encoder\.pos_embedding": "pos_embed",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"\.ln_(\d)": r".norm\1",
    r"self_attention\.in_proj_": "attn.qkv.",
    r"self_attention\.out_proj": "attn.proj",
    r"mlp\.(0|linear_1)": "mlp.fc1",
    r"mlp\.(3|linear_2)": "mlp.fc2",
    r"^encoder\.ln": "norm",
    r"^heads\.head": "head",
}


def read_bare(content: Any, path: Path, architecture: Architecture, without_blocks: bool) -> Source:
    state = unwrap(content)
    if "conv_proj.weight" in state:
        state = rename(state, _TORCHVISION)
    if _KERNEL not in state:
        raise UserError(f"{path} holds no ViT: its keys are {first_few(list(state)) or 'not tensors'}.")
    if "pos_embed" not in state:
        raise UserError(f"{path} holds no position table (pos_embed). vitpe needs the whole model.")
    if architecture.name is None:
        raise UserError(f"{path} does not name its architecture. Add --model.name, such as vit_base_patch16_224.")

    name, patch = architecture.name, parse_size(state[_KERNEL].shape[2:])
    args = dict(architecture.args)
    # The file decides the patch. In a fine-tune, model.args.patch_size is the new one.
    if not any(".backbone." in key for key in state):
        args["patch_size"] = as_timm_arg(patch)
    if "fc_norm.weight" in state:
        args.setdefault("global_pool", "avg")
    probe = create_backbone(name, args, (224, 224), 0, weight_init="skip")
    prefix = 1 if "register_tokens" in state else 0 if probe.no_embed_class else probe.num_prefix_tokens
    grid, notes = table_grid(state["pos_embed"].shape[-2] - prefix, architecture.grid, path, "--model.grid")
    stride = probe.patch_embed.feat_ratio(as_scalar=False)
    size = (grid[0] * stride[0], grid[1] * stride[1])

    method = assumed_method(content, name)
    if method == "torchvision":
        preprocessing = Preprocessing(crop_pct=0.875, interpolation="bilinear")
    else:
        preprocessing = Preprocessing(crop_pct=0.875) if method == "bicubic" else registered_preprocessing(name)
    notes.append(f"Assumed: {preprocessing}; resampling by '{method}'. --data.mean and its like change that.")
    classes, descriptions = name_outputs(len(state.get("head.weight", ())))
    spec = ModelSpec(
        name.partition(".")[0],
        size,
        args,
        method=method,
        preprocessing=preprocessing,
        classes=classes,
        descriptions=descriptions,
    )
    # With the probe on the file's grid, timm's filter converts DeiT III's and DINOv2's keys and resamples nothing.
    probe.set_input_size(size)
    spare = {key: value for key, value in state.items() if key == "mask_token" or "pre_logits" in key}
    converted = checkpoint_filter_fn(state, probe, adapt_layer_scale=True)
    source = assemble_from_timm_keys(spec, blocks_on_meta(converted | spare, without_blocks), path)
    source.notes += notes
    return source


def assumed_method(content: Any, name: str = "") -> str:
    """The convention of the library that seems to have written a file. A tag in the name says that timm did."""
    state = unwrap(content)
    if "conv_proj.weight" in state:
        return "torchvision"
    if isinstance(content, dict) and "model" in content and "." not in name:
        return "bicubic"
    return "dino" if "mask_token" in state and "register_tokens" not in state else "timm"


def unwrap(content: Any) -> dict[str, Tensor]:
    """The tensors of a training checkpoint, without the prefixes that wrappers, DDP and compilation add."""
    if not isinstance(content, dict):
        return {}
    for wrapper in _WRAPPERS:
        if isinstance(content.get(wrapper), dict):
            return unwrap(content[wrapper])
    state = {str(key).replace("_orig_mod.", ""): value for key, value in content.items() if isinstance(value, Tensor)}
    anchors = (_KERNEL, "conv_proj.weight")
    prefixes = (key.removesuffix(anchor) for key in state for anchor in anchors if key.endswith(anchor))
    prefix = min(prefixes, key=len, default="")
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def table_grid(cells: int, stated: Any, origin: object, option: str) -> tuple[Size, list[str]]:
    """The grid of a table from a file that does not store one, and a note if it had to be assumed."""
    if stated is not None:
        grid = parse_size(stated)
        if grid[0] * grid[1] != cells:
            raise UserError(f"{origin} has {cells} rows for patches, which is not a {format_grid(grid)} grid.")
        return grid, []
    side = math.isqrt(max(cells, 1))
    if side * side != cells:
        raise UserError(
            f"{origin} has {cells} rows for patches and does not say on what grid. Give the grid with {option}."
        )
    return (side, side), [f"It does not store its grid, so the table is read as a square, {side}x{side}."]

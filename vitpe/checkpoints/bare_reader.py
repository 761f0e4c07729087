"""Files that other training code wrote: timm's, Lightning's, torchvision's, DeiT's, MAE's and DINO's."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from timm.models import get_pretrained_cfg
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor

from vitpe.checkpoints.assemble import assemble, blocks_on_meta
from vitpe.checkpoints.heads import Head, linear_heads, usual_head, with_head
from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.renaming import rename
from vitpe.checkpoints.timm_arguments import TimmArguments, read_timm_arguments
from vitpe.checkpoints.timm_reader import registered_preprocessing
from vitpe.checkpoints.weight_sets import (
    KERNELS,
    WeightSet,
    choice_note,
    find_sets,
    no_such_set,
    stored_tensors,
    usual_set,
)
from vitpe.console import note
from vitpe.data.class_names import name_outputs
from vitpe.errors import UserError, first_few
from vitpe.model.adapters import VisionTransformerAdapter
from vitpe.model.backbone import adapter_for, create_backbone
from vitpe.model.config import Architecture
from vitpe.model.spec import ModelSpec
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, format_grid, format_size, parse_size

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
# DINOv2 trains its blocks in chunks, and numbers them across all the chunks.
_CHUNKS = {r"^blocks\.\d+\.(\d+)\.": r"blocks.\1."}


class _Layout(NamedTuple):
    """A file's tensors under vitpe's keys, and a spec that lacks only what the tensors do not say."""

    state: dict[str, Tensor]
    spec: ModelSpec
    patch: Size
    notes: list[str]


def read_bare(content: Any, path: Path, architecture: Architecture, without_blocks: bool) -> Source:
    sets = find_sets(content)
    if not any(set(KERNELS) & set(one.state) for one in sets):
        keys = [stored.key for stored in stored_tensors(content)]
        raise UserError(f"{path} holds no ViT: its keys are {first_few(keys) or 'not tensors'}.")
    weights, head, notes = _choose(sets, architecture.weights, path)
    kept = with_head(weights, head)
    state = rename(kept, _TORCHVISION if "conv_proj.weight" in kept else _CHUNKS)

    stored = read_timm_arguments(content)
    name = architecture.name or stored.name
    if name is None:
        raise UserError(f"{path} does not name its architecture. Add --model.name, such as vit_base_patch16_224.")
    if stored.name and stored.name.partition(".")[0] != name.partition(".")[0]:
        notes.append(f"It was trained as {stored.name}, and is read as {name}, since --model.name says so.")
    layout = _layout(state, name, architecture, stored, path)
    size = stored.image_size(name) or layout.spec.size
    if size[0] % layout.patch[0] or size[1] % layout.patch[1]:
        notes.append(f"Its size, {format_size(size)}, is no multiple of its patch, so its grid's size is used.")
        size = layout.spec.size

    from_timm = stored.given or adapter_for(name) is not VisionTransformerAdapter
    method = layout.spec.method if from_timm else _method(kept, content, name)
    preprocessing, preprocessing_note = _preprocessing(stored, method, name, layout.spec.preprocessing.channels)
    classes, descriptions = name_outputs(len(state.get("head.weight", ())))
    spec = replace(
        layout.spec, size=size, method=method, preprocessing=preprocessing, classes=classes, descriptions=descriptions
    )
    source = assemble(spec, blocks_on_meta(layout.state, without_blocks), path)
    used = {id(tensor) for tensor in kept.values()}
    source.dropped += [weights.label(one) for one in stored_tensors(content) if id(one.tensor) not in used]
    source.notes += [*notes, *layout.notes, preprocessing_note]
    source.model.provenance = replace(source.model.provenance, weights=weights.role if len(sets) > 1 else None)
    return source


def _layout(
    state: dict[str, Tensor], name: str, architecture: Architecture, stored: TimmArguments, path: Path
) -> _Layout:
    adapter, args = adapter_for(name), stored.model_args | architecture.args
    channels: Any = args.pop("in_chans", 3)
    # The file decides the patch. In a fine-tune, model.args.patch_size is the new one.
    if _KERNEL in state and not any(".backbone." in key for key in state):
        channels, args["patch_size"] = state[_KERNEL].shape[1], as_timm_arg(parse_size(state[_KERNEL].shape[2:]))
    plain = adapter is VisionTransformerAdapter
    if plain and "fc_norm.weight" in state:
        args.setdefault("global_pool", "avg")
    probe = create_backbone(name, args, (224, 224), 0, weight_init="skip", in_chans=channels)
    found, notes, grid = adapter.layout_of(probe), list[str](), None
    if "pos_embed" in state:
        prefix = 1 if "register_tokens" in state else 0 if probe.no_embed_class else probe.num_prefix_tokens
        cells = state["pos_embed"].shape[-2] - prefix
        stated = architecture.grid or _grid_with(cells, stored.table_size(name), found.patch)
        grid, notes = table_grid(cells, stated, path, "--model.grid")
    elif "embeds.pos_embed" in state:
        grid = parse_size(state["embeds.pos_embed"].shape[1:3])
    elif "embeds.pos_embed_y" in state:
        grid = (state["embeds.pos_embed_y"].shape[1], state["embeds.pos_embed_x"].shape[1])
    elif stored.has_no_table:
        found = found._replace(position="none")
    elif found.position != "none":
        raise UserError(f"{path} holds no position table (pos_embed). vitpe needs the whole model.")
    if grid is None:
        size = parse_size(get_pretrained_cfg(name).input_size[1:])
        notes.append(
            f"It has no table to tell its size by. Unless it stores one, that is {format_size(size)}, as in timm."
        )
    else:
        size = (grid[0] * found.patch[0], grid[1] * found.patch[1])
    if plain:
        # With the probe on the file's grid, timm's filter converts DeiT III's and DINOv2's keys and resamples nothing.
        probe.set_input_size(size)
        spare = {key: value for key, value in state.items() if key == "mask_token" or "pre_logits" in key}
        state = checkpoint_filter_fn(state, probe, adapt_layer_scale=True) | spare
    tensors = dict(state)
    ours = {f"position.{key}": value for key, value in adapter.table_from_stock(tensors).items()}
    scheme: dict[str, Any] = {"position": found.position, "combine": found.combine, "method": found.method}
    spec = ModelSpec(
        name.partition(".")[0], size, args, grid=grid, preprocessing=Preprocessing().with_channels(channels), **scheme
    )
    return _Layout(ours | {f"backbone.{key}": value for key, value in tensors.items()}, spec, found.patch, notes)


def unwrap(content: Any) -> dict[str, Tensor]:
    """The tensors of the usual set of weights, without the prefixes that wrappers, DDP and compilation add."""
    if not (sets := find_sets(content)):
        return {}
    weights = usual_set(sets, "The file")
    if len(sets) > 1:
        note(f"Took the weights '{weights.name}'. For another set, give vitpe.load(file, weights=...) as the source.")
    return weights.state


def assumed_method(content: Any) -> str:
    sets = find_sets(content)
    return _method(sets[0].state if sets else {}, content, "")


def _choose(sets: list[WeightSet], wanted: str | None, path: Path) -> tuple[WeightSet, Head | None, list[str]]:
    """`wanted` names a set, or a head and so the set that it belongs to."""
    names = [one.name for one in sets]
    owners = {one: head for one in sets for head in linear_heads(one) if head.name == wanted}
    head: Head | None
    if wanted is None or wanted in names:
        weights = usual_set(sets, path) if wanted is None else sets[names.index(wanted)]
        head, notes = usual_head(weights, path)
    elif owners:
        weights = usual_set(list(owners), path)
        head, notes = owners[weights], []
    else:
        raise no_such_set(wanted, names, path)
    if head is not None and not head.own:
        notes.append(f"Its head is {head.name}. Assumed: that reads the ViT's pooled features directly.")
    return weights, head, choice_note(weights.name, names) + notes


def _method(state: dict[str, Tensor], content: Any, name: str) -> str:
    """The convention of the library that seems to have written a file. A tag in the name says that timm did."""
    if "conv_proj.weight" in state:
        return "torchvision"
    is_dinov2 = "mask_token" in state and any(key.endswith("ls1.gamma") for key in state)
    if isinstance(content, dict) and "model" in content and "." not in name and not is_dinov2:
        return "bicubic"
    return "dino" if "mask_token" in state and "register_tokens" not in state else "timm"


def _preprocessing(stored: TimmArguments, method: str, name: str, channels: Any) -> tuple[Preprocessing, str]:
    if stored.given:
        found = stored.preprocessing(name).with_channels(channels)
        return found, f"From the arguments that timm stored, over the defaults of {stored.name or name}: {found}."
    if method == "torchvision":
        found = Preprocessing(crop_pct=0.875, interpolation="bilinear")
    else:
        found = Preprocessing(crop_pct=0.875) if method == "bicubic" else registered_preprocessing(name)
    found = found.with_channels(channels)
    return found, f"Assumed: {found}; resampling by '{method}'. --data.mean and its like change that."


def _grid_with(cells: int, size: Size | None, stride: Size) -> Size | None:
    """The grid of `size`, if that has so many cells."""
    grid = size and (size[0] // stride[0], size[1] // stride[1])
    return grid if grid and math.prod(grid) == cells else None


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

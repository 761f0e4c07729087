"""Build a model from weights that timm can load, as they are or through one of its converters.

That covers the keys of timm, torchvision, DeiT, MAE, DINO and open_clip.
"""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.models import get_pretrained_cfg
from timm.models.vision_transformer import _convert_openai_clip, checkpoint_filter_fn

from vitpe.checkpoints.convert import PROBE_SIZE, StateDict, count_head_outputs, infer_grid, rename_keys, to_vitpe_keys
from vitpe.checkpoints.source import Source, blocks_to_meta, build_source
from vitpe.checkpoints.state_dict.heads import Layer, state_with_head
from vitpe.checkpoints.state_dict.hyperparameters import (
    TimmTrainArgs,
    find_setting,
    read_timm_train_args,
    with_stored_normalization,
)
from vitpe.checkpoints.state_dict.weight_sets import (
    OPEN_CLIP_NORM,
    TIMM_PATCH_KERNEL,
    TORCHVISION_PATCH_KERNEL,
    WeightSet,
    iter_tensors,
)
from vitpe.checkpoints.timm import default_preprocessing
from vitpe.data.classes import resolve_class_names
from vitpe.errors import UserError, first_few
from vitpe.models.adapters import VisionTransformerAdapter
from vitpe.models.backbone import adapter_for, create_backbone
from vitpe.models.config import Architecture
from vitpe.models.spec import ModelSpec
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, format_size, parse_size

_TORCHVISION_RENAMES = {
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
_CHUNKED_BLOCK_RENAMES = {r"^blocks\.\d+\.(\d+)\.": r"blocks.\1."}
# timm's keys for a vitpe model's table, and for open_clip's projection on a timm model.
_LIBRARY_PART_KEYS = {"position.weight": "pos_embed", "head.proj.weight": "head.weight", "head.proj.bias": "head.bias"}
_MOCO_VIT_SMALL_HEADS = 12


class _Backbone(NamedTuple):
    """What a file's tensors say of a model.

    Attributes:
        state: The tensors, under vitpe's keys.
        spec: A spec with the table's size, no classes, and the default preprocessing for its channels.
        patch: The patch size.
        notes: What had to be assumed.
    """

    state: StateDict
    spec: ModelSpec
    patch: Size
    notes: list[str]


def read_timm_layout(
    state: StateDict,
    content: Any,
    path: Path,
    architecture: Architecture,
    *,
    is_projection: bool,
    without_blocks: bool,
) -> Source:
    """Build the model that `architecture`, or the stored arguments of timm's `train.py`, name.

    Args:
        state: One ViT with its head, under its own library's keys.
        content: The whole file, for the settings that it stores.
        path: The file.
        architecture: What the user says of the model, which comes before what the file says.
        is_projection: The head gives features, and not classes.
        without_blocks: As for `read_source`.
    """
    train_args = read_timm_train_args(content)
    is_from_timm_script = bool(train_args.args)
    name, notes = _choose_model_name(state, architecture, train_args, path)
    if not is_from_timm_script and "num_heads" not in architecture.args:
        num_heads = _find_stored_num_heads(content, path)
        if num_heads is not None:
            architecture = replace(architecture, args=architecture.args | {"num_heads": num_heads})
            notes.append(f"By its settings, it has {num_heads} attention heads. --model.args.num_heads changes that.")

    backbone = _read_backbone(_to_timm_keys(state), name, architecture, train_args, path)
    spec = _with_head(backbone.spec, count_head_outputs(backbone.state), train_args, is_projection)
    size = train_args.image_size(name) or spec.size
    if size[0] % backbone.patch[0] or size[1] % backbone.patch[1]:
        notes.append(f"Its size, {format_size(size)}, is no multiple of its patch, so its grid's size is used.")
        size = spec.size

    method = spec.method
    channels = spec.preprocessing.channels
    if is_from_timm_script:
        preprocessing = train_args.preprocessing(name).with_channels(channels)
        preprocessing_note = (
            f"From the arguments that timm stored, over the defaults of {train_args.model_name or name}: "
            f"{preprocessing}."
        )
    else:
        if adapter_for(name) is VisionTransformerAdapter:
            method = guess_resize_method(state, content, name)
        preprocessing = _guess_preprocessing(state, content, name, method, is_projection).with_channels(channels)
        preprocessing = with_stored_normalization(preprocessing, content)
        preprocessing_note = (
            f"Assumed: {preprocessing}; resampling by '{method}'. --data.mean and its like change that."
        )

    spec = replace(spec, size=size, method=method, preprocessing=preprocessing)
    source = build_source(spec, blocks_to_meta(backbone.state) if without_blocks else backbone.state, path)
    if not is_from_timm_script and "num_heads" not in architecture.args:
        notes.append(assumed_num_heads_note(source))
    if OPEN_CLIP_NORM in state and "act_layer" not in architecture.args:
        notes.append(f"Assumed: the activation of {name}. A model from OpenAI's weights needs a name with quickgelu.")
    source.notes += [*notes, *backbone.notes, preprocessing_note]
    source.unsupported += train_args.unsupported(channels)
    return source


def timm_state_dict(weights: WeightSet, head: Layer | None, path: Path) -> StateDict:
    """Return one state dict for `read_timm_layout`: a ViT, its head, and its library's parts where timm has them."""
    unknown = [key for key in weights.library_parts if key not in _LIBRARY_PART_KEYS]
    if unknown:
        raise UserError(
            f"{path} has {first_few(unknown)} beside its ViT, and does not describe how they are used. "
            "For a vitpe model, save the module's own state_dict() with torch.save, or call vitpe.export on the model."
        )
    parts = {_LIBRARY_PART_KEYS[key]: tensor for key, tensor in weights.library_parts.items()}
    if "head.weight" in parts and "head.bias" not in parts:
        parts["head.bias"] = parts["head.weight"].new_zeros(len(parts["head.weight"]))
    return state_with_head(weights, head) | parts


def guess_resize_method(state: StateDict, content: Any, name: str = "") -> str:
    """Return the resampling convention of the library that seems to have written a file.

    Args:
        state: The ViT's tensors, under their stored keys.
        content: The whole file.
        name: The timm architecture. A pretrained tag in it says that timm wrote the file.
    """
    if TORCHVISION_PATCH_KERNEL in state:
        return "torchvision"
    if OPEN_CLIP_NORM in state:
        return "timm"
    is_dinov2 = "mask_token" in state and any(key.endswith("ls1.gamma") for key in state)
    has_tag = "." in name
    # DeiT's and MAE's scripts keep the weights under "model".
    if isinstance(content, dict) and "model" in content and not has_tag and not is_dinov2:
        return "bicubic"
    if "mask_token" in state and "register_tokens" not in state:
        return "dino"
    return "timm"


def assumed_num_heads_note(source: Source) -> str:
    """Return a note on the number of attention heads, which leaves no trace in the shapes of the tensors."""
    model = source.model
    num_heads = model.adapter.num_heads
    return f"Assumed: {num_heads} attention heads, as in {model.spec.name}. --model.args.num_heads changes that."


def _choose_model_name(
    state: StateDict, architecture: Architecture, train_args: TimmTrainArgs, path: Path
) -> tuple[str, list[str]]:
    """Return the timm architecture to build, and a note if the file names another."""
    stored_name = train_args.model_name
    name = architecture.name or stored_name
    if name is None:
        example = "vit_base_patch32_clip_224" if OPEN_CLIP_NORM in state else "vit_base_patch16_224"
        raise UserError(f"{path} does not name its architecture. Add --model.name, such as {example}.")
    if stored_name and stored_name.partition(".")[0] != name.partition(".")[0]:
        return name, [f"It was trained as {stored_name}, and is read as {name}, since --model.name says so."]
    return name, []


def _find_stored_num_heads(content: Any, path: Path) -> int | None:
    """Return the number of attention heads, if the file's settings give it."""
    # A number that lies deeper in the settings may be another module's.
    num_heads = find_setting(content, "num_heads", "num_attention_heads", depth=2)
    if isinstance(num_heads, int):
        return num_heads
    if find_setting(content, "arch", depth=1) != "vit_small":
        return None
    if _is_moco(content):
        return _MOCO_VIT_SMALL_HEADS
    raise UserError(
        f"{path} calls its architecture vit_small, which has 12 attention heads in MoCo v3, and 6 in timm and DINO. "
        "Add --model.args.num_heads 12, or 6."
    )


def _is_moco(content: Any) -> bool:
    return any("base_encoder." in stored.key for stored in iter_tensors(content))


def _to_timm_keys(state: StateDict) -> StateDict:
    """Convert open_clip's and torchvision's keys, and those of chunked blocks. timm's filter does the rest later."""
    if OPEN_CLIP_NORM in state:
        head = {key: tensor for key, tensor in state.items() if key.startswith("head.")}
        tower = {f"visual.{key}": tensor for key, tensor in state.items() if key not in head}
        return _convert_openai_clip(tower, None) | head
    if TORCHVISION_PATCH_KERNEL in state:
        return rename_keys(state, _TORCHVISION_RENAMES)
    return rename_keys(state, _CHUNKED_BLOCK_RENAMES)


def _read_backbone(
    state: StateDict, name: str, architecture: Architecture, train_args: TimmTrainArgs, path: Path
) -> _Backbone:
    """Work out the patch, the channels and the grid from the tensors, and convert those to vitpe's keys."""
    adapter = adapter_for(name)
    is_plain_vit = adapter is VisionTransformerAdapter
    args = train_args.model_args | architecture.args
    channels: Any = args.pop("in_chans", 3)
    is_hybrid = any(".backbone." in key for key in state)
    # The file decides the patch. In a fine-tune, model.args.patch_size is the new one.
    if TIMM_PATCH_KERNEL in state and not is_hybrid:
        kernel_shape = state[TIMM_PATCH_KERNEL].shape
        channels = kernel_shape[1]
        args["patch_size"] = as_timm_arg(parse_size(kernel_shape[2:]))
    if is_plain_vit and "fc_norm.weight" in state:
        args.setdefault("global_pool", "avg")
    probe = create_backbone(name, args, PROBE_SIZE, 0, weight_init="skip", in_chans=channels)
    layout = adapter.read_layout(probe)

    grid: Size | None
    notes: list[str] = []
    if "pos_embed" in state:
        num_patches = state["pos_embed"].shape[-2] - _count_prefix_rows(state, probe)
        known_grid = architecture.grid or _grid_if_it_fits(train_args.table_size(name), layout.patch, num_patches)
        grid, notes = infer_grid(num_patches, known_grid, path)
    else:
        grid = _naflex_grid(state)

    position = layout.position
    if grid is not None:
        size = (grid[0] * layout.patch[0], grid[1] * layout.patch[1])
    elif train_args.has_no_table or position == "none":
        position = "none"
        size = parse_size(get_pretrained_cfg(name).input_size[1:])
        notes.append(
            f"It has no table to tell its size by. Unless it stores one, that is {format_size(size)}, as in timm."
        )
    else:
        raise UserError(f"{path} holds no position embedding (pos_embed). vitpe needs the whole model.")

    if is_plain_vit:
        # With the probe on the file's grid, timm's filter converts DeiT III's and DINOv2's keys and resamples nothing.
        probe.set_input_size(size)
        # The filter would drop these without a word.
        discarded = {key: tensor for key, tensor in state.items() if key == "mask_token" or "pre_logits" in key}
        state = checkpoint_filter_fn(state, probe, adapt_layer_scale=True) | discarded
    spec = ModelSpec(
        name=name.partition(".")[0],
        size=size,
        args=args,
        grid=grid,
        position=position,
        combine=layout.combine,
        method=layout.method,
        preprocessing=Preprocessing().with_channels(channels),
    )
    return _Backbone(to_vitpe_keys(state, adapter), spec, layout.patch, notes)


def _count_prefix_rows(state: StateDict, probe: Any) -> int:
    """Return how many rows of the stored table belong to prefix tokens."""
    if "register_tokens" in state:  # DINOv2's own code has a row for the class token, and none for the registers.
        return 1
    return 0 if probe.no_embed_class else probe.num_prefix_tokens


def _grid_if_it_fits(size: Size | None, patch: Size, num_patches: int) -> Size | None:
    """Return the grid of an image size, if that has so many patches."""
    if size is None:
        return None
    grid = (size[0] // patch[0], size[1] // patch[1])
    return grid if math.prod(grid) == num_patches else None


def _naflex_grid(state: StateDict) -> Size | None:
    """Return the grid of a NaFlexVit's table, which its shape shows. None if there is no such table."""
    if "embeds.pos_embed" in state:
        return parse_size(state["embeds.pos_embed"].shape[1:3])
    if "embeds.pos_embed_y" in state:
        return (state["embeds.pos_embed_y"].shape[1], state["embeds.pos_embed_x"].shape[1])
    return None


def _with_head(spec: ModelSpec, num_outputs: int, train_args: TimmTrainArgs, is_projection: bool) -> ModelSpec:
    """Return the spec with a head of so many outputs, named as far as the arguments of timm's script allow."""
    names = train_args.class_names if len(train_args.class_names) == num_outputs else []
    classes, descriptions = resolve_class_names(0 if is_projection else num_outputs, names)
    return replace(
        spec,
        classes=classes,
        descriptions=descriptions,
        projection=num_outputs if is_projection else 0,
        multi_label=train_args.multi_label,
        class_order=train_args.class_order if classes else None,
    )


def _guess_preprocessing(state: StateDict, content: Any, name: str, method: str, is_projection: bool) -> Preprocessing:
    """Return the preprocessing of the library that seems to have written a file."""
    if OPEN_CLIP_NORM in state or is_projection:
        return Preprocessing(mean=OPENAI_CLIP_MEAN, std=OPENAI_CLIP_STD)
    if method == "torchvision" or _is_moco(content):
        return Preprocessing(crop_pct=0.875, interpolation="bilinear")
    if method == "bicubic":
        return Preprocessing(crop_pct=0.875)
    return default_preprocessing(name)

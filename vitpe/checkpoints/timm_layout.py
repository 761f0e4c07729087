"""A set of weights that timm can load, as it is or through a converter: timm's, torchvision's, DINO's, open_clip's."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from timm.models import get_pretrained_cfg
from timm.models.vision_transformer import _convert_openai_clip, checkpoint_filter_fn
from torch import Tensor

from vitpe.checkpoints.assemble import assemble, blocks_on_meta
from vitpe.checkpoints.renaming import rename
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.stated import stated_value, with_stated_normalization
from vitpe.checkpoints.stored_grid import grid_with, table_grid
from vitpe.checkpoints.timm_arguments import TimmArguments, read_timm_arguments
from vitpe.checkpoints.timm_reader import registered_preprocessing
from vitpe.checkpoints.weight_sets import OPEN_CLIP_NORM, stored_tensors
from vitpe.data.class_names import name_outputs
from vitpe.errors import UserError
from vitpe.models.adapters import VisionTransformerAdapter
from vitpe.models.backbone import adapter_for, create_backbone
from vitpe.models.config import Architecture
from vitpe.models.spec import ModelSpec
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, format_size, parse_size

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


def read_timm_layout(
    tensors: dict[str, Tensor],
    content: Any,
    path: Path,
    architecture: Architecture,
    projects: bool,
    without_blocks: bool,
) -> Source:
    """Build the model that `architecture`, or the arguments of timm's `train.py`, name.

    Args:
        tensors: One ViT with its head, under its own library's keys.
        content: The whole file, for the settings that it stores.
        projects: The head gives features, and not classes.
    """
    stored = read_timm_arguments(content)
    name = architecture.name or stored.name
    if name is None:
        example = "vit_base_patch32_clip_224" if OPEN_CLIP_NORM in tensors else "vit_base_patch16_224"
        raise UserError(f"{path} does not name its architecture. Add --model.name, such as {example}.")
    notes = []
    if stored.name and stored.name.partition(".")[0] != name.partition(".")[0]:
        notes.append(f"It was trained as {stored.name}, and is read as {name}, since --model.name says so.")
    heads = None if stored.given or "num_heads" in architecture.args else _stated_heads(content, path)
    if heads is not None:
        architecture = replace(architecture, args=architecture.args | {"num_heads": heads})
        notes.append(f"By its settings, it has {heads} attention heads. --model.args.num_heads changes that.")
    layout = _layout(_timm_keys(tensors), name, architecture, stored, path)
    size = stored.image_size(name) or layout.spec.size
    if size[0] % layout.patch[0] or size[1] % layout.patch[1]:
        notes.append(f"Its size, {format_size(size)}, is no multiple of its patch, so its grid's size is used.")
        size = layout.spec.size

    from_timm = stored.given or adapter_for(name) is not VisionTransformerAdapter
    method = layout.spec.method if from_timm else assumed_method(tensors, content, name)
    channels = layout.spec.preprocessing.channels
    if stored.given:
        preprocessing = stored.preprocessing(name).with_channels(channels)
        origin = f"From the arguments that timm stored, over the defaults of {stored.name or name}: {preprocessing}."
    else:
        preprocessing = _assumed_preprocessing(tensors, content, method, name, channels, projects)
        origin = f"Assumed: {preprocessing}; resampling by '{method}'. --data.mean and its like change that."
    outputs = len(layout.state.get("backbone.head.weight", ()))
    names = stored.class_names if len(stored.class_names) == outputs else []
    classes, descriptions = name_outputs(0 if projects else outputs, names)
    spec = replace(
        layout.spec,
        size=size,
        method=method,
        preprocessing=preprocessing,
        classes=classes,
        descriptions=descriptions,
        projection=outputs if projects else 0,
        multi_label=stored.multi_label,
        class_order=stored.class_order if classes else None,
    )
    source = assemble(spec, blocks_on_meta(layout.state, without_blocks), path)
    if not stored.given and "num_heads" not in architecture.args:
        notes.append(assumed_heads_note(source))
    if OPEN_CLIP_NORM in tensors and "act_layer" not in architecture.args:
        notes.append(f"Assumed: the activation of {name}. A model from OpenAI's weights needs a name with quickgelu.")
    source.notes += [*notes, *layout.notes, origin]
    source.unfollowed += stored.unfollowed(channels)
    return source


def assumed_heads_note(source: Source) -> str:
    """The count of attention heads leaves no trace in the shapes of a model's tensors."""
    model = source.model
    heads = model.adapter.num_heads
    return f"Assumed: {heads} attention heads, as in {model.spec.name}. --model.args.num_heads changes that."


def _stated_heads(content: Any, path: Path) -> int | None:
    # A count that lies deeper in the settings may be another part's.
    heads = stated_value(content, "num_heads", "num_attention_heads", depth=2)
    if isinstance(heads, int):
        return heads
    if stated_value(content, "arch", depth=1) != "vit_small":
        return None
    if _is_moco(content):
        return 12
    raise UserError(
        f"{path} calls its architecture vit_small, which has 12 attention heads in MoCo v3, and 6 in timm and DINO. "
        "Add --model.args.num_heads 12, or 6."
    )


def _is_moco(content: Any) -> bool:
    return any("base_encoder." in stored.key for stored in stored_tensors(content))


def _timm_keys(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    if OPEN_CLIP_NORM in tensors:
        head = {key: value for key, value in tensors.items() if key.startswith("head.")}
        tower = {f"visual.{key}": value for key, value in tensors.items() if key not in head}
        return _convert_openai_clip(tower, None) | head
    return rename(tensors, _TORCHVISION if "conv_proj.weight" in tensors else _CHUNKS)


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
        stated = architecture.grid or grid_with(cells, stored.table_size(name), found.patch)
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


def assumed_method(state: dict[str, Tensor], content: Any, name: str) -> str:
    """The convention of the library that seems to have written a file. A tag in the name says that timm did."""
    if "conv_proj.weight" in state:
        return "torchvision"
    if OPEN_CLIP_NORM in state:
        return "timm"
    is_dinov2 = "mask_token" in state and any(key.endswith("ls1.gamma") for key in state)
    if isinstance(content, dict) and "model" in content and "." not in name and not is_dinov2:
        return "bicubic"
    return "dino" if "mask_token" in state and "register_tokens" not in state else "timm"


def _assumed_preprocessing(
    state: dict[str, Tensor], content: Any, method: str, name: str, channels: int, projects: bool
) -> Preprocessing:
    """Return that of the library that seems to have written a file, with the mean and std that the file may store."""
    if OPEN_CLIP_NORM in state or projects:
        usual = Preprocessing(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
    elif method == "torchvision" or _is_moco(content):
        usual = Preprocessing(crop_pct=0.875, interpolation="bilinear")
    elif method == "bicubic":
        usual = Preprocessing(crop_pct=0.875)
    else:
        usual = registered_preprocessing(name)
    return with_stated_normalization(usual.with_channels(channels), content)

"""Read the models that timm loads itself: by name, by Hub id, from a folder, or from one of Google's `.npz` files."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import timm
import torch
from timm.data import infer_imagenet_subset
from timm.models import get_pretrained_cfg

from vitpe.checkpoints import native
from vitpe.checkpoints.class_names import drop_regression_head
from vitpe.checkpoints.convert import PROBE_SIZE, StateDict, infer_grid, to_vitpe_keys
from vitpe.checkpoints.folder import Folder, explain_hub_refusal, read_folder_tensors
from vitpe.checkpoints.source import Source, blocks_to_meta, build_source
from vitpe.checkpoints.weights_file import require_intact, unreadable_file_error
from vitpe.data.classes import placeholder_names, resolve_class_names
from vitpe.errors import UserError, check_format, first_few, first_line
from vitpe.models.adapters import VisionTransformerAdapter
from vitpe.models.backbone import adapter_for, check_architecture, check_timm_class, create_backbone, reserved_args
from vitpe.models.config import Architecture, PlainValue
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.models.timm_args import infer_mlp_ratio
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, as_timm_arg, format_size, parse_size

Shapes = dict[str, tuple[int, ...]]

_MAX_ERROR_LENGTH = 300
_NPZ_PREFIXES = ("", "opt/target/", "params/", "params/img/")
_NPZ_TABLE = "Transformer/posembed_input/pos_embedding"
_NPZ_DEFAULT_NAME = "vit_base_patch16_224"


def read_timm_name(name: str) -> Source:
    """Load a pretrained timm model by its name."""
    return _read_timm_model(name, {"architecture": name})


def read_timm_folder(folder: Folder, without_blocks: bool) -> Source:
    """Load a timm model from a folder or a Hub repository."""
    if isinstance(folder.location, Path):
        model_id = f"local-dir:{folder.location}"
        weights_path = folder.location / "model.safetensors"
        if weights_path.is_file():
            require_intact(weights_path)  # timm reads it without `read_weights_file`.
    else:
        model_id = f"hf-hub:{folder.location}"

    if without_blocks:
        # timm converts some files as it loads them, and those have to be read whole.
        with suppress(UserError):
            return _read_timm_model(model_id, folder.config, state=blocks_to_meta(read_folder_tensors(folder.location)))

    stored_shapes: Shapes = {}
    if isinstance(folder.location, Path) and native.KEY in folder.config:
        stored_shapes = {key: tensor.shape for key, tensor in read_folder_tensors(folder.location).items()}
    return _read_timm_model(model_id, folder.config, stored_shapes=stored_shapes)


def preprocessing_from_cfg(pretrained_cfg: Mapping[str, Any]) -> Preprocessing:
    """Return the preprocessing that a timm `pretrained_cfg` or data config describes."""
    return Preprocessing(**{key: pretrained_cfg[key] for key in Preprocessing().timm_fields()})


def default_preprocessing(name: str) -> Preprocessing:
    """Return the preprocessing that timm has registered for a model name."""
    return preprocessing_from_cfg(get_pretrained_cfg(name).to_dict())


def _read_timm_model(
    model_id: str, config: Mapping[str, Any], *, state: StateDict | None = None, stored_shapes: Shapes | None = None
) -> Source:
    """Have timm create a model, and copy it into a vitpe model.

    Args:
        model_id: What `timm.create_model` takes.
        config: The content of the model's config.json.
        state: The weights. By default timm loads them.
        stored_shapes: The shapes in an export's weights file, to report the tensors that timm resized.
    """
    name = config["architecture"]
    reserved = reserved_args(name)
    args = {key: value for key, value in (config.get("model_args") or {}).items() if key not in reserved}
    check_architecture(name, args)
    metadata = config.get(native.KEY)
    if metadata is not None:
        check_format(metadata, FORMAT, model_id)

    timm_model = _create_timm_model(model_id, pretrained=not state)
    check_timm_class(name, timm_model)
    pretrained_cfg = timm_model.pretrained_cfg
    input_size = parse_size(pretrained_cfg["input_size"][1:])
    channels = (config.get("model_args") or {}).get("in_chans") or pretrained_cfg["input_size"][0]
    preprocessing = preprocessing_from_cfg(pretrained_cfg).with_channels(channels)
    spec = spec_from_timm_model(timm_model, name, args, input_size, preprocessing)
    spec = with_timm_head(spec, timm_model.num_classes, pretrained_cfg, keep_unnamed=bool(metadata))
    spec = replace(spec, multi_label=config.get("problem_type") == "multi_label_classification")
    if metadata:
        spec = native.restore_extra_spec_fields(spec, metadata)
    tensors = state or timm_model.state_dict()
    source = build_source(spec, to_vitpe_keys(tensors, adapter_for(name)), model_id)

    # timm silently fits the weights to a config.json in which somebody has changed the size or the patch.
    for key, shape in (stored_shapes or {}).items():
        if key in tensors and tensors[key].shape != shape:
            source.resized.append(key)
    if config.get("global_pool", timm_model.global_pool) != timm_model.global_pool:
        source.unsupported.append(
            f"Its config.json has global_pool '{config['global_pool']}', but timm builds it with "
            f"'{timm_model.global_pool}'. State the right one under model_args there."
        )
    drop_regression_head(source, config)
    source.notes += rounded_size_notes(spec, input_size)
    if metadata:
        scores = () if state else native.scores_from_text(source.model, metadata.get("score"))
        source.model.provenance = replace(native.read_provenance(metadata), scores=scores)
    return source


def _create_timm_model(model_id: str, pretrained: bool) -> Any:
    """Create a timm model with its weights on the CPU, or else with none, on the meta device."""
    try:
        with torch.device("cpu" if pretrained else "meta"):
            return timm.create_model(model_id, pretrained=pretrained)
    except Exception as error:  # timm passes on whatever the network, the file or the architecture raised.
        detail = " ".join(str(error).split())[:_MAX_ERROR_LENGTH] or first_line(error)
        raise UserError(explain_hub_refusal(model_id, error) or f"timm could not load {model_id}: {detail}") from error


def spec_from_timm_model(
    timm_model: Any, name: str, args: dict[str, PlainValue], size: Size, preprocessing: Preprocessing
) -> ModelSpec:
    """Return the spec of a stock timm model, without its head.

    Args:
        timm_model: The model, from which the patch and the position embedding are read.
        name: Its architecture.
        args: timm's arguments for it.
        size: Its input size, which is rounded down to a multiple of the patch.
        preprocessing: Its preprocessing.
    """
    layout = adapter_for(name).read_layout(timm_model)
    patch = layout.patch
    if size[0] % patch[0] or size[1] % patch[1]:  # Such as SigLIP's 384 with a patch of 14.
        rows, columns = layout.grid or (size[0] // patch[0], size[1] // patch[1])
        size = (rows * patch[0], columns * patch[1])
    return ModelSpec(
        name=name.partition(".")[0],
        args=args,
        size=size,
        grid=layout.grid,
        position=layout.position,
        combine=layout.combine,
        method=layout.method,
        preprocessing=preprocessing,
    )


def with_timm_head(
    spec: ModelSpec, num_outputs: int, pretrained_cfg: Mapping[str, Any], *, keep_unnamed: bool
) -> ModelSpec:
    """Return the spec with the classes, or the projection, that a `pretrained_cfg` describes.

    Args:
        spec: A spec with no head.
        num_outputs: The head's number of outputs.
        pretrained_cfg: timm's description of the weights.
        keep_unnamed: Leave placeholder names as they are, even if there are as many as ImageNet has classes.
    """
    labels = pretrained_cfg.get("label_names") or ()
    if isinstance(labels, dict):
        names_by_index = {str(index): name for index, name in labels.items()}
        labels = [names_by_index.get(str(index), f"LABEL_{index}") for index in range(num_outputs)]
    is_contrastive = "clip" in spec.name or "_pe_core_" in spec.name
    is_projection = is_contrastive and not labels and not infer_imagenet_subset({"num_classes": num_outputs})
    descriptions: dict[str, str] = {}
    if is_projection:
        classes: tuple[str, ...] = ()
    elif keep_unnamed and tuple(labels) == placeholder_names(num_outputs):
        classes = tuple(labels)
    else:
        classes, descriptions = resolve_class_names(num_outputs, labels)

    preprocessing = spec.preprocessing
    if classes:  # timm's datasets and transformers' pipeline both drop an alpha channel.
        preprocessing = replace(preprocessing, transparency="ignored")
    return replace(
        spec,
        preprocessing=preprocessing,
        classes=classes,
        projection=num_outputs if is_projection else 0,
        descriptions=descriptions | (pretrained_cfg.get("label_descriptions") or {}),
    )


def rounded_size_notes(spec: ModelSpec, input_size: Size) -> list[str]:
    """Return a note if `spec_from_timm_model` had to round the input size."""
    if spec.size == input_size:
        return []
    return [f"Its size, {format_size(input_size)}, is no multiple of its patch, so its grid's size is used."]


# Google's JAX checkpoints


def read_npz(path: Path, architecture: Architecture, without_blocks: bool) -> Source:
    """Load a checkpoint of Google's vision_transformer or big_vision, through timm's loader for them.

    Args:
        path: The `.npz` file.
        architecture: Its `name` is needed for any model but a plain ViT, whose shapes say everything.
        without_blocks: As for `read_source`.
    """
    shapes = _read_npz_shapes(path)
    name = _npz_model_name(shapes, architecture, path)
    args = architecture.args | _timm_args_from_npz(shapes)
    channels = shapes["conv_root/kernel" if _is_hybrid(shapes) else "embedding/kernel"][2]

    with torch.device("meta"):
        probe = create_backbone(name, args, PROBE_SIZE, 0)
    patch = VisionTransformerAdapter.read_layout(probe).patch
    num_rows = (shapes.get("pos_embedding") or shapes[_NPZ_TABLE])[-2]
    num_prefix_rows = 0 if probe.no_embed_class else probe.num_prefix_tokens
    grid, notes = infer_grid(num_rows - num_prefix_rows, architecture.grid, path)
    size = (grid[0] * patch[0], grid[1] * patch[1])

    num_outputs = shapes.get("head/bias", (0,))[-1]
    if "pre_logits/kernel" in shapes:
        num_outputs = 0
        notes.append("Its head, from pretraining, reads a pre_logits layer that timm lacks. Only features are kept.")
    timm_model = create_backbone(name, args, size, num_outputs, in_chans=channels)
    has_class_token = timm_model.cls_token is not None
    has_attention_pool = timm_model.attn_pool is not None
    if has_class_token != ("cls" in shapes) or has_attention_pool != ("MAPHead_0/probe" in shapes):
        raise UserError(f"{path} pools its tokens in another way than {name}. Give the right --model.name.")
    timm_model.load_pretrained(str(path))

    # The image tower of a SigLIP or a LiT has a head that gives features.
    is_projection = has_attention_pool and num_outputs == timm_model.embed_dim
    classes, descriptions = resolve_class_names(0 if is_projection else num_outputs)
    spec = ModelSpec(
        name=name.partition(".")[0],
        size=size,
        args=args,
        grid=grid,
        method="big_vision",
        preprocessing=default_preprocessing(name).with_channels(channels),
        classes=classes,
        descriptions=descriptions,
        projection=num_outputs if is_projection else 0,
    )
    state = to_vitpe_keys(timm_model.state_dict())
    if without_blocks:
        state = blocks_to_meta(state)
    source = build_source(spec, state, path)
    source.notes += [*notes, f"Assumed: {spec.preprocessing}. --data.mean and its like change that."]
    return source


def _read_npz_shapes(path: Path) -> Shapes:
    """Return the shapes of the ViT's arrays, by their names without the prefix."""
    require_intact(path)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            for prefix in _NPZ_PREFIXES:
                if f"{prefix}embedding/kernel" in arrays:
                    return {key.removeprefix(prefix): arrays[key].shape for key in arrays if key.startswith(prefix)}
            keys = list(arrays)
    except (ValueError, TypeError, EOFError, BadZipFile) as error:
        raise unreadable_file_error(path) from error
    raise UserError(f"{path} is a NumPy archive, but not one of Google's ViTs: its keys are {first_few(keys)}.")


def _is_hybrid(shapes: Shapes) -> bool:
    """Return whether a ResNet comes before the patch embedding."""
    return "conv_root/kernel" in shapes


def _npz_model_name(shapes: Shapes, architecture: Architecture, path: Path) -> str:
    is_plain_vit = "cls" in shapes and _NPZ_TABLE in shapes and not _is_hybrid(shapes)
    if architecture.name is None and not is_plain_vit:
        raise UserError(
            f"{path} does not name its architecture. Add --model.name, such as vit_base_patch16_siglip_224."
        )
    name = architecture.name or _NPZ_DEFAULT_NAME
    if adapter_for(name) is not VisionTransformerAdapter:
        raise UserError(f"{path} is a JAX checkpoint, which vitpe reads only as a timm VisionTransformer, not {name}.")
    return name


def _timm_args_from_npz(shapes: Shapes) -> dict[str, PlainValue]:
    """Return timm's arguments for the dimensions that the arrays show."""
    query_shapes = [shape for key, shape in shapes.items() if re.fullmatch(r"Transformer/.*/query/kernel", key)]
    fc1_shapes = [shape for key, shape in shapes.items() if re.fullmatch(r"Transformer/.*/Dense_0/bias", key)]
    # A query kernel is [embed_dim, num_heads, head_dim]. Blocks are stored one by one, or stacked along a first axis.
    embed_dim, num_heads = query_shapes[0][-3:-1]
    is_stacked = len(query_shapes[0]) == 4
    args: dict[str, PlainValue] = {
        "embed_dim": embed_dim,
        "depth": query_shapes[0][0] if is_stacked else len(query_shapes),
        "num_heads": num_heads,
        "mlp_ratio": infer_mlp_ratio(fc1_shapes[0][-1], embed_dim),
    }
    if not _is_hybrid(shapes):
        kernel_shape = shapes["embedding/kernel"]
        args["patch_size"] = as_timm_arg((kernel_shape[0], kernel_shape[1]))
    return args

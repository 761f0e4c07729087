"""Read Hugging Face transformers' ViT, DeiT, BEiT, DINOv2, CLIP and SigLIP, without importing transformers.

`transformers_keys.py` converts the weights, and `image_processor.py` the preprocessing.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import Tensor

from vitpe.checkpoints import native
from vitpe.checkpoints.class_names import drop_regression_head
from vitpe.checkpoints.convert import to_vitpe_keys
from vitpe.checkpoints.folder import Folder, read_folder_tensors
from vitpe.checkpoints.image_processor import ImageProcessor, find_processor_config, read_image_processor
from vitpe.checkpoints.source import Source, build_source
from vitpe.checkpoints.transformers_keys import TOWER_FAMILIES, ConvertedModel, convert_to_timm, image_tower_config
from vitpe.config import migrations
from vitpe.data.classes import ClassNames, is_unnamed, placeholder_names, resolve_class_names
from vitpe.errors import UserError, check_format, first_few
from vitpe.models.backbone import refuse_windowed
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import Size, format_size, parse_size


class VisionType(NamedTuple):
    """What follows from a config's `model_type`.

    Attributes:
        method: The convention by which transformers resamples its table.
        processor: Its image processor's class, as a key of `PROCESSOR_DEFAULTS`.
        preprocessing: What its published models use.
    """

    method: str
    processor: str
    preprocessing: Preprocessing


_HALF_SQUASHED = Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), crop_mode="squash")
_CLIP = VisionType("bicubic", "CLIP", Preprocessing(mean=OPENAI_CLIP_MEAN, std=OPENAI_CLIP_STD))
_SIGLIP = VisionType("bicubic", "Siglip", _HALF_SQUASHED)
VISION_TYPES = {
    "vit": VisionType("bicubic", "ViT", replace(_HALF_SQUASHED, interpolation="bilinear")),
    "deit": VisionType("bicubic", "DeiT", replace(_HALF_SQUASHED, crop_pct=0.875)),
    "beit": VisionType("bicubic", "Beit", _HALF_SQUASHED),
    "dinov2": VisionType("bicubic", "Bit", Preprocessing(crop_pct=0.875)),
    "dinov2_with_registers": VisionType("timm", "Bit", Preprocessing(crop_pct=0.875)),
    "clip": _CLIP,
    "clip_vision_model": _CLIP,
    "siglip": _SIGLIP,
    "siglip_vision_model": _SIGLIP,
}
# A config that sets one of these describes a model that timm's ViT cannot hold.
_REFUSED_SETTINGS = (
    "use_relative_position_bias",
    "use_shared_relative_position_bias",
    "quantization_config",
    "pruned_heads",
)


def read_transformers_folder(folder: Folder, without_blocks: bool) -> Source:
    """Load a transformers model from a folder or a Hub repository."""
    require_supported_model(folder.config, folder.location)
    state = read_folder_tensors(folder.location)
    return read_transformers(
        state, folder.config, origin=folder.location, processor_folders=[folder.location], without_blocks=without_blocks
    )


def read_transformers(
    state: Mapping[str, Tensor],
    config: Mapping[str, Any],
    *,
    origin: object,
    processor_folders: Sequence[Path | str],
    without_blocks: bool,
    timm_name: str | None = None,
) -> Source:
    """Build the model that transformers would build from these weights and this config.

    Args:
        state: The tensors, under transformers' keys.
        config: The content of config.json.
        origin: What messages call the model.
        processor_folders: The folders that may hold its image processor, the likeliest first.
        without_blocks: As for `read_source`.
        timm_name: The architecture to build, in place of the one for its `model_type`.
    """
    if config["model_type"] in TOWER_FAMILIES:
        config = image_tower_config(config)
    converted = convert_to_timm(state, config, origin=origin, without_blocks=without_blocks)
    channels = converted.state["patch_embed.proj.weight"].shape[1]
    processor, notes = _load_image_processor(config, processor_folders, channels)

    spec = _build_spec(converted, config, processor)
    if timm_name:
        spec = replace(spec, name=timm_name)
    if spec.size != processor.size:
        notes.append(
            f"Its size, {format_size(processor.size)}, is no multiple of its patch, "
            f"so {format_size(spec.size)} is used."
        )
    metadata = config.get(native.KEY)
    if metadata:
        check_format(metadata, FORMAT, origin)
        spec = _restore_exported_fields(spec, metadata)

    source = build_source(spec, to_vitpe_keys(converted.state), origin)
    if metadata:
        source.model.provenance = native.read_provenance(metadata)
    source.dropped += [*converted.dropped, *converted.custom_head_keys]
    source.notes += [*converted.notes, *notes]
    source.unsupported += processor.unsupported
    if converted.custom_head_keys:
        source.head_problem = (
            f"A head must be one linear layer, and its classifier has {first_few(converted.custom_head_keys)}."
        )
    drop_regression_head(source, config)
    return source


def require_supported_model(config: Mapping[str, Any], origin: object) -> None:
    """Refuse a model that vitpe cannot hold, before its weights are downloaded."""
    model_type = config["model_type"]
    if model_type not in VISION_TYPES:
        refuse_windowed(model_type)
        raise UserError(
            f"{origin} is a transformers model of type '{model_type}', and vitpe reads {', '.join(VISION_TYPES)}. "
            "For another ViT, give timm's name for it. Only inspect reads text models."
        )
    for key in _REFUSED_SETTINGS:
        if config.get(key):
            raise UserError(f"{origin} has {key} in its config.json, which timm's ViT, and so vitpe, cannot hold.")


def _load_image_processor(
    config: Mapping[str, Any], folders: Sequence[Path | str], channels: int
) -> tuple[ImageProcessor, list[str]]:
    """Return the model's image processor, or the default for its type with a note that says so."""
    model_type = config["model_type"]
    vision_type = VISION_TYPES[model_type]
    default = ImageProcessor(_table_size(config), vision_type.preprocessing.with_channels(channels), unsupported=[])
    processor_config = find_processor_config(folders, is_multimodal=model_type in TOWER_FAMILIES)
    if processor_config is None:
        return default, [f"It has no preprocessor_config.json. Assumed: {default.preprocessing}."]
    processor = read_image_processor(
        processor_config, default_class=vision_type.processor, fallback=default, is_export=native.KEY in config
    )
    return processor, []


def _table_size(config: Mapping[str, Any]) -> Size:
    """Return the image size for which the table was made. The image processor may give another."""
    return parse_size(config.get("image_size", 224))


def _build_spec(converted: ConvertedModel, config: Mapping[str, Any], processor: ImageProcessor) -> ModelSpec:
    is_dinov2 = config["model_type"].startswith("dinov2")
    patch = converted.patch
    table_size = _table_size(config)
    # Rounded down to a multiple of the patch, as for SigLIP's 384 with a patch of 14.
    size = (processor.size[0] // patch[0] * patch[0], processor.size[1] // patch[1] * patch[1])

    num_outputs = len(converted.state.get("head.weight", ()))
    num_classes = 0 if converted.is_projection else num_outputs
    has_classifier = num_classes > 0
    classes, descriptions = _class_names(config, num_classes)
    concat_mean_patch = (
        has_classifier and is_dinov2 and converted.state["head.weight"].shape[1] != converted.args["embed_dim"]
    )
    return ModelSpec(
        name=converted.name,
        args=converted.args,
        size=size,
        grid=(table_size[0] // patch[0], table_size[1] // patch[1]),
        method=VISION_TYPES[config["model_type"]].method,
        # The pipeline for classification drops an alpha channel.
        preprocessing=replace(processor.preprocessing, transparency="ignored" if has_classifier else "white"),
        classes=classes,
        projection=num_outputs if converted.is_projection else 0,
        descriptions=descriptions,
        norm_eps=config.get("layer_norm_eps", 1e-6 if is_dinov2 else 1e-12),
        multi_label=has_classifier and config.get("problem_type") == "multi_label_classification",
        concat_mean_patch=concat_mean_patch,
    )


def _class_names(config: Mapping[str, Any], num_classes: int) -> ClassNames:
    """Return the classes in `id2label`, and their descriptions."""
    labels = {str(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    # Labels for a head of another size are those of the model that training started from.
    if set(labels) != {str(index) for index in range(num_classes)}:
        return placeholder_names(num_classes), {}
    names = tuple(labels[str(index)] for index in range(num_classes))
    if is_unnamed(names):
        return names, {}
    return resolve_class_names(num_classes, names)


def _restore_exported_fields(spec: ModelSpec, metadata: Mapping[str, Any]) -> ModelSpec:
    """Restore what an export stored beside transformers' fields, unless those have been changed since."""
    extra_fields = migrations.upgrade_transformers_metadata(metadata) | {"multi_label": spec.multi_label}
    spec = native.restore_extra_spec_fields(spec, extra_fields)

    # An image processor holds whole pixels, from which `crop_pct` comes back only roughly.
    exact = replace(spec.preprocessing, crop_pct=metadata.get("crop_pct", spec.preprocessing.crop_pct))
    if max(exact.resized_size(spec.size)) == max(spec.preprocessing.resized_size(spec.size)):
        spec = replace(spec, preprocessing=exact)

    # `id2label` holds the descriptions of classes whose names are ids.
    descriptions = metadata.get("descriptions") or {}
    classes = tuple(metadata.get("classes") or ())
    if descriptions and tuple(descriptions.get(name, name) for name in classes) == spec.classes:
        spec = replace(spec, classes=classes, descriptions=descriptions)
    return spec

"""Convert the config of a transformers image processor to a size and a `Preprocessing`, and back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from vitpe.checkpoints.folder import find_file, read_json
from vitpe.preprocessing import CropMode, Interpolation, Preprocessing
from vitpe.sizes import Size, parse_size

# In the order of Pillow's numbers for them, which `resample` holds.
_PILLOW_INTERPOLATIONS: tuple[Interpolation, ...] = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_BASE_DEFAULTS = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": 3,
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_CLIP_DEFAULTS = _BASE_DEFAULTS | {
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": OPENAI_CLIP_MEAN,
    "image_std": OPENAI_CLIP_STD,
}
# The classes that add no step to transformers' base processor, with their defaults.
PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": _BASE_DEFAULTS | {"resample": 2},
    "DeiT": _BASE_DEFAULTS | {"size": 256, "do_center_crop": True},
    "Beit": _BASE_DEFAULTS,
    "Bit": _CLIP_DEFAULTS,
    "CLIP": _CLIP_DEFAULTS,
    "Siglip": _BASE_DEFAULTS | {"size": {"height": 224, "width": 224}, "default_to_square": False},
}
# The pipeline has made an image RGB before the processor sees it, and labels are reduced only for segmentation.
_HARMLESS_STEPS = ("do_convert_rgb", "do_reduce_labels")
# The range that `Preprocessing` takes.
_MIN_CROP_PCT = 0.1
_MAX_CROP_PCT = 2


class ImageProcessor(NamedTuple):
    """What an image processor does. `unsupported` has a sentence for each setting that vitpe cannot express."""

    size: Size
    preprocessing: Preprocessing
    unsupported: list[str]


class _Crop(NamedTuple):
    """A resize and a crop, in timm's terms."""

    size: Size
    pct: float
    mode: CropMode


class _UnsupportedSettingError(Exception):
    """A setting that a `Preprocessing` cannot express. The message is its name and value."""


def read_image_processor(
    config: Mapping[str, Any], *, default_class: str, fallback: ImageProcessor, is_export: bool
) -> ImageProcessor:
    """Convert an image processor's config.

    Args:
        config: The content of preprocessor_config.json.
        default_class: The key of `PROCESSOR_DEFAULTS` that transformers takes for this type of model.
        fallback: What stands in for a processor that vitpe cannot follow, so that a fine-tune can start.
        is_export: vitpe wrote the config, so a rectangle with a shortest edge means timm's crop.
    """
    try:
        settings = _with_defaults(config, default_class)
        crop = _read_crop(settings, is_export)
        channels = fallback.preprocessing.channels
        mean = _read_channel_values(settings, "image_mean", channels, identity=0)
        std = _read_channel_values(settings, "image_std", channels, identity=1)
    except _UnsupportedSettingError as setting:
        return fallback._replace(unsupported=[f"Its image processor has {setting}, which vitpe does not follow."])

    preprocessing = Preprocessing(
        mean=mean,
        std=std,
        crop_pct=crop.pct,
        crop_mode=crop.mode,
        interpolation=_PILLOW_INTERPOLATIONS[settings["resample"]],
    )
    if crop.mode == "center" or crop.pct != 1:
        preprocessing = replace(preprocessing, crop_rounding="down")
    return ImageProcessor(crop.size, preprocessing, unsupported=[])


def image_processor_config(size: Size, preprocessing: Preprocessing) -> dict[str, Any]:
    """Return the preprocessor_config.json of an export.

    It names BiT's processor, the plainest one that can resize either way and then crop.
    """
    height, width = preprocessing.resized_size(size)
    if preprocessing.crop_mode == "squash":
        resize = {"height": height, "width": width}
    else:
        resize = {"shortest_edge": max(height, width)}
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": preprocessing.channels == 3,
        "do_resize": True,
        "size": resize,
        "resample": _PILLOW_INTERPOLATIONS.index(preprocessing.interpolation),
        "do_center_crop": True,
        "crop_size": {"height": size[0], "width": size[1]},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }


def find_processor_config(folders: Sequence[Path | str], *, is_multimodal: bool) -> dict[str, Any] | None:
    """Return the image processor's config from the first of these folders that has one."""
    for folder in folders:
        if is_multimodal:
            # A processor of both images and text keeps its settings in one file, which transformers reads first.
            path = find_file(folder, "processor_config.json")
            config = read_json(path).get("image_processor") if path else None
            if config:
                return config
        path = find_file(folder, "preprocessor_config.json", replaceable=False)
        if path:
            return read_json(path)
    return None


def _with_defaults(config: Mapping[str, Any], default_class: str) -> dict[str, Any]:
    """Fill in the defaults of the processor's class, and refuse a class or a step that is not known."""
    class_name = config.get("image_processor_type") or config.get("feature_extractor_type") or default_class
    family = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", class_name)
    if family not in PROCESSOR_DEFAULTS:
        raise _UnsupportedSettingError(f"image_processor_type {class_name}")
    settings = PROCESSOR_DEFAULTS[family] | {key: value for key, value in config.items() if value is not None}
    for key, value in settings.items():
        is_known = key in _BASE_DEFAULTS or key in _HARMLESS_STEPS
        if key.startswith("do_") and value and not is_known:
            raise _UnsupportedSettingError(f"{key} true")
    return settings


def _read_crop(settings: Mapping[str, Any], is_export: bool) -> _Crop:
    """Return the size, `crop_pct` and `crop_mode` with which timm resizes and crops as the processor does."""
    if not settings["do_resize"]:
        raise _UnsupportedSettingError("do_resize false")
    resize = settings["size"]
    if isinstance(resize, int) and not settings["default_to_square"]:
        resize = {"shortest_edge": resize}
    resize_keys = {"height", "width"}
    if isinstance(resize, dict):
        resize_keys = {key for key, value in resize.items() if value}

    if resize_keys == {"height", "width"}:
        resized = _parse_sides(resize)
        size = _parse_sides(settings["crop_size"]) if settings["do_center_crop"] else resized
        crop = _Crop(size, pct=min(size[0] / resized[0], size[1] / resized[1]), mode="squash")
    elif resize_keys == {"shortest_edge"} and settings["do_center_crop"]:
        edge = resize["shortest_edge"]
        resized = (edge, edge)
        size = _parse_sides(settings["crop_size"])
        crop = _Crop(size, pct=max(size) / edge, mode="center")
        if is_export and size[0] != size[1]:
            return crop
    else:
        raise _UnsupportedSettingError(f"size {resize}, with do_center_crop {str(settings['do_center_crop']).lower()}")

    # That is the largest share for which timm, which rounds down, resizes to the same frame. If it does not survive
    # timm's division, a hair less does.
    for crop_pct in (crop.pct, crop.pct - 1e-9):
        is_in_range = _MIN_CROP_PCT <= crop_pct <= _MAX_CROP_PCT
        if is_in_range and Preprocessing(crop_pct=crop_pct).resized_size(size) == resized:
            return crop._replace(pct=crop_pct)
    raise _UnsupportedSettingError(f"size {resize} with crop_size {settings['crop_size']}")


def _read_channel_values(settings: Mapping[str, Any], key: str, channels: int, identity: int) -> tuple[float, ...]:
    """Return the mean or the std for pixels from 0 to 1, whatever scale the processor puts them on.

    `identity` is the value that stands for no normalisation.
    """
    white = 255 * settings["rescale_factor"] if settings["do_rescale"] else 255
    setting = settings[key] if settings["do_normalize"] else identity
    values = list(setting) if isinstance(setting, list | tuple) else [setting]
    if len(set(values)) == 1:
        values = [values[0]] * channels
    if len(values) != channels or max(values) > white:
        raise _UnsupportedSettingError(f"{key} {setting}, for {channels} channels with values from 0 to {white:g}")
    return tuple(value / white for value in values)


def _parse_sides(value: Any) -> Size:
    if isinstance(value, dict):
        return parse_size((value["height"], value["width"]))
    return parse_size(value)

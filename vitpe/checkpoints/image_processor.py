"""The settings of a transformers image processor, to and from a size and a preprocessing."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from timm.data import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from vitpe.checkpoints.files import find_file, read_json
from vitpe.preprocessing import CropMode, Interpolation, Preprocessing
from vitpe.sizes import Size, parse_size

_PILLOW_KERNELS: tuple[Interpolation, ...] = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
_BASE = {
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
_CLIP = _BASE | {
    "default_to_square": False,
    "do_center_crop": True,
    "image_mean": OPENAI_CLIP_MEAN,
    "image_std": OPENAI_CLIP_STD,
}
# The classes that add no step to transformers' base processor, with their defaults.
PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": _BASE | {"resample": 2},
    "DeiT": _BASE | {"size": 256, "do_center_crop": True},
    "Beit": _BASE,
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Siglip": _BASE | {"size": {"height": 224, "width": 224}, "default_to_square": False},
}
# The pipeline has made an image RGB before the processor sees it, and the other is for segmentation.
_HARMLESS_STEPS = ("do_convert_rgb", "do_reduce_labels")


class Processor(NamedTuple):
    """What an image processor does. `unfollowed` has a sentence for each setting that the rest does not express."""

    size: Size
    preprocessing: Preprocessing
    unfollowed: list[str]


class _Unfollowed(Exception):
    """The message names a setting and its value."""


def find_processor_settings(homes: Sequence[Path | str], reads_text_too: bool) -> dict[str, Any] | None:
    """Return the settings of the first of these folders that has an image processor."""
    for home in homes:
        # A processor of both images and text keeps them in one file, which transformers reads first.
        joint = find_file(home, "processor_config.json") if reads_text_too else None
        if joint and (settings := read_json(joint).get("image_processor")):
            return settings
        if alone := find_file(home, "preprocessor_config.json", replaceable=False):
            return read_json(alone)
    return None


def read_image_processor(
    stored: Mapping[str, Any], usual_class: str, fallback: Processor, is_export: bool
) -> Processor:
    """Translate an image processor's settings.

    Args:
        stored: The content of preprocessor_config.json.
        usual_class: The key of `PROCESSORS` that transformers takes for this type of model.
        fallback: What stands in for settings that cannot be followed, for a fine-tune to start from.
        is_export: vitpe wrote the settings, so a rectangle with a shortest edge means timm's crop.
    """
    named = stored.get("image_processor_type") or stored.get("feature_extractor_type") or usual_class
    kind = re.sub(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$", "", named)
    try:
        if kind not in PROCESSORS:
            raise _Unfollowed(f"image_processor_type {named}")
        settings = PROCESSORS[kind] | {key: value for key, value in stored.items() if value is not None}
        for key, value in settings.items():
            if key.startswith("do_") and value and key not in (*_BASE, *_HARMLESS_STEPS):
                raise _Unfollowed(f"{key} true")
        size, crop_pct, crop_mode = _geometry(settings, is_export)
        mean, std = _normalization(settings, fallback.preprocessing.channels)
    except _Unfollowed as setting:
        problem = f"Its image processor has {setting}, which vitpe does not follow."
        return fallback._replace(unfollowed=[problem])
    preprocessing = Preprocessing(mean, std, crop_pct, crop_mode, _PILLOW_KERNELS[settings["resample"]])
    if crop_mode == "center" or crop_pct != 1:
        preprocessing = replace(preprocessing, crop_rounding="down")
    return Processor(size, preprocessing, [])


def _geometry(settings: Mapping[str, Any], is_export: bool) -> tuple[Size, float, CropMode]:
    """Return the model's size, `crop_pct` and `crop_mode`."""
    stated = settings["size"]
    if not settings["do_resize"]:
        raise _Unfollowed("do_resize false")
    if isinstance(stated, int) and not settings["default_to_square"]:
        stated = {"shortest_edge": stated}
    keys = {key for key, value in stated.items() if value} if isinstance(stated, dict) else {"height", "width"}
    if keys == {"height", "width"}:
        resized = _sides(stated)
        size = _sides(settings["crop_size"]) if settings["do_center_crop"] else resized
        # The largest share for which timm, which rounds down, resizes to that frame. A hair less survives the division.
        exact = min(size[0] / resized[0], size[1] / resized[1])
        mode: CropMode = "squash"
    elif keys == {"shortest_edge"} and settings["do_center_crop"]:
        size = _sides(settings["crop_size"])
        exact = max(size) / stated["shortest_edge"]
        resized = (stated["shortest_edge"],) * 2
        mode = "center"
        if is_export and size[0] != size[1]:
            return size, exact, mode
    else:
        raise _Unfollowed(f"size {stated}, with do_center_crop {str(settings['do_center_crop']).lower()}")
    for crop_pct in (exact, exact - 1e-9):
        if 0.1 <= crop_pct <= 2 and Preprocessing(crop_pct=crop_pct).resized_size(size) == resized:
            return size, crop_pct, mode
    raise _Unfollowed(f"size {stated} with crop_size {settings['crop_size']}")


def _normalization(settings: Mapping[str, Any], channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and std for pixels from 0 to 1, whatever scale the processor puts them on."""
    white = 255 * settings["rescale_factor"] if settings["do_rescale"] else 255
    scaled = []
    for key, unchanged in (("image_mean", 0), ("image_std", 1)):
        stated = settings[key] if settings["do_normalize"] else unchanged
        values = list(stated) if isinstance(stated, list | tuple) else [stated]
        if len(set(values)) == 1:
            values = values[:1] * channels
        if len(values) != channels or max(values) > white:
            raise _Unfollowed(f"{key} {stated}, for {channels} channels with values from 0 to {white:g}")
        scaled.append(tuple(value / white for value in values))
    return scaled[0], scaled[1]


def image_processor_settings(size: Size, preprocessing: Preprocessing) -> dict[str, Any]:
    """BiT's processor is the plainest one that can resize either way and then crop."""
    height, width = preprocessing.resized_size(size)
    squashes = preprocessing.crop_mode == "squash"
    return {
        "image_processor_type": "BitImageProcessor",
        "do_convert_rgb": preprocessing.channels == 3,
        "do_resize": True,
        "size": {"height": height, "width": width} if squashes else {"shortest_edge": max(height, width)},
        "resample": _PILLOW_KERNELS.index(preprocessing.interpolation),
        "do_center_crop": True,
        "crop_size": {"height": size[0], "width": size[1]},
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": preprocessing.mean,
        "image_std": preprocessing.std,
    }


def _sides(value: Any) -> Size:
    return parse_size((value["height"], value["width"]) if isinstance(value, dict) else value)

"""The settings of a transformers image processor, to and from a size and a preprocessing."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from vitpe.checkpoints.files import find_file, read_json
from vitpe.preprocessing import Interpolation, Preprocessing
from vitpe.sizes import Size, parse_size

_PILLOW_KERNELS: tuple[Interpolation, ...] = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


def read_image_processor(
    home: Path | str, defaults: Preprocessing, size: Size, reads_text_too: bool
) -> tuple[Size, Preprocessing] | None:
    """None if the folder has no image processor. `defaults` and `size` stand for what its settings leave out."""
    if (settings := _settings(home, reads_text_too)) is None:
        return None
    stated = settings.get("size") or size
    resized = _sides(stated)
    usually_crops = defaults.crop_pct < 1 or defaults.crop_mode == "center"
    crops = settings.get("do_center_crop", usually_crops) and settings.get("crop_size")
    size = _sides(settings["crop_size"]) if crops else resized
    normalises = settings.get("do_normalize", True)
    crop_pct = size[0] / resized[0]
    return size, replace(
        defaults,
        mean=settings.get("image_mean", defaults.mean) if normalises else (0, 0, 0),
        std=settings.get("image_std", defaults.std) if normalises else (1, 1, 1),
        # timm rounds size / crop_pct down, which can fall one short.
        crop_pct=crop_pct if int(size[0] / crop_pct) == resized[0] else crop_pct - 1e-9,
        crop_mode=("center" if stated.get("shortest_edge") else "squash")
        if isinstance(stated, dict)
        else defaults.crop_mode,
        interpolation=_PILLOW_KERNELS[settings["resample"]] if "resample" in settings else defaults.interpolation,
    )


def image_processor_settings(size: Size, preprocessing: Preprocessing) -> dict[str, Any]:
    """BiT's processor is the plainest one that can resize either way and then crop."""
    height, width = (int(side / preprocessing.crop_pct) for side in size)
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


def _settings(home: Path | str, reads_text_too: bool) -> dict[str, Any] | None:
    if alone := find_file(home, "preprocessor_config.json", replaceable=reads_text_too):
        return read_json(alone)
    # A processor of both images and text keeps them in one file.
    joint = reads_text_too and find_file(home, "processor_config.json", replaceable=False)
    return read_json(joint).get("image_processor") if joint else None


def _sides(value: Any) -> Size:
    if isinstance(value, dict):
        value = value.get("shortest_edge") or (value["height"], value["width"])
    return parse_size(value)

"""Helpers for tests that compare predictions on image files, between vitpe, a model card's code and transformers.

A function that takes `rng`, a `random.Random`, draws its settings from it. A prediction is a dict from class name to
probability.
"""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import transformers
from PIL import ExifTags, Image

import vitpe
from tests.support.builders import own_trainer, shake
from vitpe.checkpoints.image_processor import PROCESSOR_DEFAULTS

IMAGE_KINDS = ("jpeg", "turned", "transparent", "grey", "palette", "grey and alpha")
CLASS_NAMES = ("type10", "Normal", "bacterial", "type2", "COVID")
HF_FAMILIES = ("ViT", "DeiT", "Beit", "Dinov2", "Dinov2WithRegisters", "CLIP", "Siglip")
HF_VISION_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
HF_TEXT_CONFIG = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 8,
    "vocab_size": 8,
}
# torchvision resizes in fixed point, so a few pixels are one level from Pillow's.
RESIZE_TOLERANCE = 4e-3
_PIL_MODES = {"jpeg": "RGB", "turned": "RGB", "transparent": "RGBA", "grey": "L", "grey and alpha": "LA"}


def random_smooth_image(rng, channels):
    """Return a smooth `[H, W, C]` array from 0 to 1, of a random height and width."""
    size = (rng.randint(14, 60), rng.randint(14, 60))
    noise = np.random.default_rng(rng.getrandbits(32)).random((channels, 4, 4), np.float32)
    planes = [Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR) for plane in noise]
    return np.stack(planes, axis=2)


def write_random_images(rng, folder, kinds=IMAGE_KINDS):
    """Write a JPEG or PNG for each of `kinds`, which may include "16 bits", and return their paths."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    files = []
    for index, kind in enumerate(kinds):
        image = Image.fromarray((255 * random_smooth_image(rng, 4)).astype(np.uint8))
        suffix = "jpg" if kind in ("jpeg", "turned") else "png"
        path = f"{folder}/{index}.{suffix}"
        if kind == "16 bits":
            values = 65535 * random_smooth_image(rng, 1)[..., 0]
            Image.fromarray(values.astype(np.uint16)).save(path)
        elif kind == "palette":
            image.convert("RGB").quantize(16).save(path, transparency=3)
        else:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = rng.randint(2, 8) if kind == "turned" else 1
            image.convert(_PIL_MODES[kind]).save(path, exif=exif)
        files.append(path)
    return files


def write_random_tiffs(rng, folder, channels, value_range):
    """Write a TIFF in each of four layouts, and return their paths. One that the channels rule out is left plain."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    black, white = value_range or (0, 255)
    dtype = np.uint16 if value_range else np.uint8
    files = []
    for index, layout in enumerate(("channels last", "channels first", "rotated", "inverted")):
        values = (black + (white - black) * random_smooth_image(rng, channels)).astype(dtype)
        options = {"photometric": "minisblack", "planarconfig": "contig" if channels > 1 else None}
        if layout == "channels first" and channels > 1:
            values = np.moveaxis(values, 2, 0)
            options["planarconfig"] = "separate"
        if layout == "rotated":
            options["extratags"] = [(ExifTags.Base.Orientation, "H", 1, rng.randint(2, 8), False)]
        if layout == "inverted" and channels == 1:
            options["photometric"] = "miniswhite"
        path = f"{folder}/{index}.tif"
        tifffile.imwrite(path, values.squeeze(), **options)
        files.append(path)
    return files


def write_images_for_processor(rng, processor):
    """Write the kinds of image that vitpe and a pipeline with this image processor should read alike."""
    kinds = list(IMAGE_KINDS)
    if processor.do_convert_rgb:
        # The pipeline then whitens a palette's transparent colour, although it drops every alpha channel.
        kinds.remove("palette")
    return write_random_images(rng, "images", kinds)


def make_input_sensitive(model):
    """Perturb a tiny model's weights, so that a wrong pixel shows in its predictions."""
    return shake(model, 0.15)


def save_as_checkpoint(model):
    """Save a vitpe model as model.ckpt, so that a command can open it, and return that path."""
    trainer = own_trainer()
    trainer.strategy.connect(vitpe.Classifier(model, multi_label=model.spec.multi_label))
    trainer.save_checkpoint("model.ckpt")
    return "model.ckpt"


def random_hf_classifier(rng, family, labels=None):
    """Return a tiny transformers classifier of one of `HF_FAMILIES`. `labels` is its number of classes."""
    class_names = rng.sample(CLASS_NAMES, labels or rng.choice([1, 2, 3, 5]))
    problem_type = rng.choice([None, None, "multi_label_classification"])
    settings = HF_VISION_CONFIG | {
        "num_attention_heads": rng.choice([1, 2, 4]),
        "hidden_act": rng.choice(["gelu", "gelu_new", "quick_gelu", "relu", "silu", "gelu_python"]),
        "layer_norm_eps": rng.choice([1e-12, 1e-6, 1e-2]),
    }
    if family.startswith("Dinov2"):
        settings["use_swiglu_ffn"] = rng.random() < 0.3
        settings["qkv_bias"] = rng.random() < 0.7
    else:
        settings["intermediate_size"] = rng.choice([50, 64])
    if family == "Beit":
        settings["use_absolute_position_embeddings"] = True
        settings["use_mean_pooling"] = rng.random() < 0.5
        settings["layer_scale_init_value"] = rng.choice([0.0, 0.5])
    if family in ("CLIP", "Siglip"):
        settings = {"vision_config": settings, "text_config": HF_TEXT_CONFIG}
    config_class = getattr(transformers, f"{family}Config")
    model_class = getattr(transformers, f"{family}ForImageClassification")
    config = config_class(**settings, id2label=dict(enumerate(class_names)), problem_type=problem_type)
    return make_input_sensitive(model_class(config))


def random_image_processor(rng):
    """Return a transformers image processor for 16 px images, of a class that vitpe reads."""
    side = rng.choice([16, 19, 21, 24])
    geometry = rng.choice(
        [
            {"size": {"height": 16, "width": 16}, "do_center_crop": False},
            {"size": {"height": side, "width": side}, "do_center_crop": True, "crop_size": 16},
            {"size": {"shortest_edge": side}, "do_center_crop": True, "crop_size": 16},
            {"size": {"shortest_edge": 13}, "do_center_crop": True, "crop_size": 16},
            {"size": side, "do_center_crop": True, "crop_size": 16},
        ]
    )
    scaling = rng.choice(
        [
            {},
            {"rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0},
            {"rescale_factor": 1 / 127.5, "do_normalize": False},
            {"do_rescale": False, "image_mean": [123.7, 116.3, 103.5], "image_std": [58.4, 57.1, 57.4]},
            {"image_mean": 0.3, "image_std": 0.4},
            {"do_normalize": False},
        ]
    )
    processor_class = getattr(transformers, f"{rng.choice(list(PROCESSOR_DEFAULTS))}ImageProcessor")
    return processor_class(**geometry, **scaling, resample=rng.choice([1, 2, 3]))


def predict_with_cli(cli, source, files, *flags):
    """Return each file's prediction from `vitpe predict`."""
    out = Path(tempfile.mkdtemp(dir="."), "predictions.jsonl")
    cli("predict", source, *files, "--top", 2000, "--out", out, *flags)
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    return [{entry["prediction"]: entry["probability"] for entry in row["top"]} for row in rows]


def predict_with_pipeline(files, **pipeline_options):
    """Return each file's prediction from transformers' image classification pipeline."""
    pipeline = transformers.pipeline("image-classification", **pipeline_options)
    return [{entry["label"]: entry["score"] for entry in row} for row in pipeline(files, top_k=99)]


def predict_with_card(folder, files):
    """Return each file's prediction from the code on an export's model card."""
    variables = run_card(folder, files[0])
    outputs = [variables["outputs"], *map(variables["predict"], files[1:])]
    return [{variables["classes"][index]: float(value) for index, value in enumerate(row)} for row in outputs]


def run_card(folder, file):
    """Run the card's code as it is printed, except for the image's name, and return its variables."""
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    variables = {}
    exec(code.replace('"image.jpg"', repr(str(file))), variables)
    return variables


def assert_same_predictions(first, second, tolerance=2e-3):
    assert len(first) == len(second)
    for first_row, second_row in zip(first, second, strict=True):
        assert first_row.keys() == second_row.keys()
        difference = max(abs(first_row[name] - second_row[name]) for name in first_row)
        assert difference < tolerance, (first_row, second_row)

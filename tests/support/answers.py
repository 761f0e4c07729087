"""From image files to answers: drawing files and transformers' classifiers, and what `vitpe predict` says of them."""

import json
import re
import tempfile
from pathlib import Path

import numpy as np
import tifffile
import transformers
from PIL import ExifTags, Image

from tests.support.builders import shake
from vitpe.checkpoints.image_processor import PROCESSORS

ORDINARY = ("jpeg", "turned", "transparent", "grey", "palette", "grey and alpha")
HF = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 8}
FAMILIES = ("ViT", "DeiT", "Beit", "Dinov2", "Dinov2WithRegisters", "CLIP", "Siglip")
NAMES = ("type10", "Normal", "bacterial", "type2", "COVID")
# torchvision resizes in fixed point, so a few pixels are one level from Pillow's.
RESIZE_TOLERANCE = 4e-3


def draw_shades(rng, channels):
    """A smooth `[H, W, C]` picture from 0 to 1, of a drawn shape."""
    shape = (rng.randint(14, 60), rng.randint(14, 60))
    coarse = np.random.default_rng(rng.getrandbits(32)).random((channels, 4, 4), np.float32)
    return np.stack([Image.fromarray(band).resize(shape, Image.Resampling.BILINEAR) for band in coarse], axis=2)


def draw_ordinary_files(rng, folder, kinds=ORDINARY):
    Path(folder).mkdir(parents=True, exist_ok=True)
    files = []
    for kind in kinds:
        image = Image.fromarray((255 * draw_shades(rng, 4)).astype(np.uint8))
        path = f"{folder}/{len(files)}.{'jpg' if kind in ('jpeg', 'turned') else 'png'}"
        if kind == "16 bits":
            Image.fromarray((65535 * draw_shades(rng, 1)[..., 0]).astype(np.uint16)).save(path)
        elif kind == "palette":
            image.convert("RGB").quantize(16).save(path, transparency=3)
        else:
            exif = Image.Exif()
            exif[ExifTags.Base.Orientation] = rng.randint(2, 8) if kind == "turned" else 1
            mode = {"transparent": "RGBA", "grey": "L", "grey and alpha": "LA"}.get(kind, "RGB")
            image.convert(mode).save(path, exif=exif)
        files.append(path)
    return files


def draw_tiffs(rng, folder, channels, value_range):
    """Bands last, bands first, turned and inverted."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    files = []
    for number in range(4):
        black, white = value_range or (0, 255)
        values = (black + (white - black) * draw_shades(rng, channels)).astype(np.uint16 if value_range else np.uint8)
        options = {"photometric": "minisblack", "planarconfig": "contig" if channels > 1 else None}
        if number == 1 and channels > 1:
            values = np.moveaxis(values, 2, 0)
            options["planarconfig"] = "separate"
        if number == 2:
            options["extratags"] = [(ExifTags.Base.Orientation, "H", 1, rng.randint(2, 8), False)]
        if number == 3 and channels == 1:
            options["photometric"] = "miniswhite"
        files.append(f"{folder}/{number}.tif")
        tifffile.imwrite(files[-1], values.squeeze(), **options)
    return files


def sharpen(model):
    """Give a tiny model answers that depend on the image, so that a wrong pixel shows in them."""
    return shake(model, 0.15)


def predicted(cli, source, files, *flags):
    """For each file, its probabilities by class name."""
    out = Path(tempfile.mkdtemp(dir="."), "answers.jsonl")
    cli("predict", source, *files, "--top", 2000, "--out", out, *flags)
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    return [{guess["prediction"]: guess["probability"] for guess in row["top"]} for row in rows]


def assert_same_answers(ours, theirs, tolerance=2e-3):
    assert len(ours) == len(theirs)
    for our, their in zip(ours, theirs, strict=True):
        assert our.keys() == their.keys()
        assert max(abs(our[name] - their[name]) for name in our) < tolerance, (our, their)


def run_card(folder, file):
    """Run the card's code as it is printed, but for the image's name, and return its variables."""
    (code,) = re.findall(r"```python\n(.*?)```", Path(folder, "README.md").read_text(), re.DOTALL)
    variables = {}
    exec(code.replace('"image.jpg"', repr(str(file))), variables)
    return variables


def card_answers(folder, files):
    card = run_card(folder, files[0])
    outputs = [card["outputs"], *map(card["predict"], files[1:])]
    return [{card["classes"][index]: float(value) for index, value in enumerate(row)} for row in outputs]


def draw_classifier(rng, family, labels=None):
    names = rng.sample(NAMES, labels or rng.choice([1, 2, 3, 5]))
    head = {"id2label": dict(enumerate(names)), "problem_type": rng.choice([None, None, "multi_label_classification"])}
    settings = HF | {
        "num_attention_heads": rng.choice([1, 2, 4]),
        "hidden_act": rng.choice(["gelu", "gelu_new", "quick_gelu", "relu", "silu", "gelu_python"]),
        "layer_norm_eps": rng.choice([1e-12, 1e-6, 1e-2]),
    }
    if family.startswith("Dinov2"):
        settings |= {"use_swiglu_ffn": rng.random() < 0.3, "qkv_bias": rng.random() < 0.7}
    else:
        settings |= {"intermediate_size": rng.choice([50, 64])}
    if family == "Beit":
        settings |= {"use_absolute_position_embeddings": True, "use_mean_pooling": rng.random() < 0.5}
        settings |= {"layer_scale_init_value": rng.choice([0.0, 0.5])}
    if family in ("CLIP", "Siglip"):
        settings = {"vision_config": settings, "text_config": TEXT}
    config = getattr(transformers, f"{family}Config")(**settings, **head)
    return sharpen(getattr(transformers, f"{family}ForImageClassification")(config))


def draw_processor(rng):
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
    kind = getattr(transformers, f"{rng.choice(list(PROCESSORS))}ImageProcessor")
    return kind(**geometry, **scaling, resample=rng.choice([1, 2, 3]))


def draw_files_for(rng, processor):
    """With do_convert_rgb, the pipeline whitens a palette's clear colour, although it drops every alpha channel."""
    kinds = [kind for kind in ORDINARY if kind != "palette" or not processor.do_convert_rgb]
    return draw_ordinary_files(rng, "images", kinds)


def pipeline_answers(files, **model):
    classify = transformers.pipeline("image-classification", **model)
    return [{each["label"]: each["score"] for each in answers} for answers in classify(files, top_k=99)]

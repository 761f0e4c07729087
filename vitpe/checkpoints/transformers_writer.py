"""A model as a folder that the transformers library's `AutoModelForImageClassification` and `pipeline` open."""

import json
from pathlib import Path
from typing import Any

from torch import Tensor

from vitpe.atomic import write_atomically
from vitpe.checkpoints import native
from vitpe.checkpoints.image_processor import image_processor_settings
from vitpe.checkpoints.integrity import checked_safetensors
from vitpe.checkpoints.transformers_classes import require_transformers_class, translate
from vitpe.errors import UserError
from vitpe.extras import import_extra
from vitpe.model.vit import ViT

FILES = ("config.json", "model.safetensors", "preprocessor_config.json")


def require_transformers(model: ViT) -> None:
    require_transformers_class(model)
    if model.preprocessing.crop_mode == "border":
        raise UserError(
            "This model's images are padded to its shape (crop_mode border), which transformers' image processors "
            "cannot do. Export it with --format onnx, or with --data.crop_mode center."
        )
    import_extra("transformers", "transformers", "Checking this export")


def write_transformers_folder(model: ViT, out: Path) -> None:
    (config, state), spec = translate(model), model.spec
    config[native.KEY] = native.describe_export(model.provenance)
    if spec.classes:
        labels = [spec.descriptions.get(name, name) for name in spec.classes]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
        config["problem_type"] = f"{'multi' if spec.multi_label else 'single'}_label_classification"
    tensors = {key: value.contiguous().clone() for key, value in state.items()}
    write_atomically(out / FILES[1], checked_safetensors(tensors, {"format": "pt"}))
    for name, content in ((FILES[2], image_processor_settings(spec.size, spec.preprocessing)), (FILES[0], config)):
        write_atomically(out / name, json.dumps(content, indent=2) + "\n")


def run_in_transformers(folder: Path, images: Tensor) -> Tensor:
    transformers = import_extra("transformers", "transformers")
    config, logs = transformers.AutoConfig.from_pretrained(folder), transformers.logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        found: Any = getattr(transformers, config.architectures[0]).from_pretrained(folder).eval()(images)
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()
    if "logits" in found:
        return found.logits
    if config.model_type == "beit":
        return found.pooler_output
    return found.last_hidden_state[:, : 2 if config.model_type == "deit" else 1].mean(1)


def transformers_example(model: ViT, folder: str) -> str:
    if model.classes and model.channels == 3:
        return f"""from transformers import pipeline

classify = pipeline("image-classification", model={folder!r})
outputs = classify("image.jpg")
"""
    auto = "AutoModelForImageClassification" if model.classes else "AutoModel"
    mode = "L" if model.channels == 1 else "RGB"
    return f"""from PIL import Image
from transformers import AutoImageProcessor, {auto}

model, prepare = {auto}.from_pretrained({folder!r}), AutoImageProcessor.from_pretrained({folder!r})
outputs = model(**prepare(Image.open("image.jpg").convert({mode!r}), return_tensors="pt"))
"""

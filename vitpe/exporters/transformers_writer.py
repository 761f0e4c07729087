"""A model as a folder that the transformers library's `AutoModelForImageClassification` and `pipeline` open."""

import json
from pathlib import Path

from vitpe.checkpoints import native
from vitpe.checkpoints.image_processor import image_processor_settings
from vitpe.checkpoints.integrity import checked_safetensors
from vitpe.checkpoints.model_io import describe_io
from vitpe.errors import UserError, import_extra
from vitpe.exporters.transformers_classes import require_transformers_class, translate
from vitpe.models.vit import ViT
from vitpe.utils.atomic import write_atomically

FILES = ("config.json", "model.safetensors", "preprocessor_config.json")


def require_transformers(model: ViT) -> None:
    require_transformers_class(model)
    if model.preprocessing.crop_mode == "border":
        raise UserError(
            "This model's images are padded to its shape (crop_mode border), which transformers' image processors "
            "cannot do. Export it with --format onnx, or with --data.crop_mode center."
        )
    if model.preprocessing.interpolation in ("box", "hamming"):
        raise UserError(
            f"transformers' image processors have no {model.preprocessing.interpolation} interpolation. "
            "Export it with --format onnx, or with --data.interpolation bicubic."
        )
    import_extra("transformers", "transformers", "Checking this export")


def write_transformers_folder(model: ViT, out: Path) -> None:
    (config, state), spec = translate(model), model.spec
    config[native.KEY] = native.describe_export(model.provenance) | describe_io(spec)
    config[native.KEY]["crop_pct"] = spec.preprocessing.crop_pct
    if spec.descriptions:
        config[native.KEY] |= {"classes": spec.classes, "descriptions": spec.descriptions}
    if spec.classes:
        labels = [spec.descriptions.get(name, name) for name in spec.classes]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    # transformers refuses a single label for one logit, and takes its sigmoid if it is told nothing.
    if spec.multi_label or len(spec.classes) > 1:
        config["problem_type"] = f"{'multi' if spec.multi_label else 'single'}_label_classification"
    tensors = {key: value.contiguous().clone() for key, value in state.items()}
    write_atomically(out / FILES[1], checked_safetensors(tensors, {"format": "pt"}))
    for name, content in ((FILES[2], image_processor_settings(spec.size, spec.preprocessing)), (FILES[0], config)):
        write_atomically(out / name, json.dumps(content, indent=2) + "\n")

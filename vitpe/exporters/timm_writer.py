"""A model as stock timm holds it, in memory or as a folder."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from vitpe.checkpoints import native
from vitpe.checkpoints.integrity import checked_safetensors
from vitpe.checkpoints.model_io import describe_io
from vitpe.errors import UserError
from vitpe.models.backbone import create_backbone
from vitpe.models.config import TRAINING_ARGS
from vitpe.models.vit import ViT, set_norm_eps
from vitpe.utils.atomic import write_atomically

FILES = ("config.json", "model.safetensors")


def bake(model: ViT) -> nn.Module:
    """An independent, plain timm model for the model's own size, in eval mode."""
    require_exportable(model)
    return bake_any_head(model)


def bake_any_head(model: ViT) -> nn.Module:
    """As `bake`, but a head that timm cannot run is kept too, for its weights."""
    spec, grid = model.spec, model.grid_at(model.spec.size)
    stock = create_backbone(spec.name, _inference_args(model), spec.size, spec.outputs, **_own_args(model))
    if spec.concat_mean_patch:
        stock.head = nn.Linear(2 * model.embed_dim, spec.outputs)
    stock.load_state_dict(model.backbone.state_dict() | model.adapter.table_for_stock(stock, model.position, grid))
    set_norm_eps(stock, spec.norm_eps)
    labels = {"label_names": list(spec.classes), "label_descriptions": spec.descriptions} if spec.classes else {}
    stock.pretrained_cfg = stock.default_cfg = model.pretrained_cfg | labels
    reference = next(model.parameters())
    return stock.to(reference.device, reference.dtype).eval()


def write_timm_folder(model: ViT, out: Path) -> None:
    """Write what `timm.create_model("local-dir:...", pretrained=True)` opens."""
    spec, made = model.spec, model.provenance
    stock = bake(model).cpu()
    config: dict[str, Any] = {
        "architecture": spec.name.partition(".")[0],
        "num_classes": spec.outputs,
        "num_features": model.embed_dim,
        "model_args": _inference_args(model) | {"img_size": list(spec.size)} | _own_args(model),
        "pretrained_cfg": model.pretrained_cfg,
        native.KEY: native.describe_export(made)
        | describe_io(spec)
        | {"score": made.scores[0].words if made.scores else None}
        | made.history,
    }
    if spec.classes:
        config["label_names"] = list(spec.classes)
    if spec.descriptions:
        config["label_descriptions"] = spec.descriptions
    write_atomically(
        out / FILES[1], checked_safetensors({key: value.contiguous() for key, value in stock.state_dict().items()})
    )
    write_atomically(out / FILES[0], json.dumps(config, indent=2) + "\n")


def require_exportable(model: ViT) -> None:
    if model.relative is not None:
        raise UserError(
            f"This model applies '{model.spec.relative}' in attention, and timm's own model has no place for "
            "that, so it would give other outputs there. Export it with --format onnx, or use it through vitpe.load."
        )
    if model.spec.concat_mean_patch:
        raise UserError(
            "This model's classifier reads the class token and the mean patch, as transformers' DINOv2 does, and timm "
            "has no such pool. Export it with --format transformers or onnx. For timm, train a head with vitpe "
            "finetune, or keep only the features with --model.classes '[]'."
        )


def _own_args(model: ViT) -> dict[str, Any]:
    channels = {} if model.channels == 3 else {"in_chans": model.channels}
    return model.adapter.stock_args(model.position, model.grid_at(model.spec.size)) | channels


def _inference_args(model: ViT) -> dict[str, Any]:
    return {key: value for key, value in model.spec.args.items() if key not in TRAINING_ARGS}

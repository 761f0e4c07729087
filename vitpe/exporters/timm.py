"""Convert a model to stock timm, in memory or as a folder."""

import json
from pathlib import Path
from typing import Any

from torch import nn

from vitpe.checkpoints import native
from vitpe.checkpoints.native import extra_spec_fields
from vitpe.checkpoints.weights_file import serialize_with_checksum
from vitpe.errors import UserError
from vitpe.models.backbone import create_backbone
from vitpe.models.config import TRAINING_ARGS
from vitpe.models.vit import ViT, set_norm_eps
from vitpe.utils.atomic import write_atomically

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
TIMM_FILES = (CONFIG_FILE, WEIGHTS_FILE)


def write_timm(model: ViT, folder: Path) -> None:
    """Write a folder that `timm.create_model("local-dir:...", pretrained=True)` opens."""
    timm_model = build_timm_model(model).cpu()
    state_dict = {key: tensor.contiguous() for key, tensor in timm_model.state_dict().items()}
    write_atomically(folder / WEIGHTS_FILE, serialize_with_checksum(state_dict))
    write_atomically(folder / CONFIG_FILE, json.dumps(_build_config(model), indent=2) + "\n")


def check_timm_support(model: ViT) -> None:
    """Raise a `UserError` if stock timm cannot compute what the model does."""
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


def build_timm_model(model: ViT) -> nn.Module:
    """Copy the model into a plain timm model in eval mode, with the table baked in for the model's native size.

    The copy gives the same outputs only if the model passes `check_timm_support`. A head that timm cannot run is
    copied all the same, since the transformers exporter needs its weights.
    """
    spec = model.spec
    timm_model = create_backbone(spec.name, _inference_args(model), spec.size, spec.outputs, **_embedding_args(model))
    if spec.concat_mean_patch:
        timm_model.head = nn.Linear(2 * model.embed_dim, spec.outputs)
    table_state = model.adapter.table_for_stock(timm_model, model.position, model.grid_at(spec.size))
    timm_model.load_state_dict(model.backbone.state_dict() | table_state)
    set_norm_eps(timm_model, spec.norm_eps)

    pretrained_cfg = dict(model.pretrained_cfg)
    if spec.classes:
        pretrained_cfg["label_names"] = list(spec.classes)
        pretrained_cfg["label_descriptions"] = spec.descriptions
    timm_model.pretrained_cfg = pretrained_cfg
    timm_model.default_cfg = pretrained_cfg

    parameter = next(model.parameters())
    return timm_model.to(parameter.device, parameter.dtype).eval()


def _build_config(model: ViT) -> dict[str, Any]:
    """Return the content of config.json: timm's fields, and vitpe's under a key that timm ignores.

    timm's `save_config_for_hf` would change the stored keys. It drops `pretrained_cfg.architecture` and adds others,
    among them `model_args.global_pool`, which `vitpe.load` would read back into the model's spec.
    """
    spec = model.spec
    provenance = model.provenance
    vitpe_fields = {
        **native.describe_export(provenance),
        **extra_spec_fields(spec),
        "score": provenance.scores[0].text if provenance.scores else None,
        **provenance.history,
    }
    config: dict[str, Any] = {
        "architecture": spec.name.partition(".")[0],
        "num_classes": spec.outputs,
        "num_features": model.embed_dim,
        "model_args": {**_inference_args(model), "img_size": list(spec.size), **_embedding_args(model)},
        "pretrained_cfg": model.pretrained_cfg,
        native.KEY: vitpe_fields,
    }
    if spec.classes:
        config["label_names"] = list(spec.classes)
    if spec.descriptions:
        config["label_descriptions"] = spec.descriptions
    return config


def _inference_args(model: ViT) -> dict[str, Any]:
    """Return the model's timm arguments, without those that matter only in training."""
    return {key: value for key, value in model.spec.args.items() if key not in TRAINING_ARGS}


def _embedding_args(model: ViT) -> dict[str, Any]:
    """Return the timm arguments for the position embedding and the input channels, which `spec.args` does not hold."""
    args = dict(model.adapter.stock_args(model.position, model.grid_at(model.size)))
    if model.channels != 3:
        args["in_chans"] = model.channels
    return args

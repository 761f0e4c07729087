"""Write a model as a folder that transformers' `AutoModelForImageClassification` and `pipeline` open.

The model is first copied into a stock timm model. `_select_model_type` picks the transformers class that computes the
same function, and the config and the state dict are then converted to that class's layout.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp
from timm.models import VisionTransformer
from torch import Tensor, nn

from vitpe.checkpoints import native
from vitpe.checkpoints.convert import rename_keys
from vitpe.checkpoints.image_processor import image_processor_config
from vitpe.checkpoints.native import extra_spec_fields
from vitpe.checkpoints.weights_file import serialize_with_checksum
from vitpe.errors import UserError, import_extra
from vitpe.exporters.timm import CONFIG_FILE, WEIGHTS_FILE, build_timm_model
from vitpe.models.attention import is_standard_block
from vitpe.models.spec import ModelSpec
from vitpe.models.vit import ViT
from vitpe.sizes import as_timm_arg
from vitpe.utils.atomic import write_atomically

PROCESSOR_FILE = "preprocessor_config.json"
TRANSFORMERS_FILES = (CONFIG_FILE, WEIGHTS_FILE, PROCESSOR_FILE)

# transformers' `model_type`, and how the names of its classes begin.
_CLASS_PREFIXES = {
    "vit": "ViT",
    "deit": "DeiT",
    "beit": "Beit",
    "dinov2": "Dinov2",
    "dinov2_with_registers": "Dinov2WithRegisters",
}
_DINOV2_TYPES = ("dinov2", "dinov2_with_registers")
# The class of timm's activation layer, and transformers' `hidden_act`.
_ACTIVATIONS = {
    "GELU": "gelu",
    "GELUTanh": "gelu_pytorch_tanh",
    "QuickGELU": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
}
# Regular expressions that turn timm's keys into transformers', applied in order.
_COMMON_RENAMES = {
    r"^pos_embed": "embeddings.position_embeddings",
    r"^patch_embed\.proj": "embeddings.patch_embeddings.projection",
    r"^cls_token": "embeddings.cls_token",
    r"^dist_token": "embeddings.distillation_token",
    r"^reg_token": "embeddings.register_tokens",
    r"^blocks\.": "encoder.layer.",
    r"attn\.proj": "attention.output.dense",
    r"attn\.": "attention.attention.",
    r"^norm\.": "layernorm.",
    r"^fc_norm": "pooler.layernorm",
}
# For ViT, DeiT and BEiT. DINOv2 has timm's names for these layers.
_VIT_RENAMES = {
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
    r"norm1": "layernorm_before",
    r"norm2": "layernorm_after",
}


def write_transformers(model: ViT, folder: Path) -> None:
    """Write the weights, the config and the image processor's settings."""
    timm_model = build_timm_model(model)
    model_type = _select_model_type(model, timm_model)

    state_dict = _convert_state_dict(model, timm_model, model_type)
    # Query, key and value are views of one tensor, and safetensors refuses tensors that share memory.
    state_dict = {key: tensor.contiguous().clone() for key, tensor in state_dict.items()}
    write_atomically(folder / WEIGHTS_FILE, serialize_with_checksum(state_dict))

    processor_config = image_processor_config(model.size, model.preprocessing)
    write_atomically(folder / PROCESSOR_FILE, json.dumps(processor_config, indent=2) + "\n")

    config = {
        **_architecture_config(model, timm_model, model_type),
        native.KEY: _vitpe_config(model),
        **_label_config(model.spec),
    }
    write_atomically(folder / CONFIG_FILE, json.dumps(config, indent=2) + "\n")


def check_transformers_support(model: ViT) -> None:
    """Raise a `UserError` if transformers cannot hold the model or its preprocessing, or is not installed."""
    unsupported = _find_unsupported_part(model)
    if unsupported is not None:
        raise UserError(
            f"This {model.spec.name} has {unsupported}, which transformers' ViT, DeiT, BEiT and DINOv2 cannot hold. "
            "Export it with --format onnx."
        )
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


def _find_unsupported_part(model: ViT) -> str | None:
    """Describe the first part of the model that no transformers class has, or return None if there is none."""
    if model.relative is not None:
        return f"'{model.spec.relative}' in attention"
    if model.adapter.has_rotary:
        return "rotary positions"
    timm_model: Any = build_timm_model(model)
    if not isinstance(timm_model, VisionTransformer):
        return f"timm's {type(timm_model).__name__} layers"
    if not all(is_standard_block(block) and type(block.mlp) is Mlp for block in timm_model.blocks):
        return "gated, parallel or post-norm blocks"
    if not model.adapter.has_plain_patches:
        return "a convolutional stem"
    if timm_model.global_pool not in ("token", "avg"):
        return "a pool that is neither the class token nor the mean patch"
    if timm_model.cls_token is None:
        return "no class token"
    if model.spec.projection:
        return "a projection in place of a classifier"

    block = timm_model.blocks[0]
    extra_norms = (block.attn.q_norm, block.attn.norm, block.mlp.norm, timm_model.norm_pre)
    if not all(isinstance(norm, nn.Identity) for norm in extra_norms):
        return "a norm before its blocks, or within their attention or MLP"
    if not isinstance(block.norm1, nn.LayerNorm):
        return "norms other than layer norms"
    activation = type(block.mlp.act).__name__
    if activation not in _ACTIVATIONS:
        return f"the activation {activation}"
    return _find_unsupported_combination(model, timm_model)


def _find_unsupported_combination(model: ViT, timm_model: Any) -> str | None:
    """Describe a limit of the one class that has this model's pool or registers, if the model is past one."""
    has_mean_pool = timm_model.global_pool == "avg"
    has_registers = timm_model.reg_token is not None
    size_is_square = model.size[0] == model.size[1]
    grid_and_patch_are_square = size_is_square and model.patch[0] == model.patch[1]

    final_norm = timm_model.fc_norm if has_mean_pool else timm_model.norm
    if isinstance(final_norm, nn.Identity):
        return "its last norm on the other side of the pool"
    if has_mean_pool and timm_model.pool_include_prefix:
        return "a mean that includes the class token"
    if has_mean_pool and not grid_and_patch_are_square:
        return "a mean pool and a size that is not square"
    if has_registers and has_mean_pool:
        return "registers and a mean pool"
    if has_registers and not grid_and_patch_are_square:
        return "registers and a grid or patch that is not square"
    if model.spec.concat_mean_patch and not size_is_square:
        return "DINOv2's classifier and a grid that is not square"
    if has_registers and timm_model.blocks[0].mlp.fc1.out_features % model.embed_dim != 0:
        return "registers and an MLP ratio that is not whole"
    return None


def _select_model_type(model: ViT, timm_model: Any) -> str:
    """Return the `model_type` of the transformers class that computes what a supported model does."""
    if hasattr(timm_model, "dist_token"):
        return "deit"
    if timm_model.reg_token is not None:
        return "dinov2_with_registers"
    if model.spec.concat_mean_patch:
        return "dinov2"
    if timm_model.global_pool == "avg":
        return "beit"
    return "vit"


def _architecture_config(model: ViT, timm_model: Any, model_type: str) -> dict[str, Any]:
    """Return the fields of config.json from which transformers builds the model."""
    block = timm_model.blocks[0]
    config: dict[str, Any] = {
        "model_type": model_type,
        "hidden_size": model.embed_dim,
        "num_hidden_layers": len(timm_model.blocks),
        "num_attention_heads": block.attn.num_heads,
        "hidden_act": _ACTIVATIONS[type(block.mlp.act).__name__],
        "layer_norm_eps": block.norm1.eps,
        "num_channels": model.channels,
        "image_size": as_timm_arg(model.size),
        "patch_size": as_timm_arg(model.patch),
    }
    if model_type == "dinov2_with_registers":
        config["num_register_tokens"] = model.adapter.num_prefix_tokens - 1
    if model_type in _DINOV2_TYPES:
        config["mlp_ratio"] = block.mlp.fc1.out_features // model.embed_dim
    else:
        config["intermediate_size"] = block.mlp.fc1.out_features
    if model_type == "beit":
        config["use_absolute_position_embeddings"] = True
        config["use_mean_pooling"] = True
        config["layer_scale_init_value"] = 0.0

    if not model.classes:
        class_suffix = "Model"
    elif model_type == "deit":
        class_suffix = "ForImageClassificationWithTeacher"
    else:
        class_suffix = "ForImageClassification"
    config["architectures"] = [_CLASS_PREFIXES[model_type] + class_suffix]
    return config


def _vitpe_config(model: ViT) -> dict[str, Any]:
    """Return what config.json holds under vitpe's key: the recipe, and the settings that transformers lacks."""
    spec = model.spec
    config = {
        **native.describe_export(model.provenance),
        **extra_spec_fields(spec),
        "crop_pct": spec.preprocessing.crop_pct,
    }
    if spec.descriptions:
        config["classes"] = spec.classes
        config["descriptions"] = spec.descriptions
    return config


def _label_config(spec: ModelSpec) -> dict[str, Any]:
    """Return the fields of config.json that name the classes, and choose between softmax and sigmoid."""
    config: dict[str, Any] = {}
    if spec.classes:
        labels = [spec.descriptions.get(name, name) for name in spec.classes]
        config["id2label"] = dict(enumerate(labels))
        config["label2id"] = {label: index for index, label in enumerate(labels)}
    # For one logit, transformers refuses "single_label_classification", and takes the sigmoid if it is told nothing.
    if spec.multi_label:
        config["problem_type"] = "multi_label_classification"
    elif len(spec.classes) > 1:
        config["problem_type"] = "single_label_classification"
    return config


def _convert_state_dict(model: ViT, timm_model: Any, model_type: str) -> dict[str, Tensor]:
    """Return the timm model's weights under the keys, and in the shapes, of the transformers class."""
    state_dict = timm_model.state_dict()
    head = {key: tensor for key, tensor in state_dict.items() if key.startswith("head")}
    backbone = {key: tensor for key, tensor in state_dict.items() if key not in head}

    _convert_embeddings(backbone, model, model_type)
    for index in range(len(timm_model.blocks)):
        _convert_block(backbone, f"blocks.{index}", model_type)
    backbone = rename_keys(backbone, _COMMON_RENAMES)
    if model_type not in _DINOV2_TYPES:
        backbone = rename_keys(backbone, _VIT_RENAMES)
    if not head:
        return backbone

    if model_type in _DINOV2_TYPES and not model.spec.concat_mean_patch:
        # DINOv2's classifier also reads the mean patch, which gets weights of zero.
        head["head.weight"] = F.pad(head["head.weight"], (0, model.embed_dim))
    classifier_name = "cls_classifier" if model_type == "deit" else "classifier"
    head = rename_keys(head, {r"^head_dist": "distillation_classifier", r"^head": classifier_name})
    return {f"{model_type}.{key}": tensor for key, tensor in backbone.items()} | head


def _convert_embeddings(state_dict: dict[str, Tensor], model: ViT, model_type: str) -> None:
    """Give the patch embedding, the table and the prefix tokens transformers' shapes, in place.

    Where transformers has a bias, a table or a row of the table that the model lacks, it is filled with zeros.
    """
    embed_dim = model.embed_dim
    num_prefix_tokens = model.adapter.num_prefix_tokens
    rows, columns = model.grid_at(model.size)
    state_dict.setdefault("patch_embed.proj.bias", torch.zeros(embed_dim))

    table = state_dict.get("pos_embed", torch.zeros(1, rows * columns, embed_dim))
    num_missing_rows = num_prefix_tokens + rows * columns - table.shape[1]
    table = F.pad(table, (0, 0, num_missing_rows, 0))
    if model_type == "dinov2_with_registers":
        # Its table has no rows for the registers, so those rows are added to the registers themselves.
        state_dict["reg_token"] = state_dict["reg_token"] + table[:, 1:num_prefix_tokens]
        table = torch.cat([table[:, :1], table[:, num_prefix_tokens:]], dim=1)
    state_dict["pos_embed"] = table

    if model_type in _DINOV2_TYPES:
        state_dict["embeddings.mask_token"] = torch.zeros(1, embed_dim)


def _convert_block(state_dict: dict[str, Tensor], block: str, model_type: str) -> None:
    """Fold a block's layer scales into its weights, and split its qkv layer, in place. Missing biases become zeros."""
    _fold_layer_scale(state_dict, scale=f"{block}.ls1", linear=f"{block}.attn.proj")
    _fold_layer_scale(state_dict, scale=f"{block}.ls2", linear=f"{block}.mlp.fc2")
    hidden_dim, embed_dim = state_dict[f"{block}.mlp.fc1.weight"].shape
    state_dict.setdefault(f"{block}.mlp.fc1.bias", torch.zeros(hidden_dim))
    if model_type in _DINOV2_TYPES:
        # DINOv2 always has layer scales.
        state_dict[f"{block}.layer_scale1.lambda1"] = torch.ones(embed_dim)
        state_dict[f"{block}.layer_scale2.lambda1"] = torch.ones(embed_dim)

    qkv_weight = state_dict.pop(f"{block}.attn.qkv.weight")
    qkv_bias = state_dict.pop(f"{block}.attn.qkv.bias", torch.zeros(len(qkv_weight)))
    for name, weight, bias in zip(("query", "key", "value"), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True):
        state_dict[f"{block}.attn.{name}.weight"] = weight
        state_dict[f"{block}.attn.{name}.bias"] = bias
    if model_type == "beit":
        # BEiT has no key bias. One adds the same to all of a query's logits, so the softmax does not change.
        del state_dict[f"{block}.attn.key.bias"]


def _fold_layer_scale(state_dict: dict[str, Tensor], scale: str, linear: str) -> None:
    """Multiply a linear layer by the layer scale that follows it, if there is one, and remove that scale."""
    weight = state_dict[f"{linear}.weight"]
    bias = state_dict.get(f"{linear}.bias", torch.zeros(len(weight)))
    gamma = state_dict.pop(f"{scale}.gamma", torch.ones(len(weight)))
    state_dict[f"{linear}.weight"] = weight * gamma[:, None]
    state_dict[f"{linear}.bias"] = bias * gamma

"""Google's JAX checkpoints, from vision_transformer and big_vision, through timm's own loader."""

import re
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch

from vitpe.checkpoints.assemble import assemble_from_timm_keys, blocks_on_meta
from vitpe.checkpoints.integrity import require_intact, unreadable
from vitpe.checkpoints.renaming import mlp_ratio
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.stored_grid import table_grid
from vitpe.checkpoints.timm_reader import registered_preprocessing
from vitpe.data.class_names import name_outputs
from vitpe.errors import UserError, first_few
from vitpe.models.adapters import VisionTransformerAdapter
from vitpe.models.backbone import adapter_for, create_backbone
from vitpe.models.config import Architecture, Plain
from vitpe.models.spec import ModelSpec
from vitpe.sizes import as_timm_arg

_PREFIXES = ("", "opt/target/", "params/", "params/img/")
_PLAIN_VIT = "vit_base_patch16_224"
Shapes = dict[str, tuple[int, ...]]


def read_npz(path: Path, architecture: Architecture, without_blocks: bool) -> Source:
    shapes = _read_shapes(path)
    is_hybrid = "conv_root/kernel" in shapes
    is_plain = "cls" in shapes and "Transformer/posembed_input/pos_embedding" in shapes and not is_hybrid
    if architecture.name is None and not is_plain:
        raise UserError(
            f"{path} does not name its architecture. Add --model.name, such as vit_base_patch16_siglip_224."
        )
    name = architecture.name or _PLAIN_VIT
    if adapter_for(name) is not VisionTransformerAdapter:
        raise UserError(f"{path} is a JAX checkpoint, which vitpe reads only as a timm VisionTransformer, not {name}.")

    args = architecture.args | _dimensions(shapes)
    channels = shapes["conv_root/kernel" if is_hybrid else "embedding/kernel"][2]
    with torch.device("meta"):
        outline = create_backbone(name, args, (224, 224), 0)
    patch = VisionTransformerAdapter.layout_of(outline).patch
    rows = (shapes.get("pos_embedding") or shapes["Transformer/posembed_input/pos_embedding"])[-2]
    prefix_rows = 0 if outline.no_embed_class else outline.num_prefix_tokens
    grid, notes = table_grid(rows - prefix_rows, architecture.grid, path, "--model.grid")
    size = (grid[0] * patch[0], grid[1] * patch[1])

    outputs = shapes.get("head/bias", (0,))[-1]
    if "pre_logits/kernel" in shapes:
        outputs = 0
        notes.append("Its head, from pretraining, reads a pre_logits layer that timm lacks. Only features are kept.")
    stock = create_backbone(name, args, size, outputs, in_chans=channels)
    has_class_token = stock.cls_token is not None
    has_attention_pool = stock.attn_pool is not None
    if has_class_token != ("cls" in shapes) or has_attention_pool != ("MAPHead_0/probe" in shapes):
        raise UserError(f"{path} pools its tokens in another way than {name}. Give the right --model.name.")
    stock.load_pretrained(str(path))

    # The image tower of a SigLIP or a LiT has a head that gives features.
    projects = bool(outputs) and has_attention_pool and outputs == stock.embed_dim
    classes, descriptions = name_outputs(0 if projects else outputs)
    spec = ModelSpec(
        name.partition(".")[0],
        size,
        args,
        grid=grid,
        method="big_vision",
        preprocessing=registered_preprocessing(name).with_channels(channels),
        classes=classes,
        descriptions=descriptions,
        projection=outputs if projects else 0,
    )
    source = assemble_from_timm_keys(spec, blocks_on_meta(stock.state_dict(), without_blocks), path)
    source.notes += [*notes, f"Assumed: {spec.preprocessing}. --data.mean and its like change that."]
    return source


def _read_shapes(path: Path) -> Shapes:
    """Return the shapes of the ViT's arrays, by their names without the prefix."""
    require_intact(path)
    try:
        with np.load(path, allow_pickle=False) as arrays:
            prefix = next((prefix for prefix in _PREFIXES if f"{prefix}embedding/kernel" in arrays), None)
            if prefix is not None:
                return {key.removeprefix(prefix): arrays[key].shape for key in arrays if key.startswith(prefix)}
            keys = list(arrays)
    except (ValueError, TypeError, EOFError, BadZipFile) as error:
        raise unreadable(path) from error
    raise UserError(f"{path} is a NumPy archive, but not one of Google's ViTs: its keys are {first_few(keys)}.")


def _dimensions(shapes: Shapes) -> dict[str, Plain]:
    """Return timm's arguments for what the arrays show. Blocks are stored one by one, or stacked along a first axis."""
    queries = [shape for key, shape in shapes.items() if re.fullmatch(r"Transformer/.*/query/kernel", key)]
    hidden = next(shape for key, shape in shapes.items() if re.fullmatch(r"Transformer/.*/Dense_0/bias", key))[-1]
    width, heads = queries[0][-3:-1]
    args: dict[str, Plain] = {
        "embed_dim": width,
        "depth": queries[0][0] if len(queries[0]) == 4 else len(queries),
        "num_heads": heads,
        "mlp_ratio": mlp_ratio(hidden, width),
    }
    if "conv_root/kernel" not in shapes:
        kernel = shapes["embedding/kernel"]
        args["patch_size"] = as_timm_arg((kernel[0], kernel[1]))
    return args

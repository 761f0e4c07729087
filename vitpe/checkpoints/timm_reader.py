"""timm's models: by name, by `hf-hub:` id, or from a folder."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.data import infer_imagenet_subset
from timm.models import get_pretrained_cfg
from torch import Tensor

from vitpe.checkpoints import native
from vitpe.checkpoints.assemble import assemble, blocks_on_meta
from vitpe.checkpoints.files import read_folder_tensors, why_the_hub_refused
from vitpe.checkpoints.head_classes import drop_regression_head
from vitpe.checkpoints.model_io import with_stored_io
from vitpe.checkpoints.scores import own_score
from vitpe.checkpoints.source import Source
from vitpe.data.class_map import unnamed
from vitpe.data.class_names import name_outputs
from vitpe.errors import UserError, check_format, first_line
from vitpe.models.backbone import adapter_for, check_architecture, check_class, reserved_args
from vitpe.models.spec import FORMAT, ModelSpec
from vitpe.preprocessing import Preprocessing
from vitpe.sizes import format_size, parse_size


def read_timm_name(name: str) -> Source:
    return _read(name, {"architecture": name})


def read_timm_folder(home: Path | str, config: Mapping[str, Any], without_blocks: bool) -> Source:
    locator = f"local-dir:{home}" if isinstance(home, Path) else f"hf-hub:{home}"
    if without_blocks:
        # timm converts some files as it loads them, and those have to be read whole.
        with suppress(UserError):
            return _read(locator, config, blocks_on_meta(read_folder_tensors(home), without_blocks))
    exported = read_folder_tensors(home) if isinstance(home, Path) and native.KEY in config else {}
    return _read(locator, config, stored_shapes={key: value.shape for key, value in exported.items()})


def _read(
    locator: str,
    config: Mapping[str, Any],
    state: Mapping[str, Tensor] | None = None,
    stored_shapes: Mapping[str, torch.Size] | None = None,
) -> Source:
    """`locator` is what `timm.create_model` takes. timm loads the weights, unless they are given as `state`."""
    name = config["architecture"]
    adapter, reserved = adapter_for(name), reserved_args(name)
    args = {key: value for key, value in (config.get("model_args") or {}).items() if key not in reserved}
    check_architecture(name, args)
    ours = config.get(native.KEY)
    if ours is not None:
        check_format(ours, FORMAT, locator)
    try:
        with torch.device("meta" if state else "cpu"):
            stock = timm.create_model(locator, pretrained=not state)
    except Exception as error:  # timm passes on whatever the network, the file or the architecture raised.
        detail = " ".join(str(error).split())[:300] or first_line(error)
        raise UserError(why_the_hub_refused(locator, error) or f"timm could not load {locator}: {detail}") from error

    check_class(name, stock)
    settings, layout = stock.pretrained_cfg, adapter.layout_of(stock)
    labels = settings.get("label_names") or ()
    if isinstance(labels, dict):
        labels = [labels.get(str(index), f"LABEL_{index}") for index in range(stock.num_classes)]
    contrastive = "clip" in name or "_pe_core_" in name
    projects = contrastive and not labels and not infer_imagenet_subset({"num_classes": stock.num_classes})
    classes, descriptions = ((), {}) if projects else name_outputs(stock.num_classes, labels)
    if ours and tuple(labels) == unnamed(stock.num_classes):
        classes, descriptions = tuple(labels), {}
    stated = size = parse_size(settings["input_size"][1:])
    patch = layout.patch
    if stated[0] % patch[0] or stated[1] % patch[1]:  # Such as SigLIP's 384 with a patch of 14.
        rows, columns = layout.grid or (stated[0] // patch[0], stated[1] // patch[1])
        size = (rows * patch[0], columns * patch[1])
    channels = (config.get("model_args") or {}).get("in_chans") or settings["input_size"][0]
    preprocessing = preprocessing_of(settings).with_channels(channels)
    if classes:  # timm's data sets and transformers' pipeline both drop an alpha channel.
        preprocessing = replace(preprocessing, transparency="ignored")
    spec = ModelSpec(
        name=name.partition(".")[0],
        args=args,
        size=size,
        grid=layout.grid,
        position=layout.position,
        combine=layout.combine,
        method=layout.method,
        preprocessing=preprocessing,
        multi_label=config.get("problem_type") == "multi_label_classification",
        classes=classes,
        projection=stock.num_classes if projects else 0,
        descriptions=descriptions | (settings.get("label_descriptions") or {}),
    )
    if ours:
        spec = with_stored_io(spec, ours)
    tensors = dict(state or stock.state_dict())
    # timm silently fits the weights to a config.json in which somebody has changed the size or the patch.
    resized = [key for key, shape in (stored_shapes or {}).items() if key in tensors and tensors[key].shape != shape]
    table = {f"position.{key}": value for key, value in adapter.table_from_stock(tensors).items()}
    source = assemble(spec, table | {f"backbone.{key}": value for key, value in tensors.items()}, locator)
    source.resized += resized
    if config.get("global_pool", stock.global_pool) != stock.global_pool:
        source.unfollowed.append(
            f"Its config.json has global_pool '{config['global_pool']}', but timm builds it with "
            f"'{stock.global_pool}'. State the right one under model_args there."
        )
    drop_regression_head(source, config)
    if size != stated:
        source.notes.append(
            f"Its size, {format_size(stated)}, is no multiple of its patch, so its grid's size is used."
        )
    if ours:
        scores = () if state else own_score(source.model, ours.get("score"))
        source.model.provenance = replace(native.stored_provenance(ours), scores=scores)
    return source


def preprocessing_of(settings: Mapping[str, Any]) -> Preprocessing:
    """From a timm `pretrained_cfg`."""
    return Preprocessing(**{key: settings[key] for key in Preprocessing().for_timm()})


def registered_preprocessing(name: str) -> Preprocessing:
    return preprocessing_of(get_pretrained_cfg(name).to_dict())

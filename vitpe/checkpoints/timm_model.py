"""Copy a timm model that is in memory into a vitpe model, and prove that the two compute the same."""

import copy
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from timm.data import resolve_data_config
from timm.models import get_model_args, get_model_input_config
from timm.models._features import FeatureGetterNet
from timm.models.deit import VisionTransformerDistilled
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from vitpe.checkpoints.convert import StateDict, to_vitpe_keys
from vitpe.checkpoints.source import Source, build_source
from vitpe.checkpoints.timm import preprocessing_from_cfg, rounded_size_notes, spec_from_timm_model, with_timm_head
from vitpe.data.classes import is_unnamed, placeholder_names
from vitpe.errors import UserError, first_few, first_line
from vitpe.models.adapters import trim_rope
from vitpe.models.backbone import adapter_for, adapter_for_model, create_backbone, reserved_args, timm_model_name
from vitpe.models.param_groups import has_default_init
from vitpe.models.spec import ModelSpec, Provenance
from vitpe.models.timm_args import Args, read_args
from vitpe.models.vit import ViT, set_norm_eps
from vitpe.sizes import Size, parse_size

# Wrappers whose output is that of their `module`. A user's module with that attribute may add something to it.
_WRAPPERS = (DistributedDataParallel, nn.DataParallel, ModelEmaV2, ModelEmaV3, AveragedModel)
_HEAD_NAMES = ("head", "head_dist")
# timm's arguments that only choose how the weights start.
_INIT_ARGS = ("weight_init", "fix_init", "head_init_scale")
# As a share of a layer's largest output. Rounding in float32 stays far below it.
_MAX_DIFFERENCE = 1e-3
_SAMPLES_PER_LAYER = 1_021


def unwrap_model(model: Any) -> Any:
    """Return the model inside `torch.compile`, DDP, `DataParallel`, a moving average or a `Classifier`."""
    if not isinstance(model, nn.Module):
        return model
    if hasattr(model, "_orig_mod"):
        return unwrap_model(model._orig_mod)
    if isinstance(model, _WRAPPERS):
        return unwrap_model(model.module)
    # `Classifier` is in a higher layer, so it is recognised by an attribute.
    if hasattr(model, "averaged"):
        return unwrap_model(model.model)
    return model


def read_timm_model(timm_model: Any) -> Source:
    """Copy a timm ViT to the CPU in float32, and refuse it unless the copy gives the same outputs."""
    origin = timm_model_name(timm_model)
    if isinstance(timm_model, FeatureGetterNet):
        raise UserError(
            f"This {origin} was built with features_only=True. Give the ViT inside it, which is its .model."
        )
    if any(".lora_A." in key for key, _ in timm_model.named_parameters()):
        raise UserError(f"This {origin} has PEFT's LoRA layers. Give what its merge_and_unload() returns.")
    name = _architecture_name(timm_model)
    if any(parameter.is_meta for parameter in timm_model.parameters()):
        raise UserError(f"This {origin} is on the meta device, so it has no weights. Load them first.")

    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
        stock = _copy_for_inference(timm_model, origin)
        source = _build_source(stock, name, origin)
        _require_same_outputs(source.model, stock, origin)
    return source


def _architecture_name(timm_model: Any) -> str:
    """Return the model's architecture or, if timm has none of that name and class, the class's plainest one."""
    adapter = adapter_for_model(timm_model)
    name = timm_model_name(timm_model).partition(".")[0]
    try:
        if adapter_for(name) is adapter:
            return name
    except UserError:
        pass
    if isinstance(timm_model, VisionTransformerDistilled):
        return "deit_base_distilled_patch16_224"
    return adapter.plain_architecture


def _copy_for_inference(timm_model: nn.Module, origin: str) -> Any:
    """Return an uncompiled copy in eval mode, on the CPU and in float32. It shares the weights that are so already."""
    weights = {
        id(weight): nn.Parameter(weight.detach().to("cpu", torch.float32), requires_grad=False)
        for weight in timm_model.parameters()
    }
    try:
        stock: Any = copy.deepcopy(timm_model, memo=weights)
    except Exception as error:  # Whatever the user has attached to the model may raise anything.
        raise UserError(
            f"This {origin} cannot be copied: {first_line(error)} Give its state_dict() and its name instead."
        ) from error
    stock.to("cpu", torch.float32).eval()

    was_half = next(timm_model.parameters()).dtype.itemsize < 4
    for module in list(stock.modules()):
        for child_name, child in module.named_children():
            if hasattr(child, "_orig_mod"):
                setattr(module, child_name, child._orig_mod)
        # Cached rotary embeddings were rounded with the weights.
        if was_half and hasattr(module, "init_non_persistent_buffers"):
            module.init_non_persistent_buffers()
    trim_rope(stock)
    return stock


def _build_source(stock: Any, name: str, origin: str) -> Source:
    """Build the vitpe model of a copy from `_copy_for_inference`. The copy loses a head that vitpe cannot hold."""
    pretrained_cfg = getattr(stock, "pretrained_cfg", None) or {}
    size = _input_size(stock)
    args, callable_args = _recover_args(stock, name, size)
    notes = []
    if getattr(stock, "rope", None) is not None and args.pop("patch_drop_rate", 0):
        notes.append("Its patch_drop_rate is left out. To train with patch dropout, set patch_drop in vitpe.")

    head_problem = _drop_unsupported_heads(stock)
    state = _state_with_linear_heads(stock)
    head_dropouts = [layer.p for layer in stock.head.modules() if isinstance(layer, nn.Dropout)]
    if head_dropouts:
        args["drop_rate"] = max(*head_dropouts, stock.head_drop.p)

    preprocessing = preprocessing_from_cfg(resolve_data_config({"img_size": size[0]}, pretrained_cfg))
    spec = spec_from_timm_model(stock, name, args, size, preprocessing.with_channels(stock.in_chans))
    spec = _with_head(spec, state, pretrained_cfg)
    hint = "vitpe holds only timm's own layers, as plain arguments choose them."
    if callable_args:
        hint = f"vitpe cannot store its {first_few(callable_args)}."
    source = build_source(spec, to_vitpe_keys(state, adapter_for(name)), f"This {origin}", hint)
    _copy_norm_eps(source.model, stock)

    source.model.provenance = Provenance(name=origin, trained=True, knows_preprocessing=bool(pretrained_cfg))
    source.head_problem = head_problem
    source.notes += [*notes, *rounded_size_notes(spec, size)]
    if pretrained_cfg:
        source.notes.append(f"Assumed, from its pretrained_cfg: {spec.preprocessing}.")
    if not is_unnamed(spec.classes):
        source.notes.append(f"Assumed: its classes are {first_few(spec.classes)}. model.classes names others.")
    return source


def _input_size(stock: Any) -> Size:
    """Return the size that the model has now. Its `pretrained_cfg` keeps the size of the published weights."""
    if hasattr(stock, "patch_embed") and stock.patch_embed.img_size is not None:
        return parse_size(stock.patch_embed.img_size)
    # A NaFlexVit takes any size. Unless timm's factory named one, it is that of the table.
    layout = adapter_for_model(stock).read_layout(stock)
    if layout.grid is not None and not hasattr(stock, "pretrained_cfg"):
        return layout.grid[0] * layout.patch[0], layout.grid[1] * layout.patch[1]
    return parse_size(get_model_input_config(stock)["input_size"][1:])


def _recover_args(stock: Any, name: str, size: Size) -> tuple[Args, list[str]]:
    """Return the plain arguments with which `name` is built like the model, and the names of any that are not plain.

    `timm.create_model` records its keywords. They miss classes, dropout rates, changes by hand and a model that was
    built another way, so whatever the layers show differently from a model with those keywords is added.
    """
    accepted = set(adapter_for(name).accepted_args()) - {*reserved_args(name), *_INIT_ARGS}
    recorded = {key: value for key, value in get_model_args(stock).items() if key in accepted}
    args: Args = {}
    for key, value in recorded.items():
        if isinstance(value, tuple | list):
            args[key] = list(value)
        elif isinstance(value, int | float | str):
            args[key] = value

    try:
        with torch.device("meta"):
            built_args = read_args(create_backbone(name, args, size, num_classes=0, weight_init="skip"))
    except UserError:  # The recorded keywords fit only together with others.
        built_args = {}
    args |= {key: value for key, value in read_args(stock).items() if value != built_args.get(key)}
    return args, [key for key in recorded if key not in args]


def _head_layers(head: nn.Module) -> list[nn.Module]:
    """Return the layers of a head that do something in eval mode."""
    layers = list(head) if isinstance(head, nn.Sequential) else [head]
    return [layer for layer in layers if not isinstance(layer, nn.Dropout | nn.Identity)]


def _drop_unsupported_heads(stock: Any) -> str | None:
    """Remove the classifier unless it is one linear layer, and return a sentence that says so."""
    layers = _head_layers(stock.head)
    if not layers or (len(layers) == 1 and isinstance(layers[0], nn.Linear)):
        return None
    stock.reset_classifier(0)
    layer_names = first_few([type(layer).__name__ for layer in layers])
    return f"Its head is {layer_names}, and vitpe holds only one linear layer."


def _state_with_linear_heads(stock: Any) -> StateDict:
    """Return the model's tensors, with each head as timm builds it: a linear layer that has a bias."""
    state = {key: tensor for key, tensor in stock.state_dict().items() if key.partition(".")[0] not in _HEAD_NAMES}
    for name in _HEAD_NAMES:
        for layer in _head_layers(getattr(stock, name, nn.Identity())):
            if isinstance(layer, nn.Linear):
                state[f"{name}.weight"] = layer.weight
                state[f"{name}.bias"] = torch.zeros(len(layer.weight)) if layer.bias is None else layer.bias
    return state


def _with_head(spec: ModelSpec, state: StateDict, pretrained_cfg: Mapping[str, Any]) -> ModelSpec:
    """Name the head's outputs as `pretrained_cfg` does, unless that describes a head that has been replaced."""
    if "head.weight" not in state:
        return spec
    num_outputs = len(state["head.weight"])
    labels = pretrained_cfg.get("label_names")
    if labels:
        is_described = len(labels) == num_outputs
    else:
        is_described = pretrained_cfg.get("num_classes") == num_outputs and not has_default_init(state["head.weight"])
    if is_described:
        return with_timm_head(spec, num_outputs, pretrained_cfg, keep_unnamed=True)
    preprocessing = replace(spec.preprocessing, transparency="ignored")
    return replace(spec, classes=placeholder_names(num_outputs), preprocessing=preprocessing)


def _copy_norm_eps(model: ViT, stock: nn.Module) -> None:
    """Give the model the epsilon of the stock model's layer norms, if they share one that is not the architecture's."""

    def epsilons(module: nn.Module) -> set[float]:
        return {layer.eps for layer in module.modules() if isinstance(layer, nn.LayerNorm)}

    stock_epsilons = epsilons(stock)
    if len(stock_epsilons) == 1 and stock_epsilons != epsilons(model):
        model.spec = replace(model.spec, norm_eps=stock_epsilons.pop())
        set_norm_eps(model, model.spec.norm_eps)


def _require_same_outputs(model: ViT, stock: Any, origin: str) -> None:
    """Run both models on a random image, and name the first layer whose outputs differ.

    Every layer is compared, since a head of zeros or a small layer scale would hide a difference until training.
    """
    images = torch.randn(1, model.channels, *model.size, generator=torch.Generator().manual_seed(0))
    if hasattr(stock, "patch_embed"):
        stock.patch_embed.img_size = None  # timm would refuse a size that was rounded to the patch.
    try:
        expected = _run_and_sample_layers(stock, stock, images)
    except Exception as error:  # The user's hooks and subclasses may raise anything.
        raise UserError(f"This {origin} does not run on images of {list(images.shape)}: {first_line(error)}") from error
    actual = _run_and_sample_layers(model, model.backbone, images)

    for name, values in expected.items():
        if name in actual and not _is_close(actual[name], values):
            part = "its forward"
            if name:
                part = f"its {name} ({type(stock.get_submodule(name)).__name__})"
            raise UserError(
                f"vitpe cannot reproduce this {origin}: {part} gives other outputs than in timm's own "
                f"{model.spec.name}. Undo the layer, setting or hook that changes them."
            )


def _run_and_sample_layers(model: nn.Module, backbone: nn.Module, images: Tensor) -> dict[str, Any]:
    """Return a sample of the output of each of the backbone's layers, in the order in which they ran.

    The model's whole output comes last, under the name "".
    """
    outputs: dict[str, Any] = {}

    def record(name: str, layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            values = output.flatten()
            outputs[name] = values[torch.arange(_SAMPLES_PER_LAYER) * len(values) // _SAMPLES_PER_LAYER]

    with ExitStack() as hooks:
        for name, layer in backbone.named_modules():
            if name:
                hooks.enter_context(layer.register_forward_hook(partial(record, name)))
        outputs[""] = model(images)
    return outputs


def _is_close(actual: Tensor, expected: object) -> bool:
    if not isinstance(expected, Tensor) or actual.shape != expected.shape:
        return False
    return bool((actual - expected).abs().max() <= _MAX_DIFFERENCE * expected.abs().max())

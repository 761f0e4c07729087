"""Find out what a SOURCE is, and pass it to the reader for its format. A SOURCE means the same in every command."""

import copy
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
import torch
from timm.models import split_model_name_tag
from torch import nn

from vitpe.checkpoints import lora, native
from vitpe.checkpoints.class_names import apply_head_overrides
from vitpe.checkpoints.convert import to_vitpe_keys
from vitpe.checkpoints.folder import ADAPTER_CONFIG, ADAPTER_FILES, MODEL_CONFIG, WEIGHTS_FILES, Folder, open_folder
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.state_dict.reader import read_state_dict
from vitpe.checkpoints.timm import read_npz, read_timm_folder, read_timm_name
from vitpe.checkpoints.timm_model import read_timm_model, unwrap_model
from vitpe.checkpoints.transformers import read_transformers_folder
from vitpe.checkpoints.weights_file import read_weights_file
from vitpe.data.config import PREPROCESSING_KEYS, PreprocessingConfig
from vitpe.errors import UserError, did_you_mean
from vitpe.models.config import Architecture
from vitpe.models.param_groups import unwrapped_name
from vitpe.models.vit import ViT
from vitpe.sizes import SizeLike, parse_size
from vitpe.utils.run_folder import BEST, LAST, START, default_checkpoint
from vitpe.utils.settings import Settings, build_config

logger = logging.getLogger(__name__)

ModelLike = nn.Module | dict[str, Any] | str | os.PathLike[str]
# What a SOURCE resolves to: a weights file, a model folder, or a timm name.
Location = Path | Folder | str

# What messages and results call a state dict that is in memory.
STATE_DICT_NAME = "state_dict"

_WEIGHTS_SUFFIXES = (".ckpt", ".pth", ".pt", ".bin", ".safetensors", ".tar", ".npz", ".onnx")
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.@-]+")


def from_timm(timm_model: nn.Module) -> ViT:
    """Copy a timm ViT into a vitpe model, which is in eval mode and has its device, dtype and frozen weights.

    The copy's outputs are checked against the model's, which is left as it was. The preprocessing and the class
    names are those of its `pretrained_cfg`.

    Args:
        timm_model: A VisionTransformer, Eva or NaFlexVit, which may be compiled or inside DDP.
    """
    original = unwrap_model(timm_model)
    if not isinstance(original, nn.Module):
        raise UserError(f"from_timm takes a timm model, not a {type(original).__name__}. vitpe.load opens a SOURCE.")
    source = read_source(original)
    source.require_same_outputs()
    logger.info(source.report())

    model = source.model
    frozen: dict[str, Any] = {
        unwrapped_name(name): weight for name, weight in original.named_parameters() if not weight.requires_grad
    }
    if not isinstance(original, ViT):
        frozen = to_vitpe_keys(frozen, type(model.adapter))
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in frozen)
    first_weight = next(original.parameters())
    return model.to(first_weight.device, first_weight.dtype)


def open_source(
    source: ModelLike,
    architecture: Settings | None = None,
    data: Settings | None = None,
    native_size: SizeLike | None = None,
    *,
    for_training: bool = False,
    allow_unpooled: bool = False,
) -> Source:
    """Load a SOURCE or copy a live model, and refuse it unless vitpe can reproduce its outputs.

    Args:
        source: As for `read_source`.
        architecture: The fields of an `Architecture`, which say what a bare weights file does not.
        data: Data settings. Their preprocessing keys replace the source's.
        native_size: The size that the model was trained at, in place of the one that it states.
        for_training: Also take a source whose outputs vitpe cannot reproduce, such as one with an MLP for a head.
        allow_unpooled: Also take a model that gives an output for each token, and not one for each image.
    """
    loaded = read_source(source, build_config(Architecture, architecture or {}))
    if not for_training:
        loaded.require_same_outputs()

    model = loaded.model
    if not model.global_pool and not allow_unpooled:
        raise UserError(
            f"{loaded.name} has global_pool='', so it gives an output for each token, and this needs one for each "
            "image. Give it a pool, as with model.reset_classifier(0, 'avg')."
        )
    overrides = {key: value for key, value in (data or {}).items() if key in PREPROCESSING_KEYS}
    if model.provenance.knows_preprocessing is False and not (overrides.get("mean") and overrides.get("std")):
        raise UserError(
            "The model was trained on a loader of your own, so how its images are normalised is not known. Set "
            "model.preprocessing = vitpe.Preprocessing(mean, std), after vitpe.from_timm if it is timm's, or add "
            "--data.mean and --data.std."
        )
    size = model.size if native_size is None else parse_size(native_size)
    model.grid_at(size)  # Refuses a size that is no multiple of the patch.
    preprocessing = build_config(PreprocessingConfig, overrides).preprocessing(model.preprocessing)
    model.spec = replace(model.spec, size=size)
    model.preprocessing = preprocessing
    return loaded


def read_source(source: ModelLike, architecture: Architecture | None = None, *, without_blocks: bool = False) -> Source:
    """Load the model that a SOURCE names, or copy one that is in memory.

    Args:
        source: A run folder, a weights file, a model folder, a timm name or a Hugging Face id. Or a vitpe model, a
            timm model or a state dict, which is copied, so that a job leaves its device, mode and weights alone.
        architecture: What the files do not say of the model, and which of their weights to take.
        without_blocks: Leave the blocks' weights unread, where the format allows. Such a model cannot run.
    """
    architecture = architecture or Architecture()
    if isinstance(source, str | os.PathLike):
        loaded = _read_named(os.fspath(source), architecture, without_blocks)
        apply_head_overrides(loaded, architecture)
        return loaded

    # A model draws random weights when it is built, and a copy must not change the user's seeded run.
    with torch.random.fork_rng(devices=[]):
        loaded = _read_in_memory(unwrap_model(source), architecture)
        apply_head_overrides(loaded, architecture)
    loaded.in_memory = True
    return loaded


def _read_named(name: str, architecture: Architecture, without_blocks: bool) -> Source:
    with refuse_malformed(name):
        location = locate_source(name, architecture)
        loaded = _read_location(location, architecture, without_blocks)
    if isinstance(location, Path) and location.name in (BEST, START) and location.name != Path(name).name:
        loaded.notes.append(
            f"Its score fell in fine-tuning, so these are the weights of {location.name}, and not of {LAST}."
        )
    loaded.model.provenance = replace(loaded.model.provenance, name=name, trained=True)
    return loaded


def _read_in_memory(source: Any, architecture: Architecture) -> Source:
    if isinstance(source, dict):
        return _read_state_dict_in_memory(source, architecture)
    if not isinstance(source, nn.Module):
        raise UserError(
            f"This takes a SOURCE, a vitpe model, a timm model or a state dict, not a {type(source).__name__}."
        )

    _refuse_weights_choice("a model in memory", architecture)
    _refuse_base("This", architecture)
    if isinstance(source, ViT):
        model = copy.deepcopy(source).float().eval().requires_grad_()
        model.set_distilled_training(False)
        return Source(model)
    with refuse_malformed(f"This {type(source).__name__}"):
        return read_timm_model(source)


def _read_state_dict_in_memory(content: dict[str, Any], architecture: Architecture) -> Source:
    if native.is_native_checkpoint(content):
        raise UserError("This is the content of a vitpe checkpoint. Give its path, so that its run is read too.")
    base = _locate_transformers_base(architecture)
    with refuse_malformed(STATE_DICT_NAME):
        loaded = read_state_dict(content, Path(STATE_DICT_NAME), architecture, base=base, without_blocks=False)
    loaded.model.provenance = replace(loaded.model.provenance, name=STATE_DICT_NAME, trained=True)
    return loaded


def locate_source(name: str, architecture: Architecture) -> Location:
    """Resolve a SOURCE to a weights file, a model folder or a timm name, without reading any weights."""
    if name.startswith(("hf-hub:", "hf_hub:")):
        return open_folder(name.partition(":")[2])

    path = Path(name.removeprefix("local-dir:")).expanduser()
    if path.is_dir():
        if (path / LAST).is_file():
            return default_checkpoint(path)
        if (path / native.ONNX_FILE).is_file() and not (path / MODEL_CONFIG).exists():
            return path / native.ONNX_FILE
        return open_folder(path)
    if path.is_file():
        if _has_config_beside(path) and not architecture.name:
            return open_folder(path.parent)
        return path

    if timm.is_model(split_model_name_tag(name)[0]):
        return name
    # A mistyped run folder looks like a Hub id, but its parent exists.
    if _HUB_ID.fullmatch(name) and not path.parent.is_dir() and not name.endswith(_WEIGHTS_SUFFIXES):
        return open_folder(name)
    # The job's own output folder may be among them, and holds only its lock.
    siblings = [str(entry) for entry in path.parent.glob("*") if entry.is_file() or any(entry.glob("[!.]*"))]
    raise UserError(
        f"There is no file, folder or timm model '{name}'.{did_you_mean(name, siblings + timm.list_models())} "
        "Give a run folder, a checkpoint, an exported folder, a timm name, or a Hugging Face id with its owner, "
        "such as openai-community/gpt2."
    )


def is_torch_file(path: Path) -> bool:
    """Return whether a weights file is one for `read_weights_file`, and not a JAX checkpoint or an ONNX model."""
    return path.suffix not in (".npz", ".onnx")


@contextmanager
def refuse_malformed(name: str) -> Iterator[None]:
    """Turn the errors that a file with a missing or odd part causes into a `UserError` that names the SOURCE."""
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{name} lacks a part, or has one in a form that vitpe does not know: {error!r}.") from error


def _has_config_beside(path: Path) -> bool:
    """Return whether a file holds the weights of a model folder or of an adapter folder."""
    if path.name in WEIGHTS_FILES:
        return path.with_name(MODEL_CONFIG).is_file()
    if path.name in ADAPTER_FILES:
        return path.with_name(ADAPTER_CONFIG).is_file()
    return False


def _read_location(location: Location, architecture: Architecture, without_blocks: bool) -> Source:
    if isinstance(location, Folder):
        return _read_folder(location, architecture, without_blocks)
    if isinstance(location, Path) and is_torch_file(location):
        return _read_torch_file(location, architecture, without_blocks)

    _refuse_weights_choice(location, architecture)
    _refuse_base(location, architecture)
    if isinstance(location, str):
        return read_timm_name(location)
    if location.suffix == ".npz":
        return read_npz(location, architecture, without_blocks)
    return native.read_onnx(location)


def _read_torch_file(path: Path, architecture: Architecture, without_blocks: bool) -> Source:
    content = read_weights_file(path)
    if native.is_native_checkpoint(content):
        _refuse_base(path, architecture)
        return native.read_native(content, path, without_blocks=without_blocks, weights=architecture.weights)
    base = _locate_transformers_base(architecture)
    return read_state_dict(content, path, architecture, base=base, without_blocks=without_blocks)


def _read_folder(folder: Folder, architecture: Architecture, without_blocks: bool) -> Source:
    if architecture.weights is not None:
        # An export says which set of weights it was made from, and may be asked for that one.
        exported_weights = folder.config.get(native.KEY, {}).get("weights")
        if architecture.weights != exported_weights:
            _refuse_weights_choice(folder.location, architecture)
    if folder.is_adapter:
        return _read_adapter(folder, architecture, without_blocks)
    _refuse_base(folder.location, architecture)
    if folder.is_transformers:
        return read_transformers_folder(folder, without_blocks)
    return read_timm_folder(folder, without_blocks)


def _read_adapter(adapter: Folder, architecture: Architecture, without_blocks: bool) -> Source:
    """Load a PEFT adapter's base model, and merge the adapter into it."""
    lora.require_plain_lora(adapter)
    base, base_name = _locate_adapter_base(adapter, architecture)
    if isinstance(base, Folder) and base.is_transformers:
        source = lora.merge_into_transformers(adapter, base, without_blocks)
    else:
        base_source = _read_location(base, replace(architecture, base=None), without_blocks=False)
        source = lora.merge_into_source(adapter, base_source)
    source.notes.insert(0, f"It is a LoRA adapter, merged into {base_name}.")
    return source


def _locate_adapter_base(adapter: Folder, architecture: Architecture) -> tuple[Location, str]:
    """Return an adapter's base model, and what messages call it.

    `model.base` comes first, then a model in the adapter's folder, then the one that the adapter names.
    """
    base: Location | None = None
    name = "the model beside it"
    if not architecture.base:
        base = lora.model_beside_adapter(adapter)
    if base is None:
        name = architecture.base or lora.base_model_name(adapter)
        try:
            base = locate_source(name, architecture)
        except UserError as error:
            raise UserError(
                f"{adapter.location} is a PEFT adapter, whose base model was not found. "
                f"If it has moved, name it with --model.base. {error}"
            ) from error
    if isinstance(base, Folder) and base.is_adapter:
        base = lora.model_beside_adapter(base)
        if base is None:
            raise UserError(
                f"The base of {adapter.location}, {name}, is an adapter too. Name a model with --model.base."
            )
    return base, name


def _locate_transformers_base(architecture: Architecture) -> Folder | None:
    """Return the folder that `model.base` names, for a weights file that has transformers' keys."""
    if architecture.base is None:
        return None
    base = locate_source(architecture.base, Architecture())
    if not (isinstance(base, Folder) and base.is_transformers):
        raise UserError(f"model.base is {architecture.base}, which is no transformers model. Use --model.name.")
    return base


def _refuse_weights_choice(origin: object, architecture: Architecture) -> None:
    if architecture.weights is not None:
        raise UserError(
            f"model.weights is '{architecture.weights}', but {origin} holds one set of weights. Leave that key out."
        )


def _refuse_base(origin: object, architecture: Architecture) -> None:
    if architecture.base is not None:
        raise UserError(f"{origin} is a whole model that describes itself, so leave out model.base.")

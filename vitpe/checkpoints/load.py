"""SOURCE, which means the same in every command."""

import copy
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from timm.models import split_model_name_tag
from torch import nn

from vitpe.checkpoints import native
from vitpe.checkpoints.adapter_reader import base_beside, base_name, merge_into_source, merge_into_transformers
from vitpe.checkpoints.bare_reader import read_bare
from vitpe.checkpoints.files import read_folder_tensors, read_weights_file
from vitpe.checkpoints.folder import Folder, open_folder
from vitpe.checkpoints.head_classes import describe_head
from vitpe.checkpoints.integrity import require_intact
from vitpe.checkpoints.lora import ADAPTER_CONFIG, ADAPTER_FILES, require_plain_lora
from vitpe.checkpoints.npz_reader import read_npz
from vitpe.checkpoints.onnx_reader import read_onnx
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.timm_reader import read_timm_folder, read_timm_name
from vitpe.checkpoints.transformers_reader import read_transformers, require_vision_type
from vitpe.data.config import PREPROCESSING_KEYS, PreprocessingConfig
from vitpe.errors import UserError, did_you_mean
from vitpe.exporters import onnx_writer
from vitpe.models.config import Architecture
from vitpe.models.vit import ViT
from vitpe.sizes import SizeLike, parse_size
from vitpe.utils.run_folder import BEST, LAST, START, default_checkpoint
from vitpe.utils.settings import Settings, build_config

_FILE_SUFFIXES = (".ckpt", ".pth", ".pt", ".bin", ".safetensors", ".tar", ".npz", ".onnx")
# The weights of a folder, by the file beside them that describes them.
_DESCRIBED_BY = {
    **dict.fromkeys(("model.safetensors", "pytorch_model.bin"), "config.json"),
    **dict.fromkeys(ADAPTER_FILES, ADAPTER_CONFIG),
}


def read_source(
    source: str | os.PathLike[str], architecture: Architecture | None = None, *, without_blocks: bool = False
) -> Source:
    """`without_blocks` leaves the blocks' weights unread where the format allows. Such a model cannot run."""
    text, architecture = os.fspath(source), architecture or Architecture()
    with reporting_damage(text):
        place = locate_source(text, architecture)
        loaded = _read(place, architecture, without_blocks)
    if isinstance(place, Path) and place.name in (BEST, START) and place.name != Path(text).name:
        loaded.notes.append(
            f"Its score fell in fine-tuning, so these are the weights of {place.name}, and not of {LAST}."
        )
    loaded.model.provenance = replace(loaded.model.provenance, name=text, trained=True)
    describe_head(loaded, architecture)
    return loaded


def locate_source(text: str, architecture: Architecture) -> Path | Folder | str:
    """A weights file, a described folder, or a timm name."""
    if text.startswith(("hf-hub:", "hf_hub:")):
        return open_folder(text.partition(":")[2])
    path = Path(text.removeprefix("local-dir:")).expanduser()
    if path.is_dir():
        if (path / LAST).is_file():
            return default_checkpoint(path)
        is_onnx = (path / onnx_writer.FILE).is_file() and not (path / "config.json").exists()
        return path / onnx_writer.FILE if is_onnx else open_folder(path)
    if path.is_file():
        described = path.name in _DESCRIBED_BY and path.with_name(_DESCRIBED_BY[path.name]).is_file()
        return open_folder(path.parent) if described and not architecture.name else path
    if timm.is_model(split_model_name_tag(text)[0]):
        return text
    # A mistyped run folder looks like a Hub id, but its parent exists.
    if re.fullmatch(r"\w[\w.-]*/[\w.@-]+", text) and not path.parent.is_dir() and not text.endswith(_FILE_SUFFIXES):
        return open_folder(text)
    neighbours = [str(entry) for entry in path.parent.glob("*")]
    raise UserError(
        f"There is no file, folder or timm model '{text}'.{did_you_mean(text, neighbours + timm.list_models())} "
        "Give a run folder, a checkpoint, an exported folder, a timm name, or a Hugging Face id with its owner, "
        "such as openai-community/gpt2."
    )


@contextmanager
def reporting_damage(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise UserError(f"{name} lacks a part, or has one in a form that vitpe does not know: {error!r}.") from error


def _read(place: Path | Folder | str, architecture: Architecture, without_blocks: bool) -> Source:
    if isinstance(place, Path) and place.suffix not in (".npz", ".onnx"):
        content = read_weights_file(place)
        if isinstance(content, dict) and native.KEY in content:
            _require_no_base(place, architecture)
            return native.read_native(content, place, without_blocks, architecture.weights)
        return read_bare(content, place, architecture, _transformers_base(architecture), without_blocks)
    origin = place.home if isinstance(place, Folder) else place
    exported = place.config.get(native.KEY, {}) if isinstance(place, Folder) else {}
    if architecture.weights is not None and architecture.weights != exported.get("weights"):
        raise UserError(
            f"model.weights is '{architecture.weights}', but {origin} holds one set of weights. Leave that key out."
        )
    if isinstance(place, Folder) and place.is_adapter:
        return _read_adapter(place, architecture, without_blocks)
    _require_no_base(origin, architecture)
    if isinstance(place, Path):
        return read_npz(place, architecture, without_blocks) if place.suffix == ".npz" else read_onnx(place)
    if isinstance(place, str):
        return read_timm_name(place)
    if place.is_transformers:
        require_vision_type(place.config, origin)
        return read_transformers(read_folder_tensors(place.home), place.config, [place.home], origin, without_blocks)
    if isinstance(place.home, Path) and (weights := place.home / "model.safetensors").is_file():
        require_intact(weights)  # timm reads it without read_weights_file.
    return read_timm_folder(place.home, place.config, without_blocks)


def _read_adapter(adapter: Folder, architecture: Architecture, without_blocks: bool) -> Source:
    require_plain_lora(adapter.config, adapter.home)
    base: Path | Folder | str | None = None if architecture.base else base_beside(adapter)
    name = "the model beside it"
    if base is None:
        name = architecture.base or base_name(adapter)
        try:
            base = locate_source(name, architecture)
        except UserError as error:
            hint = "If it has moved, name it with --model.base."
            raise UserError(
                f"{adapter.home} is a PEFT adapter, whose base model was not found. {hint} {error}"
            ) from error
    if isinstance(base, Folder) and base.is_adapter:
        base = base_beside(base)
        if base is None:
            raise UserError(f"The base of {adapter.home}, {name}, is an adapter too. Name a model with --model.base.")
    if isinstance(base, Folder) and base.is_transformers:
        source = merge_into_transformers(adapter, base, without_blocks)
    else:
        source = merge_into_source(adapter, _read(base, replace(architecture, base=None), without_blocks=False))
    source.notes.insert(0, f"It is a LoRA adapter, merged into {name}.")
    return source


def _transformers_base(architecture: Architecture) -> Folder | None:
    if architecture.base is None:
        return None
    base = locate_source(architecture.base, Architecture())
    if not (isinstance(base, Folder) and base.is_transformers):
        raise UserError(f"model.base is {architecture.base}, which is no transformers model. Use --model.name.")
    return base


def _require_no_base(origin: object, architecture: Architecture) -> None:
    if architecture.base is not None:
        raise UserError(f"{origin} is a whole model that describes itself, so leave out model.base.")


ModelLike = nn.Module | str | os.PathLike[str]


def open_source(
    given: ModelLike,
    architecture: Settings | None = None,
    data: Settings | None = None,
    native_size: SizeLike | None = None,
) -> Source:
    """A model in memory is copied, so that the job leaves its device, mode and weights alone.

    `architecture` describes a bare file, and the preprocessing keys of `data` replace the source's own.
    """
    if isinstance(given, str | os.PathLike):
        source = read_source(given, build_config(Architecture, architecture or {}))
    else:
        source = Source(copy.deepcopy(_vit_of(given)).float().eval().requires_grad_(), in_memory=True)
        describe_head(source, build_config(Architecture, architecture or {}))
    source.require_own_answers()
    model = source.model
    changes = {key: value for key, value in (data or {}).items() if key in PREPROCESSING_KEYS}
    if model.provenance.knows_preprocessing is False and not (changes.get("mean") and changes.get("std")):
        raise UserError(
            "The model was trained on a loader of your own, so how its images are normalised is not known. Set "
            "model.preprocessing = vitpe.Preprocessing(mean, std), or add --data.mean and --data.std."
        )
    size = model.size if native_size is None else parse_size(native_size)
    model.grid_at(size)
    preprocessing = build_config(PreprocessingConfig, changes).preprocessing(model.preprocessing)
    model.spec = replace(model.spec, size=size)
    model.preprocessing = preprocessing
    return source


def _vit_of(given: Any) -> ViT:
    """A Classifier stands for its model, and what torch.compile gave for the model inside."""
    model = getattr(given, "_orig_mod", given)
    model = model.model if hasattr(model, "averaged") else model
    if not isinstance(model, ViT):
        raise UserError(
            f"This takes a SOURCE or a model from vitpe.create_model or vitpe.load, not a {type(model).__name__}. "
            "For a timm model, save its state_dict and open that with vitpe.load(file, name=...)."
        )
    return model

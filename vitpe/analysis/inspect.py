"""`vitpe inspect`: read a source's position embeddings, measure them, and write table.json and report.html.

The source is a vision model, or one of transformers' text and speech models. Its blocks' weights are counted, but
never read.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from vitpe.analysis import plots, summary
from vitpe.analysis.profile import Inspection, StoredTable, inspect_table
from vitpe.analysis.statistics import patch_embedding_rms, root_mean_square
from vitpe.checkpoints.folder import Folder, read_folder_tensors
from vitpe.checkpoints.load import locate_source, read_source, refuse_malformed
from vitpe.checkpoints.source import Source
from vitpe.checkpoints.transformers import VISION_TYPES
from vitpe.choices import METHOD_DESCRIPTIONS
from vitpe.errors import UserError
from vitpe.models.config import Architecture
from vitpe.position.tables import DEFAULT_INIT_SCALE, LearnedTable1D, LearnedTable2D
from vitpe.report.page import write_page
from vitpe.sizes import Size, SizeLike, parse_size, patch_grid
from vitpe.utils.atomic import atomic_dir, unused_folder, write_atomically
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import lock_dir, short_name
from vitpe.utils.settings import Settings, build_config

JSON_FILE = "table.json"
PAGE_FILE = "report.html"
# The format number of table.json.
FORMAT = 1
# Resampling back from a new length takes a square matrix of that length.
_MAX_AXIS_LENGTH = 8_192


class SequenceLayout(NamedTuple):
    """Where one of transformers' text or speech models keeps a position embedding.

    Attributes:
        table_key: The end of the table's key.
        tokens_key: The end of the key of the token embeddings that it is added to.
        offset: The rows before position 0's.
        learned: False for a fixed table.
    """

    table_key: str
    tokens_key: str | None
    offset: int = 0
    learned: bool = True


_BERT_LAYOUT = SequenceLayout("embeddings.position_embeddings.weight", "embeddings.word_embeddings.weight")
_DECODER_LAYOUT = SequenceLayout("decoder.embed_positions.weight", "decoder.embed_tokens.weight")
_ROBERTA_TYPES = ("roberta", "xlm-roberta", "camembert")
# The tables of each `model_type`, with the main one first.
SEQUENCE_LAYOUTS = {
    "gpt2": [SequenceLayout("wpe.weight", "wte.weight")],
    "bert": [_BERT_LAYOUT],
    "distilbert": [_BERT_LAYOUT],
    **{model_type: [_BERT_LAYOUT] for model_type in _ROBERTA_TYPES},
    "opt": [_DECODER_LAYOUT._replace(offset=2)],
    "whisper": [_DECODER_LAYOUT, SequenceLayout("encoder.embed_positions.weight", None, learned=False)],
}

# The signs, in a config, of a model that applies position inside attention.
_RELATIVE_MODEL_TYPES = ("llama", "bloom", "t5")
_RELATIVE_SETTING = re.compile(r"rope|rotary|alibi|relative_attention_num_buckets")

_BUFFER_KEY = re.compile(r"(\.attn\.(masked_)?bias|\.crossattention\.(masked_)?bias|position_ids|token_type_ids)$")
# Older files store an output layer a second time, although it is tied to the token embeddings.
_TIED_WEIGHT_KEY = re.compile(r"(lm_head|\.decoder|vocab_projector|proj_out)\.weight$")
_TIED_BIAS_KEY = re.compile(r"(predictions|lm_head)\.decoder\.bias$")


def inspect(
    source: str, *, out: str | None = None, size: SizeLike | None = None, model: Settings | None = None
) -> tuple[list[Inspection], Path]:
    """Measure what a source's position embeddings have learned, and write table.json and report.html.

    Args:
        source: Any SOURCE, or the id or folder of a text or speech model.
        out: The folder to write to. By default, a new one under reports/.
        size: An image size, or a sequence's length. The main table is also resampled to it by each method.
        model: The `Architecture` settings, for a weights file that does not describe itself.

    Returns:
        An inspection of each table, with the main one first, and the folder.
    """
    with lock_dir(out or unused_folder(f"reports/{short_name(source)}_table"), (JSON_FILE, PAGE_FILE)) as folder:
        tables, patch = _read_tables(source, build_config(Architecture, model or {}))
        for table in tables:
            if not table.rows.isfinite().all():
                raise UserError(f"{table.name} in {source} holds values that are not finite. The weights are damaged.")
        new_grid = None if size is None else _parse_new_grid(size, patch)
        inspections = [inspect_table(tables[0], new_grid)]
        inspections += [inspect_table(table) for table in tables[1:]]
        _write_report(shareable_name(source), inspections, folder)
    return inspections, folder


def _parse_new_grid(size: SizeLike, patch: Size | None) -> tuple[int, ...]:
    """Return the grid for `--size`, which is in pixels or, for a model with no patch size, a length."""
    grid: tuple[int, ...]
    if patch is not None:
        grid = patch_grid(parse_size(size), patch)
    elif re.fullmatch(r"\s*[1-9]\d{0,8}\s*", str(size)):
        grid = (int(str(size)),)
    else:
        raise UserError(f"For a sequence, --size is one length, such as 2048, not '{size}'.")
    if max(grid) > _MAX_AXIS_LENGTH:
        raise UserError(
            f"--size {size} gives {max(grid):,} rows along one axis, and the limit is {_MAX_AXIS_LENGTH:,}."
        )
    return grid


def _write_report(source_name: str, inspections: list[Inspection], folder: Path) -> None:
    profiles = [asdict(inspection.profile) for inspection in inspections]
    content = {"format": FORMAT, "source": source_name, **profiles[0], "other_tables": profiles[1:]}
    with atomic_dir(folder, last=JSON_FILE) as temp_dir:
        write_atomically(temp_dir / JSON_FILE, json.dumps(content, indent=2, allow_nan=False) + "\n")
        write_page(
            temp_dir / PAGE_FILE,
            "table",
            source=source_name,
            inspections=inspections,
            summary=summary,
            plots=plots,
            method_descriptions=METHOD_DESCRIPTIONS,
        )


def _read_tables(name: str, architecture: Architecture) -> tuple[list[StoredTable], Size | None]:
    """Return a source's tables, with the main one first, and its patch size if it is a vision model."""
    location = locate_source(name, architecture)
    if isinstance(location, Folder):
        model_type = location.config.get("model_type")
        if model_type is not None and model_type not in VISION_TYPES:
            _check_has_sequence_table(name, location)
            with refuse_malformed(name):
                return _read_sequence_tables(location), None
    source = read_source(name, architecture, without_blocks=True)
    return [_read_vision_table(source)], source.model.patch


def _read_vision_table(source: Source) -> StoredTable:
    model = source.model
    table = model.position
    if table is None:
        raise UserError(f"{source.name} has no absolute position embedding to inspect: {model.no_table_reason}.")
    num_parameters = sum(parameter.numel() for parameter in table.parameters())

    model_settings = source.recipe["model"] if source.recipe else {}
    if not num_parameters:
        init = None
    elif model_settings.get("table_init") == "sincos":
        init = LearnedTable1D(table.grid, table.dim, init="sincos").baked()[0].detach().unflatten(0, table.grid)
    else:
        init = model_settings.get("table_scale") or DEFAULT_INIT_SCALE["normal"]

    factors = None
    if isinstance(table, LearnedTable2D):
        factors = (table.rows.detach(), table.columns.detach())
    return StoredTable(
        name=model.spec.position,
        rows=table.baked()[0].detach().float(),
        grid=table.grid,
        num_prefix_rows=table.prefix,
        num_parameters=num_parameters,
        num_model_parameters=sum(parameter.numel() for parameter in model.parameters()),
        token_rms=patch_embedding_rms(model),
        init=init,
        factors=factors,
    )


def _check_has_sequence_table(name: str, folder: Folder) -> None:
    """Refuse a model with no table in a known layout, from its config alone, so that no weights are fetched in vain."""
    config = folder.config
    model_type = config["model_type"]
    relative_settings = [key for key, value in config.items() if value and _RELATIVE_SETTING.search(key)]
    if (config.get("position_embedding_type") or "absolute") != "absolute":
        relative_settings.append("position_embedding_type")
    if relative_settings or model_type in _RELATIVE_MODEL_TYPES:
        evidence = f" (its config sets {relative_settings[0]})" if relative_settings else ""
        raise UserError(
            f"{folder.location} has no absolute position embedding to inspect: "
            f"this '{model_type}' model applies position in "
            f"attention{evidence}."
        )
    if model_type not in SEQUENCE_LAYOUTS:
        raise UserError(
            f"{name} is a '{model_type}' model. It has no absolute position embedding, or one in a layout that vitpe "
            f"does not know. It reads timm's ViTs, and transformers' {', '.join([*VISION_TYPES, *SEQUENCE_LAYOUTS])}."
        )


def _read_sequence_tables(folder: Folder) -> list[StoredTable]:
    config = folder.config
    state_dict = read_folder_tensors(folder.location)
    num_model_parameters = _count_parameters(state_dict, config)
    tables = []
    for layout in SEQUENCE_LAYOUTS[config["model_type"]]:
        table_key = _find_key(state_dict, layout.table_key)
        if table_key is None:
            continue
        rows = state_dict[table_key].float()
        offset = layout.offset
        if config["model_type"] in _ROBERTA_TYPES:
            # RoBERTa numbers its positions from after its padding token's id.
            offset = config.get("pad_token_id", 1) + 1
        learned = layout.learned and not config.get("sinusoidal_pos_embds")
        init_std = config.get("initializer_range", config.get("init_std", DEFAULT_INIT_SCALE["normal"]))
        table = StoredTable(
            name=table_key,
            rows=rows,
            grid=(len(rows) - offset,),
            num_prefix_rows=offset,
            num_parameters=rows.numel() if learned else 0,
            num_model_parameters=num_model_parameters,
            token_rms=_token_embedding_rms(state_dict, layout, config, embed_dim=rows.shape[1]),
            init=init_std if learned else None,
        )
        tables.append(table)
    if not tables:
        raise UserError(f"{folder.location} holds no position embedding under the name that transformers uses.")
    return tables


def _token_embedding_rms(
    state_dict: Mapping[str, Tensor], layout: SequenceLayout, config: Mapping[str, Any], embed_dim: int
) -> float | None:
    """Return the root mean square of the token embeddings as the table meets them, if they are of its width."""
    key = _find_key(state_dict, layout.tokens_key) if layout.tokens_key else None
    if key is None or state_dict[key].shape[1] != embed_dim:
        return None
    rms = root_mean_square(state_dict[key])
    if config.get("scale_embedding"):
        rms *= embed_dim**0.5
    return rms


def _find_key(state_dict: Mapping[str, Tensor], suffix: str) -> str | None:
    """Return the first key whose last dotted parts are `suffix`."""
    for key in state_dict:
        if key == suffix or key.endswith(f".{suffix}"):
            return key
    return None


def _count_parameters(state_dict: Mapping[str, Tensor], config: Mapping[str, Any]) -> int:
    """Count the parameters as transformers does: without buffers, and without the second copy of a tied layer."""
    total = 0
    for key, tensor in state_dict.items():
        is_tied_bias = _TIED_BIAS_KEY.search(key) and key.replace("decoder.", "") in state_dict
        is_tied_weight = _TIED_WEIGHT_KEY.search(key) and config.get("tie_word_embeddings", True)
        if not (is_tied_bias or is_tied_weight or _BUFFER_KEY.search(key)):
            total += tensor.numel()
    return total

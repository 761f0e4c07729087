"""The position tables of transformers' text and speech models."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from vitpe.analysis.profile import StoredTable
from vitpe.analysis.rows import root_mean_square
from vitpe.checkpoints.files import read_folder_tensors
from vitpe.errors import UserError


class _Layout(NamedTuple):
    """The ends of the keys of a table and of the embeddings that it is added to."""

    table: str
    tokens: str | None
    offset: int = 0
    learned: bool = True


_BERT = _Layout("embeddings.position_embeddings.weight", "embeddings.word_embeddings.weight")
_DECODER = _Layout("decoder.embed_positions.weight", "decoder.embed_tokens.weight")
_ROBERTAS = ("roberta", "xlm-roberta", "camembert")
LAYOUTS = {
    "gpt2": [_Layout("wpe.weight", "wte.weight")],
    "bert": [_BERT],
    "distilbert": [_BERT],
    **{kind: [_BERT] for kind in _ROBERTAS},
    "opt": [_DECODER._replace(offset=2)],
    "whisper": [_DECODER, _Layout("encoder.embed_positions.weight", None, learned=False)],
}
_BUFFERS = re.compile(r"(\.attn\.(masked_)?bias|\.crossattention\.(masked_)?bias|position_ids|token_type_ids)$")
# Older files store an output layer a second time, although it is the token embeddings.
_TIED_WEIGHTS = re.compile(r"(lm_head|\.decoder|vocab_projector|proj_out)\.weight$")
_TIED_BIAS = re.compile(r"(predictions|lm_head)\.decoder\.bias$")
_RELATIVE_SETTINGS = re.compile(r"rope|rotary|alibi|relative_attention_num_buckets")


def refuse_without_table(home: Path | str, config: Mapping[str, Any]) -> None:
    """Judged from the config alone, so that no weights are downloaded in vain."""
    kind, scheme = config["model_type"], config.get("position_embedding_type") or "absolute"
    relative = [key for key, value in config.items() if value and _RELATIVE_SETTINGS.search(key)]
    if scheme != "absolute" or relative or kind in ("llama", "bloom", "t5"):
        sign = f" (its config sets {relative[0] if relative else 'position_embedding_type'})"
        raise UserError(
            f"{home} has no absolute position table to inspect: this '{kind}' model applies position in attention"
            f"{sign if relative or scheme != 'absolute' else ''}."
        )


def read_sequence_tables(home: Path | str, config: Mapping[str, Any]) -> list[StoredTable]:
    state = read_folder_tensors(home)
    total = sum(value.numel() for key, value in state.items() if _is_own_parameter(key, state, config))
    tables = []
    for layout in LAYOUTS[config["model_type"]]:
        name = _key_ending(layout.table, state)
        if name is None:
            continue
        # RoBERTa numbers its positions from after its padding token's id.
        offset = config.get("pad_token_id", 1) + 1 if config["model_type"] in _ROBERTAS else layout.offset
        rows, tokens = state[name].float(), state.get(_key_ending(layout.tokens, state) or "")
        token_rms = root_mean_square(tokens) if tokens is not None and tokens.shape[1] == rows.shape[1] else None
        if token_rms and config.get("scale_embedding"):
            token_rms *= rows.shape[1] ** 0.5
        learned = layout.learned and not config.get("sinusoidal_pos_embds")
        initial = config.get("initializer_range", config.get("init_std", 0.02)) if learned else None
        count = rows.numel() if learned else 0
        tables.append(StoredTable(name, rows, (len(rows) - offset,), offset, count, total, token_rms, initial))
    if not tables:
        raise UserError(f"{home} holds no position table under the name that transformers uses.")
    return tables


def _key_ending(end: str | None, state: Mapping[str, Tensor]) -> str | None:
    return next((key for key in state if end and f".{key}".endswith(f".{end}")), None)


def _is_own_parameter(key: str, state: Mapping[str, Tensor], config: Mapping[str, Any]) -> bool:
    if _TIED_BIAS.search(key):
        return key.replace("decoder.", "") not in state
    return not _BUFFERS.search(key) and not (_TIED_WEIGHTS.search(key) and config.get("tie_word_embeddings", True))

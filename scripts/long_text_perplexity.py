"""GPT-2's perplexity on a text that is longer than its table, by each way past the last row.

    python scripts/long_text_perplexity.py alice.txt

Every way predicts the same tokens. It needs transformers, which the dev extra installs.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, GPT2LMHeadModel

from vitpe.position import SequenceTable, sliding_windows, truncate


def losses(model: Any, table: SequenceTable, tokens: Tensor) -> Tensor:
    """The loss of each token after the first. GPT-2's own table is zero by now, so `table` alone gives position."""
    embeddings = table(model.transformer.wte(tokens[:-1]))[None]
    positions = torch.zeros(embeddings.shape[:2], dtype=torch.long)
    # With a mask, transformers does not take the constant ids for packed sequences.
    logits = model(inputs_embeds=embeddings, position_ids=positions, attention_mask=torch.ones_like(positions)).logits
    return F.cross_entropy(logits[0], tokens[1:], reduction="none")


def by_windows(model: Any, table: SequenceTable, tokens: Tensor, stride: int) -> Tensor:
    windows = sliding_windows(len(tokens) - 1, table.max_len, stride)
    return torch.cat(
        [losses(model, table, tokens[start : stop + 1])[fresh - start :] for start, stop, fresh in windows]
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to predict")
    options = parser.parse_args()

    # GPT-2 was not trained on text with hard line breaks.
    text = "\n\n".join(" ".join(part.split()) for part in options.text.read_text("utf-8-sig").strip().split("\n\n"))
    tokens = truncate(
        torch.tensor(AutoTokenizer.from_pretrained(options.model)(text, verbose=False).input_ids), options.tokens + 1
    )
    model = GPT2LMHeadModel.from_pretrained(options.model).eval()
    table = SequenceTable(*model.transformer.wpe.weight.shape)
    if not table.max_len < options.tokens < len(tokens):
        parser.error(f"--tokens must be above the table's {table.max_len} and below the text's {len(tokens)}.")
    table.weight.copy_(model.transformer.wpe.weight)
    model.transformer.wpe.weight.zero_()

    rows = table.max_len
    ways = {
        "truncate, and start again": by_windows(model, table, tokens, rows),
        f"slide a window by {rows // 2}": by_windows(model, table, tokens, rows // 2),
    }
    for method in ("timm", "big_vision", "nearest"):
        ways[f"interpolate, `{method}`"] = losses(model, table.resized(options.tokens, method), tokens)
    print(f"| Way | All {options.tokens:,} tokens | The first {rows:,} | The rest |\n|---|---|---|---|")
    for name, each in ways.items():
        print(
            f"| {name} | "
            + " | ".join(f"{math.exp(part.mean()):,.1f}" for part in (each, each[:rows], each[rows:]))
            + " |"
        )


if __name__ == "__main__":
    main()

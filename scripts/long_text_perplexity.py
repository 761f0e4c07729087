"""Measure GPT-2's perplexity on a text that is longer than its position embedding, by each way past its end.

    python scripts/long_text_perplexity.py alice.txt

Every method predicts the same tokens. It needs transformers, which the dev extra installs.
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


@torch.no_grad()
def main() -> None:
    """Score the text by each method, and print the perplexities as Markdown."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=2048, help="how many to predict")
    options = parser.parse_args()

    text = read_unwrapped_text(options.text)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokens = truncate(torch.tensor(tokenizer(text, verbose=False).input_ids), options.tokens + 1)
    model = GPT2LMHeadModel.from_pretrained(options.model).eval()
    table = take_position_table(model)
    max_len = table.max_len
    if not max_len < options.tokens < len(tokens):
        parser.error(f"--tokens must be above the table's {max_len} and below the text's {len(tokens)}.")

    losses_by_method = {
        "truncate, and start again": windowed_losses(model, table, tokens, stride=max_len),
        f"slide a window by {max_len // 2}": windowed_losses(model, table, tokens, stride=max_len // 2),
    }
    for method in ("timm", "big_vision", "nearest"):
        resized_table = table.resized(options.tokens, method)
        losses_by_method[f"interpolate, `{method}`"] = token_losses(model, resized_table, tokens)

    print(f"| Way | All {options.tokens:,} tokens | The first {max_len:,} | The rest |\n|---|---|---|---|")
    for name, losses in losses_by_method.items():
        perplexities = [f"{math.exp(part.mean()):,.1f}" for part in (losses, losses[:max_len], losses[max_len:])]
        print(f"| {name} | {' | '.join(perplexities)} |")


def read_unwrapped_text(path: Path) -> str:
    """Read a text with each paragraph on one line, since GPT-2 was not trained on hard line breaks."""
    paragraphs = path.read_text("utf-8-sig").strip().split("\n\n")
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def take_position_table(model: Any) -> SequenceTable:
    """Copy GPT-2's position embedding into a `SequenceTable` and zero the original, so that it adds nothing."""
    weight = model.transformer.wpe.weight
    table = SequenceTable(*weight.shape)
    table.weight.copy_(weight)
    weight.zero_()
    return table


def token_losses(model: Any, table: SequenceTable, tokens: Tensor) -> Tensor:
    """Return the loss of each token after the first, with positions from `table` alone."""
    embeddings = table(model.transformer.wte(tokens[:-1]))[None]
    position_ids = torch.zeros(embeddings.shape[:2], dtype=torch.long)
    # With a mask, transformers does not take the constant ids for packed sequences.
    output = model(inputs_embeds=embeddings, position_ids=position_ids, attention_mask=torch.ones_like(position_ids))
    return F.cross_entropy(output.logits[0], tokens[1:], reduction="none")


def windowed_losses(model: Any, table: SequenceTable, tokens: Tensor, stride: int) -> Tensor:
    """Return the loss of each token after the first, from the first sliding window that predicts it."""
    losses = []
    for start, stop, first_new in sliding_windows(len(tokens) - 1, table.max_len, stride):
        window_losses = token_losses(model, table, tokens[start : stop + 1])
        losses.append(window_losses[first_new - start :])
    return torch.cat(losses)


if __name__ == "__main__":
    main()

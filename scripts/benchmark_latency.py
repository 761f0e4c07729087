"""Accuracy against measured latency: timm's interpolation, token merging, and folders that `vitpe adapt` wrote.

    python scripts/benchmark_latency.py google/vit-base-patch16-224 --data imagenet-val \\
        --sizes 96 128 160 --merges 8 16 --adapted vit96 vit128 --out reports/latency

Every model runs in stock timm, with timm's own preprocessing, on the same images. They take turns on each batch, so a
machine whose speed drifts slows them alike. It writes table.md and plot.svg.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import timm
import torch
from matplotlib.ticker import NullFormatter, ScalarFormatter
from token_merging import TokenMerging

import vitpe
from vitpe.cli.allocator import keep_freed_memory
from vitpe.data.classes import match_classes_to_outputs
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits
from vitpe.data.readers.dataset import read_dataset
from vitpe.evaluation.intervals import paired_difference
from vitpe.report.page import add_legend, as_svg, line_styles, new_chart
from vitpe.utils.hardware import Hardware, choose_hardware


@dataclass
class Entry:
    method: str
    setting: str
    model: Any
    transform: Any
    hits: list[bool] = field(default_factory=list)
    milliseconds: list[float] = field(default_factory=list)

    @property
    def top1(self) -> float:
        return 100 * float(np.mean(self.hits))

    @torch.no_grad()
    def score(self, images: list[Any], labels: list[int], hardware: Hardware) -> None:
        batch = torch.stack([self.transform(image) for image in images]).to(hardware.device)
        hardware.synchronize()
        started = time.perf_counter()
        with hardware.autocast():
            guesses = self.model(batch).argmax(1).tolist()
        self.milliseconds.append(1000 * (time.perf_counter() - started) / len(images))
        self.hits += [guess == label for guess, label in zip(guesses, labels, strict=True)]


def stock(method: str, folder: Any, **arguments: Any) -> Entry:
    model = timm.create_model(f"local-dir:{folder}", pretrained=True, **arguments).eval()
    size, patch = model.patch_embed.img_size, model.patch_embed.patch_size
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, *size)}
    return Entry(method, f"{size[0]} px, patch {patch[0]}", model, timm.data.create_transform(**config))


def markdown(entries: list[Entry]) -> str:
    native = entries[0]
    lines = ["| Method | Setting | Top-1 | Against native | ms per image | Share of native |", "|---" * 6 + "|"]
    for entry in entries:
        change = "" if entry is native else paired_difference(np.array(entry.hits), np.array(native.hits))
        share = median(np.divide(entry.milliseconds, native.milliseconds))
        cells = (f"{entry.top1:.1f}", str(change), f"{median(entry.milliseconds):.3g}", f"{share:.0%}")
        lines.append(f"| {' | '.join((entry.method, entry.setting, *cells))} |")
    return "\n".join(lines) + "\n"


def plot(entries: list[Entry]) -> bytes:
    figure, axes = new_chart("Milliseconds per image", "Top-1 accuracy (%)")
    for method, style in zip(dict.fromkeys(entry.method for entry in entries[1:]), line_styles(), strict=False):
        own = [entries[0], *(entry for entry in entries if entry.method == method)]
        axes.plot(
            *zip(*sorted((median(each.milliseconds), each.top1) for each in own), strict=True), label=method, **style
        )
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    add_legend(figure)
    return as_svg(figure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--data", required=True, help="labelled images to score")
    parser.add_argument("--sizes", nargs="*", type=int, default=[], help="for timm's interpolation")
    parser.add_argument("--merges", nargs="*", type=int, default=[], help="tokens to merge in each block")
    parser.add_argument("--adapted", nargs="*", default=[])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--limit_val", type=int)
    parser.add_argument("--precision", default="32-true")
    options = parser.parse_args()
    keep_freed_memory()

    source, hardware = vitpe.load(options.source), choose_hardware(precision=options.precision)
    with tempfile.TemporaryDirectory() as folder:
        vitpe.export(source, folder)
        entries = [native := stock("native", folder)]
        entries += [stock("timm's interpolation", folder, img_size=size) for size in options.sizes]
    for count in options.merges:
        entries.append(Entry("token merging", f"{count} a block", TokenMerging(native.model, count), native.transform))
    entries += [stock("vitpe adapt", folder) for folder in options.adapted]
    for entry in entries:
        entry.model.to(hardware.device)

    config = DataConfig(dataset=options.data, limit_val=options.limit_val)
    splits = choose_splits(read_dataset(config), config, need_both=False)
    assert splits.val is not None
    labels = np.array(match_classes_to_outputs(splits, source.spec)[0])[splits.val.labels]
    for first in range(0, len(labels), options.batch_size):
        indices = range(first, min(first + options.batch_size, len(labels)))
        images = [splits.val.images.open(index, source.preprocessing.decoding) for index in indices]
        for entry in entries:
            entry.score(images, labels[indices].tolist(), hardware)

    table = f"{len(labels):,} images in batches of {options.batch_size}; {hardware}.\n\n{markdown(entries)}"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "table.md").write_text(table)
    (options.out / "plot.svg").write_bytes(plot(entries))
    print(table)


if __name__ == "__main__":
    main()

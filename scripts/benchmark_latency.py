"""Measure accuracy and latency for timm's interpolation, token merging, and folders that `vitpe adapt` wrote.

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
from vitpe.models.vit import ViT
from vitpe.report.page import add_legend, as_svg, line_styles, new_chart
from vitpe.utils.hardware import Hardware, choose_hardware


@dataclass
class Candidate:
    """A model in the comparison, with its measurements so far.

    Attributes:
        method: How the model was made cheaper. The plot has a line for each method.
        setting: What tells it from the method's other models.
        correct: Whether each image was classified correctly.
        latencies: The milliseconds per image in each batch.
    """

    method: str
    setting: str
    model: Any
    transform: Any
    correct: list[bool] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)

    @property
    def top1(self) -> float:
        """The accuracy, in percent."""
        return 100 * float(np.mean(self.correct))

    @property
    def median_latency(self) -> float:
        """The milliseconds per image in the median batch."""
        return median(self.latencies)

    @torch.no_grad()
    def measure_batch(self, images: list[Any], labels: list[int], hardware: Hardware) -> None:
        """Classify a batch of PIL images, and record the results and the time. Preprocessing is not timed."""
        batch = torch.stack([self.transform(image) for image in images]).to(hardware.device)
        hardware.synchronize()
        start_time = time.perf_counter()
        with hardware.autocast():
            predictions = self.model(batch).argmax(1).tolist()
        self.latencies.append(1000 * (time.perf_counter() - start_time) / len(images))
        self.correct += [prediction == label for prediction, label in zip(predictions, labels, strict=True)]


def main() -> None:
    """Measure every model, and write the table and the plot."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--data", required=True, help="labelled images to score")
    parser.add_argument("--sizes", nargs="*", type=int, default=[], help="for timm's interpolation")
    parser.add_argument("--merges", nargs="*", type=int, default=[], help="tokens to merge in each block")
    parser.add_argument("--decreasing", nargs="*", type=int, default=[], help="the same on average, most in the first")
    parser.add_argument("--adapted", nargs="*", default=[])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--limit_val", type=int)
    parser.add_argument("--precision", default="32-true")
    options = parser.parse_args()
    keep_freed_memory()

    source = vitpe.load(options.source)
    hardware = choose_hardware(precision=options.precision)
    candidates = create_candidates(source, options)
    measure(candidates, source, hardware, options)

    heading = f"{len(candidates[0].correct):,} images in batches of {options.batch_size}; {hardware}."
    report = f"{heading}\n\n{format_table(candidates)}"
    options.out.mkdir(parents=True, exist_ok=True)
    (options.out / "table.md").write_text(report)
    (options.out / "plot.svg").write_bytes(plot_accuracy_by_latency(candidates))
    print(report)


def create_candidates(source: ViT, options: argparse.Namespace) -> list[Candidate]:
    """Create the models that the options ask for. The first is the source at its native size."""
    with tempfile.TemporaryDirectory() as export_dir:
        vitpe.export(source, export_dir)
        native = load_in_timm("native", export_dir)
        candidates = [native]
        for size in options.sizes:
            candidates.append(load_in_timm("timm's interpolation", export_dir, img_size=size))
    for num_merges in options.merges:
        model = TokenMerging(native.model, num_merges)
        candidates.append(Candidate("token merging", f"{num_merges} a block", model, native.transform))
    for num_merges in options.decreasing:
        model = TokenMerging(native.model, num_merges, decreasing=True)
        candidates.append(Candidate("token merging, decreasing", f"{num_merges} a block", model, native.transform))
    for adapted_dir in options.adapted:
        candidates.append(load_in_timm("vitpe adapt", adapted_dir))
    return candidates


def load_in_timm(method: str, export_dir: str, **timm_args: Any) -> Candidate:
    """Load an export in stock timm, with timm's preprocessing for the model's size."""
    model = timm.create_model(f"local-dir:{export_dir}", pretrained=True, **timm_args).eval()
    size = model.patch_embed.img_size
    patch = model.patch_embed.patch_size
    preprocessing = timm.data.resolve_model_data_config(model) | {"input_size": (3, *size)}
    return Candidate(method, f"{size[0]} px, patch {patch[0]}", model, timm.data.create_transform(**preprocessing))


def measure(candidates: list[Candidate], source: ViT, hardware: Hardware, options: argparse.Namespace) -> None:
    """Run the candidates in turn on each batch of the validation split of --data."""
    for candidate in candidates:
        candidate.model.to(hardware.device)
    config = DataConfig(dataset=options.data, limit_val=options.limit_val)
    splits = choose_splits(read_dataset(config), config, need_both=False)
    assert splits.val is not None
    output_indices, _ = match_classes_to_outputs(splits, source.spec)
    labels = np.array(output_indices)[splits.val.labels]

    for start in range(0, len(labels), options.batch_size):
        indices = range(start, min(start + options.batch_size, len(labels)))
        images = [splits.val.images.open(index, source.preprocessing.decoding) for index in indices]
        for candidate in candidates:
            candidate.measure_batch(images, labels[indices].tolist(), hardware)


def format_table(candidates: list[Candidate]) -> str:
    """Return a Markdown table that compares each candidate with the first."""
    native = candidates[0]
    lines = [
        "| Method | Setting | Top-1 | Against native | ms per image | Share of native |",
        "|---|---|---|---|---|---|",
    ]
    for candidate in candidates:
        difference = ""
        if candidate is not native:
            difference = str(paired_difference(np.array(candidate.correct), np.array(native.correct)))
        latency_share = median(np.divide(candidate.latencies, native.latencies))
        lines.append(
            f"| {candidate.method} | {candidate.setting} | {candidate.top1:.1f} | {difference} "
            f"| {candidate.median_latency:.3g} | {latency_share:.0%} |"
        )
    return "\n".join(lines) + "\n"


def plot_accuracy_by_latency(candidates: list[Candidate]) -> bytes:
    """Return an SVG with a line for each method. Every line passes through the first candidate."""
    native, *others = candidates
    figure, axes = new_chart("Milliseconds per image", "Top-1 accuracy (%)")
    methods = dict.fromkeys(candidate.method for candidate in others)
    for method, style in zip(methods, line_styles(), strict=False):
        on_line = [native, *(candidate for candidate in others if candidate.method == method)]
        points = sorted((candidate.median_latency, candidate.top1) for candidate in on_line)
        latencies, accuracies = zip(*points, strict=True)
        axes.plot(latencies, accuracies, label=method, **style)
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    add_legend(figure)
    return as_svg(figure)


if __name__ == "__main__":
    main()

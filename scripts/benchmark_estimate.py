"""Compare the loss of top-1 that `vitpe adapt --within` estimates without labels with the loss that labels show.

    python scripts/benchmark_estimate.py google/vit-base-patch16-224 --data imagenet-val \\
        --calibration unlabelled --sizes 192 160 128 96 --adapted vit128 vit96

The estimate is held to 2 points or a third of the true loss, whichever is more.
"""

import argparse

import vitpe
from vitpe.adaptation.validation import ValidationSet, mean_percent
from vitpe.cli.allocator import keep_freed_memory
from vitpe.data.classes import match_classes_to_outputs
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits
from vitpe.data.readers.dataset import read_dataset
from vitpe.evaluation.auto import ResizePlanner, read_calibration_images
from vitpe.evaluation.intervals import paired_difference
from vitpe.models.resize import resize_model
from vitpe.utils.hardware import choose_hardware


def main() -> None:
    """Print a row for each size by `auto`, and for each adapted model."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--data", required=True, help="labelled images to score")
    parser.add_argument("--calibration", required=True, help="other images, for auto")
    parser.add_argument("--sizes", nargs="*", type=int, default=[])
    parser.add_argument("--adapted", nargs="*", default=[])
    parser.add_argument("--limit_val", type=int)
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    keep_freed_memory()

    source = vitpe.load(options.source)
    hardware = choose_hardware(precision=options.precision).with_auto_precision(source)
    source.to(hardware.device)
    config = DataConfig(dataset=options.data, limit_val=options.limit_val)
    splits = choose_splits(read_dataset(config), config, need_both=False)
    assert splits.val is not None
    class_outputs, _ = match_classes_to_outputs(splits, source.spec)
    images = ValidationSet.compute(source, splits.val, hardware, num_workers=None)
    native_hits = images.hits(images.teacher_output.outputs, class_outputs)

    planner = ResizePlanner(source, hardware, read_calibration_images(options.calibration))
    models = [("auto", resize_model(source, planner.plan((size, size), "auto"))) for size in options.sizes]
    models += [("adapt", vitpe.load(folder).to(hardware.device)) for folder in options.adapted]
    print(f"{options.source} scores {100 * native_hits.mean():.1f} on {len(images):,} images; {hardware}.\n")
    print("| Size | Method | True change | Estimate | Near enough |\n|---|---|---|---|---|")
    for method, model in models:
        metrics = images.evaluate(model)
        change = paired_difference(images.hits(metrics.outputs, class_outputs), native_hits)
        estimate = -mean_percent(metrics.expected_loss)
        is_near = abs(estimate - change.points) <= max(2, abs(change.points) / 3)
        print(f"| {model.size[0]} | {method} | {change} | {estimate:+.1f} | {'yes' if is_near else 'no'} |", flush=True)


if __name__ == "__main__":
    main()

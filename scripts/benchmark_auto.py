"""Compare what `auto` chooses with no images against plain interpolation, on the same labelled images.

    python scripts/benchmark_auto.py google/vit-base-patch16-224 --sizes 64 96 128 160 384 --data imagenet-val

A size at which the two give the same model is not scored.
"""

import argparse

import vitpe
from vitpe.cli.allocator import keep_freed_memory
from vitpe.evaluation.auto import choose_without_images
from vitpe.models.resize import plan_resize, resize_model
from vitpe.models.vit import ViT


def compare(model: ViT, side: int, data: dict[str, object]) -> str:
    """Return the table's row for one size."""
    size = (side, side)
    plain = plan_resize(model, size, model.spec.method)
    chosen = choose_without_images(model, size)
    if chosen == plain:
        return f"| {side} | {chosen} | | | The same model |"
    models = [resize_model(model, move) for move in (plain, chosen)]
    before, after = vitpe.evaluate(models, data, sizes=[size], methods=[model.spec.method]).rows
    return f"| {side} | {chosen} | {before.score:.1f} | {after.score:.1f} | {after.versus_baseline} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--sizes", type=int, nargs="+", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--limit_val", type=int)
    parser.add_argument("--limit_train", type=int, help="the size of the k-NN bank")
    options = parser.parse_args()
    keep_freed_memory()
    model = vitpe.load(options.source)
    data = {"dataset": options.data, "limit_val": options.limit_val, "limit_train": options.limit_train}
    # Interpolation may score at chance, which would otherwise be taken for a mistake in numbered labels.
    data["labels_as_written"] = True
    print("| Size | auto's choice | Interpolation | auto | Gain |\n|---|---|---|---|---|")
    for side in options.sizes:
        print(compare(model, side, data), flush=True)


if __name__ == "__main__":
    main()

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
from vitpe.utils.settings import Settings


def main() -> None:
    """Print a table with a row for each size."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--sizes", type=int, nargs="+", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--limit_val", type=int)
    parser.add_argument("--limit_train", type=int, help="the size of the k-NN bank")
    options = parser.parse_args()
    keep_freed_memory()

    model = vitpe.load(options.source)
    data_settings = {
        "dataset": options.data,
        "limit_val": options.limit_val,
        "limit_train": options.limit_train,
        # Interpolation may score at chance, which would otherwise be taken for a mistake in numbered labels.
        "labels_as_written": True,
    }
    print("| Size | auto's choice | Interpolation | auto | Gain |")
    print("|---|---|---|---|---|")
    for side in options.sizes:
        print(compare_at_size(model, side, data_settings), flush=True)


def compare_at_size(model: ViT, side: int, data_settings: Settings) -> str:
    """Score both ways of resizing the model to `side` pixels square, and return the table's row."""
    size = (side, side)
    plain_resize = plan_resize(model, size, model.spec.method)
    auto_resize = choose_without_images(model, size)
    if auto_resize == plain_resize:
        return f"| {side} | {auto_resize} | | | The same model |"
    models = [resize_model(model, plain_resize), resize_model(model, auto_resize)]
    plain_row, auto_row = vitpe.evaluate(models, data_settings, sizes=[size], methods=[model.spec.method]).rows
    return f"| {side} | {auto_resize} | {plain_row.score:.1f} | {auto_row.score:.1f} | {auto_row.versus_baseline} |"


if __name__ == "__main__":
    main()

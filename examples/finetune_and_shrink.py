"""Fine-tune a pretrained ViT on a folder of photos, halve its size without labels, and end in stock timm.

python examples/finetune_and_shrink.py PHOTOS [SOURCE] [SIZE] [MINUTES]
"""

import sys

import timm

import vitpe


def main(photos: str, source: str = "facebook/dinov2-small", size: str = "112", minutes: str = "2") -> None:
    """Fine-tune at `size`, adapt to half of it for `minutes`, and export the small model."""
    half_size = int(size) // 2
    run = vitpe.finetune(source, {"data.dataset": photos, "size": int(size)})
    small_model = vitpe.adapt(run.model, size=half_size, minutes=float(minutes))
    # The first row is the fine-tuned model with its table interpolated, and the second is the adapted one.
    print(vitpe.evaluate([run.model, small_model], sizes=[half_size], methods=["timm"]))

    export_dir = vitpe.export(small_model, f"small{half_size}")
    timm_model = timm.create_model(f"local-dir:{export_dir}", pretrained=True)
    print(timm.data.resolve_model_data_config(timm_model))


if __name__ == "__main__":
    main(*sys.argv[1:])

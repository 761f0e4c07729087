"""Fine-tune a pretrained ViT on a folder of photos, halve its size without labels, and end in stock timm.

python examples/finetune_and_shrink.py PHOTOS [SOURCE] [SIZE] [MINUTES]
"""

import sys

import timm

import vitpe


def main(photos: str, source: str = "facebook/dinov2-small", size: str = "112", minutes: str = "2") -> None:
    half = int(size) // 2
    run = vitpe.finetune(source, {"data.dataset": photos, "size": int(size)})
    small = vitpe.adapt(run.model, size=half, minutes=float(minutes))
    print(vitpe.evaluate([run.model, small], sizes=[half], methods=["timm"]))

    folder = vitpe.export(small, f"small{half}")
    stock = timm.create_model(f"local-dir:{folder}", pretrained=True)
    print(timm.data.resolve_model_data_config(stock))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Compare a sweep's speed, decoding and scoring included, with bare forward passes on tensors made in advance.

    python scripts/benchmark_sweep.py google/vit-base-patch16-224 --data imagenet-val --images 48

Both run at half, three quarters and all of the native size. Neither is timed while it loads the model.
"""

import argparse
import time

import torch

import vitpe
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits
from vitpe.data.readers.dataset import read_dataset
from vitpe.evaluation.evaluate import score_models
from vitpe.models.vit import ViT
from vitpe.sizes import Size, scaled_sizes
from vitpe.utils.hardware import Hardware, choose_hardware

SIZE_FACTORS = (0.5, 0.75, 1.0)
CPU_BATCH_SIZE = 16
GPU_BATCH_SIZE = 128
NUM_WARMUP_IMAGES = 2


def main() -> None:
    """Time both, and print their ratio."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--data", required=True)
    parser.add_argument("--images", type=int, default=48)
    options = parser.parse_args()

    hardware = choose_hardware()
    model = vitpe.load(options.source).to(hardware.device)
    sizes = scaled_sizes(model.size, model.patch, SIZE_FACTORS)
    config = DataConfig(dataset=options.data, limit_val=options.images)
    splits = choose_splits(read_dataset(config), config, need_both=False)

    timm_seconds = sum(time_timm_forward(model, size, options.images, hardware) for size in sizes)

    # `vitpe.evaluate` would add the listing of the dataset to the time.
    start_time = time.perf_counter()
    score_models({options.source: model}, splits, config, hardware, sizes, methods=[model.spec.method])
    sweep_seconds = time.perf_counter() - start_time
    print(
        f"{hardware}: stock timm {timm_seconds:.1f} s, the sweep {sweep_seconds:.1f} s, "
        f"which is {timm_seconds / sweep_seconds:.0%} of its speed."
    )


def time_timm_forward(model: ViT, size: Size, num_images: int, hardware: Hardware) -> float:
    """Return the seconds that the model takes in stock timm, at `size`, on `num_images` random images."""
    timm_model = vitpe.to_timm(model, size, method="timm")
    images = torch.randn(num_images, 3, *size, device=hardware.device)
    batch_size = CPU_BATCH_SIZE if hardware.device.type == "cpu" else GPU_BATCH_SIZE
    with torch.no_grad(), hardware.autocast():
        timm_model(images[:NUM_WARMUP_IMAGES])
        hardware.synchronize()
        start_time = time.perf_counter()
        for batch in images.split(batch_size):
            timm_model(batch)
        hardware.synchronize()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    main()

"""Compare a sweep's speed, decoding and scoring included, with bare forward passes on tensors made in advance.

python scripts/benchmark_sweep.py google/vit-base-patch16-224 --data imagenet-val --images 48
"""

import argparse
import time

import torch

import vitpe
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits
from vitpe.data.readers.dataset import read_dataset
from vitpe.evaluation.evaluate import score_models
from vitpe.sizes import scaled_sizes
from vitpe.utils.hardware import choose_hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--data", required=True)
    parser.add_argument("--images", type=int, default=48)
    options = parser.parse_args()
    hardware, config = choose_hardware(), DataConfig(dataset=options.data, limit_val=options.images)
    model = vitpe.load(options.source).to(hardware.device)
    sizes = scaled_sizes(model.spec.size, model.patch, (0.5, 0.75, 1.0))
    splits = choose_splits(read_dataset(config), config, need_both=False)

    bare = 0.0
    for size in sizes:
        stock = vitpe.to_timm(model, size, "timm")
        images = torch.randn(options.images, 3, *size, device=hardware.device)
        with torch.no_grad(), hardware.autocast():
            stock(images[:2])
            hardware.synchronize()
            started = time.perf_counter()
            for batch in images.split(16 if hardware.device.type == "cpu" else 128):
                stock(batch)
            hardware.synchronize()
        bare += time.perf_counter() - started

    started = time.perf_counter()
    score_models({options.source: model}, splits, config, hardware, sizes, [model.spec.method])
    swept = time.perf_counter() - started
    print(f"{hardware}: stock timm {bare:.1f} s, the sweep {swept:.1f} s, which is {bare / swept:.0%} of its speed.")


if __name__ == "__main__":
    main()

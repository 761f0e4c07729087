"""Cut the built-in sample from Fashion-MNIST: the first 500 training and 100 test images of each class.

apt-get install dataset-fashion-mnist
python scripts/cut_fashion_sample.py /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import FashionMNIST

TARGET = Path(__file__).parents[1] / "vitpe/data/fashion_sample/images.npz"


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the four *-ubyte.gz files")
    folder = parser.parse_args().folder
    arrays: dict[str, Any] = {"classes": np.array(FashionMNIST.classes)}
    for split, stem, per_class in (("train", "train", 500), ("test", "t10k", 100)):
        images = read_idx(folder / f"{stem}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(folder / f"{stem}-labels-idx1-ubyte.gz", 8)
        kept = np.sort(np.concatenate([np.flatnonzero(labels == label)[:per_class] for label in range(10)]))
        arrays |= {f"{split}_images": images[kept], f"{split}_labels": labels[kept]}
    np.savez_compressed(TARGET, **arrays)
    print(f"Wrote {TARGET}: {TARGET.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()

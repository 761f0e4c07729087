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

SAMPLE_FILE = Path(__file__).parents[1] / "vitpe/data/fashion_sample/images.npz"
IMAGE_SIZE = 28


def main() -> None:
    """Write the sample into the package."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds the four *-ubyte.gz files")
    folder = parser.parse_args().folder

    arrays: dict[str, Any] = {"classes": np.array(FashionMNIST.classes)}
    arrays["train_images"], arrays["train_labels"] = read_first_images(folder, prefix="train", per_class=500)
    arrays["test_images"], arrays["test_labels"] = read_first_images(folder, prefix="t10k", per_class=100)
    np.savez_compressed(SAMPLE_FILE, **arrays)
    print(f"Wrote {SAMPLE_FILE}: {SAMPLE_FILE.stat().st_size:,} bytes")


def read_first_images(folder: Path, prefix: str, per_class: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first images of each class, and their labels, in the order of the split whose files have `prefix`."""
    pixels = read_idx(folder / f"{prefix}-images-idx3-ubyte.gz", header_bytes=16)
    images = pixels.reshape(-1, IMAGE_SIZE, IMAGE_SIZE)
    labels = read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz", header_bytes=8)
    indices_by_class = [np.flatnonzero(labels == label)[:per_class] for label in range(len(FashionMNIST.classes))]
    indices = np.sort(np.concatenate(indices_by_class))
    return images[indices], labels[indices]


def read_idx(path: Path, header_bytes: int) -> np.ndarray:
    """Read the values of a gzipped IDX file as a flat uint8 array."""
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


if __name__ == "__main__":
    main()

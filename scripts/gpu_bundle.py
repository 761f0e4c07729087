"""Make what scripts/gpu_check needs beside a checkout: wheels and CIFAR-10, in 64 MiB with the checkout itself.

    python scripts/gpu_bundle.py --data cifar10 --python 3.12 --torchvision 0.26.0

--data is CIFAR-10, by name or as a folder. The wheels are those that a Linux machine with only torch and Lightning
lacks, in the versions that are installed here. The images get the room that is left, as JPEG at the best quality that
fits, so name the packages that the machine is known to have with --has.
"""

import argparse
import io
import json
import platform
import shutil
import subprocess
import sys
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
from filelock import FileLock
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from PIL import Image

ROOT = Path(__file__).resolve().parents[1]
MIB = 2**20
# The limit for the bundle and the checkout together.
MAX_TOTAL_BYTES = 64 * MIB
# Spare room for whatever carries the files, and for edits to the checkout.
MARGIN_BYTES = MIB

TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis")
# These two leave the images 10 MiB more. One only speeds up downloads, and the other has a small wheel in pure Python.
SKIPPED_PACKAGES = {"hf-xet"}
PURE_PYTHON_PACKAGES = {"fonttools"}

# It records the JPEG quality, the error and the number of images on each sheet.
INDEX_FILE = "cifar10.json"
NUM_CLASSES = 10
IMAGE_SIZE = 32
# The images of a sheet lie on JPEG's own blocks, so no image bleeds into the next.
IMAGES_PER_ROW = 50
JPEG_QUALITIES = range(30, 101)


def main() -> None:
    """Download the wheels, and fill the remaining room with the images."""
    options = parse_args()
    images_by_folder = read_cifar10(options.data)
    download_wheels(options.out / "wheels", options.python, options.torchvision, options.has)
    wheel_bytes = folder_bytes(options.out / "wheels")
    image_budget = MAX_TOTAL_BYTES - MARGIN_BYTES - checkout_bytes() - wheel_bytes
    pack_images(images_by_folder, options.out, image_budget)
    total_bytes = folder_bytes(options.out)
    print(f"{options.out} takes {total_bytes / MIB:.1f} MiB, of which {wheel_bytes / MIB:.1f} are wheels.")
    print(f"It holds {describe_images(options.out)}.")


def parse_args() -> argparse.Namespace:
    """Parse the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu_bundle")
    parser.add_argument("--python", default=platform.python_version(), help="the machine's version")
    parser.add_argument(
        "--torchvision", default=metadata.version("torchvision"), help="the one for the machine's torch"
    )
    parser.add_argument("--has", nargs="+", default=[], help="packages that the machine has, with what they need")
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists. Remove it, or give another --out.")
    return options


def folder_bytes(folder: Path) -> int:
    """Return the size of all the files under a folder."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def checkout_bytes() -> int:
    """Return the size of the checkout's files that git does not ignore."""
    listing = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    paths = [ROOT / name for name in listing.split("\0")]
    return sum(path.stat().st_size for path in paths if path.is_file())


def download_wheels(folder: Path, python_version: str, torchvision_version: str, installed: list[str]) -> None:
    """Download the wheels that the GPU's machine lacks, in the versions that are installed here.

    Args:
        folder: Where to put them.
        python_version: That machine's version of Python.
        torchvision_version: The version that suits that machine's torch.
        installed: The packages that it has beside torch and Lightning.
    """
    not_needed = with_dependencies(["torch", "lightning", *installed]) | SKIPPED_PACKAGES | {"vitpe"}
    needed = with_dependencies(["vitpe", *TEST_TOOLS]) - not_needed
    versions = {name: metadata.version(name) for name in needed}
    if "torchvision" in versions:
        versions["torchvision"] = torchvision_version

    def download(names: set[str], platforms: list[str]) -> None:
        if not names:
            return
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        command += [f"--python-version={python_version}", f"--dest={folder}"]
        command += [f"--platform={name}" for name in platforms]
        command += [f"{name}=={versions[name]}" for name in names]
        subprocess.run(command, check=True)

    linux_tags = ["manylinux2014", *(f"manylinux_2_{glibc_minor}" for glibc_minor in range(17, 29))]
    download(needed - PURE_PYTHON_PACKAGES, [f"{tag}_{platform.machine()}" for tag in linux_tags])
    download(needed & PURE_PYTHON_PACKAGES, ["any"])


def with_dependencies(names: list[str]) -> set[str]:
    """Return the canonical names of these installed packages, and of all that they depend on at any depth."""
    pending = [Requirement(name) for name in names]
    visited = set()
    while pending:
        requirement = pending.pop()
        name = str(canonicalize_name(requirement.name))
        for extra in {"", *requirement.extras}:
            if (name, extra) in visited:
                continue
            visited.add((name, extra))
            for dependency in map(Requirement, metadata.requires(name) or ()):
                if dependency.marker is None or dependency.marker.evaluate({"extra": extra}):
                    pending.append(dependency)
    return {name for name, _ in visited}


def read_cifar10(dataset: str) -> dict[str, np.ndarray]:
    """Read CIFAR-10 as a uint8 array of `[N, 32, 32, 3]` for each folder, such as "train/cat"."""
    from vitpe.data.config import DataConfig
    from vitpe.data.readers.dataset import read_dataset

    splits = read_dataset(DataConfig(dataset=dataset))
    images_by_folder = {}
    for split_name, split in (("train", splits.train), ("test", splits.val)):
        if split is None or len(splits.classes) != NUM_CLASSES or split.images.open(0).size != (IMAGE_SIZE, IMAGE_SIZE):
            sys.exit(f"{dataset} is not CIFAR-10, with a training and a test split.")
        for label, class_name in enumerate(splits.classes):
            indices = np.flatnonzero(split.labels == label).tolist()
            images = [np.asarray(split.images.open(index)) for index in indices]
            images_by_folder[f"{split_name}/{class_name}"] = np.stack(images)
    return images_by_folder


def pack_images(images_by_folder: dict[str, np.ndarray], bundle: Path, max_bytes: int) -> None:
    """Write each folder's images as one JPEG sheet, at the best quality that fits, and write the index.

    Args:
        images_by_folder: The images of each `split/class`, as `read_cifar10` returns them.
        bundle: The folder to write to.
        max_bytes: The limit for all the sheets together.
    """

    def bytes_at(quality: int) -> int:
        return sum(len(encode_sheet(images, quality)) for images in images_by_folder.values())

    num_that_fit = bisect_right(JPEG_QUALITIES, max_bytes, key=bytes_at)
    if num_that_fit == 0:
        sys.exit("The wheels leave no room for the images. Name packages that the machine has, with --has.")
    quality = JPEG_QUALITIES[num_that_fit - 1]

    squared_error = 0.0
    for name, images in images_by_folder.items():
        sheet = encode_sheet(images, quality)
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        (bundle / f"{name}.jpg").write_bytes(sheet)
        squared_error += np.square(decode_sheet(sheet, len(images)) - images.astype(np.float32)).sum(dtype=float)
    num_values = sum(images.size for images in images_by_folder.values())
    rms_error = (squared_error / num_values) ** 0.5
    counts = {name: len(images) for name, images in images_by_folder.items()}
    (bundle / INDEX_FILE).write_text(json.dumps({"quality": quality, "error": rms_error, "counts": counts}))


def unpack_images(bundle: Path, folder: Path, max_per_class: int | None = None) -> None:
    """Write a bundle's images as class folders of PNG files, unless the folder already has this bundle's.

    Args:
        bundle: The bundle.
        folder: The folder to write. Several processes may ask for it at once.
        max_per_class: Write at most this many images of each class and split.
    """

    def write_class(name: str, num_images: int) -> None:
        (folder / name).mkdir(parents=True)
        images = decode_sheet((bundle / f"{name}.jpg").read_bytes(), num_images)
        for number, pixels in enumerate(images[:max_per_class]):
            Image.fromarray(pixels).save(folder / name / f"{number}.png", compress_level=0)

    with FileLock(folder.with_suffix(".lock")):
        index = (bundle / INDEX_FILE).read_text()
        # A copy of the index, written last, marks a complete folder.
        marker = folder.with_suffix(".json")
        if folder.exists() and marker.exists() and marker.read_text() == index:
            return
        marker.unlink(missing_ok=True)
        shutil.rmtree(folder, ignore_errors=True)
        counts = json.loads(index)["counts"]
        with ThreadPoolExecutor(max_workers=4) as pool:
            list(pool.map(write_class, counts.keys(), counts.values()))
        marker.write_text(index)


def describe_images(bundle: Path) -> str:
    """Return a phrase that says how much a bundle's images differ from CIFAR-10's."""
    index = json.loads((bundle / INDEX_FILE).read_text())
    return f"CIFAR-10 re-encoded as JPEG of quality {index['quality']} (RMS error {index['error']:.1f} of 255)"


def encode_sheet(images: np.ndarray, quality: int) -> bytes:
    """Tile `[N, 32, 32, 3]` images into one JPEG, which spares each of them a header as large as itself."""
    num_blanks = -len(images) % IMAGES_PER_ROW
    tiles = np.pad(images, [(0, num_blanks), (0, 0), (0, 0), (0, 0)])
    rows = tiles.reshape(-1, IMAGES_PER_ROW, IMAGE_SIZE, IMAGE_SIZE, 3)
    sheet = rows.swapaxes(1, 2).reshape(-1, IMAGES_PER_ROW * IMAGE_SIZE, 3)
    file = io.BytesIO()
    Image.fromarray(sheet).save(file, "JPEG", quality=quality, subsampling=0, optimize=True)
    return file.getvalue()


def decode_sheet(sheet: bytes, num_images: int) -> np.ndarray:
    """Cut a sheet from `encode_sheet` back into `[num_images, 32, 32, 3]`."""
    pixels = np.asarray(Image.open(io.BytesIO(sheet)))
    rows = pixels.reshape(-1, IMAGE_SIZE, IMAGES_PER_ROW, IMAGE_SIZE, 3).swapaxes(1, 2)
    return rows.reshape(-1, IMAGE_SIZE, IMAGE_SIZE, 3)[:num_images]


if __name__ == "__main__":
    main()

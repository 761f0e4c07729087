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
ROOM = 64 * 2**20
# For whatever carries the files, and for edits to the checkout.
MARGIN = 2**20
TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis")
# These two leave the images 10 MiB more: one only speeds up downloads, and one has a small wheel in pure Python.
UNUSED, PURE = {"hf-xet"}, {"fonttools"}
SIDE = 32
# Tiles lie on JPEG's own blocks, so no image bleeds into the next.
TILES_PER_ROW = 50
QUALITIES = range(30, 101)


def with_dependencies(names: list[str]) -> set[str]:
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        requirement = waiting.pop()
        name = str(canonicalize_name(requirement.name))
        for extra in {"", *requirement.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, metadata.requires(name) or ())
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def download_wheels(folder: Path, python: str, torchvision: str, has: list[str]) -> None:
    present = with_dependencies(["torch", "lightning", *has]) | {"vitpe", *UNUSED}
    versions = {name: metadata.version(name) for name in with_dependencies(["vitpe", *TEST_TOOLS]) - present}
    if "torchvision" in versions:
        versions["torchvision"] = torchvision
    tags = ("manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))
    platforms = [f"--platform={tag}_{platform.machine()}" for tag in tags]
    flags = ["--quiet", "--no-deps", "--only-binary=:all:", f"--python-version={python}", f"--dest={folder}"]
    for names, wanted in ((versions.keys() - PURE, platforms), (versions.keys() & PURE, ["--platform=any"])):
        if pins := [f"{name}=={versions[name]}" for name in names]:
            subprocess.run([sys.executable, "-m", "pip", "download", *flags, *wanted, *pins], check=True)


def encode(images: np.ndarray, quality: int) -> bytes:
    """`[N, 32, 32, 3]` as one sheet, which spares each image a header as large as itself."""
    tiles = np.pad(images, [(0, -len(images) % TILES_PER_ROW), (0, 0), (0, 0), (0, 0)])
    sheet = tiles.reshape(-1, TILES_PER_ROW, SIDE, SIDE, 3).swapaxes(1, 2).reshape(-1, TILES_PER_ROW * SIDE, 3)
    file = io.BytesIO()
    Image.fromarray(sheet).save(file, "JPEG", quality=quality, subsampling=0, optimize=True)
    return file.getvalue()


def decode(sheet: bytes, count: int) -> np.ndarray:
    pixels = np.asarray(Image.open(io.BytesIO(sheet))).reshape(-1, SIDE, TILES_PER_ROW, SIDE, 3)
    return pixels.swapaxes(1, 2).reshape(-1, SIDE, SIDE, 3)[:count]


def pack_images(groups: dict[str, np.ndarray], bundle: Path, room: int) -> None:
    """`groups` holds the images of each `split/class`."""

    def size_at(quality: int) -> int:
        return sum(len(encode(images, quality)) for images in groups.values())

    if not (fitting := bisect_right(QUALITIES, room, key=size_at)):
        sys.exit("The wheels leave no room for the images. Name packages that the machine has, with --has.")
    quality, squares = QUALITIES[fitting - 1], 0.0
    for name, images in groups.items():
        (bundle / name).parent.mkdir(parents=True, exist_ok=True)
        (bundle / f"{name}.jpg").write_bytes(sheet := encode(images, quality))
        squares += np.square(decode(sheet, len(images)) - images.astype(np.float32)).sum(dtype=float)
    error = (squares / sum(images.size for images in groups.values())) ** 0.5
    counts = {name: len(images) for name, images in groups.items()}
    (bundle / "cifar10.json").write_text(json.dumps({"quality": quality, "error": error, "counts": counts}))


def describe_images(bundle: Path) -> str:
    index = json.loads((bundle / "cifar10.json").read_text())
    return f"CIFAR-10 re-encoded as JPEG of quality {index['quality']} (RMS error {index['error']:.1f} of 255)"


def unpack_images(bundle: Path, folder: Path, most: int | None = None) -> None:
    """As class folders, with at most `most` images in each. A folder that is there already is kept if it matches."""
    with FileLock(folder.with_suffix(".lock")):
        _unpack_images(bundle, folder, most)


def _unpack_images(bundle: Path, folder: Path, most: int | None) -> None:
    index = (bundle / "cifar10.json").read_text()
    stamp = folder.with_suffix(".json")
    if folder.exists() and stamp.exists() and stamp.read_text() == index:
        return
    stamp.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)

    def write(name: str, count: int) -> None:
        (folder / name).mkdir(parents=True)
        for number, pixels in enumerate(decode((bundle / f"{name}.jpg").read_bytes(), count)[:most]):
            Image.fromarray(pixels).save(folder / name / f"{number}.png", compress_level=0)

    counts = json.loads(index)["counts"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, counts, counts.values()))
    stamp.write_text(index)


def read_groups(dataset: str) -> dict[str, np.ndarray]:
    from vitpe.data.config import DataConfig
    from vitpe.data.readers.dataset import read_dataset

    splits = read_dataset(DataConfig(dataset=dataset))
    groups: dict[str, np.ndarray] = {}
    for name, split in (("train", splits.train), ("test", splits.val)):
        if split is None or len(splits.classes) != 10 or split.images.open(0).size != (SIDE, SIDE):
            sys.exit(f"{dataset} is not CIFAR-10, with a training and a test split.")
        for label, word in enumerate(splits.classes):
            places = np.flatnonzero(split.labels == label).tolist()
            groups[f"{name}/{word}"] = np.stack([np.asarray(split.images.open(place)) for place in places])
    return groups


def main() -> None:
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

    groups = read_groups(options.data)
    download_wheels(options.out / "wheels", options.python, options.torchvision, options.has)
    listed = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    checkout = sum(path.stat().st_size for name in listed.split("\0") if (path := ROOT / name).is_file())
    wheels = sum(path.stat().st_size for path in options.out.glob("wheels/*"))
    pack_images(groups, options.out, ROOM - MARGIN - checkout - wheels)
    total = sum(path.stat().st_size for path in options.out.rglob("*") if path.is_file())
    print(f"{options.out} takes {total / 2**20:.1f} MiB, of which {wheels / 2**20:.1f} are wheels.")
    print(f"It holds {describe_images(options.out)}.")


if __name__ == "__main__":
    main()

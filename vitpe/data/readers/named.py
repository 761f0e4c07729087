"""Find or download the datasets that go by a name, and read those that are stored as arrays."""

import gzip
import logging
import re
import shutil
import socket
import tarfile
import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100
from torchvision.datasets.utils import download_url

from vitpe.data.split import DatasetSplits, Split
from vitpe.data.storage import ImageArray
from vitpe.errors import UserError, first_line

logger = logging.getLogger(__name__)

CONNECTION_TIMEOUT_SECONDS = 8
_FASTAI_URL = "https://s3.amazonaws.com/fast-ai-imageclas"
_FASHION_SAMPLE_FOLDER = Path(__file__).parents[1] / "fashion_sample"
_DAMAGED_ARCHIVE_ERRORS = (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error)
_CIFAR10_CLASSES = {"airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"}
_WORDNET_ID = re.compile(r"n\d{8}")


@dataclass(frozen=True)
class Download:
    """The archive of a named dataset.

    Attributes:
        url: The address of a gzipped tar file.
        folder: The folder that it unpacks to.
        md5: Its checksum, if that is known.
        cifar_class: The torchvision class that reads it, if it is not a folder of images.
    """

    url: str
    folder: str
    md5: str | None = None
    cifar_class: Any = None


DOWNLOADS = {
    "cifar10": Download(CIFAR10.url, CIFAR10.base_folder, md5=CIFAR10.tgz_md5, cifar_class=CIFAR10),
    "cifar100": Download(CIFAR100.url, CIFAR100.base_folder, md5=CIFAR100.tgz_md5, cifar_class=CIFAR100),
    "imagenette": Download(
        f"{_FASTAI_URL}/imagenette2-320.tgz", "imagenette2-320", md5="3df6f0d01a2c9592104656642f5e78a3"
    ),
    "imagewoof": Download(f"{_FASTAI_URL}/imagewoof2-320.tgz", "imagewoof2-320"),
}
DATASET_NAMES = ("fashion_sample", *DOWNLOADS)


def find_or_download(name: str, root: Path) -> Path:
    """Return the folder of a named dataset. It is downloaded into `root` unless there is a copy already."""
    if name == "fashion_sample":
        return _FASHION_SAMPLE_FOLDER
    download = DOWNLOADS[name]
    # torchvision's examples download to ./data, so many users have a copy there.
    for parent in (root, Path("data").absolute(), Path.cwd()):
        if (parent / download.folder).is_dir():
            return parent / download.folder
    return _download_and_extract(name, download, root)


def is_unpacked_in(name: str, folder: Path) -> bool:
    """Return whether a folder holds that CIFAR set and no other, as torchvision's `root` does."""
    inside = [other for other, download in DOWNLOADS.items() if (folder / download.folder).is_dir()]
    return inside == [name] and DOWNLOADS[name].cifar_class is not None


def read_arrays(path: Path) -> DatasetSplits | None:
    """Read the built-in sample, or torchvision's CIFAR folder at or just below `path`. Return None for other data."""
    if not path.is_dir():
        return None
    if path == _FASHION_SAMPLE_FOLDER:
        return _read_fashion_sample()
    cifar_downloads = [download for download in DOWNLOADS.values() if download.cifar_class]
    for download in cifar_downloads:
        if download.folder == path.name:
            return _read_cifar(download.cifar_class, path.parent)
    inside = [download for download in cifar_downloads if (path / download.folder).is_dir()]
    if len(inside) > 1:
        raise UserError(f"{path} holds both CIFAR sets. Use --data.dataset cifar10 or cifar100 with --data.root.")
    return _read_cifar(inside[0].cifar_class, path) if inside else None


def are_flip_invariant(classes: Sequence[str]) -> bool:
    """Return whether these are the classes of CIFAR-10 or of ImageNet, none of which a left-right flip changes."""
    if set(classes) == _CIFAR10_CLASSES:
        return True
    return bool(classes) and all(_WORDNET_ID.fullmatch(name) for name in classes)


def _read_fashion_sample() -> DatasetSplits:
    splits = {}
    with np.load(_FASHION_SAMPLE_FOLDER / "images.npz") as arrays:
        for name in ("train", "test"):
            rgb_pixels = arrays[f"{name}_images"][..., None].repeat(3, axis=-1)
            splits[name] = Split(name, ImageArray(rgb_pixels), arrays[f"{name}_labels"].astype(np.int64))
        classes = tuple(arrays["classes"].tolist())
    return DatasetSplits(splits["train"], splits["test"], classes, allows_flip=True)


def _read_cifar(cifar_class: Any, root: Path) -> DatasetSplits:
    try:
        train = cifar_class(root, train=True)
        test = cifar_class(root, train=False)
    except RuntimeError as error:
        raise UserError(
            f"{root / cifar_class.base_folder} is incomplete or damaged. Remove it, and it will be downloaded again."
        ) from error
    return DatasetSplits(
        train=Split("train", ImageArray(train.data), np.array(train.targets)),
        val=Split("test", ImageArray(test.data), np.array(test.targets)),
        classes=tuple(train.classes),
        allows_flip=True,
    )


def _download_and_extract(name: str, download: Download, root: Path) -> Path:
    """Extract the archive into `root`, downloading it unless it is there. Nothing gets its name until it is whole."""
    archive = root / download.url.rpartition("/")[2]
    needs_download = not archive.is_file()
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as scratch:
            if needs_download:
                logger.info(f"Downloading {name} from {download.url}\nWith no network, put that file in {root}")
                partial_archive = Path(scratch, archive.name)
                _download(download, partial_archive)
                # It leaves the scratch folder at once, so that a failure to extract it costs no second download.
                partial_archive.rename(archive)
            _extract(archive, Path(scratch).resolve())
            folder = Path(scratch, download.folder).rename(root / download.folder)
    except (OSError, RuntimeError, HTTPException, *_DAMAGED_ARCHIVE_ERRORS) as error:
        origin = archive if archive.is_file() else download.url
        if needs_download and isinstance(error, _DAMAGED_ARCHIVE_ERRORS):
            archive.unlink(missing_ok=True)
        raise UserError(
            f"Could not get {name} from {origin}: {first_line(error)}\n"
            f"With a whole copy of {archive.name}, put it in {root}\n"
            "With a local copy, unpacked or as class folders, add:  --data.dataset /path/to/the/copy\n"
            "For the built-in sample, which needs no network, add:  --data.dataset fashion_sample"
        ) from error
    if needs_download:
        archive.unlink()
    return folder


def _download(download: Download, target: Path) -> None:
    """Download with torchvision, which takes no timeout but the process's default."""
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(CONNECTION_TIMEOUT_SECONDS)
    try:
        download_url(download.url, target.parent, target.name, download.md5)
    finally:
        socket.setdefaulttimeout(previous_timeout)


def _extract(archive: Path, folder: Path) -> None:
    """Extract only plain files, and only into `folder`. tarfile's filter for that is missing before Python 3.11.4."""
    with tarfile.open(archive, "r:gz") as members:
        for member in members:
            target = (folder / member.name).resolve()
            if not (member.isfile() and target.is_relative_to(folder)):
                continue
            content = members.extractfile(member)
            assert content is not None
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                shutil.copyfileobj(content, file)

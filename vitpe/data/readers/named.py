"""The data sets that go by a name."""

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

from vitpe.data.images.arrays import ImageArray
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError, first_line

logger = logging.getLogger(__name__)

CONNECTION_TIMEOUT_SECONDS = 8
_FASTAI = "https://s3.amazonaws.com/fast-ai-imageclas"
_FASHION_SAMPLE = Path(__file__).parents[1] / "fashion_sample"
_DAMAGE = (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error)


@dataclass(frozen=True)
class Download:
    url: str
    folder: str
    md5: str | None = None
    cifar: Any = None


DOWNLOADS = {
    "cifar10": Download(CIFAR10.url, CIFAR10.base_folder, CIFAR10.tgz_md5, CIFAR10),
    "cifar100": Download(CIFAR100.url, CIFAR100.base_folder, CIFAR100.tgz_md5, CIFAR100),
    "imagenette": Download(f"{_FASTAI}/imagenette2-320.tgz", "imagenette2-320", "3df6f0d01a2c9592104656642f5e78a3"),
    "imagewoof": Download(f"{_FASTAI}/imagewoof2-320.tgz", "imagewoof2-320"),
}
NAMES = ("fashion_sample", *DOWNLOADS)
_CIFAR10_CLASSES = {"airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"}
_WORDNET_ID = re.compile(r"n\d{8}")


def are_known_to_allow_flips(classes: Sequence[str]) -> bool:
    """Return whether these are the classes of CIFAR-10 or of ImageNet, none of which a left-right flip changes."""
    if set(classes) == _CIFAR10_CLASSES:
        return True
    return bool(classes) and all(_WORDNET_ID.fullmatch(name) for name in classes)


def find_named(name: str, root: Path) -> Path:
    if name == "fashion_sample":
        return _FASHION_SAMPLE
    download = DOWNLOADS[name]
    # torchvision's examples download to ./data, so many users have a copy there.
    copies = (place / download.folder for place in (root, Path("data").absolute(), Path.cwd()))
    return next((copy for copy in copies if copy.is_dir()), None) or _fetch(name, download, root)


def read_packed(folder: Path) -> DatasetSplits | None:
    """The built-in sample, or one of torchvision's CIFAR folders. None for any other folder."""
    if folder == _FASHION_SAMPLE:
        return _read_fashion_sample()
    for download in DOWNLOADS.values():
        if download.cifar and download.folder == folder.name:
            return _read_cifar(download.cifar, folder.parent)
    inside = [item for item in DOWNLOADS.values() if item.cifar and (folder / item.folder).is_dir()]
    if len(inside) > 1:
        raise UserError(f"{folder} holds both CIFAR sets. Use --data.dataset cifar10 or cifar100 with --data.root.")
    return _read_cifar(inside[0].cifar, folder) if inside else None


def _read_fashion_sample() -> DatasetSplits:
    with np.load(_FASHION_SAMPLE / "images.npz") as stored:
        train, test = (
            Split(
                name,
                ImageArray(stored[f"{name}_images"][..., None].repeat(3, -1)),
                stored[f"{name}_labels"].astype(np.int64),
            )
            for name in ("train", "test")
        )
        return DatasetSplits(train, test, tuple(stored["classes"].tolist()), allows_flip=True)


def _read_cifar(reader: Any, root: Path) -> DatasetSplits:
    try:
        train, test = reader(root, train=True), reader(root, train=False)
    except RuntimeError as error:
        raise UserError(
            f"{root / reader.base_folder} is incomplete or damaged. Remove it, and it will be downloaded again."
        ) from error
    splits = (
        Split(name, ImageArray(part.data), np.array(part.targets)) for name, part in (("train", train), ("test", test))
    )
    return DatasetSplits(next(splits), next(splits), tuple(train.classes), allows_flip=True)


def _fetch(name: str, download: Download, root: Path) -> Path:
    """Unpack the archive, downloading it unless it is in `root`. Nothing gets its final name until it is whole."""
    archive = root / download.url.rpartition("/")[2]
    downloading = not archive.is_file()
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as scratch:
            if downloading:
                logger.info(f"Downloading {name} from {download.url}\nWith no network, put that file in {root}")
                # Moved out of the scratch folder at once, so that a failure to unpack it costs no second download.
                _download(download, Path(scratch, archive.name)).rename(archive)
            _unpack(archive, Path(scratch).resolve())
            folder = Path(scratch, download.folder).rename(root / download.folder)
    except (OSError, RuntimeError, HTTPException, *_DAMAGE) as error:
        origin = archive if archive.is_file() else download.url
        if downloading and isinstance(error, _DAMAGE):
            archive.unlink(missing_ok=True)
        raise UserError(
            f"Could not get {name} from {origin}: {first_line(error)}\n"
            f"With a whole copy of {archive.name}, put it in {root}\n"
            "With a local copy, unpacked or as class folders, add:  --data.dataset /path/to/the/copy\n"
            "For the built-in sample, which needs no network, add:  --data.dataset fashion_sample"
        ) from error
    if downloading:
        archive.unlink()
    return folder


def _download(download: Download, target: Path) -> Path:
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(CONNECTION_TIMEOUT_SECONDS)
    try:
        download_url(download.url, target.parent, target.name, download.md5)
    finally:
        socket.setdefaulttimeout(usual_timeout)
    return target


def _unpack(archive: Path, folder: Path) -> None:
    """Only plain files, and only into `folder`. tarfile's own filter for that is missing before Python 3.11.4."""
    with tarfile.open(archive, "r:gz") as members:
        for member in members:
            target = (folder / member.name).resolve()
            if member.isfile() and target.is_relative_to(folder) and (content := members.extractfile(member)):
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as file:
                    shutil.copyfileobj(content, file)

"""The data sets that go by a name."""

import shutil
import socket
import tarfile
import tempfile
import zlib
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100
from torchvision.datasets.utils import download_url

from vitpe.console import note
from vitpe.data.folders import read_folder
from vitpe.data.split import Catalogue, Split
from vitpe.errors import UserError, first_line

CONNECTION_TIMEOUT_SECONDS = 8
_FASTAI = "https://s3.amazonaws.com/fast-ai-imageclas"


@dataclass(frozen=True)
class Download:
    url: str
    folder: str
    md5: str | None = None
    cifar: Any = None


DOWNLOADS = {
    "cifar10": Download(CIFAR10.url, CIFAR10.base_folder, CIFAR10.tgz_md5, CIFAR10),
    "cifar100": Download(CIFAR100.url, CIFAR100.base_folder, CIFAR100.tgz_md5, CIFAR100),
    "imagenette": Download(f"{_FASTAI}/imagenette2-320.tgz", "imagenette2-320"),
    "imagewoof": Download(f"{_FASTAI}/imagewoof2-320.tgz", "imagewoof2-320"),
}
NAMES = ("fashion_sample", *DOWNLOADS)


def read_named(name: str, root: Path) -> Catalogue:
    if name == "fashion_sample":
        return _read_fashion_sample()
    download = DOWNLOADS[name]
    # torchvision's examples download to ./data, so many users have a copy there.
    copies = (place / download.folder for place in (root, Path("data").absolute(), Path.cwd()))
    return read_path(next((copy for copy in copies if copy.is_dir()), None) or _fetch(name, download, root))


def read_path(folder: Path) -> Catalogue:
    """A folder of images, or one of torchvision's CIFAR folders."""
    for download in DOWNLOADS.values():
        if download.cifar and download.folder == folder.name:
            return _read_cifar(download.cifar, folder.parent)
    inside = [item for item in DOWNLOADS.values() if item.cifar and (folder / item.folder).is_dir()]
    if len(inside) > 1:
        raise UserError(f"{folder} holds both CIFAR sets. Use --data.dataset cifar10 or cifar100 with --data.root.")
    return _read_cifar(inside[0].cifar, folder) if inside else read_folder(folder)


def _read_fashion_sample() -> Catalogue:
    with np.load(Path(__file__).with_name("fashion_sample") / "images.npz") as stored:
        train, test = (
            Split(name, stored[f"{name}_images"][..., None].repeat(3, -1), stored[f"{name}_labels"].astype(np.int64))
            for name in ("train", "test")
        )
        return Catalogue(train, test, tuple(stored["classes"].tolist()))


def _read_cifar(reader: Any, root: Path) -> Catalogue:
    try:
        train, test = reader(root, train=True), reader(root, train=False)
    except RuntimeError as error:
        raise UserError(
            f"{root / reader.base_folder} is incomplete or damaged. Remove it, and it will be downloaded again."
        ) from error
    splits = (Split(name, part.data, np.array(part.targets)) for name, part in (("train", train), ("test", test)))
    return Catalogue(next(splits), next(splits), tuple(train.classes))


def _fetch(name: str, download: Download, root: Path) -> Path:
    """Unpack the archive, downloading it unless it is in `root`. Nothing gets its final name until it is whole."""
    archive = root / download.url.rpartition("/")[2]
    usual_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(CONNECTION_TIMEOUT_SECONDS)
    try:
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".partial-") as scratch:
            if not archive.is_file():
                note(f"Downloading {name} from {download.url} to {root}")
                download_url(download.url, scratch, archive.name, download.md5)
                archive = Path(scratch, archive.name)
            shutil.unpack_archive(archive, scratch, "gztar", filter="data")
            return Path(scratch, download.folder).rename(root / download.folder)
    except (OSError, RuntimeError, EOFError, HTTPException, tarfile.TarError, zlib.error) as error:
        raise UserError(
            f"Could not get {name} from {archive if archive.is_file() else download.url}: {first_line(error)}\n"
            "With a local copy, unpacked or as class folders, add:  --data.dataset /path/to/the/copy\n"
            "For the built-in sample, which needs no network, add:  --data.dataset fashion_sample"
        ) from error
    finally:
        socket.setdefaulttimeout(usual_timeout)

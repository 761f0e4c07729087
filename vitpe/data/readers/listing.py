"""Listing folders of images, without the litter that operating systems and notebooks leave in them."""

import os
from collections.abc import Collection
from pathlib import Path

from vitpe.data.images.decode import EXTENSIONS
from vitpe.errors import UserError

_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found")


def list_folder(folder: str | Path) -> tuple[list[str], list[str]]:
    """The sorted names of a folder's subfolders and of its images."""
    folders, images = [], []
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _LITTER:
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                elif entry.name.lower().endswith(EXTENSIONS):
                    images.append(entry.name)
                elif entry.is_symlink() and not Path(entry.path).exists():
                    raise UserError(f"{entry.path} is a link to something that is not there. Mend or remove it.")
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from error
    return sorted(folders), sorted(images)


def list_images(folder: Path, parents: tuple[Path, ...] = (), skipped: Collection[str] = ()) -> list[str]:
    """Every image below a folder, relative to it. Links are followed, except those that loop."""
    real = folder.resolve()
    if real in parents:
        return []
    folders, images = list_folder(folder)
    folders = [name for name in folders if name not in skipped]
    return images + [f"{name}/{path}" for name in folders for path in list_images(folder / name, (*parents, real))]

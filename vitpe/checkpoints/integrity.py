"""Finding damage in a weights file. Neither torch nor safetensors looks for any inside a tensor."""

import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile, ZipInfo, is_zipfile

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from vitpe.checkpoints.file_types import describe_other_format
from vitpe.errors import UserError, first_few
from vitpe.utils.run_folder import LAST, without_last

# In the file's own header, so that a tool that saves other weights over it drops the checksum too.
_CHECKSUM = "vitpe_crc32"


def checked_safetensors(tensors: dict[str, Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    checksum = _checksum(tensors[key] for key in sorted(tensors))
    return save(tensors, {"format": "pt", **(metadata or {}), _CHECKSUM: checksum})


def require_intact(path: Path) -> None:
    """A file that has no checksum passes."""
    try:
        intact = _safetensors_match(path) if path.suffix == ".safetensors" else _archive_matches(path)
    except Exception as error:  # A damaged header can raise nearly anything.
        raise unreadable(path) from error
    if not intact:
        raise damaged(path, "damaged: its content does not match its checksum")


def unreadable(path: Path) -> UserError:
    """Return the error for a file that did not open: by its format's name if it has one, and else as damaged."""
    with suppress(Exception):  # As in `require_intact`.
        if message := describe_other_format(path):
            return UserError(message)
    return damaged(path)


def damaged(path: Path, how: str = "truncated, damaged or not a weights file") -> UserError:
    otherwise = without_last(path.parent) if path.name == LAST else ""
    return UserError(f"{path} is {how}. Copy or download it again. {otherwise}".rstrip())


def require_finite_weights(tensors: Mapping[str, Tensor], origin: object) -> None:
    if bad := [key for key, value in tensors.items() if not value.is_meta and not value.float().isfinite().all()]:
        raise UserError(f"{origin} has weights that are not finite, in {first_few(bad)}. It is damaged, or diverged.")


def _checksum(tensors: Iterable[Tensor]) -> str:
    total = 0
    for tensor in tensors:
        total = zlib.crc32(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data, total)
    return f"{total:08x}"


def _safetensors_match(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        stated = (file.metadata() or {}).get(_CHECKSUM)
        return stated is None or stated == _checksum(map(file.get_tensor, sorted(file.keys())))


def _archive_matches(path: Path) -> bool:
    if not is_zipfile(path):
        return True
    with ZipFile(path) as archive:
        matches = {_entry_matches(archive, entry) for entry in archive.infolist() if entry.file_size}
    # torch can be told to write no checksums, and then none matches.
    return len(matches) == 1


def _entry_matches(archive: ZipFile, entry: ZipInfo) -> bool:
    try:
        with archive.open(entry) as content:
            while content.read(2**22):
                continue
    except BadZipFile:
        return False
    return True

"""Eight bytes by which an image is known, whatever its name and whichever container holds it."""

import hashlib
import os
from typing import IO

from vitpe.utils.image_record import NO_CONTENT

_PIECE = 8_192
# Two compressed pictures differ nearly everywhere, so pieces tell them apart. Uncompressed ones are read whole.
_COMPRESSED = (b"\xff\xd8\xff", b"\x89PNG")


def signature_of(file: IO[bytes], length: int) -> int:
    """Of the next `length` bytes. Checkpoints store it, so it must never change."""
    if not length:
        return NO_CONTENT
    digest = hashlib.sha256(b"%d/" % length + (start := file.read(min(length, _PIECE))))
    if length > 3 * _PIECE and start.startswith(_COMPRESSED):
        for _ in ("middle", "end"):
            file.seek((length - 3 * _PIECE) // 2, os.SEEK_CUR)
            digest.update(file.read(_PIECE))
    elif length > _PIECE:
        digest.update(file.read(length - _PIECE))
    return int.from_bytes(digest.digest()[:8], "little")

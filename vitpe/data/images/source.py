"""The protocol behind every split. A new kind of storage implements it, and nothing else has to know."""

from typing import Protocol, Self

import numpy as np
from PIL import Image


class ImageSource(Protocol):
    """Numbered images. It must pickle cheaply, since each worker gets a copy."""

    @property
    def location(self) -> str:
        """The folder or file that holds them, for messages."""

    def __len__(self) -> int: ...

    def open(self, index: int) -> Image.Image:
        """Upright RGB. Raises `UnreadableImage` for a bad one."""

    def name(self, index: int) -> str:
        """What a user would look for: a file's path, or else a number."""

    def identity(self, index: int) -> bytes:
        """What stays the same about an image when others come and go. Holdouts are drawn from it."""

    def take(self, indices: np.ndarray) -> Self: ...

    def fingerprint(self) -> str | None:
        """It changes when any image does. None for images that are decoded already, and so need no copy."""

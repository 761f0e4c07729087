"""An image that is not 8-bit colour. Pillow has no mode for most, so each channel is a grey image of its own."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from PIL import Image


@dataclass
class MultiChannelImage:
    """It has the few members of Pillow's image that vitpe uses."""

    planes: list[Image.Image]

    @property
    def size(self) -> tuple[int, int]:
        return self.planes[0].size

    def reduce(self, factor: int) -> Self:
        return type(self)([plane.reduce(factor) for plane in self.planes])

    def resize(self, *arguments: Any, **options: Any) -> Self:
        return type(self)([plane.resize(*arguments, **options) for plane in self.planes])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.stack([np.asarray(plane, dtype) for plane in self.planes], axis=-1)


Picture = Image.Image | MultiChannelImage

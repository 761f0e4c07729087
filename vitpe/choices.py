"""The values that settings take. They stand apart from the code that uses them, so that --help needs no torch."""

from typing import Literal

from vitpe.errors import UserError, did_you_mean

TableInit = Literal["normal", "sincos"]
Combine = Literal["concat", "sum"]
Offsets = Literal["stretch", "extend"]
Order = Literal["even", "random", "progressive"]

METHODS = ("timm", "bicubic", "dino", "torchvision", "big_vision", "bilinear_aa", "nearest", "crop")
# Some NaFlex models bring this one. It is taken by name, and left out of `all`.
UNLISTED_METHODS = ("bilinear",)
# These change more than the table, so commands take them and `vitpe.position` does not.
MODEL_METHODS = ("auto", "patch", "rescale")
ALL_METHODS = (*METHODS, *MODEL_METHODS)
# With Python's start and the writing of the folder, the whole command stays under ten minutes.
ADAPT_MINUTES = 9.4


def check_methods(methods: list[str]) -> None:
    for method in methods:
        if method not in (*ALL_METHODS, *UNLISTED_METHODS):
            known = ", ".join(ALL_METHODS)
            raise UserError(f"Unknown method '{method}'.{did_you_mean(method, ALL_METHODS)} Methods: {known}.")


# sorted: by code point, as torchvision does. natural: numbers by value and without case, as timm does. listed: by a
# list that is not stored with the weights.
ClassOrder = Literal["sorted", "natural", "listed"]


ADAPT_MIN_IMAGES = 48


_STRETCHES = "Stretches the position table to the new grid of patches"


METHOD_DESCRIPTIONS = {
    "timm": f"{_STRETCHES}, as the timm library does (bicubic, antialiased).",
    "bicubic": f"{_STRETCHES}, as transformers does (bicubic).",
    "dino": f"{_STRETCHES}, as DINO's code does (bicubic, slightly offset).",
    "torchvision": f"{_STRETCHES}, as torchvision does (bicubic, corner to corner).",
    "big_vision": f"{_STRETCHES}, as Google's big_vision does (bilinear, corner to corner).",
    "bilinear_aa": f"{_STRETCHES} (bilinear, antialiased).",
    "bilinear": f"{_STRETCHES} (bilinear).",
    "nearest": f"{_STRETCHES}, by repeating or dropping its rows.",
    "crop": "Keeps the centre of the position table, and drops the rest.",
    "auto": "Chooses a point between stretching and cropping the table (the span), and how sharp attention is (the "
    "temperature). It needs no labels and no training.",
    "patch": "Resizes the patches and keeps their number, so it costs the native compute at every size.",
    "rescale": "Resizes each image back to the native size, so it costs the native compute at every size. It shows "
    "what the pixels still hold.",
}

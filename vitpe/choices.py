"""The values that settings can take. They are apart from the code that uses them, so that --help needs no torch."""

from typing import Literal

from vitpe.errors import UserError, did_you_mean

# How a learned position embedding is initialised.
TableInit = Literal["normal", "sincos"]
# How a factorised table joins its row and column embeddings.
CombineMode = Literal["concat", "sum"]
# How a relative position scheme treats the offsets between patches on a grid other than its native one.
OffsetMode = Literal["stretch", "extend"]
# The order in which multi-size training visits its sizes.
SizeOrder = Literal["even", "random", "progressive"]
# The order of a head's classes.
#   sorted: by code point, as torchvision sorts class folders.
#   natural: numbers by value and ignoring case, as timm does.
#   listed: by a list that is not stored with the weights.
ClassOrder = Literal["sorted", "natural", "listed"]

# The default time budget of `adapt`. With Python's start and the writing of the folder, it stays under ten minutes.
ADAPT_MINUTES = 9.4
# The fewest images that `adapt` accepts.
ADAPT_MIN_IMAGES = 48

# The methods that resize a position embedding.
METHODS = ("timm", "bicubic", "dino", "torchvision", "big_vision", "bilinear_aa", "nearest", "crop")
# Some NaFlex models use this one. It is accepted by name, and left out of `all`.
UNLISTED_METHODS = ("bilinear",)
# These change more than the table, so commands accept them and `vitpe.position` does not.
MODEL_METHODS = ("auto", "patch", "rescale")
ALL_METHODS = (*METHODS, *MODEL_METHODS)
# The method of a row that was scored by a linear probe of its own. It resizes nothing, so no flag accepts it.
PROBE_METHOD = "probe"

# What each method does, as the reports explain it.
_STRETCHES = "Stretches the position embedding to the new grid of patches"
METHOD_DESCRIPTIONS = {
    "timm": f"{_STRETCHES}, as the timm library does (bicubic, antialiased).",
    "bicubic": f"{_STRETCHES}, as transformers does (bicubic).",
    "dino": f"{_STRETCHES}, as DINO's code does (bicubic, slightly offset).",
    "torchvision": f"{_STRETCHES}, as torchvision does (bicubic, corner to corner).",
    "big_vision": f"{_STRETCHES}, as Google's big_vision does (bilinear, corner to corner).",
    "bilinear_aa": f"{_STRETCHES} (bilinear, antialiased).",
    "bilinear": f"{_STRETCHES} (bilinear).",
    "nearest": f"{_STRETCHES}, by repeating or dropping its rows.",
    "crop": "Keeps the centre of the position embedding, and drops the rest.",
    "auto": "Chooses a point between stretching and cropping the table (the span), and how sharp attention is (the "
    "temperature). It needs no labels and no training.",
    "patch": "Resizes the patches and keeps their number, so it costs the native compute at every size.",
    "rescale": "Resizes each image back to the native size, so it costs the native compute at every size. It shows "
    "what the pixels still hold.",
    PROBE_METHOD: "Fits a new linear head at each size, on the features of the frozen model.",
}


def check_methods(methods: list[str]) -> None:
    """Raise a UserError if any of these names is not a resizing method."""
    for method in methods:
        if method not in ALL_METHODS and method not in UNLISTED_METHODS:
            suggestion = did_you_mean(method, ALL_METHODS)
            raise UserError(f"Unknown method '{method}'.{suggestion} Methods: {', '.join(ALL_METHODS)}.")

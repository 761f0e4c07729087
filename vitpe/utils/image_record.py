"""The record of the images that a model has seen, which travels with its weights.

Images are listed by their hashes (see `vitpe.data.hashing`), so their names and locations do not matter.
"""

import base64
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

HASH_DTYPE = np.dtype("<u8")
# Stands in for the hash of a file that is empty or cannot be read, and matches nothing.
NO_HASH = 0


def _no_hashes() -> np.ndarray:
    return np.empty(0, HASH_DTYPE)


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """The hashes of the images that a model has seen, in the order of the splits that they came from.

    The names of the fields are the keys of a stored record, so they must not change.

    Attributes:
        trained: Content hashes of the images that the model was last trained on.
        scored: Content hashes of the images that it was validated on.
        held: Content hashes of the whole holdout, of which `data.limit_val` may have scored only a part. Empty if no
            holdout was drawn.
        spared: Content hashes of the images outside the holdout that `data.limit_train` left out.
        other: Content hashes of whatever else it has learned from: in earlier runs, or without labels.
        learned_pixels: Pixel hashes of `trained` and `other`. Format 1 has none.
        scored_pixels: Pixel hashes of `scored`. Format 1 has none.
        share: The `data.holdout` that drew the holdout.
        seed: The `data.seed` that drew the holdout.
    """

    trained: np.ndarray = field(default_factory=_no_hashes)
    scored: np.ndarray = field(default_factory=_no_hashes)
    held: np.ndarray = field(default_factory=_no_hashes)
    spared: np.ndarray = field(default_factory=_no_hashes)
    other: np.ndarray = field(default_factory=_no_hashes)
    learned_pixels: np.ndarray = field(default_factory=_no_hashes)
    scored_pixels: np.ndarray = field(default_factory=_no_hashes)
    share: float = 0.0
    seed: int = 0

    def __bool__(self) -> bool:
        """Return whether the record describes a training run."""
        return len(self.trained) > 0

    def learned_hashes(self) -> np.ndarray:
        """Return the content hashes and the pixel hashes of every image that the model has learned from."""
        return np.concatenate([self.trained, self.other, self.learned_pixels])

    def with_learned(self, content_hashes: np.ndarray, pixel_hashes: np.ndarray) -> Self:
        """Return a copy that also lists these images as learned from, outside the last training run."""
        other = np.setdiff1d(np.concatenate([self.other, content_hashes]), self.trained)
        return replace(self, other=other, learned_pixels=np.union1d(self.learned_pixels, pixel_hashes))

    def to_dict(self) -> dict[str, Any]:
        """Return the record as JSON values, with each array of hashes in base64."""
        stored = {}
        for key, value in vars(self).items():
            if isinstance(value, np.ndarray):
                value = base64.b64encode(value.astype(HASH_DTYPE).tobytes()).decode()
            stored[key] = value
        return stored

    @classmethod
    def from_dict(cls, stored: dict[str, Any] | None) -> Self:
        """Read what `to_dict` wrote. None gives an empty record."""
        if stored is None:
            return cls()
        # Format 1 has no pixel hashes.
        stored = {"learned_pixels": "", "scored_pixels": ""} | stored
        keys = [entry.name for entry in fields(cls) if entry.type is np.ndarray]
        hashes: dict[str, Any] = {key: np.frombuffer(base64.b64decode(stored[key]), HASH_DTYPE) for key in keys}
        return cls(**hashes, share=float(stored["share"]), seed=int(stored["seed"]))


def is_among(hashes: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return a mask of the `hashes` that are in `candidates`. `NO_HASH` never is."""
    return np.isin(hashes, candidates) & (hashes != NO_HASH)


def locate_hashes(wanted: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Return the index in `present` of each `wanted` hash, in the order of `wanted`, leaving out any that is absent.

    No index is used twice: the second copy of a hash in `wanted` gets the second copy in `present`, and so on.
    """
    present_order = np.argsort(present, kind="stable")
    wanted_order = np.argsort(wanted, kind="stable")
    sorted_present = present[present_order]
    sorted_wanted = wanted[wanted_order]

    earlier_copies = np.arange(len(wanted)) - np.searchsorted(sorted_wanted, sorted_wanted)
    positions = np.empty(len(wanted), np.int64)
    positions[wanted_order] = np.searchsorted(sorted_present, sorted_wanted) + earlier_copies
    is_present = positions < np.searchsorted(sorted_present, wanted, side="right")
    return present_order[positions[is_present]]

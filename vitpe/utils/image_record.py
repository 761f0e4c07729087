"""Which images a model has seen. Each is known by a signature of its content, so a name or a place does not matter."""

import base64
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

SIGNATURE = np.dtype("<u8")
# The signature of a file that is empty or cannot be opened.
NO_CONTENT = 0


def _none() -> np.ndarray:
    return np.empty(0, SIGNATURE)


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """Signatures, in the order of the splits that they came from.

    Attributes:
        trained: The images that it was last trained on, and `scored` those that it was validated on.
        held: The whole holdout, of which `data.limit_val` may have scored a part. Empty if none was drawn.
        spared: Those outside the holdout that `data.limit_train` left out.
        other: What it has learned from besides: in earlier runs, or without labels.
        learned_pixels: Hashes of the pixels of `trained` and `other`, as `scored_pixels` are of `scored`. Format 1 has
            none.
        share: The `data.holdout` that drew the holdout, and `seed` the `data.seed`.
    """

    trained: np.ndarray = field(default_factory=_none)
    scored: np.ndarray = field(default_factory=_none)
    held: np.ndarray = field(default_factory=_none)
    spared: np.ndarray = field(default_factory=_none)
    other: np.ndarray = field(default_factory=_none)
    learned_pixels: np.ndarray = field(default_factory=_none)
    scored_pixels: np.ndarray = field(default_factory=_none)
    share: float = 0.0
    seed: int = 0

    def __bool__(self) -> bool:
        """Whether it tells of a training run."""
        return bool(len(self.trained))

    def learned(self) -> np.ndarray:
        """Return every hash by which an image that the model learned from is known."""
        return np.concatenate([self.trained, self.other, self.learned_pixels])

    def having_learned(self, content_hashes: np.ndarray, pixel_hashes: np.ndarray) -> Self:
        other = np.setdiff1d(np.concatenate([self.other, content_hashes]), self.trained)
        return replace(self, other=other, learned_pixels=np.union1d(self.learned_pixels, pixel_hashes))

    def to_dict(self) -> dict[str, Any]:
        return {
            key: base64.b64encode(value.astype(SIGNATURE).tobytes()).decode()
            if isinstance(value, np.ndarray)
            else value
            for key, value in vars(self).items()
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any] | None) -> Self:
        if stored is None:
            return cls()
        stored = {"learned_pixels": "", "scored_pixels": ""} | stored
        lists: dict[str, Any] = {
            each.name: np.frombuffer(base64.b64decode(stored[each.name]), SIGNATURE)
            for each in fields(cls)
            if each.type is np.ndarray
        }
        return cls(**lists, share=float(stored["share"]), seed=int(stored["seed"]))


def among(content_hashes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return np.isin(content_hashes, others) & (content_hashes != NO_CONTENT)


def places_of(wanted: np.ndarray, present: np.ndarray) -> np.ndarray:
    """Where each wanted image is among those present, in its order, if it is. Each copy has a place of its own."""
    by_present, by_wanted = (np.argsort(each, kind="stable") for each in (present, wanted))
    have, want = present[by_present], wanted[by_wanted]
    copies_before = np.arange(len(want)) - np.searchsorted(want, want)
    at = np.empty(len(want), np.int64)
    at[by_wanted] = np.searchsorted(have, want) + copies_before
    return by_present[at[at < np.searchsorted(have, wanted, side="right")]]

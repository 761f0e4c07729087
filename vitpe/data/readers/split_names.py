"""Which split a folder's, file's or cell's name stands for."""

import re
from collections.abc import Iterable

from vitpe.errors import first_few

TRAIN_WORDS = ("train", "training")
TEST_WORDS = ("test", "testing")
# In order of preference.
SCORED_WORDS = ("val", "valid", "validation", "dev", "eval", *TEST_WORDS)


def split_word(name: str) -> str | None:
    """The split that a name such as seg_train, TestData or train-00001 holds."""
    words = (re.sub(r"(set|data)$", "", word.lower()) for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name))
    return next((word for word in words if word in TRAIN_WORDS + SCORED_WORDS), None)


def role(name: str) -> str | None:
    """train, val or test, however it is spelled."""
    word = split_word(name)
    return word and ("train" if word in TRAIN_WORDS else "test" if word in TEST_WORDS else "val")


def choose_roles(names: Iterable[str], prefer_test: bool) -> tuple[str | None, str | None]:
    """Of some splits' names, the one to train on and the one to score. A name of no split is trained on."""
    by_role = {role(name): name for name in reversed(list(names))}
    scored = next(
        (by_role[each] for each in (("test", "val") if prefer_test else ("val", "test")) if each in by_role), None
    )
    return by_role.get("train", by_role.get(None)), scored


def not_used(names: Iterable[str], chosen: tuple[str | None, ...], origin: object) -> list[str]:
    unused = [name for name in names if name not in chosen]
    return [f"Not used, in {origin}: {first_few(unused)}."] if unused else []

"""Drawing a holdout by seed, class by class, with copies and groups kept on one side."""

import hashlib
from collections import Counter
from collections.abc import Callable

import numpy as np

from vitpe.data.split import Split
from vitpe.utils.image_record import NO_CONTENT


def find_clusters(split: Split) -> np.ndarray:
    """Return, for each image, the first image that it must stay with: through equal pixels, a group, or a chain."""
    parents = np.arange(len(split))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for keys in (split.content_hashes, split.pixel_hashes, split.groups):
        if keys is None:
            continue
        _, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        first_with_key = firsts[inverse]
        for index in np.flatnonzero((first_with_key != np.arange(len(split))) & (keys != NO_CONTENT)).tolist():
            low, high = sorted((root(index), root(first_with_key[index])))
            parents[high] = low
    while (parents != parents[parents]).any():
        parents = parents[parents]
    return parents


def draw_holdout(
    split: Split,
    share: float,
    seed: int,
    clusters: np.ndarray | None = None,
    identity: Callable[[int], bytes] | None = None,
) -> np.ndarray:
    """Mark `share` of every class: at least one image of a class that has two, and never all.

    An image's turn follows from its own name or pixels. So fewer classes, or a few more files, do not deal the images
    afresh. Runs that have no record of their images depend on this draw, so it must never change.

    Args:
        split: The images to draw from.
        share: Of each class.
        seed: `data.seed`.
        clusters: Images with one number here are marked together, and the shares are then approximate.
        identity: What an image's turn follows from, in place of the source's own.
    """
    identity = identity or split.images.identity
    salt = f"{seed}/".encode()
    turns = [hashlib.sha256(salt + identity(index)).digest() for index in range(len(split))]
    shuffled = np.argsort(turns, kind="stable")
    _, classes, counts = np.unique(split.strata()[shuffled], return_inverse=True, return_counts=True)
    quotas = np.minimum(np.maximum((counts * share).round(), 1), counts - 1)
    if clusters is not None and len(np.unique(clusters)) < len(split):
        chosen = _choose_clusters(clusters[shuffled].tolist(), classes.tolist(), quotas.tolist())
        return np.isin(clusters, list(chosen))
    held = np.empty(len(split), bool)
    held[shuffled] = split.ranks_within_class(shuffled) < quotas[classes]
    return held


def _choose_clusters(clusters: list[int], classes: list[int], quotas: list[float]) -> set[int]:
    """Return the clusters to hold out. The first two lists have each image's cluster and class, in shuffled order."""
    members: dict[int, list[int]] = {}
    for cluster, label in zip(clusters, classes, strict=True):
        members.setdefault(cluster, []).append(label)
    totals = Counter(classes)
    held: Counter[int] = Counter()
    chosen = set()

    def hold(cluster: int, counts: Counter[int]) -> None:
        if all(held[label] + count < totals[label] for label, count in counts.items()):
            chosen.add(cluster)
            held.update(counts)

    for cluster, labels in members.items():
        counts = Counter(labels)
        error_without = sum(abs(held[label] - quotas[label]) for label in counts)
        error_with = sum(abs(held[label] + count - quotas[label]) for label, count in counts.items())
        if error_with < error_without:
            hold(cluster, counts)
    # Where every cluster of a class is too large for its quota, the smallest is taken.
    for cluster, labels in sorted(members.items(), key=lambda item: len(item[1])):
        if any(not held[label] for label in labels):
            hold(cluster, Counter(labels))
    return chosen

"""Names for the outputs of a head that was trained elsewhere."""

from collections.abc import Sequence

from timm.data import ImageNetInfo, infer_imagenet_subset

from vitpe.data.class_map import is_unnamed, unnamed

Names = tuple[tuple[str, ...], dict[str, str]]


def name_outputs(count: int, given: Sequence[str] = ()) -> Names:
    """Class names and their descriptions. ImageNet's classes are named by WordNet id, as its folders are.

    As in timm, an unnamed head with ImageNet's count of outputs is taken to be ImageNet's.
    """
    if is_unnamed(given):
        given = ()
    if subset := infer_imagenet_subset({"num_classes": count}):
        info = ImageNetInfo(subset)
        ids, words = tuple(info.label_names()), info.label_descriptions(as_dict=True)
        # Libraries differ in a few spellings, so nearly all is enough.
        agreeing = sum(_lead(name) in (id_, _lead(words[id_])) for name, id_ in zip(given, ids, strict=False))
        if agreeing >= 0.95 * len(given):
            return ids, {id_: words[id_] for id_ in ids}
    return tuple(given) or unnamed(count), {}


def _lead(name: str) -> str:
    return name.split(",")[0].strip().lower().replace("_", " ")

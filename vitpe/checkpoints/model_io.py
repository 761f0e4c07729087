"""The part of a model's input and output that an export stores beside its format's own fields."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from vitpe.config import migrations
from vitpe.models.spec import ModelSpec
from vitpe.preprocessing import Preprocessing

_SPEC_FIELDS = ("method", "multi_label", "class_order")


def describe_io(spec: ModelSpec) -> dict[str, Any]:
    """Return the fields that neither timm's config nor transformers' has a place for."""
    preprocessing = asdict(spec.preprocessing)
    beside = {key: preprocessing[key] for key in _preprocessing_fields()}
    return beside | {key: getattr(spec, key) for key in _SPEC_FIELDS}


def with_stored_io(spec: ModelSpec, stored: Mapping[str, Any]) -> ModelSpec:
    """Return the spec that a format's own fields gave, with those of `describe_io`. Format 1 lacks some of them."""
    defaults = Preprocessing()
    beside = {key: stored.get(key, getattr(defaults, key)) for key in _preprocessing_fields()}
    others = {key: stored[key] for key in _SPEC_FIELDS if key in stored}
    spec = replace(spec, preprocessing=replace(spec.preprocessing, **beside), **others)
    return migrations.upgrade_class_order(spec, stored)


def _preprocessing_fields() -> list[str]:
    defaults = Preprocessing()
    return [key for key in asdict(defaults) if key not in defaults.for_timm()]

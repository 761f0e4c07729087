"""How to read what earlier formats stored: configs, checkpoints, exports and unfinished jobs.

Readers pass stored values through these functions, and otherwise know only the current format. Format 2 adds:

- to a model: `class_order`, `concat_mean_patch`, and the preprocessing's `orientation`, `transparency` and
  `crop_rounding`;
- to the record of images: the hashes of their pixels;
- to the data settings: `group_column`, and a `memory_gb` that may be None;
- to an `adapt` job: its `passes` and `labels`, its teacher's size, which weights train, and its rounds.

What needs a dataset to be read stays beside its subject: format 1's holdout is redrawn at the end of `data/holdout.py`,
and `training/resume.py` finds out whether a run ignored a split column.
"""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vitpe.utils.settings import Settings, deep_merge

if TYPE_CHECKING:
    from vitpe.models.spec import ModelSpec
    from vitpe.utils.image_record import ImageRecord

# Before it had these keys, format 1 passed over a split column, and took any label for a class.
_FORMAT_1_LABELS: Settings = {"split_column": False, "labels_as_written": True}
# A format 1 job that lacks one of these keys ran with this value, whatever the default has become.
_FORMAT_1_DATA: Settings = _FORMAT_1_LABELS | {
    "balance": "none",
    "max_unreadable": 1.0,
    "group_column": "none",
    "orientation": "upright",
    "transparency": "white",
    "crop_rounding": "nearest",
}


def upgrade_run_config(stored: Settings) -> Settings:
    """Fill in the keys that a run's config.yaml lacks with the values that the run had."""
    return deep_merge({"trainer": {"cuda_graphs": False}, "data": _FORMAT_1_DATA}, stored)


def upgrade_recipe(recipe: Settings) -> Settings:
    """Fill in how labels were read, in the run config that a checkpoint or an export stores."""
    return recipe | {"data": _FORMAT_1_LABELS | recipe["data"]}


def upgrade_adapt_state(stored: Settings) -> Settings:
    """Upgrade the content of an unfinished `adapt`'s plan.json."""
    if stored["format"] > 1:
        return stored
    defaults: Settings = {"request": {"data": _FORMAT_1_DATA, "goal": {"labels": False}}}
    if stored["plan"].get("timetable"):
        # Format 1 chose what trains by the number of images, which only its fingerprint holds.
        fingerprint = stored["request"]["setting"]
        num_images = int(fingerprint.split()[3].replace(",", "")) - stored["plan"]["held"]
        if num_images < 1_500:
            trainable: Settings = {}
        elif num_images < 20_000:
            trainable = {"depth_share": 0.4, "lora_rank": 16}
        else:
            trainable = {"depth_share": 1.0}
        # Its rounds were of equal steps, and went on for as long as the budget did.
        timetable = {"trainable": trainable, "num_samples": 0, "cropped": True, "num_rounds": sys.maxsize}
        defaults["plan"] = {"timetable": timetable}
    return deep_merge(defaults, stored)


def upgrade_adapt_checkpoint(checkpoint: Settings, steps_per_round: int | None) -> Settings:
    """Fill in the round that an unfinished `adapt`'s checkpoint was saved in, which format 1 knew from the step."""
    last_step = max(checkpoint["global_step"] - 1, 0)
    number = last_step // steps_per_round if steps_per_round else 0
    return {"DistillationDataModule": {"number": number, "first_step": number * (steps_per_round or 0)}} | checkpoint


def upgrade_transformers_metadata(metadata: Mapping[str, Any]) -> Settings:
    """Upgrade a transformers export's `vitpe` entry. Format 1 kept the value range only among the data settings."""
    data = metadata["recipe"]["data"] if metadata["recipe"] else metadata.get("data") or {}
    return {"value_range": data.get("value_range"), **metadata}


def upgrade_class_order(spec: "ModelSpec", metadata: Mapping[str, Any]) -> "ModelSpec":
    """State the class order of an unnamed head that format 1 trained.

    Format 1 left such a head unnamed only if the data's classes were 0, 1, 2 and so on.
    """
    from vitpe.data.classes import is_unnamed

    was_trained = metadata.get("recipe") or metadata.get("data")
    if metadata["format"] == 1 and was_trained and spec.classes and is_unnamed(spec.classes):
        return replace(spec, class_order="natural")
    return spec


def upgrade_hyperparameters(checkpoint: Mapping[str, Any], metadata: Mapping[str, Any]) -> Settings:
    """Return the `Classifier` arguments that a run's checkpoint lacks. Format 1 kept them only in its recipe."""
    if "hyper_parameters" in checkpoint:
        return {}
    return metadata["recipe"]["optim"]


def upgrade_precision(precision: str | int, device_type: str) -> str | int:
    """Return the precision that a run trained in. Format 1 stored `auto`, which on a CPU meant float32."""
    if precision == "auto" and device_type == "cpu":
        return "32-true"
    return precision


def has_leaked_scores(metadata: Mapping[str, Any], images: "ImageRecord") -> bool:
    """Return whether a run's stored scores include copies of its training images, which format 1 left in."""
    from vitpe.utils.image_record import is_among

    return metadata["format"] == 1 and bool(is_among(images.scored, images.learned_hashes()).any())


def predates_split_columns(recipe: Settings) -> bool:
    """Return whether a run may have ignored an `is_valid` or `fold` column, as format 1 did."""
    return "group_column" not in recipe["data"]


def is_added_value_range(key: str, old: Any, new: Any) -> bool:
    """Return whether a changed key only supplies the value range, which format 1 did not store.

    High-bit-depth images that look dark are refused until a range is given, so a resume must be able to add one.
    """
    return key == "data.value_range" and None in (old, new)

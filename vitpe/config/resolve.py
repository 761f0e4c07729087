"""Resolving a job's config: the user's overrides, over the defaults that suit the weights, over the schema's."""

import math
import re
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from vitpe.config import migrations
from vitpe.config.parsing import read_config
from vitpe.config.schema import RunConfig
from vitpe.data.config import CACHE_KEYS, DATASET_KEYS, LABEL_KEYS, LOCATION_KEYS, PREPROCESSING_KEYS, DataConfig
from vitpe.errors import UserError
from vitpe.models.config import SCHEME_KEYS
from vitpe.sizes import format_size
from vitpe.utils.run_folder import CONFIG
from vitpe.utils.settings import Settings, build_config, deep_merge, flatten, to_jsonable

if TYPE_CHECKING:
    from vitpe.data.split import DatasetSplits
    from vitpe.models.spec import ModelSpec, Provenance
    from vitpe.models.vit import ViT
    from vitpe.utils.hardware import Hardware

# Where and how fast a run computes may change when it resumes. What it computes may not.
RUNTIME_KEYS = (
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.precision",
    "trainer.max_time",
    "trainer.enable_progress_bar",
    "trainer.compile",
    "trainer.gradient_checkpointing",
    "trainer.checkpoint_minutes",
    "trainer.cuda_graphs",
    "data.workers",
    "data.memory_gb",
    "data.root",
    "data.max_unreadable",
)
# The images and their labels are checked by their content, so they may move, or be read in another way.
MUTABLE_ON_RESUME = (*RUNTIME_KEYS, *(f"data.{key}" for key in (*LOCATION_KEYS, *LABEL_KEYS)))

# For weights from elsewhere, which bring no recipe. Training's own learning rate would undo what they have learned.
# Label smoothing would undo the calibration of their head.
_PRETRAINED_OPTIM: Settings = {"lr": 3e-5, "layer_decay": 0.8, "label_smoothing": 0.0}
_PRETRAINED_DEFAULTS: Settings = {"data": {"batch_size": 32}, "augment": {"crop_scale": 0.5}}
# Few parameters need, and bear, a higher learning rate than the whole model.
_PARTIAL_TUNING_LRS = {"head": 1e-3, "table_norms": 1e-3, "lora": 3e-4, "last_blocks": 3e-5}
# The settings that a probe has no use for, by their keys' beginnings. A user who gives one wants a training loop.
_TRAINING_KEYS = ("optim.", "augment.", "resolution.", "trainer.", "model.drop_path", "tune_blocks", "lora_rank")
_HARDWARE_KEYS = ("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.precision")
_FINETUNE_LR_FACTOR = 0.2
_FINETUNE_WARMUP = 0.1
_FINETUNE_IMAGES_SEEN = 2_000
_DEFAULT_EPOCHS = 10
# These surely have the default table, so timm, which takes seconds to import, need not be asked.
_PLAIN_VIT = re.compile(r"(vit|deit3?)_[a-z]+_patch\d+_(224|384)")


def resolve_run(overrides: Settings, source_model: "ViT | None" = None) -> RunConfig:
    """Build a run's config.

    Args:
        overrides: The keys that the user set, in config files or flags.
        source_model: For a fine-tune, the model that `source` names. Its recipe and data become the defaults.
    """
    if overrides.get("tune", "auto") == "auto" and (source_model is None or training_keys(overrides)):
        overrides = overrides | {"tune": "all"}
    if source_model is not None:
        return build_config(RunConfig, deep_merge(_defaults_from_source(source_model, overrides), overrides))
    config = build_config(RunConfig, overrides)
    if config.model.name is None or _PLAIN_VIT.fullmatch(config.model.name):
        return config
    from vitpe.models.backbone import default_position_settings

    return build_config(RunConfig, deep_merge({"model": default_position_settings(config.model.name)}, overrides))


def training_keys(overrides: Settings) -> list[str]:
    """Return the keys among the overrides that only a training loop uses."""
    return [key for key, _ in flatten(overrides) if key.startswith(_TRAINING_KEYS) and key not in _HARDWARE_KEYS]


def _defaults_from_source(model: "ViT", overrides: Settings) -> Settings:
    provenance = model.provenance
    data_overrides = overrides.get("data") or {}
    defaults = finetune_defaults(provenance.recipe, overrides.get("tune", "all"))
    if _names_other_dataset(defaults["data"], data_overrides):
        defaults["augment"] = defaults["augment"] | {"flip": None}
    if not provenance.recipe:
        defaults["data"] = _split_settings(provenance) | defaults["data"]
    defaults["data"] = _merge_data_settings(defaults["data"], data_overrides)
    return deep_merge(defaults, {"model": model_settings(model.spec)})


def finetune_defaults(recipe: Settings | None = None, tune: str = "all") -> Settings:
    """Return a fine-tune's default settings. `recipe` is the config of the run that made the weights, if any did."""
    optim = finetune_optim(recipe, tune)
    if recipe is None:
        return deep_merge(_PRETRAINED_DEFAULTS, {"optim": optim})
    # The preprocessing comes from the model, since an export may have changed it. A cache is for one size.
    not_inherited = (*PREPROCESSING_KEYS, *CACHE_KEYS)
    return {
        "optim": optim,
        "seed": recipe["seed"],
        "data": {key: value for key, value in recipe["data"].items() if key not in not_inherited},
        # The blur stood in for sizes that were not trained at. This one is.
        "augment": recipe["augment"] | {"blur": 0},
        "trainer": {key: recipe["trainer"][key] for key in ("accumulate_grad_batches", "gradient_clip_val")},
    }


def finetune_optim(recipe: Settings | None, tune: str = "all") -> Settings:
    """Return the `optim` keys that suit trained weights, given the config of the run that made them, if any did."""
    if recipe is None:
        optim = _PRETRAINED_OPTIM
    elif recipe["source"] is None:
        lr = recipe["optim"]["lr"] * _FINETUNE_LR_FACTOR
        optim = recipe["optim"] | {"lr": float(f"{lr:.3g}")}
    elif recipe["tune"] != "all":
        # That fine-tune's learning rate was chosen for a few parameters.
        optim = recipe["optim"] | _PRETRAINED_OPTIM
    else:
        optim = recipe["optim"]
    optim = optim | {"warmup": _FINETUNE_WARMUP}
    if tune in _PARTIAL_TUNING_LRS:
        optim |= {"name": "adamw", "lr": _PARTIAL_TUNING_LRS[tune], "layer_decay": 1.0}
    return optim


def model_settings(spec: "ModelSpec") -> Settings:
    """Return the `model` section that describes an existing model."""
    return {"name": spec.name, "args": spec.args, **{key: getattr(spec, key) for key in SCHEME_KEYS}}


def resolve_data(provenances: list["Provenance"], overrides: Settings) -> DataConfig:
    """Build the `data` config of a job on trained models. It defaults to the first training data that is recorded."""
    inherited = next((_split_settings(provenance) for provenance in provenances if provenance.data), {})
    return build_config(DataConfig, _merge_data_settings(inherited, overrides))


def _split_settings(provenance: "Provenance") -> Settings:
    """Return the settings that chose a model's training and validation images."""
    data = provenance.data or {}
    return {key: value for key, value in data.items() if key in (*DATASET_KEYS, "root", "seed")}


def _merge_data_settings(inherited: Settings, overrides: Settings) -> Settings:
    """Lay the user's data settings over a source's. Naming another dataset drops the old one's limits and classes."""
    if _names_other_dataset(inherited, overrides):
        inherited = {key: value for key, value in inherited.items() if key not in DATASET_KEYS}
    if overrides.get("val_fold") is not None:
        inherited = inherited | {"holdout": 0.0}
    return inherited | overrides


def _names_other_dataset(inherited: Settings, overrides: Settings) -> bool:
    dataset = overrides.get("dataset")
    if not dataset:
        return False
    return inherited.get("dataset") not in (dataset, str(Path(dataset).expanduser().resolve()))


def resolved_config(config: RunConfig, spec: "ModelSpec", splits: "DatasetSplits", hardware: "Hardware") -> RunConfig:
    """Fill in everything that was looked up or chosen automatically, so that the config repeats the run."""
    data = replace(config.data, **to_jsonable(asdict(spec.preprocessing)))
    if data.classes is not None:
        data.classes = list(splits.classes)

    trainer = replace(config.trainer, max_epochs=_max_epochs(config, splits), precision=hardware.precision)
    if isinstance(hardware.devices, int) and hardware.devices * hardware.num_nodes > 1:
        trainer = replace(trainer, devices=hardware.devices, num_nodes=hardware.num_nodes)

    height, width = spec.size
    size = height if height == width else format_size(spec.size)
    augment = config.augment.with_default_flip(splits.allows_flip)
    return replace(config, size=size, data=data, augment=augment, trainer=trainer)


def _max_epochs(config: RunConfig, splits: "DatasetSplits") -> int:
    if config.trainer.max_epochs is not None:
        return config.trainer.max_epochs
    if config.trainer.max_steps > 0:
        return -1
    if config.source:
        return min(math.ceil(_FINETUNE_IMAGES_SEEN / len(splits.train or ())), _DEFAULT_EPOCHS)
    return _DEFAULT_EPOCHS


def stored_config(settings: Settings) -> RunConfig:
    """Build the config that a run of any release stored."""
    return build_config(RunConfig, migrations.upgrade_run_config(settings))


def resume_config(folder: Path, overrides: Settings) -> RunConfig:
    """Read a run's config.yaml, and apply overrides that do not change what the run computes."""
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} holds no run to resume: it has no {CONFIG}. Give the folder that a run wrote.")
    stored = stored_config(read_config(folder / CONFIG))
    config = build_config(RunConfig, deep_merge(stored.to_settings(), overrides))
    changes = config_changes(stored, config, ignore=MUTABLE_ON_RESUME)
    if changes:
        key, old, new = changes[0]
        raise UserError(
            f"--resume continues a run unchanged, and its {key} is {old}, not {new}. "
            "To start from its weights with other settings, use vitpe finetune."
        )
    return config


class ConfigChange(NamedTuple):
    """A dotted key whose value differs between two configs."""

    key: str
    old: Any
    new: Any


def config_changes(old: RunConfig, new: RunConfig, ignore: Collection[str]) -> list[ConfigChange]:
    """List the differences between two configs that would change a run's result."""
    old_values = dict(flatten(old.to_settings()))
    new_values = dict(flatten(new.to_settings()))
    changes = []
    for key in old_values | new_values:
        change = ConfigChange(key, old_values.get(key), new_values.get(key))
        if change.old == change.new or key in ignore:
            continue
        # A cache holds the same pixels in any folder, but not those of the files.
        if key == "data.cache" and change.old and change.new:
            continue
        if migrations.is_added_value_range(*change):
            continue
        changes.append(change)
    return changes

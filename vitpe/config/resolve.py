"""Every job's settings are resolved here: the user's, over those that suit the weights, over the defaults."""

import math
import re
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vitpe.config.schema import RunConfig, fine_tuning_optim
from vitpe.data.config import CACHE_KEYS, DATASET_KEYS, PREPROCESSING_KEYS, DataConfig
from vitpe.models.config import SCHEME_KEYS
from vitpe.sizes import format_size
from vitpe.utils.settings import Settings, build_config, deep_merge, to_jsonable

if TYPE_CHECKING:
    from vitpe.checkpoints.source import Source
    from vitpe.data.split import DatasetSplits
    from vitpe.models.provenance import Provenance
    from vitpe.models.spec import ModelSpec
    from vitpe.utils.hardware import Hardware

# For weights from elsewhere, which bring no recipe.
_PRETRAINED: Settings = {"data": {"batch_size": 32}, "augment": {"crop_scale": 0.5}}
# These surely have the default table, so timm, which takes seconds to import, need not be asked.
_PLAIN_VIT = re.compile(r"(vit|deit3?)_[a-z]+_patch\d+_(224|384)")
_EPOCHS, _FINE_TUNE_IMAGES = 10, 2_000


def resolve_run(
    said: Settings, source: "Source | None" = None, will_run: bool = True
) -> tuple[RunConfig, "Source | None"]:
    """A run's config, and the weights that it starts from. Whichever command names a `source` is fine-tuning.

    If it `will_run`, the job's processes are started first, so that only one of them downloads.
    """
    stated = build_config(RunConfig, said)
    if stated.source is None:
        if stated.model.name is None or _PLAIN_VIT.fullmatch(stated.model.name):
            return stated, None
        from vitpe.models.backbone import usual_scheme

        return build_config(RunConfig, deep_merge({"model": usual_scheme(stated.model.name)}, said)), None
    from vitpe.checkpoints.load import read_source
    from vitpe.utils import distributed

    if will_run:
        stated.trainer.start_hardware()
    source = source or distributed.rank_zero_first(partial(read_source, stated.source, stated.model))
    made = source.model.provenance
    defaults = fine_tuning_defaults(made.recipe, stated.tune)
    if _names_other_data(defaults["data"], said.get("data") or {}):
        defaults["augment"] = defaults["augment"] | {"flip": None}
    defaults["data"] = _remembered(
        defaults["data"] if made.recipe else _split_keys(made) | defaults["data"], said.get("data") or {}
    )
    return build_config(RunConfig, deep_merge(defaults, {"model": model_settings(source.model.spec)}, said)), source


def fine_tuning_defaults(recipe: Settings | None = None, tune: str = "all") -> Settings:
    """`recipe` is the config of the run that made the weights, if there was one."""
    optim = {"optim": fine_tuning_optim(recipe, tune)}
    if recipe is None:
        return deep_merge(_PRETRAINED, optim)
    return optim | {
        "seed": recipe["seed"],
        # The preprocessing comes from the model, since an export may have changed it. A cache is for one size.
        "data": {key: value for key, value in recipe["data"].items() if key not in (*PREPROCESSING_KEYS, *CACHE_KEYS)},
        # The blur stood in for sizes that were not trained at. This one is.
        "augment": recipe["augment"] | {"blur": 0},
        "trainer": {key: recipe["trainer"][key] for key in ("accumulate_grad_batches", "gradient_clip_val")},
    }


def model_settings(spec: "ModelSpec") -> Settings:
    return {"name": spec.name, "args": spec.args, **{key: getattr(spec, key) for key in SCHEME_KEYS}}


def resolve_data(models: list["Provenance"], said: Settings) -> DataConfig:
    """The data that the user names, else the data that the first model that remembers any was trained on."""
    return build_config(DataConfig, _remembered(next((_split_keys(made) for made in models if made.data), {}), said))


def written_out(config: RunConfig, spec: "ModelSpec", splits: "DatasetSplits", hardware: "Hardware") -> RunConfig:
    """The config with everything that was looked up, so that training from it repeats the run."""
    data = replace(config.data, **to_jsonable(asdict(spec.preprocessing)))
    if data.classes is not None:
        data.classes = list(splits.classes)
    trainer, epochs = config.trainer, config.trainer.max_epochs or -1
    if trainer.max_epochs is None and trainer.max_steps <= 0:
        epochs = min(math.ceil(_FINE_TUNE_IMAGES / len(splits.train or ())), _EPOCHS) if config.source else _EPOCHS
    trainer = replace(trainer, max_epochs=epochs, precision=hardware.precision)
    if isinstance(hardware.devices, int) and hardware.devices * hardware.nodes > 1:
        trainer = replace(trainer, devices=hardware.devices, num_nodes=hardware.nodes)
    size: Any = spec.size[0] if spec.size[0] == spec.size[1] else format_size(spec.size)
    augment = config.augment.with_default_flip(splits.allows_flip)
    return replace(config, size=size, data=data, augment=augment, trainer=trainer)


def _split_keys(made: "Provenance") -> Settings:
    return {key: value for key, value in (made.data or {}).items() if key in (*DATASET_KEYS, "root", "seed")}


def _remembered(remembered: Settings, said: Settings) -> Settings:
    """A source's data settings under the user's. Naming other data forgets the limits and classes of the old."""
    if _names_other_data(remembered, said):
        remembered = {key: value for key, value in remembered.items() if key not in DATASET_KEYS}
    if said.get("val_fold") is not None:
        remembered = remembered | {"holdout": 0.0}
    return remembered | said


def _names_other_data(remembered: Settings, said: Settings) -> bool:
    named = said.get("dataset")
    if not named:
        return False
    return remembered.get("dataset") not in (named, str(Path(named).expanduser().resolve()))

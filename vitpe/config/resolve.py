"""A fine-tune's settings: the user's, over a short run's, over those that the source remembers."""

from functools import partial

from vitpe import ranks
from vitpe.checkpoints.loaded import Source
from vitpe.checkpoints.source import read_source
from vitpe.config.run import RunConfig
from vitpe.data.config import CACHE_KEYS, PREPROCESSING_KEYS
from vitpe.errors import UserError
from vitpe.model.config import SCHEME_KEYS
from vitpe.settings import Settings, build, layered, remembered_data

# For weights from elsewhere, which bring no recipe.
_PRETRAINED_DEFAULTS: Settings = {
    "data": {"batch_size": 32},
    "augment": {"crop_scale": 0.5},
    "optim": {"lr": 3e-5, "layer_decay": 0.8},
}
_SHORT_RUN: Settings = {"optim": {"warmup": 0.1}}
_RATE_OF_THE_SOURCE = 0.2
# A few parameters that are not matrices need, and bear, a higher rate than the whole model.
_PARTIAL_TUNING: Settings = {"optim": {"name": "adamw", "lr": 1e-3, "layer_decay": 1.0}}


def finetune_config(given: Settings, will_run: bool = True) -> tuple[RunConfig, Source]:
    stated = build(RunConfig, given)
    if stated.source is None:
        raise UserError("Name the weights to start from: vitpe finetune SOURCE --size 48")
    if will_run:
        stated.trainer.start_hardware()
    source = ranks.first_then_rest(partial(read_source, stated.source, stated.model))
    spec = source.model.spec
    inherited = _PRETRAINED_DEFAULTS if source.recipe is None else _inherited(source.recipe, given.get("data", {}))
    described = {"model": {"name": spec.name, "args": spec.args, **{key: getattr(spec, key) for key in SCHEME_KEYS}}}
    few = {} if stated.tune == "all" else _PARTIAL_TUNING
    return build(RunConfig, layered(inherited, _SHORT_RUN, few, described, given)), source


def _inherited(recipe: Settings, given_data: Settings) -> Settings:
    optim = recipe["optim"]
    # A fine-tune's rate is low already, unless it was chosen for a few parameters.
    if recipe["source"] is None:
        optim = optim | {"lr": float(f"{optim['lr'] * _RATE_OF_THE_SOURCE:.3g}")}
    elif recipe["tune"] != "all":
        optim = optim | _PRETRAINED_DEFAULTS["optim"]
    # The preprocessing comes from the model, since an export may have changed it. A cache is for one size.
    data = {key: value for key, value in recipe["data"].items() if key not in (*PREPROCESSING_KEYS, *CACHE_KEYS)}
    return {
        "seed": recipe["seed"],
        "data": remembered_data(data, given_data),
        # The blur stood in for sizes that were not trained at. This one is.
        "augment": recipe["augment"] | {"blur": 0},
        "optim": optim,
        "trainer": {key: recipe["trainer"][key] for key in ("accumulate_grad_batches", "gradient_clip_val")},
    }

"""The settings of a run or a study that has begun: those that it stored, and the few that may change."""

import json
import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from vitpe.config import migrations
from vitpe.config.parsing import read_config
from vitpe.config.schema import RunConfig
from vitpe.data.config import LABEL_KEYS, PLACE_KEYS
from vitpe.errors import UserError
from vitpe.utils.atomic import write_atomically
from vitpe.utils.run_folder import CONFIG, LAST, command, resume_hint, start_again
from vitpe.utils.settings import Settings, build_config, deep_merge, flatten, unflatten

logger = logging.getLogger(__name__)

_VARIANT = "variant.yaml"
_SAID = "said.yaml"
VARIANT_FILES = (_VARIANT, _SAID)
# Where and how fast a run computes may change when it resumes. What it computes may not.
FREE_ON_RESUME = (
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.precision", "trainer.max_time"),
    *("trainer.enable_progress_bar", "trainer.compile", "trainer.gradient_checkpointing", "trainer.checkpoint_minutes"),
    *("trainer.cuda_graphs", "data.workers", "data.memory_gb", "data.root", "data.max_unreadable"),
)
# The images and their labels are checked by their content, so they may move, or be read in another way.
_FREE_IN_A_RUN = (*FREE_ON_RESUME, *(f"data.{key}" for key in (*PLACE_KEYS, *LABEL_KEYS)))


def stored_config(stored: Settings) -> RunConfig:
    return build_config(RunConfig, migrations.upgrade_run_config(stored))


def resume_config(folder: Path, given: Settings) -> RunConfig:
    if not (folder / CONFIG).is_file():
        then = resume_hint(folder) or "Give the folder that a run wrote."
        raise UserError(f"{folder} holds no run to resume: it has no {CONFIG}. {then}")
    stored = stored_config(read_config(folder / CONFIG))
    config = build_config(RunConfig, deep_merge(stored.to_settings(), given))
    for key, before, now in changes(stored, config, _FREE_IN_A_RUN):
        flags = (f"--{key}", now if isinstance(now, str) else json.dumps(now))
        other = command("finetune", folder, *flags) if (folder / LAST).exists() else start_again(folder, *flags)
        raise UserError(
            f"--resume goes on with a run unchanged, and its {key} is {before}, not {now}. "
            f"For a new run with other settings, use: {other}"
        )
    return config


def as_it_was_trained(config: RunConfig, recipe: Settings, folder: Path) -> RunConfig:
    """Check a resumed run's config against its checkpoint's.

    It goes on in the precision that it began in, unless the user names another or the device lacks that one.
    """
    trained = stored_config(recipe)
    for key, before, now in changes(trained, config, (*_FREE_IN_A_RUN, "out")):
        raise UserError(
            f"{folder / CONFIG} was edited: its {key} is {now}, and the run had {before}. "
            f"Put it back, or start from the weights with: {command('finetune', folder)}"
        )
    began, trainer = trained.trainer.precision, config.trainer
    if trainer.precision not in ("auto", began):
        return config
    hardware = replace(trainer, precision="auto").start_hardware()
    if hardware.device.type == "cuda" and began == "bf16-mixed" and hardware.precision != began:
        logger.info("The run began in bf16, which this GPU lacks. It goes on in fp16.")
        began = hardware.precision
    if hardware.device.type == "cpu":
        if began == "16-mixed":
            logger.info("The run began in fp16, which needs a GPU. It goes on in float32.")
        # Format 1 stored auto itself, which on a CPU meant float32.
        began = "32-true" if began in ("auto", "16-mixed") else began
    return replace(config, trainer=replace(trainer, precision=began))


def holds_a_variant(home: Path) -> bool:
    with suppress(UserError):
        return {"model", "data", "optim", "trainer", "sweep"} <= read_config((home / _VARIANT).absolute()).keys()
    return False


def variant_config(home: Path, config: RunConfig, said: Settings, own: Settings) -> RunConfig:
    """A study's variant, whose runs are in `home`. Once it has begun, it keeps the defaults that it began with.

    `said` is all that the user says of it today, and `own` is the part that sets it apart from the other variants.
    """
    keys = {key for key, _ in flatten(said)}
    if any(home.glob(f"seed*/{CONFIG}")) and (home / _VARIANT).is_file():
        # What may change within a run may still be the very thing that a variant is about.
        free = {*FREE_ON_RESUME, "seed"} - {key for key, _ in flatten(own)}
        # Format 1 did not record which keys the user had set.
        said_before = read_config(home / _SAID)["keys"] if (home / _SAID).is_file() else []
        kept = {}
        for key, before, now in changes(stored_config(read_config(home / _VARIANT)), config, free):
            if key in keys or key in said_before or key.startswith("model.args."):
                raise UserError(
                    f"{home} was trained with {key} {before}, and the config now says {now}. "
                    "Give the variant another name, or choose another --out."
                )
            logger.info(f"{home} keeps the {key} that it began with, {before}. The default is {now}.")
            kept[key] = before
        config = build_config(RunConfig, deep_merge(config.to_settings(), unflatten(kept)))
    write_atomically(home / _VARIANT, config.to_yaml())
    write_atomically(home / _SAID, yaml.safe_dump({"keys": sorted(keys)}))
    return config


def changes(old: RunConfig, new: RunConfig, free: Collection[str]) -> Iterator[tuple[str, Any, Any]]:
    """Each key that differs and is not `free`, with its old and new values."""
    before, now = (dict(flatten(config.to_settings())) for config in (old, new))
    for key in before | now:
        # A cache holds the same pixels in any folder, but not those of the files.
        moved_cache = key == "data.cache" and before.get(key) and now.get(key)
        # Format 1 stored no range. Deep images that look dark are refused until one is given.
        range_added = key == "data.value_range" and None in (before.get(key), now.get(key))
        if before.get(key) != now.get(key) and key not in free and not moved_cache and not range_added:
            yield key, before.get(key), now.get(key)

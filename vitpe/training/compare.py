"""`vitpe compare`: a study, which trains variants of one config over several seeds and reports them together."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from vitpe.checkpoints.folder import read_json
from vitpe.config.parsing import read_config
from vitpe.config.resolve import RUNTIME_KEYS, config_changes, resume_config, stored_config
from vitpe.config.schema import RunConfig
from vitpe.data.readers.dataset import locate_dataset
from vitpe.errors import UserError, check_format
from vitpe.evaluation.results import FORMAT
from vitpe.training.checks import check_finetune, check_new_model
from vitpe.training.compare_report import COMPARISON_FILES, JSON_FILE, Comparison, summarize_variant, write_comparison
from vitpe.training.train import load_config_and_source, run_training
from vitpe.utils import distributed
from vitpe.utils.atomic import write_atomically
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import CONFIG, RESULTS, lock_dir, require_absent
from vitpe.utils.settings import Settings, build_config, deep_merge, flatten, unflatten

logger = logging.getLogger(__name__)

_DEFAULT_SEEDS = [0, 1, 2]
_STUDY_WIDE_KEYS = ("seed", "out", "trainer.devices", "trainer.num_nodes")
# In each variant's folder: its whole config, and the list of the keys that the user set.
_VARIANT_CONFIG = "variant.yaml"
_USER_KEYS = "said.yaml"


@restore_global_state()
def compare(settings: Settings) -> tuple[Comparison, Path]:
    """Run a study, and return its comparison and its folder. A finished run is kept, and an unfinished one resumed.

    Args:
        settings: A run's settings, with `variants` and `seeds`.
    """
    shared = dict(settings)
    variants = _check_variants(shared.pop("variants", None))
    seeds = _check_seeds(shared.pop("seeds", _DEFAULT_SEEDS))
    out = shared.pop("out", None)
    if out is None:
        raise UserError("Name the study's folder with --out. The same command then goes on where it stopped.")
    configs = {name: _variant_config(name, shared, overrides) for name, overrides in variants.items()}
    folder = Path(str(out)).expanduser()
    variant_folders = _variant_folders(folder, list(variants))

    # Deterministic kernels have to be prepared for before any variant has run.
    deterministic = any(config.trainer.deterministic for config in configs.values())
    first_config = next(iter(configs.values()))
    replace(first_config.trainer, deterministic=deterministic).start_hardware()

    with lock_dir(folder):
        has_report = distributed.run_on_rank_zero(lambda: _check_folder(folder, list(variant_folders.values())))
        for name, overrides in variants.items():
            store = partial(_store_variant, variant_folders[name], configs[name], shared, overrides)
            configs[name] = distributed.run_on_rank_zero(store)

        results: dict[str, list[dict[str, Any]]] = {name: [] for name in variants}
        # Seed by seed, so that a machine that slows down weighs on every variant alike.
        for seed in seeds:
            for name, config in configs.items():
                run_config = replace(config, seed=seed, out=str(variant_folders[name] / f"seed{seed}"))
                results[name].append(_train_or_reuse(name, run_config))

        hardware = list(dict.fromkeys(run["hardware"] for runs in results.values() for run in runs))
        summaries = [
            summarize_variant(name, _shareable_overrides(variants[name]), runs) for name, runs in results.items()
        ]
        comparison = Comparison(seeds, hardware, summaries)
        distributed.run_on_rank_zero(lambda: write_comparison(comparison, folder, replace=has_report))
    return comparison, folder


def _check_variants(variants: Any) -> dict[str, Settings]:
    is_mapping = isinstance(variants, dict) and bool(variants)
    if not is_mapping or not all(isinstance(overrides or {}, dict) for overrides in variants.values()):
        raise UserError(
            "The config needs variants, each a name with the keys that it changes:\n"
            "  variants:\n    table: {}\n    rope: {model.position: none, model.relative: rope}"
        )
    return {name: overrides or {} for name, overrides in variants.items()}


def _check_seeds(seeds: Any) -> list[int]:
    are_integers = isinstance(seeds, list) and all(type(seed) is int and 0 <= seed < 2**32 for seed in seeds)
    if not are_integers or not seeds or len(set(seeds)) < len(seeds):
        raise UserError(f"seeds is {seeds}, but must be a list of different whole numbers, such as [0, 1, 2].")
    return seeds


def _variant_config(name: str, shared: Settings, overrides: Settings) -> RunConfig:
    """Build and check a variant's config in full, so that a mistake in the last does not wait for the others."""
    try:
        for key, _ in flatten(overrides):
            if key in _STUDY_WIDE_KEYS:
                raise UserError(f"{key} is the study's to set. Leave it out of the variant.")
        settings = deep_merge(shared, overrides)
        if not settings.get("source"):
            settings = deep_merge({"sweep": {"methods": ["timm"]}}, settings)
        config, source = load_config_and_source(settings)
        if source is not None:
            check_finetune(config, source)
            return config
        check_new_model(config)
        return replace(config, data=replace(config.data, dataset=locate_dataset(config.data.dataset)))
    except UserError as error:
        raise UserError(f"In the variant '{name}': {error}") from error


def _variant_folders(study_folder: Path, names: list[str]) -> dict[str, Path]:
    folders = {name: study_folder / re.sub(r"[^\w.+-]|^\.", "_", name) for name in names}
    # Some file systems ignore case.
    entries = [folder.name.lower() for folder in folders.values()] + [name.lower() for name in COMPARISON_FILES]
    if len(set(entries)) < len(entries):
        raise UserError("Two variants would share a folder. Give them names that differ in their letters or digits.")
    return folders


def _check_folder(folder: Path, variant_folders: list[Path]) -> bool:
    """Refuse a folder with files that a study would replace, unless a study wrote them. Return whether one reported."""
    has_report = False
    with suppress(UserError):
        has_report = {"format", "seeds", "hardware", "variants"} <= read_json(folder / JSON_FILE).keys()
    require_absent(folder, (CONFIG,) if has_report else (CONFIG, *COMPARISON_FILES))
    for variant_folder in variant_folders:
        if not _holds_variant(variant_folder):
            require_absent(variant_folder, (_VARIANT_CONFIG, _USER_KEYS))
    return has_report


def _holds_variant(folder: Path) -> bool:
    with suppress(UserError):
        sections = read_config((folder / _VARIANT_CONFIG).absolute()).keys()
        return {"model", "data", "optim", "trainer", "sweep"} <= sections
    return False


def _store_variant(folder: Path, config: RunConfig, shared: Settings, overrides: Settings) -> RunConfig:
    """Write a variant's config into its folder, and return it. One that has begun keeps the defaults that it had."""
    user_keys = {key for key, _ in flatten(deep_merge(shared, overrides))}
    has_begun = any(folder.glob(f"seed*/{CONFIG}")) and (folder / _VARIANT_CONFIG).is_file()
    if has_begun:
        # What may change within a run may still be the very thing that a variant is about.
        mutable_keys = {*RUNTIME_KEYS, "seed"} - {key for key, _ in flatten(overrides)}
        earlier_user_keys = read_config(folder / _USER_KEYS)["keys"] if (folder / _USER_KEYS).is_file() else []
        stored = stored_config(read_config(folder / _VARIANT_CONFIG))
        old_defaults = {}
        for key, old, new in config_changes(stored, config, ignore=mutable_keys):
            if key in user_keys or key in earlier_user_keys or key.startswith("model.args."):
                raise UserError(
                    f"{folder} was trained with {key} {old}, and the config now says {new}. "
                    "Give the variant another name, or choose another --out."
                )
            logger.info(f"{folder} keeps the {key} that it began with, {old}. The default is {new}.")
            old_defaults[key] = old
        config = build_config(RunConfig, deep_merge(config.to_settings(), unflatten(old_defaults)))
    write_atomically(folder / _VARIANT_CONFIG, config.to_yaml())
    write_atomically(folder / _USER_KEYS, yaml.safe_dump({"keys": sorted(user_keys)}))
    return config


def _train_or_reuse(name: str, config: RunConfig) -> dict[str, Any]:
    """Return the content of one run's results.json, training or resuming the run if it has not finished."""
    folder = Path(config.out or "")
    results = distributed.run_on_rank_zero(lambda: _finished_results(folder))
    if results:
        logger.info(f"{name}, seed {config.seed}: finished already.")
        return results

    logger.info(f"\n{name}, seed {config.seed}:")
    resume_from = None
    if distributed.run_on_rank_zero((folder / CONFIG).is_file):
        resume_from = folder
        stored = resume_config(folder, {})
        # Today's device and limits, with the number of epochs that the run worked out when it began.
        config = replace(stored, trainer=replace(config.trainer, max_epochs=stored.trainer.max_epochs))
    with restore_global_state():
        run = run_training(config, resume_from=resume_from)
    if run.results.partial:
        raise KeyboardInterrupt
    results = distributed.run_on_rank_zero(lambda: _finished_results(folder))
    if not results:
        raise UserError(f"trainer.max_time ended {folder} early, so it cannot be compared. Run this again to go on.")
    return results


def _finished_results(folder: Path) -> dict[str, Any] | None:
    path = folder / RESULTS
    if not path.is_file():
        return None
    results = read_json(path)
    check_format(results, FORMAT, path)
    if results["partial"] or not results["training"]["finished"]:
        return None
    return results


def _shareable_overrides(overrides: Settings) -> dict[str, Any]:
    """Return a variant's dotted keys and values, without the user's paths."""
    return {key: shareable_name(value) if isinstance(value, str) else value for key, value in flatten(overrides)}

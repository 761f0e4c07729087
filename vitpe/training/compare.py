"""`vitpe compare`: variants of one config, over seeds, in one report."""

import logging
import re
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from vitpe.checkpoints.files import read_json
from vitpe.config.resolve import resolve_run
from vitpe.config.schema import RunConfig
from vitpe.config.stored import VARIANT_FILES, holds_a_variant, resume_config, variant_config
from vitpe.data.readers.dataset import locate
from vitpe.errors import UserError, check_format
from vitpe.evaluation.results import FORMAT
from vitpe.training.comparison import Comparison, summarise
from vitpe.training.comparison_report import FILES, write_comparison
from vitpe.training.start import check_fine_tune, check_new_model, start_run
from vitpe.utils import distributed
from vitpe.utils.global_state import restore_global_state
from vitpe.utils.private_paths import shareable_name
from vitpe.utils.run_folder import CONFIG, lock_dir, require_absent
from vitpe.utils.settings import Settings, deep_merge, flatten

logger = logging.getLogger(__name__)

_SEEDS = [0, 1, 2]


@restore_global_state()
def compare(settings: Settings) -> tuple[Comparison, Path]:
    """`settings` are a run's, with `variants` and `seeds`. A finished run is kept, and an unfinished one resumed."""
    base = dict(settings)
    variants, seeds, out = (
        _variants(base.pop("variants", None)),
        _seeds(base.pop("seeds", _SEEDS)),
        base.pop("out", None),
    )
    if out is None:
        raise UserError("Name the study's folder with --out. The same command then goes on where it stopped.")
    configs = {name: _config(name, base, own) for name, own in variants.items()}
    folder = Path(str(out)).expanduser()
    homes = {name: folder / re.sub(r"[^\w.+-]|^\.", "_", name) for name in variants}
    names = [name.lower() for name in (*(home.name for home in homes.values()), *FILES)]
    if len(set(names)) < len(names):
        raise UserError("Two variants would share a folder. Give them names that differ in their letters or digits.")
    # Deterministic kernels have to be prepared for before any variant has run.
    deterministic = any(config.trainer.deterministic for config in configs.values())
    replace(next(iter(configs.values())).trainer, deterministic=deterministic).start_hardware()

    with lock_dir(folder):
        has_report = distributed.run_on_rank_zero(lambda: _require_a_study(folder, list(homes.values())))
        for name, own in variants.items():
            configs[name] = distributed.run_on_rank_zero(
                partial(variant_config, homes[name], configs[name], deep_merge(base, own), own)
            )
        runs: dict[str, list[dict[str, Any]]] = {name: [] for name in variants}
        # Seed by seed, so that a machine that slows down weighs on every variant alike.
        for seed in seeds:
            for name, config in configs.items():
                runs[name].append(_results(name, replace(config, seed=seed, out=str(homes[name] / f"seed{seed}"))))
        hardware = list(dict.fromkeys(run["hardware"] for own in runs.values() for run in own))
        summaries = [summarise(name, _changes(variants[name]), own) for name, own in runs.items()]
        comparison = Comparison(seeds, hardware, summaries)
        distributed.run_on_rank_zero(lambda: write_comparison(comparison, folder, replace=has_report))
    return comparison, folder


def _require_a_study(folder: Path, homes: list[Path]) -> bool:
    """Refuse a folder with files that a study would replace, unless a study wrote them. Return whether one reported."""
    has_report = False
    with suppress(UserError):
        has_report = {"format", "seeds", "hardware", "variants"} <= read_json(folder / FILES[0]).keys()
    require_absent(folder, (CONFIG,) if has_report else (CONFIG, *FILES))
    for home in homes:
        if not holds_a_variant(home):
            require_absent(home, VARIANT_FILES)
    return has_report


def _changes(variant: Settings) -> dict[str, Any]:
    return {key: shareable_name(value) if isinstance(value, str) else value for key, value in flatten(variant)}


def _variants(given: Any) -> dict[str, Settings]:
    if not given or not isinstance(given, dict) or not all(isinstance(own or {}, dict) for own in given.values()):
        raise UserError(
            "The config needs variants, each a name with the keys that it changes:\n"
            "  variants:\n    table: {}\n    rope: {model.position: none, model.relative: rope}"
        )
    return {name: own or {} for name, own in given.items()}


def _seeds(given: Any) -> list[int]:
    whole = isinstance(given, list) and all(type(seed) is int and 0 <= seed < 2**32 for seed in given)
    if not whole or not given or len(set(given)) < len(given):
        raise UserError(f"seeds is {given}, but must be a list of different whole numbers, such as [0, 1, 2].")
    return given


def _config(name: str, base: Settings, own: Settings) -> RunConfig:
    """Checked in full, so that a mistake in the last variant does not wait for the others to train."""
    try:
        if shared := [key for key, _ in flatten(own) if key in ("seed", "out", "trainer.devices", "trainer.num_nodes")]:
            raise UserError(f"{shared[0]} is the study's to set. Leave it out of the variant.")
        settings = deep_merge(base, own)
        config, source = resolve_run(
            deep_merge({} if settings.get("source") else {"sweep": {"methods": ["timm"]}}, settings)
        )
        if source is not None:
            check_fine_tune(config, source)
            return config
        check_new_model(config)
        return replace(config, data=replace(config.data, dataset=locate(config.data.dataset)))
    except UserError as error:
        raise UserError(f"In the variant '{name}': {error}") from error


def _results(name: str, config: RunConfig) -> dict[str, Any]:
    folder = Path(config.out or "")
    if results := distributed.run_on_rank_zero(lambda: _finished(folder)):
        logger.info(f"{name}, seed {config.seed}: finished already.")
        return results
    logger.info(f"\n{name}, seed {config.seed}:")
    if distributed.run_on_rank_zero((folder / CONFIG).is_file):
        stored = resume_config(folder, {})
        # Today's device and limits, with the number of epochs that the run worked out when it began.
        trainer = replace(config.trainer, max_epochs=stored.trainer.max_epochs)
        run = start_run(replace(stored, trainer=trainer), resuming=folder)
    else:
        run = start_run(config)
    if run.results.partial:
        raise KeyboardInterrupt
    if results := distributed.run_on_rank_zero(lambda: _finished(folder)):
        return results
    raise UserError(f"trainer.max_time ended {folder} early, so it cannot be compared. Run this again to go on.")


def _finished(folder: Path) -> dict[str, Any] | None:
    if not (path := folder / "results.json").is_file():
        return None
    results = read_json(path)
    check_format(results, FORMAT, path)
    return results if not results["partial"] and results["training"]["finished"] else None

"""A resumed run's settings: those that it stored, and the few that may change."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from vitpe.config.files import read_config
from vitpe.config.run import CONFIG, RunConfig
from vitpe.errors import UserError
from vitpe.settings import Settings, build, flattened, layered

# Where and how fast a run computes may change when it resumes. What it computes may not.
FREE_ON_RESUME = (
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.precision", "trainer.max_time"),
    *("trainer.enable_progress_bar", "trainer.compile", "trainer.gradient_checkpointing", "trainer.checkpoint_minutes"),
    *("trainer.cuda_graphs", "data.workers", "data.root"),
)


def resume_config(folder: Path, given: Settings) -> RunConfig:
    if not (folder / CONFIG).is_file():
        raise UserError(f"{folder} holds no run to resume: it has no {CONFIG}. Give the folder that a run wrote.")
    stored = read_config(folder / CONFIG)
    config = build(RunConfig, layered(stored, given))
    for key, before, now in changes(build(RunConfig, stored), config, FREE_ON_RESUME):
        raise UserError(
            f"--resume goes on with a run unchanged, and its {key} is {before}, not {now}. "
            f"To start from its weights with other settings, use: vitpe finetune {folder} --{key} {now}"
        )
    return config


def changes(old: RunConfig, new: RunConfig, free: Collection[str]) -> Iterator[tuple[str, Any, Any]]:
    """Each key that differs and is not `free`, with its old and new values."""
    before, now = (dict(flattened(config.to_settings())) for config in (old, new))
    for key in before | now:
        # A cache holds the same pixels in any folder, but not those of the files.
        moved_cache = key == "data.cache" and before.get(key) and now.get(key)
        if before.get(key) != now.get(key) and key not in free and not moved_cache:
            yield key, before.get(key), now.get(key)

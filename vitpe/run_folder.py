"""What state a run's folder is in, and so which command will get its user further."""

import json
import shlex
from contextlib import suppress
from itertools import count
from pathlib import Path

CONFIG, LAST, BEST = "config.yaml", "last.ckpt", "best.ckpt"
# A fine-tune's first weights. It is written only if best.ckpt is chosen on part of the validation images.
START = "start.ckpt"
# It is there until the first last.ckpt is, and so tells a run that never saved from one whose checkpoint is lost.
UNSAVED = ".unsaved"
# It holds the flags with which to try again.
DIVERGED = ".diverged"
# In points. A few patients or images can prove no fall, and one of this size is not worth the risk.
_LARGE_FALL = 5


def unused_folder(name: str) -> Path:
    """The first of `name`, `name-2` and so on that does not exist."""
    numbered = (Path(f"{name}-{number}" if number > 1 else name) for number in count(1))
    return next(folder for folder in numbered if not folder.exists())


def default_checkpoint(folder: Path) -> Path:
    """Return the file that a run's folder stands for: last.ckpt, unless fine-tuning made the model worse."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        change = json.loads((folder / "results.json").read_bytes())["change"]
        if is_harmful(change["points"], change["high"]):
            return fallback_checkpoint(folder)
    return folder / LAST


def is_harmful(points: float, high: float) -> bool:
    """Return whether a fine-tune's change, whose interval ends at `high`, is a clear fall or a large one."""
    return high < 0 or points <= -_LARGE_FALL


def fallback_checkpoint(folder: Path) -> Path:
    """Return the weights to use after a fine-tune did harm: the best that are surely no worse than its start."""
    return next((folder / name for name in (START, BEST) if (folder / name).is_file()), folder / LAST)


def has_lost_its_checkpoint(folder: Path) -> bool:
    """If so, starting again there would overwrite what the run achieved."""
    if (folder / LAST).exists() or (folder / UNSAVED).exists():
        return False
    metrics = folder / "metrics.csv"
    return any((folder / name).exists() for name in (BEST, "results.json")) or (
        metrics.is_file() and _validated(metrics)
    )


def _validated(metrics: Path) -> bool:
    # A validation's row has no rate.
    return any(row.split(",")[2:3] == [""] for row in metrics.read_text(errors="replace").splitlines())


def command(*words: object) -> str:
    return shlex.join(["vitpe", *map(str, words)])


def start_again(folder: Path, *flags: str) -> str:
    return command("train", "--config", folder / CONFIG, *flags, "--out", unused_folder(str(folder)))


def without_last(folder: Path) -> str:
    """For a run whose last.ckpt is gone or of no use."""
    if (folder / BEST).is_file():
        return f"To start from its best weights: {command('finetune', folder / BEST)}"
    return f"To train it again: {start_again(folder)}" if (folder / CONFIG).is_file() else ""


def way_on(folder: Path) -> str:
    """A sentence that ends in a command, or nothing if the folder holds no run."""
    if not (folder / CONFIG).is_file():
        has_last = (folder / LAST).is_file()
        return f"To start from its weights: {command('finetune', folder)}" if has_last else without_last(folder)
    if (folder / DIVERGED).is_file():
        flags = (folder / DIVERGED).read_text(errors="replace").split()
        return f"It diverged. To try again: {start_again(folder, *flags)}"
    if has_lost_its_checkpoint(folder):
        return without_last(folder)
    return f"To go on: {command('train', '--resume', folder)}"

"""The folder in which an unfinished `adapt` keeps what it needs to go on."""

import json
import logging
import os
import shlex
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from jsonargparse import ArgumentError, ArgumentParser

from vitpe.adaptation.goal import Goal
from vitpe.adaptation.record import Plan
from vitpe.adaptation.report import PAGE
from vitpe.checkpoints import native
from vitpe.checkpoints.files import read_json
from vitpe.config import migrations
from vitpe.data.split import Split
from vitpe.errors import RetryableError, UserError, check_format, first_line
from vitpe.exporters.formats import MODEL_FILES
from vitpe.exporters.timm_writer import FILES
from vitpe.models.vit import ViT
from vitpe.training import metrics_file
from vitpe.utils import distributed
from vitpe.utils.atomic import write_atomically
from vitpe.utils.run_folder import BEST, LAST, lock_dir, require_absent
from vitpe.utils.settings import Settings, to_jsonable

logger = logging.getLogger(__name__)

# Format 2 has the data settings of a checkpoint of format 2.
FORMAT = 2
# Not the export's own folder, where a last.ckpt would be taken for the model.
FOLDER = "adaptation"
_PLAN = "plan.json"
UNFINISHED_JOB = f"{FOLDER}/{_PLAN}"
_FILES = (*MODEL_FILES, *(f"{FOLDER}/{name}" for name in (LAST, BEST, metrics_file.FILE, PAGE)))
_IMAGES_CHECKED = 10_000


@dataclass
class Request:
    """A job as it was asked for.

    Attributes:
        source: None for a model in memory.
        setting: What must not have changed when the job resumes, in words.
    """

    source: str | None
    architecture: Settings | None
    native_size: str | None
    data: Settings
    goal: Goal
    setting: str = ""


def setting_of(model: ViT, split: Split, devices: int) -> str:
    sample = split.take(np.unique(np.linspace(0, len(split) - 1, _IMAGES_CHECKED).astype(int)))
    weights, images = model.checksum(), zlib.crc32(sample.content_hashes.tobytes())
    return f"weights {weights:08x} and {len(split):,} images ({images:08x}) on {devices} device(s)"


def resume_command(out: Path) -> str:
    return f"vitpe adapt --resume {shlex.quote(str(out))}"


@contextmanager
def advising(out: Path) -> Iterator[None]:
    """Say how to go on after Ctrl-C, and after an error that the user can cure."""
    try:
        yield
    except KeyboardInterrupt:
        if (out / UNFINISHED_JOB).is_file():
            logger.info(f"Stopped. To go on: {resume_command(out)}")
        raise
    except RetryableError as error:
        if (out / FOLDER / _PLAN).is_file():
            error.then = f"Then go on with: {resume_command(out)}"
        raise


@contextmanager
def claim(out: str | os.PathLike[str], resuming: bool) -> Iterator[Path]:
    """Claim the folder of a new job, or of an interrupted one, whose export is then replaced."""
    with lock_dir(out) as folder:
        distributed.run_on_rank_zero(lambda: _require_own_export(folder) if resuming else _require_free(folder))
        yield folder


def _require_free(out: Path) -> None:
    if (out / UNFINISHED_JOB).exists():
        raise UserError(f"{out} holds an unfinished job. Choose another --out, or go on with it: {resume_command(out)}")
    require_absent(out, _FILES)


def _require_own_export(out: Path) -> None:
    config = out / FILES[0]
    if (out / UNFINISHED_JOB).is_file() and config.exists() and "adapted" not in read_json(config).get(native.KEY, {}):
        raise UserError(f"{config} is not this job's, which would replace it. Move that model out of the folder.")


def store_job(out: Path, request: Request, plan: Plan) -> None:
    content = to_jsonable({"format": FORMAT, "request": asdict(request), "plan": asdict(plan)})
    write_atomically(out / FOLDER / _PLAN, json.dumps(content, indent=2) + "\n")


def read_job(out: Path) -> tuple[Request, Plan]:
    path = out / FOLDER / _PLAN
    if not path.is_file():
        why = "That job has finished." if (out / FOLDER).is_dir() else "Give the --out of an interrupted vitpe adapt."
        raise UserError(f"{out} holds nothing to resume. {why}")
    check_format(content := read_json(path), FORMAT, path)
    content = migrations.upgrade_adapt_state(content)
    parser = ArgumentParser(exit_on_error=False)
    parser.add_argument("--request", type=Request)
    parser.add_argument("--plan", type=Plan)
    try:
        found = parser.instantiate(parser.parse_object({key: content.get(key) for key in ("request", "plan")}))
    except (ArgumentError, TypeError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)}. Start again with another --out.") from error
    return found.request, found.plan


def forget_job(out: Path) -> None:
    """The curves and the report stay."""
    for name in (_PLAN, LAST, BEST):
        (out / FOLDER / name).unlink(missing_ok=True)

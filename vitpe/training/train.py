"""`vitpe.train` and `vitpe.finetune`."""

import os
import signal
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vitpe.checkpoints.load import ModelLike, open_source
from vitpe.checkpoints.source import Source
from vitpe.config.parsing import ConfigFiles, read_settings
from vitpe.config.resolve import resolve_run
from vitpe.config.schema import RunConfig
from vitpe.config.stored import resume_config
from vitpe.errors import Stopped
from vitpe.training.run import SCRATCH, Run
from vitpe.training.start import start_run
from vitpe.utils.global_state import restore_global_state


@restore_global_state()
def train(
    config: ConfigFiles = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    resume: str | os.PathLike[str] | None = None,
) -> Run:
    """What `vitpe train` does. It keeps a run folder only if the settings name one, as `out`.

    Args:
        config: A YAML file or a shipped config's name, a list of those, or a dictionary of settings.
        overrides: Settings that win over the config's, such as `{"trainer.max_epochs": 3}`.
        resume: The folder of an interrupted run, which goes on unchanged.
    """
    said = read_settings(config, overrides)
    if resume is None:
        return _run(*resolve_run(said))
    folder = Path(resume).expanduser()
    return _run(resume_config(folder, said), None, folder)


@restore_global_state()
def finetune(source: ModelLike, overrides: Mapping[str, Any] | None = None, *, config: ConfigFiles = None) -> Run:
    """What `vitpe finetune` does. It keeps a run folder only if the settings name one, as `out`.

    Args:
        source: A SOURCE, or a model, which is left as it was.
        overrides: Settings that win over the config's, such as `{"size": 48}`.
        config: As for `train`.
    """
    said = read_settings(config, overrides)
    if isinstance(source, str | os.PathLike):
        return _run(*resolve_run(said | {"source": os.fspath(source)}))
    loaded = open_source(source, data={key: (said.get("data") or {}).get(key) for key in ("mean", "std")})
    return _run(*resolve_run(said | {"source": f"{loaded.name} (in memory)"}, loaded))


def _run(config: RunConfig, source: Source | None, resuming: Path | None = None) -> Run:
    try:
        if config.out is not None or resuming:
            return start_run(config, source, resuming)
        with tempfile.TemporaryDirectory(prefix=SCRATCH) as scratch:
            return start_run(replace(config, out=scratch), source)
    except Stopped as stop:
        raise KeyboardInterrupt if stop.status == 128 + signal.SIGINT else SystemExit(stop.status) from None

"""Lightning's Trainer, set up from the `trainer` section."""

from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment

from vitpe.errors import UserError
from vitpe.hardware import Hardware
from vitpe.training.config import TrainerConfig
from vitpe.training.metrics_file import MetricsFile
from vitpe.training.monitor import Monitor
from vitpe.training.saving import SaveCheckpoints


def check_logger(config: TrainerConfig) -> None:
    if config.logger != "csv" and find_spec(config.logger) is None:
        raise UserError(f"trainer.logger is {config.logger}, which is not installed. Run: pip install {config.logger}")


def create_trainer(config: TrainerConfig, hardware: Hardware, out: Path) -> Trainer:
    loggers: list[Logger] = [MetricsFile(out)]
    if config.logger == "tensorboard":
        loggers.append(TensorBoardLogger(out, name="tensorboard", version="", default_hp_metric=False))
    if config.logger == "wandb":
        loggers.append(WandbLogger(name=out.name, save_dir=out, project="vitpe"))
    ours: dict[str, Any] = {
        "accelerator": hardware.device.type,
        "devices": 1 if hardware.device.index is None else [hardware.device.index],
        "precision": hardware.precision,
        "logger": loggers,
        "enable_progress_bar": False,
    }
    return Trainer(
        **asdict(config) | ours,
        callbacks=[Monitor(config), SaveCheckpoints(out)],
        # Looking for a cluster starts MPI where mpi4py is installed, which can abort a process that is in none.
        plugins=[LightningEnvironment()],
        default_root_dir=out,
        enable_model_summary=False,
    )

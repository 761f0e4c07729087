"""Setting up Lightning's Trainer from the `trainer` section, and running it. `train` and `adapt` both fit here."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.profilers import AdvancedProfiler, Profiler, PyTorchProfiler, SimpleProfiler
from torch import Tensor

from vitpe.config.schema import TrainerConfig
from vitpe.errors import UserError
from vitpe.evaluation.results import Row
from vitpe.training.checkpointing import RunCheckpoint
from vitpe.training.metrics_file import Curves
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware, cluster_environment
from vitpe.utils.run_folder import LAST
from vitpe.utils.signals import is_sigterm

_PROFILERS = {"simple": SimpleProfiler, "advanced": AdvancedProfiler, "pytorch": PyTorchProfiler}


@dataclass
class TrainingHistory:
    """What a training run recorded.

    Attributes:
        finished: False if `trainer.max_time` ended it.
        table_maps: By step, the similarity of the table's central row to every row.
        best_step: The step whose weights best.ckpt holds. Format 1 did not record it.
        start_score: The score of a fine-tune's starting weights.
    """

    steps: int
    finished: bool
    seconds: float
    curves: Curves
    table_maps: dict[int, Tensor]
    best_step: int | None
    start_score: Row | None = None
    stopped_early: bool = False


def fit(
    module: LightningModule,
    data: LightningDataModule,
    config: TrainerConfig,
    hardware: Hardware,
    callbacks: list[Callback],
    checkpointer: RunCheckpoint,
    max_steps: int,
) -> Trainer:
    """Run a Trainer, from the last checkpoint in the checkpointer's folder if there is one.

    Args:
        config: The `trainer` section. Its limits on epochs, batches and time are kept by the data and the callbacks.
        hardware: The device, the precision and the ranks, which are running already.
        callbacks: They include a `ProgressMonitor`, which writes the logs and stops the fit.
        checkpointer: Saves the checkpoints.
        max_steps: The length of the fit, or -1 if a callback ends it.

    Raises:
        KeyboardInterrupt: After Ctrl-C.
        SystemExit: After SIGTERM.
    """
    environment = cluster_environment() if distributed.world_size() > 1 else LightningEnvironment()
    trainer = Trainer(
        **_device_arguments(hardware),
        max_epochs=-1,
        max_steps=max_steps,
        accumulate_grad_batches=config.accumulate_grad_batches,
        gradient_clip_val=config.gradient_clip_val,
        check_val_every_n_epoch=config.check_val_every_n_epoch,
        num_sanity_val_steps=config.num_sanity_val_steps,
        log_every_n_steps=config.log_every_n_steps,
        deterministic=config.deterministic,
        benchmark=config.benchmark,
        detect_anomaly=config.detect_anomaly,
        profiler=_create_profiler(config, checkpointer.folder),
        callbacks=[*callbacks, checkpointer],
        plugins=[checkpointer.io, environment],
        default_root_dir=checkpointer.folder,
        reload_dataloaders_every_n_epochs=1,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    last = checkpointer.folder / LAST
    resumes = distributed.run_on_rank_zero(last.exists)
    try:
        trainer.fit(module, data, ckpt_path=last if resumes else None, weights_only=True)
    except SystemExit as exit_request:
        # Lightning turns a KeyboardInterrupt into sys.exit(1).
        if is_sigterm(exit_request):
            raise
        raise KeyboardInterrupt from None
    return trainer


def _create_profiler(config: TrainerConfig, folder: Path) -> Profiler | None:
    """Create a profiler that writes to the run's folder. By default it would log its summary, which is hidden."""
    if config.profiler is None:
        return None
    return _PROFILERS[config.profiler](dirpath=folder, filename="profile")


def _device_arguments(hardware: Hardware) -> dict[str, Any]:
    arguments: dict[str, Any] = {
        "accelerator": hardware.device.type,
        "precision": hardware.precision,
        "num_nodes": hardware.num_nodes,
    }
    if distributed.world_size() > 1:
        arguments["strategy"] = "ddp"
        arguments["devices"] = hardware.devices if isinstance(hardware.devices, int) else list(hardware.devices)
    elif hardware.device.index is None:
        arguments["devices"] = 1
    else:
        arguments["devices"] = [hardware.device.index]
    return arguments


def check_logger(config: TrainerConfig) -> None:
    """Refuse a `trainer.logger` that is not installed."""
    if config.logger != "csv" and find_spec(config.logger) is None:
        raise UserError(f"trainer.logger is {config.logger}, which is not installed. Run: pip install {config.logger}")


def create_loggers(config: TrainerConfig, folder: Path) -> list[Logger]:
    """Create the loggers that `trainer.logger` asks for beside metrics.csv."""
    if config.logger == "tensorboard":
        return [TensorBoardLogger(folder, name="tensorboard", version="", default_hp_metric=False)]
    if config.logger == "wandb":
        return [WandbLogger(name=folder.name, save_dir=folder, project="vitpe")]
    return []

"""A fit by Lightning's Trainer, set up from the `trainer` section."""

from dataclasses import asdict, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers import Logger, TensorBoardLogger, WandbLogger
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import Tensor

from vitpe.config.schema import TrainerConfig
from vitpe.errors import UserError
from vitpe.evaluation.results import Row
from vitpe.sizes import format_size
from vitpe.training import table_log
from vitpe.training.classifier import Classifier
from vitpe.training.compiling import compile_run
from vitpe.training.exact_resume import FollowSchedule
from vitpe.training.metrics_file import CLASSIFIER_COLUMNS, Curves, MetricsFile
from vitpe.training.monitor import Monitor
from vitpe.training.run_data import RunData
from vitpe.training.saving import SaveCheckpoints
from vitpe.utils import distributed
from vitpe.utils.hardware import Hardware, cluster
from vitpe.utils.run_folder import LAST

# Keys of the section that vitpe acts on, and does not pass to Lightning.
_OURS = (
    *("compile", "cuda_graphs", "gradient_checkpointing", "checkpoint_minutes"),
    *("max_time", "limit_train_batches", "limit_val_batches"),
)


@dataclass
class Fit:
    """How a run went.

    Attributes:
        finished: False if `trainer.max_time` ended it.
        table_maps: By step, the similarity of the table's central row to every row.
        best_step: The step whose weights best.ckpt holds. Format 1 did not record it.
    """

    steps: int
    finished: bool
    seconds: float
    curves: Curves
    table_maps: dict[int, Tensor]
    best_step: int | None


def check_logger(config: TrainerConfig) -> None:
    if config.logger != "csv" and find_spec(config.logger) is None:
        raise UserError(f"trainer.logger is {config.logger}, which is not installed. Run: pip install {config.logger}")


def fit(
    module: Classifier, data: RunData, config: TrainerConfig, hardware: Hardware, out: Path, start: Row | None = None
) -> Fit:
    """Goes on from the folder's last checkpoint, if it has one. `start` is the score of a fine-tune's first weights."""
    module.model.set_grad_checkpointing(config.gradient_checkpointing)
    compiled = compile_run(module, data.train_loader, config, hardware.device)
    other_sizes = [f"val_top1_{format_size(loader.size)}" for loader in data.val_loaders[1:]]
    measure = "val_map" if data.multi_label else "val_top1" if data.config.balance == "none" else "val_balanced_top1"
    further = [
        *[measure] * (measure != "val_top1"),
        *other_sizes,
        *(table_log.COLUMNS if module.model.position else ()),
    ]
    metrics = MetricsFile(out, [*CLASSIFIER_COLUMNS, *further])
    monitor = Monitor(config, data.schedule, [metrics, *_other_loggers(config, out)], compiled)
    # On a part of the images, weights that are worse than the start may seem the best.
    keep_start = config.limit_val_batches is not None
    start_score = getattr(start, measure.removeprefix("val_"), None)
    saver = SaveCheckpoints(out, config.checkpoint_minutes, measure, start_score, keep_start)
    callbacks = [FollowSchedule(data.train_loader), monitor]
    trainer = run_trainer(module, data, config, hardware, callbacks, saver, data.schedule.steps)
    # Lightning calls no hook for a run that had finished already.
    module.on_train_end()
    finished = trainer.global_step == data.schedule.steps
    return Fit(
        trainer.global_step,
        finished,
        saver.seconds,
        distributed.run_on_rank_zero(metrics.curves),
        monitor.table_maps,
        saver.best_step,
    )


def run_trainer(
    module: LightningModule,
    data: LightningDataModule,
    config: TrainerConfig,
    hardware: Hardware,
    callbacks: list[Callback],
    saver: SaveCheckpoints,
    steps: int,
) -> Trainer:
    """Fit, from the last checkpoint in the saver's folder if there is one. With `steps` -1, a callback ends it."""
    settings = {key: value for key, value in asdict(config).items() if key not in _OURS}
    # A `Progress` writes the logs, with each loss averaged over the steps since the last row.
    settings |= {"max_epochs": -1, "max_steps": steps, "enable_progress_bar": False, "logger": False}
    trainer = Trainer(
        **settings | _placement(hardware),
        callbacks=[*callbacks, saver],
        plugins=[saver.io, cluster() if distributed.world_size() > 1 else LightningEnvironment()],
        reload_dataloaders_every_n_epochs=1,
        default_root_dir=saver.folder,
        enable_model_summary=False,
        use_distributed_sampler=False,
    )
    last = saver.folder / LAST
    trainer.fit(module, data, ckpt_path=last if distributed.run_on_rank_zero(last.exists) else None, weights_only=True)
    return trainer


def _placement(hardware: Hardware) -> dict[str, Any]:
    shared = {"accelerator": hardware.device.type, "precision": hardware.precision, "num_nodes": hardware.nodes}
    if distributed.world_size() == 1:
        return shared | {"devices": 1 if hardware.device.index is None else [hardware.device.index]}
    devices = hardware.devices if isinstance(hardware.devices, int) else list(hardware.devices)
    return shared | {"devices": devices, "strategy": "ddp"}


def _other_loggers(config: TrainerConfig, out: Path) -> list[Logger]:
    if config.logger == "tensorboard":
        return [TensorBoardLogger(out, name="tensorboard", version="", default_hp_metric=False)]
    return [WandbLogger(name=out.name, save_dir=out, project="vitpe")] if config.logger == "wandb" else []

"""The keys of a run's config, as dataclasses. Their docstrings are the text of `--help` and of the reference."""

import os
import re
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Literal

import yaml

from vitpe.choices import check_methods
from vitpe.data.config import AugmentConfig, DataConfig, ResolutionConfig
from vitpe.errors import UserError, require_range
from vitpe.models.config import ModelConfig
from vitpe.sizes import Size, check_pixel_limit, parse_size
from vitpe.utils.settings import Settings, to_jsonable

if TYPE_CHECKING:
    from vitpe.utils.hardware import Hardware


@dataclass
class OptimConfig:
    """The optimiser and the loss.

    Args:
        name: adamw, or muon for the blocks' matrices and the patch kernel with AdamW for the rest.
        lr: The peak learning rate.
        head_lr: The head's own peak learning rate. Unset: lr, or at least 1e-3 for a new head that is not probed.
        weight_decay: Never applied to tables, prefix tokens, norms or biases.
        betas: AdamW's two decay rates.
        muon_momentum: Muon's. A run of a few thousand steps or fewer learns much more at 0.8.
        warmup: The share of the run over which the learning rate rises.
        schedule: How the learning rate then decays.
        layer_decay: Multiplies the learning rate at each level, from the head down to the embeddings.
        label_smoothing: The share of each target that is spread over all classes.
        ema_decay: Validate, and finish with, a moving average of the weights. 0 keeps none.
    """

    name: Literal["adamw", "muon"] = "adamw"
    lr: float = 1e-3
    weight_decay: float = 0.05
    betas: tuple[float, float] = (0.9, 0.99)
    muon_momentum: float = 0.95
    warmup: float = 0.05
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    layer_decay: float = 1.0
    label_smoothing: float = 0.1
    ema_decay: float = 0.0
    head_lr: float | None = None

    def __post_init__(self) -> None:
        for key in ("lr", "head_lr", "weight_decay"):
            require_range(f"optim.{key}", getattr(self, key), 0, 100)
        for key in ("warmup", "layer_decay", "label_smoothing", "ema_decay"):
            require_range(f"optim.{key}", getattr(self, key), 0, 1)
        require_range("optim.muon_momentum", self.muon_momentum, 0, 0.999)
        for beta in self.betas:
            require_range("optim.betas", beta, 0, 0.99999)


@dataclass
class TrainerConfig:
    """Arguments of Lightning's Trainer, and some of vitpe's own.

    Args:
        accelerator: auto, cpu, gpu, cuda or mps.
        devices: Devices on each node: a count, a list of GPUs' indices, or auto for every GPU.
        num_nodes: Machines, for a job that torchrun or SLURM starts.
        precision: auto, bf16-mixed, 16-mixed or 32-true. auto is mixed where the hardware and the model gain by it.
        max_epochs: Passes over the data; -1 is no limit. Unset, and with no max_steps: 10, or in a fine-tune as
            many as show 2,000 images, from 1 to 10.
        max_steps: Stop after this many optimiser steps, and fit the schedule to them. -1 is no limit.
        max_time: Save and stop after DD:HH:MM:SS. The schedule does not adapt to it, and a resume gets as long again.
        early_stopping_patience: End the run after this many validations without a better score. The learning rate
            does not decay early, and the run ends with its last weights.
        accumulate_grad_batches: Batches per optimiser step.
        gradient_clip_val: Clip the gradient's norm to this.
        check_val_every_n_epoch: Validate this often, and at the end.
        limit_train_batches: Use this many batches of each epoch, or this share.
        limit_val_batches: The same for validation during the run. The final evaluation follows data.limit_val.
        num_sanity_val_steps: Validation batches to try before training.
        log_every_n_steps: Write a row of metrics this often.
        logger: Log to tensorboard or wandb, as well as to metrics.csv.
        deterministic: Use only deterministic kernels.
        benchmark: Let cuDNN time its kernels and choose.
        detect_anomaly: Find the operation that first gives a NaN. Slow.
        profiler: simple, advanced or pytorch. Its summary goes to fit-profile.txt in the run folder.
        enable_progress_bar: Show progress.
        compile: Use torch.compile. auto does on a GPU, for a run of 5,000 steps or more.
        cuda_graphs: Replay the compiled model and Muon as CUDA graphs, which spares the host their kernels' launches.
        gradient_checkpointing: Compute each block twice, to keep fewer activations.
        checkpoint_minutes: Save last.ckpt at least this often. An epoch's end is saved too, where that takes under a
            hundredth of the time.
    """

    accelerator: Literal["auto", "cpu", "gpu", "cuda", "mps"] = "auto"
    devices: int | list[int] | Literal["auto"] = 1
    num_nodes: int = 1
    precision: str | int = "auto"
    max_epochs: int | None = None
    max_steps: int = -1
    max_time: str | None = None
    accumulate_grad_batches: int = 1
    gradient_clip_val: float | None = 1.0
    check_val_every_n_epoch: int = 1
    limit_train_batches: int | float | None = None
    limit_val_batches: int | float | None = None
    num_sanity_val_steps: int = 0
    log_every_n_steps: int = 10
    logger: Literal["csv", "tensorboard", "wandb"] = "csv"
    deterministic: bool = False
    benchmark: bool | None = None
    detect_anomaly: bool = False
    profiler: Literal["simple", "advanced", "pytorch"] | None = None
    enable_progress_bar: bool = True
    compile: bool | Literal["auto"] = "auto"
    gradient_checkpointing: bool = False
    checkpoint_minutes: float = 5.0
    cuda_graphs: bool = False
    early_stopping_patience: int | None = None

    def __post_init__(self) -> None:
        for key in ("accumulate_grad_batches", "check_val_every_n_epoch", "log_every_n_steps", "num_nodes"):
            require_range(f"trainer.{key}", getattr(self, key), 1)
        require_range("trainer.early_stopping_patience", self.early_stopping_patience, 1)
        require_range("trainer.gradient_clip_val", self.gradient_clip_val, 0)
        require_range("trainer.checkpoint_minutes", self.checkpoint_minutes, 0)
        for key in ("limit_train_batches", "limit_val_batches"):
            limit = getattr(self, key)
            # A float is a share of the batches, and an integer is a count.
            if isinstance(limit, float):
                require_range(f"trainer.{key}", limit, 1e-6, 1)
            require_range(f"trainer.{key}", limit, 1e-6)
        limits = (1 if self.max_epochs is None else self.max_epochs, self.max_steps)
        if max(limits) < 1 or any(limit < 1 and limit != -1 for limit in limits):
            raise UserError("The run needs a length: set trainer.max_epochs or trainer.max_steps to 1 or more.")
        if self.max_time is not None and not re.fullmatch(r"\d+(:\d+){3}", self.max_time):
            raise UserError(f"trainer.max_time is '{self.max_time}'. Write \"DD:HH:MM:SS\", in quotes.")
        if self.cuda_graphs and (self.compile is False or self.accumulate_grad_batches > 1):
            # A replay writes over the gradients of the batch before.
            raise UserError("trainer.cuda_graphs needs trainer.compile, and cannot accumulate gradients. Turn it off.")
        if self.devices in ([], 0) or (isinstance(self.devices, int) and self.devices < -1):
            raise UserError(f"trainer.devices is {self.devices}. Give a count, a list of GPUs' indices, or auto.")
        if isinstance(self.devices, list) and self.accelerator in ("cpu", "mps"):
            raise UserError(f"trainer.devices lists GPUs, but trainer.accelerator is {self.accelerator}. Give a count.")

    @property
    def max_seconds(self) -> int | None:
        """`max_time` in seconds."""
        if self.max_time is None:
            return None
        days, hours, minutes, seconds = map(int, self.max_time.split(":"))
        return ((days * 24 + hours) * 60 + minutes) * 60 + seconds

    def start_hardware(self) -> "Hardware":
        """Choose this process's device and precision. With several devices, also launch the other ranks, once."""
        from vitpe.utils.hardware import choose_hardware, launch

        if self.deterministic:
            # Lightning sets this too, but torch reads it at the first matrix product, which can be before the fit.
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        device = f"cuda:{self.devices[0]}" if isinstance(self.devices, list) else self.accelerator
        return launch(choose_hardware(device, self.precision), self.devices, self.num_nodes)


@dataclass
class SweepConfig:
    """The evaluation across sizes that ends a run.

    Args:
        sizes: One size or several. Unset: half to twice the run's size, or for a fine-tune, three quarters to one and a
            quarter. With [], and for a probe, only the run's own size is scored. A probe fits a head at each.
        methods: Unset: the model's own convention and crop.
    """

    sizes: list[int | str] | int | str | None = None
    methods: list[str] | str | None = None

    def __post_init__(self) -> None:
        check_methods(self.method_list)
        for size in self.size_list:
            check_pixel_limit(size)

    @property
    def size_list(self) -> list[Size]:
        """The sizes, parsed."""
        sizes = [self.sizes] if isinstance(self.sizes, int | str) else self.sizes or []
        return [parse_size(size) for size in sizes]

    @property
    def method_list(self) -> list[str]:
        """The methods, as a list."""
        return [self.methods] if isinstance(self.methods, str) else self.methods or []


@dataclass
class RunConfig:
    """A run.

    Args:
        size: The image size, as 224 or HEIGHTxWIDTH. Unset in a fine-tune: the source's.
        seed: Seeds the weights, the order of the data and the augmentation.
        out: The run folder, which is never overwritten. Unset: a new folder under runs/.
        source: Start from these weights.
        method: How the source is resized before training. Unset: auto.
        tune: What trains: probe, head, table_norms, lora, last_blocks or all. auto picks probe or all.
        tune_blocks: How many blocks last_blocks trains. Unset: a third.
        lora_rank: The rank of lora's updates.
        new_head: Replace the source's head even if it has outputs for the data's classes.
    """

    size: int | str | list[int] | None = None
    seed: int = 0
    out: str | None = None
    source: str | None = None
    method: str | None = None
    tune: Literal["auto", "probe", "head", "table_norms", "lora", "last_blocks", "all"] = "auto"
    tune_blocks: int | None = None
    lora_rank: int = 16
    new_head: bool = False
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    resolution: ResolutionConfig = field(default_factory=ResolutionConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    sweep: SweepConfig = field(default_factory=SweepConfig)

    def __post_init__(self) -> None:
        require_range("seed", self.seed, 0, 2**32 - 1)
        require_range("tune_blocks", self.tune_blocks, 1)
        require_range("lora_rank", self.lora_rank, 1, 1024)
        if self.method:
            check_methods([self.method])
        if self.size is not None:
            parse_size(self.size)

    def to_settings(self) -> Settings:
        """Return the config as nested plain values."""
        return to_jsonable(asdict(self))

    def to_yaml(self) -> str:
        """Return the text of a run's config.yaml."""
        return yaml.safe_dump(self.to_settings(), sort_keys=False, allow_unicode=True)

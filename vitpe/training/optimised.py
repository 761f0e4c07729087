"""The half of a LightningModule that updates the weights: optimiser, schedule, clipping and moving average."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from lightning import LightningModule
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from timm.utils import ModelEmaV3
from torch import nn

from vitpe.config.schema import OptimConfig
from vitpe.errors import UserError
from vitpe.models.param_groups import Role, parameter_roles, unwrapped_name
from vitpe.training.muon import MuonAdamW, Orthogonalise, orthogonalise_all
from vitpe.training.optimiser import create_optimiser, create_schedule
from vitpe.utils.hardware import half_dtype


class ClippedModule(LightningModule):
    @property
    def can_fuse(self) -> bool:
        """Under fp16, a fused optimiser unscales the gradients itself, which is after they have been clipped."""
        return self.device.type in ("cpu", "cuda") and self.trainer.precision != "16-mixed"

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        # Lightning's own clipping refuses FSDP, and a fused optimiser even under bf16, which has no scaler.
        if not gradient_clip_val:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(parameters, gradient_clip_val)
        elif over_all_shards := getattr(self.trainer.model, "clip_grad_norm_", None):
            over_all_shards(gradient_clip_val)
        else:
            nn.utils.clip_grad_norm_(parameters, gradient_clip_val)


class OptimisedModule(ClippedModule):
    """Any parameter that a subclass adds beside `model` learns at the head's rate."""

    def __init__(self, model: nn.Module, optim: OptimConfig) -> None:
        super().__init__()
        # Lightning leaves the mode as it finds it, and a model that was loaded is in eval mode.
        self.model: Any = model if model.training else model.train()
        self.optim, self.has_progress_bar = optim, False
        self.steps: int | None = None
        self._resumes = False
        # What a run of vitpe's own adds to each checkpoint.
        self.run_record: dict[str, Any] = {}
        self.orthogonalise_all: Orthogonalise = orthogonalise_all
        # Without the warm-up, a short run's average would be mostly its random start.
        self.ema = ModelEmaV3(model, optim.ema_decay, use_warmup=True) if optim.ema_decay else None
        if self.ema is not None:
            self.ema.requires_grad_(False)  # DDP would wait for its gradients.
        # Found now, since a strategy that shards the parameters hides their shapes.
        self._roles = self._find_roles()
        if (optim.name == "muon" or optim.layer_decay != 1) and not any(role.depth for role in self._roles.values()):
            raise UserError("muon and layer_decay need to know the model's levels, as they do for vitpe's and timm's.")

    @property
    def averaged(self) -> Any:
        """The model that is validated: the moving average, if one is kept."""
        return self.model if self.ema is None else self.ema.module

    @property
    def in_fit(self) -> bool:
        with suppress(RuntimeError):  # There is no Trainer.
            return self.trainer.state.fn == "fit" and not self.trainer.state.stopped
        return False

    @property
    def is_sharded(self) -> bool:
        return isinstance(self.trainer.strategy, FSDPStrategy | ModelParallelStrategy | DeepSpeedStrategy)

    def _find_roles(self) -> dict[str, Role]:
        own = parameter_roles(getattr(self.model, "_orig_mod", self.model))
        return parameter_roles(self) | {f"model.{name}": role for name, role in own.items()}

    def configure_optimizers(self) -> Any:
        trainer, config = self.trainer, self.optim
        if self.is_sharded and (config.name == "muon" or self.ema is not None):
            raise UserError("muon and ema_decay need whole weights on each device. Use DDP, or adamw with no average.")
        # Lightning's finder of rates writes to the hyper-parameters.
        config = replace(config, lr=self.hparams.get("lr") or config.lr)
        roles = self._find_roles() | (self._roles if self.is_sharded else {})
        # A callback may unfreeze weights later. A run never does, and its stored optimiser holds no frozen ones.
        parameters = [
            (weight, roles.get(unwrapped_name(name), roles[name]))
            for name, weight in self.named_parameters()
            if weight.requires_grad or not (self.run_record or name.startswith("ema."))
        ]
        optimiser = create_optimiser(parameters, config, self.can_fuse)
        if isinstance(optimiser, MuonAdamW):
            optimiser.orthogonalise_all, optimiser.dtype = self.orthogonalise_all, self._muon_dtype()

        # A value that a bar shows makes the host wait for the device.
        self.has_progress_bar = trainer.progress_bar_callback is not None
        steps = trainer.estimated_stepping_batches
        self.steps = int(steps) if 0 <= steps < float("inf") else None
        if self.steps is None:
            if config.schedule != "constant":
                warnings.warn(
                    "The run has no known length, so its rate is constant. Give the Trainer max_steps.", stacklevel=2
                )
            return optimiser
        schedule = create_schedule(optimiser, config, self.steps)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _muon_dtype(self) -> torch.dtype:
        """Orthogonalising is rough by design, so it takes the device's fastest type."""
        if self.device.type == "cuda":
            return half_dtype(self.device)
        return torch.bfloat16 if self.trainer.precision == "bf16-mixed" else torch.float32

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.ema is not None:
            self.ema.update(self.model, self.global_step)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._resumes = self.in_fit

    def on_fit_start(self) -> None:
        # Lightning leaves the mode as it finds it.
        if not self.training:
            self.train()
        if self.ema is not None and not self._resumes:
            self.ema.set(self.model)
        self._resumes = False

    def on_train_end(self) -> None:
        if self.ema is not None:
            getattr(self.model, "_orig_mod", self.model).load_state_dict(self.ema.module.state_dict())

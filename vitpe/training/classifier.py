"""The LightningModule, for vitpe's own runs and for anyone's Trainer."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from lightning import LightningModule
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, ModelParallelStrategy
from timm.utils import ModelEmaV3
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from vitpe.checkpoints import native
from vitpe.checkpoints.weights_file import require_intact
from vitpe.config import migrations
from vitpe.config.resolve import finetune_optim
from vitpe.config.schema import OptimConfig
from vitpe.data.classes import placeholder_names
from vitpe.data.config import ResolutionConfig
from vitpe.data.datamodule import ImageDataModule
from vitpe.data.loader import Loader, ScheduledBatch
from vitpe.data.resize import resize_batch
from vitpe.data.sampler import SizeSchedule
from vitpe.errors import UserError, first_few, require_range
from vitpe.models.lora import has_lora, merge_lora_state_dict
from vitpe.models.param_groups import ParamRole, parameter_roles, unwrapped_name
from vitpe.models.vit import ViT
from vitpe.training.compile import StepCompiler
from vitpe.training.linear_probe import fit_head_in_trainer, has_untrained_head, has_zero_head
from vitpe.training.metrics import EvalMetrics, classification_loss, is_regression_loss, per_image_loss
from vitpe.training.optim import (
    can_fuse_optimizer,
    clip_gradients,
    create_optimizer,
    create_scheduler,
    muon_dtype,
    orthogonalize_stacks,
)
from vitpe.training.patch_dropout import PatchDropout
from vitpe.utils.settings import build_config, to_jsonable

Batch = Sequence[Any] | Mapping[str, Any]

_IMAGE_KEYS = ("pixel_values", "image", "images", "img")
_LABEL_KEYS = ("labels", "label", "target", "targets")
# For an untrained head on a trained backbone. At the backbone's rate it would take thousands of steps.
_NEW_HEAD_LR = 1e-3


class Classifier(LightningModule):
    """Trains a model on `(images, labels)` batches, where a label is a class's index or a share for each class.

    A batch may also be a dictionary, as Hugging Face's are, with `pixel_values` or `image`, and `labels` or `label`.
    It logs `train_loss`, `val_loss`, `val_top1`, `val_top5` and their `test_` twins, with accuracy in percent.
    `val_balanced_top1` is the mean of the classes' accuracies.
    The arguments from `name` to `head_lr` are the keys of a config's `optim` section. One that is left out suits
    the weights: a trained vitpe model gets fine-tuning's learning rate. `hparams` shows what was chosen.

    Args:
        model: From `vitpe.create_model` or `vitpe.load`, or any module that turns images into logits.
        loss: A function of logits and labels, in place of cross-entropy. It gives a mean, or one value per image.
            With a regression loss, no accuracy is logged.
        metrics: torchmetrics to log as well, as `val_NAME` and `test_NAME`: one, a list, a dictionary by name or a
            `MetricCollection`. Each gets the logits and the labels.
        patch_drop: The share of each image's patches that a training step leaves out, and so does not pay for.
        resolution: Keys of a config's `resolution` section, such as `{"grow_from": 0.5}` or `{"sizes": [16, 32]}`.
            Each training batch is resized to its step's size.
        multi_label: Labels are `[N, classes]`, of 0 and 1. The loss is then binary cross-entropy, and the mean average
            precision is logged as `val_map`. One of vitpe's datamodules sets this itself.
        run_metadata: What `vitpe.train` stores of its run in each checkpoint. Leave it out in a Trainer of your own.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        name: str | None = None,
        lr: float | None = None,
        weight_decay: float | None = None,
        betas: tuple[float, float] | None = None,
        muon_momentum: float | None = None,
        warmup: float | None = None,
        schedule: str | None = None,
        layer_decay: float | None = None,
        label_smoothing: float | None = None,
        ema_decay: float | None = None,
        head_lr: float | None = None,
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        metrics: Metric | MetricCollection | Sequence[Metric] | Mapping[str, Metric] | None = None,
        patch_drop: float = 0.0,
        resolution: Mapping[str, Any] | None = None,
        multi_label: bool = False,
        run_metadata: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise UserError(f"Classifier takes a model, not {model!r}. Make one with vitpe.create_model.")
        # A compiled model is run but, being in a list, not registered, so that the checkpoint's keys stay the model's.
        self._compiled_model = [model] if model is not _uncompiled(model) else []
        self.model = _uncompiled(model)
        self._is_vit = isinstance(self.model, ViT)
        # Lightning leaves the mode as it finds it, and a model that was loaded is in eval mode.
        if not self.model.training:
            self.model.train()

        self.optim_config = _resolve_optim(
            self.model,
            name=name,
            lr=lr,
            weight_decay=weight_decay,
            betas=betas,
            muon_momentum=muon_momentum,
            warmup=warmup,
            schedule=schedule,
            layer_decay=layer_decay,
            label_smoothing=label_smoothing,
            ema_decay=ema_decay,
            head_lr=head_lr,
        )
        self.ema = None
        if self.optim_config.ema_decay:
            # Without the warm-up, a short run's average would be mostly its random start.
            self.ema = ModelEmaV3(self.model, self.optim_config.ema_decay, use_warmup=True)
            self.ema.requires_grad_(False)  # DDP would wait for its gradients.
        # Found now, since a strategy that shards the parameters hides their shapes.
        self._unsharded_roles = self._parameter_roles()
        self._has_new_head = self._is_vit and has_untrained_head(self.model)

        self.loss = loss
        self.metrics = EvalMetrics(metrics, is_regression=is_regression_loss(loss))
        self.class_weights: Tensor | None = None
        self.total_steps: int | None = None
        self.run_metadata = dict(run_metadata or {})
        self._compiled_batch_loss: Callable[..., Tensor] | None = None
        self._orthogonalize: Callable[..., list[Tensor]] = orthogonalize_stacks
        self._has_progress_bar = False
        self._is_resuming = False
        self._lacks_custom_loss = False

        resolution = dict(resolution or {})
        resolution_config = build_config(ResolutionConfig, resolution)
        self._check_arguments(patch_drop, resolution_config, has_resolution=bool(resolution))
        if loss is not None and label_smoothing and label_smoothing != OptimConfig.label_smoothing:
            warnings.warn("label_smoothing applies to the default loss, and not to yours.", stacklevel=2)
        self.patch_dropout = PatchDropout(patch_drop, resolution_config.max_patches)
        self.size_schedule = None
        if resolution_config.is_multi_size:
            self.size_schedule = SizeSchedule.from_config(resolution_config, self.model.size, self.model.patch)
        self.multi_label = multi_label or (self._is_vit and self.model.spec.multi_label)
        if self._is_vit:
            self.model.spec = replace(self.model.spec, multi_label=self.multi_label)

        other_hparams = {"patch_drop": patch_drop, "multi_label": multi_label, "resolution": resolution}
        self.save_hyperparameters(to_jsonable(asdict(self.optim_config) | other_hparams))

    def _check_arguments(self, patch_drop: float, resolution: ResolutionConfig, has_resolution: bool) -> None:
        needs_depths = self.optim_config.name == "muon" or self.optim_config.layer_decay != 1
        if needs_depths and not any(role.depth for role in self._unsharded_roles.values()):
            raise UserError("muon and layer_decay need to know the model's layers, as they do for vitpe's and timm's.")
        if not self._is_vit and (patch_drop or has_resolution):
            raise UserError("patch_drop and resolution need a model from vitpe.create_model or vitpe.load.")
        if self._is_vit and not self.model.spec.outputs and self.loss is None and type(self) is Classifier:
            raise UserError("The model has no head. Give it one: vitpe.create_model(..., num_classes=10).")
        require_range("patch_drop", patch_drop, 0, 0.99)
        if resolution.batch_follows or resolution.val_sizes:
            raise UserError("batch_follows and val_sizes are for the loaders to decide. vitpe.train takes them.")

    @property
    def averaged(self) -> Any:
        """The model that is validated: the moving average, if one is kept."""
        return self.model if self.ema is None else self.ema.module

    @property
    def _is_fitting(self) -> bool:
        with suppress(RuntimeError):  # There is no Trainer.
            return self.trainer.state.fn == "fit" and not self.trainer.state.stopped
        return False

    @property
    def _is_sharded(self) -> bool:
        return isinstance(self.trainer.strategy, FSDPStrategy | ModelParallelStrategy | DeepSpeedStrategy)

    # Steps

    def forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        """Return the logits. With `ema_decay`, a fit validates the moving average, and ends with it."""
        if self.ema is not None and not self.training and self._is_fitting:
            return self.ema.module(images)
        model = self._compiled_model[0] if self._compiled_model else self.model
        if self._is_vit:
            return model(images, kept, prune_last_block=self.training)
        return model(images)

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return a mean loss, or one for each image. Labels are smoothed, and classes weighted, only while training."""
        if is_regression_loss(self.loss) and labels.numel() == logits.numel():
            # torch would broadcast [N] targets against [N, 1] outputs, and train on every pair of images.
            labels = labels.reshape(logits.shape).to(logits.dtype)
        if self.loss is not None:
            return self.loss(logits, labels)
        if not self.training:
            return classification_loss(logits, labels, self.multi_label)
        return classification_loss(
            logits, labels, self.multi_label, self.optim_config.label_smoothing, self.class_weights
        )

    def batch_loss(self, images: Tensor, keep_indices: Tensor | None, labels: Tensor) -> Tensor:
        """Return the sum of the images' losses. This has no side effect, so that it can be compiled."""
        logits = self(images) if keep_indices is None else self(images, keep_indices)
        return per_image_loss(self.compute_loss(logits.float(), labels), images).sum()

    def compile_step(self, compiler: StepCompiler) -> None:
        """Compile the forward pass with its loss, and Muon's orthogonalisation."""
        keep_counts = {self.patch_dropout.num_kept(self.model.grid_at(size)) for size in compiler.sizes}
        self._compiled_batch_loss = compiler.compile_loss(self.batch_loss, num_patches_varies=len(keep_counts) > 1)
        self._orthogonalize = compiler.compile_muon(orthogonalize_stacks)

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = _unpack(batch)
        if self.size_schedule is not None:
            size = self.size_schedule.size_at(self.global_step, self.total_steps)
            if images.shape[2:] != size:
                images = resize_batch(images, size, self.model.preprocessing.interpolation).to(images.dtype)
        keep_indices = None
        if self.patch_dropout.is_enabled:
            grid = self.model.grid_at(tuple(images.shape[2:]))
            keep_indices = self.patch_dropout.sample(len(images), grid, images.device)

        # A planned step may have batches of unequal length, over its ranks and its accumulation.
        loss_weight = batch.loss_weight if isinstance(batch, ScheduledBatch) else 1 / len(images)
        batch_loss = self._compiled_batch_loss or self.batch_loss
        # Contiguous, because a graph is compiled for one layout.
        loss = batch_loss(images.contiguous(), keep_indices, labels) * loss_weight
        self.log("train_loss", loss, prog_bar=self._has_progress_bar, batch_size=len(images))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Log the metrics, and return the logits, which callbacks get as `outputs`."""
        return self._eval_step("val", batch, dataloader_idx)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Log the metrics, and return the logits."""
        return self._eval_step("test", batch, dataloader_idx)

    def predict_step(self, batch: Batch | Tensor, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Return the logits, for images with or without labels."""
        if isinstance(batch, Mapping):
            return self(_find_in_batch(batch, _IMAGE_KEYS)).float()
        images = batch if isinstance(batch, Tensor) else batch[0]
        return self(images).float()

    def _eval_step(self, stage: str, batch: Batch, dataloader_idx: int) -> Tensor:
        images, labels = _unpack(batch)
        if len(images):
            logits = self(images).float()
            losses = per_image_loss(self.compute_loss(logits, labels), images)
        else:
            # A rank may be left with no image. A blank one tells it the number of classes.
            logits = self(images.new_zeros(1, *images.shape[1:])).float()[:0]
            losses = logits.new_zeros(0)

        suffix = self.metrics.loader_suffix(dataloader_idx, images)
        headline = f"{stage}_{'map' if self.multi_label else 'top1'}{suffix}"
        for name in self.metrics.update_all(stage, suffix, logits, labels, losses, self.multi_label):
            metric: Any = self.metrics[name]
            self.log(
                name,
                metric,
                prog_bar=name == headline,
                add_dataloader_idx=False,
                batch_size=1,
                metric_attribute=f"metrics.{name}",
            )
        return logits

    # Optimization

    def configure_optimizers(self) -> Any:
        """Create the optimizer and its schedule. A parameter that a subclass adds has the head's learning rate."""
        # Lightning's learning rate finder writes to the hyperparameters.
        config = replace(self.optim_config, lr=self.hparams.get("lr") or self.optim_config.lr)
        if config.head_lr is None and config.lr < _NEW_HEAD_LR and self._needs_head_lr():
            self._set_head_lr(_NEW_HEAD_LR)
        config = replace(config, head_lr=self.optim_config.head_lr)
        roles = self._parameter_roles()
        if self._is_sharded:
            if config.name == "muon" or self.ema is not None:
                raise UserError(
                    "muon and ema_decay need whole weights on each device. Use DDP, or adamw with no average."
                )
            roles |= self._unsharded_roles

        parameters = []
        for name, parameter in self.named_parameters():
            # A callback may unfreeze weights later. `vitpe.train` never does, and stores no state for frozen ones.
            stays_frozen = bool(self.run_metadata) or name.startswith("ema.")
            if parameter.requires_grad or not stays_frozen:
                parameters.append((parameter, roles.get(unwrapped_name(name), roles[name])))
        optimizer = create_optimizer(
            parameters,
            config,
            fused=can_fuse_optimizer(self),
            orthogonalize=partial(self._orthogonalize, dtype=muon_dtype(self)),
        )

        # A value that a bar shows makes the host wait for the device.
        self._has_progress_bar = self.trainer.progress_bar_callback is not None
        steps = self.trainer.estimated_stepping_batches
        self.total_steps = int(steps) if 0 <= steps < float("inf") else None
        if self.total_steps is None:
            if config.schedule != "constant":
                message = "The run has no known length, so its learning rate is constant. Give the Trainer max_steps."
                warnings.warn(message, stacklevel=2)
            return optimizer
        scheduler = create_scheduler(optimizer, config, self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def configure_gradient_clipping(
        self, optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None
    ) -> None:
        clip_gradients(self, optimizer, gradient_clip_val, gradient_clip_algorithm)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        if self.ema is not None:
            self.ema.update(self.model, self.global_step)

    def _needs_head_lr(self) -> bool:
        """Return whether the head is untrained, and will not start from a probe."""
        if not self._has_new_head or self._is_resuming:
            return False
        has_datamodule = isinstance(getattr(self.trainer, "datamodule", None), ImageDataModule)
        return self._is_sharded or not (has_datamodule and has_zero_head(self.model))

    def _set_head_lr(self, head_lr: float | None) -> None:
        self.optim_config = replace(self.optim_config, head_lr=head_lr)
        self.hparams["head_lr"] = head_lr

    def _parameter_roles(self) -> dict[str, ParamRole]:
        model_roles = parameter_roles(_uncompiled(self.model))
        return parameter_roles(self) | {f"model.{name}": role for name, role in model_roles.items()}

    # The start and the end of a fit

    def on_fit_start(self) -> None:
        self.class_weights = None
        data = getattr(self.trainer, "datamodule", None)
        if isinstance(data, ImageDataModule):
            self._follow_datamodule(data)
        # Lightning leaves the mode as it finds it.
        if not self.training:
            self.train()
        if self.ema is not None and not self._is_resuming:
            self.ema.set(self.model)
        self._is_resuming = False
        self._has_new_head = False

    def _follow_datamodule(self, data: ImageDataModule) -> None:
        """Take the kind of labels and the class weights from a datamodule, and fit a new head on its images."""
        self.multi_label = data.multi_label
        self.hparams["multi_label"] = data.multi_label
        if self.loss is None:
            weights = data.class_weights
            if weights is not None:
                self.class_weights = weights.to(self.trainer.strategy.root_device)
        elif data.config.balance == "loss" and not data.class_weights_were_read:
            raise UserError(
                'balance="loss" cannot weigh a loss of your own. Give your loss the datamodule\'s class_weights, '
                'or use balance="sample".'
            )
        if self._is_vit and not self._is_sharded and has_zero_head(self.model):
            fit_head_in_trainer(self.model, data, self.trainer.strategy)

    def on_train_start(self) -> None:
        if self._lacks_custom_loss:
            raise UserError(
                "The checkpoint was trained with a loss of your own, which it does not store. Pass it again as loss=, "
                "or pass loss=torch.nn.CrossEntropyLoss() to change to that."
            )
        loader = self.trainer.train_dataloader
        self._check_loaders(loader)
        if self._is_vit and not isinstance(loader, Loader) and self.model.provenance.knows_preprocessing is None:
            self.model.provenance = replace(self.model.provenance, knows_preprocessing=False)

    def on_validation_start(self) -> None:
        self._check_loaders(self.trainer.val_dataloaders)

    def on_test_start(self) -> None:
        self._check_loaders(self.trainer.test_dataloaders)

    def on_predict_start(self) -> None:
        self._check_loaders(self.trainer.predict_dataloaders)

    def _check_loaders(self, loaders: Any) -> None:
        if not isinstance(loaders, list | tuple):
            loaders = [loaders]
        for loader in loaders:
            if not isinstance(loader, Loader):
                continue
            self.multi_label = loader.split.multi_label
            if self._is_vit and not getattr(self.trainer, "datamodule", None):
                _match_loader(self.model, loader, self._is_fitting)

    def on_train_end(self) -> None:
        """Give the model its moving average, and record how it was trained."""
        if self.ema is not None:
            _uncompiled(self.model).load_state_dict(self.ema.module.state_dict())
        if self._is_vit:
            recipe = self.run_metadata.get("recipe")
            self.model.provenance = replace(
                self.model.provenance,
                # A fit of the user's own may have been a dry run, after which the weights are as random as before.
                trained=self.model.provenance.trained or recipe is not None,
                recipe=recipe,
                weights="last" if self.ema is None else "ema",
                history={},
            )

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Describe the model in the checkpoint, so that every command can open it."""
        # A subclass's save_hyperparameters() also takes the model and the loss, which would be pickled as code.
        hparams = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        for key in ("model", "loss"):
            if callable(hparams.get(key)):
                del hparams[key]
        hparams.pop("metrics", None)
        checkpoint["own_loss"] = self.loss is not None
        checkpoint["averaged"] = self.ema is not None and self._is_fitting
        if self._is_vit:
            weights = "ema" if checkpoint["averaged"] else "last"
            checkpoint[native.KEY] = native.describe_checkpoint(self.model, weights, self.run_metadata)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adapt the stored weights to this module. Outside a fit, the moving average becomes the model."""
        self._is_resuming = self._is_fitting
        if self.model is _uncompiled(self.model):
            checkpoint["state_dict"] = native.strip_compile_prefix(checkpoint["state_dict"])
        if not has_lora(self.model):
            checkpoint["state_dict"] = merge_lora_state_dict(checkpoint["state_dict"])
        if self._is_resuming:
            # It decides the optimizer's groups, which have to be those of the stored state.
            self._set_head_lr(checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {}).get("head_lr"))
        state_dict = checkpoint["state_dict"]
        self._lacks_custom_loss |= bool(checkpoint.get("own_loss")) and self.loss is None
        uses_average = not self._is_fitting and checkpoint.get("averaged", True)
        for key in list(state_dict):
            if self._lacks_custom_loss and key.startswith("loss."):
                del state_dict[key]
            elif uses_average and key.startswith("ema.module."):
                state_dict[key.replace("ema.module.", "model.", 1)] = state_dict[key]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Load a module from its checkpoint alone, or a run's. Pass a model that is not vitpe's as `model=`."""
        kwargs.setdefault("weights_only", True)
        if isinstance(checkpoint_path, str | os.PathLike) and Path(checkpoint_path).is_file():
            require_intact(Path(checkpoint_path))
        checkpoint = TorchCheckpointIO().load_checkpoint(checkpoint_path, weights_only=kwargs["weights_only"])
        if "model" not in kwargs and native.KEY in checkpoint:
            model = native.read_native(checkpoint, checkpoint_path).model
            model.provenance = replace(model.provenance, name=str(checkpoint_path))
            kwargs = migrations.upgrade_hyperparameters(checkpoint, checkpoint[native.KEY]) | kwargs | {"model": model}
        try:
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        except TypeError as error:
            if "multiple values for argument 'model'" not in str(error):
                raise
        # A subclass that makes its own model, and passes its other keywords on.
        del kwargs["model"]
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)


def _unpack(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return a batch's images and labels."""
    if isinstance(batch, Mapping):
        return _find_in_batch(batch, _IMAGE_KEYS), _find_in_batch(batch, _LABEL_KEYS)
    if isinstance(batch, Tensor) or len(batch) < 2:
        raise UserError("The batch has no labels. A loader has to give (images, labels), or a dictionary of those.")
    return batch[0], batch[1]


def _find_in_batch(batch: Mapping[str, Any], keys: Sequence[str]) -> Tensor:
    """Return the tensor that a dictionary holds under one of some keys."""
    present = [key for key in keys if isinstance(batch.get(key), Tensor)]
    if len(present) != 1:
        raise UserError(
            f"A batch needs a tensor under exactly one of the keys {', '.join(keys)}, and its keys are "
            f"{first_few(list(map(str, batch)), 8)}. Rename or drop one in the loader's collate_fn."
        )
    return batch[present[0]]


def _uncompiled(model: nn.Module) -> Any:
    """Undo torch.compile. timm's `unwrap_model` would also enter a child of the user's that is named `module`."""
    return getattr(model, "_orig_mod", model)


def _resolve_optim(model: nn.Module, **arguments: Any) -> OptimConfig:
    """Build the optimizer's config from the arguments that are not None, over the defaults that suit the weights."""
    defaults = {}
    if isinstance(model, ViT) and model.provenance.trained:
        defaults = finetune_optim(model.provenance.recipe)
    overrides = {key: value for key, value in arguments.items() if value is not None}
    return build_config(OptimConfig, defaults | overrides)


def _match_loader(model: ViT, loader: Loader, is_fitting: bool) -> None:
    """Check a loader that was taken out of a datamodule by hand. A new model takes on what it serves."""
    if is_fitting and model.classes == placeholder_names(len(loader.classes)):
        model.classes = loader.classes
    if is_fitting and model.provenance.knows_preprocessing is None:
        model.preprocessing = loader.preprocessing
    has_other_classes = model.classes not in (loader.classes, placeholder_names(model.num_classes))
    if has_other_classes or loader.preprocessing != model.preprocessing:
        raise UserError(
            f"The loader serves {loader.preprocessing}, of {first_few(loader.classes)}. The model expects "
            f"{model.preprocessing}, of {first_few(model.classes)}. Give the Trainer the datamodule, or call its "
            "follow(model) before you take the loaders."
        )

"""The LightningModule, for vitpe's own runs and for anyone's Trainer."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitpe.config.schema import OptimConfig, fine_tuning_optim
from vitpe.data.class_map import unnamed
from vitpe.data.config import ResolutionConfig
from vitpe.data.datamodule import ImageDataModule
from vitpe.data.loading.loaders import Loader
from vitpe.errors import UserError, first_few, require_range
from vitpe.evaluation.metrics import rank_scores, softmax_logits
from vitpe.models.param_groups import parameters_with_roles
from vitpe.models.vit import ViT
from vitpe.training.checkpointed import CheckpointedModule
from vitpe.training.eval_metrics import BalancedAccuracy, EvalMetrics, MeanAveragePrecision, mean
from vitpe.training.new_head import fit_head
from vitpe.training.patch_drop import PatchDrop
from vitpe.training.step_sizes import StepSizes
from vitpe.utils.hardware import Hardware
from vitpe.utils.settings import build_config, to_jsonable

Batch = tuple[Tensor, Tensor]


class Classifier(CheckpointedModule):
    """Trains a model on `(images, labels)` batches, where a label is a class's index or a share for each class.

    It logs `train_loss`, `val_loss`, `val_top1`, `val_top5` and their `test_` twins, with accuracy in percent.
    `val_balanced_top1` is the mean of the classes' accuracies.
    The arguments from `name` to `ema_decay` are the keys of a config's `optim` section. One that is left out suits
    the weights: a trained vitpe model gets fine-tuning's rate. `hparams` shows what was chosen.

    Args:
        model: From `vitpe.create_model` or `vitpe.load`, or any module that turns images into logits.
        loss: A function of logits and labels, in place of cross-entropy. It gives a mean, or one value per image.
        patch_drop: The share of each image's patches that a training step leaves out, and so does not pay for.
        resolution: Keys of a config's `resolution` section, such as `{"grow_from": 0.5}` or `{"sizes": [16, 32]}`.
            Each training batch is resized to its step's size.
        multi_label: Labels are `[N, classes]`, of 0 and 1. The loss is then binary cross-entropy, and the mean average
            precision is logged as `val_map`. One of vitpe's datamodules sets this itself.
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
        loss: Callable[[Tensor, Tensor], Tensor] | None = None,
        patch_drop: float = 0.0,
        resolution: Mapping[str, Any] | None = None,
        multi_label: bool = False,
    ) -> None:
        said = {key: value for key, value in locals().items() if key in asdict(OptimConfig()) and value is not None}
        if not isinstance(model, nn.Module):
            raise UserError(f"Classifier takes a model, not {model!r}. Make one with vitpe.create_model.")
        # What torch.compile gives is run but not registered, so that the checkpoint's keys stay the model's.
        compiled, model = ([model] if hasattr(model, "_orig_mod") else []), getattr(model, "_orig_mod", model)
        vit = model if isinstance(model, ViT) else None
        defaults = fine_tuning_optim(vit.provenance.recipe) if vit and vit.provenance.trained else {}
        super().__init__(model, build_config(OptimConfig, defaults | said), loss)
        if vit is None and (patch_drop or resolution):
            raise UserError("patch_drop and resolution need a model from vitpe.create_model or vitpe.load.")
        if vit and not vit.spec.outputs and loss is None and type(self) is Classifier:
            raise UserError("The model has no head. Give it one: vitpe.create_model(..., num_classes=10).")
        if loss is not None and label_smoothing and label_smoothing != OptimConfig.label_smoothing:
            warnings.warn("label_smoothing applies to the default loss, and not to yours.", stacklevel=2)
        require_range("patch_drop", patch_drop, 0, 0.99)
        sizes = build_config(ResolutionConfig, dict(resolution or {}))
        if sizes.batch_follows or sizes.val_sizes:
            raise UserError("batch_follows and val_sizes are for the loaders to decide. vitpe.train takes them.")
        self.save_hyperparameters(
            to_jsonable(
                asdict(self.optim)
                | {"patch_drop": patch_drop, "multi_label": multi_label, "resolution": dict(resolution or {})}
            )
        )
        self.metrics, self._compiled = EvalMetrics(), compiled
        self.patch_drop = PatchDrop(patch_drop, sizes.max_patches)
        self._step_sizes = (
            StepSizes(sizes, vit) if vit and (sizes.sizes or sizes.range or sizes.grow_from < 1) else None
        )
        self.multi_label = multi_label or bool(vit and vit.spec.multi_label)
        self.class_weights: Tensor | None = None
        if vit:
            vit.spec = replace(vit.spec, multi_label=self.multi_label)
        # A run of vitpe's own sets this factor on each image's loss, since its steps may have several batches.
        self.image_weight: float | None = None

    def forward(self, images: Tensor, kept: Tensor | None = None) -> Tensor:
        """Logits. With `ema_decay`, a fit validates the moving average, and ends with it."""
        if self.ema is not None and not self.training and self.in_fit:
            return self.ema.module(images)
        model = self._compiled[0] if self._compiled else self.model
        return model(images, kept, lean=self.training) if self._is_vit else model(images)

    def compute_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """A mean, or one value for each image. Labels are smoothed, and classes weighted, only while training."""
        if self.loss is not None:
            return self.loss(logits, labels)
        smoothing, weights = (self.optim.label_smoothing, self.class_weights) if self.training else (0.0, None)
        if self.multi_label:
            return F.binary_cross_entropy_with_logits(
                logits, labels.float(), pos_weight=weights, reduction="none"
            ).mean(1)
        labels = _as_indices(labels)
        losses = _cross_entropy(softmax_logits(logits), labels, smoothing)
        # By each image's own class. As cross_entropy's weight, it would pull smoothed labels towards the rare classes.
        return (
            losses
            if weights is None
            else losses * (labels @ weights if labels.ndim == 2 else weights[labels.clamp_min(0)])
        )

    def batch_loss(self, images: Tensor, kept: Tensor | None, labels: Tensor) -> Tensor:
        """The sum over the images. It has no side effect, so a run can compile it."""
        logits = self(images) if kept is None else self(images, kept)
        return _per_image(self.compute_loss(logits.float(), labels), images).sum()

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        images, labels = batch[:2]
        if self._step_sizes is not None:
            images = self._step_sizes.resized(images, self.global_step, self.steps)
        kept = None
        if self.patch_drop.applies:
            kept = self.patch_drop.draw(len(images), self.model.grid_at(tuple(images.shape[2:])), images.device)
        weight = 1 / len(images) if self.image_weight is None else self.image_weight
        # Contiguous, because a graph is compiled for one layout.
        loss = self.batch_loss(images.contiguous(), kept, labels) * weight
        self.log("train_loss", loss, prog_bar=self.has_progress_bar, batch_size=len(images))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score("val", batch, dataloader_idx)

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._score("test", batch, dataloader_idx)

    def predict_step(self, batch: Batch | Tensor, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Logits, for images with or without labels."""
        return self(batch if isinstance(batch, Tensor) else batch[0]).float()

    def _score(self, stage: str, batch: Batch, loader: int) -> None:
        images, labels = batch[:2]
        # A rank may be left with no image, and a blank tells it the number of classes.
        logits = self(images if len(images) else images.new_zeros(1, *images.shape[1:])).float()[: len(images)]
        loss = _per_image(self.compute_loss(logits, labels), images) if len(images) else logits.new_zeros(0)
        if self.multi_label:
            truth = labels > 0.5
        else:
            logits, truth = _for_ranking(logits, _as_indices(labels))
        hits = {name: 100.0 * own for name, own in rank_scores(logits, truth).items()}
        updates: dict[str, Any] = {name: (mean, values) for name, values in ({"loss": loss} | hits).items()}
        if self.multi_label:
            updates["map"] = (MeanAveragePrecision, logits, labels)
        else:
            updates["balanced_top1"] = (partial(BalancedAccuracy, logits.shape[1]), hits["top1"], truth)
        suffix, shown = self.metrics.suffix(loader, images), "map" if self.multi_label else "top1"
        for measure, update in updates.items():
            name = f"{stage}_{measure}{suffix}"
            options: dict[str, Any] = {"prog_bar": measure == shown, "add_dataloader_idx": False, "batch_size": 1}
            self.log(name, self.metrics.add(name, *update), metric_attribute=f"metrics.{name}", **options)

    def on_fit_start(self) -> None:
        data, self.class_weights = getattr(self.trainer, "datamodule", None), None
        if isinstance(data, ImageDataModule):
            self.multi_label = self.hparams["multi_label"] = data.multi_label
            if self.loss is None:
                weights = data.class_weights
                self.class_weights = None if weights is None else weights.to(self.trainer.strategy.root_device)
            elif data.config.balance == "loss" and not data.class_weights_were_taken:
                raise UserError(
                    'balance="loss" cannot weigh a loss of your own. Give your loss the datamodule\'s class_weights, '
                    'or use balance="sample".'
                )
            if self._is_vit and not self.is_sharded:
                self._start_a_new_head(data)
        super().on_fit_start()

    def _start_a_new_head(self, data: ImageDataModule) -> None:
        """As in `vitpe finetune`, a new head on trained weights starts from a linear probe."""
        head = [weight for weight, role in parameters_with_roles(self.model) if role.in_head]
        if self.model.provenance.trained and self.model.classes and not any(weight.any() for weight in head):
            modes = {part: part.training for part in self.model.modules()}
            fit_head(self.model.eval(), data.train_split, Hardware(self.device, torch.float32), data.config.workers)
            for part, mode in modes.items():
                part.training = mode
            # The ranks' kernels may round differently, and DDP has compared the weights already.
            for weight in head:
                weight.data.copy_(self.trainer.strategy.broadcast(weight.detach().cpu()))

    def on_train_start(self) -> None:
        super().on_train_start()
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
        for loader in loaders if isinstance(loaders, list | tuple) else [loaders]:
            if not isinstance(loader, Loader):
                continue
            self.multi_label = loader.batches.split.multi_label
            if self._is_vit and not getattr(self.trainer, "datamodule", None):
                self._match_loader(loader)

    def _match_loader(self, loader: Loader) -> None:
        """Check a loader that was taken out of a datamodule by hand. A new model takes on what it serves."""
        model = self.model
        if self.in_fit and model.classes == unnamed(len(loader.classes)):
            model.classes = loader.classes
        if self.in_fit and model.provenance.knows_preprocessing is None:
            model.preprocessing = loader.preprocessing
        has_other_classes = model.classes not in (loader.classes, unnamed(model.num_classes))
        if has_other_classes or loader.preprocessing != model.preprocessing:
            raise UserError(
                f"The loader serves {loader.preprocessing}, of {first_few(loader.classes)}. The model expects "
                f"{model.preprocessing}, of {first_few(model.classes)}. Give the Trainer the datamodule, or call its "
                "follow(model) before you take the loaders."
            )


def _cross_entropy(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Return each image's loss, for class indices or for `[N, classes]` soft labels."""
    if labels.ndim != 2 or not labels.is_floating_point():
        return F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)
    # In torch 2.11, F.cross_entropy with soft labels would make the model compile again for each batch size.
    targets = labels * (1 - smoothing) + smoothing / logits.shape[1]
    return -(targets * logits.log_softmax(1)).sum(1)


def _as_indices(labels: Tensor) -> Tensor:
    """Some data sets give a column of indices."""
    return labels[:, 0] if labels.ndim == 2 and labels.shape[1] == 1 else labels


def _for_ranking(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """A score for each class, and one class for each image, without those that cross-entropy passes over."""
    if logits.shape[1] == 1:  # One output, for yes.
        logits, labels = softmax_logits(logits), labels.round()
    truth = labels.argmax(1) if labels.ndim == 2 else labels.long()
    return logits[truth >= 0], truth[truth >= 0]


def _per_image(loss: Tensor, images: Tensor) -> Tensor:
    return loss if loss.ndim == 1 else loss.mean().expand(images.shape[0])

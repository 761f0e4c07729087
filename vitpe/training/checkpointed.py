"""The part of a LightningModule that makes its checkpoints describe the model, so that each is a SOURCE."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch import Tensor, nn

from vitpe.checkpoints import native
from vitpe.checkpoints.integrity import require_intact
from vitpe.config.schema import OptimConfig
from vitpe.errors import UserError
from vitpe.models.vit import ViT
from vitpe.training.optimised import OptimisedModule


class CheckpointedModule(OptimisedModule):
    def __init__(self, model: nn.Module, optim: OptimConfig, loss: Callable[[Tensor, Tensor], Tensor] | None) -> None:
        super().__init__(model, optim)
        self.loss, self._is_vit = loss, isinstance(model, ViT)
        self._lacks_its_loss = False

    def on_train_start(self) -> None:
        if self._lacks_its_loss:
            raise UserError(
                "The checkpoint was trained with a loss of your own, which it does not store. Pass it again as loss=, "
                "or pass loss=torch.nn.CrossEntropyLoss() to change to that."
            )

    def on_train_end(self) -> None:
        super().on_train_end()
        if self._is_vit:
            made, recipe = self.model.provenance, self.run_record.get("recipe")
            # A fit of the user's own may have been a dry run, after which the weights are as random as before.
            trained, weights = made.trained or recipe is not None, "last" if self.ema is None else "ema"
            self.model.provenance = replace(made, trained=trained, recipe=recipe, weights=weights, history={})

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        # A subclass's save_hyperparameters() also takes the model and the loss, which would be pickled as code.
        saved = checkpoint.get(self.CHECKPOINT_HYPER_PARAMS_KEY, {})
        for key in {"model", "loss"} & set(saved):
            if callable(saved[key]):
                del saved[key]
        checkpoint["own_loss"], checkpoint["averaged"] = self.loss is not None, self.ema is not None and self.in_fit
        if self._is_vit:
            weights = "ema" if checkpoint["averaged"] else "last"
            checkpoint[native.KEY] = native.describe(self.model, weights, self.run_record)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        state = checkpoint["state_dict"]
        if not hasattr(self.model, "_orig_mod"):
            state = checkpoint["state_dict"] = native.uncompiled(state)
        if checkpoint.get("own_loss") and self.loss is None:
            self._lacks_its_loss = True
            for key in [key for key in state if key.startswith("loss.")]:
                del state[key]
        if not self.in_fit and checkpoint.get("averaged", True):
            state |= {
                key.replace("ema.module.", "model.", 1): state[key]
                for key in list(state)
                if key.startswith("ema.module.")
            }

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """Needs nothing but the file, which may also be a run's. A model that is not vitpe's is passed as `model=`."""
        kwargs.setdefault("weights_only", True)
        if isinstance(checkpoint_path, str | os.PathLike) and Path(checkpoint_path).is_file():
            require_intact(Path(checkpoint_path))
        content = TorchCheckpointIO().load_checkpoint(checkpoint_path, weights_only=kwargs["weights_only"])
        if "model" not in kwargs and native.KEY in content:
            kwargs["model"] = native.read_native(content, checkpoint_path).model
            kwargs["model"].provenance = replace(kwargs["model"].provenance, name=str(checkpoint_path))
            if cls.CHECKPOINT_HYPER_PARAMS_KEY not in content:  # A run of format 1.
                kwargs = content[native.KEY]["recipe"]["optim"] | kwargs
        try:
            return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)
        except TypeError as error:
            if "multiple values for argument 'model'" not in str(error):
                raise
        # A subclass that makes its own model, and passes its other keywords on.
        del kwargs["model"]
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

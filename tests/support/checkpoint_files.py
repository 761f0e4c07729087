"""Checkpoints as people's own training code writes them."""

from pathlib import Path

import lightning
import numpy as np
import torch
from torch import nn

from tests.support.builders import NAME, TINY, own_trainer, tiny_timm
from vitpe.checkpoints.load import read_source
from vitpe.models.config import Architecture

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def read(path="a.ckpt", name=NAME, weights=None):
    return read_source(path, Architecture(name, TINY, weights=weights))


def features(name=NAME, **args):
    return tiny_timm(name, num_classes=0, **args)


def under(prefix, module):
    return {prefix + key: value for key, value in module.state_dict().items()}


class OwnModule(lightning.LightningModule):
    def __init__(self, parts, rate=np.float64(0.1), root=Path("data")):  # noqa: B008
        super().__init__()
        self.save_hyperparameters(ignore="parts")
        self.parts = list(parts)
        for name, part in parts.items():
            self.add_module(name, part)
        self.criterion = nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, images):
        for name in self.parts:
            images = self.get_submodule(name)(images)
        return images

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)


def train_with_lightning(callbacks=(), **parts):
    module, trainer = OwnModule(parts).train(), own_trainer(callbacks=list(callbacks))
    trainer.fit(module, torch.utils.data.DataLoader(IMAGES))
    trainer.save_checkpoint("a.ckpt")
    return module.eval()

"""Checkpoints as users' own training code writes them, and timm's predictions for image files."""

from argparse import Namespace
from pathlib import Path

import lightning
import numpy as np
import timm
import torch
from timm.data import ImageDataset
from timm.utils import CheckpointSaver, ModelEmaV3
from torch import nn

import vitpe
from tests.support.builders import NAME, TINY, assert_same_outputs, own_trainer, shake, tiny_timm
from vitpe.checkpoints.load import read_source
from vitpe.checkpoints.state_dict.weight_sets import iter_tensors
from vitpe.checkpoints.weights_file import read_weights_file
from vitpe.models.config import Architecture

IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def read_tiny(path="a.ckpt", name=NAME, weights=None):
    """Return the `Source` of a bare file that holds a tiny ViT, with none of `vitpe.load`'s refusals."""
    return read_source(path, Architecture(name, TINY, weights=weights))


def load_tiny(path, name=NAME, **options):
    return vitpe.load(path, name=name, args=TINY, **options)


def tiny_backbone(name=NAME, **args):
    return tiny_timm(name, num_classes=0, **args)


def prefixed_state(prefix, module):
    return {prefix + key: tensor for key, tensor in module.state_dict().items()}


def assert_source_matches(source, oracle):
    assert_same_outputs(source.model(IMAGES), oracle(IMAGES))


def assert_every_tensor_is_kept_or_dropped(source, path):
    stored = list(iter_tensors(read_weights_file(Path(path))))
    assert len(source.model.state_dict()) + len(source.dropped) == len(stored)


class UserModule(lightning.LightningModule):
    """Runs its parts in order. Its hyperparameters are of classes that torch's safe loader refuses."""

    def __init__(self, parts, lr=np.float64(0.1), root=Path("data")):  # noqa: B008
        super().__init__()
        self.save_hyperparameters(ignore="parts")
        self.part_names = list(parts)
        for name, part in parts.items():
            self.add_module(name, part)
        self.criterion = nn.CrossEntropyLoss(torch.ones(3))

    def forward(self, images):
        for name in self.part_names:
            images = self.get_submodule(name)(images)
        return images

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.hparams.lr, momentum=0.9)


def train_with_lightning(callbacks=(), **parts):
    """Train a `UserModule` for an epoch, save it as a.ckpt, and return it."""
    module = UserModule(parts).train()
    trainer = own_trainer(callbacks=list(callbacks))
    trainer.fit(module, torch.utils.data.DataLoader(IMAGES))
    trainer.save_checkpoint("a.ckpt")
    return module.eval()


def train_with_timm(model=NAME, **script_args):
    """Take a step and save as timm's train.py does, with an EMA. Return the live model, its arguments and the file."""
    defaults = dict.fromkeys(("img_size", "input_size", "mean", "std", "crop_pct", "gp", "in_chans"))
    defaults |= {"model": model, "interpolation": "", "model_kwargs": TINY | {"img_size": 16}}
    args = Namespace(**defaults | script_args)
    live = shake(timm.create_model(model, num_classes=5, global_pool=args.gp, **args.model_kwargs))
    optimizer = torch.optim.AdamW(live.parameters())
    sum(parameter.sum() for parameter in live.parameters()).backward()
    optimizer.step()
    ema = shake(ModelEmaV3(live))
    CheckpointSaver(live, optimizer, args, ema, checkpoint_dir=".").save_checkpoint(0, metric=1.0)
    return live, args, "model_best.pth.tar"


def timm_predictions(model, files, names, data_config, sigmoid=False):
    """Predict as timm's inference.py does, whose dataset opens each file and converts it to RGB."""
    dataset = ImageDataset(str(Path(files[0]).parent), transform=timm.data.create_transform(**data_config))
    with torch.no_grad():
        logits = model.eval()(torch.stack([image for image, _ in dataset]))
    probabilities = logits.sigmoid() if sigmoid else logits.softmax(1)
    return [dict(zip(names, row, strict=True)) for row in probabilities.tolist()]


def draw_timm_data_config(rng):
    return {
        "mean": rng.choice([None, [0.2, 0.4, 0.6], [0.3]]),
        "std": rng.choice([None, [0.3, 0.2, 0.4]]),
        "crop_pct": rng.choice([None, 1.0, 0.83]),
        "crop_mode": rng.choice([None, "squash", "border"]),
        "interpolation": rng.choice(["", "bilinear", "nearest", "lanczos"]),
        "input_size": [3, 16, rng.choice([16, 24])],
    }

"""What several of the training tests share."""

from pathlib import Path

import torch
from lightning import Trainer
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from tests.support.builders import read_checkpoint, read_csv, weights


def random_loader(num_images=40, num_classes=3, side=16, batch_size=16):
    """Return a plain torch loader of noise. The same arguments give the same images."""
    images = torch.randn(num_images, 3, side, side, generator=torch.Generator().manual_seed(num_images))
    labels = torch.arange(num_images) % num_classes
    return DataLoader(TensorDataset(images, labels), batch_size)


def raising(error):
    """Return a function that raises `error`, whatever its arguments."""

    def fail(*args):
        raise error

    return fail


def fake_val_top1(monkeypatch, scores_by_epoch):
    """Make callbacks see these validation scores. Lightning would overwrite one that was written into its metrics."""
    read_metrics = Trainer.callback_metrics.fget

    def with_fake_score(trainer):
        return read_metrics(trainer) | {"val_top1": torch.tensor(scores_by_epoch[trainer.current_epoch])}

    monkeypatch.setattr(Trainer, "callback_metrics", property(with_fake_score))


def saved_step(folder, name="last.ckpt"):
    return read_checkpoint(Path(folder, name))["global_step"]


def assert_same_weights(folder, other_folder, name="last.ckpt"):
    assert_close(weights(folder, name), weights(other_folder, name), rtol=0, atol=0)


def assert_same_metrics(folder, other_folder):
    """Compare two runs' metrics.csv, apart from their speed."""

    def read_rows(run_folder):
        return [row | {"images_per_second": ""} for row in read_csv(Path(run_folder, "metrics.csv"))]

    assert read_rows(folder) == read_rows(other_folder)

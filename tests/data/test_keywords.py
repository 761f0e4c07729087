"""The datamodules under LightningCLI."""

from dataclasses import fields
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import yaml
from lightning import LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import vitpe
from vitpe.data.config import DataConfig
from vitpe.data.keywords import DataKeywords

KEYS = {field.name for field in fields(DataConfig)}
TRAINER = {"accelerator": "cpu", "max_steps": 1, "logger": False, "enable_progress_bar": False}


class Linear(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3 * 8 * 8, 3)

    def training_step(self, batch, batch_idx):
        images, labels = batch
        return F.cross_entropy(self.layer(images.flatten(1)), labels)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.fixture(autouse=True)
def _no_arguments(monkeypatch):
    monkeypatch.setattr("sys.argv", ["script.py"])


def run_cli(datamodule, *args, **options):
    return LightningCLI(
        Linear, datamodule, args=list(args), trainer_defaults=TRAINER, seed_everything_default=False, **options
    )


def test_the_keywords_are_the_configs_keys():
    assert set(DataKeywords.__annotations__) == KEYS - {"dataset", "batch_size"}


@pytest.mark.parametrize("name", ["ImageDataModule", "CIFAR10DataModule", "CIFAR100DataModule", "ImageNetDataModule"])
def test_every_key_is_an_option_with_help(name):
    parser = LightningArgumentParser()
    parser.add_lightning_class_args(getattr(vitpe, name), "data")
    help_by_key = {action.dest.removeprefix("data."): action.help for action in parser._actions}
    for key in (KEYS - {"dataset"}) | {"size", "augment", "transform"}:
        assert help_by_key[key], key
    assert "Share of the training images" in parser.format_help()


def test_flags_and_yaml_reach_the_datamodule_and_the_saved_config_repeats_them(stripes):
    keys = {"dataset": str(stripes), "size": 8, "mean": [0.5, 0.5, 0.5], "limit_val": 6, "augment": {"flip": 0.5}}
    Path("settings.yaml").write_text(yaml.safe_dump({"data": keys}))
    cli = run_cli(vitpe.ImageDataModule, "fit", "-c", "settings.yaml", "--data.holdout", "0.25", "--data.classes", "2")
    data = cli.datamodule
    assert (len(data.splits.train), len(data.splits.val), data.num_classes) == (48, 6, 2)
    assert (data.preprocessing.mean, data.augment_config.flip) == ((0.5, 0.5, 0.5), 0.5)
    again = run_cli(vitpe.ImageDataModule, "fit", "-c", "config.yaml", save_config_callback=None)
    assert again.datamodule.config == data.config


def test_a_dataset_and_a_transform_can_be_named_by_their_classes(stripes):
    keys = {
        "dataset": {"class_path": "torchvision.datasets.ImageFolder", "init_args": {"root": str(stripes / "val")}},
        "transform": {"class_path": "torchvision.transforms.v2.RandomCrop", "init_args": {"size": 8}},
        "size": 8,
    }
    Path("settings.yaml").write_text(yaml.safe_dump({"data": keys}))
    assert len(run_cli(vitpe.ImageDataModule, "fit", "-c", "settings.yaml").datamodule.splits.val) == 6
    keys["dataset"] = {"train": keys["dataset"], "val": keys["dataset"]}
    Path("settings.yaml").write_text(yaml.safe_dump({"data": keys}))
    assert len(run_cli(vitpe.ImageDataModule, "-c", "settings.yaml", run=False).datamodule.splits.val) == 60


@pytest.mark.parametrize("datamodule", [vitpe.CIFAR10DataModule, vitpe.ImageNetDataModule])
def test_a_named_datamodule_takes_the_keys(stripes, datamodule):
    cli = run_cli(datamodule, "--data.root", str(stripes), "--data.holdout", "0.25", run=False)
    assert len(cli.datamodule.splits.val) == 24

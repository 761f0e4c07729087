"""Classes of unequal size. scikit-learn is the oracle."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import balanced_accuracy_score
from sklearn.utils.class_weight import compute_class_weight

import vitpe
from tests.support.builders import column, create_tiny, own_trainer, read_results, shake


@pytest.fixture(scope="module")
def imbalanced(stripes, tmp_path_factory):
    """`stripes`, with 32, 8 and 2 training images in its classes."""
    root = shutil.copytree(stripes, tmp_path_factory.mktemp("data") / "imbalanced")
    for class_name, count in {"down": 8, "plain": 2}.items():
        for path in root.glob(f"*/{class_name}/*"):
            if int(path.stem) >= count:
                path.unlink()
    return root


def concatenate(loader):
    images, labels = zip(*loader, strict=True)
    return torch.cat(images), torch.cat(labels)


def test_balanced_sampling_draws_each_class_as_often(imbalanced):
    loader = vitpe.ImageDataModule(imbalanced, size=4, balance="sample").train_dataloader()
    num_epochs = 50
    counts = torch.cat([labels for _ in range(num_epochs) for _, labels in loader]).bincount(minlength=3)
    assert counts.sum() == num_epochs * (32 + 8 + 2)
    assert counts.min() > 0.85 * counts.max()


def test_a_balanced_loss_weighs_each_class_the_same(imbalanced):
    no_augmentation = {"flip": 0, "crop_scale": 1, "crop_ratio": 1}
    data = vitpe.ImageDataModule(imbalanced, size=16, balance="loss", augment=no_augmentation)
    module = vitpe.Classifier(shake(create_tiny(), 0.3), lr=0, label_smoothing=0)
    trainer = own_trainer()
    trainer.fit(module, data)

    images, labels = concatenate(data.train_dataloader())
    class_weights = compute_class_weight("balanced", classes=np.arange(3), y=labels.numpy())
    expected = F.cross_entropy(module(images), labels, torch.tensor(class_weights).float())
    assert trainer.callback_metrics["train_loss"].item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("balance", [pytest.param("sample", marks=pytest.mark.slow), "loss"])
def test_balanced_accuracy_is_reported_beside_top1(train, imbalanced, balance):
    printed = train("--data.dataset", imbalanced, "--data.balance", balance, "--optim.lr", 1e-5).out
    images, labels = concatenate(vitpe.ImageDataModule(imbalanced, size=16).val_dataloader())
    expected = 100 * balanced_accuracy_score(labels, vitpe.load("run")(images).argmax(1))

    row = read_results("run")["native"]
    assert row["balanced_top1"] == pytest.approx(expected)
    assert abs(row["top1"] - expected) > 1
    assert column("run", "val_balanced_top1")[-1] == pytest.approx(expected, abs=1e-3)
    assert f"{expected:.1f}" in printed
    assert "Balanced" in Path("run/report.html").read_text()

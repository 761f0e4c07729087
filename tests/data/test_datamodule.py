"""The datamodules, alone and with modules that are not vitpe's."""

import itertools
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from lightning import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import vitpe
from tests.support.builders import create_tiny, own_trainer, shake, weights, write_stripes, write_tree

CLASSES = ("across", "down", "plain")
OTHER_PREPROCESSING = vitpe.Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), crop_pct=0.8)
# Under these keys, a training image is the whole file, resized, with values from 0 to 1.
RESIZE_ONLY = {"augment": {"crop_scale": 1, "crop_ratio": 1}, "mean": [0, 0, 0], "std": [1, 1, 1]}


class RecordingModule(LightningModule):
    """A module that knows nothing of vitpe, and keeps the batches that it is served."""

    def __init__(self, model=None):
        super().__init__()
        self.net = model or nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 3))
        self.train_batches = []
        self.test_batches = []

    def training_step(self, batch, batch_idx):
        self.train_batches.append(batch)
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def test_step(self, batch, batch_idx):
        self.test_batches.append(batch)

    def configure_optimizers(self):
        self.estimated_steps = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=0.01)


def concatenate(batches):
    images, labels = zip(*batches, strict=True)
    return torch.cat(images), torch.cat(labels)


def read_with_timm(folder, **config):
    return concatenate(DataLoader(ImageFolder(folder, timm.data.create_transform(**config))))


def train_images(dataset, size, **keys):
    images, _ = concatenate(vitpe.ImageDataModule(dataset, size, **keys).train_dataloader())
    return images


# Without a Trainer


def test_the_loaders_give_normalized_images_and_labels(stripes):
    data = vitpe.ImageDataModule(stripes, size=(8, 12), batch_size=40)
    data.prepare_data()
    data.setup()
    assert data.num_classes == 3
    assert data.classes == list(CLASSES)
    expected = read_with_timm(stripes / "val", input_size=(8, 12), interpolation="bicubic", crop_pct=1.0)
    assert_close(concatenate(data.test_dataloader()), expected)

    loader = data.train_dataloader()
    images, labels = concatenate(loader)
    _, next_epoch_labels = concatenate(loader)
    assert len(loader) == 3
    assert images.shape == (96, 3, 8, 12)
    assert labels.bincount().tolist() == [32, 32, 32]
    assert not torch.equal(labels, next_epoch_labels)


@pytest.mark.parametrize(
    ("images_per_class", "holdout", "num_val", "num_test", "tests_on_val"),
    [
        ({"train": 4, "val": 2, "test": 3}, 0, 6, 9, False),
        ({"train": 4, "test": 2}, 0, 6, 6, True),
        ({"train": 4, "test": 2}, 0.25, 3, 6, False),
        ({"train": 4}, 0, 3, 3, True),
    ],
)
def test_the_test_split_is_apart_from_validation_where_the_data_allows(
    caplog, images_per_class, holdout, num_val, num_test, tests_on_val
):
    write_stripes(Path("set"), counts=images_per_class.items())
    data = vitpe.ImageDataModule("set", size=8, holdout=holdout)
    assert sum(len(labels) for _, labels in data.val_dataloader()) == num_val
    assert sum(len(labels) for _, labels in data.test_dataloader()) == num_test
    assert ("as validation does" in caplog.text) == tests_on_val


@pytest.mark.parametrize("interpolation", ["nearest", "box", "hamming", "bilinear", "bicubic", "lanczos"])
def test_preloaded_and_streamed_images_are_interpolated_alike(stripes, interpolation):
    preloaded = train_images(stripes, size=9, interpolation=interpolation, memory_gb=1, **RESIZE_ONLY)
    streamed = train_images(stripes, size=9, interpolation=interpolation, memory_gb=0, **RESIZE_ONLY)
    assert (preloaded - streamed).abs().max() < 3 / 255


@pytest.mark.parametrize("storage", [{}, {"memory_gb": 0, "cache": "cache"}], ids=["in memory", "on disk"])
def test_decoded_copies_are_shrunk_with_the_runs_interpolation(stripes, storage):
    shutil.copytree(stripes / "train", "set")
    checkerboard = (np.indices((64, 64)).sum(0) % 2 * 255).astype(np.uint8)
    for index, path in enumerate(Path("set").glob("*/*")):
        # No two are duplicates, which would leave nothing to hold out.
        checkerboard.flat[index] ^= 255
        Image.fromarray(checkerboard).save(path)
    images = train_images("set", size=8, interpolation="nearest", **RESIZE_ONLY, **storage)
    assert set(images.unique().tolist()) <= {0, 1}


def test_imagenet_subsets_and_cifar_are_read_from_class_folders():
    write_tree("net", *(f"{split}/n0{index}/1.png" for split in ("train", "val") for index in range(5)))
    subset = vitpe.ImageNetDataModule("net", classes=2)
    assert subset.num_classes == 2
    images, _ = concatenate(subset.val_dataloader())
    assert images.shape == (2, 3, 224, 224)
    assert vitpe.ImageNetDataModule("net", classes=("n03", "n01")).classes == ["n01", "n03"]

    images, _ = concatenate(vitpe.CIFAR100DataModule("net").train_dataloader())
    assert images.shape == (5, 3, 32, 32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_workers": 2}, "Did you mean workers"),
        ({"size": "big"}, "not a size"),
        ({"augment": {"patch_drop": 0.1}}, "Classifier"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(keys, message):
    with pytest.raises(ValueError, match=message):
        vitpe.ImageDataModule("photos", **keys)


# With any module


@pytest.mark.parametrize(
    ("keys", "labels_shape"),
    [({}, (32,)), ({"augment": {"mixup": 1, "policy": "rand"}, "memory_gb": 0, "workers": 1}, (32, 3))],
)
def test_it_serves_any_module_and_leaves_the_global_generator_alone(stripes, keys, labels_shape):
    module = RecordingModule()
    data = vitpe.ImageDataModule(stripes, size=16, batch_size=32, **keys)
    rng_state = torch.get_rng_state()
    own_trainer(max_epochs=2).fit(module, data)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert module.estimated_steps == 6
    assert [labels.shape for _, labels in module.train_batches] == [labels_shape] * 6


@pytest.mark.parametrize("step", [pytest.param(4, id="within an epoch"), pytest.param(6, id="between epochs")])
def test_lightning_resumes_it_where_it_stopped(stripes, step):
    whole = RecordingModule()
    every_step = ModelCheckpoint("checkpoints", filename="{step}", every_n_train_steps=1, save_top_k=-1)
    trainer = own_trainer(max_epochs=3, callbacks=[every_step], enable_checkpointing=True)
    trainer.fit(whole, vitpe.ImageDataModule(stripes, size=16, batch_size=32))

    resumed = RecordingModule()
    data = vitpe.ImageDataModule(stripes, size=16, batch_size=32)
    own_trainer(max_epochs=3).fit(resumed, data, ckpt_path=f"checkpoints/step={step}.ckpt")
    assert_close(resumed.train_batches, whole.train_batches[step:], atol=0, rtol=0)


def test_overfit_batches_are_the_same_in_every_epoch(stripes):
    module = RecordingModule()
    own_trainer(max_epochs=2, overfit_batches=2).fit(module, vitpe.ImageDataModule(stripes, size=16, batch_size=8))
    assert len(module.train_batches) == 4
    assert_close(module.train_batches[:2], module.train_batches[2:])


def test_it_follows_a_vitpe_model_inside_any_module(stripes):
    model = create_tiny(size=12)
    model.preprocessing = OTHER_PREPROCESSING
    model.classes = ["plain", "across", "down"]
    module = RecordingModule(model)
    own_trainer().test(module, vitpe.ImageDataModule(stripes))

    images, sorted_labels = read_with_timm(stripes / "val", **timm.data.resolve_model_data_config(model))
    head_indices = torch.tensor([model.classes.index(name) for name in CLASSES])
    assert_close(concatenate(module.test_batches), (images, head_indices[sorted_labels]))


# With vitpe's Classifier


def test_with_the_classifier_it_trains_as_the_command_does(train, stripes):
    train("--trainer.max_epochs", 2, "--optim.name", "muon")
    torch.manual_seed(0)
    module = vitpe.Classifier(create_tiny(), name="muon")
    data = vitpe.ImageDataModule(stripes, batch_size=16, augment={"flip": 0})
    own_trainer(max_epochs=2, gradient_clip_val=1.0).fit(module, data)
    assert_close(module.state_dict(), weights("run"), atol=0, rtol=0)


def test_its_arguments_override_the_model_with_a_warning_and_are_saved_with_the_weights(stripes):
    data = vitpe.ImageDataModule(stripes, size=8, mean=OTHER_PREPROCESSING.mean)
    trainer = own_trainer(max_steps=1)
    with pytest.warns(UserWarning, match=r"serves center crop 1, bicubic, mean \(0\.5, 0\.5, 0\.5\)"):
        trainer.fit(vitpe.Classifier(create_tiny()), data)
    trainer.save_checkpoint("a.ckpt")

    model = vitpe.load("a.ckpt")
    assert model.preprocessing == replace(vitpe.Preprocessing(), mean=OTHER_PREPROCESSING.mean)
    assert model.classes == CLASSES
    assert model.size == (8, 8)


def test_loaders_that_were_taken_out_by_hand_are_checked_against_the_model(stripes):
    model = create_tiny()
    model.preprocessing = OTHER_PREPROCESSING
    data = vitpe.ImageDataModule(stripes, size=16)
    with pytest.raises(ValueError, match="follow"):
        own_trainer().fit(vitpe.Classifier(model), data.train_dataloader())

    data.follow(model)
    own_trainer().fit(vitpe.Classifier(model), data.train_dataloader(), data.val_dataloader())

    model.classes = model.classes[::-1]
    with pytest.raises(ValueError, match="follow"):
        own_trainer().validate(vitpe.Classifier(model), data.val_dataloader())


def test_a_new_model_takes_the_classes_and_preprocessing_of_a_loader(stripes):
    model = create_tiny()
    loader = vitpe.ImageDataModule(stripes, size=16, mean=OTHER_PREPROCESSING.mean).train_dataloader()
    own_trainer().fit(vitpe.Classifier(model), loader)
    assert model.classes == CLASSES
    assert model.preprocessing.mean == OTHER_PREPROCESSING.mean


def test_a_head_for_another_number_of_classes_is_refused(stripes):
    model = create_tiny(num_classes=4)
    model.classes = ["a", "b", "c", "d"]
    with pytest.raises(ValueError, match="num_classes=3"):
        own_trainer().fit(vitpe.Classifier(model), vitpe.ImageDataModule(stripes))


def test_a_head_for_other_classes_is_refused_for_testing_and_renamed_for_training(stripes):
    model = create_tiny()
    model.classes = ["a", "b", "c"]
    with pytest.raises(ValueError, match="no output for"):
        own_trainer().test(vitpe.Classifier(model), vitpe.ImageDataModule(stripes))
    with pytest.warns(UserWarning, match="now learns across"):
        own_trainer().fit(vitpe.Classifier(model), vitpe.ImageDataModule(stripes))
    assert model.classes == CLASSES


def test_a_new_head_on_trained_weights_starts_from_the_linear_probe_as_in_finetune(trained, stripes):
    run = vitpe.finetune(trained, {"new_head": True, "optim.lr": 0, "trainer.max_steps": 1, "sweep.sizes": [16]})
    backbone = vitpe.export(vitpe.create_model(trained, pretrained=True, num_classes=0), "backbone")
    model = vitpe.create_model(backbone, pretrained=True, num_classes=3)
    own_trainer(max_steps=1).fit(vitpe.Classifier(model, lr=0), vitpe.ImageDataModule(stripes))
    assert_close(model.state_dict(), run.model.state_dict(), atol=1e-4, rtol=0)
    assert model.training


def test_a_holdout_is_saved_with_the_weights(stripes):
    module = vitpe.Classifier(shake(create_tiny()))
    datamodule = vitpe.ImageDataModule(stripes / "train", seed=3)
    trainer = own_trainer()
    trainer.fit(module, datamodule)
    trainer.save_checkpoint("a.ckpt")
    vitpe.export(module, "exported")

    sources = (module.model, "a.ckpt", "exported")
    for source, data in itertools.product(sources, (datamodule, stripes / "train", None)):
        row = vitpe.evaluate(source, data, sizes=[16], methods=["timm"]).native
        assert row.n == 9
        assert row.loss == pytest.approx(trainer.callback_metrics["val_loss"].item(), rel=1e-4)

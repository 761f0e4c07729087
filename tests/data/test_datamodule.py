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
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from lightning import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image
from torch import nn
from torch.testing import assert_close

import vitpe
from tests.support.builders import create_tiny, noise, own_trainer, shake, weights, write_stripes, write_tree
from vitpe.data.config import DataConfig
from vitpe.data.eval_batches import EvalTransform
from vitpe.data.loader import EvalLoader, Placement
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray

HALF = vitpe.Preprocessing((0.5,) * 3, (0.5,) * 3, crop_pct=0.8)


class Stranger(LightningModule):
    def __init__(self, model=None):
        super().__init__()
        self.net, self.seen = model or nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), {"fit": [], "test": []}

    def training_step(self, batch, _):
        self.seen["fit"].append(batch)
        images, labels = batch
        return F.cross_entropy(self.net(images), labels)

    def test_step(self, batch, _):
        self.seen["test"].append(batch)

    def configure_optimizers(self):
        self.steps = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 0.01)


def joined(batches):
    return [torch.cat(part) for part in zip(*batches, strict=True)]


def through_timm(folder, **config):
    data = torchvision.datasets.ImageFolder(folder, timm.data.create_transform(**config))
    return list(next(iter(torch.utils.data.DataLoader(data, 999))))


def test_its_loaders_give_normalised_images_and_labels_with_no_trainer(stripes):
    data = vitpe.ImageDataModule(stripes, size=(8, 12), batch_size=40)
    data.prepare_data()
    data.setup()
    assert (data.num_classes, data.classes) == (3, ["across", "down", "plain"])
    assert_close(
        joined(data.test_dataloader()),
        through_timm(stripes / "val", input_size=(8, 12), interpolation="bicubic", crop_pct=1.0),
    )
    loader = data.train_dataloader()
    first, second = joined(loader), joined(loader)
    assert (len(loader), first[0].shape, first[1].bincount().tolist()) == (3, (96, 3, 8, 12), [32] * 3)
    assert not torch.equal(first[1], second[1])


@pytest.mark.parametrize("keys", [{}, {"augment": {"mixup": 1, "policy": "rand"}, "memory_gb": 0, "workers": 1}])
def test_it_serves_any_module_and_leaves_the_generator_alone(stripes, keys):
    module, data = Stranger(), vitpe.ImageDataModule(stripes, 16, 32, **keys)
    state, trainer = torch.get_rng_state(), own_trainer(max_epochs=2)
    trainer.fit(module, data)
    assert module.steps == len(module.seen["fit"]) == 6 and torch.equal(state, torch.get_rng_state())
    assert module.seen["fit"][0][1].shape == ((32, 3) if keys else (32,))


def test_with_vitpes_module_it_trains_as_the_command_does(train, stripes):
    train("--trainer.max_epochs", 2, "--optim.name", "muon")
    torch.manual_seed(0)
    module, data = (
        vitpe.Classifier(create_tiny(), name="muon"),
        vitpe.ImageDataModule(stripes, batch_size=16, augment={"flip": 0}),
    )
    own_trainer(max_epochs=2, gradient_clip_val=1.0).fit(module, data)
    assert_close(module.state_dict(), weights("run"), atol=0, rtol=0)


@pytest.mark.parametrize("step", [4, 6])
def test_lightning_resumes_it_where_it_stopped(stripes, step):
    whole, rest = Stranger(), Stranger()
    saver = ModelCheckpoint("kept", "{step}", every_n_train_steps=1, save_top_k=-1)
    own_trainer(max_epochs=3, callbacks=[saver], enable_checkpointing=True).fit(
        whole, vitpe.ImageDataModule(stripes, 16, 32)
    )
    own_trainer(max_epochs=3).fit(rest, vitpe.ImageDataModule(stripes, 16, 32), ckpt_path=f"kept/step={step}.ckpt")
    assert_close(rest.seen["fit"], whole.seen["fit"][step:], atol=0, rtol=0)


def test_overfit_batches_are_the_same_in_every_epoch(stripes):
    module = Stranger()
    own_trainer(max_epochs=2, overfit_batches=2).fit(module, vitpe.ImageDataModule(stripes, 16, 8))
    assert_close(module.seen["fit"][:2], module.seen["fit"][2:])


def test_it_follows_a_vitpe_model_inside_any_module(stripes):
    model, data = create_tiny(size=12), vitpe.ImageDataModule(stripes)
    model.preprocessing, model.classes = HALF, ["plain", "across", "down"]
    module = Stranger(model)
    own_trainer().test(module, data)
    images, labels = through_timm(stripes / "val", **timm.data.resolve_model_data_config(model))
    assert_close(joined(module.seen["test"]), [images, (labels + 1) % 3])


def test_what_it_is_told_wins_with_a_warning_and_is_recorded_with_the_weights(stripes):
    module, trainer = vitpe.Classifier(create_tiny()), own_trainer(max_steps=1)
    with pytest.warns(UserWarning) as warned:
        trainer.fit(module, vitpe.ImageDataModule(stripes, size=8, mean=HALF.mean))
    said = " ".join(str(each.message) for each in warned)
    assert "serves center crop 1, bicubic, mean (0.5, 0.5, 0.5)" in said
    trainer.save_checkpoint("a.ckpt")
    assert vitpe.load("a.ckpt").preprocessing == replace(vitpe.Preprocessing(), mean=HALF.mean)
    assert vitpe.load("a.ckpt").classes == ("across", "down", "plain")
    assert vitpe.load("a.ckpt").size == (8, 8)


def test_loaders_that_were_taken_out_by_hand_are_checked_against_the_model(stripes):
    model, data = create_tiny(), vitpe.ImageDataModule(stripes, 16)
    model.preprocessing = HALF
    with pytest.raises(ValueError, match="follow"):
        own_trainer().fit(vitpe.Classifier(model), data.train_dataloader())
    data.follow(model)
    own_trainer().fit(vitpe.Classifier(model), data.train_dataloader(), data.val_dataloader())
    model.classes = model.classes[::-1]
    with pytest.raises(ValueError, match="follow"):
        own_trainer().validate(vitpe.Classifier(model), data.val_dataloader())

    new = create_tiny()
    own_trainer().fit(vitpe.Classifier(new), vitpe.ImageDataModule(stripes, 16, mean=HALF.mean).train_dataloader())
    assert (new.classes, new.preprocessing.mean) == (("across", "down", "plain"), HALF.mean)


def test_a_head_for_other_classes_is_refused_or_renamed(stripes):
    model = create_tiny(num_classes=4)
    model.classes = "abcd"
    with pytest.raises(ValueError, match="num_classes=3"):
        own_trainer().fit(vitpe.Classifier(model), vitpe.ImageDataModule(stripes))
    model = create_tiny()
    model.classes = "abc"
    with pytest.raises(ValueError, match="no output for"):
        own_trainer().test(vitpe.Classifier(model), vitpe.ImageDataModule(stripes))
    with pytest.warns(UserWarning, match="now learns across"):
        own_trainer().fit(vitpe.Classifier(model), vitpe.ImageDataModule(stripes))


def test_a_new_head_on_trained_weights_starts_from_the_commands_probe(trained, stripes):
    run = vitpe.finetune(trained, {"new_head": True, "optim.lr": 0, "trainer.max_steps": 1, "sweep.sizes": [16]})
    features = vitpe.export(vitpe.create_model(trained, True, num_classes=0), "features")
    model = vitpe.create_model(features, True, num_classes=3)
    own_trainer(max_steps=1).fit(vitpe.Classifier(model, lr=0), vitpe.ImageDataModule(stripes))
    assert_close(model.state_dict(), run.model.state_dict(), atol=1e-4, rtol=0)
    assert model.training


def test_a_holdout_travels_with_the_weights(cli, stripes):
    module, data, trainer = (
        vitpe.Classifier(shake(create_tiny())),
        vitpe.ImageDataModule(stripes / "train", seed=3),
        own_trainer(),
    )
    trainer.fit(module, data)
    trainer.save_checkpoint("a.ckpt")
    vitpe.export(module, "exported")
    for model, given_data in itertools.product((module.model, "a.ckpt", "exported"), (data, stripes / "train", None)):
        row = vitpe.evaluate(model, given_data, sizes=[16], methods=["timm"]).native
        assert (row.n, row.loss) == (9, pytest.approx(trainer.callback_metrics["val_loss"].item(), rel=1e-4))


@pytest.mark.parametrize(
    ("splits", "keys", "counts"),
    [
        ("train val test", {}, (6, 9)),
        ("train test", {}, (6, 6)),
        ("train test", {"holdout": 0.25}, (3, 6)),
        ("train", {}, (3, 3)),
    ],
)
def test_the_test_split_is_apart_from_validation_where_the_data_allows(splits, keys, counts, capsys):
    write_stripes(Path("set"), counts=list(zip(splits.split(), (4, 2, 3), strict=False)))
    data = vitpe.ImageDataModule("set", 8, **keys)
    assert tuple(len(joined(loader)[1]) for loader in (data.val_dataloader(), data.test_dataloader())) == counts
    assert ("as validation does" in capsys.readouterr().err) == (counts[0] == counts[1])


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 7))
def test_ranks_score_each_image_once_in_as_many_batches(count, ranks, batch_size):
    split, config = Split("val", ImageArray(noise(count, 2)), np.arange(count)), DataConfig(batch_size=batch_size)
    loaders = [
        EvalLoader(
            split,
            np.arange(count),
            EvalTransform((2, 2), HALF),
            (),
            config,
            lambda rank=rank: Placement(rank, ranks, torch.device("cpu")),
        )
        for rank in range(ranks)
    ]
    served = [[labels.tolist() for _, labels in loader] for loader in loaders]
    batches = [batch for own in served for batch in own]
    assert {len(own) for own in served} == {len(loader) for loader in loaders} == {len(served[0])}
    assert sorted(label for batch in batches for label in batch) == list(range(count))
    assert max(map(len, batches)) <= batch_size and (all(batches) or count < ranks or batch_size == 1)


@pytest.mark.parametrize("kernel", ["nearest", "box", "hamming", "bilinear", "bicubic", "lanczos"])
def test_memory_does_not_change_the_kernel(stripes, kernel):
    keys = {"interpolation": kernel, "augment": {"crop_scale": 1, "crop_ratio": 1}, "mean": [0] * 3, "std": [1] * 3}
    held, streamed = (
        joined(vitpe.ImageDataModule(stripes, 9, memory_gb=room, **keys).train_dataloader())[0] for room in (1, 0)
    )
    assert (held - streamed).abs().max() < 3 / 255


def test_copies_are_shrunk_by_the_runs_own_kernel(stripes):
    keys = {"interpolation": "nearest", "augment": {"crop_scale": 1, "crop_ratio": 1}, "mean": [0] * 3, "std": [1] * 3}
    shutil.copytree(stripes / "train", "set")
    board = (np.indices((64, 64)).sum(0) % 2 * 255).astype(np.uint8)
    for number, path in enumerate(Path("set").glob("*/*")):
        # No two are copies, which would leave nothing to hold out.
        board.flat[number] ^= 255
        Image.fromarray(board).save(path)
    for storage in ({}, {"memory_gb": 0, "cache": "cache"}):
        images = joined(vitpe.ImageDataModule("set", 8, **keys | storage).train_dataloader())[0]
        assert set(images.unique().tolist()) <= {0, 1}


def test_imagenet_subsets_and_cifar_as_class_folders():
    write_tree("net", *(f"{split}/n0{name}/1.png" for split in ("train", "val") for name in range(5)))
    subset = vitpe.ImageNetDataModule("net", classes=2)
    assert subset.num_classes == 2 and joined(subset.val_dataloader())[0].shape == (2, 3, 224, 224)
    assert vitpe.ImageNetDataModule("net", ("n03", "n01")).classes == ["n01", "n03"]
    assert joined(vitpe.CIFAR100DataModule("net").train_dataloader())[0].shape == (5, 3, 32, 32)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"num_workers": 2}, "Did you mean workers"),
        ({"size": "big"}, "not a size"),
        ({"augment": {"patch_drop": 0.1}}, "Classifier"),
    ],
)
def test_a_mistake_is_named_at_once(keys, message):
    with pytest.raises(ValueError, match=message):
        vitpe.ImageDataModule("photos", **keys)

"""Datasets in the jobs: how they travel through settings, and that they get a folder's holdout and gate."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import vitpe
from tests.support.builders import NAME, TINY, create_tiny, own_trainer, read_results, shake, tiny_vit, weights
from vitpe.config.parsing import read_settings
from vitpe.data.in_memory import find_datasets
from vitpe.data.leakage import TooFewImagesToScore
from vitpe.errors import UserError
from vitpe.utils.image_record import ImageRecord

NATIVE = {"sizes": [16], "methods": ["timm"]}
RUN = {
    "model": {"name": NAME, "args": TINY},
    "size": 16,
    "sweep": NATIVE,
    "trainer.max_steps": 2,
    "data.batch_size": 16,
}


def tensors(folder):
    """The images of a folder, in a dataset that has no files, classes or targets."""
    images, labels = zip(*ImageFolder(folder, transforms.PILToTensor()), strict=True)
    return TensorDataset(torch.stack(images), torch.tensor(labels))


def following(data, **keys):
    """A model with the record that training on the data would give it."""
    model = shake(create_tiny())
    vitpe.ImageDataModule(data, **keys).follow(model)
    return model


def test_the_score_is_that_of_the_folder_and_of_a_plain_loop(stripes):
    model = tiny_vit(classes=("across", "down", "plain"))
    normalize = transforms.Normalize(model.preprocessing.mean, model.preprocessing.std)
    images, labels = tensors(stripes / "val").tensors
    expected = (model(normalize(images / 255)).argmax(1) == labels).float().mean().item() * 100
    of_folder = vitpe.evaluate(model, stripes / "val", **NATIVE).native
    assert of_folder.top1 == pytest.approx(expected, abs=0.01)
    for dataset in (ImageFolder(stripes / "val"), tensors(stripes / "val")):
        row = vitpe.evaluate(model, dataset, **NATIVE).native
        assert (row.top1, row.loss) == pytest.approx((of_folder.top1, of_folder.loss))


def test_an_image_folder_and_its_folder_share_a_holdout_even_under_a_resize(stripes):
    folder = stripes / "train"
    forms = [folder, ImageFolder(folder), ImageFolder(folder, transforms.Resize(20))]
    models = [following(form) for form in forms]
    held = set(models[0].provenance.images.held)
    assert all(set(model.provenance.images.held) == held for model in models)
    for model, form in zip(models, forms[1:] + forms[:1], strict=True):
        assert vitpe.evaluate(model, form, **NATIVE).images == len(held) == 9


def test_trained_images_are_not_scored_in_another_form(stripes):
    dataset = tensors(stripes / "train")
    model = following({"train": Subset(dataset, range(0, 96, 2)), "val": tensors(stripes / "val")})
    model.classes = ["across", "down", "plain"]
    assert vitpe.evaluate(model, stripes / "train", **NATIVE).images == 48
    with pytest.raises(TooFewImagesToScore):
        vitpe.evaluate(following(stripes), dataset, **NATIVE)


def test_a_holdout_does_not_depend_on_the_order_of_the_items(stripes):
    dataset = tensors(stripes / "train")
    forwards, backwards = (following(form).provenance.images for form in (dataset, Subset(dataset, range(95, -1, -1))))
    assert set(forwards.held) == set(backwards.held)
    assert not set(forwards.held) & set(forwards.trained)


def test_a_holdout_that_may_not_be_drawn_again_is_warned_of(stripes, caplog):
    model = following(stripes / "train")
    model.provenance = replace(model.provenance, images=ImageRecord())
    dataset = tensors(stripes / "train")
    dataset.classes = model.classes
    vitpe.ImageDataModule(dataset).keep_holdout_of(model)
    assert "may have been trained on" in caplog.text


def test_a_run_finds_its_dataset_while_that_lives_and_then_asks_for_it(stripes):
    dataset = tensors(stripes / "train")
    run = vitpe.train(RUN, {"data.dataset": dataset, "data.workers": 1, "out": "run"})
    assert read_results("run")["dataset"] == "TensorDataset (in memory)"
    assert vitpe.evaluate("run", **NATIVE).native.loss == pytest.approx(run.results.native.loss)

    model = run.model
    reference = weakref.ref(dataset)
    del dataset, run
    gc.collect()
    assert reference() is None
    with pytest.raises(UserError, match=r"TensorDataset \(in memory\), which is gone. Pass it again"):
        vitpe.evaluate(model)
    assert vitpe.evaluate(model, tensors(stripes / "train"), **NATIVE).images == 9
    resumed = vitpe.train(resume="run", overrides={"data.dataset": tensors(stripes / "train")})
    assert resumed.results.images == 9


def test_a_run_on_image_folders_is_the_run_on_their_folder(stripes):
    splits = {name: ImageFolder(stripes / name) for name in ("train", "val")}
    vitpe.train(RUN, {"data": {"dataset": splits}, "out": "datasets"})
    vitpe.train(RUN, {"data.dataset": stripes, "out": "folder"})
    torch.testing.assert_close(weights("datasets"), weights("folder"), rtol=0, atol=0)
    assert (
        vitpe.finetune("folder", {"data.dataset": splits, "trainer.max_steps": 1, "sweep": NATIVE}).results.images == 60
    )


def test_adapt_needs_no_labels_and_export_scores_a_dataset(stripes):
    model = tiny_vit(classes=("across", "down", "plain"))
    images = TensorDataset(tensors(stripes / "train").tensors[0])
    adapted = vitpe.adapt(model, images, size=12, steps=1)
    num_learned = len(adapted.provenance.images.other)
    assert vitpe.evaluate(adapted, stripes / "train", sizes=[12], methods=["timm"]).images == 96 - num_learned < 96
    vitpe.export(model, "export", score_on=ImageFolder(stripes / "val"))
    assert "ImageFolder (in memory)" in Path("export/README.md").read_text()


def test_auto_calibrates_on_a_dataset(stripes):
    model = tiny_vit(classes=("across", "down", "plain"))
    images = TensorDataset(tensors(stripes / "train").tensors[0])
    results = vitpe.evaluate(model, stripes / "val", sizes=[12], methods=["auto"], calibration=images)
    assert "auto calibrated on 'TensorDataset'." in results.notes
    vitpe.export(model, "export", size=12, calibration=images)
    assert len(vitpe.load("export").provenance.images.other)


def test_nothing_that_a_run_on_a_dataset_says_holds_its_token(stripes, caplog):
    caplog.set_level("INFO")
    dataset = {"train": tensors(stripes / "train"), "val": tensors(stripes / "val")}
    run = vitpe.train(
        RUN, {"data.dataset": dataset, "trainer.max_steps": 40, "optim.lr": 3e-3}, default_root_dir="runs"
    )
    assert run.results.recommendation[-1].startswith("Next: vitpe.export(")
    shown = [str(run.folder), caplog.text, *(path.read_text() for path in run.folder.glob("re*.*"))]
    assert len(shown) > 3 and not any("private" in text for text in shown)
    folder = run.folder
    del run, dataset
    gc.collect()
    with pytest.raises(UserError, match="Pass it again"):
        vitpe.train(resume=folder)


def test_a_later_layer_replaces_the_splits_whole(stripes):
    first, second = (ImageFolder(stripes / name) for name in ("train", "val"))
    settings = read_settings(
        {"data.dataset": {"train": first, "val": second}}, {"data": {"dataset": {"train": second}}}
    )
    assert find_datasets(settings["data"]["dataset"]) == {"train": second}
    with pytest.raises(UserError, match=r"as data\.dataset"):
        read_settings({"data": first})


def test_a_datamodule_keeps_its_dataset_through_a_copy_and_a_pickle(stripes):
    copied = copy.deepcopy(vitpe.ImageDataModule(tensors(stripes / "val")))
    gc.collect()
    pickled = pickle.dumps(copied)
    assert copied.num_classes == 3
    del copied
    gc.collect()
    assert pickle.loads(pickled).num_classes == 3


def test_the_cache_on_disk_tells_two_datasets_apart(stripes):
    for name in ("train", "val"):
        dataset = Subset(tensors(stripes / name), range(0, 60, 2))
        data = vitpe.ImageDataModule(dataset, 16, memory_gb=0, cache="cache", cache_side=16)
        stack = data.train_dataloader().split.images
        assert stack.is_memory_mapped
        assert np.array_equal(stack.pixels[0], data.train_split.images.stored_pixels(0))


@pytest.mark.slow
def test_spawned_ranks_get_the_dataset_and_the_transform(stripes):
    data = vitpe.ImageDataModule(tensors(stripes / "train"), batch_size=16, transform=transforms.RandomCrop(16, 2))
    trainer = own_trainer(strategy="ddp_spawn", devices=2, enable_checkpointing=True, plugins=[LightningEnvironment()])
    trainer.fit(vitpe.Classifier(create_tiny()), data)
    assert vitpe.evaluate(next(Path("checkpoints").iterdir()), **NATIVE).images == 9

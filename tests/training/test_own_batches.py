"""What `Classifier` does for a user's own loaders, losses, metrics and callbacks."""

import pytest
import torch
import torch.nn.functional as F
from lightning import Callback
from sklearn.metrics import f1_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, MetricCollection
from torchmetrics.classification import MulticlassF1Score

import vitpe
from tests.support.builders import create_tiny, own_trainer, read_checkpoint, shake
from tests.training.helpers import random_loader


def as_dictionaries(loader, image_key, label_key, **others):
    rows = [{image_key: image, label_key: label, "id": "a", **others} for image, label in loader.dataset]
    return DataLoader(rows, loader.batch_size)


@pytest.mark.parametrize("keys", [("pixel_values", "labels"), ("image", "label")])
def test_dictionaries_train_score_and_predict_as_pairs_do(keys):
    outcomes = []
    for loader in (random_loader(), as_dictionaries(random_loader(), *keys)):
        torch.manual_seed(0)
        module = vitpe.Classifier(create_tiny())
        trainer = own_trainer()
        trainer.fit(module, loader, loader)
        outcomes.append((trainer.callback_metrics["val_loss"], trainer.predict(module, loader)))
    assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize("loader", [("x", "y", {}), ("image", "label", {"pixel_values": torch.zeros(1)})])
def test_a_dictionary_that_is_not_clear_is_refused_with_its_keys(loader):
    image_key, label_key, others = loader
    with pytest.raises(ValueError, match=f"its keys are {image_key}, {label_key}, id"):
        own_trainer().fit(
            vitpe.Classifier(create_tiny()), as_dictionaries(random_loader(), image_key, label_key, **others)
        )


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (lambda metric: metric, "MulticlassF1Score"),
        (lambda metric: [metric], "MulticlassF1Score"),
        (lambda metric: {"f1": metric}, "f1"),
        (lambda metric: MetricCollection({"f1": metric}, prefix="my_"), "my_f1"),
    ],
)
def test_metrics_are_logged_for_each_stage_and_loader(wrap, name):
    model = shake(create_tiny(), spread=0.5)
    module = vitpe.Classifier(model, metrics=wrap(MulticlassF1Score(3)))
    loaders = [random_loader(), random_loader(30, side=8)]
    trainer = own_trainer()
    trainer.validate(module, loaders, verbose=False)
    logged = dict(trainer.callback_metrics)
    logged |= trainer.test(module, loaders[1], verbose=False)[0]
    for key, loader in ((f"val_{name}", loaders[0]), (f"val_{name}_8", loaders[1]), (f"test_{name}", loaders[1])):
        images, labels = loader.dataset.tensors
        assert float(logged[key]) == pytest.approx(f1_score(labels, model(images).argmax(1), average="macro"))
    assert "val_top1" in logged


def test_a_metric_of_several_values_is_refused_by_name():
    module = vitpe.Classifier(create_tiny(), metrics={"f1": MulticlassF1Score(3, average=None)})
    with pytest.raises(ValueError, match="f1 gives several values"):
        own_trainer().validate(module, random_loader())


def test_a_checkpoint_with_metrics_opens_without_them():
    trainer = own_trainer()
    trainer.fit(vitpe.Classifier(create_tiny(), metrics={"f1": MulticlassF1Score(3)}), random_loader(), random_loader())
    trainer.save_checkpoint("a.ckpt")
    assert vitpe.Classifier.load_from_checkpoint("a.ckpt").model.num_classes == 3


def test_callbacks_get_the_logits():
    received = []

    class Collect(Callback):
        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx, dataloader_idx=0):
            received.append(outputs)

    model = shake(create_tiny())
    own_trainer(callbacks=[Collect()]).validate(vitpe.Classifier(model), random_loader(), verbose=False)
    assert_close(torch.cat(received), model(random_loader().dataset.tensors[0]))


@pytest.mark.parametrize(
    "loss", [nn.MSELoss(), F.mse_loss, lambda outputs, targets: F.mse_loss(outputs[:, 0], targets)]
)
def test_a_regression_learns_and_logs_no_accuracy(loss):
    targets = 4 * torch.rand(64) - 2
    images = torch.randn(64, 3, 16, 16) * 0.1 + targets[:, None, None, None]
    loader = DataLoader(TensorDataset(images, targets), 16)
    module = vitpe.Classifier(create_tiny(num_classes=1), loss=loss, lr=3e-3, metrics={"mae": MeanAbsoluteError()})
    trainer = own_trainer(max_epochs=8, check_val_every_n_epoch=8)
    trainer.fit(module, loader, loader)
    errors = module.eval()(images)[:, 0] - targets
    assert set(trainer.callback_metrics) == {"train_loss", "val_loss", "val_mae"}
    assert trainer.callback_metrics["val_mae"].item() == pytest.approx(errors.abs().mean().item(), rel=1e-4)
    assert trainer.callback_metrics["val_loss"] < 0.3 * targets.var()


def learning_rates(trainer, module):
    groups = trainer.optimizers[0].param_groups
    by_id = {id(parameter): group["initial_lr"] for group in groups for parameter in group["params"]}
    return [by_id[id(parameter)] for parameter in (module.model.head.weight, module.model.backbone.norm.weight)]


@pytest.mark.parametrize("head", ["zeros", "reset", "trained"])
def test_only_a_new_head_gets_a_learning_rate_of_its_own(trained, head):
    model = vitpe.create_model(trained, pretrained=True, num_classes=5 if head == "zeros" else None)
    if head == "reset":
        model.reset_classifier(50)
    module = vitpe.Classifier(model, lr=3e-5)
    trainer = own_trainer()
    trainer.fit(module, random_loader())
    assert learning_rates(trainer, module) == [3e-5 if head == "trained" else 1e-3, 3e-5]


@pytest.mark.parametrize("stored_head_lr", [1e-3, None])
def test_a_resume_keeps_the_optimizers_groups(trained, stored_head_lr, monkeypatch):
    def new_module():
        return vitpe.Classifier(vitpe.create_model(trained, pretrained=True, num_classes=5), lr=3e-5)

    trainer = own_trainer()
    with monkeypatch.context() as patch:
        if stored_head_lr is None:  # As format 1 trained.
            patch.setattr("vitpe.training.classifier._NEW_HEAD_LR", 0)
        trainer.fit(new_module(), random_loader())
    trainer.save_checkpoint("a.ckpt")
    assert read_checkpoint("a.ckpt")["hyper_parameters"]["head_lr"] == stored_head_lr

    module = new_module()
    trainer = own_trainer(max_epochs=2)
    trainer.fit(module, random_loader(), ckpt_path="a.ckpt")
    assert learning_rates(trainer, module) == [stored_head_lr or 3e-5, 3e-5]

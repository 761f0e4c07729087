"""The loss and the metrics that `vitpe.Classifier` logs, against torch, torchmetrics and scikit-learn."""

import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score, balanced_accuracy_score
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional.classification import multiclass_accuracy

import vitpe
from tests.support.builders import create_tiny, own_trainer, shake
from tests.training.helpers import random_loader
from vitpe.training.metrics import BalancedAccuracy

# scikit-learn warns of a class that is only predicted, which these tests have on purpose.
pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")


def sklearn_balanced_top1(logits, labels):
    return 100 * balanced_accuracy_score(labels, logits.argmax(1))


@pytest.mark.parametrize("label_smoothing", [0.0, 0.1])
def test_the_loss_on_soft_labels_is_torchs(label_smoothing):
    logits = torch.randn(5, 3)
    labels = torch.rand(5, 3)
    module = vitpe.Classifier(create_tiny(), label_smoothing=label_smoothing)
    expected = F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
    assert_close(module.compute_loss(logits, labels), expected)


@pytest.mark.parametrize(("method", "stage"), [("validate", "val"), ("test", "test")])
def test_logged_metrics_are_over_images_and_in_percent(method, stage):
    model = shake(create_tiny(num_classes=12), 0.5)
    loader = random_loader(50, num_classes=12)
    (logged,) = getattr(own_trainer(), method)(vitpe.Classifier(model), loader, verbose=False)

    images, labels = loader.dataset.tensors
    logits = model.eval()(images)
    expected = {
        f"{stage}_loss": F.cross_entropy(logits, labels).item(),
        f"{stage}_top1": 100 * multiclass_accuracy(logits, labels, 12, "micro", top_k=1).item(),
        f"{stage}_top5": 100 * multiclass_accuracy(logits, labels, 12, "micro", top_k=5).item(),
        f"{stage}_balanced_top1": sklearn_balanced_top1(logits, labels),
    }
    assert logged == pytest.approx(expected)
    assert 0 < logged[f"{stage}_top1"] < logged[f"{stage}_top5"] < 100


@pytest.mark.parametrize(
    ("logits", "labels", "loss"),
    [
        pytest.param([[1.0], [-1], [2], [3]], [[1.0], [0], [0], [1]], nn.BCEWithLogitsLoss(), id="one output"),
        pytest.param([[0.0, 1], [1, 0], [0, 2], [0, 3]], [[1], [0], [0], [1]], None, id="a column of labels"),
        pytest.param([[0.0, 1], [1, 0], [0, 2], [0, 3], [0, 1]], [1, 0, 0, 1, -100], None, id="an ignored label"),
    ],
)
def test_accuracy_is_right_for_other_forms_of_logits_and_labels(logits, labels, loss):
    loader = DataLoader([(torch.tensor(logits), torch.tensor(labels))], batch_size=None)
    (logged,) = own_trainer().validate(vitpe.Classifier(nn.Identity(), loss=loss), loader, verbose=False)
    assert logged["val_top1"] == 75
    assert logged["val_balanced_top1"] == 75


def test_further_loaders_are_named_by_their_size_or_else_their_index():
    loaders = [random_loader(), random_loader(side=8), random_loader(9)]
    logged = own_trainer().validate(vitpe.Classifier(create_tiny()), loaders, verbose=False)
    names = {name for metrics in logged for name in metrics if name.startswith("val_top1")}
    assert names == {"val_top1", "val_top1_8", "val_top1/dataloader_idx_2"}


@pytest.mark.parametrize(
    "class_shares",
    [
        pytest.param([0.9, 0.1], id="two classes"),
        pytest.param([0.7, 0.2, 0.05, 0.05], id="rare classes"),
        pytest.param([0.7, 0.0, 0.3, 0.0], id="classes that are only predicted"),
    ],
)
@pytest.mark.parametrize("batch_size", [1, 16])
def test_balanced_accuracy_is_scikit_learns(class_shares, batch_size):
    num_classes = len(class_shares)
    labels = torch.multinomial(torch.tensor(class_shares), 100, replacement=True)
    logits = torch.randn(100, num_classes) + F.one_hot(labels, num_classes)
    metric = BalancedAccuracy(num_classes)
    for batch_logits, batch_labels in zip(logits.split(batch_size), labels.split(batch_size), strict=True):
        metric.update(batch_logits.argmax(1) == batch_labels, batch_labels)
    assert metric.compute().item() == pytest.approx(sklearn_balanced_top1(logits, labels))


@pytest.mark.parametrize("position", [0, 1])
def test_an_empty_batch_changes_no_metric(position):
    """A rank of a distributed job may be left with no image."""
    logits = torch.randn(20, 3)
    labels = torch.arange(20) % 3
    batches = [(logits, labels)]
    batches.insert(position, (logits[:0], labels[:0]))
    loader = DataLoader(batches, batch_size=None)

    (logged,) = own_trainer().validate(vitpe.Classifier(nn.Identity()), loader, verbose=False)
    assert logged["val_balanced_top1"] == pytest.approx(sklearn_balanced_top1(logits, labels))
    assert logged["val_top1"] == pytest.approx(100 * (logits.argmax(1) == labels).float().mean().item())
    assert logged["val_loss"] == pytest.approx(F.cross_entropy(logits, labels).item())


def test_balanced_accuracy_is_right_in_a_fit_between_two_validations():
    """`Trainer.validate` runs in inference mode, whose tensors a fit's validation may not change in place."""
    module = vitpe.Classifier(shake(create_tiny(), 0.5), lr=0.01)
    trainer = own_trainer(max_epochs=2)

    def assert_logged_score_is_of(loader):
        images, labels = loader.dataset.tensors
        expected = sklearn_balanced_top1(module.eval()(images), labels)
        assert trainer.callback_metrics["val_balanced_top1"].item() == pytest.approx(expected)

    trainer.validate(module, random_loader(50), verbose=False)
    assert_logged_score_is_of(random_loader(50))
    trainer.fit(module, random_loader(), random_loader(20))
    assert_logged_score_is_of(random_loader(20))
    trainer.validate(module, random_loader(31), verbose=False)
    assert_logged_score_is_of(random_loader(31))


def test_a_multi_label_fit_can_follow_a_validation():
    module = vitpe.Classifier(shake(create_tiny(), 0.5), multi_label=True)
    images = torch.randn(20, 3, 16, 16)
    labels = (torch.rand(20, 3) < 0.5).float()
    loader = DataLoader(TensorDataset(images, labels), batch_size=8)
    trainer = own_trainer()
    trainer.validate(module, loader, verbose=False)
    trainer.fit(module, loader, loader)

    expected = 100 * average_precision_score(labels, module.eval()(images).detach())
    assert trainer.callback_metrics["val_map"].item() == pytest.approx(expected)

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torchmetrics.functional.classification import multiclass_calibration_error

from tests.support.builders import noise
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray
from vitpe.training import linear_probe as probing
from vitpe.training.linear_probe import assign_folds, fit_logit_scale, linear_probe


def clusters(images_per_class, separation, num_classes=20, dim=64):
    """Return training and test features around the same random centres, with their labels."""
    centres = separation * torch.randn(num_classes, dim)
    labels = torch.arange(num_classes).repeat_interleave(images_per_class)
    test_labels = torch.arange(num_classes).repeat(200)
    features = centres[labels] + torch.randn(len(labels), dim) + 3
    return features, labels, centres[test_labels] + torch.randn(len(test_labels), dim) + 3, test_labels


def test_its_classes_are_those_of_scikit_learns_logistic_regression():
    features, labels, test_features, _ = clusters(10, 0.5)
    std = (features - features.mean(0)).square().mean().sqrt()
    oracle = LogisticRegression(C=1 / 20).fit(features / std, labels)
    predictions = F.linear(test_features, **linear_probe(features, labels, 20)).argmax(1)
    assert np.mean(predictions.numpy() == oracle.predict(test_features / std)) > 0.98


@pytest.mark.parametrize("max_logits", [2**25, 1], ids=["logistic", "discriminant"])
@pytest.mark.parametrize("separation", [0.4, 0.7, 3])
def test_its_probabilities_are_calibrated_on_new_images(separation, max_logits, monkeypatch):
    monkeypatch.setattr(probing, "_MAX_LOGITS", max_logits)
    features, labels, test_features, test_labels = clusters(25, separation)
    probabilities = F.linear(test_features, **linear_probe(features, labels, 20)).softmax(1)
    assert multiclass_calibration_error(probabilities, test_labels, 20) < 0.05


def test_one_image_of_each_class_is_fitted_without_a_temperature():
    features, labels, test_features, test_labels = clusters(1, 3)
    logits = F.linear(test_features, **linear_probe(features, labels, 20))
    assert torch.equal(logits.argmax(1), test_labels)


def test_balancing_raises_the_recall_of_a_rare_class():
    labels = (torch.arange(400) < 20).long()
    features = torch.randn(400, 4) + labels[:, None] * 0.7
    rare = torch.randn(1000, 4) + 0.7

    def recall(balanced):
        return F.linear(rare, **linear_probe(features, labels, 2, balanced=balanced)).argmax(1).float().mean()

    assert recall(False) < 0.3 < 0.6 < recall(True)


@pytest.mark.parametrize("multi_label", [False, True])
def test_the_scale_that_made_the_labels_is_found(multi_label):
    logits = torch.randn(4000, 5)
    labels = torch.bernoulli((3 * logits).sigmoid()) if multi_label else (3 * logits).softmax(1).multinomial(1)[:, 0]
    assert fit_logit_scale(logits, labels) == pytest.approx(3, rel=0.1)


def test_folds_spread_each_class_and_keep_copies_together():
    pixels = noise(20)
    labels = np.arange(20) % 2
    folds = assign_folds(
        Split("train", ImageArray(np.concatenate([pixels, pixels[:7]])), np.append(labels, labels[:7]))
    )
    assert folds[20:].tolist() == folds[:7].tolist()
    assert np.bincount(folds[:20][labels == 0]).tolist() == [2] * 5

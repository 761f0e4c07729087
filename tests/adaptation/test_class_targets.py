"""Learning from labels, and keeping a few classes from crowding out the rest."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import vitpe
from tests.support.builders import read_adaptation, tiny_vit
from vitpe.adaptation.class_targets import (
    balancing_weights,
    crowded_share,
    label_targets,
    log_probabilities,
    weighted_order,
)
from vitpe.adaptation.data import DistillationDataModule
from vitpe.adaptation.targets import TargetStream


def spec_with(num_classes, multi_label=False):
    return replace(tiny_vit().spec, classes=tuple(map(str, range(num_classes))), multi_label=multi_label)


def label_loss(logits, labels, class_outputs, spec):
    return -(label_targets(labels, class_outputs, spec) * log_probabilities(logits, spec)).sum()


def test_one_label_gives_torchs_cross_entropy_on_the_matching_output():
    logits = torch.randn(4, 5)
    loss = label_loss(logits, torch.tensor([0, 1, 1, 0]), [3, 1], spec_with(5))
    assert_close(loss, F.cross_entropy(logits, torch.tensor([3, 1, 1, 3]), reduction="sum"))


def test_several_labels_give_torchs_binary_cross_entropy_on_the_outputs_that_the_data_has():
    logits = torch.randn(2, 4)
    labels = torch.tensor([[1.0, 0.0], [1.0, 1.0]])
    loss = label_loss(logits, labels, [2, 0], spec_with(4, multi_label=True))
    assert_close(loss, F.binary_cross_entropy_with_logits(logits[:, [2, 0]], labels, reduction="sum"))


def test_a_head_of_one_logit_learns_yes_for_its_own_class():
    logits = torch.randn(3, 1)
    loss = label_loss(logits, torch.tensor([0, 1, 0]), [1, 0], spec_with(1))
    assert_close(loss, F.binary_cross_entropy_with_logits(logits[:, 0], torch.tensor([1.0, 0, 1]), reduction="sum"))


def record_class_targets(monkeypatch):
    """Return a list that gets the class targets of each batch that the student is served."""
    make_batch = DistillationDataModule.batch
    served = []

    def record(data, step):
        batch = make_batch(data, step)
        served.append(batch.classes)
        return batch

    monkeypatch.setattr(DistillationDataModule, "batch", record)
    return served


@pytest.mark.parametrize(("flags", "total_weight"), [((), 2), (("--no_labels",), 1)])
def test_labels_that_name_the_models_classes_are_learned_from_unless_told_otherwise(
    cli, trained, monkeypatch, flags, total_weight
):
    served = record_class_targets(monkeypatch)
    printed = cli("adapt", trained, "--size", 8, "--steps", 30, *flags, "--out", "small").out
    assert_close(torch.cat(served).sum(1), torch.full([30 * 32], float(total_weight)))
    assert read_adaptation("small")["used_labels"] == (not flags)
    assert ("and the labels" in printed) == (not flags)
    assert ("with labels" in Path("small/README.md").read_text()) == (not flags)


def test_a_mixup_of_two_images_has_half_of_each_label(trained, monkeypatch):
    compute_targets = TargetStream._targets
    labels_seen = []

    def record(stream, teacher_images, images, labels):
        labels_seen.append(labels)
        return compute_targets(stream, teacher_images, images, labels)

    monkeypatch.setattr(TargetStream, "_targets", record)
    vitpe.adapt(trained, size=8, steps=60)
    assert set(labels_seen[0].unique().tolist()) == {0, 1}
    assert set(torch.cat(labels_seen).unique().tolist()) == {0, 0.5, 1}


def test_labels_that_the_model_does_not_recognise_are_not_learned_from(cli, trained, stripes):
    for name, other in (("across", "down"), ("down", "plain"), ("plain", "across")):
        shutil.copytree(stripes / "train" / name, f"mislabelled/{other}")
    outcome = cli("adapt", trained, "--size", 8, "--steps", 1, "--data.dataset", "mislabelled", "--out", "small")
    assert "not learned from" in outcome.err
    assert not read_adaptation("small")["used_labels"]


@pytest.mark.parametrize("labels", [None, False])
def test_labels_that_the_model_does_not_recognise_do_not_judge_the_student(trained, stripes, labels):
    for split in ("train", "val"):
        for name, other in (("across", "down"), ("down", "plain"), ("plain", "across")):
            shutil.copytree(stripes / split / name, f"mislabelled/{split}/{other}")
    model = vitpe.adapt(trained, "mislabelled", compute=0.3, steps=20, labels=labels)
    results = model.provenance.history["adapted"]
    assert results["kept"] == "adapted"
    assert results["by_labels"] is None
    assert results["final"]["measure"] == "estimated top-1"


def test_asking_for_labels_that_are_not_there_is_refused(trained, stripes):
    shutil.copytree(stripes / "train" / "down", "photos")
    for path in (stripes / "train" / "plain").iterdir():
        shutil.copy(path, f"photos/plain{path.name}")
    with pytest.raises(ValueError, match="no labels that name"):
        vitpe.adapt(trained, "photos", size=8, steps=1, labels=True)


def test_ten_common_classes_among_a_thousand_are_drawn_about_as_often_as_the_rest():
    classes = torch.cat([torch.arange(10).repeat(300), torch.arange(10, 510)])
    targets = F.one_hot(classes, 1000).float()
    # The teacher misreads a sixth of the common images, each as another class.
    targets[:500] = 0.2 * targets[:500] + 0.8 * F.one_hot(torch.arange(500, 1000), 1000)
    weights = balancing_weights(targets, spec_with(1000))
    assert weights[:3000].sum() / weights.sum() < 0.25
    assert crowded_share(targets, spec_with(1000)) == pytest.approx(3000 / 3500, abs=0.01)


@pytest.mark.parametrize("num_classes", [2, 3, 4])
def test_a_class_does_not_crowd_out_the_others_of_a_model_with_few(num_classes):
    classes = torch.cat([torch.zeros(940).long(), 1 + torch.arange(60) % (num_classes - 1)])
    targets = F.one_hot(classes, num_classes).float()
    weights = balancing_weights(targets, spec_with(num_classes))
    assert weights[:940].sum() / weights.sum() == pytest.approx(2 / 3)
    assert crowded_share(targets, spec_with(num_classes)) == 0.94


def test_a_few_strays_among_common_classes_do_not_take_over():
    classes = torch.cat([torch.arange(10).repeat(300), torch.arange(10, 40)])
    weights = balancing_weights(F.one_hot(classes, 1000).float(), spec_with(1000))
    assert weights[3000:].sum() / weights.sum() < 0.08


@pytest.mark.parametrize("num_classes", [2, 10, 1000])
def test_a_fair_sample_is_left_nearly_as_it_is(num_classes):
    targets = F.one_hot(torch.randint(num_classes, (4000,)), num_classes).float()
    assert balancing_weights(targets, spec_with(num_classes)).std() < 0.06
    assert crowded_share(targets, spec_with(num_classes)) == 0


@given(st.lists(st.floats(0.01, 8), min_size=1, max_size=60), st.integers(0, 99))
def test_each_view_is_drawn_as_often_as_its_weight_says(weights, seed):
    weights = np.array(weights) / np.mean(weights)
    counts = np.bincount(weighted_order(weights, np.random.default_rng(seed)), minlength=len(weights))
    assert counts.sum() == len(weights)
    assert np.abs(counts - weights).max() < 1 + 1e-9


def test_a_skewed_set_is_served_evenly_and_the_job_says_so(cli, trained, stripes, monkeypatch):
    # At the usual limit, these few images could not be skewed enough.
    monkeypatch.setattr("vitpe.adaptation.class_targets._MAX_CLASS_SHARE", 0.4)
    Path("photos").mkdir()
    for name, count in (("across", 32), ("down", 4), ("plain", 4)):
        for split in ("train", "val"):
            for path in sorted((stripes / split / name).iterdir())[:count]:
                shutil.copy(path, f"photos/{split}{name}{path.name}")
    served = record_class_targets(monkeypatch)
    printed = cli("adapt", trained, "--size", 8, "--steps", 10, "--data.dataset", "photos", "--out", "small").out
    assert (torch.cat(served).argmax(1) == 0).float().mean() < 0.6
    assert "A few of the model's classes make up" in printed

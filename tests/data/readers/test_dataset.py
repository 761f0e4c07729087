"""Locating a dataset, and what happens to its splits once they are read: subsets, holdouts and matching a head."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.readers.helpers import read, write_images
from tests.support.builders import write_tree
from vitpe.data.classes import match_classes_to_outputs, resolve_class_names
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits, draw_holdout
from vitpe.data.readers.dataset import read_training_dataset
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.models.spec import ModelSpec

TENCH = "n01440764"
SPRINGER = "n02102040"


def head_of(classes, descriptions):
    return ModelSpec("", (1, 1), classes=classes, descriptions=descriptions)


def test_a_word_that_is_both_a_dataset_name_and_a_folder_is_refused():
    write_tree("cifar10", "a/1.png", "b/1.png")
    with pytest.raises(UserError, match=r"\./cifar10"):
        read("cifar10")
    assert read("./cifar10").classes == ("a", "b")


def test_training_with_an_unlabelled_validation_folder_is_refused(cli):
    write_tree("set", "train/a/1.png", "train/b/1.png", "val/1.png", "val/2.png")
    assert "val.txt" in cli.refusal("train", "--config", "quickstart.yaml", "--data.dataset", "set")


@pytest.mark.parametrize(
    ("text", "message"),
    [("file,label\n0.png,a\n1.png,a", "one class, a"), ("file,edema,mass\n0.png,0,0\n1.png,0,0", "no classes")],
)
def test_training_needs_two_classes(text, message):
    write_images("set", range(2))
    Path("set/labels.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read_training_dataset(DataConfig(dataset="set"))


def test_classes_are_chosen_by_file_or_by_count():
    write_tree("set", *(f"{split}/{name}/1.png" for split in ("train", "val") for name in ("n1", "n2", "n3", "n4")))
    Path("ids.txt").write_bytes(b"\xef\xbb\xbfn4 a fish\r\n\r\nn2\r\n")
    by_file = read(classes="ids.txt")
    assert by_file.classes == ("n2", "n4")
    assert [Path(by_file.val.images.name(index)).parent.name for index in by_file.val.labels] == ["n2", "n4"]
    by_count = read(classes=3)
    assert len(by_count.classes) == len(by_count.train) == 3
    with pytest.raises(UserError, match="n9"):
        read(classes=["n1", "n9"])


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 80), st.integers(0, 5))
def test_a_subset_is_as_balanced_as_the_classes_allow(class_sizes, count, seed):
    paths = [str(number) for number in range(sum(class_sizes))]
    split = Split.from_files("train", "", paths, np.repeat(np.arange(len(class_sizes)), class_sizes))
    subset = split.balanced_subset(count, seed)
    assert len(set(subset.images.paths)) == min(count, len(paths))
    counts = np.bincount(subset.labels, minlength=len(class_sizes))
    for num_taken, class_size in zip(counts, class_sizes, strict=True):
        assert num_taken == class_size or num_taken >= counts.max() - 1


def test_with_no_validation_split_a_seeded_stratified_holdout_is_drawn_and_reported():
    write_tree("set", *(f"a/a{index}.png" for index in range(20)), *(f"b/b{index}.png" for index in range(10)))
    first, again, other = (choose_splits(read(), DataConfig(seed=seed), need_both=True) for seed in (0, 0, 1))
    assert Counter(first.val.labels.tolist()) == {0: 2, 1: 1}
    assert not set(first.val.images.paths) & set(first.train.images.paths)
    assert list(first.val.images.paths) == list(again.val.images.paths) != list(other.val.images.paths)
    assert "10%" in first.notes[0]


def test_a_holdout_replaces_the_test_split(stripes):
    splits = choose_splits(read(stripes), DataConfig(holdout=0.25), need_both=True)
    assert (len(splits.train), len(splits.val), splits.val.name) == (72, 24, "holdout")
    assert "/train/" in splits.val.images.name(0)


@given(st.integers(0, 99), st.sets(st.integers(0, 119), max_size=2))
def test_a_holdout_is_stable_when_classes_or_a_few_files_are_removed(seed, removed):
    split = Split.from_files("train", "set", [f"{index}.jpg" for index in range(120)], np.arange(120) % 3)
    trained_on = set(split.images.paths[~draw_holdout(split, 0.25, seed)])
    two_classes = split.take(np.flatnonzero(split.labels))
    assert not trained_on & set(two_classes.images.paths[draw_holdout(two_classes, 0.25, seed)])
    fewer = split.take(np.delete(np.arange(120), list(removed)))
    assert len(trained_on & set(fewer.images.paths[draw_holdout(fewer, 0.25, seed)])) <= len(removed)


@pytest.mark.parametrize("folder", ["set", "set/val"])
def test_numbers_in_a_label_file_index_the_head(folder):
    write_tree("set", "val/a.JPEG", "val/b.JPEG")
    Path("set/val.txt").write_text("a.JPEG 970\nb.JPEG 65\n")
    splits = choose_splits(read(folder), DataConfig(), need_both=False)
    outputs, _ = match_classes_to_outputs(splits, head_of(*resolve_class_names(1000)))
    assert [outputs[label] for label in splits.val.labels] == [970, 65]


@pytest.mark.parametrize("classes", [(TENCH, SPRINGER), ("Tench", "english_springer")])
def test_a_subset_of_imagenet_keeps_its_indices(classes):
    outputs, _ = match_classes_to_outputs(DatasetSplits(None, None, classes), head_of(*resolve_class_names(1000)))
    assert outputs == [0, 217]


@pytest.mark.parametrize("classes", [("cats", "dogs"), ("0", "1"), (TENCH, "crane")])
def test_classes_that_the_head_lacks_are_an_error(classes):
    with pytest.raises(UserError, match="no output"):
        match_classes_to_outputs(DatasetSplits(None, None, classes), head_of(*resolve_class_names(1000)))


@pytest.mark.parametrize(("classes", "head"), [(("cat", "dog"), ("0", "1")), (("0", "1"), ("1", "2"))])
def test_a_head_that_was_trained_on_numbers_is_matched_only_by_name(classes, head):
    with pytest.raises(UserError, match="no output"):
        match_classes_to_outputs(DatasetSplits(None, None, classes, indexed=classes[0] == "0"), head_of(head, {}))


def test_an_unnamed_head_is_matched_in_order_and_says_so():
    outputs, notes = match_classes_to_outputs(
        DatasetSplits(None, None, ("cat", "dog")), head_of(*resolve_class_names(2))
    )
    assert outputs == [0, 1]
    assert "in this order: cat, dog" in notes[0]

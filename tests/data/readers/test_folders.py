from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.builders import write_tree
from vitpe.data.class_map import head_outputs
from vitpe.data.class_names import name_outputs
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits
from vitpe.data.holdout_draw import draw_holdout
from vitpe.data.readers.dataset import read_dataset
from vitpe.data.split import DatasetSplits, Split
from vitpe.errors import UserError
from vitpe.models.spec import ModelSpec

TENCH, SPRINGER = "n01440764", "n02102040"


def head_of(classes, descriptions):
    return ModelSpec("", (1, 1), classes=classes, descriptions=descriptions)


def read(folder="set", **options):
    return read_dataset(DataConfig(dataset=str(folder), **options))


def labels(splits, split):
    return {Path(split.images.name(index)).name: splits.classes[label] for index, label in enumerate(split.labels)}


def test_a_class_missing_from_validation_shifts_nothing():
    splits = read(write_tree("set", "train/a/1.png", "train/b/1.png", "train/c/1.png", "val/b/1.png", "val/c/1.png"))
    assert splits.val.labels.tolist() == [1, 2]


def test_a_class_found_only_in_validation_is_named():
    with pytest.raises(UserError, match="zebra"):
        read(write_tree("set", "train/a/1.png", "train/b/1.png", "val/zebra/1.png"))


def test_litter_is_ignored():
    write_tree("set", "1/a.jpg", "2/a.jpg", "10/a.jpg", ".ipynb_checkpoints/a.jpg", "__MACOSX/1/a.jpg", "1/._a.jpg")
    for name in (".DS_Store", "1/Thumbs.db", "LICENSE.txt"):
        Path("set", name).write_text("litter")
    splits = read()
    assert splits.classes == ("1", "10", "2")
    assert len(splits.train) == 3


@pytest.mark.parametrize("name", ["val", "valid", "validation", "test", "Val"])
def test_splits_are_found_by_any_usual_name(name):
    splits = read(write_tree("set", "Train/a/1.png", "Train/b/1.png", f"{name}/b/2.png"))
    assert (len(splits.train), splits.val.name) == (2, name)


def test_a_class_may_be_called_train():
    assert read(write_tree("set", "bus/1.png", "car/1.png", "train/1.png")).classes == ("bus", "car", "train")


def test_with_no_split_a_seeded_stratified_one_is_made_and_reported():
    write_tree("set", *(f"a/a{index}.png" for index in range(20)), *(f"b/b{index}.png" for index in range(10)))
    first, again, other = (choose_splits(read(), DataConfig(seed=seed), need_both=True) for seed in (0, 0, 1))
    assert Counter(first.val.labels.tolist()) == {0: 2, 1: 1}
    assert not set(first.val.images.paths) & set(first.train.images.paths)
    assert list(first.val.images.paths) == list(again.val.images.paths) != list(other.val.images.paths)
    assert "10%" in first.notes[0]


def test_a_holdout_takes_the_place_of_the_test_split(stripes):
    splits = choose_splits(read(stripes), DataConfig(holdout=0.25), need_both=True)
    assert (len(splits.train), len(splits.val), splits.val.name) == (72, 24, "holdout")
    assert "/train/" in splits.val.images.name(0)


def test_odd_names_and_links_are_read():
    write_tree(".", "set/cafe\u0301 au lait/DSC 1.JPG", "elsewhere/x.PNG")
    Path("set/linked").symlink_to(Path("elsewhere").resolve())
    Path("elsewhere/loop").symlink_to(Path("elsewhere").resolve())
    splits = read()
    assert labels(splits, splits.train) == {"DSC 1.JPG": "caf\u00e9 au lait", "x.PNG": "linked"}
    assert splits.train.images.open(0).size == (16, 16)


def test_the_kaggle_layout():
    paths = (f"train/{TENCH}/t.JPEG", f"train/{SPRINGER}/s.JPEG", "val/v1.JPEG", "val/v2.JPEG", "test/x.JPEG")
    write_tree("set/ILSVRC/Data/CLS-LOC", *paths)
    lines = f"ImageId,PredictionString\nv2,{TENCH} 1 2 3 4 {TENCH} 5 6 7 8 \nv1,{SPRINGER} 1 2 3 4 \n"
    Path("set/LOC_val_solution.csv").write_text(lines)
    splits = read()
    assert labels(splits, splits.val) == {"v1.JPEG": SPRINGER, "v2.JPEG": TENCH}


def test_the_tiny_imagenet_layout():
    write_tree("set", f"train/{TENCH}/images/t.JPEG", f"train/{SPRINGER}/images/s.JPEG", "val/images/val_0.JPEG")
    Path("set/val/val_annotations.txt").write_text(f"val_0.JPEG\t{SPRINGER}\t0\t32\t44\t62\n")
    splits = read()
    assert labels(splits, splits.train) == {"t.JPEG": TENCH, "s.JPEG": SPRINGER}
    assert labels(splits, splits.val) == {"val_0.JPEG": SPRINGER}


@pytest.mark.parametrize("folder", ["set", "set/val"])
def test_numbers_in_a_label_file_index_the_head(folder):
    write_tree("set", "val/a.JPEG", "val/b.JPEG")
    Path("set/val.txt").write_text("a.JPEG 970\nb.JPEG 65\n")
    splits = choose_splits(read(folder), DataConfig(), need_both=False)
    outputs, _ = head_outputs(splits, head_of(*name_outputs(1000)))
    assert [outputs[label] for label in splits.val.labels] == [970, 65]


def test_numbers_beside_class_folders_count_from_zero():
    write_tree("set", "train/cat/1.png", "train/dog/1.png", "val/a.png")
    Path("set/val.txt").write_text("a.png 1\n")
    assert labels(read(), read().val) == {"a.png": "dog"}
    Path("set/val.txt").write_text("a.png 2\n")
    with pytest.raises(UserError, match="from 0"):
        read()


def test_a_flat_folder_is_unlabelled_and_never_one_class():
    splits = read(write_tree("set", "val/a.JPEG", "val/b.JPEG"))
    assert splits.classes == ()
    assert not splits.val.labelled


def test_classes_are_chosen_by_file_or_by_count():
    write_tree("set", *(f"{split}/{name}/1.png" for split in ("train", "val") for name in ("n1", "n2", "n3", "n4")))
    Path("ids.txt").write_bytes(b"\xef\xbb\xbfn4 a fish\r\n\r\nn2\r\n")
    splits = read(classes="ids.txt")
    assert splits.classes == ("n2", "n4")
    assert [Path(splits.val.images.name(index)).parent.name for index in splits.val.labels] == ["n2", "n4"]
    assert len(read(classes=3).classes) == len(read(classes=3).train) == 3
    with pytest.raises(UserError, match="n9"):
        read(classes=["n1", "n9"])


def test_a_word_that_is_a_name_and_a_folder_is_refused():
    write_tree("cifar10", "a/1.png", "b/1.png")
    with pytest.raises(UserError, match=r"\./cifar10"):
        read("cifar10")
    assert read("./cifar10").classes == ("a", "b")


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6), st.integers(1, 80), st.integers(0, 5))
def test_a_subset_is_as_balanced_as_the_classes_allow(sizes, count, seed):
    whole = Split.of_files("train", "", list(map(str, range(sum(sizes)))), np.repeat(np.arange(len(sizes)), sizes))
    subset = whole.balanced_subset(count, seed)
    taken = np.bincount(subset.labels, minlength=len(sizes))
    assert len(set(subset.images.paths)) == min(count, sum(sizes))
    assert all(got == size or got >= taken.max() - 1 for got, size in zip(taken, sizes, strict=True))


@pytest.mark.parametrize(
    ("classes", "expected"), [((TENCH, SPRINGER), [0, 217]), (("Tench", "english_springer"), [0, 217])]
)
def test_a_subset_of_imagenet_keeps_its_indices(classes, expected):
    assert head_outputs(DatasetSplits(None, None, classes), head_of(*name_outputs(1000)))[0] == expected


@pytest.mark.parametrize("classes", [("cats", "dogs"), ("0", "1"), (TENCH, "crane")])
def test_classes_that_the_head_lacks_are_an_error(classes):
    with pytest.raises(UserError, match="no output"):
        head_outputs(DatasetSplits(None, None, classes), head_of(*name_outputs(1000)))


@pytest.mark.parametrize(
    ("train", "val"),
    [("training_set", "test_set"), ("ILSVRC2012_img_train", "ILSVRC2012_img_val"), ("TrainData", "testset")],
)
def test_longer_split_names_are_not_classes(train, val):
    splits = read(write_tree("set", f"{train}/a/1.png", f"{train}/b/1.png", f"{val}/b/2.png"))
    assert (splits.classes, splits.val.name) == (("a", "b"), val)


def test_classes_that_sound_like_splits_stay_classes():
    assert (
        len(
            read(
                write_tree("set", *(f"{name}/1.png" for name in ("a", "b", "c", "test_tube", "train_station")))
            ).classes
        )
        == 5
    )


@pytest.mark.parametrize(("classes", "head"), [(("cat", "dog"), ("0", "1")), (("0", "1"), ("1", "2"))])
def test_a_head_that_was_trained_on_numbers_is_matched_only_by_name(classes, head):
    with pytest.raises(UserError, match="no output"):
        head_outputs(DatasetSplits(None, None, classes, indexed=classes[0] == "0"), head_of(head, {}))


def test_an_unnamed_head_is_matched_in_order_and_says_so():
    outputs, notes = head_outputs(DatasetSplits(None, None, ("cat", "dog")), head_of(*name_outputs(2)))
    assert outputs == [0, 1] and "in this order: cat, dog" in notes[0]


@given(st.integers(0, 99), st.sets(st.integers(0, 119), max_size=2))
def test_a_holdout_stays_put_when_classes_or_a_few_files_go(seed, removed):
    whole = Split.of_files("train", "set", [f"{index}.jpg" for index in range(120)], np.arange(120) % 3)
    trained_on = set(whole.images.paths[~draw_holdout(whole, 0.25, seed)])
    two_classes = whole.take(np.flatnonzero(whole.labels))
    assert not trained_on & set(two_classes.images.paths[draw_holdout(two_classes, 0.25, seed)])
    fewer = whole.take(np.delete(np.arange(120), list(removed)))
    assert len(trained_on & set(fewer.images.paths[draw_holdout(fewer, 0.25, seed)])) <= len(removed)


def test_training_on_a_flat_validation_folder_without_labels_is_refused(cli):
    write_tree("set", "train/a/1.png", "train/b/1.png", "val/1.png", "val/2.png")
    assert "val.txt" in cli.refusal("train", "--config", "quickstart.yaml", "--data.dataset", "set")

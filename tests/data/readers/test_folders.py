"""Folders of images: their layouts, and whether class folders or label files give the labels."""

from pathlib import Path

import pandas as pd
import pytest

from tests.data.readers.helpers import (
    LABELS,
    SHUFFLED,
    label_frame,
    labels_by_name,
    labels_by_number,
    read,
    write_class_folders,
    write_images,
)
from tests.support.builders import write_tree
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_training_dataset
from vitpe.errors import UserError

TENCH = "n01440764"
SPRINGER = "n02102040"


def test_a_class_missing_from_validation_shifts_no_label():
    write_tree("set", "train/a/1.png", "train/b/1.png", "train/c/1.png", "val/b/1.png", "val/c/1.png")
    assert read().val.labels.tolist() == [1, 2]


def test_a_class_that_only_validation_has_is_refused():
    write_tree("set", "train/a/1.png", "train/b/1.png", "val/zebra/1.png")
    with pytest.raises(UserError, match="zebra"):
        read()


def test_hidden_and_system_files_are_ignored():
    write_tree("set", "1/a.jpg", "2/a.jpg", "10/a.jpg", ".ipynb_checkpoints/a.jpg", "__MACOSX/1/a.jpg", "1/._a.jpg")
    for name in (".DS_Store", "1/Thumbs.db", "LICENSE.txt"):
        Path("set", name).write_text("not an image")
    splits = read()
    assert splits.classes == ("1", "10", "2")
    assert len(splits.train) == 3


def test_odd_names_and_links_are_read():
    write_tree(".", "set/cafe\u0301 au lait/DSC 1.JPG", "elsewhere/x.PNG")
    Path("set/linked").symlink_to(Path("elsewhere").resolve())
    Path("elsewhere/loop").symlink_to(Path("elsewhere").resolve())
    splits = read()
    assert labels_by_name(splits) == {"DSC 1.JPG": "caf\u00e9 au lait", "x.PNG": "linked"}
    assert splits.train.images.open(0).size == (16, 16)


def test_a_flat_folder_is_unlabelled_and_never_one_class():
    write_tree("set", "val/a.JPEG", "val/b.JPEG")
    splits = read()
    assert splits.classes == ()
    assert not splits.val.has_labels


@pytest.mark.parametrize("name", ["val", "valid", "validation", "test", "Val"])
def test_splits_are_found_by_any_standard_name(name):
    write_tree("set", "Train/a/1.png", "Train/b/1.png", f"{name}/b/2.png")
    splits = read()
    assert len(splits.train) == 2
    assert splits.val.name == name


@pytest.mark.parametrize(
    ("train", "val"),
    [("training_set", "test_set"), ("ILSVRC2012_img_train", "ILSVRC2012_img_val"), ("TrainData", "testset")],
)
def test_longer_split_names_are_not_classes(train, val):
    write_tree("set", f"{train}/a/1.png", f"{train}/b/1.png", f"{val}/b/2.png")
    splits = read()
    assert splits.classes == ("a", "b")
    assert splits.val.name == val


@pytest.mark.parametrize("classes", [("bus", "car", "train"), ("a", "b", "c", "test_tube", "train_station")])
def test_classes_that_sound_like_splits_stay_classes(classes):
    write_tree("set", *(f"{name}/1.png" for name in classes))
    assert read().classes == classes


@pytest.mark.parametrize("layout", ["seg_{0}/seg_{0}", "archive/{}", "archive/data/{}"])
def test_wrapper_folders_are_skipped(layout):
    for split in ("train", "test"):
        write_class_folders(Path("set", layout.format(split)))
    splits = read()
    assert labels_by_number(splits) == labels_by_number(splits, "val") == LABELS


def test_the_kaggle_imagenet_layout():
    paths = (f"train/{TENCH}/t.JPEG", f"train/{SPRINGER}/s.JPEG", "val/v1.JPEG", "val/v2.JPEG", "test/x.JPEG")
    write_tree("set/ILSVRC/Data/CLS-LOC", *paths)
    lines = f"ImageId,PredictionString\nv2,{TENCH} 1 2 3 4 {TENCH} 5 6 7 8 \nv1,{SPRINGER} 1 2 3 4 \n"
    Path("set/LOC_val_solution.csv").write_text(lines)
    assert labels_by_name(read(), "val") == {"v1.JPEG": SPRINGER, "v2.JPEG": TENCH}


def test_the_tiny_imagenet_layout():
    write_tree("set", f"train/{TENCH}/images/t.JPEG", f"train/{SPRINGER}/images/s.JPEG", "val/images/val_0.JPEG")
    Path("set/val/val_annotations.txt").write_text(f"val_0.JPEG\t{SPRINGER}\t0\t32\t44\t62\n")
    splits = read()
    assert labels_by_name(splits) == {"t.JPEG": TENCH, "s.JPEG": SPRINGER}
    assert labels_by_name(splits, "val") == {"val_0.JPEG": SPRINGER}


def test_numbers_beside_class_folders_count_from_zero():
    write_tree("set", "train/cat/1.png", "train/dog/1.png", "val/a.png")
    Path("set/val.txt").write_text("a.png 1\n")
    assert labels_by_name(read(), "val") == {"a.png": "dog"}
    Path("set/val.txt").write_text("a.png 2\n")
    with pytest.raises(UserError, match="from 0"):
        read()


def test_numbers_mean_in_validation_what_they_mean_in_training():
    write_class_folders("set/train")
    write_images("set/val")
    rows = label_frame().assign(label=[2 - number % 3 for number in SHUFFLED])
    rows.to_csv("set/train.csv", index=False)
    rows.to_csv("set/val.csv", index=False)
    assert labels_by_number(read(), "val") == LABELS


@pytest.mark.parametrize(("label_file", "header"), [("train.csv", "label"), ("who.csv", "animal")])
def test_a_label_file_that_differs_from_the_folders_is_refused_with_both_labels(label_file, header):
    write_images("set/train/part0", range(6))
    write_images("set/train/part1", range(6, 12))
    label_frame(label_header=header, name="{}.png").to_csv(f"set/{label_file}", index=False)
    with pytest.raises(UserError, match=r"9\.png is 'cat' in the file, and is in the folder 'part1'.*label_file none"):
        read()
    assert labels_by_number(read(label_file=f"set/{label_file}")) == LABELS
    assert read(label_file="none").classes == ("part0", "part1")


def test_a_label_file_that_agrees_with_the_folders_leaves_their_names():
    write_class_folders("set/train")
    numbered = label_frame(name="{}.png").assign(label=[number % 3 for number in SHUFFLED])
    numbered.to_csv("set/train.csv", index=False)
    label_frame("path", "noisy_0", "{}.png").assign(noisy_1=list("ab") * 6).to_csv("set/noisy.csv", index=False)
    splits = read()
    assert labels_by_number(splits) == LABELS
    assert len(splits.notes) == 2


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("metadata.csv", "file_name,photographer\n" + "".join(f"{number}.png,p{number % 2}\n" for number in LABELS)),
        ("metadata.csv", "file_name,width,height\n" + "".join(f"{number}.png,{number % 2},7\n" for number in LABELS)),
        ("train.txt", "".join(f"{label}/{number} {100 + number}\n" for number, label in LABELS.items())),
        ("labels.txt", "0 dog\n1 fox\n2 cat\n3 cat"),
    ],
)
def test_class_folders_win_over_files_about_other_things(name, text):
    write_class_folders("set/train")
    Path("set", name).write_text(text)
    assert labels_by_number(read()) == LABELS


def test_no_label_file_is_silently_ignored():
    write_tree("set", *(f"part{number % 2}/{number}.png" for number in LABELS))
    Path("set/labels.xlsx").touch()
    with pytest.raises(UserError, match="save it as CSV"):
        read()
    Path("set/labels.xlsx").unlink()

    label_frame(name="x{}").to_csv("other.csv", index=False)
    with pytest.raises(UserError, match="took no labels from it"):
        read(label_file="other.csv")

    label_frame(name="{}.png").to_parquet("set/answers.parquet")
    assert labels_by_number(read(label_file="set/answers.parquet")) == LABELS
    with pytest.raises(UserError, match="different labels"):
        read()


@pytest.mark.parametrize("header", ["label", "species"])
def test_a_file_with_a_standard_name_does_not_outrank_one_that_contradicts_it(header):
    def write_label_file(name, column, cells):
        rows = [f"{number}.png,{cell}" for number, cell in enumerate(cells)]
        Path(f"set/{name}.csv").write_text("\n".join([f"file,{column}", *rows]))

    write_images("set", range(6))
    write_label_file("labels", "label", "aaabbb")
    write_label_file("cameras", "camera", "xyxyxy")
    write_label_file("checked", header, "aaab")
    assert read().classes == ("a", "b")
    write_label_file("corrected", header, "baabbb")
    with pytest.raises(UserError, match=r"corrected\.csv could hold the labels.*--data\.label_file"):
        read()


@pytest.mark.parametrize("has_test_images", [True, False])
@pytest.mark.parametrize("dataset", ["set", "set/train.csv", "set/train_images"])
def test_a_competitions_test_images_stay_unlabelled(has_test_images, dataset):
    write_images("set/train_images")
    if has_test_images:
        write_images("set/test_images", range(4))
    label_frame().to_csv("set/train.csv", index=False)
    label_frame(numbers=range(4))[["id"]].to_csv("set/test.csv", index=False)
    label_frame(numbers=range(4)).assign(label="cat").to_csv("set/sample_submission.csv", index=False)
    splits = read_training_dataset(DataConfig(dataset=dataset))
    assert labels_by_number(splits) == LABELS
    assert splits.val is None


@pytest.mark.parametrize("settings", [{}, {"label_column": "label"}])
@pytest.mark.parametrize("name", ["test.csv", "predictions.csv", "mine.csv"])
def test_test_images_get_no_labels_from_another_column_or_from_predictions(name, settings):
    write_images("set/train")
    write_images("set/test", range(20, 26))
    label_frame().assign(sex=[0, 1] * 6).to_csv("set/train.csv", index=False)
    rows = label_frame(numbers=range(20, 26)).assign(sex=[0, 1] * 3)
    if name == "test.csv":
        rows = rows.drop(columns="label")
    rows.to_csv(f"set/{name}", index=False)
    splits = read(**settings)
    assert labels_by_number(splits) == LABELS
    assert not splits.val.has_labels


def test_one_label_file_for_two_splits_has_to_tell_their_images_apart():
    write_images("set/train")
    write_images("set/val", range(3))
    label_frame(name="{}.png").to_csv("set/labels.csv", index=False)
    with pytest.raises(UserError, match="could be"):
        read()

    val_rows = label_frame(name="val/{}.png", numbers=range(3)).assign(label="fox")
    pd.concat([label_frame(name="train/{}.png"), val_rows]).to_csv("set/labels.csv", index=False)
    splits = read()
    assert labels_by_number(splits) == LABELS
    assert set(labels_by_number(splits, "val").values()) == {"fox"}


@pytest.mark.parametrize("by_column", [True, False])
def test_two_label_files_or_a_column_split_one_folder(by_column):
    write_images("set/images")
    if by_column:
        split_names = ["train" if number < 9 else "valid" for number in SHUFFLED]
        label_frame().assign(split=split_names).to_csv("set/data.csv", index=False)
    else:
        label_frame(numbers=range(9)).to_csv("set/train.csv", index=False)
        label_frame(numbers=range(9, 12)).to_csv("set/valid.csv", index=False)
    splits = read()
    assert labels_by_number(splits) | labels_by_number(splits, "val") == LABELS
    assert len(splits.val) == 3

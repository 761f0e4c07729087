"""Which columns hold the labels, and what their cells mean."""

from pathlib import Path

import pytest

from tests.data.readers.helpers import LABELS, label_frame, labels_by_number, read, write_images
from vitpe.errors import UserError


def write_dataset_with_labels(cells):
    numbers = range(len(cells))
    write_images("set", numbers)
    label_frame(numbers=numbers).assign(label=cells).to_csv("set/labels.csv", index=False)


@pytest.mark.parametrize(("header", "other_header", "key"), [("kind", "camera", "kind"), ("class", "category", 2)])
def test_two_columns_that_could_be_the_labels_are_refused(header, other_header, key):
    write_images("set")
    rows = label_frame(label_header=header)
    rows[other_header] = list("ab") * 6
    rows.to_csv("set/notes.csv", index=False)
    with pytest.raises(UserError, match=r"--data\.label_column"):
        read()
    assert labels_by_number(read(label_column=key)) == LABELS


def test_two_columns_that_are_headed_as_labels_must_agree():
    write_images("set")
    label_frame().assign(category=list("ab") * 6).to_csv("set/labels.csv", index=False)
    with pytest.raises(UserError, match=r"label \(cat, fox.*category \(a, b\)"):
        read()


@pytest.mark.parametrize(
    ("text", "classes"),
    [
        ("Image,Facts,\nfile,width,label\n0.png,7,a\n1.png,8,b", ("a", "b")),
        ('file,label\n0.png,"a\nb"\n1.png,c', ("a\nb", "c")),
        ("file,width,label\n0.png,7,\n1.png,8,", ()),
    ],
)
def test_another_column_is_never_taken_for_the_labels(text, classes):
    write_images("set", range(2))
    Path("set/labels.csv").write_text(text)
    assert read().classes == classes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,width\n0.png,7.5\n1.png,8", "measurements"),
        ("file,label,label\n0.png,a,a\n1.png,a,b", "could be the label"),
    ],
)
def test_a_doubtful_label_column_is_refused(text, message):
    write_images("set", range(2))
    Path("set/labels.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        read()


@pytest.mark.parametrize(
    "cells",
    [("cat", "Cat"), ("cat", "NA"), ("1", "-1"), ("a", "a|b"), ("1", "01"), ("7", "7.0"), ("a", "a;b"), ("a", "nan")],
)
def test_a_label_that_may_not_be_a_class_needs_labels_as_written(cells):
    write_dataset_with_labels(cells)
    with pytest.raises(UserError, match="labels_as_written"):
        read()
    assert labels_by_number(read(labels_as_written=True)) == dict(enumerate(cells))


@pytest.mark.parametrize(
    "cells", [("001", "002", "010", "1E3"), ("001", "002", "010", "100"), ("1.0", "1.5", "2.0", "2.5")]
)
def test_labels_that_look_like_numbers_keep_their_spelling(cells):
    write_dataset_with_labels(cells)
    splits = read()
    assert splits.classes == cells
    assert labels_by_number(splits) == dict(enumerate(cells))


def test_a_pair_of_numbers_in_brackets_may_be_a_range_or_two_labels():
    cells = ("[0, 10]", "[10, 20]", "[20, 30]")
    write_dataset_with_labels(cells)
    with pytest.raises(UserError, match=r"\[20, 30] could be one class.*20 and 30.*multi_label"):
        read()
    assert read(multi_label=False).classes == cells
    assert read(multi_label=True).classes == ("0", "10", "20", "30")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("[1, 0, 0]", "[0, 1, 0]", "[0.0, 0.0, 1.0]"), [0, 1, 2]),
        (("[1 0 1]", "[0. 1. 0.]", "[0 0 0]"), [[1, 0, 1], [0, 1, 0], [0, 0, 0]]),
        (("['a' 'b c']", "['b c']", "[]"), [[1, 1], [0, 1], [0, 0]]),
        (("[0 1]", "[1]", "[2]"), [[1, 1, 0], [0, 1, 0], [0, 0, 1]]),
    ],
)
def test_multi_hot_vectors_are_read_by_position_and_lists_by_item(cells, expected):
    write_dataset_with_labels(cells)
    assert read().train.labels.tolist() == expected


def test_a_blank_in_a_class_column_is_a_no_and_an_uncertain_label_is_refused():
    write_images("set", range(3))
    Path("set/train.csv").write_text("path,edema,mass\n0.png,1.0,\n1.png,0.0,1.0\n2.png,,0.0")
    assert read().train.labels.tolist() == [[1, 0], [0, 1], [0, 0]]
    Path("set/train.csv").write_text("path,edema,mass\n0.png,1.0,\n1.png,-1.0,1.0\n2.png,,")
    with pytest.raises(UserError, match=r"edema has -1\.0"):
        read()


@pytest.mark.parametrize("classes", [("O", "X", "Z"), ("index", "middle", "thumb"), ("can", "target", "tin"), "012"])
def test_a_one_hot_class_may_have_any_name(classes):
    write_images("set/train")
    one_hot = ["1,0,0", "0,1,0", "0,0,1"]
    header = ",".join(["filename", *classes])
    rows = [f"{number}.png,{one_hot[number % 3]}" for number in LABELS]
    Path("set/train/_classes.csv").write_text("\n".join([header, *rows]))
    settings = {}
    if "target" in classes:
        with pytest.raises(UserError, match="label_column"):
            read()
        settings = {"label_column": list(classes)}
    assert labels_by_number(read(**settings)) == {number: classes[number % 3] for number in LABELS}

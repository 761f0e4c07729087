"""Label files as pandas, spreadsheets, R, Roboflow and Hugging Face write them, and the images that their rows name."""

import json
import unicodedata
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vitpe
from tests.data.readers.helpers import LABELS, SHUFFLED, label_frame, labels_by_number, read, write_images
from tests.support.builders import read_results, write_tree
from vitpe.errors import UserError

IMAGES = ["1.jpg", "2.jpg", "my photo.JPG"]


def read_val_labels(content):
    with TemporaryDirectory() as folder:
        Path(folder, "val.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        write_tree(Path(folder, "val"), *IMAGES)
        splits = read(folder)
    return [splits.classes[label] for label in splits.val.labels]


@given(
    labels=st.lists(st.sampled_from(["2", "1", "17", "cat", "n01440764"]), min_size=3, max_size=3),
    separator=st.sampled_from([",", ";", "\t", " ", ", ", "   "]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n", " \n"]),
    bom=st.sampled_from(["", "\ufeff"]),
    has_header=st.booleans(),
    folder=st.sampled_from(["", "val/", "C:\\data\\val\\"]),
    label_first=st.booleans(),
)
def test_however_it_is_saved_the_labels_are_the_same(labels, separator, newline, bom, has_header, folder, label_first):
    rows = [(folder + name, label) for name, label in zip(IMAGES, labels, strict=True)]
    if has_header:
        rows.insert(0, ("file", "label"))
    lines = [separator.join(row[::-1] if label_first else row) for row in rows]
    assert read_val_labels(bom + newline.join(lines)) == labels


@pytest.mark.parametrize(
    "content",
    [
        '"1.jpg","7"\n"2.jpg","8"\n"my photo.JPG","9"\n',
        ",file,label\n0,1.jpg,7\n1,2.jpg,8\n2,my photo.JPG,9\n",
        "Labels of the photos\n\nfile;label;;\n1.jpg;7;;\n;;;\n2.jpg;8;;\nmy photo.JPG;9;;\n",
        "id,label\n1,7.0\n2,8.0\nmy photo,9.0\n",
        "1.jpg 7.000e+00\n2.jpg 8.000e+00\nmy photo.JPG 9.000e+00\n",
        "1.jpg 7\n2.jpg 8\nmy photo.JPG 9\nnot_downloaded.jpg 3\n",
    ],
)
def test_what_spreadsheets_and_pandas_write(content):
    assert read_val_labels(content) == ["7", "8", "9"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1.jpg 7\n2.jpg 8\n", "no label for my photo"),
        ("1.jpg 7\n1.jpg 8\n", "line 2.*two labels"),
        ("1.jpg,\n2.jpg,8\n", "line 1.*no label"),
        ("1.jpg,7,8\n", "data.label_column"),
        ("1.jpg 7\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_faulty_label_file_is_refused_with_the_cause(content, message):
    with pytest.raises(UserError, match=message):
        read_val_labels(content)


@given(
    order=st.permutations(range(12)),
    index=st.booleans(),
    columns=st.permutations(["id", "label", "width"]),
    name=st.sampled_from(["{}", "{}.png", "train/{}.png", "./train/{}.png", "{}.0", "/kaggle/input/train/{}.png"]),
    separator=st.sampled_from(",;\t"),
    numeric=st.booleans(),
    label_file=st.sampled_from(["train.csv", "train.CSV", "labels.csv", "my list.tsv", "train/answers.txt"]),
    dataset_is_file=st.booleans(),
)
def test_whatever_pandas_writes_gives_each_image_its_label(
    order, index, columns, name, separator, numeric, label_file, dataset_is_file
):
    expected = {number: str(number % 3) for number in LABELS} if numeric else LABELS
    with TemporaryDirectory() as root:
        write_images(Path(root, "train"))
        rows = label_frame(name=name, numbers=order).assign(width=16, label=[expected[number] for number in order])
        rows[list(columns)].to_csv(Path(root, label_file), sep=separator, index=index)
        splits = read(Path(root, label_file) if dataset_is_file else root)
    assert labels_by_number(splits) == expected
    assert "files from id, labels from label" in splits.notes[0]


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "_classes.csv", "labels.parquet"])
def test_label_files_from_hugging_face_and_roboflow(name):
    write_images("set/train")
    rows = label_frame("file_name", name="{}.png")
    path = Path("set/train", name)
    if name == "_classes.csv":
        one_hot = {"cat": "1, 0, 0", "dog": "0, 1, 0", "fox": "0, 0, 1"}
        lines = [f"{file_name}, {one_hot[label]}" for file_name, label in rows.to_numpy()]
        path.write_text("\n".join(["filename, cat, dog, fox", *lines]))
    elif name == "metadata.jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows.to_dict("records")))
    elif name == "metadata.csv":
        rows.to_csv(path, index=False)
    else:
        rows.to_parquet(path)
    splits = read()
    assert labels_by_number(splits) == labels_by_number(read(path)) == LABELS
    assert not splits.multi_label


def test_label_files_from_r_and_labels_that_look_like_comments():
    write_images("set", range(3))
    Path("set/labels.txt").write_text('"file" "label"\n"1" "0.png" "a b"\n"2" "1.png" "c"\n"3" "2.png" "NA"')
    assert read(labels_as_written=True).classes == ("NA", "a b", "c")
    Path("set/labels.txt").write_text("label,file\n#a,0.png\n#b,1.png\n#a,2.png")
    assert read().classes == ("#a", "#b")


def test_two_columns_that_could_name_the_images_are_refused():
    write_images("set")
    rows = label_frame("photo").assign(id=range(12))
    rows.to_csv("set/notes.csv", index=False)
    with pytest.raises(UserError, match=r"--data\.file_column"):
        read()
    assert labels_by_number(read(file_column="photo")) == LABELS

    # The column that matches more of the images does not win.
    rows.replace({"photo": {"3": "33"}}).to_csv("set/notes.csv", index=False)
    with pytest.raises(UserError, match=r"--data\.file_column"):
        read()


def test_row_numbers_never_stand_in_for_names_that_have_a_mistake():
    write_images("set")
    label_frame().replace({"id": {"3": "33"}}).to_csv("set/labels.csv")
    with pytest.raises(UserError, match=r"no label for 3\.png.*33"):
        read()
    label_frame(name="x{}").to_csv("set/labels.csv")
    with pytest.raises(UserError, match="file_column"):
        read()


def test_with_no_header_row_numbers_and_names_cannot_be_told_apart():
    write_images("set")
    label_frame().to_csv("set/labels.csv", header=False)
    with pytest.raises(UserError, match=r"column 1 \(0, 1 .*column 2 \(9, 2 .* could name"):
        read()
    assert labels_by_number(read(file_column=2)) == LABELS


def test_an_id_never_stands_in_for_file_names_that_are_not_found():
    """Label Studio puts a hash before each name, and numbers its annotations."""
    write_images("set", range(1, 13))
    rows = [
        (annotation_id, f"/data/upload/1/0a1b2c3d-{number + 1}.png", LABELS[number])
        for annotation_id, number in enumerate(SHUFFLED, start=1)
    ]
    pd.DataFrame(rows, columns=["annotation_id", "image", "label"]).to_csv("set/export.csv", index=False)
    with pytest.raises(UserError, match=r"annotation_id .* image .*--data\.file_column"):
        read()


def test_accents_and_lost_zeros_still_match():
    write_tree("set", unicodedata.normalize("NFD", "café.png"), "007.png")
    Path("set/labels.csv").write_text("file,label\ncafé.png,a\n7,b\n", encoding="utf-8")
    assert read().train.labels.tolist() == [1, 0]


def test_a_row_for_an_image_in_another_folder_labels_none_here():
    write_images("set/train")
    write_images("set/new")
    label_frame(name="train/{}.png").to_csv("set/labels.csv", index=False)
    assert not read("set/new").train.has_labels


def test_captions_and_unrelated_files_are_not_labels():
    numbers = range(30)
    write_images("set", numbers)
    captions = [{"file_name": f"{number}.png", "text": f"photo {number}"} for number in numbers]
    pd.DataFrame(captions).to_csv("set/metadata.csv", index=False)
    Path("set/classes.txt").write_text("0 cat\n1 dog\n")
    label_frame(numbers=numbers).to_csv("homework.csv", index=False)
    assert not read().train.has_labels


def test_a_label_file_serves_every_command_and_is_remembered(cli, train, stripes):
    files = sorted(stripes.glob("train/*/*"))
    Path("set").mkdir()
    for number, file in enumerate(files):
        Path(f"set/{number}.png").write_bytes(file.read_bytes())
    rows = pd.DataFrame({"id": range(96), "kind": [file.parent.name for file in files], "camera": ["a", "b"] * 48})
    rows.sample(frac=1, random_state=0).reset_index(drop=True).to_csv("set/train.csv")

    assert "--data.label_column" in train("--data.dataset", "set/train.csv", status=2).err
    assert "labels from kind" in train("--data.dataset", "set/train.csv", "--data.label_column", "kind").err
    assert vitpe.evaluate("run", sizes=16, methods="timm").native.loss == read_results("run")["native"]["loss"]
    assert "96 images, 3 classes" in cli("check", "set", "--data.label_column", "kind").out
    assert vitpe.ImageDataModule("set/train.csv", label_column="kind").classes == ["across", "down", "plain"]
    assert vitpe.adapt("run", "set", size=8, steps=1).size == (8, 8)

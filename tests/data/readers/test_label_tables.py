"""Tables of labels as pandas, spreadsheets, Kaggle, Roboflow and Hugging Face write them, wherever they stand."""

import json
import unicodedata
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vitpe
from tests.support.builders import read_checkpoint, read_results, write_tree
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_dataset, read_training_dataset

ORDER = np.random.default_rng(0).permutation(12).tolist()
TRUTH = {number: ("cat", "dog", "fox")[number % 3] for number in range(12)}


def images(folder, numbers=TRUTH):
    write_tree(folder, *(f"{number}.png" for number in numbers))


def frame(file="id", label="label", name="{}", numbers=ORDER):
    return pd.DataFrame({file: [name.format(at) for at in numbers], label: [TRUTH[at % 12] for at in numbers]})


def read(dataset="set", **keys):
    return read_dataset(DataConfig(dataset=str(dataset), **keys))


def labels(splits, split=None):
    split = split or splits.train
    return {int(Path(split.images.name(at)).stem): splits.classes[label] for at, label in enumerate(split.labels)}


@given(
    order=st.permutations(range(12)),
    index=st.booleans(),
    columns=st.permutations(["id", "label", "width"]),
    name=st.sampled_from(["{}", "{}.png", "train/{}.png", "./train/{}.png", "{}.0", "/kaggle/input/train/{}.png"]),
    separator=st.sampled_from(",;\t"),
    numeric=st.booleans(),
    table=st.sampled_from(["train.csv", "train.CSV", "labels.csv", "my list.tsv", "train/answers.txt"]),
    direct=st.booleans(),
)
def test_whatever_pandas_writes_gives_each_image_its_own_label(
    order, index, columns, name, separator, numeric, table, direct
):
    truth = {at: str(at % 3) for at in TRUTH} if numeric else TRUTH
    with TemporaryDirectory() as root:
        images(Path(root, "train"))
        rows = frame(name=name, numbers=order).assign(width=16, label=[truth[at] for at in order])
        rows[list(columns)].to_csv(Path(root, table), sep=separator, index=index)
        splits = read(Path(root, table) if direct else root)
    assert labels(splits) == truth and "files from id, labels from label" in splits.notes[0]


@pytest.mark.parametrize(
    ("rows", "keys"),
    [
        (frame("photo").assign(id=range(12)), {"file_column": "photo"}),
        (frame("photo").assign(id=range(12)).replace({"photo": {"3": "33"}}), None),
        (frame(label="kind").assign(camera=list("ab") * 6), {"label_column": "kind"}),
        (frame(label="class").assign(category=list("ab") * 6), {"label_column": 2}),
    ],
)
def test_where_two_columns_fit_it_stops_and_names_the_key(rows, keys):
    images("set")
    rows.to_csv("set/notes.csv", index=False)
    with pytest.raises(ValueError, match=f"--data.{next(iter(keys or ['file_column']))}"):
        read()
    assert keys is None or labels(read(**keys)) == TRUTH


def test_row_numbers_never_stand_in_for_names_that_have_a_mistake():
    images("set")
    frame().replace({"id": {"3": "33"}}).to_csv("set/labels.csv")
    with pytest.raises(ValueError, match=r"no label for 3\.png.*33"):
        read()
    frame(name="x{}").to_csv("set/labels.csv")
    with pytest.raises(ValueError, match="file_column"):
        read()


def test_with_no_header_row_numbers_and_names_cannot_be_told_apart():
    images("set")
    frame().to_csv("set/labels.csv", header=False)
    with pytest.raises(ValueError, match=r"column 1 \(0, 1 .*column 2 \(9, 2 .* could name"):
        read()
    assert labels(read(file_column=2)) == TRUTH


@pytest.mark.parametrize(("table", "header"), [("train.csv", "label"), ("who.csv", "animal")])
def test_where_a_table_and_the_folders_differ_it_shows_both_and_stops(table, header):
    images("set/train/part0", range(6))
    images("set/train/part1", range(6, 12))
    frame(label=header, name="{}.png").to_csv(f"set/{table}", index=False)
    with pytest.raises(ValueError, match=r"9\.png is 'cat' in the file, and is in the folder 'part1'.*label_file none"):
        read()
    assert labels(read(label_file=f"set/{table}")) == TRUTH
    assert read(label_file="none").classes == ("part0", "part1")


def test_a_table_that_agrees_with_the_folders_leaves_their_names():
    write_tree("set", *(f"train/{name}/{at}.png" for at, name in TRUTH.items()))
    frame(name="{}.png").assign(label=[at % 3 for at in ORDER]).to_csv("set/train.csv", index=False)
    frame("path", "noisy_0", "{}.png").assign(noisy_1=list("ab") * 6).to_csv("set/noisy.csv", index=False)
    assert labels(read()) == TRUTH and len(read().notes) == 2


@pytest.mark.parametrize("test_images", [True, False])
@pytest.mark.parametrize("dataset", ["set", "set/train.csv", "set/train_images"])
def test_a_competitions_test_images_stay_unlabelled(test_images, dataset):
    images("set/train_images")
    if test_images:
        images("set/test_images", range(4))
    frame().to_csv("set/train.csv", index=False)
    frame(numbers=range(4))[["id"]].to_csv("set/test.csv", index=False)
    frame(numbers=range(4)).assign(label="cat").to_csv("set/sample_submission.csv", index=False)
    splits = read_training_dataset(DataConfig(dataset=dataset))
    assert labels(splits) == TRUTH and splits.val is None


def test_one_table_for_two_splits_has_to_tell_their_images_apart():
    images("set/train")
    images("set/val", range(3))
    frame(name="{}.png").to_csv("set/labels.csv", index=False)
    with pytest.raises(ValueError, match="could be"):
        read()
    other = frame(name="val/{}.png", numbers=range(3)).assign(label="fox")
    pd.concat([frame(name="train/{}.png"), other]).to_csv("set/labels.csv", index=False)
    assert labels(read()) == TRUTH and set(labels(read(), read().val).values()) == {"fox"}


@pytest.mark.parametrize("by_column", [True, False])
def test_tables_or_a_column_split_one_folder(by_column):
    images("set/images")
    if by_column:
        frame().assign(split=["train" if at < 9 else "valid" for at in ORDER]).to_csv("set/data.csv", index=False)
    else:
        frame(numbers=range(9)).to_csv("set/train.csv", index=False)
        frame(numbers=range(9, 12)).to_csv("set/valid.csv", index=False)
    splits = read()
    assert labels(splits) | labels(splits, splits.val) == TRUTH and len(splits.val) == 3


@pytest.mark.parametrize("table", ["metadata.csv", "metadata.jsonl", "_classes.csv", "labels.parquet"])
def test_hugging_faces_and_roboflows_tables(table):
    images("set/train")
    rows, path = frame("file_name", name="{}.png"), Path("set/train", table)
    if table == "_classes.csv":
        lines = [
            ", ".join([name, *(str(int(own == each)) for each in ("cat", "dog", "fox"))])
            for name, own in rows.to_numpy()
        ]
        path.write_text("\n".join(["filename, cat, dog, fox", *lines]))
    elif table == "metadata.jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows.to_dict("records")))
    else:
        rows.to_csv(path, index=False) if path.suffix == ".csv" else rows.to_parquet(path)
    assert labels(read()) == labels(read(path)) == TRUTH and not read().multi_label


def test_captions_and_other_peoples_tables_are_no_labels():
    images("set", range(30))
    pd.DataFrame({"file_name": [f"{at}.png" for at in range(30)], "text": [f"photo {at}" for at in range(30)]}).to_csv(
        "set/metadata.csv", index=False
    )
    Path("set/classes.txt").write_text("0 cat\n1 dog\n")
    frame(numbers=range(30)).to_csv("homework.csv", index=False)
    assert not read().train.labelled


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("Image,Facts,\nfile,width,label\n0.png,7,a\n1.png,8,b", ["a", "b"]),
        ('file,label\n0.png,"a\nb"\n1.png,c', ["a\nb", "c"]),
        ("file,width,label\n0.png,7,\n1.png,8,", []),
        ("file,width\n0.png,7.5\n1.png,8", "measurements"),
        ("file,label,label\n0.png,a,a\n1.png,a,b", "could be the label"),
    ],
)
def test_another_column_is_never_taken_for_the_labels(text, outcome):
    images("set", range(2))
    Path("set/labels.csv").write_text(text)
    if isinstance(outcome, list):
        assert list(read().classes) == outcome
    else:
        with pytest.raises(ValueError, match=outcome):
            read()


@pytest.mark.parametrize(
    "cells",
    [("cat", "Cat"), ("cat", "NA"), ("1", "-1"), ("a", "a|b"), ("1", "01"), ("7", "7.0"), ("a", "a;b"), ("a", "nan")],
)
def test_a_label_that_may_be_no_class_stops_until_it_is_to_be_taken_as_written(cells):
    images("set", range(2))
    frame(numbers=range(2)).assign(label=cells).to_csv("set/labels.csv", index=False)
    with pytest.raises(ValueError, match="labels_as_written"):
        read()
    assert labels(read(labels_as_written=True)) == dict(enumerate(cells))


@pytest.mark.parametrize(
    "cells", [("001", "002", "010", "1E3"), ("001", "002", "010", "100"), ("1.0", "1.5", "2.0", "2.5")]
)
def test_labels_that_look_like_numbers_keep_their_spelling(cells):
    images("set", range(4))
    frame(numbers=range(4)).assign(label=cells).to_csv("set/labels.csv", index=False)
    assert read().classes == cells and labels(read()) == dict(enumerate(cells))


def test_a_pair_of_numbers_in_brackets_may_be_a_range_or_two_labels():
    cells = ("[0, 10]", "[10, 20]", "[20, 30]")
    images("set", range(3))
    frame(numbers=range(3)).assign(label=cells).to_csv("set/labels.csv", index=False)
    with pytest.raises(ValueError, match=r"\[20, 30] could be one class.*20 and 30.*multi_label"):
        read()
    assert read(multi_label=False).classes == cells
    assert read(multi_label=True).classes == ("0", "10", "20", "30")


def test_an_id_never_stands_in_for_file_names_that_are_not_found():
    """Label Studio puts a hash before each name, and numbers its annotations."""
    images("set", range(1, 13))
    rows = [(number, f"/data/upload/1/0a1b2c3d-{at + 1}.png", TRUTH[at]) for number, at in enumerate(ORDER, start=1)]
    pd.DataFrame(rows, columns=["annotation_id", "image", "label"]).to_csv("set/export.csv", index=False)
    with pytest.raises(ValueError, match=r"annotation_id .* image .*--data\.file_column"):
        read()


def test_a_blank_finding_is_a_no_and_a_doubtful_one_stops():
    images("set", range(3))
    write("set/train.csv", "path,edema,mass\n0.png,1.0,\n1.png,0.0,1.0\n2.png,,0.0")
    assert read().train.labels.tolist() == [[1, 0], [0, 1], [0, 0]]
    write("set/train.csv", "path,edema,mass\n0.png,1.0,\n1.png,-1.0,1.0\n2.png,,")
    with pytest.raises(ValueError, match=r"edema has -1\.0"):
        read()


def test_two_columns_that_are_headed_as_labels_must_agree():
    images("set")
    frame().assign(category=list("ab") * 6).to_csv("set/labels.csv", index=False)
    with pytest.raises(ValueError, match=r"label \(cat, fox.*category \(a, b\)"):
        read()


def test_accents_and_lost_zeros_still_match():
    write_tree("set", unicodedata.normalize("NFD", "café.png"), "007.png")
    Path("set/labels.csv").write_text("file,label\ncafé.png,a\n7,b\n", encoding="utf-8")
    assert read().train.labels.tolist() == [1, 0]


@pytest.mark.parametrize("layout", ["seg_{0}/seg_{0}", "archive/{}", "archive/data/{}"])
def test_wrapper_folders_are_seen_through(layout):
    write_tree(
        "set", *(f"{layout.format(split)}/{name}/{at}.png" for split in ("train", "test") for at, name in TRUTH.items())
    )
    assert labels(read()) == labels(read(), read().val) == TRUTH


def test_a_table_serves_every_command_and_is_remembered(cli, train, stripes):
    files = sorted(stripes.glob("train/*/*"))
    Path("set").mkdir()
    for at, file in enumerate(files):
        Path(f"set/{at}.png").write_bytes(file.read_bytes())
    rows = pd.DataFrame({"id": range(96), "kind": [file.parent.name for file in files], "camera": ["a", "b"] * 48})
    rows.sample(frac=1, random_state=0).reset_index(drop=True).to_csv("set/train.csv")
    assert "--data.label_column" in train("--data.dataset", "set/train.csv", status=2).err
    assert "labels from kind" in train("--data.dataset", "set/train.csv", "--data.label_column", "kind").err
    assert vitpe.evaluate("run", sizes=16, methods="timm").native.loss == read_results("run")["native"]["loss"]
    assert "96 images, 3 classes" in cli("check", "set", "--data.label_column", "kind").out
    assert vitpe.ImageDataModule("set/train.csv", label_column="kind").classes == ["across", "down", "plain"]
    assert vitpe.adapt("run", "set", size=8, steps=1).size == (8, 8)


def write(path, text):
    Path(path).write_text(text)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (("[1, 0, 0]", "[0, 1, 0]", "[0.0, 0.0, 1.0]"), [0, 1, 2]),
        (("[1 0 1]", "[0. 1. 0.]", "[0 0 0]"), [[1, 0, 1], [0, 1, 0], [0, 0, 0]]),
        (("['a' 'b c']", "['b c']", "[]"), [[1, 1], [0, 1], [0, 0]]),
        (("[0 1]", "[1]", "[2]"), [[1, 1, 0], [0, 1, 0], [0, 0, 1]]),
    ],
)
def test_vectors_are_read_by_place_and_lists_by_item(cells, expected):
    images("set", range(3))
    frame(numbers=range(3)).assign(label=cells).to_csv("set/labels.csv", index=False)
    assert read().train.labels.tolist() == expected


@pytest.mark.parametrize("classes", [("O", "X", "Z"), ("index", "middle", "thumb"), ("can", "target", "tin"), "012"])
def test_a_one_hot_class_may_have_any_name(classes):
    images("set/train")
    rows = [f"{at}.png,{','.join(str(int(at % 3 == own)) for own in range(3))}" for at in TRUTH]
    write("set/train/_classes.csv", "\n".join([",".join(["filename", *classes]), *rows]))
    keys = {}
    if "target" in classes:
        with pytest.raises(ValueError, match="label_column"):
            read()
        keys = {"label_column": list(classes)}
    assert labels(read(**keys)) == {at: classes[at % 3] for at in TRUTH}


@pytest.mark.parametrize("keys", [{}, {"label_column": "label"}])
@pytest.mark.parametrize("table", ["test.csv", "predictions.csv", "mine.csv"])
def test_test_images_get_no_labels_from_another_column_or_from_guesses(table, keys):
    images("set/train")
    images("set/test", range(20, 26))
    frame().assign(sex=[0, 1] * 6).to_csv("set/train.csv", index=False)
    rows = frame(numbers=range(20, 26)).assign(sex=[0, 1] * 3)
    (rows.drop(columns="label") if table == "test.csv" else rows).to_csv(f"set/{table}", index=False)
    assert labels(read(**keys)) == TRUTH and not read(**keys).val.labelled


def test_a_row_for_another_folders_image_labels_none_here():
    images("set/train")
    images("set/new")
    frame(name="train/{}.png").to_csv("set/labels.csv", index=False)
    assert not read("set/new").train.labelled


@pytest.mark.parametrize(
    ("table", "text"),
    [
        ("metadata.csv", "file_name,photographer\n" + "".join(f"{at}.png,p{at % 2}\n" for at in TRUTH)),
        ("metadata.csv", "file_name,width,height\n" + "".join(f"{at}.png,{at % 2},7\n" for at in TRUTH)),
        ("train.txt", "".join(f"{name}/{at} {100 + at}\n" for at, name in TRUTH.items())),
        ("labels.txt", "0 dog\n1 fox\n2 cat\n3 cat"),
    ],
)
def test_class_folders_stand_against_tables_of_other_things(table, text):
    write_tree("set", *(f"train/{name}/{at}.png" for at, name in TRUTH.items()))
    write(f"set/{table}", text)
    assert labels(read()) == TRUTH


def test_numbers_mean_in_validation_what_they_mean_in_training():
    write_tree("set", *(f"train/{name}/{at}.png" for at, name in TRUTH.items()))
    images("set/val")
    for split in ("train", "val"):
        frame().assign(label=[2 - at % 3 for at in ORDER]).to_csv(f"set/{split}.csv", index=False)
    assert labels(read(), read().val) == TRUTH


def test_no_file_of_labels_is_passed_over_in_silence():
    write_tree("set", *(f"part{at % 2}/{at}.png" for at in TRUTH))
    write("set/labels.xlsx", "")
    with pytest.raises(ValueError, match="save it as CSV"):
        read()
    Path("set/labels.xlsx").unlink()
    frame(name="x{}").to_csv("other.csv", index=False)
    with pytest.raises(ValueError, match="took no labels from it"):
        read(label_file="other.csv")
    frame(name="{}.png").to_parquet("set/answers.parquet")
    assert labels(read(label_file="set/answers.parquet")) == TRUTH
    with pytest.raises(ValueError, match="different labels"):
        read()


def test_rs_tables_and_labels_that_look_like_comments():
    images("set", range(3))
    write("set/labels.txt", '"file" "label"\n"1" "0.png" "a b"\n"2" "1.png" "c"\n"3" "2.png" "NA"')
    assert read(labels_as_written=True).classes == ("NA", "a b", "c")
    write("set/labels.txt", "label,file\n#a,0.png\n#b,1.png\n#a,2.png")
    assert read().classes == ("#a", "#b")


def test_a_run_of_format_1_goes_on_without_the_split_column(train, cli):
    images("set")
    frame().assign(split=["train", "test"] * 6).to_csv("set/labels.csv", index=False)
    train("--data.dataset", "set", "--data.split_column", "false")
    content, first = read_checkpoint("run/last.ckpt"), read_results("run")["native"]
    del content["vitpe"]["recipe"]["data"]["split_column"]
    torch.save(content, "run/last.ckpt")
    write("run/config.yaml", Path("run/config.yaml").read_text().replace("  split_column: false\n", ""))
    cli("train", "--resume", "run")
    assert vitpe.evaluate("run", sizes=16, methods="timm").native.loss == first["loss"]


@pytest.mark.parametrize("header", ["label", "species"])
def test_a_file_of_the_usual_name_does_not_outrank_another_that_contradicts_it(header):
    def table(name, column, cells):
        write(f"set/{name}.csv", "\n".join([f"file,{column}", *(f"{n}.png,{cell}" for n, cell in enumerate(cells))]))

    images("set", range(6))
    table("labels", "label", "aaabbb")
    table("cameras", "camera", "xyxyxy")
    table("checked", header, "aaab")
    assert read().classes == ("a", "b")
    table("corrected", header, "baabbb")
    with pytest.raises(ValueError, match=r"corrected\.csv could hold the labels.*--data\.label_file"):
        read()

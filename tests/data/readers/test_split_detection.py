"""A split or a group that a label file states is followed, however the labels themselves are given."""

import re
import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import yaml

import vitpe
from tests.data.readers.helpers import label_frame, read, write_images
from tests.support.builders import read_checkpoint, read_results, write_tree
from tests.support.mishaps import killed_at
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits
from vitpe.errors import UserError

NUMBERS = range(24)
VAL_NUMBERS = set(range(18, 24))
LAYOUTS = ["flat", "class folders", "class folders in train", "class folders and no labels", "parquet"]


def write_dataset(layout, **columns):
    labels = [("cat", "dog")[number % 2] for number in NUMBERS]
    folders = [""] * len(labels) if layout in ("flat", "parquet") else labels
    top = "train" if layout == "class folders in train" else ""
    paths = [str(Path(top, folder, f"{number}.png")) for number, folder in zip(NUMBERS, folders, strict=True)]
    write_tree("set", *paths)
    rows = pd.DataFrame({"file": paths, "label": labels, **columns})
    if layout == "parquet":
        rows["file"] = [Path("set", path).read_bytes() for path in paths]
        datasets.Dataset.from_pandas(rows).to_parquet("set.parquet")
        return "set.parquet"
    if "no labels" in layout:
        rows = rows.drop(columns="label")
    rows.to_csv("set/labels.csv", index=False)
    return "set"


def numbers(split):
    """Return the numbers of a split's images, whose names end in "7.png" or, in a parquet file, in "row 7"."""
    names = [split.images.name(index).removesuffix(".png") for index in range(len(split))]
    return {int(re.search(r"\d+$", name)[0]) for name in names}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("header", "train_cell", "val_cell"),
    [
        ("split", "train", "test"),
        ("Usage", "Training", "Validation"),
        ("is_valid", False, True),
        ("is_test", 0, 1),
        ("Is Train", 1.0, 0.0),
        ("is_valid", "no", "yes"),
        ("is_training_image", 1, 0),
        ("test", 0, 1),
        ("split", "trainval", "test"),
        ("split", "", "test"),
    ],
)
def test_a_stated_split_is_followed(layout, header, train_cell, val_cell):
    cells = [val_cell if number in VAL_NUMBERS else train_cell for number in NUMBERS]
    splits = read(write_dataset(layout, **{header: cells}))
    assert numbers(splits.val) == VAL_NUMBERS
    assert numbers(splits.train) == set(NUMBERS) - VAL_NUMBERS
    assert splits.classes == ("cat", "dog")


def test_the_split_is_followed_when_the_labels_are_taken_from_the_folders():
    write_dataset("class folders", split=["test" if number in VAL_NUMBERS else "train" for number in NUMBERS])
    assert numbers(read(label_file="none").val) == VAL_NUMBERS
    assert read(split_column=False).val is None


@pytest.mark.parametrize("layout", ["flat", "class folders"])
@pytest.mark.parametrize("lists", [("train", "test"), ("test_list",)])
def test_lists_of_names_state_a_split(layout, lists):
    write_dataset(layout)
    rows = pd.read_csv("set/labels.csv")
    for name in lists:
        is_val = rows.index.isin(VAL_NUMBERS)
        files = rows.file[~is_val] if name == "train" else rows.file[is_val]
        Path(f"set/{name}.txt").write_text("\n".join(files))
    assert numbers(read().val) == VAL_NUMBERS
    assert numbers(read().train) == set(NUMBERS) - VAL_NUMBERS


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fold_column_requires_val_fold(layout):
    dataset = write_dataset(layout, fold=[number // 6 for number in NUMBERS])
    with pytest.raises(UserError, match=r"0, 1, 2, 3.*--data\.val_fold 0"):
        read(dataset)
    assert numbers(read(dataset, val_fold=3).val) == VAL_NUMBERS
    assert len(read(dataset, split_column=False).train) == 24


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("header", "settings"), [("patient_id", {}), ("Subject", {}), ("slide", {"group_column": "slide"})]
)
def test_a_group_stays_on_one_side_of_a_holdout(layout, header, settings):
    dataset = write_dataset(layout, **{header: [f"p{number // 3}" for number in NUMBERS]})
    for seed in range(4):
        splits = choose_splits(read(dataset, **settings), DataConfig(holdout=0.25, seed=seed), need_both=True)
        val_groups = {number // 3 for number in numbers(splits.val)}
        train_groups = {number // 3 for number in numbers(splits.train)}
        assert not val_groups & train_groups
        assert 1 <= len(val_groups) <= 3
        assert set(splits.val.labels) == {0, 1}


def test_ambiguous_or_missing_group_columns_are_refused():
    write_dataset("flat", patient=[number // 3 for number in NUMBERS], group=[number // 12 for number in NUMBERS])
    with pytest.raises(UserError, match=r"patient, group.*group_column"):
        read()
    with pytest.raises(UserError, match="no such column"):
        read(group_column="case")
    assert read(group_column="none").train.groups is None


@pytest.mark.parametrize("name", ["val_predictions", "eval_results", "test_errors"])
def test_a_file_about_a_split_does_not_state_one(name):
    write_dataset("class folders")
    pd.read_csv("set/labels.csv")[:22][["file"]].to_csv(f"set/{name}.csv", index=False)
    assert len(read().train) == 24
    assert read().val is None


def test_folds_and_groups_may_be_in_a_second_file():
    write_dataset("flat")
    rows = pd.read_csv("set/labels.csv")
    rows.assign(kfold=rows.index // 6 - 1).to_csv("set/labels_folds.csv", index=False)
    rows[["file"]].assign(patient_id=rows.index % 6).to_csv("set/patients.csv", index=False)
    splits = read(val_fold=2)
    assert numbers(splits.val) == VAL_NUMBERS
    assert numbers(splits.train) == set(range(6, 18))
    assert "puts 6 images of 'fold 2' in a group" in splits.notes[-1]


def test_val_fold_is_required_only_without_a_validation_split():
    write_dataset("class folders in train", fold=[number // 6 for number in NUMBERS])
    write_tree("set/val", "cat/100.png", "dog/101.png")
    assert numbers(read().val) == {100, 101}
    assert numbers(read(val_fold=3).val) == VAL_NUMBERS
    Path("set/labels.csv").unlink()
    with pytest.raises(UserError, match="no column called fold"):
        read(val_fold=3)


def test_a_split_of_numbers_is_not_guessed():
    write_dataset("flat", partition=[number // 8 for number in NUMBERS])
    with pytest.raises(UserError, match=r"partition \(0, 1 .*split_column false"):
        read()


@pytest.mark.parametrize("word", ["group", "fold", "train"])
def test_a_class_may_have_the_name_of_a_split_or_group_column(word):
    classes = ("hole", "stain", word)
    one_hot = {name: [int(number % 3 == index) for number in NUMBERS] for index, name in enumerate(classes)}
    write_dataset("flat", **one_hot)
    pd.read_csv("set/labels.csv").drop(columns="label").to_csv("set/labels.csv", index=False)
    assert set(read().classes) == set(classes)
    assert len(read().train) == 24


def test_a_column_called_group_may_be_the_labels():
    write_dataset("flat", Sex=["f", "m", "m"] * 8)
    pd.read_csv("set/labels.csv").rename(columns={"label": "Group"}).to_csv("set/labels.csv", index=False)
    with pytest.raises(UserError, match=r"Group .* Sex .* could be the label"):
        read()


def test_a_lone_column_of_subjects_holds_the_classes():
    write_dataset("flat")
    pd.read_csv("set/labels.csv").rename(columns={"label": "subject"}).to_csv("set/labels.csv", index=False)
    assert read().classes == ("cat", "dog")
    assert read().train.groups is None


def downgrade_to_format_1(run):
    """Remove the settings that format 1 lacked. Its `split_column` was true, even where it followed no column."""
    checkpoint = read_checkpoint(f"{run}/last.ckpt")
    config = yaml.safe_load(Path(run, "config.yaml").read_text())
    for data in (checkpoint["vitpe"]["recipe"]["data"], config["data"]):
        data["split_column"] = True
        for key in ("group_column", "val_fold", "labels_as_written"):
            del data[key]
    torch.save(checkpoint, f"{run}/last.ckpt")
    Path(run, "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize("column", ["is_valid", "fold"])
def test_a_run_of_format_1_that_ignored_the_split_still_resumes(cli, train, column):
    write_dataset("flat", **{column: [int(number in VAL_NUMBERS) for number in NUMBERS]})
    train("--data.dataset", "set", "--data.split_column", "false")
    downgrade_to_format_1("run")
    cli("train", "--resume", "run")


def test_a_run_of_format_1_resumes_without_the_split_column_setting(train, cli):
    write_images("set")
    label_frame().assign(split=["train", "test"] * 6).to_csv("set/labels.csv", index=False)
    train("--data.dataset", "set", "--data.split_column", "false")
    loss = read_results("run")["native"]["loss"]

    checkpoint = read_checkpoint("run/last.ckpt")
    del checkpoint["vitpe"]["recipe"]["data"]["split_column"]
    torch.save(checkpoint, "run/last.ckpt")
    config_file = Path("run/config.yaml")
    config_file.write_text(config_file.read_text().replace("  split_column: false\n", ""))

    cli("train", "--resume", "run")
    assert vitpe.evaluate("run", sizes=16, methods="timm").native.loss == loss


def test_a_stored_holdout_that_divided_the_patients_gives_no_score(cli, train):
    write_dataset("flat", patient=[number // 6 for number in NUMBERS])
    train("--data.dataset", "set", "--data.group_column", "none")
    downgrade_to_format_1("run")
    with pytest.raises(UserError, match="share a group with a training image"):
        vitpe.evaluate("run", sizes=16, methods="timm")
    cli("train", "--resume", "run")


def test_a_run_of_format_1_whose_validation_is_all_copies_goes_on_to_its_end(cli, train, stripes):
    shutil.copytree(stripes / "train", "set/train")
    shutil.copytree(stripes / "train", "set/val")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vitpe.data.datamodule.without_leaks", lambda split, leaks: (split, []))
        with killed_at(20):
            train("--data.dataset", "set", "--trainer.max_epochs", 3)
    assert "The run has ended" in cli.refusal("train", "--resume", "run")
    assert read_checkpoint("run/last.ckpt")["global_step"] == 18


def test_a_patient_that_a_stated_split_divides_is_not_scored(train, trained):
    patients = [0 if number in (0, 18, 19) else number for number in NUMBERS]
    write_dataset("flat", patient=patients, is_valid=[number in VAL_NUMBERS for number in NUMBERS])
    assert "Not scored: the 2 of the 6 images" in train("--data.dataset", "set").err

    def num_scored(model, **settings):
        return vitpe.evaluate(model, {"dataset": "set", **settings}, sizes=16, methods="timm", knn=False).native.n

    other_model = vitpe.load(trained)
    other_model.classes = ("cat", "dog", "fox")
    assert num_scored("run") == 4
    assert num_scored("run", group_column="none") == 6
    assert num_scored(other_model) == 6

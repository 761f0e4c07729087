"""A split or a group that a label file states is followed, however the labels themselves are given."""

import shutil
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
import yaml

import vitpe
from tests.support.builders import read_checkpoint, write_tree
from tests.support.mishaps import killed_at
from vitpe.data.config import DataConfig
from vitpe.data.holdout import choose_splits
from vitpe.data.readers.dataset import read_dataset

NUMBERS = range(24)
HELD = set(range(18, 24))
LAYOUTS = ["flat", "class folders", "class folders in train", "class folders and no labels", "parquet"]


def write_set(layout, **columns):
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
    rows.drop(columns=["label"] if "no labels" in layout else []).to_csv("set/labels.csv", index=False)
    return "set"


def read(dataset="set", **keys):
    return read_dataset(DataConfig(dataset=dataset, **keys))


def numbers(split):
    names = (split.images.name(index) for index in range(len(split)))
    return {int(Path(name).stem if name.endswith(".png") else name.rpartition(" ")[2]) for name in names}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("header", "trained", "held"),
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
def test_a_stated_split_is_followed(layout, header, trained, held):
    splits = read(write_set(layout, **{header: [held if number in HELD else trained for number in NUMBERS]}))
    assert numbers(splits.val) == HELD and numbers(splits.train) == set(NUMBERS) - HELD
    assert splits.classes == ("cat", "dog")


def test_the_split_is_followed_when_the_labels_are_taken_from_the_folders():
    write_set("class folders", split=["test" if number in HELD else "train" for number in NUMBERS])
    assert numbers(read(label_file="none").val) == HELD
    assert read(split_column=False).val is None


@pytest.mark.parametrize("layout", ["flat", "class folders"])
@pytest.mark.parametrize("lists", [("train", "test"), ("test_list",)])
def test_lists_of_names_state_a_split(layout, lists):
    write_set(layout)
    rows = pd.read_csv("set/labels.csv")
    for name in lists:
        Path(f"set/{name}.txt").write_text("\n".join(rows.file[rows.index.isin(HELD) == (name != "train")]))
    assert numbers(read().val) == HELD and numbers(read().train) == set(NUMBERS) - HELD


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_fold_column_asks_which_fold(layout):
    dataset = write_set(layout, fold=[number // 6 for number in NUMBERS])
    with pytest.raises(ValueError, match=r"0, 1, 2, 3.*--data\.val_fold 0"):
        read(dataset)
    assert numbers(read(dataset, val_fold=3).val) == HELD
    assert len(read(dataset, split_column=False).train) == 24


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("header", "keys"), [("patient_id", {}), ("Subject", {}), ("slide", {"group_column": "slide"})]
)
def test_a_group_stays_on_one_side_of_a_holdout(layout, header, keys):
    dataset = write_set(layout, **{header: [f"p{number // 3}" for number in NUMBERS]})
    for seed in range(4):
        splits = choose_splits(read(dataset, **keys), DataConfig(holdout=0.25, seed=seed), need_both=True)
        held, trained = ({number // 3 for number in numbers(split)} for split in (splits.val, splits.train))
        assert not held & trained and 1 <= len(held) <= 3 and set(splits.val.labels) == {0, 1}


def test_groups_that_cannot_be_settled_name_the_key():
    write_set("flat", patient=[number // 3 for number in NUMBERS], group=[number // 12 for number in NUMBERS])
    with pytest.raises(ValueError, match=r"patient, group.*group_column"):
        read()
    with pytest.raises(ValueError, match="no such column"):
        read(group_column="case")
    assert read(group_column="none").train.groups is None


@pytest.mark.parametrize("name", ["val_predictions", "eval_results", "test_errors"])
def test_a_file_about_a_split_does_not_state_one(name):
    write_set("class folders")
    pd.read_csv("set/labels.csv")[:22][["file"]].to_csv(f"set/{name}.csv", index=False)
    assert len(read().train) == 24 and read().val is None


def test_folds_and_groups_may_stand_in_a_second_file():
    write_set("flat")
    rows = pd.read_csv("set/labels.csv")
    rows.assign(kfold=rows.index // 6 - 1).to_csv("set/labels_folds.csv", index=False)
    rows[["file"]].assign(patient_id=rows.index % 6).to_csv("set/patients.csv", index=False)
    splits = read(val_fold=2)
    assert numbers(splits.val) == HELD and numbers(splits.train) == set(range(6, 18))
    assert "puts 6 images of 'fold 2' in a group" in splits.notes[-1]


def test_folds_are_asked_for_only_where_they_matter():
    write_set("class folders in train", fold=[number // 6 for number in NUMBERS])
    write_tree("set/val", "cat/100.png", "dog/101.png")
    assert numbers(read().val) == {100, 101} and numbers(read(val_fold=3).val) == HELD
    Path("set/labels.csv").unlink()
    with pytest.raises(ValueError, match="no column called fold"):
        read(val_fold=3)


def test_a_split_of_numbers_is_not_guessed():
    write_set("flat", partition=[number // 8 for number in NUMBERS])
    with pytest.raises(ValueError, match=r"partition \(0, 1 .*split_column false"):
        read()


@pytest.mark.parametrize("word", ["group", "fold", "train"])
def test_a_class_may_be_called_as_a_split_or_a_group_is(word):
    classes = ("hole", "stain", word)
    write_set("flat", **{name: [int(number % 3 == place) for number in NUMBERS] for place, name in enumerate(classes)})
    pd.read_csv("set/labels.csv").drop(columns="label").to_csv("set/labels.csv", index=False)
    assert set(read().classes) == set(classes) and len(read().train) == 24


def test_a_column_called_group_may_be_the_labels():
    write_set("flat", Sex=["f", "m", "m"] * 8)
    pd.read_csv("set/labels.csv").rename(columns={"label": "Group"}).to_csv("set/labels.csv", index=False)
    with pytest.raises(ValueError, match=r"Group .* Sex .* could be the label"):
        read()


def test_a_lone_column_of_subjects_holds_the_classes():
    write_set("flat")
    pd.read_csv("set/labels.csv").rename(columns={"label": "subject"}).to_csv("set/labels.csv", index=False)
    assert read().classes == ("cat", "dog") and read().train.groups is None


def as_format_1(run):
    """Take out the keys that format 1 lacked. Its `split_column` was true, even where it followed no column."""
    checkpoint = read_checkpoint(f"{run}/last.ckpt")
    config = yaml.safe_load(Path(run, "config.yaml").read_text())
    for data in (checkpoint["vitpe"]["recipe"]["data"], config["data"]):
        data["split_column"] = True
        for key in ("group_column", "val_fold", "labels_as_written"):
            del data[key]
    torch.save(checkpoint, f"{run}/last.ckpt")
    Path(run, "config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize("column", ["is_valid", "fold"])
def test_a_run_of_format_1_that_passed_over_the_split_still_resumes(cli, train, column):
    write_set("flat", **{column: [int(number in HELD) for number in NUMBERS]})
    train("--data.dataset", "set", "--data.split_column", "false")
    as_format_1("run")
    cli("train", "--resume", "run")


def test_a_stored_holdout_that_parted_the_patients_gives_no_score(cli, train):
    write_set("flat", patient=[number // 6 for number in NUMBERS])
    train("--data.dataset", "set", "--data.group_column", "none")
    as_format_1("run")
    with pytest.raises(ValueError, match="share a group with a training image"):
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


def test_a_patient_that_a_stated_split_parts_is_not_scored(train, trained):
    patients = [0 if number in (0, 18, 19) else number for number in NUMBERS]
    write_set("flat", patient=patients, is_valid=[number in HELD for number in NUMBERS])
    assert "Not scored: the 2 of the 6 images" in train("--data.dataset", "set").err

    def scored(model, **keys):
        return vitpe.evaluate(model, {"dataset": "set", **keys}, sizes=16, methods="timm", knn=False).native.n

    stranger = vitpe.load(trained)
    stranger.classes = ("cat", "dog", "fox")
    assert (scored("run"), scored("run", group_column="none"), scored(stranger)) == (4, 6, 6)

"""The seeded holdout, and the record by which a model keeps it whatever happens to the images' names."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

import vitpe
from tests.support.builders import create_tiny, noise, own_trainer, read_checkpoint, read_csv, read_results, weights
from tests.support.mishaps import contents, killed_at
from vitpe.data.holdout import draw_holdout, find_clusters
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray

QUICK_EVAL = ("--sizes", 16, "--methods", "timm")
QUICK_FINETUNE = ("--trainer.max_steps", 1, "--sweep.sizes", "[16]")
WITH_HOLDOUT = ("--data.dataset", "set", "--data.holdout", 0.25)


@pytest.fixture
def one_split(stripes):
    return Path(shutil.copytree(stripes / "train", "set"))


def scored_files(folder):
    """The content of each file that a job scored."""
    return sorted(Path(row["file"]).read_bytes() for row in read_csv(Path(folder, "predictions.csv")))


def rename_everything(folder, new_name="set"):
    for number, path in enumerate(sorted(folder.glob("*/*.png"), reverse=True)):
        path.rename(path.with_name(f"photo {number:03}.png"))
    (folder / "plain").rename(folder / "Plain")
    folder.rename(new_name)


def leak_notes(folder):
    return " ".join(note for note in read_results(folder)["notes"] if "Not scored" in note)


@given(
    rows=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(0, 30)), min_size=1, max_size=60),
    fraction=st.floats(0.05, 0.9),
    seed=st.integers(0, 9),
)
def test_no_picture_and_no_group_is_on_both_sides_and_no_class_leaves_training(rows, fraction, seed):
    labels, pictures, groups = np.array(rows).T
    split = Split("set", ImageArray(noise(41, 2)[pictures]), labels, groups.astype(np.uint64))
    in_val = draw_holdout(split, fraction, seed, find_clusters(split))
    assert not set(pictures[in_val]) & set(pictures[~in_val])
    assert set(groups[in_val]) & set(groups[~in_val]) <= {0}
    assert set(labels[~in_val]) == set(labels)


def test_groups_are_held_out_in_about_the_requested_fraction():
    patients = np.arange(2000) // 5
    split = Split("set", ImageArray(noise(2000, 2)), patients % 4, (patients + 1).astype(np.uint64))
    in_val = draw_holdout(split, 0.1, seed=0, clusters=find_clusters(split))
    assert Counter(split.labels[in_val]) == dict.fromkeys(range(4), 50)


@pytest.mark.parametrize(
    ("location", "limits"),
    [("set", ("--data.limit_val", 9, "--data.limit_train", 30)), pytest.param("moved", (), marks=pytest.mark.slow)],
)
def test_every_later_job_keeps_the_holdout(cli, train, one_split, location, limits):
    train(*WITH_HOLDOUT, *limits)
    holdout = scored_files("run")
    loss = read_results("run")["native"]["loss"]
    cli("export", "run", "--out", "exported")
    cli("export", "run", "--format", "transformers", "--out", "shared")
    rename_everything(one_split, location)

    for source in ("run", "exported", "shared"):
        cli("eval", source, *QUICK_EVAL, "--data.dataset", location, "--out", f"scored_{source}")
        assert read_results(f"scored_{source}")["native"]["loss"] == pytest.approx(loss)
        cli("finetune", source, *QUICK_FINETUNE, "--data.dataset", location, "--out", f"tuned_{source}")
        for out in (f"scored_{source}", f"tuned_{source}"):
            assert scored_files(out) == holdout
            assert not leak_notes(out)
    exported_record = json.loads(Path("exported/config.json").read_text())["vitpe"]["images"]
    assert "trained" not in json.dumps(exported_record)


def test_a_new_class_is_held_out_too(cli, train, one_split, stripes):
    train(*WITH_HOLDOUT)
    holdout = scored_files("run")
    shutil.copytree(stripes / "val/down", one_split / "more")
    cli("finetune", "run", *QUICK_FINETUNE, "--out", "tuned")
    assert set(holdout) < set(scored_files("tuned"))
    assert len(scored_files("tuned")) == len(holdout) + 5


def test_scoring_images_that_were_learned_leaves_them_out_and_gives_their_count(cli, train, one_split, stripes):
    train(*WITH_HOLDOUT)
    cli("eval", "run", *QUICK_EVAL, "--data.holdout", 0, "--out", "all")
    assert "72 of the 96 images" in leak_notes("all")
    assert scored_files("all") == scored_files("run")
    assert "--data.holdout 0.25 --data.seed 0" in cli.refusal("eval", "run", *QUICK_EVAL, "--data.seed", 1)

    cli("finetune", "run", *QUICK_FINETUNE, "--data.dataset", stripes / "val", "--out", "tuned")
    cli("eval", "tuned", *QUICK_EVAL, "--data.dataset", "set", "--out", "inherited")
    assert "72 of the 96 images" in leak_notes("inherited")


def test_images_that_adapt_learned_from_are_recorded(cli, trained, stripes):
    # Two small batches leave some of the images unread, and so to be scored.
    flags = ["--steps", 2, "--data.batch_size", 4, "--data.dataset", stripes / "val"]
    cli("adapt", trained, "--size", 8, *flags, "--out", "small")
    cli("eval", "small", "--sizes", 8, "--methods", "timm", "--out", "report")
    assert "of the 60 images of 'val'" in leak_notes("report")


def test_a_datamodule_keeps_the_holdout_of_the_model_that_it_follows(one_split):
    def val_files(data):
        val = data.splits.val
        return sorted(val.images.read(index) for index in range(len(val)))

    data = vitpe.ImageDataModule("set", batch_size=32)
    trainer = own_trainer()
    trainer.fit(vitpe.Classifier(create_tiny()), data)
    trainer.save_checkpoint("model.ckpt")
    holdout = val_files(data)

    rename_everything(one_split)
    renamed = vitpe.ImageDataModule("set")
    assert val_files(renamed) != holdout
    renamed.follow(vitpe.load("model.ckpt"))
    assert val_files(renamed) == holdout


def test_a_run_with_no_record_keeps_its_holdout_when_a_class_is_respelt(cli, train, one_split):
    train(*WITH_HOLDOUT)
    holdout = scored_files("run")
    checkpoint = read_checkpoint("run/last.ckpt")
    del checkpoint["vitpe"]["images"]
    torch.save(checkpoint, "run/last.ckpt")
    (one_split / "plain").rename(one_split / "Plain")

    cli("eval", "run", *QUICK_EVAL, "--out", "report")
    assert scored_files("report") == holdout
    shutil.copytree("set", "copy")
    cli("eval", "run", *QUICK_EVAL, "--data.dataset", "copy", "--out", "moved")
    assert scored_files("moved") == holdout
    assert "add --data.holdout 0 to" in " ".join(read_results("moved")["notes"])
    cli("eval", "run", *QUICK_EVAL, "--data.holdout", 0, "--out", "all")
    assert scored_files("all") == holdout


@pytest.mark.parametrize(
    ("change_data", "expected"),
    [
        (lambda: Image.fromarray(noise(1)[0]).save("set/train/down/3.png"), "1 new, such as"),
        (lambda: shutil.rmtree("set/val/down"), "20 of its 60 images gone"),
        (lambda: shutil.move("set/val/down/0.png", "set/val/plain/x.png"), "labels of the run's validation"),
        (lambda: shutil.move("set/train/down/0.png", "set/train/plain/x.png"), "labels"),
    ],
)
def test_a_resume_notices_changed_data(cli, trained, stripes, change_data, expected):
    shutil.copytree(trained, "run")
    shutil.copytree(stripes, "set")
    change_data()
    before = contents("run")
    message = cli.refusal("train", "--resume", "run", "--data.dataset", "set")
    assert expected in message
    assert "cannot be resumed unchanged" in message
    assert contents("run") == before


def test_a_run_resumes_exactly_on_data_that_was_moved_and_renamed(cli, train, one_split):
    flags = (*WITH_HOLDOUT, "--trainer.max_epochs", 3)
    train(*flags, out="uninterrupted")
    with killed_at(20):
        train(*flags)
    assert read_checkpoint("run/last.ckpt")["global_step"] == 5

    rename_everything(one_split, "moved")
    assert "If it has moved, add --data.dataset" in cli.refusal("train", "--resume", "run")
    cli("train", "--resume", "run", "--data.dataset", "moved")
    assert_close(weights("run"), weights("uninterrupted"), rtol=0, atol=0)
    # The run remembers the new location.
    cli("train", "--resume", "run")
    cli("eval", "run", *QUICK_EVAL)

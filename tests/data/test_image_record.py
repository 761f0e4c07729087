"""A run knows its images, whatever happens to their names."""

import io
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
from tests.support.mishaps import contents, killed_at, suggested
from vitpe.data.images.signature import signature_of
from vitpe.utils.image_record import places_of

BRIEF = ("--sizes", 16, "--methods", "timm")
ON_ONE_FOLDER = ("--data.dataset", "set", "--data.holdout", 0.25)


@pytest.fixture
def one_folder(stripes):
    return Path(shutil.copytree(stripes / "train", "set"))


def scored(folder):
    return sorted(Path(row["file"]).read_bytes() for row in read_csv(Path(folder, "predictions.csv")))


def rename_everything(folder, to="set"):
    for number, path in enumerate(sorted(folder.glob("*/*.png"), reverse=True)):
        path.rename(path.with_name(f"photo {number:03}.png"))
    (folder / "plain").rename(folder / "Plain")
    folder.rename(to)


def left_out(folder):
    return " ".join(line for line in read_results(folder)["notes"] if "Not scored" in line)


@pytest.mark.parametrize(
    ("place", "limits"), [("set", ("--data.limit_val", 9, "--data.limit_train", 30)), ("moved", ())]
)
def test_every_later_job_keeps_the_holdout(cli, train, one_folder, place, limits):
    train(*ON_ONE_FOLDER, *limits)
    held = scored("run")
    cli("export", "run", "--out", "exported")
    cli("export", "run", "--format", "transformers", "--out", "shared")
    rename_everything(one_folder, place)
    for source in ("run", "exported", "shared"):
        cli("eval", source, *BRIEF, "--data.dataset", place, "--out", f"on_{source}")
        assert scored(f"on_{source}") == held and not left_out(f"on_{source}")
        assert read_results(f"on_{source}")["native"]["loss"] == pytest.approx(read_results("run")["native"]["loss"])
        flags = ("--data.dataset", place, "--trainer.max_steps", 1, "--sweep.sizes", "[16]")
        cli("finetune", source, *flags, "--out", f"tuned_{source}")
        assert scored(f"tuned_{source}") == held and not left_out(f"tuned_{source}")
    assert "trained" not in json.dumps(json.loads(Path("exported/config.json").read_text())["vitpe"]["images"])


def test_a_new_class_is_held_out_too(cli, train, one_folder, stripes):
    train(*ON_ONE_FOLDER)
    held = scored("run")
    shutil.copytree(stripes / "val/down", one_folder / "more")
    cli("finetune", "run", "--trainer.max_steps", 1, "--sweep.sizes", "[16]", "--out", "tuned")
    assert set(held) < set(scored("tuned")) and len(scored("tuned")) == len(held) + 5


def test_scoring_images_that_were_learned_leaves_them_out_and_gives_their_count(cli, train, one_folder, stripes):
    train(*ON_ONE_FOLDER)
    cli("eval", "run", *BRIEF, "--data.holdout", 0, "--out", "all")
    assert "72 of the 96 images" in left_out("all") and scored("all") == scored("run")
    assert "--data.holdout 0.25 --data.seed 0" in cli.refusal("eval", "run", *BRIEF, "--data.seed", 1)

    other = ("--data.dataset", stripes / "val", "--trainer.max_steps", 1, "--sweep.sizes", "[16]")
    cli("finetune", "run", *other, "--out", "tuned")
    cli("eval", "tuned", *BRIEF, "--data.dataset", "set", "--out", "inherited")
    assert "72 of the 96 images" in left_out("inherited")


def test_images_that_adapt_learned_from_are_known(cli, trained, stripes):
    cli("adapt", trained, "--size", 8, "--steps", 2, "--data.dataset", stripes / "val", "--out", "small")
    cli("eval", "small", "--sizes", 8, "--methods", "timm", "--out", "report")
    assert "of the 60 images of 'val'" in left_out("report")


def test_a_datamodule_keeps_the_holdout_of_the_model_that_it_follows(one_folder):
    def held(data):
        return sorted(data.splits.val.images.read(index) for index in range(len(data.splits.val)))

    model, data = create_tiny(), vitpe.ImageDataModule("set", batch_size=32)
    (trainer := own_trainer()).fit(vitpe.Classifier(model), data)
    trainer.save_checkpoint("own.ckpt")
    before = held(data)
    rename_everything(one_folder)
    again = vitpe.ImageDataModule("set")
    assert held(again) != before
    again.follow(vitpe.load("own.ckpt"))
    assert held(again) == before


def test_a_run_with_no_record_keeps_its_holdout_when_a_class_is_respelt(cli, train, one_folder):
    train(*ON_ONE_FOLDER)
    held, checkpoint = scored("run"), read_checkpoint("run/last.ckpt")
    del checkpoint["vitpe"]["images"]
    torch.save(checkpoint, "run/last.ckpt")
    (one_folder / "plain").rename(one_folder / "Plain")
    cli("eval", "run", *BRIEF, "--out", "report")
    assert scored("report") == held
    cli("eval", "run", *BRIEF, "--data.dataset", shutil.copytree("set", "copy"), "--out", "moved")
    assert scored("moved") == held and "add --data.holdout 0 to" in " ".join(read_results("moved")["notes"])
    cli("eval", "run", *BRIEF, "--data.holdout", 0, "--out", "all")
    assert scored("all") == held


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda: Image.fromarray(noise(1)[0]).save("set/train/down/3.png"), "1 new, such as"),
        (lambda: shutil.rmtree("set/val/down"), "20 of its 60 images gone"),
        (lambda: shutil.move("set/val/down/0.png", "set/val/plain/x.png"), "labels of the run's validation"),
        (lambda: shutil.move("set/train/down/0.png", "set/train/plain/x.png"), "labels"),
    ],
)
def test_a_resume_notices_changed_data(cli, trained, stripes, change, words):
    shutil.copytree(trained, "run")
    shutil.copytree(stripes, "set")
    change()
    before = contents("run")
    message = cli.refusal("train", "--resume", "run", "--data.dataset", "set")
    assert words in message and contents("run") == before
    assert suggested(message) == ["finetune", "run"]


def test_a_run_resumes_exactly_on_data_that_was_moved_and_renamed(cli, train, one_folder):
    flags = (*ON_ONE_FOLDER, "--trainer.max_epochs", 3)
    train(*flags, out="whole")
    with killed_at(20):
        train(*flags)
    assert read_checkpoint("run/last.ckpt")["global_step"] == 5
    rename_everything(one_folder, "moved")
    assert "If it has moved, add --data.dataset" in cli.refusal("train", "--resume", "run")
    cli("train", "--resume", "run", "--data.dataset", "moved")
    assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    cli("train", "--resume", "run")
    cli("eval", "run", *BRIEF)


@given(st.lists(st.integers(1, 5), max_size=12), st.lists(st.integers(1, 5), max_size=12))
def test_each_copy_of_an_image_gets_a_place_of_its_own(wanted, present):
    places = places_of(np.array(wanted, np.uint64), np.array(present, np.uint64)).tolist()
    found, rest = [present[place] for place in places], iter(wanted)
    assert len(set(places)) == len(places) and Counter(found) == Counter(wanted) & Counter(present)
    assert all(each in rest for each in found)


def test_an_uncompressed_image_is_known_by_every_pixel():
    content_hashes = set()
    for row in range(0, 200, 10):
        image = Image.new("RGB", (200, 200))
        image.putpixel((0, row), (1, 1, 1))
        image.save(file := io.BytesIO(), "BMP")
        content_hashes.add(signature_of(io.BytesIO(file.getvalue()), file.tell()))
    assert len(content_hashes) == 20

"""No score comes from images that a model learned from, was chosen by, or was calibrated on."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image

import vitpe
from tests.support.builders import (
    create_tiny,
    noise,
    own_trainer,
    read_adaptation,
    read_csv,
    read_results,
    write_stripes,
)
from vitpe.data.holdout_draw import draw_holdout, find_clusters
from vitpe.data.images.arrays import ImageArray
from vitpe.data.loading.memory import keep_in_memory
from vitpe.data.split import Split

BRIEF = ("--sizes", 16, "--methods", "timm")


def scored_pixels(folder):
    return [np.asarray(Image.open(row["file"])).tobytes() for row in read_csv(Path(folder, "predictions.csv"))]


def copy_as(source, folder, suffix, **options):
    for path in Path(source).rglob("*.png"):
        copy = Path(folder, path.relative_to(source)).with_name(f"{path.stem} (1){suffix}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(copy, **options)


@given(
    rows=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 40), st.integers(0, 30)), min_size=1, max_size=60),
    share=st.floats(0.05, 0.9),
    seed=st.integers(0, 9),
)
def test_no_picture_and_no_group_is_on_both_sides_and_no_class_leaves_training(rows, share, seed):
    labels, pictures, groups = np.array(rows).T
    split = Split("set", ImageArray(noise(41, 2)[pictures]), labels, groups.astype(np.uint64))
    held = draw_holdout(split, share, seed, find_clusters(split))
    assert not set(pictures[held]) & set(pictures[~held])
    assert set(groups[held]) & set(groups[~held]) <= {0}
    assert set(labels[~held]) == set(labels)


def test_groups_are_held_out_in_about_the_share_that_was_asked_for():
    patients = np.arange(2000) // 5
    split = Split("set", ImageArray(noise(2000, 2)), patients % 4, (patients + 1).astype(np.uint64))
    assert Counter(split.labels[draw_holdout(split, 0.1, 0, find_clusters(split))]) == dict.fromkeys(range(4), 50)


@pytest.mark.parametrize(("suffix", "options"), [(".png", {}), (".bmp", {}), (".webp", {"lossless": True})])
def test_copies_stay_on_one_side_of_a_holdout(train, stripes, suffix, options):
    shutil.copytree(stripes / "val", "set")
    copy_as(stripes / "val", "set", suffix, **options)
    train("--data.dataset", "set")
    assert set(Counter(scored_pixels("run")).values()) == {2}
    assert read_results("run")["native"]["n"] == 12


def test_a_copy_that_is_added_later_follows_its_original(cli, train, stripes):
    shutil.copytree(stripes / "val", "set")
    train("--data.dataset", "set")
    copy_as(stripes / "val", "set", ".bmp")
    cli("eval", "run", *BRIEF, "--out", "report")
    assert sorted(scored_pixels("report")) == sorted(2 * scored_pixels("run"))


def test_a_stated_split_is_scored_without_its_copies_of_training_images(train, stripes):
    shutil.copytree(stripes, "set")
    copy_as(stripes / "train/down", "set/val/down", ".bmp")
    train("--data.dataset", "set")
    results = read_results("run")
    assert results["native"]["n"] == 60 and "Not scored: the 32 of the 92 images" in " ".join(results["notes"])


def test_an_export_is_not_scored_on_copies_of_its_training_images(cli, trained, stripes):
    copy_as(stripes / "train", "copies", ".bmp")
    assert "for a true score" in cli.refusal("export", trained, "--score_on", "copies", "--out", "exported")
    assert not Path("exported").exists()
    shutil.copytree(stripes / "val", "copies", dirs_exist_ok=True)
    assert "96 of the 156" in cli("export", trained, "--score_on", "copies", "--out", "exported").err
    assert "on 60 images" in Path("exported/README.md").read_text()


def test_the_images_that_auto_calibrates_on_are_not_scored(cli, trained):
    write_stripes(Path("more"), counts=(("unused", 60), ("new", 30)))
    flags = ("--size", 8, "--calibration", "more/new", "--score_on", "more/new", "--out", "exported")
    cli("export", trained, *flags)
    assert "on 26 images" in Path("exported/README.md").read_text()
    assert vitpe.evaluate("exported", "more/new", sizes=8, methods="timm").native.n == 26
    assert vitpe.evaluate(trained, "more/new", sizes=8, methods="auto", calibration="more/new").native.n == 26


def test_neighbours_are_never_copies_of_the_scored_image(stripes):
    shutil.copytree(stripes, "set")
    copy_as(stripes / "train/down", "set/val/down", ".bmp")
    assert vitpe.evaluate(create_tiny(num_classes=0), "set", sizes=16, methods="timm").native.n == 60


def test_the_best_checkpoint_is_scored_only_on_images_that_did_not_choose_it(cli, train, stripes):
    shutil.copytree(stripes, "set")
    # At this rate no score changes, so the first epoch stays the best.
    train("--data.dataset", "set", "--trainer.max_epochs", 2, "--optim.lr", "1e-12")
    assert "chose the weights of run/best.ckpt" in cli.refusal("eval", "run/best.ckpt", *BRIEF)
    cli("export", "run/best.ckpt", "--out", "exported")
    assert "has not been scored" in Path("exported/README.md").read_text()
    assert "chose the weights" in cli.refusal("eval", "exported", *BRIEF)
    tuning = ("--trainer.max_steps", 1, "--sweep.sizes", "[16]")
    tuned = cli("finetune", "run/best.ckpt", *tuning, "--optim.lr", "1e-12", "--out", "tuned")
    assert "before fine-tuning is too high" in tuned.out
    assert "chose the weights" in cli.refusal("eval", "tuned/best.ckpt", *BRIEF)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(Path("another machine").absolute()))
        for data in ("set", "set/train"):
            assert "true score" in cli.refusal("eval", "exported", *BRIEF, "--data.dataset", data)
        cli("eval", "exported", *BRIEF, "--data.dataset", "set", "--data.holdout", 0)

    write_stripes(Path("more"), counts=(("unused", 60), ("test", 5)))
    shutil.move("more/test", "set")
    results = vitpe.evaluate("run/best.ckpt", sizes=16, methods="timm")
    assert (results.split, results.native.n) == ("test", 15)


def test_a_checkpoint_that_lightning_kept_for_its_score_is_known_as_chosen(stripes):
    keeper = ModelCheckpoint("kept", monitor="val_top1", mode="max", save_last=True)
    trainer = own_trainer(enable_checkpointing=True, callbacks=[keeper])
    trainer.fit(vitpe.Classifier(create_tiny()), vitpe.ImageDataModule(stripes))
    assert vitpe.evaluate("kept/last.ckpt", sizes=16, methods="timm").native.n == 60
    with pytest.raises(ValueError, match="chose the weights"):
        vitpe.evaluate(keeper.best_model_path, sizes=16, methods="timm")


def test_adapt_scores_on_the_validation_split_and_never_on_training_images(cli, trained, stripes):
    cli("adapt", trained, "--size", 8, "--steps", 2, "--out", "small")
    check = read_adaptation("small")["by_labels"]
    assert (check["split"], check["images"]) == ("val", 60)
    assert check["native"] == pytest.approx(read_results(trained)["native"]["top1"])
    assert "on 60 images of 'val'" in Path("small/README.md").read_text()

    shutil.copytree(stripes / "train", "photos")
    cli("adapt", trained, "--size", 8, "--steps", 2, "--data.dataset", "photos", "--out", "other")
    assert read_adaptation("other")["by_labels"] is None
    assert "has not been scored" in Path("other/README.md").read_text()


def test_a_split_that_is_mostly_unreadable_gives_no_score_and_no_model(cli, trained):
    write_stripes(Path("more"), counts=(("unused", 60), ("new", 40)))
    for path in sorted(Path("more/new").rglob("*.png"))[::2]:
        path.write_bytes(b"not an image" + path.read_bytes())
    data = ("--data.dataset", "more/new")
    adapting = ("adapt", trained, "--size", 8, "--steps", 2, *data, "--out", "small")
    for command in (("eval", trained, *BRIEF, *data), adapting):
        assert "60 or more of the 120 images" in cli.refusal(*command)
    cli(*adapting, "--data.max_unreadable", 0.5)
    record = read_adaptation("small")
    assert record["images"] + record["held_out"] <= 60


def test_preloading_gives_the_hashes_that_a_pass_of_their_own_gives():
    pixels = noise(1, 40)[0]
    Path("set").mkdir()
    for name, mode in (("a.png", "RGB"), ("b.png", "L"), ("c.png", "P"), ("d.jpg", "RGB"), ("e.tif", "L")):
        Image.fromarray(pixels).convert(mode).save(f"set/{name}")
    Image.fromarray(np.dstack([pixels, pixels[..., 0]])).save("set/f.png")
    Path("set/g.png").write_text("not an image")
    preloaded, alone = (
        Split.of_files("set", "set", sorted(path.name for path in Path("set").iterdir())) for _ in range(2)
    )
    keep_in_memory(preloaded, room=1e6, short_side=20)
    assert np.array_equal(vars(preloaded)["pixel_hashes"], alone.pixel_hashes)
    assert alone.pixel_hashes[1] == alone.pixel_hashes[4] and len(set(alone.pixel_hashes)) == 6

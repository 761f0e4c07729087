"""No score comes from images that a model learned from, was chosen by, or was calibrated on."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint
from PIL import Image

import vitpe
from tests.support.builders import create_tiny, own_trainer, read_adaptation, read_csv, read_results, write_stripes

QUICK_EVAL = ("--sizes", 16, "--methods", "timm")
QUICK_ADAPT = ("--size", 8, "--steps", 2)


def scored_pixels(folder):
    return [np.asarray(Image.open(row["file"])).tobytes() for row in read_csv(Path(folder, "predictions.csv"))]


def copy_in_format(source, folder, suffix, **options):
    for path in Path(source).rglob("*.png"):
        copy = Path(folder, path.relative_to(source)).with_name(f"{path.stem} (1){suffix}")
        copy.parent.mkdir(parents=True, exist_ok=True)
        Image.open(path).save(copy, **options)


def write_new_stripes(split, per_class):
    """Write images that are not in `stripes`. The generator's first ones are, so they go to a split that is unused."""
    write_stripes(Path("more"), counts=(("unused", 60), (split, per_class)))
    return Path("more", split)


@pytest.mark.parametrize(("suffix", "options"), [(".png", {}), (".bmp", {}), (".webp", {"lossless": True})])
def test_copies_stay_on_one_side_of_a_holdout(train, stripes, suffix, options):
    shutil.copytree(stripes / "val", "set")
    copy_in_format(stripes / "val", "set", suffix, **options)
    train("--data.dataset", "set")
    assert set(Counter(scored_pixels("run")).values()) == {2}
    assert read_results("run")["native"]["n"] == 12


def test_a_copy_that_is_added_later_follows_its_original(cli, train, stripes):
    shutil.copytree(stripes / "val", "set")
    train("--data.dataset", "set")
    copy_in_format(stripes / "val", "set", ".bmp")
    cli("eval", "run", *QUICK_EVAL, "--out", "report")
    assert sorted(scored_pixels("report")) == sorted(2 * scored_pixels("run"))


def test_a_stated_split_is_scored_without_its_copies_of_training_images(train, stripes):
    shutil.copytree(stripes, "set")
    copy_in_format(stripes / "train/down", "set/val/down", ".bmp")
    train("--data.dataset", "set")
    results = read_results("run")
    assert results["native"]["n"] == 60
    assert "Not scored: the 32 of the 92 images" in " ".join(results["notes"])


def test_check_and_train_report_what_would_spoil_a_score(cli, train, stripes):
    assert "Warning" not in cli("check", stripes).out
    shutil.copytree(stripes, "set")
    for number in range(3):
        shutil.copy(f"set/train/down/{number}.png", f"set/val/down/copy{number}.png")
    Image.open("set/train/down/5.png").save("set/val/down/again.bmp")
    shutil.copy("set/train/plain/0.png", "set/train/across/stray.png")

    printed = cli("check", "set").out
    assert "training images too, which no score uses once they are trained on: 4" in printed
    assert "again.bmp is " in printed
    assert "images with more than one label: 1" in printed
    assert "stray.png (across)" in printed
    assert "4 of the 64 images of 'val' that are among the training images" in train("--data.dataset", "set").err
    assert "among the training images" in Path("run/report.html").read_text()


def test_an_export_is_not_scored_on_copies_of_its_training_images(cli, trained, stripes):
    export = ("export", trained, "--score_on", "copies", "--out", "exported")
    copy_in_format(stripes / "train", "copies", ".bmp")
    assert "for a true score" in cli.refusal(*export)
    assert not Path("exported").exists()

    shutil.copytree(stripes / "val", "copies", dirs_exist_ok=True)
    assert "96 of the 156" in cli(*export).err
    assert "on 60 images" in Path("exported/README.md").read_text()


def test_the_images_that_auto_calibrates_on_are_not_scored(cli, trained):
    new = str(write_new_stripes("new", per_class=30))
    cli("export", trained, "--size", 8, "--calibration", new, "--score_on", new, "--out", "exported")
    assert "on 26 images" in Path("exported/README.md").read_text()
    assert vitpe.evaluate("exported", new, sizes=8, methods="timm").native.n == 26
    assert vitpe.evaluate(trained, new, sizes=8, methods="auto", calibration=new).native.n == 26


def test_neighbors_are_never_copies_of_the_scored_image(stripes):
    shutil.copytree(stripes, "set")
    copy_in_format(stripes / "train/down", "set/val/down", ".bmp")
    assert vitpe.evaluate(create_tiny(num_classes=0), "set", sizes=16, methods="timm").native.n == 60


def test_the_best_checkpoint_is_scored_only_on_images_that_did_not_choose_it(cli, train, stripes):
    shutil.copytree(stripes, "set")
    # At this learning rate no score changes, so the first epoch stays the best.
    no_learning = ("--optim.lr", "1e-12")
    train("--data.dataset", "set", "--trainer.max_epochs", 2, *no_learning)
    assert "chose the weights of run/best.ckpt" in cli.refusal("eval", "run/best.ckpt", *QUICK_EVAL)

    cli("export", "run/best.ckpt", "--out", "exported")
    assert "has not been scored" in Path("exported/README.md").read_text()
    assert "chose the weights" in cli.refusal("eval", "exported", *QUICK_EVAL)

    one_step = ("--trainer.max_steps", 1, "--sweep.sizes", "[16]")
    outcome = cli("finetune", "run/best.ckpt", *one_step, *no_learning, "--out", "tuned")
    assert "before fine-tuning is too high" in outcome.out
    assert "chose the weights" in cli.refusal("eval", "tuned/best.ckpt", *QUICK_EVAL)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(Path("another machine").absolute()))
        for dataset in ("set", "set/train"):
            assert "true score" in cli.refusal("eval", "exported", *QUICK_EVAL, "--data.dataset", dataset)
        cli("eval", "exported", *QUICK_EVAL, "--data.dataset", "set", "--data.holdout", 0)

    shutil.move(write_new_stripes("test", per_class=5), "set")
    results = vitpe.evaluate("run/best.ckpt", sizes=16, methods="timm")
    assert results.split == "test"
    assert results.native.n == 15


def test_a_checkpoint_that_lightning_kept_for_its_score_counts_as_chosen(stripes):
    checkpointing = ModelCheckpoint("kept", monitor="val_top1", mode="max", save_last=True)
    trainer = own_trainer(enable_checkpointing=True, callbacks=[checkpointing])
    trainer.fit(vitpe.Classifier(create_tiny()), vitpe.ImageDataModule(stripes))
    assert vitpe.evaluate("kept/last.ckpt", sizes=16, methods="timm").native.n == 60
    with pytest.raises(ValueError, match="chose the weights"):
        vitpe.evaluate(checkpointing.best_model_path, sizes=16, methods="timm")


def test_adapt_scores_on_the_validation_split_and_never_on_training_images(cli, trained, stripes):
    cli("adapt", trained, *QUICK_ADAPT, "--out", "small")
    scores = read_adaptation("small")["by_labels"]
    assert scores["split"] == "val"
    assert scores["images"] == 60
    assert scores["native"] == pytest.approx(read_results(trained)["native"]["top1"])
    assert "on 60 images of 'val'" in Path("small/README.md").read_text()

    shutil.copytree(stripes / "train", "photos")
    cli("adapt", trained, *QUICK_ADAPT, "--data.dataset", "photos", "--out", "other")
    assert read_adaptation("other")["by_labels"] is None
    assert "has not been scored" in Path("other/README.md").read_text()


def test_a_split_that_is_mostly_unreadable_gives_no_score_and_no_model(cli, trained):
    new = write_new_stripes("new", per_class=40)
    for path in sorted(new.rglob("*.png"))[::2]:
        path.write_bytes(b"not an image" + path.read_bytes())
    adapt = ("adapt", trained, *QUICK_ADAPT, "--data.dataset", new, "--out", "small")
    assert "60 or more of the 120 images" in cli.refusal("eval", trained, *QUICK_EVAL, "--data.dataset", new)
    assert "60 or more of the 120 images" in cli.refusal(*adapt)

    cli(*adapt, "--data.max_unreadable", 0.5)
    record = read_adaptation("small")
    assert record["images"] + record["held_out"] <= 60

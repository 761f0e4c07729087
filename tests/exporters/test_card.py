"""The text of the model card. test_export.py runs its code in every format."""

import re
from pathlib import Path

import pytest

import vitpe
from tests.support.builders import read_results, tiny_vit
from tests.support.predictions import run_card


def read_card(folder):
    return Path(folder, "README.md").read_text()


def test_a_card_gives_the_source_classes_score_and_working_code(cli, trained, stripes):
    cli("export", trained, "--out", "a")
    card = read_card("a")
    score = read_results(trained)["native"]["top1"]
    assert f"## Score\n\n{score:.1f}% top-1 accuracy" in card
    assert "60 images of 'val' in stripes" in card
    assert "Source: trained, trained on stripes" in card
    assert "16x16" in card
    assert '1 "down"' in card
    assert run_card("a", stripes / "val/down/0.png")["outputs"].argmax() == 1

    vitpe.export("a", "again")
    assert f"{score:.1f}% top-1" in read_card("again")


def test_a_card_claims_no_score_that_its_weights_did_not_earn(cli, trained, stripes):
    changed = vitpe.load(trained)
    changed.backbone.head.bias.data += 1
    vitpe.export(changed, "changed")
    vitpe.export(trained, "resized", size=8)
    cli("export", trained, "--data.crop_pct", 0.5, "--out", "cropped")
    for folder in ("changed", "resized", "cropped"):
        assert "has not been scored" in read_card(folder)

    cli("export", trained, "--size", 8, "--score_on", stripes, "--out", "scored")
    score = vitpe.evaluate(trained, sizes=[8], methods=["timm"]).rows[0].top1
    assert f"## Score\n\n{score:.1f}% top-1" in read_card("scored")


def test_a_card_gives_the_resize_and_the_score_before_it(trained):
    card = read_card(vitpe.export(trained, "a", size=8))
    score = read_results(trained)["native"]["top1"]
    assert "- Resized from size 16 to 8, with no training" in card
    assert f"- Before that, it scored {score:.1f}% top-1" in card


@pytest.mark.parametrize(
    ("crop_mode", "crop_pct", "step"),
    [
        ("center", 0.8, "until it covers 20x20, and cut out the central 16x16, with"),
        ("border", 0.8, "until it fits 20x20, and pad or cut it to 16x16, with"),
        ("squash", 0.8, "2. Stretch each image to 20x20, and cut out the central 16x16, with"),
        ("squash", 1.0, "2. Stretch each image to 16x16, with"),
    ],
)
def test_a_card_describes_the_crop(crop_mode, crop_pct, step):
    vitpe.export(tiny_vit(), "a", preprocessing={"crop_mode": crop_mode, "crop_pct": crop_pct})
    assert step in read_card("a")


def test_names_are_not_read_as_markdown():
    vitpe.export(tiny_vit(classes=("```", "<b>\n# x", "c")), "*a_")
    card = read_card("*a_")
    assert "\n# \\*a\\_\n" in card
    assert re.findall("^```.*", card, re.MULTILINE) == ["```python", "```", "```", "```"]


def test_an_existing_readme_is_kept():
    Path("a").mkdir()
    Path("a/README.md").write_text("mine")
    vitpe.export(tiny_vit(), "a")
    assert read_card("a") == "mine"
    assert Path("a/config.json").exists()

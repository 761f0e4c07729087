"""The report of a comparison, in the terminal and as a page."""

import re
from base64 import b64decode
from pathlib import Path

import pytest

from vitpe.training.comparison import Comparison, SeedScores, VariantSummary, print_comparison, write_comparison


@pytest.fixture
def comparison():
    at_8 = SeedScores((8, 8), "timm", [59.0, 60.0, 61.0], mean=60.0, std=1.0)
    at_16 = SeedScores((16, 16), "timm", [79.0, 80.0, 81.0], mean=80.0, std=1.0)
    shared = {"changes": {}, "seconds": [10.0], "dataset": "photos", "split": "val", "n": 1000}
    variants = [
        VariantSummary(name="[red]table", parameters=12_345, rows=[at_8, at_16], **shared),
        VariantSummary(name="rope", parameters=678, rows=[at_16], **shared),
    ]
    return Comparison(seeds=[0, 1, 2], hardware=["CPU"], variants=variants)


def test_a_narrow_terminal_gets_whole_aligned_rows_without_markup(comparison, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    print_comparison(comparison)
    assert capsys.readouterr().out.splitlines()[3:8] == [
        "variant                8            16  parameters    training",
        "[red]table  60.0 +/- 1.0  80.0 +/- 1.0      12,345  10 seconds",
        "rope                   -  80.0 +/- 1.0         678  10 seconds",
        "",
        "At 8, [red]table scores 60.0%.",
    ]


@pytest.mark.plots
def test_the_page_plots_each_variant(comparison):
    write_comparison(comparison, Path("study"), replace=False)
    (encoded,) = re.findall(r'data:image/svg\+xml;base64,([^"]+)', Path("study/report.html").read_text())
    svg = b64decode(encoded).decode()
    for text in ("[red]table", "rope", "Top-1 accuracy (%)"):
        assert text in svg

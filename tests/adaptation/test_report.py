"""The page that `adapt` writes."""

import re
from base64 import b64decode
from pathlib import Path

import pytest

import vitpe


@pytest.mark.plots
def test_the_page_draws_the_agreement_and_the_loss_and_lists_the_search(trained):
    model = vitpe.adapt(trained, compute=0.65, steps=5, out="adapted")
    page = Path("adapted/adaptation/report.html").read_text()

    plots = re.findall(r'<img src="data:image/svg\+xml;base64,([^"]+)" alt="([^"]+)"', page)
    svgs = {title: b64decode(encoded).decode() for encoded, title in plots}
    assert list(svgs) == ["Agreement on the held-out images", "Training loss"]
    assert "Agreement (%)" in svgs["Agreement on the held-out images"]
    assert "Distance from the teacher" in svgs["Training loss"]

    _, _, search_section = page.partition("<h2>The search</h2>")
    _, _, table_body = search_section.partition("<tbody>")
    assert table_body.count("<tr>") == len(model.provenance.history["adapted"]["candidates"])
    assert table_body.count("<td>chosen</td>") == 1

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"]\(([^)#:]+)[#)]", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_python_examples_run(cli):
    cli(
        "train",
        "--config",
        "quickstart.yaml",
        "--trainer.max_steps",
        1,
        "--data.limit_val",
        10,
        "--sweep.sizes",
        "[28]",
    )
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/position.md").read_text(), re.DOTALL):
        exec(example, names)
    assert names["longer"].max_len == 2048
    assert (names["logits"].shape, names["wide"].shape) == ((1, 10), (1, 385, 64))

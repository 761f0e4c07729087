import re
import runpy
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from tests.support.builders import create_tiny

EXAMPLE = Path(__file__).parents[1] / "examples" / "segmentation.py"


def test_the_head_learns_at_one_size_and_runs_at_another(capsys):
    # Each quarter of an image is red, green or blue, which is its class. The top rows are void.
    rng = np.random.default_rng(0)
    for split in ("train", "test"):
        Path(split).mkdir()
        Path(f"{split}annot").mkdir()
        for index in range(6):
            mask = rng.integers(3, size=(2, 2), dtype=np.uint8).repeat(24, 0).repeat(32, 1)
            Image.fromarray(255 * np.eye(3, dtype=np.uint8)[mask]).save(f"{split}/{index}.png")
            mask[:10] = 11
            Image.fromarray(mask).save(f"{split}annot/{index}.png")
    model = create_tiny()
    torch.save(model.state_dict(), "model.pth")

    runpy.run_path(str(EXAMPLE))["main"](".", "model.pth", "24x32", "48x64", "60")
    scores = dict(re.findall(r"Mean IoU at (\w+): ([\d.]+)%", capsys.readouterr().out))
    assert list(scores) == ["24x32", "48x64"]
    assert min(map(float, scores.values())) > 85

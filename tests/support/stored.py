"""What the tests of stored formats share."""

from pathlib import Path

import torch

STORED = Path(__file__).parents[1] / "format_1"


def wave(height, width):
    """Return the image for which expected.json has logits. It needs no random generator, which could change."""
    return torch.arange(3.0 * height * width).mul(0.37).sin().view(1, 3, height, width)


def holds(new, old):
    """Return whether `new` has every key of `old`, at every depth. The values are not compared."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(new_item, old_item) for new_item, old_item in zip(new, old, strict=False))
    return True

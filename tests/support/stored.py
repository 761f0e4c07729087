"""What the tests of stored formats share."""

from pathlib import Path

import torch

STORED = Path(__file__).parents[1] / "format_1"


def wave(height, width):
    return torch.arange(3.0 * height * width).mul(0.37).sin().view(1, 3, height, width)


def holds(new, old):
    """Whether `new` has every field of `old`."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    return all(holds(*pair) for pair in zip(new, old, strict=False)) if isinstance(old, list) else True

"""The module and the datamodule under a strategy that the user chose."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import vitpe
from tests.support import own_script
from tests.support.builders import assert_same_outputs


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_train_and_score_as_one_at_twice_the_batch(strategy, stripes):
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run(
        [sys.executable, own_script.__file__, strategy, stripes],
        env=environment,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    own_script.train("auto", stripes, 1)
    images = torch.randn(4, 3, 16, 16)
    assert_same_outputs(vitpe.load("2.ckpt")(images), vitpe.load("1.ckpt")(images), 1e-3)
    one, two = (json.loads(Path(f"{count}.json").read_text()) for count in (1, 2))
    assert two == pytest.approx(one, rel=1e-3) and two["swept"] == pytest.approx(two["test_loss"], rel=1e-5)

"""The module and the datamodule under a Lightning strategy that the user chose."""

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


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_train_and_score_as_one_at_twice_the_batch_size(strategy, stripes):
    # The script names its checkpoint and its scores after the number of ranks.
    process = subprocess.run(
        [sys.executable, own_script.__file__, strategy, stripes],
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    own_script.train("auto", stripes, 1)

    images = torch.randn(4, 3, 16, 16)
    assert_same_outputs(vitpe.load("2.ckpt")(images), vitpe.load("1.ckpt")(images), tolerance=1e-3)
    one_rank_scores = json.loads(Path("1.json").read_text())
    two_rank_scores = json.loads(Path("2.json").read_text())
    assert two_rank_scores == pytest.approx(one_rank_scores, rel=1e-3)
    assert two_rank_scores["swept"] == pytest.approx(two_rank_scores["test_loss"], rel=1e-5)

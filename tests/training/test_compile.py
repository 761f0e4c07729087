"""`trainer.compile`, with stand-ins for the compiler's backend."""

import pytest
import torch

from tests.support.builders import column, weights
from tests.training.helpers import assert_same_weights

MANY_SIZES = [
    *("--resolution.range", "[8,28]", "--resolution.aspect", 1.5),
    *("--resolution.batch_follows", "true", "--resolution.max_patches", 20),
]


def test_a_compiled_run_sends_its_augmentation_and_its_loss_through_the_compiler(train, monkeypatch):
    called = set()

    def record_calls(function, options):
        def call(*args):
            called.add(function.__name__)
            return function(*args)

        return call

    monkeypatch.setattr(torch, "compile", record_calls)
    train(*MANY_SIZES, out="eager")
    assert not called
    outcome = train(*MANY_SIZES, "--trainer.compile", "true", out="compiled")
    assert "Not compiling" not in outcome.err
    assert called >= {"augment", "batch_loss"}
    assert_same_weights("compiled", "eager")


@pytest.mark.slow
def test_a_compiled_run_at_many_sizes_matches_eager_with_few_graphs(train, monkeypatch):
    graphs = []
    torch_compile = torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def compile_whole(function, options):
        return torch_compile(function, backend=record_graph, fullgraph=True)

    monkeypatch.setattr(torch, "compile", compile_whole)
    train(*MANY_SIZES, "--trainer.max_epochs", 2, out="eager")
    train(*MANY_SIZES, "--trainer.max_epochs", 2, "--trainer.compile", "true", out="compiled")
    assert weights("compiled").keys() == weights("eager").keys()
    assert column("compiled", "train_loss") == pytest.approx(column("eager", "train_loss"), rel=1e-3)
    # The trial of the compiler, the augmentation, and the model with its loss.
    assert len(graphs) == 3

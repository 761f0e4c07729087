"""The parts of the benchmark scripts that decide a figure, other than by the clock."""

import benchmark_cpu_tuning
import pytest
import torch
from benchmark_loops import Budget, train_within, tune_lr
from benchmark_operators import Part, Scope, count_operators

from vitpe.config.parsing import read_settings
from vitpe.config.schema import RunConfig
from vitpe.utils.hardware import choose_hardware
from vitpe.utils.settings import build_config


def test_few_operators_stay_outside_the_compiled_graphs(stripes):
    overrides = {"model.args": {"embed_dim": 32, "num_heads": 2}, "data": {"dataset": str(stripes), "batch_size": 4}}
    counts = count_operators(build_config(RunConfig, read_settings("vit_small.yaml", overrides)))
    for part in (Part.AUGMENTATION, Part.MODEL, Part.OPTIMIZER):
        assert counts[Scope(part, in_graph=True)] > 50
    assert sum(counts[Scope(part, in_graph=False)] for part in Part) <= 50


@pytest.mark.parametrize(
    ("best_lr", "expected_trials"),
    [(1e-3, [3e-4, 1e-3, 3e-3]), (1e-4, [3e-4, 1e-3, 3e-3, 1e-4, 3e-5]), (3e-2, [3e-4, 1e-3, 3e-3, 1e-2, 3e-2])],
)
def test_tuning_climbs_to_the_best_learning_rate_and_tries_none_twice(best_lr, expected_trials):
    trials = []

    def score(lr):
        trials.append(lr)
        return -abs(lr - best_lr)

    assert tune_lr(score, start=1e-3) == best_lr
    assert trials == expected_trials


def test_a_budget_of_images_repeats_the_loader_until_it_is_spent():
    loader = [(torch.randn(4, 3), torch.tensor([0, 1, 0, 1]))]
    model = torch.nn.Linear(3, 2)
    assert train_within(Budget(images=10), model, loader, lr=1e-3, hardware=choose_hardware("cpu")) == 12


def test_a_loader_with_no_whole_batch_is_refused():
    loader = torch.utils.data.DataLoader(range(3), batch_size=4, drop_last=True)
    with pytest.raises(ValueError, match="fewer training images than one batch"):
        train_within(Budget(images=10), torch.nn.Linear(3, 2), loader, lr=1e-3, hardware=choose_hardware("cpu"))


def test_an_optimization_takes_turns_with_its_baseline_and_is_compared_by_medians(capsys):
    # Both timers draw from one sequence, so the baseline gets 2, 90 and 4 only if they alternate.
    next_seconds = iter([2, 1, 90, 3, 4, 0.5]).__next__
    benchmark_cpu_tuning.compare("step", baseline=next_seconds, optimized=next_seconds, repeats=3)
    assert capsys.readouterr().out == "| step | 4,000 | 1,000 | 0.25 |\n"

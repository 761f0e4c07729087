"""torch.compile on a CPU: how many graphs a run makes, what they compute, and what happens when the compiler fails."""

import re
from functools import partial

import pytest
import torch
from functorch.compile import nop
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.testing import assert_close

from tests.support.builders import column, tiny_vit, weights
from tests.support.recipes import RECIPE_CASES
from vitpe.config.schema import OptimConfig
from vitpe.models.param_groups import parameters_with_roles
from vitpe.training.compile import CompiledFunction, StepCompiler
from vitpe.training.optim import create_optimizer, orthogonalize_stacks

# The trial of the compiler, the augmentation and the model.
GRAPHS_PER_RUN = 3


@pytest.fixture
def use_backend(monkeypatch):
    """Return a function that replaces inductor, which is slow and needs a C++ compiler, and resets the counters."""

    def use(backend):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
        counters.clear()

    return use


@pytest.mark.parametrize("name", RECIPE_CASES)
def test_all_the_sizes_of_a_run_share_one_unbroken_graph_for_each_function(name, run_recipe, use_backend):
    # Tracing the backward pass too takes twice as long, so it is kept for the recipe whose sizes differ most.
    use_backend("aot_eager" if name == "vit_small_any_size.yaml" else "eager")
    outcome = run_recipe(name, "--data.batch_size", 10, "--trainer.max_epochs", 2, "--trainer.compile", "true")
    assert "Not compiling" not in outcome.err
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == GRAPHS_PER_RUN


@pytest.mark.slow
def test_inductor_gives_the_eager_losses_at_every_size(run_recipe):
    # Compiled code draws other random numbers for drop path.
    flags = ["--model.drop_path", 0, "--data.batch_size", 10]
    flags += ["--trainer.max_epochs", 2, "--trainer.log_every_n_steps", 1]
    run_recipe("vit_small.yaml", *flags, "--out", "eager")
    counters.clear()
    outcome = run_recipe("vit_small.yaml", *flags, "--out", "compiled", "--trainer.compile", "true")
    assert "Not compiling" not in outcome.err
    assert counters["stats"]["unique_graphs"] == GRAPHS_PER_RUN
    assert weights("compiled").keys() == weights("eager").keys()
    assert column("compiled", "train_loss") == pytest.approx(column("eager", "train_loss"), rel=5e-3)


@pytest.mark.slow
def test_muon_compiles_to_one_graph_with_the_same_updates(use_backend):
    def train_two_steps(orthogonalize):
        torch.manual_seed(0)
        model = tiny_vit(depth=1)
        config = OptimConfig(name="muon", lr=0.1, layer_decay=0.5)
        optimizer = create_optimizer(parameters_with_roles(model), config, orthogonalize=orthogonalize)
        for images in torch.randn(2, 4, 3, 16, 16):
            optimizer.zero_grad()
            model(images).square().sum().backward()
            optimizer.step()
        return model.state_dict()

    use_backend("aot_eager")
    compiled = CompiledFunction(orthogonalize_stacks, "Muon")
    assert_close(train_two_steps(compiled), train_two_steps(orthogonalize_stacks))
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["timm", "dino"])
def test_a_compiled_table_has_a_float32_gradient_under_autocast_and_is_exact_on_its_native_grid(method):
    table = tiny_vit((32, 32)).position
    native_grid = (8, 8)
    torch.compiler.reset()
    # The grid comes as a tensor's shape, so that the graph treats it as dynamic.
    compiled = torch.compile(lambda frame: table(frame.shape, method), backend="aot_eager", dynamic=True)
    for grid in ((5, 11), (8, 11), native_grid):
        with torch.autocast("cpu"):
            rows = compiled(torch.empty(grid))
        expected_rows = table(grid, method).clone()
        assert_close(rows, expected_rows)

        output_gradient = torch.randn_like(rows)
        gradient = torch.autograd.grad(rows, table.weight, output_gradient)
        assert_close(gradient, torch.autograd.grad(expected_rows, table.weight, output_gradient))
        if grid == native_grid:
            assert torch.equal(rows, table.weight)


@pytest.mark.slow
def test_a_run_keeps_the_users_compiled_graphs(train, use_backend):
    graphs = []

    def recording_backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    users_function = torch.compile(lambda values: values + 1, backend=recording_backend)
    users_function(torch.ones(1))
    use_backend("eager")
    train("--trainer.compile", "true", "--trainer.max_steps", 1)
    assert counters["stats"]["unique_graphs"] == GRAPHS_PER_RUN
    users_function(torch.ones(1))
    assert len(graphs) == 1


def broken_compiler(graph, example_inputs):
    raise RuntimeError("no kernel for this\nand a page of detail")


@pytest.mark.slow
@pytest.mark.parametrize(("broken_pass", "what_fails"), [("fw_compiler", "this run"), ("bw_compiler", "the model")])
def test_a_compile_that_fails_falls_back_with_one_line(broken_pass, what_fails, train, use_backend):
    if broken_pass == "bw_compiler" and torch.__version__ < "2.10":
        pytest.skip("torch 2.9 compiles a backward pass too late")
    train(out="eager")
    compilers = {"fw_compiler": nop, "bw_compiler": nop}
    compilers[broken_pass] = broken_compiler
    use_backend(aot_autograd(**compilers))

    messages = train("--trainer.compile", "true").err
    assert re.findall("Not compiling.*", messages) == [f"Not compiling {what_fails}: no kernel for this"]
    assert "page of detail" not in messages
    assert not torch._dynamo.config.suppress_errors
    assert column("run", "train_loss") == pytest.approx(column("eager", "train_loss"), rel=1e-4)


@pytest.mark.slow
def test_an_error_in_the_function_itself_is_not_blamed_on_the_compiler(use_backend, caplog):
    use_backend("eager")
    square = CompiledFunction(lambda matrix: matrix @ matrix, "the square")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        square(torch.ones(2, 3))
    assert square.compiled is not None
    assert "Not compiling" not in caplog.text


def test_cuda_graphs_refuse_accumulation(cli):
    flags = ["--trainer.cuda_graphs", "true", "--trainer.accumulate_grad_batches", 2]
    assert "cannot accumulate" in cli.refusal("train", "--config", "vit_small.yaml", *flags)


def test_inductor_takes_the_options_for_cuda():
    options = StepCompiler([(16, 16)], torch.device("cuda"), cuda_graphs=True).inductor_options()
    assert options["triton.cudagraphs"]
    assert torch._TorchCompileInductorWrapper(None, options, None).config == options

"""What can be known without a GPU about a training step on one."""

import re
from types import SimpleNamespace

import pytest
import torch
from functorch.compile import nop
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torchvision.transforms.v2 import functional as TF

from tests.support.builders import column, tiny_vit, weights, write_stripes
from tests.support.pretend_gpu import HARDWARE, META, Watch, watch_training
from vitpe.adaptation.budget import DistillationSchedule
from vitpe.adaptation.data import DistillationDataModule
from vitpe.adaptation.module import DistillationModule
from vitpe.adaptation.student import TrainableWeights, create_student
from vitpe.adaptation.targets import TargetStream, TeacherTargets, forward_activations
from vitpe.config.parsing import SHIPPED_CONFIG_DIR, read_config
from vitpe.config.schema import OptimConfig
from vitpe.data.config import DataConfig
from vitpe.data.split import Split
from vitpe.evaluation.auto import initial_resize
from vitpe.models.param_groups import parameters_with_roles
from vitpe.models.resize import resize_model
from vitpe.training import compiling
from vitpe.training.optim import create_optimizer, orthogonalize_stacks

GPU_RECIPES = sorted(path.name for path in SHIPPED_CONFIG_DIR.glob("*.yaml") if "for one GPU" in path.read_text())
SMALL = ("--model.args.embed_dim", 32, "--model.args.depth", 1, "--model.args.num_heads", 2)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_stripes(tmp_path_factory.mktemp("data") / "images", counts=(("train", 35), ("val", 1)))


@pytest.fixture
def recipe(cli, images, trained):
    """Runs a shipped recipe with its own sizes and augmentation, on a small model and small batches."""

    def run(name, *flags):
        shared = ("--config", name, "--data.dataset", images, "--data.classes", "null", "--data.workers", 0)
        shared += ("--sweep.sizes", "[16]", "--sweep.methods", "[timm]")
        if name.startswith("finetune"):
            # The source's patch is a quarter of the one that these were written for.
            size = min(read_config(name)["size"], 96)
            return cli("finetune", trained, *shared, "--size", size, "--method", "timm", *flags)
        return cli("train", *shared, *SMALL, *flags)

    return run


def test_the_recipes_are_found():
    assert {"vit_small.yaml", "imagenet_subset.yaml", "finetune_384.yaml"} <= set(GPU_RECIPES)


@pytest.mark.parametrize(
    ("fault", "step"),
    [
        ("waits", lambda values: values.sum().item()),
        ("waits", lambda values: values.nonzero()),
        ("waits", lambda values: values.tolist()),
        ("waits", lambda values: torch.ones(2).to(META)),
        ("waits", lambda values: values.new_tensor([1, 2])),
        ("waits", lambda values: TF.adjust_sharpness(values, 0.0)),
        ("mixes devices", lambda values: values[torch.tensor([0])]),
    ],
)
def test_the_watch_sees_each_kind_of_fault(fault, step):
    with Watch() as watch:
        step(torch.ones(2, 3, 4, 4, device=META))
    assert fault in [what for _, what, _ in watch.faults]


@pytest.mark.parametrize("name", GPU_RECIPES)
def test_a_step_stays_on_the_device_and_never_waits_unless_it_logs(name, recipe, monkeypatch):
    flags = ("--data.batch_size", 2, "--trainer.max_epochs", 1, "--trainer.max_steps", 10, "--trainer.compile", "false")
    accumulation = min(read_config(name)["trainer"].get("accumulate_grad_batches", 1), 2)
    flags += ("--trainer.accumulate_grad_batches", accumulation)
    watch, logged = watch_training(lambda: recipe(name, *flags), 9, monkeypatch)
    quiet = set(range(1, 10)) - logged
    assert len(quiet) >= 4 and watch.operators > 2_000
    assert [fault for fault in watch.faults if fault[0] in quiet or fault[1] == "mixes devices"] == []


@pytest.mark.parametrize("size", [8, 32])
def test_a_step_of_adapt_stays_on_the_device_and_never_waits(size):
    model, dense = tiny_vit(), size > 16
    start = resize_model(model, initial_resize(model, (size, size)))
    student, groups = create_student(start, TrainableWeights(1, 4), seed=0)
    teacher = TargetStream(model, start, Split.from_files("none", "", ["a"]), DataConfig(), HARDWARE, dense, flip=True)
    pixels = torch.randint(256, (20, 3, 16, 16), dtype=torch.uint8)
    with torch.no_grad():
        lessons = TeacherTargets(*(part.to(META) for part in (pixels, *forward_activations(model, pixels, dense))))
    course = DistillationDataModule(teacher, start, DistillationSchedule(8, [20], None, 5), lessons)
    module = DistillationModule(student, groups, SimpleNamespace(dense=dense)).to(META)
    module.prepare(lessons, 8, 20)
    with Watch() as watch:
        for step in range(4):
            module.training_step(course.batch(step), step).backward()
    assert watch.operators > 500 and watch.faults == []


def use_backend(monkeypatch, backend):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, backend=backend, **options))
    counters.clear()


UNLIKE_RECIPES = ("vit_small.yaml", "vit_small_any_size.yaml", "finetune_384.yaml")


@pytest.mark.parametrize(
    "name", [name if name in UNLIKE_RECIPES else pytest.param(name, marks=pytest.mark.slow) for name in GPU_RECIPES]
)
def test_all_the_sizes_of_a_run_share_one_unbroken_graph_for_each_function(name, recipe, monkeypatch):
    # Tracing the backward pass too takes twice as long, so it is kept for the recipe with the most unlike sizes.
    use_backend(monkeypatch, "aot_eager" if name == "vit_small_any_size.yaml" else "eager")
    notes = recipe(name, "--data.batch_size", 10, "--trainer.max_epochs", 2, "--trainer.compile", "true").err
    assert "Not compiling" not in notes
    assert not counters["graph_break"]
    # The trial of the compiler, the augmentation and the model.
    assert counters["stats"]["unique_graphs"] == 3


def test_muon_compiles_to_one_graph_with_the_same_updates(monkeypatch):
    use_backend(monkeypatch, "aot_eager")
    models = [tiny_vit(depth=1), tiny_vit(depth=1)]
    models[1].load_state_dict(models[0].state_dict())
    optimisers = [
        create_optimizer(parameters_with_roles(model), OptimConfig(name="muon", lr=0.1, layer_decay=0.5))
        for model in models
    ]
    optimisers[0].orthogonalise_all = compiling.Compiled(orthogonalize_stacks, "Muon")
    for images in torch.randn(2, 4, 3, 16, 16):
        for model, optimiser in zip(models, optimisers, strict=True):
            optimiser.zero_grad()
            model(images).square().sum().backward()
            optimiser.step()
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


@pytest.mark.slow
def test_inductor_gives_eagers_losses_at_every_size(recipe):
    # Compiled code draws other random numbers for drop path.
    flags = ("--model.drop_path", 0, "--data.batch_size", 10, "--trainer.max_epochs", 2)
    flags += ("--trainer.log_every_n_steps", 1)
    recipe("vit_small.yaml", *flags, "--out", "eager")
    counters.clear()
    notes = recipe("vit_small.yaml", *flags, "--out", "compiled", "--trainer.compile", "true").err
    assert "Not compiling" not in notes and counters["stats"]["unique_graphs"] == 3
    assert weights("compiled").keys() == weights("eager").keys()
    assert column("compiled", "train_loss") == pytest.approx(column("eager", "train_loss"), rel=5e-3)


def _broken(graph, inputs):
    raise RuntimeError("no kernel for this\nand a page of detail")


@pytest.mark.parametrize(("broken", "named"), [("fw_compiler", "this run"), ("bw_compiler", "the model")])
def test_a_compile_that_fails_falls_back_with_one_line(broken, named, train, monkeypatch):
    if broken == "bw_compiler" and torch.__version__ < "2.10":
        pytest.skip("torch 2.9 compiles a backward pass too late")
    train(out="eager")
    use_backend(monkeypatch, aot_autograd(**{"fw_compiler": nop, "bw_compiler": nop, broken: _broken}))
    notes = train("--trainer.compile", "true").err
    assert re.findall("Not compiling.*", notes) == [f"Not compiling {named}: no kernel for this"]
    assert "page of detail" not in notes and not torch._dynamo.config.suppress_errors
    assert column("run", "train_loss") == pytest.approx(column("eager", "train_loss"), rel=1e-4)


def test_a_fault_of_the_function_itself_is_not_blamed_on_the_compiler(monkeypatch, capsys):
    use_backend(monkeypatch, "eager")
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiling.Compiled(lambda values: values @ values, "it")(torch.ones(2, 3))
    assert "Not compiling" not in capsys.readouterr().err


@pytest.mark.parametrize("method", ["timm", "dino"])
def test_a_compiled_table_has_a_float32_gradient_under_autocast_and_is_exact_on_its_own_grid(method):
    table = tiny_vit((32, 32)).position
    torch.compiler.reset()
    compiled = torch.compile(lambda frame: table(frame.shape, method), backend="aot_eager", dynamic=True)
    for grid in ((5, 11), (8, 11), (8, 8)):
        pull = torch.randn(1, 1 + grid[0] * grid[1], 32)
        with torch.autocast("cpu"):
            rows = compiled(torch.empty(grid))
        torch.testing.assert_close(rows, table(grid, method))
        gradients = (torch.autograd.grad(each, table.weight, pull) for each in (rows, table(grid, method) * 1))
        torch.testing.assert_close(*gradients)
    assert torch.equal(rows, table.weight)


def test_cuda_graphs_refuse_accumulation(cli):
    flags = ("--trainer.cuda_graphs", "true", "--trainer.accumulate_grad_batches", 2)
    assert "cannot accumulate" in cli.refusal("train", "--config", "vit_small.yaml", *flags)


def test_inductor_takes_the_options_for_cuda():
    options = compiling._options_for_cuda(cuda_graphs=True)
    assert options["triton.cudagraphs"] and torch._TorchCompileInductorWrapper(None, options, None).config == options

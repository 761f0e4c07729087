"""What only a real GPU can show. Run with: pytest -m gpu.

With REHEARSE_GPU_TESTS=1, a CPU runs those that it can, to find mistakes in the tests.
"""

from functools import partial

import pytest
import timm
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

import vitpe
from tests.support.builders import (
    EVERYTHING,
    RAW,
    assert_same_outputs,
    column,
    noise,
    read_checkpoint,
    read_results,
    tiny_vit,
    weights,
)
from vitpe.data.config import AugmentConfig
from vitpe.data.sampler import BatchPlan
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray
from vitpe.data.train_batches import TrainBatches
from vitpe.training.classifier import Classifier

pytestmark = pytest.mark.gpu

IS_REHEARSAL = not torch.cuda.is_available()
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
DEVICE_NAME = "CPU" if IS_REHEARSAL else torch.cuda.get_device_name()
needs_cuda = pytest.mark.skipif(IS_REHEARSAL, reason="cannot be rehearsed")
FP16 = pytest.param("16-mixed", marks=needs_cuda)


@pytest.fixture(autouse=True)
def _no_kernels_in_a_rehearsal(monkeypatch):
    if IS_REHEARSAL:
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.fixture
def train(train):
    """Train for long enough to learn: 8 epochs of 6 steps."""
    return partial(train, "--trainer.max_epochs", 8, "--optim.lr", "4e-3")


def top1(folder):
    return read_results(folder)["rows"][0]["top1"]


# Training


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("precision", [pytest.param("auto", marks=needs_cuda), "bf16-mixed", FP16, "32-true"])
def test_training_takes_the_gpu_and_learns(train, precision, optimizer):
    messages = train("--trainer.precision", precision, "--optim.name", optimizer, "--optim.ema_decay", 0.9).err
    precision_in_words = "float32" if precision == "32-true" else "mixed precision"
    assert DEVICE_NAME in messages
    assert precision_in_words in messages
    assert top1("run") > 80


@pytest.mark.parametrize("precision", ["bf16-mixed", FP16])
def test_the_unscaled_gradient_is_clipped_under_mixed_precision(train, precision):
    # With a first beta of 0, Adam's first moment is the last gradient.
    train("--trainer.precision", precision, "--trainer.gradient_clip_val", 0.01, "--optim.betas", "[0,0.99]")
    optimizer_state = read_checkpoint("run/last.ckpt")["optimizer_states"][0]["state"]
    gradient = torch.cat([state["exp_avg"].flatten() for state in optimizer_state.values()])
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("relative", ["rope", "alibi", "bias"])
def test_relative_schemes_learn_in_mixed_precision(train, relative):
    train("--model.relative", relative, "--trainer.gradient_checkpointing", "true")
    assert top1("run") > 70


@needs_cuda
def test_a_step_that_does_not_log_never_waits_for_the_gpu(train, monkeypatch):
    def forbid_waiting_in_step_4(module, *args):
        # That step writes no log and ends no epoch.
        torch.cuda.set_sync_debug_mode("error" if module.global_step == 3 else "default")

    # Under fp16, a step does wait.
    has_bf16 = torch.cuda.get_device_capability() >= (8, 0)
    flags = [*EVERYTHING, "--trainer.precision", "bf16" if has_bf16 else "32"]
    flags += ["--augment.policy", "trivial", "--optim.name", "muon", "--resolution.grow_from", 0.75]
    monkeypatch.setattr(Classifier, "on_train_batch_end", forbid_waiting_in_step_4)
    try:
        train(*flags)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert read_results("run")["training"]["finished"]


# Data


def test_streaming_through_workers_with_every_augmentation(train):
    augmentation = ["--augment.policy", "rand", "--augment.mixup", 1, "--augment.cutmix", 1, "--augment.erase", 0.2]
    train("--data.memory_gb", 0, "--data.workers", 2, *augmentation)
    assert column("run", "val_top1")[-1] > 50


def test_a_cache_that_is_cropped_on_the_device_trains_as_on_the_cpu(train):
    flags = ["--data.memory_gb", 0, "--data.cache", "cache", "--data.workers", 2]
    flags += ["--trainer.precision", "32-true", "--trainer.max_epochs", 2]
    train(*flags, out="gpu")
    train(*flags, "--trainer.accelerator", "cpu", out="cpu")
    assert column("gpu", "train_loss") == pytest.approx(column("cpu", "train_loss"), rel=0.02)


@pytest.mark.parametrize("policy", ["rand", "trivial"])
def test_augmentation_matches_the_cpus(policy):
    num_images = 64
    config = AugmentConfig(policy=policy, blur=0.5, erase=0.5, mixup=1, cutmix=1)
    indices = torch.arange(num_images).numpy()
    split = Split("train", ImageArray(noise(num_images)), labels=indices)
    batches = TrainBatches(split, config, RAW, num_classes=num_images)
    cpu_batch = batches[BatchPlan(indices, size=(24, 32), seed=0)]
    gpu_batch = cpu_batch._replace(
        images=cpu_batch.images.to(DEVICE), labels=cpu_batch.labels.to(DEVICE), boxes=cpu_batch.boxes.to(DEVICE)
    )
    cpu_images, _ = batches.finish(cpu_batch)
    gpu_images, _ = batches.finish(gpu_batch)
    assert (gpu_images.cpu() - cpu_images).abs().mean() < 1e-3


# The other commands


def test_finetune_eval_predict_and_export_run_on_the_gpu(cli, trained, stripes):
    assert DEVICE_NAME in cli("finetune", trained, "--size", "16x24", "--new_head", "true", "--out", "tuned").err
    assert DEVICE_NAME in cli("eval", "tuned", "--methods", "all", "--knn", "--out", "report").err
    assert DEVICE_NAME in cli("predict", "tuned", stripes / "val/down").err
    cli("export", "tuned", "--size", 32, "--calibration", stripes, "--out", "exported")
    timm_model = timm.create_model("local-dir:exported", pretrained=True)
    assert timm_model(torch.randn(1, 3, 32, 32)).isfinite().all()


@pytest.mark.parametrize("precision", ["bf16-mixed", FP16])
def test_adapt_runs_in_mixed_precision(cli, trained, precision):
    outcome = cli("adapt", trained, "--size", 8, "--steps", 20, "--precision", precision, "--out", "small")
    assert DEVICE_NAME in outcome.err


def test_scores_in_mixed_precision_are_near_the_cpus(cli, trained):
    def losses(folder):
        return [row["loss"] for row in read_results(folder)["rows"]]

    command = ["eval", trained, "--methods", "timm", "rescale"]
    cli(*command, "--out", "gpu")
    cli(*command, "--out", "cpu", "--device", "cpu")
    assert losses("gpu") == pytest.approx(losses("cpu"), rel=0.05)


# Position embeddings


@pytest.mark.parametrize("method", [method for method in vitpe.position.METHODS if method != "crop"])
@pytest.mark.parametrize("grid", [(14, 20), (5, 9)])
def test_resampling_matches_the_cpus(method, grid):
    table = torch.randn(1 + 14 * 14, 8)
    on_gpu = vitpe.resize_table(table.to(DEVICE), (14, 14), grid, 1, method)
    on_cpu = vitpe.resize_table(table, (14, 14), grid, 1, method)
    assert_close(on_gpu.cpu(), on_cpu, atol=1e-4, rtol=0)


def test_training_through_a_resampled_table_is_deterministic():
    model = tiny_vit().to(DEVICE)
    images = torch.randn(8, 3, 40, 24, device=DEVICE)

    def table_gradient():
        (gradient,) = torch.autograd.grad(model(images).square().sum(), model.position.weight)
        return gradient

    assert torch.equal(table_gradient(), table_gradient())


def test_a_sequence_past_its_table_leaves_the_device_usable():
    table = vitpe.position.SequenceTable(8, 4).to(DEVICE)
    with pytest.raises(ValueError, match="Position 8"):
        table.rows(torch.tensor([8], device=DEVICE))
    assert_close(table(torch.zeros(8, 4, device=DEVICE)), table.weight)


def test_a_table_loads_into_a_model_on_the_gpu():
    source = tiny_vit()
    target = vitpe.to_timm(tiny_vit().to(DEVICE), 32).half()
    vitpe.load_table(target, source)
    assert_close(target.pos_embed, source.position((8, 8)).to(DEVICE).half())


# Compiling


def test_compiled_matches_eager():
    model = tiny_vit(depth=1).to(DEVICE)
    compiled = torch.compile(model, fullgraph=True)
    for side in (16, 32, 48, 16):
        images = torch.randn(2, 3, side, side, device=DEVICE)
        assert_same_outputs(compiled(images), model(images), tolerance=1e-2)


def test_a_compiled_run_at_several_sizes_learns_and_saves_clean_keys(train):
    counters.clear()
    size_flags = ["--resolution.sizes", "[12,16,24]", "--resolution.batch_follows", "true"]
    assert "Not compiling" not in train("--trainer.compile", "true", *size_flags).err
    # The trial of the compiler, the augmentation and the model.
    assert counters["stats"]["unique_graphs"] == 3
    assert top1("run") > 70
    assert not any("_orig_mod" in key for key in weights("run"))


def test_cuda_graphs_give_the_losses_of_a_run_without_them(train):
    flags = ["--optim.name", "muon", "--resolution.grow_from", 0.75, "--augment.patch_drop", 0.25]
    flags += ["--trainer.max_epochs", 4, "--augment.policy", "trivial", "--data.batch_size", 19]
    train(*flags, out="eager")
    counters.clear()
    assert "Not compiling" not in train(*flags, "--trainer.cuda_graphs", "true").err
    assert not counters["inductor"]["cudagraph_skips"]
    assert column("run", "train_loss") == pytest.approx(column("eager", "train_loss"), rel=0.1)

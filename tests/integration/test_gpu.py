"""Run with: pytest -m gpu. With REHEARSE_GPU_TESTS=1, a CPU runs those that it can, to find mistakes in the tests."""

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
    read_csv,
    read_results,
    tiny_vit,
)
from vitpe.data.config import AugmentConfig
from vitpe.data.sampler import BatchPlan
from vitpe.data.split import Split
from vitpe.data.storage import ImageArray
from vitpe.data.train_batches import TrainBatches
from vitpe.training.classifier import Classifier

pytestmark = pytest.mark.gpu
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAME = torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU"
needs_cuda = pytest.mark.skipif(DEVICE == "cpu", reason="cannot be rehearsed")
FP16 = pytest.param("16-mixed", marks=needs_cuda)


@pytest.fixture(autouse=True)
def _no_kernels_in_a_rehearsal(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))


@pytest.fixture
def train(train):
    return lambda *more, **options: train("--trainer.max_epochs", 8, "--optim.lr", "4e-3", *more, **options)


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
@pytest.mark.parametrize("precision", [pytest.param("auto", marks=needs_cuda), "bf16-mixed", FP16, "32-true"])
def test_training_takes_the_gpu_and_learns(train, precision, optimiser):
    notes = train("--trainer.precision", precision, "--optim.name", optimiser, "--optim.ema_decay", 0.9).err
    assert NAME in notes and ("float32" if precision == "32-true" else "mixed precision") in notes
    assert read_results("run")["rows"][0]["top1"] > 80


@pytest.mark.parametrize("precision", ["bf16-mixed", FP16])
def test_the_true_gradient_is_clipped_under_mixed_precision(train, precision):
    train("--trainer.precision", precision, "--trainer.gradient_clip_val", 0.01, "--optim.betas", "[0,0.99]")
    state = read_checkpoint("run/last.ckpt")["optimizer_states"][0]["state"]
    gradient = torch.cat([entry["exp_avg"].flatten() for entry in state.values()])
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-2)


def test_streaming_through_workers_with_every_augmentation(train):
    augmentation = ("--augment.policy", "rand", "--augment.mixup", 1, "--augment.cutmix", 1, "--augment.erase", 0.2)
    train("--data.memory_gb", 0, "--data.workers", 2, *augmentation)
    assert float(read_csv("run/metrics.csv")[-1]["val_top1"]) > 50


def test_a_cache_that_is_cropped_on_the_device_trains_as_on_the_cpu(train):
    flags = ("--data.memory_gb", 0, "--data.cache", "cache", "--data.workers", 2, "--trainer.precision", "32-true")
    train(*flags, "--trainer.max_epochs", 2)
    train(*flags, "--trainer.max_epochs", 2, "--trainer.accelerator", "cpu", out="cpu")
    assert column("run", "train_loss") == pytest.approx(column("cpu", "train_loss"), rel=0.02)


def test_every_other_command_runs_on_the_gpu(cli, trained, stripes):
    assert NAME in cli("finetune", trained, "--size", "16x24", "--new_head", "true", "--out", "tuned").err
    assert NAME in cli("eval", "tuned", "--methods", "all", "--knn", "--out", "report").err
    assert NAME in cli("predict", "tuned", stripes / "val/down").err
    cli("export", "tuned", "--size", 32, "--calibration", stripes, "--out", "exported")
    assert timm.create_model("local-dir:exported", pretrained=True)(torch.randn(1, 3, 32, 32)).isfinite().all()


@pytest.mark.parametrize("precision", ["bf16-mixed", FP16])
def test_adapt_runs_in_mixed_precision(cli, trained, precision):
    assert NAME in cli("adapt", trained, "--size", 8, "--steps", 20, "--precision", precision, "--out", "small").err


def test_scores_in_mixed_precision_are_near_the_cpus(cli, trained):
    cli("eval", trained, "--methods", "timm", "rescale", "--out", "gpu")
    cli("eval", trained, "--methods", "timm", "rescale", "--out", "cpu", "--device", "cpu")
    on_gpu, on_cpu = ([row["loss"] for row in read_results(out)["rows"]] for out in ("gpu", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.05)


@pytest.mark.parametrize("policy", ["rand", "trivial"])
def test_augmentation_matches_the_cpus(policy):
    config = AugmentConfig(policy=policy, blur=0.5, erase=0.5, mixup=1, cutmix=1)
    split = Split("train", ImageArray(noise(64)), torch.arange(64).numpy())
    batches = TrainBatches(split, config, RAW, 64)
    raw = batches[BatchPlan(split.labels, (24, 32), 0)]
    moved = raw._replace(images=raw.images.to(DEVICE), labels=raw.labels.to(DEVICE), boxes=raw.boxes.to(DEVICE))
    assert (batches.finish(moved)[0].cpu() - batches.finish(raw)[0]).abs().mean() < 1e-3


@pytest.mark.parametrize("method", vitpe.position.METHODS[:-1])
@pytest.mark.parametrize("grid", [(14, 20), (5, 9)])
def test_resampling_matches_the_cpus(method, grid):
    table = torch.randn(1 + 14 * 14, 8)
    moved = vitpe.resize_table(table.to(DEVICE), (14, 14), grid, 1, method)
    assert_close(moved.cpu(), vitpe.resize_table(table, (14, 14), grid, 1, method), atol=1e-4, rtol=0)


def test_training_through_a_resampled_table_is_deterministic():
    model, images = tiny_vit().to(DEVICE), torch.randn(8, 3, 40, 24, device=DEVICE)
    gradients = [torch.autograd.grad(model(images).square().sum(), model.position.weight)[0] for _ in range(2)]
    assert torch.equal(*gradients)


def test_compiled_matches_eager():
    model = tiny_vit(depth=1).to(DEVICE)
    compiled = torch.compile(model, fullgraph=True)
    for side in (16, 32, 48, 16):
        images = torch.randn(2, 3, side, side, device=DEVICE)
        assert_same_outputs(compiled(images), model(images), 1e-2)


def test_a_compiled_run_at_several_sizes_learns_and_saves_clean_keys(train):
    counters.clear()
    sizes = ("--resolution.sizes", "[12,16,24]", "--resolution.batch_follows", "true")
    assert "Not compiling" not in train("--trainer.compile", "true", *sizes).err
    assert counters["stats"]["unique_graphs"] == 3
    assert read_results("run")["rows"][0]["top1"] > 70
    assert not any("_orig_mod" in key for key in read_checkpoint("run/last.ckpt")["state_dict"])


def test_cuda_graphs_give_the_losses_of_a_run_without_them(train):
    flags = ("--optim.name", "muon", "--resolution.grow_from", 0.75, "--augment.patch_drop", 0.25)
    flags += ("--trainer.max_epochs", 4, "--augment.policy", "trivial", "--data.batch_size", 19)
    train(*flags, out="eager")
    counters.clear()
    assert "Not compiling" not in train(*flags, "--trainer.cuda_graphs", "true").err
    assert not counters["inductor"]["cudagraph_skips"]
    assert column("run", "train_loss") == pytest.approx(column("eager", "train_loss"), rel=0.1)


@needs_cuda
def test_a_step_that_does_not_log_never_waits_for_the_gpu(train, monkeypatch):
    def between_steps(module, *_):
        # Step 4 of 48 writes no log and ends no epoch.
        torch.cuda.set_sync_debug_mode("error" if module.global_step == 3 else "default")

    precision = ("--trainer.precision", "bf16" if torch.cuda.get_device_capability() >= (8, 0) else "32")
    monkeypatch.setattr(Classifier, "on_train_batch_end", between_steps)
    try:
        # Under fp16, a step does wait.
        train(
            *EVERYTHING,
            *precision,
            "--augment.policy",
            "trivial",
            "--optim.name",
            "muon",
            "--resolution.grow_from",
            0.75,
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert read_results("run")["training"]["finished"]


@pytest.mark.parametrize("relative", ["rope", "alibi", "bias"])
def test_relative_schemes_learn_in_mixed_precision(train, relative):
    train("--model.relative", relative, "--trainer.gradient_checkpointing", "true")
    assert read_results("run")["rows"][0]["top1"] > 70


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

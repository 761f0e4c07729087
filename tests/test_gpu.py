"""Run with: pytest -m gpu"""

import shutil

import pytest
import timm
import torch
from torch.testing import assert_close

import vitpe
from tests.builders import assert_same_outputs, column, read_checkpoint, read_csv, read_results, tiny_vit
from tests.test_augment import RAW, noise
from vitpe.data.augment import augment
from vitpe.data.batches import TrainBatches
from vitpe.data.config import AugmentConfig
from vitpe.data.split import Split
from vitpe.data.timetable import Plan
from vitpe.hardware import choose_hardware

pytestmark = pytest.mark.gpu


@pytest.fixture
def train(train):
    return lambda *more, **options: train("--trainer.max_epochs", 8, "--optim.lr", "4e-3", *more, **options)


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("precision", "words"), [("auto", "mixed"), ("16-mixed", "fp16 mixed"), ("32-true", "float32")]
)
def test_training_takes_the_gpu_and_learns(train, precision, words, optimiser):
    notes = train("--trainer.precision", precision, "--optim.name", optimiser, "--optim.ema_decay", 0.9).err
    assert torch.cuda.get_device_name() in notes and words in notes
    assert read_results("run")["rows"][0]["top1"] > 80


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_the_true_gradient_is_clipped_under_mixed_precision(train, precision):
    train("--trainer.precision", precision, "--trainer.gradient_clip_val", 0.01, "--optim.betas", "[0,0.99]")
    state = read_checkpoint("run/last.ckpt")["optimizer_states"][0]["state"]
    gradient = torch.cat([entry["exp_avg"].flatten() for entry in state.values()])
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-2)


def test_fp16_is_chosen_where_bf16_is_missing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: False)
    assert choose_hardware().precision == "16-mixed"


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
    name = torch.cuda.get_device_name()
    assert name in cli("finetune", trained, "--size", "16x24", "--new_head", "true", "--out", "tuned").err
    assert name in cli("eval", "tuned", "--methods", "all", "--knn", "--out", "report").err
    assert name in cli("predict", "tuned", stripes / "val/down").err
    for precision in ("bf16-mixed", "16-mixed"):
        assert name in cli("adapt", trained, "--size", 8, "--steps", 20, "--precision", precision, "--out", "small").err
        shutil.rmtree("small")
    cli("export", "tuned", "--size", 32, "--calibration", stripes, "--out", "exported")
    assert timm.create_model("local-dir:exported", pretrained=True)(torch.randn(1, 3, 32, 32)).isfinite().all()


def test_scores_in_mixed_precision_are_near_the_cpus(cli, trained):
    cli("eval", trained, "--methods", "timm", "rescale", "--out", "gpu")
    cli("eval", trained, "--methods", "timm", "rescale", "--out", "cpu", "--device", "cpu")
    on_gpu, on_cpu = ([row["loss"] for row in read_results(out)["rows"]] for out in ("gpu", "cpu"))
    assert on_gpu == pytest.approx(on_cpu, rel=0.05)


@pytest.mark.parametrize("policy", ["rand", "trivial"])
def test_augmentation_matches_the_cpus(policy):
    config = AugmentConfig(policy=policy, blur=0.5, erase=0.5, mixup=1, cutmix=1)
    split = Split("train", noise(64), torch.arange(64).numpy())
    raw = TrainBatches(split, config, RAW)[Plan(split.labels, (24, 32), 0)]
    moved = raw._replace(images=raw.images.cuda(), labels=raw.labels.cuda(), boxes=raw.boxes.cuda())
    assert (augment(moved, config, RAW).images.cpu() - augment(raw, config, RAW).images).abs().mean() < 1e-3


def test_training_through_a_resampled_table_is_deterministic():
    model, images = tiny_vit().cuda(), torch.randn(8, 3, 40, 24, device="cuda")
    gradients = [torch.autograd.grad(model(images).square().sum(), model.position.weight)[0] for _ in range(2)]
    assert torch.equal(*gradients)


def test_compiled_matches_eager():
    model = tiny_vit(depth=1).cuda()
    compiled = torch.compile(model, fullgraph=True)
    for side in (16, 32, 48, 16):
        images = torch.randn(2, 3, side, side, device="cuda")
        assert_same_outputs(compiled(images), model(images), 1e-2)


def test_a_compiled_run_at_several_sizes_learns_and_saves_clean_keys(train):
    train("--trainer.compile", "true", "--resolution.sizes", "[12,16,24]", "--resolution.batch_follows", "true")
    assert read_results("run")["rows"][0]["top1"] > 70
    assert not any("_orig_mod" in key for key in read_checkpoint("run/last.ckpt")["state_dict"])


@pytest.mark.parametrize("relative", ["rope", "alibi", "bias"])
def test_relative_schemes_learn_in_mixed_precision(train, relative):
    train("--model.relative", relative, "--trainer.gradient_checkpointing", "true")
    assert read_results("run")["rows"][0]["top1"] > 70


def test_a_sequence_past_its_table_leaves_the_device_usable():
    table = vitpe.position.SequenceTable(8, 4).cuda()
    with pytest.raises(ValueError, match="Position 8"):
        table.rows(torch.tensor([8], device="cuda"))
    assert_close(table(torch.zeros(8, 4, device="cuda")), table.weight)


def test_a_table_loads_into_a_model_on_the_gpu():
    source = tiny_vit()
    target = vitpe.to_timm(tiny_vit().cuda(), 32).half()
    vitpe.load_table(target, source)
    assert_close(target.pos_embed, source.position((8, 8)).cuda().half())

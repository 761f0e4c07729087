import shutil
from pathlib import Path

import pytest
import torch
import yaml
from torch.testing import assert_close

import vitpe
from tests.support.builders import EVERYTHING, column, read_checkpoint, read_results, weights, write_tree
from tests.support.mishaps import interrupt_after
from vitpe.training.checkpointing import RunCheckpoint
from vitpe.training.classifier import Classifier


def test_a_run_learns_and_fills_its_folder(trained):
    names = {"config.yaml", "metrics.csv", "last.ckpt", "best.ckpt", "results.json", "results.csv", "report.html"}
    names |= {"predictions.csv", "per_class.csv"}
    assert {path.name for path in trained.iterdir()} == names
    results = read_results(trained)
    assert (results["format"], results["split"], results["rows"][0]["n"]) == (2, "val", 60)
    assert results["rows"][0]["top1"] > 80
    assert results["rows"][0]["top1"] == pytest.approx(column(trained, "val_top1")[-1], abs=1e-3)


def test_it_says_what_it_runs_on_and_ends_with_a_table(train):
    outcome = train("--sweep.sizes", "null")
    assert "CPU, float32" in outcome.err
    assert "images/s" in outcome.err
    assert [row["size"] for row in read_results("run")["rows"]] == [[side, side] for side in (8, 12, 16, 24, 32)]
    assert "size" in outcome.out and "timm" in outcome.out


def test_training_from_the_stored_config_repeats_the_run(cli, train):
    train(*EVERYTHING, "--data.limit_train", 40, "--data.classes", 2)
    cli("train", "--config", "run/config.yaml", "--out", "again")
    assert_close(weights("again"), weights("run"), rtol=0, atol=0)
    assert len(yaml.safe_load(Path("run/config.yaml").read_text())["data"]["classes"]) == 2
    train(*EVERYTHING, "--data.limit_train", 40, "--data.classes", 2, "--seed", 1, out="other")
    assert not torch.equal(weights("other")["model.position.weight"], weights("run")["model.position.weight"])


@pytest.mark.parametrize(
    "flags",
    [
        ("--optim.name", "muon", "--trainer.accumulate_grad_batches", 4),
        ("--data.memory_gb", 0, "--data.workers", 1),
    ],
)
def test_two_epochs_a_resume_and_two_more_equal_four(cli, train, monkeypatch, flags):
    flags = (*EVERYTHING, *flags, "--trainer.max_epochs", 4, "--trainer.log_every_n_steps", 1)
    train(*flags, out="whole")
    with monkeypatch.context() as patch:
        interrupt_after(2, patch)
        assert "vitpe train --resume run" in train(*flags, status=130).err
    cli("train", "--resume", "run")
    assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    for name in ("step", "lr", "train_loss", "val_top1", "table_scale"):
        assert column("run", name) == column("whole", name)


def test_a_run_stopped_before_its_first_checkpoint_resumes_from_the_start(cli, train, monkeypatch):
    train(out="whole")
    with monkeypatch.context() as patch:
        interrupt_after(0, patch)
        train(status=130)
    cli("train", "--resume", "run")
    assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


def test_resuming_a_finished_run_trains_no_further(cli, train):
    train("--trainer.max_steps", 3)
    before = weights("run")
    cli("train", "--resume", "run")
    assert_close(weights("run"), before, rtol=0, atol=0)


def test_resuming_at_another_size_points_to_finetune(cli, trained):
    assert "vitpe finetune" in cli.refusal("train", "--resume", trained, "--size", 32)
    config = Path(shutil.copytree(trained, "run"), "config.yaml")
    config.write_text(config.read_text().replace("size: 16\nseed", "size: 32\nseed"))
    assert "vitpe finetune" in cli.refusal("train", "--resume", "run")


def test_last_is_the_last_epoch_and_best_the_best(train, monkeypatch):
    original = RunCheckpoint.on_validation_end

    def worsening(callback, trainer, module):
        trainer.callback_metrics["val_top1"] = torch.tensor(90.0 - trainer.current_epoch)
        original(callback, trainer, module)

    monkeypatch.setattr(RunCheckpoint, "on_validation_end", worsening)
    train("--trainer.max_epochs", 3)
    assert [read_checkpoint(f"run/{name}.ckpt")["global_step"] for name in ("best", "last")] == [6, 18]
    assert vitpe.load("run/best.ckpt").spec.size == (16, 16)


def test_a_run_that_ends_within_an_epoch_is_validated_and_saved(train):
    train("--trainer.max_epochs", 50, "--trainer.max_steps", 8, "--trainer.check_val_every_n_epoch", 10)
    assert [read_checkpoint(f"run/{name}.ckpt")["global_step"] for name in ("best", "last")] == [8, 8]


def test_ema_keeps_up_with_a_short_run_and_the_export_says_so(cli, train):
    train("--optim.ema_decay", 0.9999, "--optim.lr", "4e-3", "--trainer.max_epochs", 9, "--trainer.max_steps", 50)
    assert column("run", "val_top1")[-1] > 70
    assert torch.equal(vitpe.load("run").position.weight, weights("run")["ema.module.position.weight"])
    assert not torch.equal(vitpe.load("run").position.weight, weights("run")["model.position.weight"])
    assert "EMA" in cli("export", "run", "--out", "out").err
    assert '"weights": "ema"' in Path("out/config.json").read_text()


def test_accumulation_keeps_the_rate_and_the_update_per_image(train):
    flags = (
        "--trainer.max_epochs",
        2,
        "--trainer.log_every_n_steps",
        1,
        "--augment.crop_scale",
        1,
        "--augment.crop_ratio",
        1,
    )
    train(*flags, "--data.batch_size", 32, out="whole")
    train(*flags, "--data.batch_size", 8, "--trainer.accumulate_grad_batches", 4)
    assert column("run", "lr") == column("whole", "lr")
    assert column("run", "train_loss") == pytest.approx(column("whole", "train_loss"), rel=1e-3)


def test_a_fused_optimiser_clips_under_mixed_precision(train):
    flags = ("--trainer.precision", "bf16-mixed", "--trainer.max_steps", 1, "--trainer.gradient_clip_val", 0.01)
    assert "bf16 mixed" in train(*flags).err
    optimiser = read_checkpoint("run/last.ckpt")["optimizer_states"][0]
    assert optimiser["param_groups"][0]["fused"]
    gradient = torch.cat([state["exp_avg"].flatten() for state in optimiser["state"].values()]) / 0.1
    assert gradient.norm().item() == pytest.approx(0.01, rel=1e-3)


def test_a_limited_validation_samples_every_class(train, monkeypatch):
    seen, original = [], Classifier.validation_step

    def step(module, batch, index):
        seen.extend(batch[1].tolist())
        original(module, batch, index)

    monkeypatch.setattr(Classifier, "validation_step", step)
    train("--trainer.limit_val_batches", 1)
    assert len(seen) == 16 and set(seen) == {0, 1, 2}


def test_validation_is_not_augmented_and_may_come_before_a_step_at_its_size(train):
    sizes = ("--resolution.sizes", "[12,20]", "--resolution.val_sizes", "[12,20]")
    train(*EVERYTHING, *sizes, "--trainer.num_sanity_val_steps", 1, "--augment.flip", 0.5)
    assert column("run", "val_loss") == [pytest.approx(read_results("run")["native"]["loss"], rel=1e-4)]


def test_a_batch_larger_than_the_set_trains_with_mixup(train):
    train("--data.batch_size", 500, "--data.limit_train", 7, "--augment.mixup", 1)
    assert read_checkpoint("run/last.ckpt")["global_step"] == 1


def test_accuracy_is_over_images_and_not_classes(train):
    # Identical images, so the model can only learn to always say a.
    write_tree(
        "set", *(f"{split}/{'a' if index else 'b'}/{index}.png" for split in ("train", "val") for index in range(10))
    )
    train("--data.dataset", "set", "--trainer.max_epochs", 5, "--optim.lr", 0.01)
    assert column("run", "val_top1")[-1] == read_results("run")["rows"][0]["top1"] == 90


@pytest.mark.parametrize("memory_gb", [1, 0])
def test_bad_files_are_named_and_left_out(train, stripes, memory_gb):
    shutil.copytree(stripes, "set")
    for name in ("train/down/empty.jpg", "val/down/empty.jpg"):
        Path("set", name).touch()
    Path("set/train/down/half.png").write_bytes(Path("set/train/down/0.png").read_bytes()[:300])
    notes = train("--data.dataset", "set", "--data.memory_gb", memory_gb, "--data.batch_size", 1).err
    assert notes.count("train/down/empty.jpg") == notes.count("half.png") == 1
    results = read_results("run")
    assert (results["rows"][0]["n"], results["images"], len(results["unreadable"])) == (60, 61, 1)


def test_a_loss_that_is_not_finite_stops_the_run_before_it_saves(train, monkeypatch):
    original = Classifier.training_step
    monkeypatch.setattr(
        Classifier, "training_step", lambda module, *args: original(module, *args) / (1 - module.current_epoch)
    )
    assert "finite at step 7" in train("--trainer.max_epochs", 2, status=2).err
    assert all(value.isfinite().all() for value in weights("run").values())


def test_a_compiled_run_at_many_sizes_matches_eager_with_few_graphs(train, monkeypatch):
    graphs, real = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend=counting, fullgraph=True))
    flags = ("--resolution.range", "[8,28]", "--resolution.aspect", 1.5, "--resolution.batch_follows", "true")
    flags += ("--resolution.max_patches", 20)
    train(*flags, "--trainer.max_epochs", 2, out="eager")
    train(*flags, "--trainer.max_epochs", 2, "--trainer.compile", "true")
    assert weights("run").keys() == weights("eager").keys()
    assert column("run", "train_loss") == pytest.approx(column("eager", "train_loss"), rel=1e-3)
    assert len(graphs) == 3


def test_tensorboard_by_name(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train("--trainer.logger", "tensorboard")
    events = EventAccumulator("run/tensorboard").Reload()
    assert events.Scalars("val_top1")[-1].value == pytest.approx(column("run", "val_top1")[-1], abs=1e-3)


def test_fan_in_starts_the_first_mlp_matrix_at_unit_gain(train):
    train("--model.mlp_init", "fan_in", "--optim.lr", 0, "--trainer.max_steps", 1)
    mlp = vitpe.load("run").backbone.blocks[1].mlp
    assert_close(
        torch.stack([mlp.fc1.weight.std(), mlp.fc2.weight.std()]), torch.tensor([32**-0.5, 0.02]), rtol=0.05, atol=0
    )

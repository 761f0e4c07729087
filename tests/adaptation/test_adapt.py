"""`adapt` to a size: what it learns, its budgets, and being stopped."""

import shlex
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.testing import assert_close

import vitpe
from tests.support.builders import (
    assert_same_outputs,
    column,
    read_adaptation,
    read_results,
    save_timm,
    tiny_timm,
    tiny_vit,
)
from tests.support.mishaps import interrupt_at
from vitpe.adaptation import school
from vitpe.adaptation.data import DistillationDataModule
from vitpe.adaptation.module import DistillationModule
from vitpe.adaptation.targets import TargetStream
from vitpe.evaluation.inference import pool_to_grid


def exported(folder):
    return vitpe.load(folder).checksum()


@pytest.mark.parametrize(("size", "measure"), [("8", "agreement"), ("12x24", "agreement"), ("32", "patch_agreement")])
def test_adapting_brings_a_model_nearer_its_native_self(cli, stripes, size, measure):
    source = save_timm(tiny_timm(num_classes=0), "source")
    flags = ("--size", size, "--data.dataset", stripes / "train", "--steps", 60, "--out", "adapted")
    assert "held-out" in cli("adapt", source, *flags).out
    adapted = read_adaptation("adapted")
    assert (adapted["kept"], adapted["steps"], adapted["images"] + adapted["held_out"]) == ("adapted", 60, 96)
    assert column("adapted/adaptation", "val_agreement") and len(column("adapted/adaptation", "train_loss")) > 5
    assert sorted(path.name for path in Path("adapted/adaptation").iterdir()) == ["metrics.csv", "report.html"]
    opening = Path("adapted/adaptation/report.html").read_text().partition("<h2>")[0]
    assert f"native model is {adapted['agreement']['adapted']:.1f} out of 100" in opening

    cli("eval", source, "adapted", "--sizes", size, "--methods", "auto", "--data.dataset", stripes, "--out", "report")
    before, after = (row[measure] for row in read_results("report")["rows"])
    assert after > before
    images = torch.randn(2, 3, *adapted["size"])
    stock = timm.create_model("local-dir:adapted", pretrained=True).eval()
    assert_same_outputs(stock(images), vitpe.load("adapted")(images))


def test_a_new_patch_size_ends_in_stock_timm(trained):
    model = vitpe.adapt(trained, size=16, patch=8, steps=3, out="adapted")
    stock, images = timm.create_model("local-dir:adapted", pretrained=True).eval(), torch.randn(2, 3, 16, 16)
    assert (stock.patch_embed.patch_size, stock.pos_embed.shape[1]) == ((8, 8), 5)
    assert_same_outputs(stock(images), model(images))


@pytest.mark.parametrize(("number", "memory"), [(signal.SIGINT, 2), (signal.SIGTERM, 0)])
def test_a_stopped_job_writes_a_model_and_resumes_to_the_same_weights(cli, trained, monkeypatch, number, memory):
    # With no memory, the lessons come in many rounds.
    monkeypatch.setattr("vitpe.adaptation.teacher._MOST_CHUNK", 24)
    monkeypatch.setattr("vitpe.adaptation.distiller._FREE_PASSES", 2)
    flags = ("adapt", trained, "--size", 8, "--steps", 40, "--data.memory_gb", memory, "--out")
    assert "images of 'train'" in cli(*flags, "whole").err
    assert read_adaptation("whole")["kept"] == "adapted" and read_adaptation("whole")["lessons"] >= 80

    interrupt_at(monkeypatch, 25, number)
    stopped = cli.attempt(*flags, "my job")
    record = read_adaptation("my job")
    assert (stopped.status, record["finished"], record["kept"], record["steps"]) == (128 + number, False, "adapted", 26)
    assert vitpe.load("my job").size == (8, 8) and exported("my job") != exported("whole")
    assert "--resume 'my job'" in cli.refusal(*flags, "my job")
    assert "takes no steps" in cli.refusal("adapt", "--resume", "my job", "--steps", 50)

    cli(*shlex.split(stopped.err.partition("To go on: vitpe ")[2].splitlines()[0]))
    assert exported("my job") == exported("whole") and read_adaptation("my job") == read_adaptation("whole")
    assert column("my job/adaptation", "train_loss") == column("whole/adaptation", "train_loss")
    assert "has finished" in cli.refusal("adapt", "--resume", "my job")


def test_a_job_stopped_before_it_trains_writes_auto_and_can_go_on(cli, trained, monkeypatch):
    with monkeypatch.context() as patched:
        # Not the signal itself, which is ignored where a shell has started the suite in the background.
        patched.setattr(TargetStream, "teach", lambda *_: signal.default_int_handler(signal.SIGINT, None))
        assert cli.attempt("adapt", trained, "--size", 8, "--steps", 5, "--out", "job").status == 130
    assert (read_adaptation("job")["kept"], vitpe.load("job").size) == ("auto", (8, 8))
    cli("adapt", "--resume", "job")
    assert read_adaptation("job")["steps"] == 5


def test_a_resume_notices_other_images_or_weights(trained, stripes, monkeypatch):
    model = vitpe.load(trained)
    shutil.copytree(stripes / "train", "photos")
    interrupt_at(monkeypatch, 2)
    assert not vitpe.adapt(model, "photos", size=8, steps=6, out="job").provenance.history["adapted"]["finished"]
    with pytest.raises(ValueError, match="model in memory"):
        vitpe.adapt(resume="job")
    other = vitpe.load(trained)
    other.backbone.cls_token.data += 1
    with pytest.raises(ValueError, match="cannot go on unchanged"):
        vitpe.adapt(other, resume="job")
    Path("photos/down/0.png").rename("0.png")
    with pytest.raises(ValueError, match=r"now has .* 95 images"):
        vitpe.adapt(model, resume="job")
    Path("0.png").rename("photos/down/0.png")
    assert vitpe.adapt(model, resume="job").provenance.history["adapted"]["steps"] == 6


@pytest.mark.parametrize("factor", [-1, torch.nan])
def test_a_result_worse_than_auto_is_never_returned(cli, trained, monkeypatch, factor):
    step = DistillationModule.training_step
    monkeypatch.setattr(DistillationModule, "training_step", lambda *arguments: factor * step(*arguments))
    assert "did not improve" in cli("adapt", trained, "--size", 12, "--steps", 30, "--out", "adapted").out
    assert read_adaptation("adapted")["kept"] == "auto"
    assert_close(vitpe.load("adapted").backbone.norm.state_dict(), vitpe.load(trained).backbone.norm.state_dict())


def test_labels_tell_whether_training_helped(cli, trained):
    printed = cli("adapt", trained, "--size", 8, "--steps", 40, "--out", "small").out
    check = read_adaptation("small")["by_labels"]
    native, adapted = (
        vitpe.evaluate(model, sizes=[size], methods="timm").rows[0] for model, size in ((trained, 16), ("small", 8))
    )
    assert [check["native"], check["adapted"]] == pytest.approx([native.top1, adapted.top1])
    assert check["change"]["points"] == pytest.approx(check["adapted"] - check["auto"]) and check["change"]["won"]
    assert f"to {check['adapted']:.1f}%" in printed


def test_the_clock_ends_training_with_the_rate_run_down(cli, trained, monkeypatch):
    now, batch = [0.0], DistillationDataModule.batch

    def a_second_a_step(course, step):
        now[0] += 1
        return batch(course, step)

    monkeypatch.setattr("time.monotonic", lambda: now[0])
    monkeypatch.setattr(DistillationDataModule, "batch", a_second_a_step)
    cli("adapt", trained, "--size", 8, "--minutes", 0.5, "--data.memory_gb", 0.001, "--out", "adapted")
    rates = column("adapted/adaptation", "lr")
    assert read_adaptation("adapted")["steps"] == 30 and rates[-1] < 0.1 * max(rates)


@pytest.mark.parametrize(("passes", "full_steps"), [(30, 15), (200, 20)])
def test_only_a_long_job_is_held_near_its_start(trained, monkeypatch, passes, full_steps):
    """Under a steady gradient Adam moves by its rate, which is half its peak on average. Decay leaves 20 such steps."""
    start, moved = vitpe.load(trained).backbone.norm.bias, []

    def steady(module, *_):
        bias = module.student.backbone.norm.bias
        moved.append((start - bias).mean().item())
        return bias.sum()

    monkeypatch.setattr(DistillationModule, "training_step", steady)
    vitpe.adapt(trained, {"batch_size": 80}, size=8, steps=passes, out="adapted")
    assert read_adaptation("adapted")["images"] == 80
    assert moved[-1] / 2e-3 == pytest.approx(full_steps, rel=0.15)


def test_a_spent_time_budget_still_ends_in_a_model(cli, trained, monkeypatch):
    clock = iter(range(0, 10**6, 100))
    monkeypatch.setattr("time.monotonic", lambda: next(clock))
    cli("adapt", trained, "--size", 8, "--minutes", 1, "--out", "adapted")
    assert (read_adaptation("adapted")["steps"], vitpe.load("adapted").size) == (0, (8, 8))


def test_more_images_train_more_of_the_weights(trained, monkeypatch):
    def changed_ranks():
        new, old = (each.backbone.blocks for each in (vitpe.adapt(trained, size=8, steps=30), vitpe.load(trained)))
        changes = (ours.mlp.fc1.weight - theirs.mlp.fc1.weight for ours, theirs in zip(new, old, strict=True))
        return [int(torch.linalg.matrix_rank(change, atol=1e-5)) for change in changes]

    assert changed_ranks() == [0, 0]
    capacity_for = school.capacity_for
    monkeypatch.setattr(school, "capacity_for", lambda model, images: capacity_for(model, 5_000))
    assert changed_ranks() == [16, 0]
    monkeypatch.setattr(school, "capacity_for", lambda model, images: capacity_for(model, 10**6))
    assert min(changed_ranks()) > 16


def test_unreadable_images_are_left_out_and_too_few_are_refused(cli, trained, stripes):
    shutil.copytree(stripes / "train", "photos")
    for path in Path("photos/down").iterdir():
        path.write_bytes(b"broken")
    flags = ("--size", 8, "--steps", 9, "--data.dataset", "photos", "--data.max_unreadable", 0.4)
    assert "Left out" in cli("adapt", trained, *flags, "--out", "a").err
    shutil.rmtree("photos/plain")
    assert "32 readable images" in cli.refusal("adapt", trained, "--size", 8, "--data.dataset", "photos")
    assert not Path("runs").exists()


@pytest.mark.parametrize("plain", [True, False])
def test_lessons_are_cropped_only_if_the_teacher_sees_a_crop_as_it_sees_the_whole(monkeypatch, plain):
    rng, batch, same = np.random.default_rng(0), DistillationDataModule.batch, []
    Path("images").mkdir()
    for number in range(48):
        pixels = rng.integers(256, size=(1, 1, 3) if plain else (4, 4, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((16, 16), Image.Resampling.BICUBIC).save(f"images/{number}.png")

    def watched(course, step):
        shown, outputs = batch(course, step), course.lessons_at(step).outputs
        lessons = course.lessons_at(step).take(torch.cdist(shown.outputs, outputs).argmin(1))
        same.append(torch.allclose(shown.tokens, pool_to_grid(lessons.tokens, course.grid).float(), atol=0.01))
        return shown

    monkeypatch.setattr(DistillationDataModule, "batch", watched)
    vitpe.adapt(tiny_vit(), "images", size=20, steps=2, flip=False)
    assert same == [not plain] * 2

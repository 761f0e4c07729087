"""A training step keeps its tensors on the device, and never makes the host wait. The meta device plays the GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as TF

from tests.support.builders import tiny_vit
from tests.support.pretend_gpu import META, MIXES_DEVICES, WAITS, MetaHardware, Watch, watch_training
from tests.support.recipes import GPU_RECIPES, QUICK_RECIPE, RECIPE_CASES
from vitpe.adaptation.data import DistillationDataModule
from vitpe.adaptation.module import DistillationModule
from vitpe.adaptation.schedule import DistillationSchedule
from vitpe.adaptation.student import TrainableWeights, create_student
from vitpe.adaptation.targets import TargetStream, TeacherTargets, forward_activations
from vitpe.config.parsing import read_config
from vitpe.data.config import DataConfig
from vitpe.data.split import Split
from vitpe.evaluation.auto import initial_resize
from vitpe.models.resize import resize_model


def test_the_recipes_are_found():
    assert {QUICK_RECIPE, "vit_small_any_size.yaml", "imagenet_subset.yaml", "finetune_384.yaml"} <= set(GPU_RECIPES)


@pytest.mark.parametrize(
    ("kind", "operation"),
    [
        (WAITS, lambda values: values.sum().item()),
        (WAITS, lambda values: values.nonzero()),
        (WAITS, lambda values: values.tolist()),
        (WAITS, lambda values: torch.ones(2).to(META)),
        (WAITS, lambda values: values.new_tensor([1, 2])),
        (WAITS, lambda values: TF.adjust_sharpness(values, 0.0)),
        (MIXES_DEVICES, lambda values: values[torch.tensor([0])]),
    ],
)
def test_the_watch_sees_each_kind_of_fault(kind, operation):
    with Watch() as watch:
        operation(torch.ones(2, 3, 4, 4, device=META))
    assert kind in [fault.kind for fault in watch.faults]


@pytest.mark.parametrize("name", RECIPE_CASES)
def test_a_step_stays_on_the_device_and_never_waits_unless_it_logs(name, run_recipe):
    num_watched_steps = 9
    accumulation = min(read_config(name)["trainer"].get("accumulate_grad_batches", 1), 2)
    flags = ["--data.batch_size", 2, "--trainer.accumulate_grad_batches", accumulation, "--trainer.compile", "false"]
    flags += ["--trainer.max_epochs", 1, "--trainer.max_steps", num_watched_steps + 1]
    watch, logging_steps = watch_training(lambda: run_recipe(name, *flags), num_watched_steps)

    quiet_steps = set(range(1, num_watched_steps + 1)) - logging_steps
    assert len(quiet_steps) >= 4
    assert watch.operators > 2_000
    assert [fault for fault in watch.faults if fault.step in quiet_steps] == []
    assert [fault for fault in watch.faults if fault.kind == MIXES_DEVICES] == []


@pytest.mark.parametrize(("size", "dense"), [(8, False), (32, True)])
def test_a_step_of_adapt_stays_on_the_device_and_never_waits(size, dense, monkeypatch):
    num_images = 20
    batch_size = 8
    teacher = tiny_vit()
    pixels = torch.randint(256, (num_images, 3, 16, 16), dtype=torch.uint8)
    with torch.no_grad():
        activations = forward_activations(teacher, pixels, dense)
    activations = activations._replace(outputs=activations.outputs.softmax(1))
    targets = TeacherTargets(*(tensor.to(META) for tensor in (pixels, *activations)))

    start = resize_model(teacher, initial_resize(teacher, (size, size)))
    # The targets are given, so no image is read.
    split = Split.from_files("train", "", ["unread.png"])
    stream = TargetStream(
        teacher, start, split, DataConfig(), MetaHardware(META, torch.float32), dense=dense, flip=True
    )
    trainable = TrainableWeights(depth_share=0.5, lora_rank=4)
    schedule = DistillationSchedule(
        batch_size, [num_images], None, steps_per_epoch=5, num_samples=40, trainable=trainable, cropped=True
    )
    # A round's weights are worked out once, on the host, which a tensor with no values cannot reach.
    monkeypatch.setattr("vitpe.adaptation.data.balancing_weights", lambda *_: np.ones(num_images))
    data = DistillationDataModule(stream, start, schedule, first_round=targets, progress=lambda: 0.5)

    student, param_groups = create_student(start, trainable, seed=0)
    module = DistillationModule(
        student,
        param_groups,
        val_set=SimpleNamespace(dense=dense),
        sample=targets,
        progress=lambda: 0.5,
        global_batch_size=batch_size,
        num_images=num_images,
        num_samples=40,
    ).to(META)

    with Watch() as watch:
        for step in range(4):
            module.training_step(data.batch(step), step).backward()
    assert watch.operators > 500
    assert watch.faults == []

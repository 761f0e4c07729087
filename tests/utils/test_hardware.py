"""Choosing the device and the precision, on fake GPUs and a fake CPU with bf16."""

import os
import re

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

import vitpe
from tests.support.builders import RELATIVE, assert_same_outputs, read_results, tiny_vit
from vitpe.config.schema import RunConfig, TrainerConfig
from vitpe.errors import UserError
from vitpe.training.resume import resume_precision
from vitpe.utils import hardware
from vitpe.utils.hardware import choose_hardware, to_device

# GPUs


@pytest.fixture
def fake_gpus(monkeypatch):
    """Makes torch list GPUs, and returns the list of the indices of those on which a kernel is then run."""

    def install(capability=(9, 0), count=1, driver_error=None, kernel_error=None):
        used_indices = []
        torch_ones = torch.ones

        def fail_with(message):
            if message is not None:
                raise RuntimeError(f"{message}\nCompile with TORCH_USE_CUDA_DSA")

        def get_device_capability(device):
            fail_with(driver_error)
            return capability

        def ones(*args, device=None, **kwargs):
            if "cuda" not in str(device):
                return torch_ones(*args, device=device, **kwargs)
            fail_with(kernel_error)
            used_indices.append(device.index)
            return torch_ones(*args, **kwargs)

        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_device_capability)
        monkeypatch.setattr(torch, "ones", ones)
        return used_indices

    return install


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("driver_error", "The NVIDIA driver on your system is too old"), ("kernel_error", "no kernel image is available")],
)
def test_a_listed_gpu_that_cannot_run_is_refused_with_the_cause_and_both_fixes(fault, cause, fake_gpus, cli, trained):
    fake_gpus(capability=(6, 0), **{fault: cause})
    for command in (("train", "--config", "quickstart.yaml"), ("eval", trained)):
        message = cli.refusal(*command)
        assert cause in message
        assert "pytorch.org" in message
        assert "--device cpu" in message
        assert "DSA" not in message
    assert choose_hardware("cpu").device.type == "cpu"
    with pytest.raises(UserError, match=cause):
        choose_hardware("cuda", "32-true")


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "16-mixed"), ((8, 0), "bf16-mixed")])
def test_a_gpu_gets_the_half_precision_that_it_has(capability, precision, fake_gpus):
    fake_gpus(capability)
    assert choose_hardware().with_auto_precision(tiny_vit()).precision == precision


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "16-mixed"), ((9, 0), "bf16-mixed")])
def test_a_bf16_run_resumes_in_a_precision_that_the_gpu_has(capability, precision, fake_gpus):
    fake_gpus(capability)
    config = RunConfig(trainer=TrainerConfig(precision="bf16-mixed"))
    assert resume_precision(config, trained=config) == precision


@pytest.mark.parametrize(
    "environment", [{"SLURM_NTASKS": "8", "SLURM_LOCALID": "5"}, {"LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "5"}]
)
def test_each_rank_tries_its_own_gpu_and_no_other(environment, fake_gpus, monkeypatch):
    used_indices = fake_gpus(count=8)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert choose_hardware().device == torch.device("cuda", 5)
    choose_hardware("cuda:0")
    assert used_indices == [5]


def test_cublas_is_made_deterministic_before_a_fine_tunes_first_forward_pass(trained, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    values = set()

    def record_value(module, inputs):
        values.add(os.environ.get("CUBLAS_WORKSPACE_CONFIG"))

    with register_module_forward_pre_hook(record_value):
        vitpe.finetune(trained, {"size": 8, "trainer.max_steps": 1, "trainer.deterministic": True, "sweep.sizes": [8]})
    assert values == {":4096:8"}
    assert "CUBLAS_WORKSPACE_CONFIG" not in os.environ


@pytest.mark.parametrize(
    ("device", "expected_calls"),
    [("cuda", ["pin_memory", "non-blocking copy"]), ("mps", ["blocking copy"]), ("cpu", ["blocking copy"])],
)
def test_a_copy_to_the_device_is_non_blocking_only_where_that_is_safe(device, expected_calls):
    calls = []

    class FakeTensor:
        is_cpu = True

        def pin_memory(self):
            calls.append("pin_memory")
            return self

        def to(self, device, non_blocking):
            calls.append("non-blocking copy" if non_blocking else "blocking copy")

    to_device(FakeTensor(), torch.device(device))
    assert calls == expected_calls


# bf16 on a CPU


@pytest.mark.parametrize(
    ("has_bf16", "embed_dim", "requested", "expected"),
    [
        (True, 128, "auto", "bf16-mixed"),
        (True, 32, "auto", "32-true"),
        (False, 128, "auto", "32-true"),
        (True, 128, "32-true", "32-true"),
        (False, 32, "bf16", "bf16-mixed"),
    ],
)
def test_auto_is_bf16_if_the_cpu_has_it_and_the_model_is_large(has_bf16, embed_dim, requested, expected, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: has_bf16)
    chosen = choose_hardware("auto", requested).with_auto_precision(tiny_vit(embed_dim=embed_dim))
    assert chosen.precision == expected
    assert ("(auto: " in chosen.description) == (requested == "auto")


AUTO_CHOSE_BF16 = "bf16 mixed precision (auto: this CPU has bf16 instructions)"


@pytest.fixture
def bf16_cpu(monkeypatch):
    """A CPU with bf16 instructions, on which even the tests' models count as large."""
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(hardware, "_MIN_PARAMETERS_FOR_BF16", 1)


@pytest.mark.slow
def test_the_commands_that_train_say_what_auto_chose(bf16_cpu, train, cli, trained):
    assert AUTO_CHOSE_BF16 in train("--trainer.max_steps", 1).err
    assert (
        AUTO_CHOSE_BF16 in cli("finetune", trained, "--size", 8, "--trainer.max_steps", 1, "--sweep.sizes", "[8]").err
    )
    assert AUTO_CHOSE_BF16 in cli("adapt", trained, "--size", 8, "--steps", 1).err


def test_eval_and_predict_say_what_auto_chose(bf16_cpu, cli, trained, stripes):
    assert AUTO_CHOSE_BF16 in cli("eval", trained, "--sizes", 16, "--methods", "timm", "--out", "report").err
    assert read_results("report")["hardware"] == "CPU, bf16 mixed precision"
    assert AUTO_CHOSE_BF16 in cli("predict", trained, stripes / "val/down/0.png").err


def test_export_calibrates_in_bf16_but_verifies_in_float32(bf16_cpu, cli, trained, stripes):
    outcome = cli("export", trained, "--size", 8, "--calibration", stripes, "--out", "exported")
    assert AUTO_CHOSE_BF16 in outcome.err
    difference = re.search(r"vitpe's by (\S+)", outcome.out)[1]
    assert float(difference) < 1e-5


@pytest.mark.parametrize("args", [{}, {"qk_norm": True, "init_values": 0.5}, {"global_pool": "avg"}])
def test_training_in_bf16_on_a_cpu_gives_timms_outputs_without_the_fused_kernel(args, monkeypatch):
    model = tiny_vit(**args)
    images = torch.randn(4, 3, 16, 16)
    expected = vitpe.to_timm(model)(images)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    with torch.autocast("cpu"):
        assert_same_outputs(model(images, prune_last_block=True).float(), expected, tolerance=0.03)


@pytest.mark.parametrize("scheme", RELATIVE, ids=lambda scheme: "-".join(scheme.values()))
def test_unfused_attention_applies_each_relative_scheme(scheme, monkeypatch):
    model = tiny_vit(position="none", scheme=scheme)
    images = torch.randn(2, 3, 16, 24)
    expected = model(images)
    monkeypatch.setattr("vitpe.models.attention.fused_attention_is_slow", lambda tokens: True)
    assert_same_outputs(model(images), expected)

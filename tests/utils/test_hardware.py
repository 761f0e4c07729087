import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from vitpe.config.stored import as_it_was_trained

import vitpe
from tests.support.builders import RELATIVE, assert_same_outputs, read_results, tiny_vit, weights
from vitpe.config.schema import RunConfig, TrainerConfig
from vitpe.errors import UserError
from vitpe.training.optim import orthogonalize
from vitpe.utils import hardware
from vitpe.utils.hardware import choose_hardware, to_device


@pytest.fixture
def card(monkeypatch):
    """Lists one GPU, whose first kernel gives what `kernel` gives."""

    def install(capability, kernel=lambda: torch.zeros(1)):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability())
        ones = torch.ones
        monkeypatch.setattr(
            torch, "ones", lambda *args, **options: kernel() if "cuda" in str(options) else ones(*args, **options)
        )

    return install


@pytest.fixture
def bf16_cpu(monkeypatch):
    """A CPU with bf16 instructions, on which even the tests' models count as large."""
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: True)
    monkeypatch.setattr(hardware, "_LEAST_PARAMETERS_FOR_BF16", 1)


def failing(text):
    def fail():
        raise RuntimeError(f"{text}\nCompile with TORCH_USE_CUDA_DSA")

    return fail


@pytest.mark.parametrize(
    ("cause", "capability", "kernel"),
    [
        ("driver on your system is too old", failing("The NVIDIA driver on your system is too old"), None),
        ("no kernel image", lambda: (6, 0), failing("no kernel image is available")),
    ],
)
def test_a_listed_gpu_that_cannot_run_gives_its_cause_and_both_cures(cause, capability, kernel, card, cli, trained):
    card(capability, kernel)
    for command in (("train", "--config", "quickstart.yaml"), ("eval", trained)):
        message = cli.refusal(*command)
        assert cause in message and "pytorch.org" in message and "--device cpu" in message and "DSA" not in message
    assert choose_hardware("cpu").device.type == "cpu"
    with pytest.raises(UserError):
        choose_hardware("cuda", "32-true")


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "16-mixed"), ((8, 0), "bf16-mixed")])
def test_a_gpu_gets_the_half_precision_that_it_has(capability, precision, card):
    card(lambda: capability)
    assert choose_hardware().with_auto_precision(tiny_vit()).precision == precision


@pytest.mark.parametrize(
    "environment", [{"SLURM_NTASKS": "8", "SLURM_LOCALID": "5"}, {"LOCAL_WORLD_SIZE": "8", "LOCAL_RANK": "5"}]
)
def test_each_task_of_a_job_probes_its_own_gpu_and_no_other(environment, card, monkeypatch):
    card(lambda: (9, 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    probed = []
    monkeypatch.setattr(torch, "ones", lambda size, device: probed.append(device.index) or torch.zeros(size))
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert choose_hardware().device == torch.device("cuda", 5)
    choose_hardware("cuda:0")
    assert probed == [5]


def test_deterministic_cublas_is_prepared_for_before_a_fine_tunes_first_product(trained, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    seen = set()
    hook = torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: seen.add(os.environ.get("CUBLAS_WORKSPACE_CONFIG"))
    )
    with hook:
        vitpe.finetune(trained, {"size": 8, "trainer.max_steps": 1, "trainer.deterministic": True, "sweep.sizes": [8]})
    assert seen == {":4096:8"} and "CUBLAS_WORKSPACE_CONFIG" not in os.environ


@pytest.mark.parametrize(("capability", "precision"), [((7, 5), "16-mixed"), ((9, 0), "bf16-mixed")])
def test_a_bf16_run_resumes_in_a_precision_that_the_card_has(capability, precision, card):
    card(lambda: capability)
    config = RunConfig(trainer=TrainerConfig(precision="bf16-mixed"))
    assert as_it_was_trained(config, config.to_settings(), Path("run")).trainer.precision == precision


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e4])
@pytest.mark.parametrize(("dtype", "most"), [(torch.float16, 0.005), (torch.bfloat16, 0.04)])
def test_muon_in_half_precision_is_near_float32_whatever_the_gradients_scale(dtype, most, scale):
    matrices = scale * torch.randn(2, 48, 96)
    exact = orthogonalize(matrices)
    assert (orthogonalize(matrices, dtype) - exact).norm() < most * exact.norm()


@pytest.mark.parametrize(("device", "expected"), [("cuda", ["pinned", True]), ("mps", [False]), ("cpu", [False])])
def test_a_copy_goes_on_in_the_background_only_where_that_is_safe(device, expected):
    calls = []

    class Spy:
        is_cpu = True

        def pin_memory(self):
            calls.append("pinned")
            return self

        def to(self, device, non_blocking):
            calls.append(non_blocking)

    to_device(Spy(), torch.device(device))
    assert calls == expected


@pytest.mark.parametrize(
    ("has_bf16", "width", "asked", "chosen"),
    [
        (True, 128, "auto", "bf16-mixed"),
        (True, 32, "auto", "32-true"),
        (False, 128, "auto", "32-true"),
        (True, 128, "32-true", "32-true"),
        (False, 32, "bf16", "bf16-mixed"),
    ],
)
def test_a_cpu_takes_bf16_if_it_has_it_and_the_model_is_large(has_bf16, width, asked, chosen, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: has_bf16)
    found = choose_hardware("auto", asked).with_auto_precision(tiny_vit(embed_dim=width))
    assert found.precision == chosen
    assert ("(auto: " in found.description) == (asked == "auto")


def test_every_command_says_its_choice_and_export_compares_in_float32(bf16_cpu, train, cli, trained, stripes):
    exported = cli("export", trained, "--size", 8, "--calibration", stripes, "--out", "exported")
    outcomes = [
        train(),
        cli("finetune", trained, "--size", 8, "--trainer.max_steps", 1, "--sweep.sizes", "[8]"),
        cli("eval", trained, "--sizes", 16, "--methods", "timm", "--out", "report"),
        cli("adapt", trained, "--size", 8, "--steps", 1),
        cli("predict", trained, stripes / "val/down/0.png"),
        exported,
    ]
    assert all("bf16 mixed precision (auto: this CPU has bf16 instructions)" in each.err for each in outcomes)
    assert read_results("report")["hardware"] == "CPU, bf16 mixed precision"
    assert float(exported.out.partition("vitpe's by ")[2].split()[0]) < 1e-5


STOP = ("--trainer.max_time", "00:00:00:00", "--optim.name", "muon")
GO_ON = ("train", "--resume", "run", "--trainer.max_time", "null")


@pytest.mark.parametrize("began_with_bf16", [True, False])
def test_a_run_resumes_in_the_precision_that_it_began_in(began_with_bf16, bf16_cpu, train, cli, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: began_with_bf16)
    train(*STOP[2:], out="whole")
    train(*STOP)
    monkeypatch.setattr(hardware, "cpu_has_bf16", lambda: not began_with_bf16)
    cli(*GO_ON, "--trainer.precision", "auto")
    assert all(torch.equal(value, weights("whole")[key]) for key, value in weights("run").items())


def test_a_precision_that_a_resume_names_lasts(train, cli):
    train(*STOP)
    cli("train", "--resume", "run", "--trainer.precision", "bf16")
    cli(*GO_ON)
    assert read_results("run")["hardware"] == "CPU, bf16 mixed precision"


def test_a_run_that_stored_auto_resumes_in_float32_on_a_cpu(bf16_cpu, cli):
    shutil.copytree((Path(__file__).parents[1] / "format_1"), ".", dirs_exist_ok=True)
    assert yaml.safe_load(Path("stopped/config.yaml").read_text())["trainer"]["precision"] == "auto"
    cli("train", "--resume", "stopped", "--trainer.max_time", "null")
    assert read_results("stopped")["hardware"] == "CPU, float32"


def test_a_run_that_began_in_fp16_goes_on_without_its_gpu(train, cli):
    train(*STOP)
    content = torch.load("run/last.ckpt")
    content["vitpe"]["recipe"]["trainer"]["precision"] = "16-mixed"
    torch.save(content, "run/last.ckpt")
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("32-true", "16-mixed"))
    assert "It goes on in float32" in cli("train", "--resume", "run").err
    cli(*GO_ON)
    assert read_results("run")["training"]["finished"]


@pytest.mark.parametrize("args", [{}, {"qk_norm": True, "init_values": 0.5}, {"global_pool": "avg"}])
def test_training_in_bf16_on_a_cpu_gives_timms_outputs_without_the_fused_kernel(args, monkeypatch):
    model, images = tiny_vit(**args), torch.randn(4, 3, 16, 16)
    expected = vitpe.to_timm(model)(images)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", None)
    with torch.autocast("cpu"):
        assert_same_outputs(model(images, prune_last_block=True).float(), expected, 0.03)


@pytest.mark.parametrize("scheme", RELATIVE, ids=lambda scheme: "-".join(scheme.values()))
def test_unfused_attention_applies_each_relative_scheme(scheme, monkeypatch):
    model, images = tiny_vit(position="none", scheme=scheme), torch.randn(2, 3, 16, 24)
    expected = model(images)
    monkeypatch.setattr("vitpe.models.attention.fused_attention_is_slow", lambda tokens: True)
    assert_same_outputs(model(images), expected)

"""Choosing the device and precision, and launching the processes of a distributed job.

Every command calls `choose_hardware`, then `launch` if it can use several devices, and then
`Hardware.with_auto_precision` once it has its model.
"""

import os
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from vitpe.errors import UserError, first_line, require_range
from vitpe.utils import console, distributed, host

Devices = int | list[int] | str

_DTYPE_BY_PRECISION = {
    "bf16-mixed": torch.bfloat16,
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "16-mixed": torch.float16,
    "16": torch.float16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "32-true": torch.float32,
    "32": torch.float32,
    "fp32": torch.float32,
    "float32": torch.float32,
}
_LIGHTNING_PRECISIONS = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed", torch.float32: "32-true"}
_PRECISION_DESCRIPTIONS = {
    torch.bfloat16: "bf16 mixed precision",
    torch.float16: "fp16 mixed precision",
    torch.float32: "float32",
}
# On a CPU, bf16 saves a smaller model a quarter of a short time at best, which is not worth the rounding.
_MIN_PARAMETERS_FOR_BF16 = 250_000
# Ampere is the first CUDA architecture with bf16.
_MIN_CAPABILITY_FOR_BF16 = (8, 0)


@dataclass(frozen=True)
class Hardware:
    """This process's device and precision, and the size of the job that it is part of.

    Attributes:
        device: This process's device.
        dtype: The autocast dtype, or float32 for no mixed precision.
        devices: The job's devices on each node, as a count or as GPU indices.
        num_nodes: The job's number of nodes.
        precision_reason: Why `auto` chose this precision. It is empty if the user chose.
    """

    device: torch.device
    dtype: torch.dtype
    devices: int | tuple[int, ...] = 1
    num_nodes: int = 1
    precision_reason: str = field(default="", compare=False)

    @property
    def precision(self) -> str:
        """Lightning's name for the precision."""
        return _LIGHTNING_PRECISIONS[self.dtype]

    @property
    def description(self) -> str:
        """The device and precision in words, with the reason for the precision if `auto` chose it."""
        return f"{self} (auto: {self.precision_reason})" if self.precision_reason else str(self)

    def with_auto_precision(self, *models: nn.Module) -> "Hardware":
        """Settle the `auto` precision of a CPU: bf16 if it has the instructions and a model is large enough to gain."""
        is_auto = bool(self.precision_reason)
        if not is_auto or self.device.type != "cpu" or not cpu_has_bf16():
            return self
        num_parameters = max(_count_parameters(model) for model in models)
        if num_parameters < _MIN_PARAMETERS_FOR_BF16:
            return replace(self, dtype=torch.float32, precision_reason="the model is too small to gain much from bf16")
        return replace(self, dtype=torch.bfloat16, precision_reason="this CPU has bf16 instructions")

    def autocast(self) -> torch.autocast:
        """Return the autocast context for this precision. For float32, it turns autocast off."""
        if self.dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self.dtype)

    def synchronize(self) -> None:
        """Wait for the device to finish its queued work."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def __str__(self) -> str:
        name = self.device.type.upper()
        if self.device.type == "cuda":
            name = torch.cuda.get_device_name(self.device)
        devices_per_node = self.devices if isinstance(self.devices, int) else len(self.devices)
        num_devices = self.num_nodes * devices_per_node
        if num_devices > 1:
            name += f" x {num_devices}"
        return f"{name}, {_PRECISION_DESCRIPTIONS[self.dtype]}"


def choose_hardware(device: str = "auto", precision: str | int = "auto") -> Hardware:
    """Choose this process's device and precision, and check that they work here.

    Args:
        device: auto, cpu, gpu, cuda, cuda:N or mps. auto takes this process's GPU if there is one, else the CPU.
        precision: auto, or a name such as bf16-mixed, 16-mixed or 32-true. On a CPU, auto is float32 until
            `Hardware.with_auto_precision` has seen the model.
    """
    torch_device = _choose_device(device)
    if precision == "auto":
        return _choose_auto_precision(torch_device)
    dtype = _DTYPE_BY_PRECISION.get(str(precision))
    if dtype is None:
        raise UserError(f"Unknown precision '{precision}'. Use auto, bf16-mixed, 16-mixed or 32-true.")
    if dtype == torch.float16 and torch_device.type == "cpu":
        raise UserError("fp16 mixed precision needs a GPU. On a CPU, use 32-true or bf16-mixed.")
    return Hardware(torch_device, dtype)


def launch(hardware: Hardware, devices: Devices = 1, num_nodes: int = 1) -> Hardware:
    """Start or join the processes of a distributed job, and return this process's hardware.

    Lightning runs the same command line again for each further device, unless torchrun or srun has done so.

    Args:
        hardware: The result of `choose_hardware`. A job of one process gets it back unchanged.
        devices: The devices on each node: a count, a list of GPU indices, or "auto" or -1 for every GPU.
        num_nodes: The number of nodes. Under torchrun, one device on one node stands for torchrun's counts.
    """
    require_range("The number of nodes", num_nodes, 1)
    if devices in ("auto", -1):
        devices = torch.cuda.device_count() if hardware.device.type == "cuda" else 1
    devices_per_node = len(devices) if isinstance(devices, list) else int(devices)
    require_range("The number of devices", devices_per_node, 1)

    under_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    if under_torchrun and devices_per_node == 1 and num_nodes == 1:
        devices = devices_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        num_nodes = int(os.environ["WORLD_SIZE"]) // devices_per_node
    if devices_per_node * num_nodes == 1:
        return hardware
    has_launcher = "MASTER_ADDR" in os.environ or "SLURM_NTASKS" in os.environ
    if num_nodes > 1 and not has_launcher:
        raise UserError(
            f"A job on {num_nodes} nodes would wait for the others. Start this command with torchrun or srun."
        )

    job_devices = tuple(devices) if isinstance(devices, list) else devices_per_node
    device = _init_process_group(hardware.device.type, job_devices, num_nodes)
    if device.type == "cuda":
        _require_usable_gpu(device)
    distributed.set_joined(True)
    if distributed.rank() != 0:
        console.silence()
    return replace(hardware, device=device, devices=job_devices, num_nodes=num_nodes)


def cluster_environment() -> Any:
    """Return Lightning's cluster environment for this process: torchrun's, SLURM's or the local one.

    Lightning's own detection starts MPI where mpi4py is installed, which can abort a process that is in no cluster.
    """
    from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    if SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1:
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment()


def cpu_has_bf16() -> bool:
    """Return whether the CPU has AVX512-BF16, as every CPU with AMX does. Without it, bf16 is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def half_dtype(gpu: torch.device) -> torch.dtype:
    """Return the 16-bit dtype in which a CUDA device multiplies matrices at full speed."""
    if torch.cuda.get_device_capability(gpu) >= _MIN_CAPABILITY_FOR_BF16:
        return torch.bfloat16
    return torch.float16


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the host to a device, without blocking where that is safe.

    CUDA copies in the background only from pinned memory. MPS has to block, or it may read a freed temporary.
    """
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def _choose_device(requested: str) -> torch.device:
    """Resolve a device's name, such as auto or gpu, to a device that this process can use."""
    num_gpus = torch.cuda.device_count()
    available = [f"cuda:{index}" for index in range(num_gpus)]
    if torch.backends.mps.is_available():
        available.append("mps")
    available.append("cpu")

    local_gpu = f"cuda:{host.local_rank() % max(num_gpus, 1)}"
    if requested == "auto":
        name = local_gpu if num_gpus > 0 else available[0]
    elif requested == "gpu":
        name = "mps" if "mps" in available else local_gpu
    elif requested == "cuda":
        name = local_gpu
    else:
        name = requested
    if name not in available:
        raise UserError(f"There is no device '{requested}' here. Use auto or one of: {', '.join(available)}.")

    device = torch.device(name)
    if device.type == "cuda":
        # A GPU named by its index is local rank 0's. A kernel from any other rank would leave memory allocated on it.
        belongs_to_other_rank = name == requested and host.local_rank() != 0
        _require_usable_gpu(device, run_kernel=not belongs_to_other_rank)
    return device


def _choose_auto_precision(device: torch.device) -> Hardware:
    """Choose a device's precision as far as is possible without the model."""
    if device.type == "cuda":
        dtype = half_dtype(device)
        reason = "this GPU has bf16" if dtype == torch.bfloat16 else "this GPU lacks bf16"
        return Hardware(device, dtype, precision_reason=reason)
    if device.type == "cpu":
        # On a CPU that does have bf16, `with_auto_precision` replaces this reason.
        return Hardware(device, torch.float32, precision_reason="this CPU lacks AVX512-BF16")
    return Hardware(device, torch.float32, precision_reason="mixed precision is untried on MPS")


def _require_usable_gpu(gpu: torch.device, run_kernel: bool = True) -> None:
    """Raise a UserError if torch cannot use a GPU.

    The driver lists a GPU even if this build of torch has no kernels for it, or needs a newer driver.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.get_device_capability(gpu)
            if run_kernel:
                torch.ones(1, device=gpu).add(1).item()
    except (RuntimeError, AssertionError, torch.cuda.DeferredCudaCallError) as error:
        raise UserError(
            f"{gpu} is listed, but PyTorch {torch.__version__} cannot use it: {first_line(error)}\n"
            "If the driver or the card (such as a P100 or V100) is older than this build, install a build for an "
            "older CUDA, from https://pytorch.org/get-started/locally\n"
            "To run on the CPU, add --trainer.accelerator cpu to train, finetune or compare, and --device cpu to the "
            "other commands."
        ) from error


@cache
def _init_process_group(accelerator: str, devices: int | tuple[int, ...], num_nodes: int) -> torch.device:
    """Start the process group through Fabric, only once for these arguments, and return this process's device."""
    from lightning.fabric import Fabric
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    fabric_devices = devices if isinstance(devices, int) else list(devices)
    try:
        fabric = Fabric(
            accelerator=accelerator,
            strategy="ddp",
            devices=fabric_devices,
            num_nodes=num_nodes,
            plugins=[cluster_environment()],
        )
        with console.quiet_loggers("lightning.fabric", "lightning.pytorch"):
            fabric.launch()
    except (MisconfigurationException, ValueError) as error:
        raise UserError(f"Cannot run on {fabric_devices} devices of {num_nodes} nodes: {first_line(error)}") from error
    return fabric.device


def _count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())

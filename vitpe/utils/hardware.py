"""The choice of device and precision, the same for every command."""

import os
import warnings
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from vitpe.errors import UserError, first_line, require_range
from vitpe.utils import console, distributed, host

_DTYPES = {
    **dict.fromkeys(["bf16-mixed", "bf16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["16-mixed", "16", "fp16", "float16"], torch.float16),
    **dict.fromkeys(["32-true", "32", "fp32", "float32"], torch.float32),
}
_WORDS = {torch.bfloat16: "bf16 mixed precision", torch.float16: "fp16 mixed precision", torch.float32: "float32"}
# A smaller model saves a quarter of a short time at best, which is not worth the rounding.
_LEAST_PARAMETERS_FOR_BF16 = 250_000


@dataclass(frozen=True)
class Hardware:
    """This process's device and precision. `devices` (a count or indices) and `nodes` describe the whole job.

    `reason` is why `auto` chose the precision. It is empty if the user chose.
    """

    device: torch.device
    dtype: torch.dtype
    devices: int | tuple[int, ...] = 1
    nodes: int = 1
    reason: str = field(default="", compare=False)

    @property
    def precision(self) -> str:
        """Lightning's name for the precision."""
        return next(name for name, dtype in _DTYPES.items() if dtype == self.dtype)

    @property
    def explained(self) -> str:
        return f"{self} (auto: {self.reason})" if self.reason else str(self)

    def suited_to(self, *models: nn.Module) -> "Hardware":
        """On a CPU, `auto` stays in float32 until it has seen a model that is large enough to gain."""
        if not self.reason or self.device.type != "cpu" or not cpu_has_bf16():
            return self
        if max(sum(weight.numel() for weight in model.parameters()) for model in models) < _LEAST_PARAMETERS_FOR_BF16:
            return replace(self, dtype=torch.float32, reason="the model is too small to gain much from bf16")
        return replace(self, dtype=torch.bfloat16, reason="this CPU has bf16 instructions")

    def autocast(self) -> torch.autocast:
        mixed = self.dtype != torch.float32
        return torch.autocast(self.device.type, self.dtype if mixed else None, enabled=mixed)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else self.device.type.upper()
        count = self.nodes * (self.devices if isinstance(self.devices, int) else len(self.devices))
        return f"{name}{f' x {count}' if count > 1 else ''}, {_WORDS[self.dtype]}"


def choose_hardware(device: str = "auto", precision: str | int = "auto") -> Hardware:
    """Choose this process's GPU if there is one, else the CPU. Once the model is known, call `suited_to`."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    own_gpu = f"cuda:{host.local_rank() % max(torch.cuda.device_count(), 1)}"
    wanted = {
        "auto": own_gpu if own_gpu in present else present[0],
        "cuda": own_gpu,
        "gpu": "mps" if "mps" in present else own_gpu,
    }.get(device, device)
    if wanted not in present:
        raise UserError(f"There is no device '{device}' here. Use auto or one of: {', '.join(present)}.")
    chosen = torch.device(wanted)
    if chosen.type == "cuda":
        # A card that is named is the first rank's, and a kernel would leave every other rank with memory on it.
        require_usable(chosen, run_kernel=wanted != device or host.local_rank() == 0)
    if precision == "auto":
        if chosen.type == "cuda":
            dtype = half_dtype(chosen)
            return Hardware(chosen, dtype, reason=f"this GPU {'has' if dtype == torch.bfloat16 else 'lacks'} bf16")
        reason = "this CPU lacks AVX512-BF16" if chosen.type == "cpu" else "mixed precision is untried on MPS"
        return Hardware(chosen, torch.float32, reason=reason)
    if str(precision) not in _DTYPES:
        raise UserError(f"Unknown precision '{precision}'. Use auto, bf16-mixed, 16-mixed or 32-true.")
    dtype = _DTYPES[str(precision)]
    if dtype == torch.float16 and chosen.type == "cpu":
        raise UserError("fp16 mixed precision needs a GPU. On a CPU, use 32-true or bf16-mixed.")
    return Hardware(chosen, dtype)


def cpu_has_bf16() -> bool:
    """Without these instructions, which every CPU with AMX has too, bf16 is emulated and slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def half_dtype(gpu: torch.device) -> torch.dtype:
    """The 16-bit type in which a CUDA device multiplies matrices at full speed."""
    return torch.bfloat16 if torch.cuda.get_device_capability(gpu) >= (8, 0) else torch.float16


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host, and wait for the device only where that is needed.

    CUDA copies in the background from pinned memory alone. MPS may read a temporary after it has been freed.
    """
    if device.type == "cuda" and tensor.is_cpu:
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


def require_usable(gpu: torch.device, run_kernel: bool = True) -> None:
    """The driver lists a card even if this build of torch has no kernels for it, or needs a newer driver."""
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


Devices = int | list[int] | str


def launch(hardware: Hardware, devices: Devices = 1, nodes: int = 1) -> Hardware:
    """This process's hardware. Lightning runs the same command line again for each further device."""
    require_range("The number of nodes", nodes, 1)
    if devices in ("auto", -1):
        devices = torch.cuda.device_count() if hardware.device.type == "cuda" else 1
    per_node = len(devices) if isinstance(devices, list) else int(devices)
    require_range("The number of devices", per_node, 1)
    if "TORCHELASTIC_RUN_ID" in os.environ and (per_node, nodes) == (1, 1):
        devices = per_node = int(os.environ["LOCAL_WORLD_SIZE"])
        nodes = int(os.environ["WORLD_SIZE"]) // per_node
    if per_node * nodes == 1:
        return hardware
    if nodes > 1 and not {"MASTER_ADDR", "SLURM_NTASKS"} & set(os.environ):
        raise UserError(f"A job on {nodes} nodes would wait for the others. Start this command with torchrun or srun.")
    chosen = tuple(devices) if isinstance(devices, list) else per_node
    device = _join(hardware.device.type, chosen, nodes)
    if device.type == "cuda":
        require_usable(device)
    distributed.set_joined(True)
    if distributed.rank():
        console.silence()
    return replace(hardware, device=device, devices=chosen, nodes=nodes)


def cluster() -> Any:
    """Lightning's own search starts MPI where mpi4py is installed, which can abort a process that is in no cluster."""
    from lightning.fabric.plugins.environments import LightningEnvironment, SLURMEnvironment, TorchElasticEnvironment

    if TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    in_slurm = SLURMEnvironment.detect() and int(os.environ["SLURM_NTASKS"]) > 1
    return SLURMEnvironment(auto_requeue=False) if in_slurm else LightningEnvironment()


@cache
def _join(accelerator: str, devices: int | tuple[int, ...], nodes: int) -> torch.device:
    from lightning.fabric import Fabric
    from lightning.fabric.utilities.exceptions import MisconfigurationException

    wanted = devices if isinstance(devices, int) else list(devices)
    try:
        fabric = Fabric(accelerator=accelerator, strategy="ddp", devices=wanted, num_nodes=nodes, plugins=[cluster()])
        fabric.launch()
    except (MisconfigurationException, ValueError) as error:
        raise UserError(f"Cannot run on {wanted} devices of {nodes} nodes: {first_line(error)}") from error
    return fabric.device

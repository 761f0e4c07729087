"""The choice of device and precision, the same for every command."""

import warnings
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from vitpe import host
from vitpe.errors import UserError, first_line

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

"""The choice of device and precision, the same for every command."""

from dataclasses import dataclass

import torch

from vitpe.errors import UserError

_DTYPES = {
    **dict.fromkeys(["bf16-mixed", "bf16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["16-mixed", "16", "fp16", "float16"], torch.float16),
    **dict.fromkeys(["32-true", "32", "fp32", "float32"], torch.float32),
}
_WORDS = {torch.bfloat16: "bf16 mixed precision", torch.float16: "fp16 mixed precision", torch.float32: "float32"}


@dataclass(frozen=True)
class Hardware:
    """This process's device and precision. `devices` (a count or indices) and `nodes` describe the whole job."""

    device: torch.device
    dtype: torch.dtype
    devices: int | tuple[int, ...] = 1
    nodes: int = 1

    @property
    def precision(self) -> str:
        """Lightning's name for the precision."""
        return next(name for name, dtype in _DTYPES.items() if dtype == self.dtype)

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
    """The GPU with bf16 (fp16 where it lacks bf16) if there is one, else the CPU with float32."""
    present = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present += ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    wanted = {"auto": present[0], "cuda": "cuda:0", "gpu": "mps" if "mps" in present else "cuda:0"}.get(device, device)
    if wanted not in present:
        raise UserError(f"There is no device '{device}' here. Use auto or one of: {', '.join(present)}.")
    chosen = torch.device(wanted)
    if precision == "auto":
        if chosen.type != "cuda":
            return Hardware(chosen, torch.float32)
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return Hardware(chosen, torch.bfloat16 if has_bf16 else torch.float16)
    if str(precision) not in _DTYPES:
        raise UserError(f"Unknown precision '{precision}'. Use auto, bf16-mixed, 16-mixed or 32-true.")
    dtype = _DTYPES[str(precision)]
    if dtype == torch.float16 and chosen.type == "cpu":
        raise UserError("fp16 mixed precision needs a GPU. On a CPU, use 32-true or bf16-mixed.")
    return Hardware(chosen, dtype)

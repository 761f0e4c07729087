"""When and how a run is compiled."""

from collections.abc import Callable

import torch
from torch import Tensor

from vitpe.console import note
from vitpe.data.timetable import Timetable
from vitpe.errors import first_line
from vitpe.model.vit import ViT

# A compile takes a minute or two, and saves some tens of milliseconds of each step.
_STEPS_THAT_REPAY = 5_000


def training_forward(
    model: ViT, wanted: bool | str, timetable: Timetable, device: torch.device
) -> Callable[[Tensor, Tensor | None], Tensor]:
    """Several sizes share one graph with dynamic shapes. One size gets a static graph, and one for odd batches."""
    if wanted == "auto":
        wanted = device.type == "cuda" and timetable.steps >= _STEPS_THAT_REPAY and _compiler_works(device)
        # Nobody asked for it, so a graph that does not compile runs as it is.
        torch._dynamo.config.suppress_errors |= wanted
    if not wanted:
        return model.lean_forward
    note("Compiling the model, so the first steps are slow. trainer.compile false turns that off.")
    # Earlier runs in this process would count against the limit on compiles.
    torch.compiler.reset()
    compiled = torch.compile(model.lean_forward)
    if len(timetable.stages) == 1:
        return compiled
    return lambda images, kept: compiled(_varying(images, 0, 2, 3), None if kept is None else _varying(kept, 0, 1))


def _varying(tensor: Tensor, *axes: int) -> Tensor:
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def _compiler_works(device: torch.device) -> bool:
    try:
        torch.compile(lambda values: values.sin() + 1)(torch.zeros(2, device=device))
    except Exception as error:  # No Triton, no C compiler, or a card that is too old: each fails in its own way.
        note(f"Not compiling: {first_line(error)}")
        return False
    return True

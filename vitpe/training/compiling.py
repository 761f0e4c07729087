"""When and how a run is compiled: one graph each for augmentation, the model with its loss, and Muon."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import remove_from_cache
from torch._functorch import config as autograd_config
from torch._inductor import list_options

from vitpe.config.schema import TrainerConfig
from vitpe.errors import UserError, first_line
from vitpe.training.classifier import Classifier
from vitpe.training.run_data import ScheduledLoader
from vitpe.utils import distributed

logger = logging.getLogger(__name__)

# A compile takes a minute or two, and saves some tens of milliseconds of each step.
_STEPS_THAT_REPAY = 5_000
# Otherwise the backward pass is compiled inside backward(), too late to fall back. torch 2.9 lacks the setting.
_EARLY_BACKWARD = {name: True for name in ["force_non_lazy_backward_lowering"] if hasattr(autograd_config, name)}


class Compiled:
    """A function without side effects, compiled for as long as that works and run as it is from then on.

    `varying` lists, for each of the first arguments, the axes whose length changes between calls. The first axis of
    the first argument is then the batch. `options` go to `torch.compile`.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, varying: Sequence[Sequence[int]] = (), **options: Any
    ) -> None:
        self.function, self.name, self.varying = function, name, varying
        self.replays = options.get("options", {}).get("triton.cudagraphs", False)
        # An earlier run's graphs would count against the limit on compiles. The user's own are left alone.
        remove_from_cache(function)
        self.compiled: Callable[..., Any] | None = torch.compile(function, **options)

    def __call__(self, *arguments: Any) -> Any:
        # Only the model has a batch, and its call begins a step.
        if self.replays and self.varying:
            torch.compiler.cudagraph_mark_step_begin()
        # A batch of one would get a graph of its own.
        if self.compiled is None or (self.varying and len(arguments[0]) == 1):
            return self.function(*arguments)
        for argument, axes in zip(arguments, self.varying, strict=False):
            for axis in axes if isinstance(argument, Tensor) else ():
                torch._dynamo.maybe_mark_dynamic(argument, axis)
        try:
            with autograd_config.patch(_EARLY_BACKWARD):
                return self.compiled(*arguments)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # No Triton, no C compiler, a card that is too old: each fails in its own way.
            # If the function itself is at fault, this raises its own error.
            result = self.function(*arguments)
            logger.info(f"Not compiling {self.name}: {first_line(getattr(error, 'inner_exception', error))}")
            self.compiled = None
            return result


def compile_run(module: Classifier, loader: ScheduledLoader, config: TrainerConfig, device: torch.device) -> bool:
    """Replace the three functions by compiled ones, if the run is to be compiled. Gives whether it is."""
    if config.cuda_graphs and distributed.world_size() > 1:
        raise UserError("trainer.cuda_graphs works on one device. Turn it off.")
    graphs = config.cuda_graphs and device.type == "cuda"
    repays = device.type == "cuda" and loader.schedule.steps >= _STEPS_THAT_REPAY
    if not (graphs or repays if config.compile == "auto" else config.compile):
        return False
    logger.info("Compiling, so the first step takes a minute or more. trainer.compile false turns that off.")
    trial = Compiled(lambda values: values.sin() + 1, "this run")
    trial(torch.zeros(2, device=device))
    if trial.compiled is None:
        return False

    # The batch always varies, since an epoch ends in a short one.
    sizes = [stage.size for stage in loader.schedule.stages]
    sides = [axis for axis in (0, 1) if len({size[axis] for size in sizes}) > 1]
    kept = [0, 1] if len({module.patch_drop.count(module.model.grid_at(size)) for size in sizes}) > 1 else [0]
    pixels = [0] if loader.batches.crops_on_device else [0, *(axis + 1 for axis in sides)]
    loader.compiled = Compiled(loader.batches.apply, "the augmentation", [pixels, [0], [0], [0], sides])
    options: dict[str, Any] = {"options": _options_for_cuda(graphs)} if device.type == "cuda" else {}
    images = [0, *(axis + 2 for axis in sides)]
    module.batch_loss = Compiled(module.batch_loss, "the model", [images, kept, [0]], **options)  # type: ignore[assignment]
    # On a CPU, Muon's time is all in its products.
    if device.type != "cpu":
        module.orthogonalise_all = Compiled(module.orthogonalise_all, "Muon", **options)
    return True


def _options_for_cuda(cuda_graphs: bool) -> dict[str, bool]:
    # Where torch has this fusion, it applies only above a size, so an epoch's short last batch would compile again.
    wanted = {"triton.cudagraphs": cuda_graphs, "triton.mix_order_reduction": False}
    return {name: value for name, value in wanted.items() if name in list_options()}

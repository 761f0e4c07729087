"""torch.compile for a run: one graph each for the augmentation, the model with its loss, and Muon."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import remove_from_cache
from torch._functorch import config as autograd_config
from torch._inductor import list_options

from vitpe.config.schema import TrainerConfig
from vitpe.data.sampler import BatchSchedule
from vitpe.data.train_batches import TrainBatches
from vitpe.errors import UserError, first_line
from vitpe.sizes import Size
from vitpe.utils import distributed

logger = logging.getLogger(__name__)

# A compile takes a minute or two, and saves some tens of milliseconds of each step.
_MIN_STEPS_TO_COMPILE = 5_000
# Otherwise the backward pass is compiled inside backward(), too late to fall back. torch 2.9 lacks the setting.
_EAGER_BACKWARD_LOWERING = {}
if hasattr(autograd_config, "force_non_lazy_backward_lowering"):
    _EAGER_BACKWARD_LOWERING["force_non_lazy_backward_lowering"] = True


class CompiledFunction:
    """A function without side effects that runs compiled, and eagerly from the first time that the compiler fails.

    Args:
        function: What to compile.
        name: What to call it in the message about a failure.
        dynamic_axes: For each of the first arguments, the axes whose length changes between calls. If there are any,
            the first axis of the first argument is the batch.
        options: Inductor's options.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        dynamic_axes: Sequence[Sequence[int]] = (),
        options: dict[str, Any] | None = None,
    ) -> None:
        self.function = function
        self.name = name
        self.dynamic_axes = dynamic_axes
        self.uses_cuda_graphs = bool(options and options.get("triton.cudagraphs"))
        # An earlier run's graphs would count against the limit on compiles. The user's own are left alone.
        remove_from_cache(function)
        self.compiled: Callable[..., Any] | None = torch.compile(function, options=options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        has_batch = bool(self.dynamic_axes)
        # Of the functions that are replayed, only the model has a batch, and its call begins a step.
        if self.uses_cuda_graphs and has_batch:
            torch.compiler.cudagraph_mark_step_begin()
        # A batch of one would get a graph of its own.
        if self.compiled is None or (has_batch and len(args[0]) == 1):
            return self.function(*args, **kwargs)

        for argument, axes in zip(args, self.dynamic_axes, strict=False):
            if isinstance(argument, Tensor):
                for axis in axes:
                    torch._dynamo.maybe_mark_dynamic(argument, axis)
        try:
            with autograd_config.patch(_EAGER_BACKWARD_LOWERING):
                return self.compiled(*args, **kwargs)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # No Triton, no C compiler, a card that is too old: each fails in its own way.
            # If the function itself is at fault, this raises its own error.
            result = self.function(*args, **kwargs)
            logger.info(f"Not compiling {self.name}: {first_line(getattr(error, 'inner_exception', error))}")
            self.compiled = None
            return result


@dataclass(frozen=True)
class StepCompiler:
    """Compiles the parts of a training step so that all of a run's image sizes share each graph.

    The batch axis is always dynamic, since an epoch ends in a short batch.
    """

    sizes: Sequence[Size]
    device: torch.device
    cuda_graphs: bool = False

    def compile_augmentation(self, batches: TrainBatches) -> CompiledFunction:
        """Compile `batches.augment(pixels, labels, boxes, draws, frame)`, whose pixels are NHWC."""
        pixel_axes = [0] if batches.crops_on_device else [0, *self._varying_axes(first=1)]
        dynamic_axes = [pixel_axes, [0], [0], [0], self._varying_axes(first=0)]
        return CompiledFunction(batches.augment, "the augmentation", dynamic_axes)

    def compile_loss(self, batch_loss: Callable[..., Tensor], num_patches_varies: bool) -> CompiledFunction:
        """Compile `batch_loss(images, keep_indices, labels)`, whose images are NCHW."""
        image_axes = [0, *self._varying_axes(first=2)]
        keep_axes = [0, 1] if num_patches_varies else [0]
        return CompiledFunction(batch_loss, "the model", [image_axes, keep_axes, [0]], self.inductor_options())

    def compile_muon(self, orthogonalize: Callable[..., list[Tensor]]) -> Callable[..., list[Tensor]]:
        """Compile Muon's orthogonalisation, except on a CPU, where its time is all in the matrix products."""
        if self.device.type == "cpu":
            return orthogonalize
        return CompiledFunction(orthogonalize, "Muon", options=self.inductor_options())

    def inductor_options(self) -> dict[str, bool] | None:
        """Return the options for a GPU that this version of torch has."""
        if self.device.type != "cuda":
            return None
        # That fusion applies only above a size, so an epoch's short last batch would compile again.
        options = {"triton.cudagraphs": self.cuda_graphs, "triton.mix_order_reduction": False}
        return {name: value for name, value in options.items() if name in list_options()}

    def _varying_axes(self, first: int) -> list[int]:
        """Return those of the height and width axes that vary, in a tensor whose height is axis `first`."""
        return [first + side for side in (0, 1) if len({size[side] for size in self.sizes}) > 1]


def create_compiler(config: TrainerConfig, schedule: BatchSchedule, device: torch.device) -> StepCompiler | None:
    """Return the run's compiler, or None if it is not to be compiled or the machine cannot compile."""
    if config.cuda_graphs and distributed.world_size() > 1:
        raise UserError("trainer.cuda_graphs works on one device. Turn it off.")
    is_cuda = device.type == "cuda"
    if config.compile == "auto":
        should_compile = is_cuda and (config.cuda_graphs or schedule.num_steps >= _MIN_STEPS_TO_COMPILE)
    else:
        should_compile = bool(config.compile)
    if not should_compile:
        return None

    logger.info("Compiling, so the first step takes a minute or more. trainer.compile false turns that off.")
    trial = CompiledFunction(lambda values: values.sin() + 1, "this run")
    trial(torch.zeros(2, device=device))
    if trial.compiled is None:
        return None
    return StepCompiler(schedule.size_schedule.sizes, device, config.cuda_graphs and is_cuda)

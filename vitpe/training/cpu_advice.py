"""What to tell a user whose recipe was written for a GPU, and who has none."""

import shlex

from vitpe.config.schema import RunConfig
from vitpe.data.config import DataConfig
from vitpe.models.cost import forward_flops
from vitpe.models.vit import ViT
from vitpe.utils.hardware import cpu_has_bf16

# For one training image over all epochs. On 50,000 images, two fast cores need half a day for this.
_MOST_FLOPS_FOR_A_CPU = 1e11
_FORWARDS_PER_STEP = 3


def advice_for_a_cpu(config: RunConfig, model: ViT) -> str | None:
    """It needs no data, so that it comes before any download."""
    epochs = max(config.trainer.max_epochs or 0, 0)
    if _FORWARDS_PER_STEP * forward_flops(model, model.spec.size) * epochs < _MOST_FLOPS_FOR_A_CPU:
        return None
    flags = ["--data.dataset", config.data.dataset or ""]
    flags += ["--data.root", config.data.root] * (config.data.root != DataConfig.root)

    def command(name: str) -> str:
        return shlex.join(["vitpe", "train", "--config", name, *flags])

    lines = [
        "This recipe is meant for a GPU, and is about to run on the CPU. Ctrl-C stops it. These suit this machine:",
        f"  {command('cifar10_cpu.yaml')}    # a small model at 32 px, in minutes",
    ]
    if cpu_has_bf16():
        lines.append(f"  {command('vit_narrow.yaml')}    # a narrow model at 32 px, trained in full, in hours")
    return "\n".join([*lines, "  vitpe train --config quickstart.yaml    # a built-in sample, in a minute"])

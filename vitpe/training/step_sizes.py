"""Growing and mixed sizes, for batches that arrive at one size."""

import numpy as np
from torch import Tensor

from vitpe.data.config import ResolutionConfig
from vitpe.data.loading.schedule import stages_at
from vitpe.data.transforms.resize import resize_batch
from vitpe.errors import UserError
from vitpe.models.vit import ViT


class StepSizes:
    """The size of each step follows from its number, so every rank takes the same, and so does a resumed run."""

    def __init__(self, config: ResolutionConfig, model: ViT) -> None:
        self.sizes, shares = zip(*config.training_sizes(model.size, model.patch), strict=True)
        self.shares, self.order, self.kernel = (
            np.array(shares),
            config.order_in_force,
            model.preprocessing.interpolation,
        )

    def resized(self, images: Tensor, step: int, steps: int | None) -> Tensor:
        if steps is None and self.order == "progressive":
            raise UserError("Growing needs the length of the run. Give the Trainer max_steps.")
        (stage,) = stages_at(np.array([step]), self.shares, self.order, steps or 1, np.random.default_rng(step))
        size = self.sizes[stage]
        return images if images.shape[2:] == size else resize_batch(images, size, self.kernel).to(images.dtype)

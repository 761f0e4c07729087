"""Choosing how a command moves a model to a size."""

from functools import partial

from vitpe import ranks
from vitpe.data.config import DataConfig
from vitpe.data.readers.dataset import read_images
from vitpe.data.split import Split
from vitpe.errors import UserError
from vitpe.hardware import Hardware
from vitpe.model.vit import ViT
from vitpe.sizes import Size, SizeLike, parse_size
from vitpe.transfer.auto import CALIBRATION_IMAGES, Calibration, choose_without_images
from vitpe.transfer.methods import Move, plan_move


class Mover:
    """Plans moves for one model. The default method is `auto`, which calibrates on `images` if there are any."""

    def __init__(self, model: ViT, hardware: Hardware, images: Split | None = None) -> None:
        self.model = model
        self.calibration = images and Calibration(model, calibration_sample(images), hardware)

    def plan(self, size: Size, method: str | None) -> Move:
        if method and method != "auto":
            return plan_move(self.model, size, method)
        if self.calibration:
            return ranks.on_first(partial(self.calibration.choose, size))
        return choose_without_images(self.model, size)

    def plan_new_size(self, size: SizeLike | None, method: str | None) -> Move:
        """For a model that is to take that size from now on."""
        if method == "rescale":
            raise UserError("'rescale' resizes the images and leaves the model as it is. Keep the model's own size.")
        return self.plan(self.model.size if size is None else parse_size(size), method)


def calibration_sample(images: Split) -> Split:
    """Return those of the images that `auto` runs."""
    return images.balanced_subset(CALIBRATION_IMAGES, 0)


def calibration_images(dataset: str | None, root: str = DataConfig.root) -> Split | None:
    """The training split of a data set or a folder, or its only split."""
    if dataset is None or dataset == "none":
        return None
    splits = read_images(DataConfig(dataset=dataset, root=root))
    images = splits.train or splits.val
    if images is None or len(images) < 8:
        raise UserError(f"{dataset} has too few images to calibrate on. Give 8 or more; 64 are used.")
    return images

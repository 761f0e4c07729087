"""Bring your own dataset, transforms, loss and logging. Only the model and the module are vitpe's.

python examples/own_loop.py PHOTOS [EPOCHS]
"""

import sys

import lightning as L
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import vitpe


class FocalClassifier(vitpe.Classifier):
    """A classifier with the focal loss, which gives less weight to the images that it gets right already."""

    def compute_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the loss of each image."""
        cross_entropy = F.cross_entropy(logits, labels, reduction="none")
        label_probability = torch.exp(-cross_entropy)
        return (1 - label_probability) ** 2 * cross_entropy


def main(photos: str, epochs: str = "5") -> None:
    """Train on a folder of class folders, and export the model."""
    preprocessing = vitpe.Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), crop_mode="squash")
    transform = v2.Compose(
        [
            v2.Resize((32, 32), v2.InterpolationMode.BICUBIC),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(preprocessing.mean, preprocessing.std),
        ]
    )
    dataset = ImageFolder(photos, transform)
    loader = DataLoader(dataset, batch_size=64, shuffle=True)

    model = vitpe.create_model("vit_tiny_patch16_224", size=32, num_classes=len(dataset.classes), patch_size=8, depth=2)
    # vitpe cannot see into your loader, so say what the export should record.
    model.preprocessing = preprocessing
    model.classes = dataset.classes

    module = FocalClassifier(model, ema_decay=0.99, patch_drop=0.25)
    trainer = L.Trainer(max_epochs=int(epochs))
    trainer.fit(module, loader)
    print(vitpe.export(module.model, "focal"))


if __name__ == "__main__":
    main(*sys.argv[1:])

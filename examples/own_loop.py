"""Bring your own data set, transforms, loss and logging. Only the model and the module are vitpe's.

python examples/own_loop.py PHOTOS [EPOCHS]
"""

import sys

import lightning as L
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import vitpe


class FocalClassifier(vitpe.Classifier):
    def compute_loss(self, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        losses = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return (1 - (-losses).exp()) ** 2 * losses


def main(photos: str, epochs: str = "5") -> None:
    preprocessing = vitpe.Preprocessing(mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5), crop_mode="squash")
    to_floats = [
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(preprocessing.mean, preprocessing.std),
    ]
    images = ImageFolder(photos, v2.Compose([v2.Resize((32, 32), v2.InterpolationMode.BICUBIC), *to_floats]))

    model = vitpe.create_model("vit_tiny_patch16_224", size=32, num_classes=len(images.classes), patch_size=8, depth=2)
    # vitpe cannot see into your loader, so say what the export should record.
    model.preprocessing, model.classes = preprocessing, images.classes
    module = FocalClassifier(model, ema_decay=0.99, patch_drop=0.25)
    L.Trainer(max_epochs=int(epochs)).fit(module, torch.utils.data.DataLoader(images, 64, shuffle=True))
    print(vitpe.export(module.model, "focal"))


if __name__ == "__main__":
    main(*sys.argv[1:])

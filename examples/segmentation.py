"""Train a linear segmentation head on a frozen ViT at one size, and run it at another.

python examples/segmentation.py CAMVID [SOURCE] [TRAIN_SIZE] [OTHER_SIZE] [EPOCHS]

CAMVID has images in train/ and test/, and masks of the same names in trainannot/ and testannot/.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import resize

import vitpe

NUM_CLASSES = 11
VOID = 11


@torch.no_grad()
def features_and_masks(model, root: Path, split: str, size: str):
    """Yield each image's feature map, `[1, D, rows, columns]`, and its mask, `[1, height, width]`."""
    height, width = map(int, size.split("x"))
    for path in sorted((root / split).glob("*.png")):
        image = resize(decode_image(path, "RGB"), [height, width])
        images = model.preprocessing.normalize(image[None])
        [features] = model.forward_intermediates(images, indices=1, norm=True, intermediates_only=True)
        yield features, decode_image(root / f"{split}annot" / path.name).long()


def class_shares(mask: torch.Tensor, grid: torch.Size) -> torch.Tensor:
    """Return the share of each patch's pixels that is in each class. Void pixels are in none."""
    one_hot = mask[:, None] == torch.arange(NUM_CLASSES)[:, None, None]
    return F.adaptive_avg_pool2d(one_hot.float(), grid)


def main(
    camvid: str,
    source: str = "facebook/dinov2-small",
    train_size: str = "168x224",
    other_size: str = "252x336",
    epochs: str = "20",
) -> None:
    torch.manual_seed(0)
    root = Path(camvid)
    model = vitpe.load(source)

    # The backbone is frozen, so it reads each training image once.
    cached = [
        (features[0], class_shares(mask, features.shape[2:])[0])
        for features, mask in features_and_masks(model, root, "train", train_size)
    ]
    head = torch.nn.Conv2d(model.num_features, NUM_CLASSES, kernel_size=1)
    optimizer = torch.optim.AdamW(head.parameters(), lr=3e-3)
    for _ in range(int(epochs)):
        for features, shares in torch.utils.data.DataLoader(cached, batch_size=16, shuffle=True):
            optimizer.zero_grad()
            F.cross_entropy(head(features), shares).backward()
            optimizer.step()

    # The same model and head run at any multiple of the patch, and are scored on the whole masks.
    head.requires_grad_(False)
    for size in (train_size, other_size):
        mean_iou = MulticlassJaccardIndex(NUM_CLASSES, ignore_index=VOID)
        for features, mask in features_and_masks(model, root, "test", size):
            logits = F.interpolate(head(features), mask.shape[1:], mode="bilinear")
            mean_iou.update(logits.max(dim=1).indices, mask)
        print(f"Mean IoU at {size}: {100 * mean_iou.compute():.1f}%")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Measure whether patch agreement follows the mean IoU of a linear segmentation head, on CamVid.

    python scripts/benchmark_segmentation.py facebook/dinov2-small --camvid CamVid --size 448 --adapted dino448

Each model gets a head of its own, fitted on its frozen features. The head of the native model is also run on each
model's features as it is, which is what a user does who has a head already. Images are squashed to a square.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchmetrics.classification import MulticlassJaccardIndex
from torchvision.io import decode_image
from torchvision.transforms.v2.functional import resize

import vitpe
from vitpe.cli.allocator import keep_freed_memory
from vitpe.evaluation.auto import ResizePlanner, read_calibration_images
from vitpe.evaluation.inference import infer_with_patches
from vitpe.evaluation.metrics import patch_agreement
from vitpe.models.resize import resize_model
from vitpe.models.vit import ViT
from vitpe.utils.hardware import Hardware, choose_hardware

NUM_CLASSES = 11
VOID = 11
EPOCHS = 30


def main() -> None:
    """Print a row for the native model, and for each way to the new size."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("--camvid", type=Path, required=True)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--adapted", nargs="*", default=[])
    parser.add_argument("--split", default="test", help="the split to score: val is for tuning")
    parser.add_argument("--every", type=int, default=1, help="use every so-manyth frame")
    parser.add_argument("--precision", default="auto")
    options = parser.parse_args()
    keep_freed_memory()

    source = vitpe.load(options.source)
    hardware = choose_hardware(precision=options.precision).with_auto_precision(source)
    source.to(hardware.device)
    planner = ResizePlanner(source, hardware, read_calibration_images(options.camvid / "train"))
    models = {"native": source}
    for method in ("timm", "auto"):
        models[method] = resize_model(source, planner.plan((options.size, options.size), method))
    for folder in options.adapted:
        models[Path(folder).name] = vitpe.load(folder).to(hardware.device)

    train_images, train_masks = read_split(options.camvid, "train", options.every)
    test_images, test_masks = read_split(options.camvid, options.split, options.every)
    print(f"{len(train_images)} training and {len(test_images)} {options.split} frames; {hardware}.\n")
    print("| Model | Size | Patch agreement | Mean IoU | With the native head |\n|---|---|---|---|---|")
    for name, model in models.items():
        head = fit_head(patch_features(model, train_images, hardware), train_masks)
        features = patch_features(model, test_images, hardware)
        if model is source:
            native_head = head
            native_features = features
        agreement = 100 * patch_agreement(features, native_features).mean()
        scores = [agreement, mean_iou(head, features, test_masks), mean_iou(native_head, features, test_masks)]
        print(f"| {name} | {model.size[0]} | {' | '.join(f'{score:.1f}' for score in scores)} |", flush=True)


def read_split(root: Path, split: str, every: int) -> tuple[Tensor, Tensor]:
    """Return a split's uint8 images and its masks, `[N, height, width]`."""
    paths = sorted((root / split).glob("*.png"))[::every]
    images = torch.stack([decode_image(path, "RGB") for path in paths])
    masks = torch.cat([decode_image(root / f"{split}annot" / path.name) for path in paths])
    return images, masks


def patch_features(model: ViT, images: Tensor, hardware: Hardware) -> Tensor:
    """Return the last layer's patch features as `[N, D, rows, columns]`, on the CPU."""
    resized = resize(images, list(model.size))
    return infer_with_patches(model, resized, hardware, model.grid_at(model.size)).patches.cpu()


def fit_head(features: Tensor, masks: Tensor) -> nn.Module:
    """Fit a linear layer to the share of each patch's pixels that is in each class."""
    torch.manual_seed(0)
    classes = torch.arange(NUM_CLASSES)[:, None, None]
    grid = (features.shape[2], features.shape[3])
    shares = torch.stack([F.adaptive_avg_pool2d((mask == classes).float(), grid) for mask in masks])
    head = nn.Conv2d(features.shape[1], NUM_CLASSES, kernel_size=1)
    optimizer = torch.optim.AdamW(head.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(features)).split(8):
            optimizer.zero_grad()
            F.cross_entropy(head(features[batch]), shares[batch]).backward()
            optimizer.step()
        scheduler.step()
    return head.requires_grad_(False)


def mean_iou(head: nn.Module, features: Tensor, masks: Tensor) -> float:
    """Score a head on the whole masks, in percent."""
    metric = MulticlassJaccardIndex(NUM_CLASSES, ignore_index=VOID, validate_args=False)
    for feature_map, mask in zip(features, masks, strict=True):
        logits = F.interpolate(head(feature_map[None]), mask.shape, mode="bilinear")
        metric.update(logits.max(dim=1).indices, mask[None].long())
    return 100 * metric.compute().item()


if __name__ == "__main__":
    main()

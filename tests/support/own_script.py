"""A user's script, which trains with a Trainer of its own on two CPU processes: `own_script.py STRATEGY DATASET`."""

import json
import sys
from pathlib import Path

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import FSDPStrategy
from timm.models.vision_transformer import Block
from torch.distributed.fsdp import FullyShardedDataParallel

import vitpe
from tests.support.builders import create_tiny, own_trainer, shake

GLOBAL_BATCH_SIZE = 32


class FSDPOnACPU(FSDPStrategy):
    """FSDP for CPU processes. Lightning's own class is only for GPUs, but torch can shard on a CPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def train(strategy, folder, devices):
    """Train and test on the dataset in `folder`, and write `{devices}.ckpt` and the scores, `{devices}.json`."""
    torch.manual_seed(0)
    model = shake(create_tiny())
    module = vitpe.Classifier(model, lr=0.01, weight_decay=1.0, layer_decay=0.7, resolution={"grow_from": 0.5})
    no_augmentation = {"flip": 0, "crop_scale": 1, "crop_ratio": 1}
    data = vitpe.ImageDataModule(folder, batch_size=GLOBAL_BATCH_SIZE // devices, augment=no_augmentation, limit_val=33)
    trainer = own_trainer(
        strategy=strategy, devices=devices, max_epochs=2, gradient_clip_val=0.1, plugins=[LightningEnvironment()]
    )
    trainer.fit(module, data)

    checkpoint = f"{devices}.ckpt"
    trainer.save_checkpoint(checkpoint)
    trainer.strategy.barrier()
    (scores,) = trainer.test(vitpe.Classifier.load_from_checkpoint(checkpoint), data, verbose=False)
    if trainer.is_global_zero:
        # `evaluate` must not wait for the other rank, which takes no part in this.
        scores["swept"] = vitpe.evaluate(checkpoint, sizes=[16], methods=["timm"]).native.loss
        Path(f"{devices}.json").write_text(json.dumps(scores))


def main():
    strategy, folder = sys.argv[1:]
    if strategy == "fsdp":
        strategy = FSDPOnACPU(auto_wrap_policy={Block})
    train(strategy, folder, devices=2)


if __name__ == "__main__":
    main()

"""A user's script on two CPU processes. tests/test_strategies.py runs it, with a strategy, the data and a count."""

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


class FSDPOnACPU(FSDPStrategy):
    """Lightning keeps its own class for GPUs, but torch can shard on a CPU."""

    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, **self.kwargs)


def train(strategy, folder, devices):
    torch.manual_seed(0)
    module = vitpe.Classifier(
        shake(create_tiny()), lr=0.01, weight_decay=1.0, layer_decay=0.7, resolution={"grow_from": 0.5}
    )
    data = vitpe.ImageDataModule(
        folder, batch_size=32 // devices, augment={"flip": 0, "crop_scale": 1, "crop_ratio": 1}, limit_val=33
    )
    trainer = own_trainer(
        strategy=strategy, devices=devices, max_epochs=2, gradient_clip_val=0.1, plugins=[LightningEnvironment()]
    )
    trainer.fit(module, data)
    trainer.save_checkpoint(f"{devices}.ckpt")
    trainer.strategy.barrier()
    scores = trainer.test(vitpe.Classifier.load_from_checkpoint(f"{devices}.ckpt"), data, verbose=False)[0]
    if trainer.is_global_zero:
        # The other rank takes no part in this.
        scores["swept"] = vitpe.evaluate(f"{devices}.ckpt", sizes=[16], methods=["timm"]).native.loss
        Path(f"{devices}.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    train(FSDPOnACPU(auto_wrap_policy={Block}) if sys.argv[1] == "fsdp" else sys.argv[1], sys.argv[2], 2)

"""Train a small ViT in a Lightning Trainer of your own, and score it across sizes.

python examples/train_from_scratch.py [DATA] [EPOCHS]
"""

import sys

import lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint

import vitpe


def main(dataset: str = "fashion_sample", epochs: str = "5") -> None:
    """Train with Muon on images that grow from half size, and score the best checkpoint."""
    L.seed_everything(0)
    data = vitpe.ImageDataModule(dataset, batch_size=64, holdout=0.1)
    model = vitpe.create_model(
        "vit_tiny_patch16_224",
        size=28,
        num_classes=data.num_classes,
        table_init="sincos",
        patch_size=4,
        embed_dim=64,
        depth=4,
        num_heads=4,
    )
    module = vitpe.Classifier(model, name="muon", lr=8e-3, muon_momentum=0.8, resolution={"grow_from": 0.5})

    checkpointer = ModelCheckpoint(monitor="val_top1", mode="max")
    trainer = L.Trainer(max_epochs=int(epochs), callbacks=[checkpointer], gradient_clip_val=1.0)
    trainer.fit(module, data)
    trainer.test(module, data, ckpt_path="best")
    print(vitpe.evaluate(checkpointer.best_model_path, sizes=[20, 28, 40]))


if __name__ == "__main__":
    main(*sys.argv[1:])

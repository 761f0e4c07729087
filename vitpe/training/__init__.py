"""The LightningModule, its optimisers and its callbacks."""

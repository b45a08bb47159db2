"""The LightningModule, the DataModule, callbacks, optimisers and checkpoints."""

"""The network, its LightningModule and the ways to fine-tune it."""

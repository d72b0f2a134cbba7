"""A task that is given secrets, checks that they are the real ones, and is careless with them."""

import logging
import os

import torch

from tests.noisy_task import NoisyData, NoisyModel

MARK = "s3cr3t"


class Model(NoisyModel):
    def __init__(self, width, optimizer, scheduler, api_key=None, header=None, label=None):
        super().__init__(width, optimizer, scheduler)
        self.save_hyperparameters()
        self.example_input_array = torch.zeros(2, 6)
        assert header.startswith(f"Bearer {MARK}")

    def forward(self, x):
        return self.layers(x)

    def predict_step(self, batch):
        return self(batch[0])

    def on_train_start(self):
        assert str(self.hparams.api_key).startswith(MARK)
        logging.getLogger(__name__).warning("Logging in with %s", self.hparams.header)
        if os.environ.get("CRASH"):
            raise RuntimeError(f"{self.hparams.api_key} and {self.hparams.header} were refused")


class Data(NoisyData):
    def __init__(self, batch_size, num_workers, url):
        super().__init__(batch_size, num_workers)
        self.save_hyperparameters()
        assert f":{MARK}" in url

    def predict_dataloader(self):
        return self.val_dataloader()

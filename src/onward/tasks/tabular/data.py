"""An ordinary LightningDataModule: Friedman's first regression problem, made on the spot."""

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, RandomSampler, TensorDataset, random_split


class TabularData(LightningDataModule):
    divides_batch = True
    """`batch_size` is that of one optimizer step, over all devices and micro-batches."""

    def __init__(self, rows: int, batch_size: int, num_workers: int) -> None:
        super().__init__()
        self.rows, self.batch_size, self.num_workers = rows, batch_size, num_workers

    def setup(self, stage: str) -> None:
        generator = torch.Generator().manual_seed(0)
        x = torch.rand(self.rows, 10, generator=generator)
        a, b, c, d, e = x.T[:5]  # the other five columns are noise
        y = 10 * torch.sin(torch.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
        table = TensorDataset(x - 0.5, (y - 14) / 5)
        self.train, self.val, self.test = random_split(table, [0.8, 0.1, 0.1], generator)

    @property
    def micro_batch(self) -> int:
        trainer = self.trainer
        return self.batch_size // (
            trainer.world_size * trainer.accumulate_grad_batches if trainer else 1
        )

    def train_dataloader(self) -> DataLoader:
        whole_batches = len(self.train) + -len(self.train) % self.batch_size
        order = RandomSampler(self.train, num_samples=whole_batches)
        return DataLoader(self.train, self.micro_batch, sampler=order, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, self.micro_batch)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, self.micro_batch)

    def predict_dataloader(self) -> DataLoader:
        return DataLoader(self.test, self.batch_size)

"""An ordinary LightningDataModule: Friedman's first regression problem, made on the spot."""

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset, random_split


class TabularData(LightningDataModule):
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

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.val, self.batch_size)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.test, self.batch_size)

    def predict_dataloader(self) -> DataLoader:
        return DataLoader(self.test, self.batch_size)

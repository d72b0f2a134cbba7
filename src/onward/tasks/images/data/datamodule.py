"""The LightningDataModule. A batch is (normalised float images, labels)."""

from os import PathLike
from typing import Any

from lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, Sampler, WeightedRandomSampler

from onward.engine.resume.position import batch_shares, micro_batch_size
from onward.tasks.images.data.datasets import ImageSplits
from onward.tasks.images.data.preparing import read_splits


class ImageData(LightningDataModule):
    """The images under `root`, in class folders or with a table of labels.

    `options` are the other keys of conf/data/pictures.yaml, such as `image_size`. Onward's commands
    read the images by those keys themselves, and pass the result as `splits`.
    """

    divides_batch = True
    """`batch_size` is that of one optimizer step, over all devices and micro-batches."""

    def __init__(
        self,
        root: str | PathLike[str] | None = None,
        batch_size: int = 48,
        num_workers: int = 0,
        splits: ImageSplits | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self.splits = splits or read_splits(root, **options)
        self.classes, self.objective = self.splits.classes, self.splits.objective
        self.batch_size, self.num_workers = batch_size, num_workers

    def train_dataloader(self) -> DataLoader[Any]:
        dataset = self.splits["train"]
        count = len(dataset) + -len(dataset) % self.batch_size  # so that every batch is whole
        sampler: Sampler[int] = RandomSampler(dataset, num_samples=count)
        if self.splits.balanced:
            sampler = WeightedRandomSampler(self.splits.sample_weights(), count)
        size = micro_batch_size(self.batch_size, batch_shares(self.trainer))
        options = self.splits.loader_options(self.num_workers)
        return DataLoader(dataset, size, sampler=self.splits.in_reading_order(sampler), **options)

    def val_dataloader(self) -> DataLoader[Any]:
        return self._scoring_loader("val")

    def test_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        return self._scoring_loader("test") if "test" in self.splits else []

    def on_after_batch_transfer(self, batch: Any, dataloader_idx: int) -> tuple[Tensor, Tensor]:
        """Images stay uint8 until they are on the device, which is a quarter of the bytes."""
        images, labels = batch
        images = self.splits.normalize(images)
        if self.trainer:  # weights in half precision need such images
            images = self.trainer.precision_plugin.convert_input(images)
        return images, labels

    def _scoring_loader(self, split: str) -> DataLoader[Any]:
        size = self.batch_size * self.splits.scoring_batches // batch_shares(self.trainer)
        options = self.splits.loader_options(self.num_workers)
        return DataLoader(self.splits[split], max(1, size), **options)

"""Time to an augmented, normalised training image on one core, against ImageFolder."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.speed.figures import Ratio, alternate
from benchmarks.speed.options import Options, leave_out
from benchmarks.speed.photos import write_photos
from onward.config.compose import compose
from onward.config.request import Request
from onward.engine.resume.loader import BatchIndices, Fetcher
from onward.task import Context

# Apart, because ruff sorts these as another package's in a clone that has removed the task.
from onward.tasks.images.config import ImageDataConfig
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.data.preparing import DataStats, prepare_splits, resolve_data
from onward.tasks.images.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing

PREPROCESSING = Preprocessing(224, 256, "bilinear", IMAGENET_MEAN, IMAGENET_STD)
BATCH = 16
LEAST_SECONDS = 1

Epoch = Callable[[], Iterator[torch.Tensor]]


def measure(options: Options) -> Iterator[Ratio]:
    torch.set_num_threads(1)
    if options.photos:
        yield compare(options.photos, options.trials, target=5)
    else:
        leave_out("the input pipeline on real photos", "--photos")
    large = write_photos(options.scratch / "12-megapixel JPEGs", BATCH, 4000, 3000)
    yield compare(large, options.trials, target=50)


def compare(root: Path, trials: int, target: float) -> Ratio:
    started = time.process_time()
    data = cached(root)
    fill = 1000 * (time.process_time() - started) / len(data.splits.selection.images)
    print(f"{root.name}: filling the cache took {fill:.3g} ms of CPU time an image, once.")
    epochs = {"Onward": partial(our_epoch, data), "ImageFolder": partial(stock_epoch, root)}
    contenders = {name: partial(milliseconds_each, epoch) for name, epoch in epochs.items()}
    ours, stock = alternate(contenders, trials).values()
    measure = f"input pipeline, {root.name}, ImageFolder / ours"
    return Ratio(measure, "ms an image", stock, ours, target, details={"fill_ms": fill})


def cached(root: Path) -> ImageData:
    typed = [f"data.root={root}", "data.augment=standard", "data.num_workers=0"]
    config = ImageDataConfig.parse(compose(Request.parse(["train", *typed])))
    stats = DataStats.of(config.data)
    splits = prepare_splits(resolve_data(config, stats, "cpu"), Context(), stats, PREPROCESSING)
    return ImageData(batch_size=BATCH, splits=splits)


def our_epoch(data: ImageData) -> Iterator[torch.Tensor]:
    """Through the engine's fetcher, so that seeding every sample is paid for."""
    loader = data.train_dataloader()
    order = list(loader.sampler)
    batches = [
        BatchIndices(0, slot, order[slot : slot + BATCH]) for slot in range(0, len(order), BATCH)
    ]
    for batch in Fetcher(loader, seed=0, stage="train").fetch(batches):
        yield data.on_after_batch_transfer(batch, 0)[0]


def stock_epoch(root: Path) -> Iterator[torch.Tensor]:
    steps = [
        transforms.RandomResizedCrop(PREPROCESSING.size, scale=(0.5, 1)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize(PREPROCESSING.mean, PREPROCESSING.std),
    ]
    images = ImageFolder(root / "train", transforms.Compose(steps))
    for batch, _ in DataLoader(images, BATCH, shuffle=True):
        yield batch


def milliseconds_each(epoch: Epoch) -> float:
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < LEAST_SECONDS:
        count += sum(map(len, epoch()))
    return 1000 * seconds / count

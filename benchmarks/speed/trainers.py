"""Four ways to train the same ResNet-18 with AdamW, timed from the inside."""

import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy

from benchmarks.speed.photos import CLASSES, write_photos
from benchmarks.speed.relay import end_step, step_seconds
from onward import cli
from onward.child import PRELOADED
from onward.engine.console import quiet_libraries
from onward.engine.hardware.cores import available_cores

BATCH = 32


@dataclass(frozen=True)
class Job:
    size: int
    steps: int
    steps_between_saves: int | None = None

    def batches(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Ready in memory: a baseline pays nothing for loading, while Onward does."""
        batch = torch.randn(BATCH, 3, self.size, self.size), torch.randint(CLASSES, (BATCH,))
        return [batch] * self.steps


SAVE_SECONDS: list[float] = []
"""One a process, since Onward builds its callbacks by name and hands none back."""


class Stopwatch(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        save = trainer.save_checkpoint

        def timed_save(*args: Any, **kwargs: Any) -> None:
            started = time.perf_counter()
            save(*args, **kwargs)
            SAVE_SECONDS.append(time.perf_counter() - started)

        trainer.save_checkpoint = timed_save

    def on_train_batch_end(self, *_: Any) -> None:
        end_step()


class StockModule(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = timm.create_model("resnet18", num_classes=CLASSES)

    def training_step(self, batch: Any, batch_idx: int) -> torch.Tensor:
        loss = cross_entropy(self.network(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def plain_loop(job: Job, folder: Path, tuned: bool = False) -> None:
    layout = torch.channels_last if tuned else torch.contiguous_format
    network = timm.create_model("resnet18", num_classes=CLASSES).to(memory_format=layout)
    optimizer = torch.optim.AdamW(network.parameters(), fused=tuned or None)
    for images, labels in job.batches():
        optimizer.zero_grad()
        cross_entropy(network(images.contiguous(memory_format=layout)), labels).backward()
        optimizer.step()
        end_step()


def tuned_loop(job: Job, folder: Path) -> None:
    plain_loop(job, folder, tuned=True)


def stock_lightning(job: Job, folder: Path) -> None:
    saving = ModelCheckpoint(every_n_train_steps=job.steps_between_saves)
    trainer = Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=folder, callbacks=[Stopwatch(), saving]
    )
    trainer.fit(StockModule(), torch.utils.data.DataLoader(job.batches(), batch_size=None))


def onward(job: Job, folder: Path) -> None:
    """The real command with its guard, loggers and loader. Every layer and BatchNorm trains."""
    photos = write_photos(
        folder / "photos", BATCH * job.steps, job.size * 3 // 2, job.size * 9 // 8
    )
    settings = (
        "model=resnet18 model.pretrained=false finetune=full trainer.accelerator=cpu "
        f"data.image_size={job.size} data.batch_size={BATCH} trainer.max_epochs=1 "
        f"checkpoint.every_n_steps={job.steps_between_saves or 'null'} "
        f"+callbacks.stopwatch._target_={__name__}.Stopwatch"
    )
    if cli.main(["train", *settings.split(), f"data.root={photos}", f"run_dir={folder / 'run'}"]):
        raise RuntimeError("onward train failed")


def timed_saves(trainer: Callable[[Job, Path], None], job: Job, scratch: Path) -> list[float]:
    """The seconds that the training thread spent in each save.

    In a new process, so that no contender inherits another's settings or memory.
    """
    multiprocessing.set_forkserver_preload([*PRELOADED, __name__])
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool,
    ):
        return pool.submit(_quietly, trainer, job, Path(folder)).result()


def timed_in_turns(
    trainers: Mapping[str, Callable[[Job, Path], None]], job: Job, scratch: Path
) -> dict[str, list[float]]:
    """The seconds of each one's every step. The first includes its setting up."""
    multiprocessing.set_forkserver_preload([*PRELOADED, __name__])
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        runners = {
            name: partial(_quietly, trainer, job, Path(tempfile.mkdtemp(dir=folder)))
            for name, trainer in trainers.items()
        }
        return step_seconds(runners, job.steps)


def _quietly(trainer: Callable[[Job, Path], None], job: Job, folder: Path) -> list[float]:
    torch.set_num_threads(available_cores())
    quiet_libraries()
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()) as errors:
        try:
            trainer(job, folder)
        except Exception as error:
            error.add_note(errors.getvalue())
            raise
    return SAVE_SECONDS

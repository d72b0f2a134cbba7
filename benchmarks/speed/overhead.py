"""What `onward.Trainer` itself costs: beside a stock Trainer, and in finding a model's state."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import lightning
import torch
import torchvision
from torch.utils.data import DataLoader, TensorDataset

import onward
from benchmarks.speed.figures import Ratio, alternate, summary
from benchmarks.speed.options import Options
from onward.engine.console import quiet_libraries, silenced
from onward.engine.resume.found_state import FoundState

QUIET: dict[str, Any] = {"enable_progress_bar": False, "enable_model_summary": False}


class Rows(lightning.LightningModule):
    """40,000 rows that cost nothing to fetch, and a model that costs almost nothing to train."""

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self.net, self.batch_size = torch.nn.Linear(4, 1), batch_size

    def train_dataloader(self) -> DataLoader:
        x = torch.randn(40_000, 4)
        return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), self.batch_size, shuffle=True)

    def training_step(self, batch: Any) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.01)

    def on_train_start(self) -> None:
        self.began = time.process_time()

    def on_train_end(self) -> None:
        self.seconds = time.process_time() - self.began


class ResNet(Rows):
    def __init__(self) -> None:
        super().__init__(batch_size=8)
        self.resnet = torchvision.models.resnet50()

    def on_train_start(self) -> None:
        self.found = FoundState(self.trainer, [], settings_changed=False)
        self.found.watch()

    def on_train_end(self) -> None:
        self.times = [milliseconds(partial(self.found.saved, False, False)) for _ in range(21)]


def measure(options: Options) -> Iterator[Ratio]:
    torch.set_num_threads(1)
    quiet_libraries()
    for size, target in ((512, 1.15), (32, None)):
        kinds = {"Onward": onward.Trainer, "stock Lightning": lightning.Trainer}
        fits = {name: partial(cpu_seconds, kind, size, options) for name, kind in kinds.items()}
        ours, stock = alternate(fits, options.trials).values()
        name = f"CPU time with batches of {size} rows, ours / stock Lightning"
        yield Ratio(name, "s", ours, stock, at_most=target)
    arguments = {"max_steps": 2, "enable_checkpointing": False, "logger": False}
    onward.Trainer(accelerator="cpu", **QUIET, **arguments).fit(model := ResNet())
    print(f"Finding the state of a ResNet-50: {summary(model.times, 'ms')} a save.")


def cpu_seconds(kind: type[lightning.Trainer], batch_size: int, options: Options) -> float:
    with tempfile.TemporaryDirectory(dir=options.scratch) as folder, silenced():
        trainer = kind(default_root_dir=folder, accelerator="cpu", max_epochs=3, **QUIET)
        trainer.fit(model := Rows(batch_size))
    return model.seconds


def milliseconds(action: Any) -> float:
    started = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - started)

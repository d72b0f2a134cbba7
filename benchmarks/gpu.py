"""Training throughput and peak memory of `onward train`, at each precision.

    python -m benchmarks.gpu [key=value ...]

The settings go on top of ResNet-50 at 224 pixels. The first epoch, which decodes, tunes and
compiles, is not timed. Without a GPU nothing is measured, unless trainer.accelerator=cpu is given.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from PIL import Image

from onward.engine.console import table
from onward.engine.hardware.devices import available_accelerators, describe_device
from onward.engine.hardware.precision import PRECISIONS, is_native
from onward.engine.resume.exact import training_loader
from onward.launch.child import start_command

PICTURES, CLASSES, SIDE = 2560, 10, 256
SETTINGS = (
    *("model=resnet50", "model.pretrained=false", "finetune=full", "finetune.fit_head=false"),
    *("data.image_size=224", "data.batch_size=128", "trainer.devices=1", "trainer.max_epochs=4"),
    *("logger=csv", "+callbacks.stopwatch._target_=benchmarks.gpu.Stopwatch"),
)


class Stopwatch(Callback):
    """Times the training batches of every epoch but the first, loading and saving included."""

    def __init__(self) -> None:
        self.seconds, self.pictures, self.started = 0.0, 0, 0.0

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.started = _now()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if trainer.is_last_batch and trainer.current_epoch > 0:
            self.seconds += _now() - self.started
            self.pictures += training_loader(trainer).samples_before(
                int(trainer.num_training_batches)
            )

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            row = [round(self.pictures / self.seconds), describe_device(pl_module.device)]
            (Path(trainer.default_root_dir) / "throughput.json").write_text(json.dumps(row))


def _now() -> float:
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    return time.perf_counter()


def write_pictures(root: Path) -> None:
    noise = np.random.default_rng(0)
    for index in range(PICTURES):
        folder = root / f"class-{index % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(noise.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        blotches.resize((SIDE, SIDE)).save(folder / f"{index}.jpg")


def measure(folder: Path, precision: str, typed: list[str]) -> list[object]:
    run, output = folder / precision, folder / f"{precision}.txt"
    settings = dict(word.split("=", 1) for word in (*SETTINGS, *typed))
    settings |= {"data.root": str(folder / "pictures"), "run_dir": str(run)}
    words = ["train", *map("=".join, settings.items()), f"trainer.precision={precision}"]
    process = start_command(words, output, env={"ONWARD_CACHE": str(folder / "cache")})
    process.join()
    if process.exitcode:
        sys.exit(output.read_text())
    return [precision, *json.loads((run / "throughput.json").read_text())]


def main(typed: list[str]) -> None:
    on_cpu = "trainer.accelerator=cpu" in typed
    accelerator = "cpu" if on_cpu else available_accelerators()[0]
    if accelerator == "cpu" and not on_cpu:
        print("torch sees no GPU, so no throughput was measured.")
        return
    with tempfile.TemporaryDirectory(prefix="onward-") as folder:
        write_pictures(Path(folder) / "pictures")
        native = [precision for precision in PRECISIONS if is_native(precision, accelerator)]
        rows = [measure(Path(folder), precision, typed) for precision in native]
    print(table(["precision", "pictures/s", "device and memory"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])

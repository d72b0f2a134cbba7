"""Onward's side: made-up data and weights, which need no network, and timed commands."""

import json
import time
from pathlib import Path

import numpy as np
import torch
from lightning import Callback, LightningModule, Trainer
from PIL import Image

from onward.child import last_error, start_command
from onward.engine.resume.exact import training_loader

CLASSES = 10


class Failed(Exception):
    """With the cause."""


class Stopwatch(Callback):
    """Times the training batches of every epoch but the first, which captures and warms up."""

    def __init__(self) -> None:
        self.rates: list[float] = []

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.started = now()

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: object) -> None:
        if trainer.is_last_batch and trainer.current_epoch > 0:
            images = training_loader(trainer).samples_before(int(trainer.num_training_batches))
            self.rates.append(images / (now() - self.started))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        (Path(trainer.default_root_dir) / "rates.json").write_text(json.dumps(self.rates))


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def write_images(root: Path, count: int, side: int) -> Path:
    noise = np.random.default_rng(0)
    for index in range(count + 4 * CLASSES):
        folder = root / ("train" if index < count else "val") / f"class-{index % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        blotches = Image.fromarray(noise.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        blotches.resize((side, side)).save(folder / f"{index}.jpg")
    return root


def write_dinov2(folder: Path, width: int = 384, heads: int = 6, patch: int = 14) -> Path:
    """By default DINOv2-small, with random weights. Onward takes them for trained ones."""
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.Dinov2Config(
        hidden_size=width, num_attention_heads=heads, patch_size=patch, image_size=37 * patch
    )
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.BitImageProcessor().save_pretrained(folder)
    return folder


def run(words: list[str], folder: Path, seconds: float) -> str:
    """What `onward *words` prints. It is ended after `seconds`."""
    output = folder / "output.txt"
    output.unlink(missing_ok=True)
    process = start_command(words, output, folder, {"ONWARD_CACHE": str(folder / "cache")})
    process.join(max(seconds, 0))
    if is_late := process.is_alive():
        process.kill()
        process.join()
    said = output.read_text() if output.exists() else ""
    if is_late:
        raise Failed(f"not finished in {seconds:.0f} s. It last said: {said[-300:].strip()}")
    if process.exitcode:
        raise Failed(error.cause if (error := last_error(output)) else said[-1000:])
    return said


def images_a_second(settings: list[str], folder: Path, seconds: float) -> list[float]:
    """In each epoch of a full fine-tune, with augmenting, logging and the guard."""
    place = folder / f"run-{time.monotonic_ns()}"
    usual = ["finetune=full", "finetune.fit_head=false", "trainer.devices=1", f"run_dir={place}"]
    usual += ["checkpoint.every_n_epochs=null", "trainer.check_val_every_n_epoch=1000"]
    watch = f"+callbacks.stopwatch._target_={__name__}.Stopwatch"
    said = run(["train", *usual, watch, *settings], folder, seconds)
    for line in said.splitlines():
        if "cuda_graph is not used" in line or "no deterministic form" in line:
            print(f"  {line}", flush=True)
    return json.loads((place / "rates.json").read_text())

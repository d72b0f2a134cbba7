"""The host's time for a training step: a GPU's settings on one CPU core, with a tiny network.

    python -m benchmarks.gpu.host [key=value ...]

With so little to compute, nearly all the time is Python's and the dispatcher's. The best of
19 epochs counts. A GPU's default is to keep the images, so add data.resident=true.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.gpu import commands, loops
from benchmarks.gpu.commands import CLASSES

SIZE, BATCH, STEPS = 16, 48, 100
AS_ON_A_GPU = ("data.augment_on=device", "guard.every_n_steps=50", "data.augment=standard")


class Tiny(torch.nn.Sequential):
    def __init__(self) -> None:
        blocks = [torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()) for _ in range(4)]
        stem = torch.nn.Conv2d(3, 8, SIZE)
        super().__init__(stem, torch.nn.Flatten(), *blocks)


def main(typed: list[str]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or torch looks for a driver at every step
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory(prefix="onward-") as name:
        images = commands.write_images(Path(name) / "images", BATCH * STEPS, SIZE)
        settings = [f"data.root={images}", f"data.image_size={SIZE}", f"data.batch_size={BATCH}"]
        settings += ["model.backbone._target_=benchmarks.gpu.host.Tiny", "trainer.max_epochs=20"]
        settings += [
            "trainer.accelerator=cpu",
            "threads=1",
            "finetune.layer_decay=0.85",
            *AS_ON_A_GPU,
        ]
        ours = max(commands.images_a_second([*settings, *typed], Path(name), 600))
    bare = loops.plain(torch.nn.Sequential(Tiny(), torch.nn.Linear(8, CLASSES)), SIZE, BATCH, "cpu")
    print(f"Onward: {1000 * BATCH / ours:.2f} ms a step. Plain loop: {1000 * BATCH / bare:.2f} ms.")


if __name__ == "__main__":
    main(sys.argv[1:])

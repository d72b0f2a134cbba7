"""fastai's recipe, run by a Python that has it: FOLDER MODEL SIZE EPOCHS SEED."""

import sys

import torch
from fastai.vision import all as fastai


class SayAccuracy(fastai.Callback):
    def after_validate(self) -> None:
        print(f"accuracy {100 * float(self.learn.metrics[0].value):.3f}%", flush=True)


def main(folder: str, model: str, size: int, epochs: int, seed: int) -> None:
    fastai.set_seed(seed)
    loaders = fastai.ImageDataLoaders.from_folder(
        folder,
        valid="val",
        item_tfms=[fastai.RandomResizedCrop(size, min_scale=0.5), fastai.FlipItem()],
        bs=32,
        num_workers=0,
        device=torch.device("cpu"),
    )
    learner = fastai.vision_learner(loaders, model, metrics=fastai.accuracy, cbs=SayAccuracy())
    learner.model.to(memory_format=torch.channels_last)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(max(1, epochs - 1), base_lr=4e-3)  # after one epoch of the head alone


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:]))

"""fastai's recipe, run by a Python that has it."""

import argparse

import torch
from fastai.vision import all as fastai

PLAIN_HEAD = {"lin_ftrs": [], "first_bn": False, "concat_pool": False, "ps": 0.0}


class SayAccuracy(fastai.Callback):
    def after_validate(self) -> None:
        print(f"accuracy {100 * float(self.learn.metrics[0].value):.3f}%", flush=True)


def main(
    folder: str,
    model: str,
    size: int,
    epochs: int,
    seed: int,
    lr: float = 4e-3,
    lr_mult: float = 100,
    batch: int = 32,
    min_scale: float = 0.5,
    frozen_epochs: int = 1,
    still_batchnorm: bool = False,
    plain_head: bool = False,
) -> None:
    fastai.set_seed(seed)
    crop = fastai.RandomResizedCrop(size, min_scale=min_scale)
    loaders = fastai.ImageDataLoaders.from_folder(
        folder,
        valid="val",
        item_tfms=[crop, fastai.FlipItem()],
        bs=batch,
        num_workers=0,
        device=torch.device("cpu"),
    )
    learner = fastai.vision_learner(
        loaders,
        model,
        metrics=fastai.accuracy,
        cbs=SayAccuracy(),
        train_bn=not still_batchnorm,
        **(PLAIN_HEAD if plain_head else {}),
    )
    learner.model.to(memory_format=torch.channels_last)
    with learner.no_bar(), learner.no_logging():
        thawed_epochs = max(1, epochs - frozen_epochs)
        learner.fine_tune(thawed_epochs, lr, freeze_epochs=frozen_epochs, lr_mult=lr_mult)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    add = parser.add_argument
    add("folder")
    add("model")
    for name in ("size", "epochs", "seed", "--batch", "--frozen-epochs"):
        add(name, type=int)
    for name in ("--lr", "--lr-mult", "--min-scale"):
        add(name, type=float)
    add("--still-batchnorm", action="store_true", help="no backward pass through a frozen body")
    add("--plain-head", action="store_true", help="one linear layer instead of fastai's head")
    main(**vars(parser.parse_intermixed_args()))

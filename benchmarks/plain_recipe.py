"""Runs `finetune=full` beside the plainest recipe, at equal epochs, and prints a row of a table.

    python -m benchmarks.plain_recipe FOLDER_OR_TABLE MODEL SIZE [--seeds 0 1 2] [--lr 2e-3]

The plain recipe is a new head, live BatchNorm, AdamW with one cycle, label smoothing and small
shifts. It gets the split, the image size and the batch size that Onward's run had. Each run takes
one thread, and `--jobs` run at once.
"""

import argparse
import json
import random
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import mean

import torch
from torch.utils.data import DataLoader

from benchmarks.strategies import train
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.data.datasets import collate
from onward.tasks.images.model.building import network_for, preprocessing_of

SMOOTHING = 0.1


def plain_loop(settings: dict, lr: float) -> list[float]:
    """The validation score after each epoch."""
    torch.set_num_threads(1)
    torch.manual_seed(settings["seed"])
    random.seed(settings["seed"])  # the shifts draw from it
    name, options = settings["model"]["name"], settings["data"]
    size, epochs = options["image_size"], settings["trainer"]["max_epochs"]
    kept = {key: options[key] for key in ("root", "labels", "fit", "val_fraction", "split_seed")}
    preprocessing = preprocessing_of(name).at(size, settings["model"]["crop"])
    data = ImageData(**kept, preprocessing=preprocessing, augment={"shift": 0.08})
    splits, objective, network = data.splits, data.objective, network_for(data, name)
    loader = partial(DataLoader, batch_size=options["batch_size"], collate_fn=collate)
    batches = loader(splits["train"], shuffle=True, drop_last=True)
    optimizer = torch.optim.AdamW(network.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, epochs * len(batches))
    scores = []
    for _ in range(epochs):
        for images, labels in batches:
            outputs = network(splits.normalize(images))
            optimizer.zero_grad()
            objective.losses(outputs, labels, smoothing=SMOOTHING).mean().backward()
            optimizer.step()
            schedule.step()
        with network.evaluating():
            pairs = [(network(splits.normalize(x)), y) for x, y in loader(splits["val"])]
        outputs, labels = map(torch.cat, zip(*pairs, strict=True))
        scores.append(objective.score(outputs, labels, None)[objective.monitor])
    return scores


def both(options: argparse.Namespace, seed: int) -> list[float]:
    """Onward's last and best score, and then the plain recipe's."""
    is_table = options.data.is_file()
    words = [f"data.{'labels' if is_table else 'root'}={options.data}", *options.settings]
    words += [f"model.name={options.model}", f"data.image_size={options.size}", "finetune=full"]
    words += [f"seed={seed}", "threads=1", "data.num_workers=0"]
    ours = train(words, "val/map" if is_table else "val/acc")
    theirs = plain_loop(ours.settings, options.lr)
    scores = [ours.last_accuracy, ours.accuracy, theirs[-1], max(theirs)]
    print(f"seed {seed}: {json.dumps([round(score, 4) for score in scores])}", flush=True)
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="class folders, or a table with several labels")
    parser.add_argument("model", help="as model.name takes it")
    parser.add_argument("size", help="as data.image_size takes it")
    parser.add_argument("settings", nargs="*", help="more settings, such as trainer.max_epochs=10")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--lr", type=float, default=2e-3, help="the plain recipe's peak rate")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_intermixed_args()
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        columns = list(zip(*pool.map(partial(both, options), options.seeds), strict=True))
    cells = [f"{mean(one):.3f} ({min(one):.3f} to {max(one):.3f})" for one in columns]
    print("| data | model | Onward, last | best | plain, last | best |\n" + "| --- " * 6 + "|")
    print(f"| {options.data.stem} | {options.model} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()

"""Kill runs at random moments, and check that each ends as if it had never been killed.

python -m benchmarks.soak --kills 200 --seed 0
"""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from onward import child
from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.text import table
from tests.processes import Command, Onward
from tests.runs import CONF, assert_same_runs

NOISY = "experiment=noisy trainer.max_epochs=8"
IMAGES = (
    "data.root=images model=small_cnn data.batch_size=12 trainer.max_epochs=4 model.dropout=0.1 "
    "trainer.log_every_n_steps=1 checkpoint.every_n_steps=2 threads=1 logger=csv"
)
CONFIGURATIONS = {
    "own task, TensorBoard, workers": f"{NOISY} logger=tensorboard data.num_workers=2",
    "accumulation, EMA, one-cycle": f"{NOISY} trainer.accumulate_grad_batches=3 callbacks=ema "
    "scheduler=onecycle trainer.check_val_every_n_epoch=2",
    "plateau, early stopping, validation every 3 steps": f"{NOISY} scheduler=plateau "
    "scheduler.patience=0 optimizer.lr=0.05 callbacks=early_stopping trainer.val_check_interval=3",
    "fp16 with a scaler, step schedule": f"{NOISY} trainer.precision=16-mixed amp.force=true "
    "amp.growth_interval=3 scheduler=step scheduler.every_n_epochs=2 trainer.gradient_clip_val=1",
    "images: augmentation, mixup, cutmix": f"{IMAGES} data.augment=strong model.mixup=0.4 "
    "model.cutmix=1 optimizer=sgd scheduler=constant",
    "images: gradual unfreezing, EMA": f"{IMAGES} finetune=gradual callbacks=ema",
    "DDP, 3 ranks": f"{NOISY} trainer.devices=3 trainer.accumulate_grad_batches=2",
    "FSDP, 2 ranks, full checkpoints": f"{NOISY} trainer.devices=2 trainer.strategy=fsdp",
    "FSDP, 2 ranks, sharded": f"{NOISY} trainer.devices=2 trainer.strategy=fsdp "
    "checkpoint.sharded=true trainer.gradient_clip_val=0.5",
}
ON_IMAGES = [name for name, words in CONFIGURATIONS.items() if words.startswith(IMAGES)]
SHARE_DURING_START_UP = 0.2


def soak(onward: Onward, settings: str, kills: int, chance: random.Random) -> Counter:
    """Raises at the first difference or unreadable checkpoint. Returns what was done."""
    folder = Path(tempfile.mkdtemp(dir=onward.cwd))
    words = ("train", CONF, *settings.split(), "ckpt_path=last")
    began = time.monotonic()
    unbroken = onward.start(*words, f"run_dir={folder / 'unbroken'}")
    wait_for_training(unbroken)
    start_up = time.monotonic() - began
    unbroken.finish()
    training = time.monotonic() - began - start_up
    tally: Counter = Counter()
    while tally["kills"] < kills:
        run = folder / f"killed-{tally['runs']}"
        while True:
            command = onward.start(*words, f"run_dir={run}")
            if tally["kills"] == kills:
                command.finish()
            elif chance.random() < SHARE_DURING_START_UP:
                command.process.join(chance.uniform(0, start_up))
            else:
                wait_for_training(command)
                command.process.join(chance.uniform(0, training / 3))
            kill_a_rank(command, chance, any_rank="trainer.devices" in settings)
            if (result := command.finish(status=None)).status == 0:
                break
            assert result.status == -signal.SIGKILL or "was killed" in result.output, result.output
            tally["kills"] += 1
            tally["in a save"] += any(run.glob("checkpoints/.*.partial"))
            for path in run.glob("checkpoints/*.ckpt"):
                read_checkpoint(path)
        assert_same_runs(folder / "unbroken", run)
        tally["runs"] += 1
    return tally


def wait_for_training(command: Command) -> None:
    command.wait_until(lambda: "Precision:" in command.output or not command.process.is_alive())


def kill_a_rank(command: Command, chance: random.Random, any_rank: bool) -> None:
    with suppress(psutil.NoSuchProcess):
        if command.process.is_alive():
            first = psutil.Process(command.pid)
            chance.choice([first, *(first.children() if any_rank else [])]).kill()


def prepare_images(folder: Path) -> None:
    from tests.tasks.images.image_folders import write_images

    write_images(folder / "images", per_class=20)
    child.PRELOADED += ["onward.tasks.images.task", "timm"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200, help="in all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="", help="the configurations whose name holds this text")
    options = parser.parse_args()
    chosen = {name: words for name, words in CONFIGURATIONS.items() if options.only in name}
    folder = Path(tempfile.mkdtemp(prefix="onward-soak-"))
    print(f"Runs and logs are in {folder}.", flush=True)
    os.environ["ONWARD_CACHE"] = str(folder / "cache")
    if (Path(__file__).parents[1] / "tests/tasks/images").is_dir():
        prepare_images(folder)
    else:  # a clone may have removed that task
        chosen = {name: words for name, words in chosen.items() if name not in ON_IMAGES}
    tallies = {}
    with Onward(folder, logs=folder) as onward:
        onward("--help")  # the first command pays for the imports
        for number, (name, settings) in enumerate(chosen.items()):
            share = len(range(number, options.kills, len(chosen)))
            tallies[name] = soak(onward, settings, share, random.Random(f"{options.seed} {name}"))
            print(f"{name}: identical", flush=True)
    tallies["all"] = sum(tallies.values(), Counter())
    columns = ("kills", "in a save", "runs")
    rows = [(name, *(tally[column] for column in columns)) for name, tally in tallies.items()]
    print(table(("configuration", *columns), rows))
    print("No difference and no unreadable checkpoint.")


if __name__ == "__main__":
    main()

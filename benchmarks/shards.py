"""Measures training on WebDataset shards: the start, a resume, reading, and the order.

    python -m benchmarks.shards start SCRATCH [--images 1000000] [key=value ...]
    python -m benchmarks.shards reading SCRATCH [--photos FOLDER]
    python -m benchmarks.shards order SCRATCH --photos FOLDER [key=value ...]

The shards are written to SCRATCH, and kept for the next time. `reading` needs the packages
webdataset and litdata. Keep the machine otherwise idle.
"""

import argparse
import io
import os
import re
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.strategies import train

Sample = tuple[bytes, int]
CLASSES, STEPS_WATCHED, BATCH = 10, 100, 48


def generated(count: int) -> Iterator[Sample]:
    """JPEGs of 32 px, sorted by class. A number after the image makes each file another."""
    noise, jpegs = np.random.default_rng(0), []
    for _ in range(1000):
        blotches = Image.fromarray(noise.integers(256, size=(8, 8, 3), dtype=np.uint8))
        blotches.resize((32, 32)).save(buffer := io.BytesIO(), "JPEG")
        jpegs.append(buffer.getvalue())
    return ((jpegs[n % 1000] + b"%d" % n, n * CLASSES // count) for n in range(count))


def photos(folder: Path) -> Iterator[Sample]:
    for label, own in enumerate(sorted(filter(Path.is_dir, folder.iterdir()))):
        yield from ((path.read_bytes(), label) for path in sorted(own.rglob("*.jpg")))


def write_shards(folder: Path, samples: Iterable[Sample], each: int, name: str = "train") -> Path:
    """In the form that WebDataset's own writer gives them."""
    if not (folder / f".{name}").exists():
        folder.mkdir(parents=True, exist_ok=True)
        numbered = enumerate(samples)
        while part := list(islice(numbered, each)):
            with tarfile.open(folder / f"{name}-{part[0][0] // each:05}.tar", "w") as tar:
                for key, (image, label) in part:
                    for field, content in (("cls", b"%d" % label), ("jpg", image)):
                        info = tarfile.TarInfo(f"{key:08}.{field}")
                        info.size, info.mtime = len(content), time.time()
                        tar.addfile(info, io.BytesIO(content))
        (folder / f".{name}").touch()
    return folder


def launch(words: list[str], run: Path, cache: Path) -> str:
    """The seconds until a new step is saved, and each rank's memory some steps later."""

    def step() -> int:
        return max((int(p.stem[5:]) for p in run.glob("checkpoints/step-*.ckpt")), default=0)

    def wait_for(wanted: int) -> None:
        while step() < wanted:
            if process.poll() is not None:
                raise SystemExit(f"The run ended before step {wanted}.")
            time.sleep(0.02)

    command = [sys.executable, "-m", "onward", "train", *words, f"run_dir={run}"]
    before, began = step(), time.monotonic()
    environment = os.environ | {"ONWARD_CACHE": str(cache)}
    process = psutil.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    wait_for(before + 1)
    seconds = time.monotonic() - began
    wait_for(before + STEPS_WATCHED)
    family = [process, *process.children()]
    sizes = [size for size in map(memory, family) if size[0] > 200]  # the ranks, and no helper
    for one in family:
        one.kill()
    process.wait()
    return f"{seconds:.1f} s | " + "; ".join(f"{now} MB (peak {peak})" for now, peak in sizes)


def memory(process: psutil.Process) -> list[int]:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return [int(re.findall(rf"{key}:\s*(\d+)", status)[0]) // 1000 for key in ("VmRSS", "VmHWM")]


def start(options: argparse.Namespace) -> None:
    print("| images | first step | memory | resume | memory | resume, empty cache | memory |")
    print("| --- " * 7 + "|")
    for count in (1000, options.images // 10, options.images):
        shards = write_shards(options.scratch / str(count), generated(count), 10_000)
        words = [f"data.root={shards}", "data.decode_first=false", "checkpoint.every_n_steps=1"]
        words += ["trainer.max_epochs=50", "data.num_workers=0", *options.settings]
        with tempfile.TemporaryDirectory(dir=options.scratch) as name:
            run, caches = Path(name, "run"), [Path(name, one) for one in ("cache", "cache", "new")]
            commands = [words, ["ckpt_path=last"], ["ckpt_path=last"]]
            cells = [launch(own, run, cache) for own, cache in zip(commands, caches, strict=True)]
        print(f"| {count:,} | {' | '.join(cells)} |", flush=True)


def reading(options: argparse.Namespace) -> None:
    """From the shards to shuffled uint8 batches of centre crops, on one thread."""
    import litdata
    import torch
    import webdataset
    from torch.utils.data import DataLoader
    from torchvision import transforms

    from onward.tasks.images.data.datamodule import ImageData

    torch.set_num_threads(1)
    size, each = (224, 250) if options.photos else (32, 5000)
    samples = list(photos(options.photos) if options.photos else generated(50_000))
    folder = options.scratch / f"reading-{size}"
    shards = write_shards(folder / "tars", samples, each)
    write_shards(
        shards, [(samples[0][0] + b"val", 0)], each, "val"
    )  # so that all else is trained on
    fit = transforms.Compose(
        [transforms.Resize(size), transforms.CenterCrop(size), transforms.PILToTensor()]
    )

    def decoded(image: bytes, label: Any) -> tuple[Any, int]:
        return fit(Image.open(io.BytesIO(image)).convert("RGB")), int(label)

    if not (folder / "litdata/index.json").exists():
        writer = litdata.streaming.Cache(str(folder / "litdata"), chunk_size=each)
        for key, (image, label) in enumerate(samples):
            writer[key] = {"jpg": image, "cls": label}
        writer.done()
        writer.merge()

    def ours(cache_gb: float) -> Any:
        words = {"image_size": size, "fit": "crop", "augment": "none", "decode_first": False}
        return ImageData(shards, BATCH, cache_gb=cache_gb, **words).train_dataloader()

    def with_webdataset() -> Any:
        files = sorted(map(str, shards.glob("train*.tar")))
        stream = webdataset.WebDataset(files, shardshuffle=100).shuffle(1000)
        return DataLoader(stream.map(lambda one: decoded(one["jpg"], one["cls"])), BATCH)

    def with_litdata() -> Any:
        stream = litdata.StreamingDataset(
            str(folder / "litdata"),
            shuffle=True,
            transform=lambda one: decoded(one["jpg"], one["cls"]),
        )
        return DataLoader(stream, BATCH)

    def rate(loader: Any) -> float:
        began = time.monotonic()
        return sum(len(labels) for _, labels in loader) / (time.monotonic() - began)

    contenders: dict[str, Callable[[], Any]] = {
        "webdataset": with_webdataset,
        "litdata": with_litdata,
        "Onward, no cache": lambda: ours(0),
        "Onward, first epoch": lambda: ours(20),
        "Onward, later epochs": lambda: ours(20),
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(options.trials):
        with tempfile.TemporaryDirectory(dir=options.scratch) as cache:
            os.environ["ONWARD_CACHE"] = cache
            for name, loader in contenders.items():
                rates[name].append(rate(loader()))
    print("| reader | images a second |\n| --- | --- |")
    for name, own in rates.items():
        print(f"| {name} | {statistics.median(own):,.0f} ({min(own):,.0f} to {max(own):,.0f}) |")


def order(options: argparse.Namespace) -> None:
    """On shards that are sorted by class, made from a folder with `train` and `val`."""
    folder = options.scratch / f"sorted-{options.photos.name}"
    for split in ("train", "val"):
        write_shards(folder, photos(options.photos / split), options.each, split)
    print("| data.shuffle | val/acc of the last epoch |\n| --- | --- |")
    for shuffle in ("full", "blocks"):
        words = [f"data.root={folder}", f"data.shuffle={shuffle}", *options.settings]
        scores = [train([*words, f"seed={seed}"]).last_accuracy for seed in range(options.trials)]
        spread = f"{min(scores):.3f} to {max(scores):.3f}"
        print(f"| {shuffle} | {statistics.mean(scores):.3f} ({spread}) |")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    measures = {measure.__name__: measure for measure in (start, reading, order)}
    parser.add_argument("measure", choices=measures)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("settings", nargs="*", help="for the runs, such as model=small_cnn")
    parser.add_argument("--images", type=int, default=1_000_000)
    parser.add_argument("--photos", type=Path, help="class folders of .jpg files")
    parser.add_argument("--each", type=int, default=100, help="images in a shard, for `order`")
    parser.add_argument("--trials", type=int, default=3)
    options = parser.parse_intermixed_args()
    measures[options.measure](options)


if __name__ == "__main__":
    main()

"""The checks that need no model: data set, transform and collate."""

import random
import re
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, default_convert

from onward.engine.checkpoint.snapshot import tensors_in
from onward.engine.console import track
from onward.engine.diagnose.bench import first_loader, floats_in
from onward.engine.diagnose.doctor import Checks, Finding, crashed, error, ok
from onward.engine.resume.loader import is_seekable
from onward.engine.text import some

STREAM_BATCHES = 8
FRAME_OF_A_TRANSFORM = re.compile(r"/transforms/|transforms?\(")


class Reading:
    """One pass over some samples of each split. The three checks below read its results."""

    def __init__(self, data: LightningDataModule, most: int) -> None:
        self.data, self.most = data, most
        self.sizes: list[str] = []
        self.faults: dict[str, Finding] = {}
        self.non_finite: list[str] = []
        self.shapes = ""
        self.varies: list[bool] = []
        """For each training batch, whether its samples differ."""
        self.whole_numbers: dict[str, dict[int, str]] = defaultdict(dict)
        """For each place in a batch: the values found there, and a sample that has each."""

    def read(self) -> None:
        self.data.prepare_data()
        self.data.setup("fit")
        for split in ("train", "val"):
            if (loader := first_loader(self.data, split)) is None:
                continue
            if is_seekable(loader):
                self._read_samples(loader, split)
            else:
                self._read_stream(loader, split)

    def _read_stream(self, loader: Any, split: str) -> None:
        batches = list(islice(loader, STREAM_BATCHES))
        self.sizes.append(f"the first {len(batches)} {split} batches")
        self._require_some(len(batches), split)
        for number, batch in enumerate(batches):
            self._check_finite(batch, f"{split} batch {number}")
            self._note(batch, [], split)

    def _read_samples(self, loader: DataLoader, split: str) -> None:
        dataset: Any = loader.dataset
        indices = random.Random(0).sample(range(len(dataset)), min(len(dataset), self.most))
        self.sizes.append(f"{len(indices)} of {len(dataset)} {split} samples")
        self._require_some(len(indices), split)
        describe = getattr(dataset, "describe", f"{split} sample {{}}".format)
        size = loader.batch_size or 1  # a batch sampler may group samples by their sizes
        for start in track(range(0, len(indices), size), f"Reading {split} batches"):
            names, samples = [], []
            for index in indices[start : start + size]:
                names.append(str(describe(index)))
                try:
                    samples.append(dataset[index])
                except Exception as crash:
                    check = "transform" if _in_transform(crash) else "data set"
                    self._fail(check, crash, names[-1:])
                    return
                self._check_finite(samples[-1], names[-1])
            try:
                self._note(loader.collate_fn(samples), names, split)
            except Exception as crash:
                self._fail("collate", crash, _odd_ones(samples, names))
                return

    def _require_some(self, count: int, split: str) -> None:
        if not count:
            fix = "Check its path (data.root) and any filter applied to it."
            self.faults.setdefault("data set", error(f"The {split} data set is empty.", fix))

    def _check_finite(self, sample: Any, name: str) -> None:
        if not all(tensor.isfinite().all() for _, tensor in floats_in(default_convert(sample))):
            self.non_finite.append(name)

    def _note(self, batch: Any, names: list[str], split: str) -> None:
        tensors = dict(tensors_in(batch))
        self.shapes = self.shapes or ", ".join(map(describe_tensor, tensors.values()))
        inputs = max(tensors.values(), key=torch.numel, default=torch.zeros(()))
        if split == "train" and len(names) > 1 and inputs.shape[:1] == (len(names),):
            self.varies.append(bool((inputs != inputs[0]).any()))
        for place, tensor in tensors.items():
            if tensor.dtype == torch.int64 and tensor.shape == (len(names),):
                self.whole_numbers[place] |= dict(zip(tensor.tolist(), names, strict=True))

    def _fail(self, check: str, crash: Exception, names: list[str]) -> None:
        finding = crashed(crash)
        cause = finding.cause + (f"\nSee {some(names)}." if names else "")
        self.faults.setdefault(check, replace(finding, cause=cause, paths=tuple(names)))


def data_set(reading: Reading) -> Iterator[Finding]:
    reading.read()
    if reading.non_finite:
        yield error(
            f"Some samples hold non-finite values: {some(reading.non_finite)}.",
            "Repair or remove them, or the transform that spoils them.",
            reading.non_finite,
        )
    yield reading.faults.get("data set") or ok(f"Read {' and '.join(reading.sizes)}.")


def transform(reading: Reading) -> Iterator[Finding]:
    if "transform" in reading.faults:
        yield reading.faults["transform"]
    if reading.varies and not any(reading.varies):
        yield error(
            "Every sample of a batch is the same, so there is nothing to learn from.",
            "Check that the data set uses its index, and that no transform blanks its input.",
        )
    yield ok("It takes every sample that was read.")


def collate(reading: Reading) -> Iterator[Finding]:
    yield reading.faults.get("collate") or ok(f"A batch is {reading.shapes}.")


CHECKS: Checks[Reading] = {"data set": data_set, "transform": transform, "collate": collate}


def describe_tensor(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"


def _in_transform(crash: Exception) -> bool:
    frames = traceback.extract_tb(crash.__traceback__)
    return any(FRAME_OF_A_TRANSFORM.search(f"{frame.filename} {frame.line}") for frame in frames)


def _odd_ones(samples: list[Any], names: list[str]) -> list[str]:
    """The samples whose shapes are not the commonest."""
    shapes = [[tensor.shape for _, tensor in tensors_in(default_convert(s))] for s in samples]
    usual = max(shapes, key=shapes.count)
    return [name for name, shape in zip(names, shapes, strict=True) if shape != usual]

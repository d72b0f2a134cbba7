"""The parts that the presets in conf/debug/ name."""

import logging

import torch
from lightning import Callback
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

from onward.engine.text import table

log = logging.getLogger(__name__)


class NoCompile(Callback):
    """Makes every `torch.compile` in the process do nothing, whichever task called it."""

    def __init__(self) -> None:
        torch.compiler.set_stance("force_eager")  # now: other callbacks run the model in `setup`


class NoWorkers(Callback):
    """Makes every DataLoader read in this process, wherever its number of workers comes from."""

    def __init__(self) -> None:
        for name in ("num_workers", "persistent_workers", "timeout"):
            setattr(DataLoader, name, property(lambda _: 0, lambda *_: None))
        for name in ("prefetch_factor", "multiprocessing_context"):
            setattr(DataLoader, name, property(lambda _: None, lambda *_: None))


class ShortProfile(SimpleProfiler):
    """Says where the time went, in as many lines as one reads."""

    def __init__(self, lines: int) -> None:
        super().__init__()
        self.lines = lines

    def describe(self) -> None:
        totals = [(sum(times), len(times), name) for name, times in self.recorded_durations.items()]
        longest = sorted(totals, reverse=True)[: self.lines]
        rows = [(f"{seconds:.3f}", calls, name) for seconds, calls, name in longest]
        headers = ("seconds", "calls", "action (some contain others)")
        log.info("Where the time went:\n%s", table(headers, rows))

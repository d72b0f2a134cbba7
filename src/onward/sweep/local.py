"""Jobs as processes of this machine: one after the other, or side by side."""

import logging
import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import TypeVar

import psutil

from onward import child
from onward.config.schema import AUTO
from onward.config.settings import Settings
from onward.engine.errors import UserError
from onward.engine.hardware import devices
from onward.engine.hardware.cores import available_cores, threads_from_environment
from onward.engine.resume.signals import STOP_SIGNALS, Stopped
from onward.sweep.jobs import Jobs
from onward.sweep.launcher import Ending

log = logging.getLogger(__name__)
Unit = TypeVar("Unit")


@dataclass(frozen=True)
class Running:
    process: BaseProcess
    output: Path | None = None
    gpus: Sequence[str] = ()
    cpus: Sequence[int] = ()


class LocalLauncher:
    def __init__(self, jobs: Jobs) -> None:
        self.jobs, self.cores, self.threads = jobs, available_cores(), threads_from_environment()
        self.running: dict[int, Running] = {}
        self.gpus = [devices.physical_id(n) for n in range(devices.device_count("cuda"))]
        self.cpus = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        self.room = min(map(self._room_for, jobs.examples))
        self.width = jobs.settle_width(max(1, self.room))
        devices.require_at_most("launcher.jobs", self.width, devices.MOST_RANKS)
        for config in jobs.examples if self.width > 1 else ():
            if isinstance(ids := config.trainer.devices, list):
                raise UserError(
                    f"trainer.devices={ids} would put jobs that run side by side on the same GPU.",
                    f"Use trainer.devices={len(ids)}; CUDA_VISIBLE_DEVICES limits the choice.",
                )

    def announce(self) -> None:
        if self.width == 1:
            if self.jobs.options.launcher.jobs == AUTO and self.room <= 1:
                log.info("Only one job fits at a time. With launcher.jobs=2, two share devices.")
            return
        sharing = f" Only {self.room} fit, so they share devices." * (self.width > self.room)
        log.info("%d jobs run side by side.%s", self.width, sharing)
        if any(map(self._on_gpu, self.jobs.examples)):
            log.info("Each has one GPU, unless trainer.devices is a number.")
        if not self.threads and any(
            config.threads == AUTO and not self._on_gpu(config) for config in self.jobs.examples
        ):
            log.info(
                "A job's share of the cores sets its threads, and so the order of its sums. "
                "With a number for threads=, its bits do not depend on launcher.jobs."
            )

    def start(self, number: int, title: str) -> None:
        job = self.jobs.sweep.job(number)
        if self.width == 1:
            log.info("\n%s", title)
            words = self.jobs.command(number, job.exists())
            self.running[number] = Running(child.start_command(words, fork=True))
            return
        config = self._settings(number)
        ranks, threads = config.trainer.local_size, config.threads
        if threads == AUTO:
            threads = self.threads or max(1, self.cores // self.width // ranks)
        others = self.running.values()
        gpus = _least_used(self.gpus, [o.gpus for o in others], ranks * self._on_gpu(config))
        share = max(ranks * threads * len(self.cpus) // self.cores, len(self.cpus) // self.width)
        cpus = _least_used(self.cpus, [o.cpus for o in others], share)
        output = job.folder.with_suffix(".log")
        place = f"GPU {','.join(gpus)}" if gpus else f"{ranks} x {threads} thread(s)"
        log.info("%s %s, output in %s", title, place, output)
        # As numbers, so that the job keeps them however the sweep is continued.
        resolved = [f"threads={threads}", f"trainer.devices={ranks}"]
        words = self.jobs.command(number, job.exists(), resolved)
        env = {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}
        process = child.start_command(words, output, env=env, fork=True, cpus=cpus)
        self.running[number] = Running(process, output, gpus, cpus)

    def poll(self) -> dict[int, Ending]:
        ended = {}
        for number, job in list(self.running.items()):
            if (status := job.process.exitcode) is None:
                continue
            if status - 128 in STOP_SIGNALS:
                raise Stopped(status - 128)
            cause = f"killed by {signal.Signals(-status).name}" if status < 0 else None
            ended[number] = Ending(status, self.running.pop(number).output, cause)
        return ended

    def stop(self) -> None:
        processes = multiprocessing.active_children()
        for process in processes:
            process.terminate()  # not SIGINT: after the terminal's own, that would mean "at once"
            with suppress(psutil.Error):
                psutil.Process(process.pid).resume()  # a stopped job could not act on it
        for process in processes:
            process.join()

    def _on_gpu(self, config: Settings) -> bool:
        return bool(self.gpus) and config.trainer.accelerator != "cpu"

    def _room_for(self, config: Settings) -> int:
        """How many such jobs the machine takes without two on one device."""
        ranks = config.trainer.local_size
        if self._on_gpu(config):
            return len(self.gpus) // ranks
        if config.trainer.accelerator != "cpu" and "mps" in devices.available_accelerators():
            return 1
        return (
            self.cores
            // ranks
            // ((self.threads or 1) if config.threads == AUTO else config.threads)
        )

    def _settings(self, number: int) -> Settings:
        """A job that has begun needs what it had, or its bits would change."""
        config = self.jobs.settings(number)
        if saved := self.jobs.sweep.job(number).resumable_settings():
            had = {"threads": saved["threads"], "trainer.devices": saved["trainer"]["devices"]}
            return config.resolve(had)
        return config


def _least_used(units: Sequence[Unit], taken: list[Sequence[Unit]], count: int) -> list[Unit]:
    uses = Counter(unit for share in taken for unit in share)
    return sorted(units, key=uses.__getitem__)[:count]

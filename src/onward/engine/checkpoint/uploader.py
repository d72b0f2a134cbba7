"""Keeping a mirror up to date in the background, through outages."""

import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onward.engine.checkpoint.claim import Claimant
from onward.engine.checkpoint.mirror import Mirror, MirrorTaken
from onward.engine.errors import UserError, argument
from onward.engine.run import Run

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5
RETRY_SECONDS = 3
CLOSING_SECONDS = 60  # how long the end of a launch waits for an outage to pass


class Uploader:
    def __init__(
        self, mirror: Mirror, run: Run, run_id: str, claimant: Claimant | None = None
    ) -> None:
        self.mirror, self.run, self.run_id = mirror, run, run_id
        self._claimant = claimant or Claimant(mirror, run, run_id)
        self._is_behind = self._is_lost = self._is_done = False
        self._closing, self._deadline = threading.Event(), math.inf

    def claim(self) -> None:
        self._claimant.take()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The end waits for `CLOSING_SECONDS`, and beyond that only for an upload that moves."""
        thread = threading.Thread(target=self._follow, name="mirror", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._deadline = time.monotonic() + CLOSING_SECONDS
            self._closing.set()
            thread.join(CLOSING_SECONDS)
            while thread.is_alive() and self.mirror.is_moving:
                thread.join(POLL_SECONDS)
            if self._has_begun and not self._is_done:
                fix = f"`{argument('ckpt_path', 'last')}` on this machine brings it up to date."
                log.warning("%s is behind this run. %s", self.mirror.url, fix)

    @property
    def _has_begun(self) -> bool:
        """Whether the run's settings have been accepted."""
        return "process" in self.run.summary

    def _follow(self) -> None:
        sent = None
        while not self._closing.wait(RETRY_SECONDS if self._is_behind else POLL_SECONDS):
            summary = self.run.summary  # it changes with every save
            if summary != sent and self._has_begun and self._try_upload():
                sent = summary
        if not self._has_begun:
            with suppress(Exception):  # an outage must not hide why the run was refused
                self._claimant.withdraw()
            return
        while not self._try_upload():
            if time.monotonic() > self._deadline:
                return
            time.sleep(RETRY_SECONDS if self._is_behind else 0)
        self._is_done = True

    def _try_upload(self) -> bool:
        """Whether there is nothing left to do."""
        if self._is_lost:
            return True
        try:
            self.mirror.upload(self.run, check=self._claimant.confirm)
        except MirrorTaken as taken:
            log.warning("%s This run goes on, but is no longer mirrored.", taken.cause)
            self._is_lost = True
            return True
        except Exception as error:  # each filesystem has its own kinds
            if isinstance(error, FileNotFoundError) and str(self.run.checkpoints) in str(error):
                return False  # pruned meanwhile, in favour of a newer one
            if not self._is_behind:
                problem = error.cause if isinstance(error, UserError) else error
                log.warning("Cannot update %s (%s). Will keep trying.", self.mirror.url, problem)
            self.mirror.disconnect()
            self._is_behind = True
            return False
        if self._is_behind:
            log.info("%s has caught up.", self.mirror.url)
        self._is_behind = False
        return True

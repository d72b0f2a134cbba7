"""Keeps a mirror up to date in the background. An outage delays it and never stops training."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onward.engine.checkpoint.mirror import Mirror
from onward.engine.errors import UserError
from onward.engine.run import Run

log = logging.getLogger(__name__)
POLL_SECONDS = 0.5
RETRY_SECONDS = 3
CLOSING_SECONDS = 60  # how long the end of a launch waits for an outage to pass


class Uploader:
    def __init__(self, mirror: Mirror, run: Run, run_id: str) -> None:
        self.mirror, self.run, self.run_id = mirror, run, run_id
        self._is_claimed = False
        self._is_behind = False

    def claim(self) -> None:
        self.mirror.claim(self.run_id)
        self._is_claimed = True

    @contextmanager
    def running(self) -> Iterator[None]:
        closing = threading.Event()
        thread = threading.Thread(target=self._follow, args=(closing,), name="mirror", daemon=True)
        thread.start()
        try:
            yield
        finally:
            closing.set()
            thread.join()
            self._catch_up()

    def _follow(self, closing: threading.Event) -> None:
        sent = None
        while not closing.wait(RETRY_SECONDS if self._is_behind else POLL_SECONDS):
            summary = self.run.summary  # it changes with every save
            if summary != sent and self._try_upload():
                sent = summary

    def _catch_up(self) -> None:
        deadline = time.monotonic() + CLOSING_SECONDS
        while not self._try_upload():
            if time.monotonic() > deadline:
                log.warning(
                    "%s is behind this run. `ckpt_path=last` on this machine brings it up to date.",
                    self.mirror.url,
                )
                return
            time.sleep(RETRY_SECONDS if self._is_behind else 0)

    def _try_upload(self) -> bool:
        if "process" not in self.run.summary:
            return True  # its settings have not been accepted yet
        try:
            if not self._is_claimed:
                self.claim()
            self.mirror.upload(self.run)
        except Exception as error:  # each filesystem has its own kinds
            if isinstance(error, FileNotFoundError) and str(self.run.checkpoints) in str(error):
                return False  # pruned meanwhile, in favour of a newer one
            if not self._is_behind:
                problem = error.cause if isinstance(error, UserError) else error
                log.warning("Cannot update %s (%s). Will keep trying.", self.mirror.url, problem)
            self._is_behind = True
            return False
        if self._is_behind:
            log.info("%s has caught up.", self.mirror.url)
        self._is_behind = False
        return True

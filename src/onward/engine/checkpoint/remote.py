"""An fsspec filesystem whose every call has a time limit."""

import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec

from onward.engine.errors import UserError, argument, import_extra

STALL_SECONDS = 30  # a call that neither ends nor moves any bytes for this long has failed
PART_BYTES = 5 * 2**20  # the least that S3 takes. Only a finished part shows that an upload moves.
OBJECT_STORES = {"s3", "gs", "abfs"}  # an upload to these appears whole or not at all


class Remote:
    """Other methods are the filesystem's own. A call that stalls is left behind in its thread."""

    def __init__(self, url: str, key: str | None = None) -> None:
        """`key` is the setting that has the URL, if it is not the mirror's."""
        self._moved_at, key = time.monotonic(), key or argument("mirror")
        protocols = {part.partition("://")[0] for part in url.split("::")}
        if "s3" in protocols:
            import_extra("s3fs", "s3", f"This {key}")
        if protocols & {"sftp", "ssh"}:
            import_extra("paramiko", "sftp", f"This {key}")
            from onward.engine.checkpoint.sftp import check_host_keys

            check_host_keys()
        try:
            self._fs, self.root = self._timed(fsspec.url_to_fs, url, skip_instance_cache=True)
        except (ImportError, ValueError, TypeError) as error:
            raise UserError(
                f"{key}={url} cannot be used: {error}",
                "Give a folder or a URL like s3://bucket/folder, and install its fsspec package.",
            ) from error
        self.is_object_store = not OBJECT_STORES.isdisjoint(self._fs.protocol)
        if not self.is_object_store:
            self._fs.blocksize = 2**18  # an upload reports its progress after each block

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return partial(self._timed, getattr(self._fs, name))

    @property
    def is_moving(self) -> bool:
        return time.monotonic() - self._moved_at < STALL_SECONDS

    def put_file(self, source: Path, target: str) -> None:
        # The plain method reports its progress, which the one for local files does not.
        put = partial(fsspec.AbstractFileSystem.put_file, self._fs)
        if "s3" in self._fs.protocol:
            put = partial(self._fs.put_file, chunksize=PART_BYTES, max_concurrency=2)
        elif self.is_object_store:
            put = self._fs.put_file
        sent = fsspec.Callback()
        self._timed(put, str(source), target, callback=sent, progress=lambda: sent.value)

    def pipe_file(self, target: str, content: bytes) -> None:
        """By way of a file, as only that upload reports its progress."""
        with tempfile.TemporaryDirectory(prefix="onward-") as folder:
            (source := Path(folder, PurePosixPath(target).name)).write_bytes(content)
            self.put_file(source, target)

    def get_file(self, source: str, target: Path) -> None:
        def received() -> int:
            return target.stat().st_size if target.exists() else 0

        self._timed(self._fs.get_file, source, str(target), progress=received)

    def close(self) -> None:
        """Over SFTP this also ends a call that was left behind."""
        with suppress(Exception):
            self._fs.client.close()

    def _timed(
        self,
        call: Callable[..., Any],
        *args: Any,
        progress: Callable[[], int] = int,
        seconds: float = 0,
        **kwargs: Any,
    ) -> Any:
        result: Future[Any] = Future()
        seconds = seconds or STALL_SECONDS

        def work() -> None:
            try:
                result.set_result(call(*args, **kwargs))
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=work, daemon=True).start()  # an executor's would hold up the exit
        done, since = progress(), time.monotonic()
        while wait([result], timeout=0.2).not_done:
            if done != (done := progress()):
                since = self._moved_at = time.monotonic()
            elif time.monotonic() - since > seconds:
                raise TimeoutError(f"no answer for {seconds} seconds")
        value = result.result()
        self._moved_at = time.monotonic()
        return value

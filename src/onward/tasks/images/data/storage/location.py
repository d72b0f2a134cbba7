"""Where some files are, on this machine or behind a URL: listing them, and reading byte ranges."""

import fnmatch
import logging
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from onward.engine.checkpoint.remote import Remote
from onward.engine.console import track
from onward.engine.errors import OnwardError, UserError, missing_path, refuse_pipe
from onward.engine.secrets import redact
from onward.engine.walk import is_ignored, walk_names
from onward.tasks.images.data.listing import file_stamp

log = logging.getLogger(__name__)
ARCHIVE = re.compile(r"\.(zip|tar|tar\.(gz|bz2|xz)|tgz|tbz2|txz)$", re.IGNORECASE)
BRACES = re.compile(r"\{([^{}]*(?:\.\.|,)[^{}]*)\}")
MOST_NAMED = 1_000_000  # files that braces may stand for
VERSION_KEY = re.compile(r"etag|last.?modified|mtime|created|generation|blob_id", re.IGNORECASE)
"""What the stores call the facts that change when a file is written."""
PATIENCE, LISTING_SECONDS = 90, 1800
BLOCK = 4 * 2**20
"""The most bytes in one request."""


class File(NamedTuple):
    name: str
    size: int
    stamp: str
    """Different whenever the content may be."""


@dataclass
class Location:
    base: str
    """A folder, or its URL."""
    pattern: str = ""
    """The file in it that is meant, or several, as in `train-{00..99}.tar`. Empty for all."""
    inner: str = ""
    """A path inside that archive."""
    query: str = ""
    """Of a signed URL. It is a secret, so no file's name has it."""
    _remotes: dict[int, Remote] = field(default_factory=dict, repr=False)
    _listed: dict[str, File] = field(default_factory=dict, repr=False)

    @classmethod
    def of(cls, text: str, is_file: bool = False) -> "Location":
        text, mark, query = text.partition("?") if re.match("https?://", text) else (text, "", "")
        is_url = "://" in text
        parts = (text.rstrip("/") if is_url else Path(text).expanduser().as_posix()).split("/")
        if text.count("://") > 1:  # fsspec opens the archives in a chain of URLs
            return cls(text, query=mark + query)
        first = 3 if is_url else 0  # past `s3:`, nothing, and the bucket
        for at, name in list(enumerate(parts))[first:]:
            is_last_file = is_file or name.lower().endswith(".parquet") or _is_pattern(name)
            is_named = ARCHIVE.search(name) or (at == len(parts) - 1 and is_last_file)
            if is_named and (is_url or not Path("/".join(parts[: at + 1])).is_dir()):
                base = "/".join(parts[:at]) or ("/" if at else ".")
                return cls(base, name, "/".join(parts[at + 1 :]), mark + query)
        return cls("/".join(parts), query=mark + query)

    @property
    def is_remote(self) -> bool:
        return "://" in self.base

    @property
    def is_one_archive(self) -> bool:
        return bool(ARCHIVE.search(self.pattern)) and not _is_pattern(self.pattern)

    def describe(self, name: str = "") -> str:
        if not self.is_remote:
            return str(Path(self.base, name))
        return redact(f"{self.base}/{name}" if name else self.base)

    def names(self) -> list[str]:
        """Of the files that it stands for, sorted."""
        patterns = _expanded(self.pattern)
        if self.pattern and "*" not in self.pattern:
            found = sorted(
                {one for name in track(patterns, "Listing files") for one in self._named(name)}
            )
        else:
            found = [
                name for name in self._below("") if not self.pattern or _matches(name, patterns)
            ]
        if not found and (self.is_remote or self.pattern):
            raise UserError(
                f"There is no file at {self.describe(self.pattern)}.", "Check the path."
            )
        return found

    def file(self, name: str) -> File:
        """One of its `names`."""
        if self.is_remote:
            return self._listed[name]
        size, _, _ = (stamp := file_stamp(f"{self.base}/{name}")).partition(" ")
        return File(name, int(size) if size.isdecimal() else 0, stamp)

    def read(self, file: File, offset: int, length: int) -> bytes:
        """Fewer bytes only where the file ends."""
        end = min(offset + length, file.size)
        if self.is_remote:
            starts = range(offset, end, BLOCK)
            return b"".join(
                self._download(file, start, min(start + BLOCK, end)) for start in starts
            )
        try:
            with open(f"{self.base}/{file.name}", "rb") as stream:  # noqa: PTH123
                stream.seek(offset)
                return stream.read(max(end - offset, 0))
        except OSError as error:
            raise self._unreadable(file.name, error.strerror) from error

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_remotes": {}, "_listed": {}}

    def _named(self, name: str) -> list[str]:
        if not self.is_remote:
            refuse_pipe(path := Path(self.base, name))
            if not path.exists():
                raise missing_path("data.root", path)
            return [name]
        info = self._retried(name, lambda remote, path: remote.info(path))
        if info["type"] == "directory":
            return self._below(name)
        self._listed[name] = _as_file(name, info)
        return [name]

    def _below(self, folder: str) -> list[str]:
        if not self.is_remote:
            return list(track(walk_names(Path(self.base)), "Listing files"))

        def find(remote: Remote, path: str) -> dict[str, Any]:
            remote.invalidate_cache()
            remote.info(path)  # a long listing gets more time than a silent server should
            found = remote.find(path, detail=True, seconds=LISTING_SECONDS)
            sized = {p: remote.info(p) for p, info in found.items() if info.get("size") is None}
            top = remote.root.rstrip("/")
            return {p.removeprefix(top).lstrip("/"): info for p, info in (found | sized).items()}

        infos = self._retried(folder, find)
        names = sorted(name for name in infos if name[-1:] not in "/" and not is_ignored(name))
        self._listed |= {name: _as_file(name, infos[name]) for name in names}
        return names

    def _download(self, file: File, start: int, end: int) -> bytes:
        def get(remote: Remote, path: str) -> bytes:
            content = remote.cat_file(path, start=start, end=end)
            if len(content) == file.size:  # a plain web server sends all of it
                content = content[start:end]
            if len(content) != end - start:
                raise ConnectionError("it is shorter than it was listed")
            return content

        return self._retried(file.name, get)

    def _retried(self, name: str, call: Callable[[Remote, str], Any]) -> Any:
        began, pause = time.monotonic(), 0.25
        while True:
            try:
                if not (remote := self._remotes.get(os.getpid())):  # a client outlives no fork
                    remote = self._remotes[os.getpid()] = Remote(self.base, "data.root")
                return call(remote, f"{remote.root.rstrip('/')}/{name}".rstrip("/") + self.query)
            except OnwardError:
                raise
            except Exception as error:  # each store has errors of its own
                reason = f"{type(error).__name__}: {error}"
                if _is_final(error):
                    raise self._unreadable(name, reason) from None
                if time.monotonic() - began > PATIENCE:
                    raise OnwardError(
                        f"{self.describe(name)} could not be read for {PATIENCE} s ({reason}).",
                        "Check the network and the store, and then continue with ckpt_path=last.",
                    ) from None
                if pause == 1:
                    log.warning(
                        "Cannot read %s yet (%s). Trying again.", self.describe(name), reason
                    )
                time.sleep(pause)
                pause = min(2 * pause, 4)

    def _unreadable(self, name: str, reason: object) -> UserError:
        fix = "Check the URL and the credentials." if self.is_remote else "Check the file."
        return UserError(f"{self.describe(name)} cannot be read ({reason}).", fix)


def absolute(path: object) -> str:
    return text if "://" in (text := str(path)) else Path(text).absolute().as_posix()


def _as_file(name: str, info: dict[str, Any]) -> File:
    version = sorted((k.lower(), str(v)) for k, v in info.items() if VERSION_KEY.fullmatch(k))
    size = info.get("size") or 0
    # With nothing to tell two versions apart, no copy outlasts the launch.
    return File(name, size, f"{size} {version or time.time()}")


def _is_final(error: Exception) -> bool:
    """Whether asking again would give the same answer."""
    is_refused = getattr(error, "status", None) in (400, 401, 403, 404)
    lacks_login = re.search("Credentials|Authentication|HostKey", type(error).__name__)
    return bool(isinstance(error, FileNotFoundError | PermissionError) or is_refused or lacks_login)


def _is_pattern(name: str) -> bool:
    return "*" in name or bool(BRACES.search(name))


def _matches(name: str, patterns: list[str]) -> bool:
    return "/" not in name and any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _expanded(pattern: str) -> list[str]:
    """As a shell expands `{a,b}` and `{08..11}`."""
    choices, count = [], 1
    for place, part in enumerate(BRACES.split(pattern)):
        options = part.split(",") if place % 2 else [part]
        if place % 2 and (span := re.fullmatch(r"(\d{1,18})\.\.(\d{1,18})", part)):
            numbers = range(int(span[1]), int(span[2]) + 1)[: MOST_NAMED + 1]
            options = [str(number).zfill(len(span[1])) for number in numbers]
        if (count := count * len(options)) > MOST_NAMED:
            raise UserError(f"{pattern} names more than {MOST_NAMED:,} files.", "Name fewer.")
        choices.append(options)
    return list(map("".join, product(*choices)))

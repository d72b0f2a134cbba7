"""Whose a mirror is.

Each launch adds a token to the run's `.claim`, and writes that file to the mirror. The mirror is
held by the folder that knows its last token. Another folder of the same run may take it over if
the two have the same history. The former holder then stops writing.
"""

import json
import tempfile
import time
import uuid
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from onward.engine.checkpoint.mirror import Mirror, MirrorTaken
from onward.engine.checkpoint.store import Store
from onward.engine.files import write_json
from onward.engine.run import Run, read_metrics

FILE_NAME = ".claim"
SETTLE_SECONDS = 0.5  # of runs that claim an empty mirror within this time, the last one has it
Changes = Callable[[dict[str, Any]], Collection[str]]
"""How the mirror's settings differ from the run's, in ways that alter the result."""


@dataclass(frozen=True)
class Claim:
    run: str
    folder: str
    tokens: list[str]

    @classmethod
    def parse(cls, text: bytes) -> "Claim | None":
        with suppress(ValueError, TypeError, KeyError):
            saved = json.loads(text)
            if tokens := list(map(str, saved["tokens"])):
                return cls(str(saved["run"]), str(saved["folder"]), tokens)
        return None

    @classmethod
    def of(cls, run: Run) -> "Claim | None":
        with suppress(OSError):
            return cls.parse((run.folder / FILE_NAME).read_bytes())
        return None

    def is_known_to(self, run: Run) -> bool:
        own = Claim.of(run)
        return own is not None and self.tokens[-1] in own.tokens

    def maker(self, other_than: Run) -> Run | None:
        """The folder that made this claim, if that is another one, and can be seen from here."""
        run = Run(Path(self.folder))
        return run if self.is_known_to(run) and not run.folder.samefile(other_than.folder) else None


def original_of(run: Run) -> Run | None:
    """The mirrored run that `run` is a copy of. None if that is gone, as after a move."""
    claim = Claim.of(run)
    return claim.maker(other_than=run) if claim else None


def forget_claim(run: Run) -> None:
    (run.folder / FILE_NAME).unlink(missing_ok=True)


class Claimant:
    """One launch's dealings with the claim. `resuming` lets it take over from a lost launch."""

    def __init__(
        self,
        mirror: Mirror,
        run: Run,
        run_id: str,
        changes: Changes = lambda theirs: (),
        resuming: bool = True,
    ) -> None:
        self.mirror, self.run, self.run_id = mirror, run, run_id
        self.changes, self.resuming = changes, resuming
        self.token = uuid.uuid4().hex
        self.is_holder = False

    def fetch(self) -> None:
        """Bring the run up to its mirror."""
        theirs = self._check(may_be_ahead=True)
        self.mirror.download(self.run)
        self._record(theirs.tokens[-1] if theirs else self.token)

    def take(self) -> None:
        self._check(may_be_ahead=False)
        claim = json.dumps(asdict(self._record(self.token))).encode()
        self.mirror.put(FILE_NAME, claim, writer=f".{self.token}")
        if not self.mirror.steps():
            time.sleep(SETTLE_SECONDS)
        self._require_token(self._theirs())
        self.is_holder = True

    def confirm(self) -> None:
        """Before each write. A mirror that was out of reach, or was emptied, is claimed now."""
        if self.is_holder and (theirs := self._theirs()):
            self._require_token(theirs)
        else:
            self.take()

    def withdraw(self) -> None:
        """A launch that uploaded nothing leaves the mirror free."""
        theirs = self._theirs()
        if theirs and theirs.tokens[-1] == self.token and not self.mirror.settings():
            self.mirror.fs.rm_file(f"{self.mirror.root}/{FILE_NAME}")

    def _theirs(self) -> Claim | None:
        return Claim.parse(self.mirror.read(FILE_NAME))

    def _record(self, token: str) -> Claim:
        own = Claim.of(self.run)
        earlier = [other for other in own.tokens if other != token] if own else []
        claim = Claim(self.run_id, str(self.run.folder.resolve()), [*earlier, token])
        write_json(self.run.folder / FILE_NAME, asdict(claim))
        return claim

    def _require_token(self, theirs: Claim | None) -> None:
        if theirs is None or theirs.tokens[-1] != self.token:
            where = f", in {theirs.folder}" if theirs else ""
            raise MirrorTaken(self.mirror.url, f"has been claimed by another run{where}")

    def _check(self, may_be_ahead: bool) -> Claim | None:
        """The mirror's claim, unless that, or what the mirror holds, stands in the way."""
        url, theirs = self.mirror.url, self._theirs()
        maker = theirs and theirs.maker(other_than=self.run)
        if maker and maker.is_locked():
            raise MirrorTaken(url, f"is in use by another run, in {maker.folder}")
        self.mirror.claim(self.run_id)
        if theirs and theirs.run != self.run_id and not (maker or self.resuming):
            raise MirrorTaken(
                url,
                f"has been claimed by another run, in {theirs.folder}",
                "If that one is gone, add ckpt_path=last.",
            )
        self._require_same_history(theirs, may_be_ahead)
        return theirs

    def _require_same_history(self, theirs: Claim | None, may_be_ahead: bool) -> None:
        url, stores = self.mirror.url, (Store(self.run.checkpoints), self.mirror)
        local, remote = (max(store.steps(), default=0) for store in stores)
        # The first release wrote no claim. Its mirror is the run's own unless it is ahead.
        is_own = theirs.is_known_to(self.run) if theirs else remote <= local
        if is_own and remote <= local:
            return
        if local and remote and (parting := self._parting(min(local, remote))):
            problem = f"holds another history of this run ({parting})"
            raise MirrorTaken(url, problem, Mirror.TO_CONTINUE)
        if remote > local and not (is_own or may_be_ahead):
            problem = f"is ahead of this folder, at step {remote}"
            raise MirrorTaken(url, problem, "To go on from there, give ckpt_path=last.")

    def _parting(self, step: int) -> str | None:
        """How the two histories differ: in their settings, or in what they logged up to `step`."""
        if changes := self.changes(self.mirror.settings() or {}):
            return "; ".join(changes)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self.mirror.read(self.run.metrics_file.name))
            rows = map(read_metrics, (self.run.metrics_file, Path(file.name)))
            for ours, theirs in zip(*rows, strict=False):
                if ours != theirs and (at := ours.get("step", "")).isdecimal() and int(at) < step:
                    return f"their metrics differ at step {at}"
        return None

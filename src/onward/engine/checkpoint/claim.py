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

from onward.engine.checkpoint.mirror import Mirror, MirrorTaken, other_files, way_to_continue
from onward.engine.checkpoint.store import Store
from onward.engine.errors import argument
from onward.engine.files import write_json
from onward.engine.run import Run, read_metrics

FILE_NAME = ".claim"
SETTLE_SECONDS = 0.5  # of runs that claim an empty mirror within this time, the last one has it


@dataclass(frozen=True)
class Intent:
    """What a launch was asked to do, as far as that bears on its mirror."""

    resumes: bool = True
    """Only then may it take over the claim of a launch that never uploaded."""
    replaces_original: bool = False
    """If its folder is a copy, it is meant to carry on in place of the original."""
    changes: Callable[[dict[str, Any]], Collection[str]] = lambda theirs: ()
    """How the mirror's settings differ from its own, in ways that alter the result."""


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


def forget_claim(run: Run) -> None:
    (run.folder / FILE_NAME).unlink(missing_ok=True)


class Claimant:
    """One launch's dealings with the claim. `_check` alone decides what it may do."""

    def __init__(self, mirror: Mirror, run: Run, run_id: str, intent: Intent | None = None) -> None:
        self.mirror, self.run, self.run_id, self.intent = mirror, run, run_id, intent or Intent()
        self.token = uuid.uuid4().hex
        self.is_holder = False

    def fetch(self) -> None:
        """Bring the run up to its mirror."""
        theirs = self._check(fetching=True)
        self._record(theirs.tokens if theirs else [self.token])
        self.mirror.download(self.run)

    def take(self) -> None:
        theirs = self._check(fetching=False)
        claim = self._record([*(theirs.tokens if theirs else []), self.token])
        self.mirror.put(FILE_NAME, json.dumps(asdict(claim)).encode(), writer=f".{self.token}")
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

    def _own_tokens(self) -> list[str]:
        """A copy's claim is its original's. After a move, that folder is gone."""
        own = Claim.of(self.run)
        return own.tokens if own and not own.maker(other_than=self.run) else []

    def _record(self, tokens: list[str]) -> Claim:
        earlier = [token for token in self._own_tokens() if token not in tokens]
        claim = Claim(self.run_id, str(self.run.folder.resolve()), earlier + tokens)
        write_json(self.run.folder / FILE_NAME, asdict(claim))
        return claim

    def _require_token(self, theirs: Claim | None) -> None:
        if theirs is None or theirs.tokens[-1] != self.token:
            where = f", in {theirs.folder}" if theirs else ""
            raise MirrorTaken(self.mirror.url, f"has been claimed by another run{where}")

    def _check(self, fetching: bool) -> Claim | None:
        """The mirror's claim, unless that, or what the mirror holds, stands in the way."""
        url, theirs, ours = self.mirror.url, self._theirs(), set(self._own_tokens())
        last = argument("ckpt_path", "last")
        holder = theirs.maker(other_than=self.run) if theirs else self._unclaimed_holder()
        if holder and holder.is_locked():
            raise MirrorTaken(url, f"is in use by another run, in {holder.folder}")
        self.mirror.claim(self.run_id, [path.name for path in other_files(self.run)])
        if theirs and theirs.run != self.run_id:
            if not (holder or self.intent.resumes):
                problem = f"has been claimed by another run, in {theirs.folder}"
                raise MirrorTaken(url, problem, f"If that one is gone, add {last}.")
            theirs = holder = None  # that launch is over, and uploaded nothing

        has_held = bool(ours & set(theirs.tokens) if theirs else ours)
        if holder and self.run.exists() and not (has_held or self.intent.replaces_original):
            raise MirrorTaken(url, f"belongs to {holder.folder}, of which this is a copy")

        local = max(Store(self.run.checkpoints).steps(), default=0)
        remote = max(self.mirror.steps(), default=0)
        is_ahead = remote > max(local, self.mirror.fetched_step)  # which may have been damaged
        is_ours = theirs.tokens[-1] in ours if theirs else not holder
        if is_ours and not is_ahead:
            return theirs
        if local and remote and (parting := self._parting(min(local, remote))):
            problem = f"holds another history of this run ({parting})"
            raise MirrorTaken(url, problem, way_to_continue())
        if is_ahead and not fetching:
            problem = f"is ahead of this folder, at step {remote}"
            raise MirrorTaken(url, problem, f"To go on from there, give {last}.")
        return theirs

    def _unclaimed_holder(self) -> Run | None:
        """Where the mirror has no claim, its settings still name their folder."""
        run = Run(Path((self.mirror.settings() or {}).get("run_dir") or self.run.folder))
        is_other = run.saved_id() == self.run_id and not run.folder.samefile(self.run.folder)
        return run if is_other else None

    def _parting(self, step: int) -> str | None:
        """How the two histories differ: in their settings, or in what they logged up to `step`."""
        if changes := self.intent.changes(self.mirror.settings() or {}):
            return "; ".join(changes)
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(self.mirror.read(self.run.metrics_file.name))
            rows = map(read_metrics, (self.run.metrics_file, Path(file.name)))
            for ours, theirs in zip(*rows, strict=False):
                if ours != theirs and (at := ours.get("step", "")).isdecimal() and int(at) < step:
                    return f"their metrics differ at step {at}"
        return None

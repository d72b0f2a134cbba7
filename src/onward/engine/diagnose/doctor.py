"""Running checks in an order in which each relies on those before it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from onward.engine.diagnose.known_errors import explain, whereabouts

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Literal["ok", "warning", "error"]
    cause: str
    fix: str = ""
    paths: tuple[str, ...] = ()


Subject = TypeVar("Subject")
Checks = Mapping[str, Callable[[Subject], Iterable[Finding]]]


class Broken(BaseException):
    """A check failed, so the later ones would only repeat its error."""


class Doctor:
    def __init__(self, tell: Callable[[Finding], None]) -> None:
        self.tell = tell
        self.findings: list[Finding] = []
        self.crash: Exception | None = None

    def run(self, candidates: Checks[Subject], subject: Subject) -> None:
        for name, check in candidates.items():
            with self.checking(name):
                for finding in check(subject):
                    self.add(replace(finding, check=finding.check or name))

    @contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """An exception in the block becomes this check's finding."""
        try:
            yield
        except Exception as crash:
            log.debug("The traceback:", exc_info=True)
            self.crash = crash
            self.add(replace(crashed(crash), check=name))

    def add(self, finding: Finding) -> None:
        self.findings.append(finding)
        self.tell(finding)
        if finding.severity == "error":
            raise Broken


def ok(cause: str) -> Finding:
    return Finding("", "ok", cause)


def warning(cause: str, fix: str) -> Finding:
    return Finding("", "warning", cause, fix)


def error(cause: str, fix: str, paths: Iterable[str] = ()) -> Finding:
    return Finding("", "error", cause, fix, tuple(paths))


def crashed(crash: Exception) -> Finding:
    if known := explain(crash):
        return error(known.cause, known.fix)
    return error(
        f"{type(crash).__name__}: {crash}{whereabouts(crash)}",
        "Correct that code or what it is given. output=FILE.json keeps the whole traceback.",
    )

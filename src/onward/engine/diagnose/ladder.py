"""Checks in an order in which each relies on those before it."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from onward.engine.diagnose.explain import explain, whereabouts
from onward.engine.diagnose.findings import Finding

Subject = TypeVar("Subject")
Rungs = Mapping[str, Callable[[Subject], Iterable[Finding]]]

log = logging.getLogger(__name__)


class Broken(BaseException):
    """A rung broke, so those above it would only echo its fault."""


class Ladder:
    def __init__(self, tell: Callable[[Finding], None]) -> None:
        self.tell = tell
        self.findings: list[Finding] = []
        self.crash: Exception | None = None

    def climb(self, rungs: Rungs[Subject], subject: Subject) -> None:
        for name, check in rungs.items():
            with self.rung(name):
                for finding in check(subject):
                    self.add(replace(finding, check=finding.check or name))

    @contextmanager
    def rung(self, name: str) -> Iterator[None]:
        """Whatever is raised inside is this rung's finding."""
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

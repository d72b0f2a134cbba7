"""What a check reports."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    severity: Literal["ok", "warning", "error"]
    cause: str
    fix: str = ""
    paths: tuple[str, ...] = ()

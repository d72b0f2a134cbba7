"""What a run was validated on, from its split.jsonl. Only scores on one set can be compared."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from onward.engine.run import SPLIT_FILE, Run


@dataclass(frozen=True)
class ValidationSet:
    identity: str = ""
    size: int | None = None
    """None where the run has no record of its samples. `identity` is then only the data's name."""
    may_be_seen: bool = field(default=False, compare=False)
    """Whether the run's starting weights may have been trained on some of it."""
    drawn_from: str = field(default="", compare=False)
    """The identity of all the data. Another seed or fold draws another set from the same."""

    @classmethod
    def of(cls, run: Run, settings: dict[str, Any]) -> "ValidationSet":
        """`settings` are flat."""
        limit, has_weights = (
            settings.get("trainer.limit_val_batches"),
            settings.get("model.weights"),
        )
        part = "" if limit is None or repr(limit) == "1.0" else f" {limit!r}"
        with suppress(OSError, ValueError, TypeError), (run.folder / SPLIT_FILE).open("rb") as file:
            history = dict(json.loads(file.readline())).get("history", {})
            rows = sorted((digest, label, s) for _, label, s, digest in map(json.loads, file))
            samples = [(digest, label) for digest, label, split in rows if split == "val"]
            identity, whole = _digest(samples) + part, _digest([row[:2] for row in rows])
            trained = set(history.get("trained", ()))
            is_clean = history.get("is_whole") and trained.isdisjoint(d for d, _ in samples)
            return cls(identity, len(samples), bool(has_weights and not is_clean), whole)
        return cls(f"{settings.get('data._target_')} {settings.get('data.root')}{part}")


def _digest(samples: list[Any]) -> str:
    return hashlib.sha256(json.dumps(samples).encode()).hexdigest()

"""What the command line gives to every row."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    scratch: Path
    trials: int = 3
    photos: Path | None = None
    tiles: Path | None = None
    fashion_mnist: Path | None = None
    timm_script: Path | None = None
    fastai_python: Path | None = None
    peer_trials: int | None = None
    peer_seconds: float = 600
    peer_size: int | None = None
    peer_epochs: int | None = None
    steps: int = 10
    timm_args: list[str] | None = None
    fastai_args: list[str] | None = None


def leave_out(what: str, option: str) -> None:
    print(f"Left out: {what}. It needs {option}.", flush=True)

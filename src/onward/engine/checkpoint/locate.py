"""From what the user typed as `ckpt_path` to a verified checkpoint."""

from pathlib import Path

from onward.engine.checkpoint.archive import read_checkpoint
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.store import Store
from onward.engine.errors import UserError, missing_path
from onward.engine.run import RUNS, Run

ALIASES = ("last", "best")


def named_run(ckpt_path: str, run_dir: str | None) -> Run | None:
    """The run that `ckpt_path` stands for; None if it names one checkpoint, or there is no run."""
    if ckpt_path in ALIASES:
        return Run(Path(run_dir)) if run_dir else Run.newest()
    if "://" in ckpt_path:
        raise UserError(
            f"ckpt_path={ckpt_path} is a URL.",
            "Download the file first, or continue a mirrored run with checkpoint.mirror=URL "
            "ckpt_path=last.",
        )
    path = Path(ckpt_path)
    if not path.exists():
        raise missing_path("ckpt_path", path, also=ALIASES)
    if not path.is_dir() or path.suffix == ".ckpt":  # a sharded checkpoint is a folder
        return None
    run = Run(path.parent if path.name == "checkpoints" else path)
    if not run.exists():
        raise UserError(
            f"ckpt_path={path} is a folder that holds no run.",
            f"Name a .ckpt file or a run folder, such as one under {RUNS}/.",
        )
    return run


def open_checkpoint(ckpt_path: str, run_dir: str | None = None, prefer: str = "best") -> Checkpoint:
    """Find and verify a checkpoint without changing anything. `prefer` decides for a run folder."""
    run = named_run(ckpt_path, run_dir)
    if run is None and ckpt_path not in ALIASES:
        return read_checkpoint(Path(ckpt_path))
    store = Store(run.checkpoints) if run else None
    newest = store.newest() if store else None
    if store is None or newest is None:
        raise UserError(
            f"There is no checkpoint in {run.folder if run else RUNS}.",
            "Train first, or point to a run with run_dir=FOLDER or to a file with ckpt_path=FILE.",
        )
    wanted = ckpt_path if ckpt_path in ALIASES else prefer
    return store.best_of(newest) if wanted == "best" else newest

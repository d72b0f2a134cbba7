"""A checkpoint that a stock Lightning Trainer saved, read as the start of a run."""

from pathlib import Path
from typing import Any

import torch

from onward.engine.checkpoint.archive import is_foreign, pickled_code, read_archive, read_checkpoint
from onward.engine.checkpoint.format import FORMAT_VERSION, KEY, Checkpoint
from onward.engine.errors import UserError
from onward.engine.resume.lightning_internals import stock_counters


def read_start(path: Path, weights_only: bool | None = None) -> Checkpoint:
    """A checkpoint to train on from, whoever saved it."""
    if not is_foreign(path):
        return read_checkpoint(path)
    contents = _load_foreign(path, weights_only)
    if not isinstance(contents, dict) or not {"optimizer_states", "global_step"} <= contents.keys():
        raise UserError(
            f"{path} holds no optimizer state, so training cannot go on from it.",
            "To start a new run from its weights, load them into the model (load_from_checkpoint "
            'or load_state_dict), and fit with ckpt_path="last".',
        )
    whole = {"lr_schedulers": [], "callbacks": {}, **contents, KEY: _neutral(contents)}
    return Checkpoint(path, whole)


def is_stock(checkpoint: Checkpoint) -> bool:
    return "batches_done" in checkpoint.ours


def _load_foreign(path: Path, weights_only: bool | None) -> Any:
    if path.is_dir():
        raise UserError(
            f"{path} is a stock Trainer's sharded checkpoint.",
            "Make one file of it, and give that as ckpt_path: python -m "
            f"lightning.pytorch.utilities.consolidate_checkpoint {path}",
        )
    if weights_only is False:
        return torch.load(path, map_location="cpu", weights_only=False)
    try:
        return read_archive(path)
    except UserError:
        raise UserError(
            f"{path} needs pickled code to load ({', '.join(pickled_code(path))}).",
            "If you trust the file, pass weights_only=False along with ckpt_path.",
        ) from None


def _neutral(contents: dict[str, Any]) -> dict[str, Any]:
    """What Onward would have saved beside the state. Only the counters are known."""
    epoch, batches_done, logger_step = stock_counters(contents)
    dictionaries = "settings task versions environment latest_metrics metrics validations"
    return {name: {} for name in dictionaries.split()} | {
        "format_version": FORMAT_VERSION,
        "position": {"epoch": epoch, "samples": 0},
        "batches_done": batches_done,
        "training": {} if batches_done else {"before_epoch": True},
        "logger_step": logger_step,
        "samples_per_epoch": None,
        "seed": None,
        "metric_rows": 0,
        "optimizers": [],
        "ranks": [],
        "monitor": None,
        "mode": "min",
        "finished": False,
        "should_stop": False,
    }

"""What the first rank has decided about a launch, and hands to the others."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from onward.config.request import Request
from onward.config.settings import Settings
from onward.engine.run import Run

if TYPE_CHECKING:
    from onward.engine.checkpoint.format import Checkpoint

PER_LAUNCH = {"ckpt_path": None, "allow_data_change": False}


@dataclass
class RunPlan:
    request: Request
    run: Run
    config: Settings
    checkpoint: "Checkpoint | None" = None
    before: Settings | None = None
    """The checkpoint's settings."""
    has_begun: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint is large, so it travels to other ranks as its path."""
        return vars(self) | {"checkpoint": self.checkpoint and self.checkpoint.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from onward.engine.checkpoint.archive import read_checkpoint

        path = state["checkpoint"]
        vars(self).update(state, checkpoint=path and read_checkpoint(path))

    def stored_settings(self) -> dict[str, Any]:
        return self.config.to_dict() | PER_LAUNCH

    def command(self, verb: str, *settings: str) -> str:
        return self.request.command(verb, f"run_dir={self.run.folder}", *settings)

    def way_to_train_on(self) -> str | None:
        """If the checkpoint is the end of the run, the setting that would prolong it."""
        if self.checkpoint is None or self.before is None:
            return None
        saved, trainer = self.checkpoint.ours, self.config.trainer
        if (
            saved["finished"]
            and saved["should_stop"]
            and self.before.callbacks == self.config.callbacks
        ):
            return "It stopped early; raise callbacks.early_stopping.patience to train on."
        limits = {
            "max_steps": (trainer.max_steps, self.checkpoint.step),
            "max_epochs": (trainer.max_epochs, saved["position"]["epoch"]),
        }
        for key, (limit, done) in limits.items():
            if isinstance(limit, int) and 0 < limit <= done:
                return f"To train on, raise trainer.{key} above {done}."
        return None

    def is_closed(self) -> bool:
        """Trained to its end, and scored and reported too."""
        is_reported = self.run.summary.get("status") == "finished" and self.run.report_file.exists()
        return is_reported and self.way_to_train_on() is not None

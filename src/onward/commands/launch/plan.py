"""What the first rank has decided, and hands to the others."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.engine.run import Run

if TYPE_CHECKING:
    from onward.engine.checkpoint.format import Checkpoint

PER_LAUNCH = {"ckpt_path": None, "allow_data_change": False}


@dataclass
class Plan:
    request: Request
    run: Run
    settings: Settings
    checkpoint: "Checkpoint | None" = None
    has_begun: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A checkpoint is large, so it travels to other ranks as its path."""
        return vars(self) | {"checkpoint": self.checkpoint and self.checkpoint.path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        from onward.engine.checkpoint.archive import read_checkpoint

        vars(self).update(
            state, checkpoint=state["checkpoint"] and read_checkpoint(state["checkpoint"])
        )

    def hand_over_checkpoint(self) -> Path | None:
        """Let go of the contents, so that their memory is freed once the Trainer has them."""
        checkpoint, self.checkpoint = self.checkpoint, None
        return checkpoint.path if checkpoint else None

    def save_settings(self) -> None:
        self.run.write_settings(self.stored_settings())

    def stored_settings(self) -> dict[str, Any]:
        return self.settings.copy().tree | PER_LAUNCH

    def command(self, verb: str, *settings: str) -> str:
        return self.request.command(verb, f"run_dir={self.run.folder}", *settings)

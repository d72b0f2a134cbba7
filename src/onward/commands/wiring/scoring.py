"""Scoring a checkpoint's weights on the validation or the test split."""

from collections.abc import Sequence

from lightning.pytorch.utilities.model_helpers import is_overridden

from onward.commands.config.settings import Settings
from onward.commands.wiring.parts import Parts
from onward.commands.wiring.trainer import build_trainer
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.hardware.world import World

STEP_HOOKS = {"val": "validation_step", "test": "test_step"}


def score(
    settings: Settings, team: World, parts: Parts, checkpoint: Checkpoint, splits: Sequence[str]
) -> dict[str, float]:
    """Splits that the task does not have are passed over. The model keeps the weights."""
    checkpoint.require_fit(parts.model.state_dict())
    parts.model.on_load_checkpoint(checkpoint.contents)
    parts.model.load_state_dict(checkpoint.contents["state_dict"])
    scores: dict[str, float] = {}
    for split in filter(lambda split: _has(parts, split), splits):
        trainer = build_trainer(settings, team, folder=checkpoint.run_folder)
        evaluate = trainer.validate if split == "val" else trainer.test
        for results in evaluate(parts.model, datamodule=parts.data, verbose=False):
            scores |= results
    return dict(sorted(scores.items()))


def _has(parts: Parts, split: str) -> bool:
    return (
        is_overridden(STEP_HOOKS[split], parts.model)
        and is_overridden(f"{split}_dataloader", parts.data)
        and parts.description.get("counts", {}).get(split) != 0
    )

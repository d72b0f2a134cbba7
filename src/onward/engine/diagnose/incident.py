"""What happens once the guard has found a fault: trace it, keep the batch, and report it."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.apply_func import move_data_to_device

from onward.engine.checkpoint.archive import read_archive, write_archive
from onward.engine.checkpoint.snapshot import plain_copy
from onward.engine.diagnose.trace import FIXES, Origin, Stage, trace
from onward.engine.errors import OnwardError, UserError, missing_path
from onward.engine.files import replacing
from onward.engine.hardware.sharding import gathered
from onward.engine.hardware.world import World
from onward.engine.resume.exact import training_loader
from onward.engine.resume.loader import BatchIndices
from onward.engine.resume.seeding import seed_all
from onward.engine.resume.signals import Stopped
from onward.engine.text import some

log = logging.getLogger(__name__)
MOST_NAMED = 64
KEPT_KEYS = {"settings", "task", "state_dict", "step", "batches", "fault", "in_eval", "frozen"}


class NonFinite(OnwardError):
    """Continuing with the same settings would meet the same fault."""


class MicroBatch(NamedTuple):
    batch: Any
    batch_idx: int
    ticket: BatchIndices | None


class Incident(NamedTuple):
    step: int
    batches: list[MicroBatch]
    fault: tuple[str, str] | None
    """`loss`, `gradient` or `weight`, and the tensor's name. None if only other ranks saw one."""


class Verdict(NamedTuple):
    stage: Stage
    cause: str


@dataclass(frozen=True)
class Investigator:
    team: World
    seed: int
    folder: Path
    description: dict[str, Any]
    """`settings` and `task`, from which a replay builds the model again."""
    replay_command: Callable[[Path], str]

    def stop(self, trainer: Trainer, incident: Incident) -> NoReturn:
        """Every rank examines its own share of the batch, and the first one reports."""
        module = trainer.lightning_module
        weights = plain_copy(gathered(module.state_dict(), keep=self.team.is_rank_zero))
        own: dict[str, Any] = {"step": incident.step, "fault": incident.fault}
        own["batches"] = batches = [self._record(trainer, part) for part in incident.batches]
        kept = plain_copy(own)
        try:
            traced = examine(module, batches)
        except Exception:  # the fault is still worth reporting
            log.debug("Running step %d again failed:", incident.step, exc_info=True)
            traced = None
        verdict = traced if traced and not _in_update(own) else _from_readings(own)
        # A fault spreads through the averaged gradients, so the earliest stage is its source.
        *_, fault, verdict, kept = min(
            self.team.all_gather(
                (verdict.stage, not incident.fault, self.team.rank, incident.fault, verdict, kept)
            )
        )
        if not self.team.is_rank_zero:
            raise Stopped  # quietly: a launcher would end the first rank before it has reported
        what = fault[0] if fault else "loss"
        replay = self._keep(module, kept, weights)
        raise NonFinite(
            f"Step {incident.step} (epoch {trainer.current_epoch}) gave a non-finite {what}. "
            f"Nothing from that step on was saved. {verdict.cause}",
            f"{FIXES[verdict.stage]}\n{replay}",
        )

    def _record(self, trainer: Trainer, part: MicroBatch) -> dict[str, Any]:
        loader: Any = training_loader(trainer)
        loader.ticket = part.ticket
        return {
            "batch": part.batch,
            "batch_idx": part.batch_idx,
            "samples": loader.describe_batch(),
            # As ExactResume seeded the step, so that dropout and mixing repeat.
            "seed": [self.seed, "batch", trainer.current_epoch, part.batch_idx, self.team.rank],
        }

    def _keep(self, module: LightningModule, own: dict[str, Any] | None, weights: Any) -> str:
        if own is None or weights is None:
            return (
                "The step was not kept for a replay: it holds more than tensors and plain values."
            )
        path = self.folder / f"step-{own['step']:08}.pt"
        contents = self.description | own | {"state_dict": weights}
        contents["in_eval"] = [name for name, m in module.named_modules() if not m.training]
        contents["frozen"] = [name for name, p in module.named_parameters() if not p.requires_grad]
        try:
            self.folder.mkdir(exist_ok=True)
            with replacing(path) as temporary:
                write_archive(contents, temporary)
        except OSError as error:
            return f"The step could not be kept for a replay: {error.strerror}."
        return f"To replay that step: {self.replay_command(path)}"


def examine(module: LightningModule, batches: list[dict[str, Any]]) -> Verdict | None:
    """Trace every micro-batch, as the other ranks do, and describe the first that fails."""
    verdicts = []
    for part in batches:
        seed_all(*part["seed"])
        batch = move_data_to_device(part["batch"], module.device)
        if origin := trace(module, batch, part["batch_idx"]):
            cause = origin.sentence + _samples(part["samples"], origin)
            verdicts.append(Verdict(origin.stage, cause))
    return next(iter(verdicts), None)


def read_kept(path: Path) -> dict[str, Any]:
    if not path.exists():
        raise missing_path("replay", path)
    kept = read_archive(path) if path.is_file() else None
    if not isinstance(kept, dict) or KEPT_KEYS - kept.keys():
        raise UserError(
            f"replay={path} is not a step that the guard kept.",
            "Give a file from a run's non-finite/ folder.",
        )
    return kept


def replay(module: LightningModule, kept: dict[str, Any]) -> Verdict | None:
    """Run a kept step with the code and the settings of today."""
    module.load_state_dict(kept["state_dict"])
    for name, layer in module.named_modules():
        layer.training = name not in kept["in_eval"]
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in kept["frozen"])
    return _from_readings(kept) if _in_update(kept) else examine(module, kept["batches"])


def _in_update(step: dict[str, Any]) -> bool:
    """Whether the update broke the weights. A trace would then blame the wrong layer."""
    return step["fault"] is not None and step["fault"][0] == "weight"


def _from_readings(step: dict[str, Any]) -> Verdict:
    what, name = step["fault"] or ("", "")
    sentence = {
        "weight": f"The loss and the gradients were finite, and after the update {name} was not.",
        "gradient": f"The first non-finite gradient is that of {name}.",
    }.get(what, "It was finite when the batch was run again, so no layer can be named.")
    samples = [sample for part in step["batches"] for sample in part["samples"]]
    return Verdict(Stage.UPDATE, sentence + _samples(samples))


def _samples(names: list[str], origin: Origin | None = None) -> str:
    affected = [names[row] for row in (origin.rows if origin else ()) if row < len(names)]
    lists = {"Affected": dict.fromkeys(affected), "The batch": dict.fromkeys(names)}
    return "".join(f"\n{title}: {some(each, MOST_NAMED)}" for title, each in lists.items() if each)

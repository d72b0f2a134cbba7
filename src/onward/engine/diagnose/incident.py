"""After a non-finite value: run the step again to see where it arose, keep it, and report it."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from lightning import LightningModule, Trainer
from lightning.fabric.utilities.apply_func import move_data_to_device
from torch import Tensor, nn

from onward import migrations
from onward.engine import errors
from onward.engine.checkpoint.archive import read_archive, write_archive
from onward.engine.checkpoint.snapshot import plain_copy
from onward.engine.diagnose.bench import floats_in, layer_names, training_loss
from onward.engine.errors import OnwardError, UserError, argument, missing_path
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


class Stage(IntEnum):
    BATCH, FORWARD, BACKWARD, UPDATE = range(4)


def fix_for(stage: Stage) -> str:
    lower = f"{argument('the learning rate')} or set {argument('gradient_clip_val', 1)}"
    anomaly = "detect_anomaly=True shows the line"
    if errors.in_command:
        anomaly = "debug=anomaly puts the line into run.log"
    return {
        Stage.BATCH: "Repair or remove those samples, or the transform that spoils them.",
        Stage.FORWARD: f"If the loss was rising, lower {lower}. If not, look there for a log, a "
        f"root or a division, and try {argument('precision', '32-true')}.",
        Stage.BACKWARD: "Keep that operation's input away from where its slope is infinite, with a "
        f"clamp or a small epsilon. {anomaly}.",
        Stage.UPDATE: f"Lower {lower}, and check the optimizer's other settings.",
    }[stage]


@dataclass(frozen=True)
class Origin:
    stage: Stage
    sentence: str
    rows: tuple[int, ...] = ()
    """The samples of the batch that are affected there, if only some are."""


def trace(module: LightningModule, batch: Any, batch_idx: int = 0) -> Origin | None:
    """None if the loss and the gradients are finite. Changes gradients, buffers and metrics."""
    tracer = Tracer(module, batch)
    with ExitStack() as hooks:
        for layer in tracer.names:
            hooks.enter_context(layer.register_forward_pre_hook(tracer.enter))
            hooks.enter_context(layer.register_forward_hook(tracer.leave))
        loss = training_loss(module, batch, batch_idx)
    tracer.see(loss, "the loss")
    has_graph = loss is not None and loss.requires_grad and module.automatic_optimization
    if loss is not None and has_graph:
        loss.backward()  # whatever the loss is: under FSDP the other ranks wait for it
    # An infinity before a finite loss is a mask, unless it makes a gradient non-finite.
    if loss is not None and loss.isfinite().all() and not tracer.backward:
        return None
    if in_batch := tracer.in_batch:
        first_layer = f" {tracer.forward.sentence}" if tracer.forward else ""
        return Origin(Stage.BATCH, in_batch.sentence + first_layer, in_batch.rows)
    if loss is not None and loss.isfinite().all():
        return tracer.backward
    return tracer.forward


class Tracer:
    def __init__(self, module: nn.Module, batch: Any) -> None:
        self.names = layer_names(module)
        self.inside = ["training_step"]
        self.forward: Origin | None = None
        self.backward: Origin | None = None
        self._nodes: set[Any] = set()
        self._size = next((len(t) for _, t in floats_in(batch) if t.ndim), 0)
        self.in_batch = self._find(batch, Stage.BATCH, "The batch itself holds non-finite values.")

    def enter(self, layer: nn.Module, inputs: Any) -> None:
        self.see(inputs, f"the input of {self.names[layer]}, made in {self.inside[-1]}")
        self.inside.append(self.names[layer])

    def leave(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        is_loss = isinstance(output, Tensor) and not output.ndim and len(self.inside) == 2
        self.see(output, "the loss" if is_loss else f"the output of {self.names[layer]}")
        self.inside.pop()

    def see(self, value: Any, place: str) -> None:
        if self.forward is None and not (self.in_batch and place.startswith("the input")):
            sentence = f"The first non-finite value of the forward pass is in {place}."
            self.forward = self._find(value, Stage.FORWARD, sentence)
        # Operations that no inner layer has claimed belong to the layer that we are in.
        nodes = [tensor.grad_fn for _, tensor in floats_in(value)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in self._nodes:
                self._nodes.add(node)
                node.register_hook(partial(self._see_gradients, node.name(), self.inside[-1]))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _see_gradients(self, operation: str, layer: str, gradients: Any, _: Any) -> None:
        sentence = f"The first non-finite gradient comes from {operation}, in {layer}."
        self.backward = self.backward or self._find(gradients, Stage.BACKWARD, sentence)

    def _find(self, value: Any, stage: Stage, sentence: str) -> Origin | None:
        for _, tensor in floats_in(value):
            if not tensor.is_sparse and not tensor.isfinite().all():
                return Origin(stage, sentence, self._rows(tensor))
        return None

    def _rows(self, tensor: Tensor) -> tuple[int, ...]:
        if not tensor.ndim or len(tensor) != self._size:
            return ()
        sound = tensor.isfinite().reshape(len(tensor), -1).all(1).tolist()
        return tuple(row for row, fine in enumerate(sound) if not fine) if any(sound) else ()


class NonFinite(OnwardError):
    """Continuing with the same settings would meet the same fault."""


class MicroBatch(NamedTuple):
    batch: Any
    batch_idx: int
    batch_indices: BatchIndices | None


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
    world: World
    seed: int
    folder: Path
    description: dict[str, Any] = field(default_factory=dict)
    """`settings` and `task`, from which a replay builds the model again."""
    replay_command: Callable[[Path], str] | None = None
    """A script has none, as no command can build its model."""

    def stop(self, trainer: Trainer, incident: Incident) -> NoReturn:
        """Every rank examines its own share of the batch, and the first one reports."""
        module = trainer.lightning_module
        weights = plain_copy(gathered(module.state_dict(), keep=self.world.is_rank_zero))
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
            self.world.all_gather(
                (verdict.stage, not incident.fault, self.world.rank, incident.fault, verdict, kept)
            )
        )
        if not self.world.is_rank_zero:
            raise Stopped  # quietly: a launcher would end the first rank before it has reported
        what = fault[0] if fault else "loss"
        replay = self._keep(module, kept, weights)
        raise NonFinite(
            f"Step {incident.step} (epoch {trainer.current_epoch}) gave a non-finite {what}. "
            f"Nothing from that step on was saved. {verdict.cause}",
            f"{fix_for(verdict.stage)}\n{replay}",
        )

    def _record(self, trainer: Trainer, part: MicroBatch) -> dict[str, Any]:
        loader: Any = training_loader(trainer)
        loader.latest = part.batch_indices
        return {
            "batch": part.batch,
            "batch_idx": part.batch_idx,
            "samples": loader.describe_batch(),
            # As ExactResume seeded the step, so that dropout and mixing repeat.
            "seed": [self.seed, "batch", trainer.current_epoch, part.batch_idx, self.world.rank],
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
        if self.replay_command is None:
            return f'That step\'s "batches" and "state_dict" are in torch.load("{path}").'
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
    return kept | {"settings": migrations.settings(kept["settings"])}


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

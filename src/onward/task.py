"""A task builds a run's data and model. To add one, subclass Task and name it as `data._task_`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from lightning import Callback, LightningDataModule, LightningModule
from torch import Tensor

from onward.config.build import build, locate, model_node, parameters_of, starting_file
from onward.config.checking import Unread as Unread
from onward.config.settings import Settings
from onward.config.trainer import Factory as Factory
from onward.engine.budget import Budget
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.starting_weights import StartingWeights
from onward.engine.diagnose.doctor import Checks
from onward.engine.errors import UserError
from onward.engine.module_data import ModuleData
from onward.engine.run import Run

log = logging.getLogger(__name__)
C = TypeVar("C", bound=Settings)
Metrics = dict[str, float]


@dataclass(frozen=True)
class Context:
    """The circumstances in which a task is built."""

    device: str = "cpu"
    training: bool = True
    """False when a checkpoint is only scored: the data may then be other than it trained on."""
    folder: Path | None = None
    """The run folder to store files in. None on every rank but the first, and outside `train`."""
    origin: Path | None = None
    """The run folder to read stored files from, if there is one."""
    checkpoint_metadata: dict[str, Any] | None = None
    """What `describe` gave for the checkpoint whose weights are about to be loaded."""
    is_follower: bool = False
    """The first rank has just built the same task, so the files in `origin` are up to date."""
    is_memory_probe: bool = False
    """The model only shows how much memory it needs, so its weights do not matter."""


@dataclass(frozen=True)
class Findings:
    """What `eval`, `review` or `compare` has found, sample by sample."""

    page: dict[str, Any]
    """A `template`, and its values."""
    tables: dict[str, list[list[Any]]]
    """By name. The first row is the header."""
    summary: str = ""
    facts: dict[str, Any] = field(default_factory=dict)
    """For the command's JSON file."""


@dataclass(frozen=True)
class Conclusion:
    """What a model's scores come to."""

    metrics: Metrics
    """Those that were given, and any that the task has from elsewhere."""
    lines: list[str] = field(default_factory=list)
    """For the console."""
    facts: dict[str, Any] = field(default_factory=dict)
    """For the JSON file. The paragraphs in `verdict` open the report."""
    is_other_data: bool = False


@dataclass(frozen=True)
class Rival:
    """One of the models that `compare` is given."""

    name: str
    predictor: Any
    record: Path
    """The checkpoint or the export that tells best what the model was trained on."""


class Scoring:
    """What Recorder and Holdout share."""

    def group_by(self, columns: str) -> None:
        """Take `eval by=`. The findings then have the scores of each value."""
        raise UserError("by= needs a task that reads a table of labels.", "Leave it out.")


class Recorder(Scoring, Callback, ABC):
    """Watches `eval` score the model."""

    @abstractmethod
    def findings(self, model: Any, step: int) -> Findings:
        """With the table `predictions`."""


class Holdout(Scoring, ABC):
    """A run's data, for scoring a Predictor without a Trainer. That is how exports are scored."""

    headline: str
    """The score in which a loss is counted. Higher is better, and 0.01 is a point."""
    counts: dict[str, int]
    effective_counts: dict[str, int] | None = None
    """If samples come in groups: how many independent ones each split is worth."""

    @abstractmethod
    def score(self, predictor: Any, split: str, most: int | None = None) -> dict[str, float]:
        """On all of the split, or on a fixed sample of `most`."""

    @abstractmethod
    def findings(self, predictor: Any, step: int) -> Findings:
        """As a Recorder's, of the splits that were scored."""

    @abstractmethod
    def training_inputs(self, most: int) -> Iterator[Tensor]:
        """Batches for `forward`, on which quantization is calibrated."""

    @abstractmethod
    def references(self, predictor: Any, most: int) -> dict[str, Any]:
        """The predictor's, with `reject=` calibrated again on its own features."""

    def recalibrated(self, predictor: Any) -> Any:
        """The predictor, with its calibration and thresholds set again on its own outputs."""
        return predictor

    def conclude(self, predictor: Any, metrics: Metrics) -> Conclusion:
        return Conclusion(metrics)


class Task(ABC, Generic[C]):
    """Only `build_data` and `build_model` are required."""

    Config: ClassVar[type[Settings]] = Settings
    monitor = "val/loss"
    """What `checkpoint.monitor=auto` becomes. If a task keeps this, a trial batch checks it."""
    model_needs_data = True
    """If not, `onward inspect` builds the model alone, with None for the data."""
    takes_recall = takes_teacher = False

    def __init__(self, config: C, context: Context) -> None:
        if config.teacher and not self.takes_teacher:
            raise UserError(
                "teacher= teaches an ImageClassifier, and this run has none.", "Leave it out."
            )
        if config.recall and not self.takes_recall:
            raise UserError(
                "recall= sets a threshold of an ImageClassifier, and this run has none.",
                "Leave it out.",
            )
        self.config, self.context = config.in_folder(context.origin), context

    @classmethod
    def for_model(cls, target: str) -> type["Task[Any]"]:
        """The task to use, where that depends on `model._target_`."""
        return cls

    @classmethod
    def unread(cls, config: C) -> dict[str, Unread]:
        """The keys or sections that have no effect here. Typing one is an error."""
        return {}

    @classmethod
    def for_new_run(cls, config: C, typed: Collection[str], unset: Collection[str]) -> C:
        """Refuse what the user cannot have meant, and inherit from the run of `model.weights`.

        `typed` are the keys in the command. `unset` are those marked `Inherited` that nobody set.
        """
        return config

    @classmethod
    def folds(cls, config: C) -> list[dict[str, Any]]:
        """For a cross-validation: the settings of each run that goes before this one."""
        return []

    def resolve(self) -> C:
        """The settings, with none of the task's own `auto`s left. The first rank goes first."""
        return self.config

    def choose(self, asked: C, budget: Budget) -> dict[str, Any]:
        """Values for keys that are open in `asked`, from trials. It follows a new run's `resolve`.

        The task is then built again with them.
        """
        budget.require(0, "starting alone")
        return {}

    @abstractmethod
    def build_data(self) -> LightningDataModule: ...

    @abstractmethod
    def build_model(self, data: Any, optimizer: Factory, scheduler: Factory) -> LightningModule: ...

    def callbacks(self, data: Any, model: Any) -> list[Callback]:
        """For training."""
        return []

    def restore(self, model: Any, learnt: dict[str, Any]) -> None:
        """Give `model`, which has a checkpoint's weights, what was learnt about them."""

    def describe(self, data: Any, model: Any) -> dict[str, Any]:
        """Plain values for every checkpoint. `classes` and `counts` go to summary.json too.

        So does `effective_counts`, by which intervals count samples that come in groups.
        A `fingerprint` stands for the data: if it changes, earlier scores no longer count.
        """
        return {}

    def data_table(self, output: str | None) -> Findings:
        """For `onward data`: the table `data`, and the `command` that trains on it as `output`."""
        raise UserError(
            "`onward data` lists images, and this task has its own data module.",
            "Run `onward doctor` to check that data.",
        )

    def checks(self) -> Checks[Any]:
        """What `onward doctor` also asks of the data module."""
        return {}

    def report(self, data: Any, model: Any, step: int) -> dict[str, Any]:
        """A `template` that extends the report, and its values. `model` is that of `step`."""
        return {}

    def summarize(self, data: Any, model: Any, step: int, metrics: Metrics) -> dict[str, Any]:
        """For a finished run's summary.json: `standard_errors` by score, and a line of `advice`."""
        return {}

    def conclude(self, data: Any, model: Any, metrics: Metrics) -> Conclusion:
        """At the end of `train` and of `eval`."""
        return Conclusion(metrics)

    def data_changes(self) -> str:
        """How the data now differs from the checkpoint's, as lines to end a message with."""
        return ""

    def recorder(self, data: Any) -> Recorder:
        """For `eval report= predictions=`."""
        raise UserError(
            "report=, predictions= and by= need a task that knows its samples, such as images.",
            "Leave them out. `onward predict` writes what your predict_step returns.",
        )

    def holdout(self) -> Holdout:
        """For `export`, and for `eval` of an export. `resolve` has not been called."""
        raise UserError(
            f"{type(self).__name__} cannot score an export.",
            "Score its checkpoint, or give the task a `holdout`.",
        )

    def review(self, checkpoint: Checkpoint) -> Findings:
        """For `onward review`. `resolve` has not been called."""
        raise UserError(
            "`onward review` reads the features of an ImageClassifier, and this run has none.",
            "For images, run `onward train data.root=FOLDER`, and review that run.",
        )

    def compare(self, first: Rival, second: Rival) -> Findings:
        """For `onward compare`. `resolve` has not been called."""
        raise UserError(
            "`onward compare` needs a task that knows its samples, such as images.",
            "`onward runs` sets the scores of any runs side by side.",
        )


def origin_of(checkpoint: Checkpoint) -> Path | None:
    """The folder of its run, also if it was copied out of there."""
    named, run_id = map(checkpoint.ours["settings"].get, ("run_dir", "id"))
    is_there = named and run_id and Run(Path(named)).saved_id() == run_id
    return checkpoint.run_folder or (Path(str(named)) if is_there else None)


def starting_weights(task: Task[Any]) -> list[Callback]:
    """What loads `model.weights` into a new run's model, if the model does not read it itself."""
    file = starting_file(task.config.model)
    return [StartingWeights(file)] if file and task.context.checkpoint_metadata is None else []


class PlainTask(Task[C]):
    """Any LightningDataModule and LightningModule, named by two `_target_`s."""

    model_needs_data = False

    @classmethod
    def unread(cls, config: C) -> dict[str, Unread]:
        return factories_not_taken(config)

    def resolve(self) -> C:
        is_set = self.config.optimizer.lr and "optimizer.lr" not in self.config.resolved
        if is_set and (unread := self.unread(self.config).get("optimizer")):
            log.warning("optimizer.* is ignored: %s.", unread.reason)
        return self.config

    def callbacks(self, data: Any, model: Any) -> list[Callback]:
        return starting_weights(self)

    def build_data(self) -> LightningDataModule:
        return build(self.config.data.to_dict(), "data")

    def build_model(self, data: Any, optimizer: Factory, scheduler: Factory) -> LightningModule:
        offer = {"optimizer": optimizer, "scheduler": scheduler}  # to a model that takes them
        model = build(model_node(self.config.model), "model", offer)
        if isinstance(data, ModuleData):  # data=null
            data.serve(model)
        return model


def factories_not_taken(config: Settings) -> dict[str, Unread]:
    """`optimizer` and `scheduler` reach a model that has the argument, and is given no other."""
    arguments, unread = parameters_of(locate(config.model.target, "model._target_")), {}
    for name in ("optimizer", "scheduler"):
        if name in config.model.extra_arguments():
            reason = f"the model has its own, model.{name}"
            unread[name] = Unread(reason, f"Set it under model.{name}.", f"model.{name}")
        elif name not in arguments:
            reason = f"the model has no `{name}` argument, so it makes its own {name} or has none"
            fix = f"Leave it out, or give the model an argument `{name}`."
            unread[name] = Unread(reason, fix, "model._target_")
    return unread

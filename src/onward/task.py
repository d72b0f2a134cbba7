"""A task builds a run's data and model. To add one, subclass Task and name it as `data._task_`."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from lightning import Callback, LightningDataModule, LightningModule

from onward.config.build import build, locate, parameters_of
from onward.config.model_weights import model_node, starting_file
from onward.config.settings import Settings
from onward.config.stored import course_changes
from onward.engine.checkpoint.starting_weights import StartingWeights
from onward.engine.diagnose.doctor import Checks

log = logging.getLogger(__name__)
C = TypeVar("C", bound=Settings)
Factory = Callable[..., Any]
"""`optimizer(parameters)`, or `scheduler(optimizer, trainer)`."""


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
    remembered: dict[str, Any] | None = None
    """What `describe` gave for the checkpoint whose weights are about to be loaded."""
    rehearsal: bool = False
    """The model only shows how much memory it needs, so its weights do not matter."""


class Task(ABC, Generic[C]):
    """Only `build_data` and `build_model` are required."""

    Config: ClassVar[type[Settings]] = Settings
    monitor = "val/loss"
    """What `checkpoint.monitor=auto` becomes."""
    model_needs_data = True
    """If not, `onward inspect` builds the model alone, with None for the data."""

    def __init__(self, config: C, context: Context) -> None:
        self.config, self.context = config, context

    @classmethod
    def for_model(cls, target: str) -> type["Task[Any]"]:
        """The task to use, where that depends on `model._target_`."""
        return cls

    def resolve(self) -> C:
        """The settings, with none of the task's own `auto`s left. The first rank goes first."""
        return self.config

    @abstractmethod
    def build_data(self) -> LightningDataModule: ...

    @abstractmethod
    def build_model(self, data: Any, optimizer: Factory, scheduler: Factory) -> LightningModule: ...

    def uses_optimizer(self) -> bool:
        """Whether the `optimizer` and `scheduler` settings reach the model."""
        return True

    def callbacks(self, data: Any, model: Any) -> list[Callback]:
        """For training."""
        return []

    def describe(self, data: Any, model: Any) -> dict[str, Any]:
        """Plain values for every checkpoint. `classes` and `counts` go to summary.json too."""
        return {}

    def changes_since(self, before: C) -> dict[str, str]:
        """The settings in which a resume departs from its checkpoint."""
        return course_changes(before.to_tree(), self.config.to_tree(), self.Config)

    def checks(self) -> Checks[Any]:
        """What `onward doctor` also asks of the data module."""
        return {}

    def report(self, data: Any, model: Any, step: int) -> dict[str, Any]:
        """A `template` that extends the report, and its values. `model` is that of `step`."""
        return {}


class PlainTask(Task[C]):
    """Any LightningDataModule and LightningModule, named by two `_target_`s."""

    model_needs_data = False

    def resolve(self) -> C:
        if "optimizer" not in self._model_arguments() and self.config.optimizer.lr is not None:
            log.warning("optimizer.* is ignored: the model has no `optimizer` argument.")
        return self.config

    def callbacks(self, data: Any, model: Any) -> list[Callback]:
        file = starting_file(self.config.model)
        return [StartingWeights(file)] if file and self.context.remembered is None else []

    def build_data(self) -> LightningDataModule:
        return build(self.config.data.to_dict(), "data")

    def build_model(self, data: Any, optimizer: Factory, scheduler: Factory) -> LightningModule:
        offer = {"optimizer": optimizer, "scheduler": scheduler}  # to a model that takes them
        return build(model_node(self.config.model), "model", offer)

    def uses_optimizer(self) -> bool:
        return bool({"optimizer", "scheduler"} & self._model_arguments())

    def _model_arguments(self) -> set[str]:
        return set(parameters_of(locate(self.config.model.target, "model._target_")))

"""Letting Optuna choose each next job."""

from collections.abc import Iterable, Sequence
from typing import Any

from onward.commands.sweeping.space import Axis, Point, require_few
from onward.commands.wiring.components import build
from onward.engine.errors import UserError, import_extra
from onward.engine.resume.seeding import derive_seed


class OptunaSearch:
    """A trial is a function of (seed, the trials before it), so there is no study to store."""

    def __init__(
        self, axes: Sequence[Axis], trials: int, seed: int, sampler: dict[str, Any]
    ) -> None:
        if not axes:
            raise UserError(
                "search=optuna has nothing to vary.",
                "Add a setting such as optimizer.lr='tag(log,interval(1e-4,1e-1))'.",
            )
        self.optuna = import_extra("optuna", "optuna", "search=optuna")
        self.optuna.logging.set_verbosity(self.optuna.logging.ERROR)
        self.axes, self.size, self.seed, self.sampler = axes, require_few(trials), seed, sampler
        self.space = {axis.key: self._distribution(axis) for axis in axes}

    def examples(self) -> Iterable[Point]:
        """Every choice, and both ends of every span of numbers."""
        self.point([])  # the sampler has settings too
        first = {axis.key: axis.values[0] for axis in self.axes}
        for axis in self.axes:
            is_choice = axis.override.is_choice_sweep()
            for value in axis.values if is_choice else (axis.values[0], axis.values[-1]):
                yield first | {axis.key: value}

    def point(self, earlier: Sequence[tuple[Point, float | None]]) -> Point:
        seed = derive_seed(self.seed, "trial", len(earlier)) % 2**32
        study = self.optuna.create_study(
            sampler=build(self.sampler, "search.sampler", {"seed": seed})
        )
        for point, loss in earlier:
            if loss is not None:
                params = {key: self._parameter(key, text) for key, text in point.items()}
                study.add_trial(
                    self.optuna.create_trial(params=params, distributions=self.space, value=loss)
                )
        return {key: str(value) for key, value in study.ask(self.space).params.items()}

    def _distribution(self, axis: Axis) -> Any:
        kinds, override = self.optuna.distributions, axis.override
        if override.is_choice_sweep():
            return kinds.CategoricalDistribution(axis.values)
        sweep: Any = override.value()
        try:
            if stray := sweep.tags - {"log"}:
                raise ValueError(f"{min(stray)} is not a known tag")
            if override.is_interval_sweep():
                low, high, step = sweep.start, sweep.end, None
            else:
                steps = -((sweep.start - sweep.stop) // sweep.step) - 1  # a range omits its stop
                low, high = sorted((sweep.start, sweep.start + steps * sweep.step))
                step = abs(sweep.step)
            if type(low) is type(high) is int:
                return kinds.IntDistribution(low, high, log="log" in sweep.tags, step=step or 1)
            return kinds.FloatDistribution(low, high, log="log" in sweep.tags, step=step)
        except ValueError as error:
            raise UserError(
                f"Optuna cannot draw from {override.input_line}: {error}",
                "Write interval(low,high), or tag(log,interval(low,high)) with low above 0.",
            ) from None

    def _parameter(self, key: str, text: str) -> object:
        space = self.space[key]
        return text if hasattr(space, "choices") else type(space.low)(text)

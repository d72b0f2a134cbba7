"""`onward drill`: a short unbroken run beside one that is killed, compared step by step."""

import logging
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from onward.config.compose import compose, split_options
from onward.config.request import Request
from onward.config.schema import AUTO, Auto, Section
from onward.config.settings import Settings
from onward.drill.course import Course
from onward.drill.coverage import MOST_STEPS, not_covered, not_reached
from onward.drill.runs import shortening, train_to_the_end
from onward.drill.verdict import require_same, resumes
from onward.engine.errors import UserError
from onward.engine.files import remove
from onward.engine.hardware.devices import can_fork
from onward.engine.run import RUNS, Run
from onward.engine.text import some

log = logging.getLogger(__name__)
# What `auto` means.
LEAST_STEPS, MOST_EPOCHS, SECONDS = 12, 100, 20


class Length(Section):
    epochs: Annotated[int, Field(ge=1, le=MOST_STEPS)] | Auto = AUTO
    steps: Annotated[int, Field(ge=1, le=MOST_STEPS)] | Auto
    kills: PositiveInt


class DrillOptions(Section):
    drill: Length


def run(request: Request) -> None:
    options, training = split_options(DrillOptions, request)
    config, length = Settings.parse(compose(training)), _length(options.drill)
    if config.ckpt_path:
        raise UserError(
            "A drill trains two runs of its own, so it takes no ckpt_path.",
            "Give it the settings that the run was started with.",
        )
    folder = Run.create("drill", Path(request.paths.get("run_dir") or RUNS / "drills")).folder
    training = training.plus(*shortening(config))

    def train(name: str, fork: bool = can_fork(), **drill: Any) -> Run:
        return train_to_the_end(training, Run(folder.resolve() / name), fork, **length, **drill)

    log.info("Training unbroken, in %s.", folder)
    course = Course.read((unbroken := train("unbroken")).folder)
    log.info("That was %d steps in %d epoch(s).", course.steps, course.epochs)
    if not (kills := course.kills(options.drill.kills)):
        raise UserError(
            "The run ended before it could be killed and resumed, so nothing is proven.",
            "Turn off what ends it so early, such as trainer.max_steps, for the drill.",
        )
    steps = [kill.global_step for kill in kills]
    too_few = f": all that fit of {options.drill.kills}" * (len(kills) < options.drill.kills)
    log.info("Training again, with SIGKILL after steps %s%s.", some(steps, 20), too_few)
    killed = train("killed", kills=steps, cut_at=course.cut_at)
    # No fork for this one: comparing checkpoints may have started torch's threads.
    again = partial(train, "again", fork=False, kills=[], cut_at=course.cut_at)
    clocks = require_same(unbroken, killed, again)
    beyond = not_reached(course, config)
    log.info(
        "identical: after resumes at steps %s, every step's weights, optimizer, scheduler, scaler "
        "and callback state, and every row of metrics.csv, are the same bit for bit%s.",
        ", ".join(map(str, resumes(killed))),
        ", as far as the drill went" if beyond else "",
    )
    if beyond:
        log.info("%s", beyond)
    log.info("%s", not_covered(course, kills, config))
    if clocks:
        log.info("Not compared, as two unbroken runs differ in it too: %s.", some(clocks, 6))
    for checkpoints in folder.glob("*/*checkpoints*"):
        remove(checkpoints)


def _length(asked: Length) -> dict[str, Any]:
    """As the `Drill` callback takes it. Typed epochs are reached; else typed steps end the run."""
    least = 3 * (asked.kills + 1)
    if asked.steps != AUTO and asked.steps < least:
        raise UserError(
            f"drill.steps={asked.steps} is not possible with drill.kills={asked.kills}.",
            f"It takes a whole number from {least} up.",
        )
    steps = max(LEAST_STEPS, least) if asked.steps == AUTO else asked.steps
    if asked.epochs != AUTO:
        return {"steps": steps, "epochs": asked.epochs}
    if asked.steps != AUTO:
        return {"steps": steps, "epochs": MOST_STEPS, "seconds": 0}
    return {"steps": steps, "epochs": MOST_EPOCHS, "seconds": SECONDS}

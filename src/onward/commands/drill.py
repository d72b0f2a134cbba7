"""`onward drill`: a short unbroken run beside one that is killed, compared step by step."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt

from onward.child import start_command
from onward.config.compose import compose, split_options
from onward.config.request import Request
from onward.config.schema import AUTO, Auto, Section
from onward.config.settings import Settings
from onward.drill.coverage import MOST_STEPS, not_covered, not_reached
from onward.drill.runs import Start, launch, program
from onward.drill.verdict import require_repeatable, require_same
from onward.engine.drill.course import ATTRIBUTE, CHECKPOINT, Course, Order, Save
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


def run(request: Request, command: Sequence[str] | None = None) -> None:
    """`command` is what follows `--`. Without one, the program is `onward train`."""
    options, training = split_options(DrillOptions, request)
    order, kills = _order(options.drill), options.drill.kills
    _check(training, command)
    parent = Path(request.paths.get("run_dir") or RUNS / "drills")
    folder = Run.create("drill", parent).folder.resolve()

    def train(variables: dict[str, str], output: Path) -> tuple[int, Callable[[], int | None]]:
        process = start_command(training.words(), output, env=variables, fork=can_fork())
        return process.pid or 0, lambda: process.exitcode

    start = program(command, folder) if command else train
    course, saves, clocks, lost = _drill(start, order, kills, folder)
    is_short = course.cut_at is not None or course.cut_epochs_to is not None
    if lost and is_short and options.drill.steps == AUTO:
        log.info("A resume loses %s. A longer drill may show whether that matters.", some(lost, 3))
        (longer := folder / "longer").mkdir()
        order = Order(steps=course.steps, epochs=MOST_STEPS, seconds=SECONDS, cuts_epochs=False)
        course, saves, clocks, lost = _drill(start, order, kills, longer)
    beyond = not_reached(course)
    log.info(
        "identical: after resumes at steps %s, every step's batch, loss, weights, optimizer, "
        "scheduler, scaler and callback state, and every row of metrics.csv, are the same bit for "
        "bit%s.",
        ", ".join(str(save.global_step) for save in saves),
        ", as far as the drill went" if beyond else "",
    )
    if beyond:
        log.info("%s", beyond)
    log.info("%s", not_covered(course, saves, bool(command)))
    if clocks:
        log.info("Not compared, as two unbroken runs differ in it too: %s.", some(clocks, 6))
    if lost:
        log.warning(
            "A resume loses %s. That changed nothing in these %d steps; if a later one reads it, "
            "keep it in an attribute of the module, as a tensor or a plain value.",
            some(lost, 3),
            course.steps,
        )
    for bulk in [*folder.glob("**/checkpoints*/"), *folder.glob("**/fingerprints")]:
        remove(bulk)


def _drill(
    start: Start, length: Order, count: int, folder: Path
) -> tuple[Course, list[Save], list[str], list[str]]:
    """Returns the unbroken run's course, the kills, the clocks, and what was lost to no effect."""
    log.info("Training unbroken, in %s.", folder)
    course = launch(start, unbroken := length.model_copy(update={"folder": folder / "unbroken"}))
    log.info("That was %d steps in %d epoch(s).", course.steps, course.epochs)
    if not (kills := course.kills(count)):
        raise UserError(
            "The run ended before it could be killed and resumed, so nothing is proven.",
            "Turn off what ends it so early, such as max_steps or fast_dev_run, for the drill.",
        )
    steps = [kill.global_step for kill in kills]
    too_few = f": all that fit of {count}" * (len(kills) < count)
    log.info("Training again, with SIGKILL after steps %s%s.", some(steps, 20), too_few)
    killed, again = (
        length.model_copy(update={"folder": folder / name, "kills": at, "cut_at": course.cut_at})
        for name, at in (("killed", steps), ("again", []))
    )
    is_over = launch(start, killed).is_over
    clocks = require_repeatable(unbroken, killed, until=steps[0])
    for _ in steps:
        is_over = is_over or launch(start, killed).is_over

    def train_again() -> set[str]:
        log.info("Something differs. Training unbroken once more, to see if a resume is the cause.")
        launch(start, again)
        return require_repeatable(unbroken, again, monitor=course.monitor)

    lost = require_same(unbroken, killed, clocks, train_again)
    named = (clock for clock in clocks if not clock.startswith(CHECKPOINT))  # those only repeat
    return course, kills, sorted(clock.removeprefix(ATTRIBUTE) for clock in named), lost


def _check(training: Request, command: Sequence[str] | None) -> None:
    if command is None:
        if Settings.parse(compose(training)).ckpt_path:
            raise UserError(
                "A drill trains two runs of its own, so it takes no ckpt_path.",
                "Give it the settings that the run was started with.",
            )
    elif not command:
        raise UserError("No program follows --.", "Write: onward drill -- python script.py ARGS")
    elif stray := [word for word in training.masked_words()[1:] if word[:8] != "run_dir="]:
        raise UserError(
            f"{stray[0]} is no setting of a program's drill.",
            "Before --, write only drill.* and run_dir. The program's own arguments follow it.",
        )


def _order(asked: Length) -> Order:
    """Typed epochs are reached; else typed steps end the run."""
    least = 3 * (asked.kills + 1)
    if asked.steps != AUTO and asked.steps < least:
        raise UserError(
            f"drill.steps={asked.steps} is not possible with drill.kills={asked.kills}.",
            f"It takes a whole number from {least} up.",
        )
    steps = max(LEAST_STEPS, least) if asked.steps == AUTO else asked.steps
    if asked.epochs != AUTO:
        return Order(steps=steps, epochs=asked.epochs)
    if asked.steps != AUTO:
        return Order(steps=steps, epochs=MOST_STEPS, seconds=0)
    return Order(steps=steps, epochs=MOST_EPOCHS, seconds=SECONDS)

"""`onward drill`: a short unbroken run beside one that is killed, compared step by step."""

import logging
import math
import signal
from pathlib import Path

from pydantic import Field, PositiveInt

from onward.config.compose import compose, split_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.config.settings import Settings
from onward.engine.errors import OnwardError, UserError
from onward.engine.files import remove
from onward.engine.run import RUNS, Run
from onward.engine.text import some
from onward.launch.child import start_command

log = logging.getLogger(__name__)
EPOCHS = 3


class Length(Section):
    steps: int = Field(ge=1, le=100_000)
    kills: PositiveInt


class DrillOptions(Section):
    drill: Length


def run(request: Request) -> None:
    options, training = split_options(DrillOptions, request)
    config = Settings.parse(compose(training))
    steps, kills = options.drill.steps, options.drill.kills
    if steps < (least := 3 * (kills + 1)):
        raise UserError(
            f"drill.steps={steps} is not possible with drill.kills={kills}.",
            f"It takes a whole number from {least} up.",
        )
    kill_steps = [steps * number // (kills + 1) for number in range(1, kills + 1)]
    if config.ckpt_path:
        raise UserError(
            "A drill trains two runs of its own, so it takes no ckpt_path.",
            "Give it the settings that the run was started with.",
        )
    folder = Run.create("drill", Path(request.paths.get("run_dir") or RUNS / "drills")).folder
    training = training.plus(*shortening(config, steps))

    log.info("Training %d steps unbroken, in %s.", steps, folder)
    unbroken = train_to_the_end(training, Run(folder / "unbroken"), kill_steps=[])
    log.info("Training again, with SIGKILL after steps %s.", ", ".join(map(str, kill_steps)))
    killed = train_to_the_end(training, Run(folder / "killed"), kill_steps)
    judge(unbroken, killed)
    for finished in (unbroken, killed):
        remove(finished.checkpoints)  # one for every step


def shortening(config: Settings, steps: int) -> list[str]:
    """Short epochs, so that a few steps cross validations, epoch ends and unfreezes."""
    words = [
        *(f"trainer.max_steps={steps}", f"trainer.max_epochs={steps}", "trainer.max_time=null"),
        f"trainer.limit_train_batches={math.ceil(steps / EPOCHS)}",
        *("trainer.limit_test_batches=2", "trainer.log_every_n_steps=1", "logger=csv"),
        *("checkpoint.every_n_steps=1", "checkpoint.keep_last=-1", "checkpoint.mirror=null"),
    ]
    for name in ("limit_val_batches", "val_check_interval", "check_val_every_n_epoch"):
        value = config.trainer.to_dict().get(name, 1.0)
        if (isinstance(value, int) and value > 2) or (name == "limit_val_batches" and value):
            words.append(f"trainer.{name}=2")
    return words


def train_to_the_end(training: Request, run: Run, kill_steps: list[int]) -> Run:
    """Launch it as a scheduler would: the same command, until it ends by itself."""
    killer = f"{{_target_:onward.engine.resume.self_kill.SelfKill,steps:{kill_steps}}}"
    launch = training.plus(f"+callbacks.drill={killer}", f"run_dir={run.folder}", "ckpt_path=last")
    output = run.folder.with_suffix(".log")
    for _ in range(len(kill_steps) + 1):
        process = start_command(launch.words(), output)
        process.join()
        if process.exitcode == 0:
            return run
        if process.exitcode != -signal.SIGKILL:
            break
    said = output.read_text(errors="replace")
    cause, found, fix = said.rpartition("Error: ")[2].partition("\nFix: ")
    kind = UserError if process.exitcode == UserError.exit_status else OnwardError
    raise kind(
        f"The {run.folder.name} run failed: {cause.strip()}",
        fix.strip() if found else f"See {output}.",
    )


def judge(unbroken: Run, killed: Run) -> None:
    from onward.engine.checkpoint.compare import first_difference

    resumes = [
        event["step"] for event in killed.summary.get("events", []) if event["kind"] == "resume"
    ]
    if not resumes:
        raise UserError(
            "The run ended before it could be killed and resumed, so nothing is proven.",
            "Turn off what ends it so early, such as early stopping, for the drill.",
        )
    if difference := first_difference(unbroken, killed):
        step, pieces = difference
        earlier = [resume for resume in resumes if resume < step]
        when = f"after the resume at step {earlier[-1]}" if earlier else "before any resume"
        raise OnwardError(
            f"The runs differ, first at step {step}, {when}: {some(pieces, 6)}.",
            "Some state is not in the checkpoint. Give each callback or data module that remembers "
            "anything a state_dict() and a load_state_dict(); in a module, use buffers."
            if earlier
            else "Training itself does not repeat. Draw random numbers only from the global "
            "generators, and set trainer.deterministic=true to name any kernel at fault.",
        )
    log.info(
        "identical: after resumes at steps %s, every step's weights, optimizer, scheduler, scaler "
        "and callback state, and every row of metrics.csv, are the same bit for bit.",
        ", ".join(map(str, resumes)),
    )

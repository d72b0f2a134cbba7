"""Training a drill's runs, each as a real command in processes of its own."""

from typing import Any

from onward.config.request import Request
from onward.config.settings import Settings
from onward.drill.course import COURSE_FILE
from onward.engine.errors import OnwardError, UserError
from onward.engine.resume.signals import SIGKILL
from onward.engine.run import Run
from onward.launch.child import last_error, start_command


def shortening(config: Settings) -> list[str]:
    """Beside what the `Drill` callback does to the epochs. Every step is saved and logged."""
    words = [
        *("trainer.max_time=null", "budget=null", "trainer.limit_test_batches=2"),
        *("trainer.log_every_n_steps=1", "logger=csv"),
        *("checkpoint.every_n_steps=1", "checkpoint.keep_last=2", "checkpoint.keep_best=1"),
        "checkpoint.mirror=null",
    ]
    for name in ("limit_val_batches", "val_check_interval", "check_val_every_n_epoch"):
        value = config.trainer.to_dict().get(name, 1.0)
        if (isinstance(value, int) and value > 2) or (name == "limit_val_batches" and value != 0):
            words.append(f"trainer.{name}=2")
    return words


def train_to_the_end(training: Request, run: Run, fork: bool, **drill: Any) -> Run:
    """Launch it as a scheduler would: the same command, until it ends. `drill` is for `Drill`."""
    node = {"_target_": "onward.drill.callback.Drill"} | drill
    text = ",".join(f"{name}:{value}" for name, value in node.items() if value is not None)
    launch = training.plus(
        f"+callbacks.drill={{{text}}}", f"run_dir={run.folder}", "ckpt_path=last"
    )
    output = run.folder.with_suffix(".log")
    for _ in range(len(drill.get("kills", ())) + 1):
        process = start_command(launch.words(), output, fork=fork)
        process.join()
        if process.exitcode not in (0, -SIGKILL, SIGKILL):
            break
        if process.exitcode == 0 or (run.folder / COURSE_FILE).exists():
            return run
    error = last_error(output) or OnwardError(f"exit status {process.exitcode}.", f"See {output}.")
    kind = UserError if process.exitcode == UserError.exit_status else OnwardError
    raise kind(f"The {run.folder.name} run failed: {error.cause}", error.fix)

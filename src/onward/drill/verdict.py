"""Whether a killed run equals the unbroken one, and whose fault it is if not."""

from collections.abc import Callable, Collection

from onward.engine.checkpoint.compare import all_differences, first_difference
from onward.engine.errors import OnwardError
from onward.engine.run import Run
from onward.engine.text import some

TRAINED = ("state_dict", "current_model_state", "optimizer_states", "lr_schedulers", "only one")


def resumes(run: Run) -> list[int]:
    return [event["step"] for event in run.summary.get("events", []) if event["kind"] == "resume"]


def require_same(unbroken: Run, killed: Run, train_again: Callable[[], Run]) -> list[str]:
    """Returns what was left out because two unbroken runs differ in it too, as in a clock."""
    monitor = (unbroken.read_settings() or {})["checkpoint"]["monitor"]

    def matters(pieces: Collection[str]) -> bool:
        return any(p.startswith(TRAINED) or p.endswith(monitor) or p == "step" for p in pieces)

    if not (difference := first_difference(unbroken, killed)):
        return []
    if matters(difference[1]):
        raise _failure(*difference, resumes(killed))
    clocks = all_differences(unbroken, again := train_again())
    if matters(clocks):
        raise _failure(*(first_difference(unbroken, again) or difference), [])
    if difference := first_difference(unbroken, killed, ignoring=clocks):
        raise _failure(*difference, resumes(killed))
    return sorted(clocks)


def _failure(step: int, pieces: list[str], resumed_at: list[int]) -> OnwardError:
    earlier = [resume for resume in resumed_at if resume < step]
    when = f"after the resume at step {earlier[-1]}" if earlier else "before any resume"
    return OnwardError(
        f"The runs differ, first at step {step}, {when}: {some(pieces, 6)}.",
        "Some state is not in the checkpoint. Give each callback or data module that remembers "
        "anything a state_dict() and a load_state_dict(); in a module, use buffers."
        if earlier
        else "Training itself does not repeat. Draw random numbers only from the global "
        "generators, and set trainer.deterministic=true to name any kernel at fault.",
    )

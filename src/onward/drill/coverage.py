"""What a drill did not cover, and the settings that would."""

from onward.engine.drill.course import Course, Save
from onward.engine.text import some

MOST_STEPS = 100_000


def not_reached(course: Course) -> str | None:
    """The part of the configured run that lies beyond the drill's end."""
    gaps, epochs, steps = [], course.run_epochs, course.run_steps
    if epochs is None or course.epochs < epochs:
        if course.stopped_early:
            way = "the run stopped early; turn that off to reach them"
        else:
            way = f"drill.epochs={epochs} reaches them" if epochs else "drill.epochs=N goes further"
        gaps.append(f"epochs after {_of(course.epochs, epochs)} ({way})")
    is_short = course.cut_at is not None or course.cut_epochs_to is not None
    if is_short and (steps is None or course.steps < steps):
        is_possible = steps is not None and steps <= MOST_STEPS
        way = f"drill.steps={steps} reaches them" if is_possible else "drill.steps=N goes further"
        gaps.append(f"steps after {_of(course.steps, steps)} ({way})")
    if course.cut_at is not None:
        gaps.append("the end of training")
    if not gaps:
        return None
    actors = " or ".join([*filter(None, [", ".join(dict.fromkeys(course.callbacks))]), "the model"])
    return f"Not reached: {'; '.join(gaps)}. Nothing is proven of what {actors} does only there."


def not_covered(course: Course, kills: list[Save], is_program: bool) -> str:
    gaps = []
    if course.cut_epochs_to:
        gaps.append(f"whole epochs (these had {course.cut_epochs_to} steps)")
    if len(epochs := sorted({kill.epoch + 1 for kill in kills})) < course.epochs:
        gaps.append(f"kills in other epochs than {some(epochs, 8)} (drill.kills adds more)")
    if course.processes == 1:
        gaps.append(f"several processes ({'' if is_program else 'trainer.'}devices=2)")
    if course.validates:
        gaps.append("validation beyond 2 batches")
    gaps += ["loggers other than metrics.csv", "a mirror", "on_train_end and all that follows it"]
    return f"Not covered: {'; '.join(gaps)}."


def _of(done: int, whole: int | None) -> str:
    return f"{done} of {whole}" if whole else str(done)

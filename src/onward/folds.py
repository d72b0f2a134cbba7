"""Cross-validation: a run first trains its task's folds, each as a run of its own under folds/."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

from onward.config.checking import task_class
from onward.config.resume_point import find_resume_point
from onward.config.run_plan import RunPlan
from onward.config.schema import AUTO, PER_MACHINE
from onward.config.settings import Settings
from onward.config.stored import course_changes, with_defaults
from onward.config.tree import Tree, is_under
from onward.engine.errors import UserError
from onward.engine.files import remove
from onward.engine.run import FOLDS, Run

OF_THE_MACHINE = (
    *Settings.marked(PER_MACHINE),
    *("threads", "data.batch_size", "trainer.accumulate_grad_batches", "trainer.strategy"),
)
OF_A_FOLD = {"test": False, "logger": None, "checkpoint.mirror": None}
ONE_FOLD = "Leave it out, or add data.fold=0 to train on one fold."


def folds_of(plan: RunPlan) -> list[dict[str, Any]]:
    """How the settings of each fold that may have work left differ from the run's."""
    tree = plan.config.to_tree()
    if not (folds := task_class(tree).folds(plan.config)):
        return []
    watchers = [key for key in tree.flat() if key.endswith(".monitor") and tree[key]]
    if watchers := [key for key in watchers if is_under(key, "callbacks", "scheduler")]:
        raise UserError(
            f"{watchers[0].removesuffix('.monitor')} watches a score, and the final model of a "
            "cross-validation has no validation images.",
            ONE_FOLD,
        )
    if plan.config.budget:
        raise UserError("budget= plans one training, and a cross-validation has several.", ONE_FOLD)
    if plan.config.trainer.fast_dev_run or plan.config.trainer.overfit_batches:
        raise UserError("A debugging run scores too little for a cross-validation.", ONE_FOLD)
    if plan.checkpoint or _run_of(plan, 0).exists():
        _refuse_changes(plan)
    return [] if plan.checkpoint else folds


@contextmanager
def opened(plan: RunPlan, number: int, settings: dict[str, Any]) -> Iterator[RunPlan]:
    """On the first rank. What a fold resolves holds for the later ones, and for the final model."""
    run = _run_of(plan, number)
    config = plan.config.updated(settings | OF_A_FOLD | {"id": f"{plan.config.id}-{number}"})
    config = config.in_folder(run.folder).updated({"run_dir": str(run.folder)})
    fold = RunPlan(plan.request, run, config, is_fold=True)
    plan.run.write_settings(plan.stored_settings())
    is_new = not run.exists()
    try:
        with ExitStack() as held:
            if is_new:
                run.require_no_users_files()
                held.enter_context(run.owned())
                run.write_settings(fold.stored_settings())
            else:
                plan.has_begun = True
                _continue(held, fold)
            yield fold
    except Exception:
        if is_new and not fold.has_begun:  # it was refused, and leaves nothing behind
            for name in Run.NAMES if run.saved_id() == config.id else ():
                remove(run.folder / name)
            with suppress(OSError):
                run.folder.rmdir()
                run.folder.parent.rmdir()
        raise
    finally:
        plan.has_begun |= fold.has_begun
    plan.config = _with_choices(plan.config, fold.config.to_tree())


def _run_of(plan: RunPlan, number: int) -> Run:
    return Run(plan.run.folder / FOLDS / str(number))


def _continue(held: ExitStack, fold: RunPlan) -> None:
    request = replace(fold.request, paths={"run_dir": str(fold.run.folder), "ckpt_path": "last"})
    point = find_resume_point(held, request.plus("checkpoint.mirror=null"))
    assert point
    schema = type(fold.config)
    fold.config = _with_choices(fold.config, with_defaults(point.settings, schema))
    if point.checkpoint:
        before = schema.parse(with_defaults(point.checkpoint.settings, schema))
        fold.checkpoint, fold.before = point.checkpoint, before.in_folder(fold.run.folder)


def _with_choices(config: Settings, other: Tree) -> Settings:
    return config.resolve({key: other.get(key) for key in other["resolved"]})


def _refuse_changes(plan: RunPlan) -> None:
    """The folds' scores are about a model with the settings that they had."""
    schema, now = type(plan.config), plan.config.to_tree()
    before = plan.before.to_dict() if plan.before else plan.run.read_settings()
    stored = with_defaults(before or {}, schema)
    changes = course_changes(stored, with_defaults(now.values, schema), schema)
    for key, change in changes.items():
        if not is_under(key, *OF_THE_MACHINE) and now.get(key) != AUTO:
            raise UserError(
                f"A cross-validation cannot continue with this change: {change}.",
                "Leave it out, or start a new run.",
            )

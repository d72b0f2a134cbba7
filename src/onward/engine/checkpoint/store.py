"""A run's checkpoint folder: finding the sound file that is meant, and keeping the right ones."""

import filecmp
import logging
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from onward.engine.checkpoint.archive import is_foreign, read_checkpoint
from onward.engine.checkpoint.format import Checkpoint, DamagedCheckpoint
from onward.engine.errors import UserError, argument, missing_path
from onward.engine.files import commit, copy, remove, replacing, set_aside
from onward.engine.run import RUNS, Run

log = logging.getLogger(__name__)
STEP_NAME = re.compile(r"step-(\d{8,})\.ckpt")
OWN_NAME = re.compile(r"(step-\d{8,}|last|best)\.ckpt(\.damaged)?")
ALL = -1
ALIASES = ("last", "best")


@dataclass(frozen=True)
class Retention:
    """What to keep. Two distinct steps always stay, so the newest has a fallback."""

    keep_last: int = 2
    keep_best: int = 2

    def best(self, steps: Iterable[int], ranking: list[int]) -> list[int]:
        present = set(steps)
        ranked = [step for step in ranking if step in present]
        return ranked if self.keep_best == ALL else ranked[: self.keep_best]

    def keep(self, steps: list[int], ranking: list[int]) -> set[int]:
        last = steps if self.keep_last == ALL else sorted(steps)[-max(2, self.keep_last) :]
        return {*last, *self.best(steps, ranking)}


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.last, self.best = folder / "last.ckpt", folder / "best.ckpt"
        self.damaged: list[Path] = []

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08}.ckpt"

    def steps(self) -> list[int]:
        names = (STEP_NAME.fullmatch(path.name) for path in self.folder.glob("step-*.ckpt"))
        return sorted(int(name[1]) for name in names if name)

    def newest(self) -> Checkpoint | None:
        """The sound checkpoint of the highest step; None only if none was ever written."""
        found = self._first_sound(self.path(step) for step in reversed(self.steps()))
        # In a copied folder the aliases are files of their own, and may be the only sound ones.
        for alias in (self.last, self.best):
            is_twin = alias.exists() and any(alias.samefile(self.path(s)) for s in self.steps())
            other = None if is_twin or is_foreign(alias) else self._first_sound([alias])
            if other and (found is None or other.step > found.step):
                found = other
        if found is None and (written := self.written()):
            raise UserError(
                f"No checkpoint in {self.folder} is sound: {', '.join(p.name for p in written)}.",
                "Copy a sound one back from a backup or a mirror, or start again in a new "
                f"{argument('default_root_dir')}.",
            )
        return found

    def written(self) -> list[Path]:
        """What a run has saved here, sound or not. The user's own checkpoints may lie beside it."""
        paths = sorted(self.folder.glob("*.ckpt*"))
        return [path for path in paths if OWN_NAME.fullmatch(path.name) and not is_foreign(path)]

    def best_of(self, newest: Checkpoint) -> Checkpoint:
        """The sound checkpoint with the best score, or the newest if there is no score."""
        ranking = newest.ranking()
        saved = newest.ours["settings"].get("checkpoint", {}) | newest.ours
        if saved.get("keep_best") == 0:  # the others were pruned on purpose
            ranking = [step for step in ranking if step in self.steps()]
        for step in ranking:
            found = newest if step == newest.step else self._first_sound([self.path(step)])
            if found is None and step == ranking[0]:
                alias = None if is_foreign(self.best) else self._first_sound([self.best])
                found = alias if alias and alias.step == step else None
            if found:
                if step != ranking[0]:
                    lost = f"The best checkpoint (step {ranking[0]}) is damaged or gone"
                    log.warning("%s; using the runner-up, step %d.", lost, step)
                return found
        if ranking:
            log.warning("No scored checkpoint is sound; using the newest, step %d.", newest.step)
        return newest

    def repair(self, newest: Checkpoint) -> Checkpoint:
        """Set damaged files aside, point `last` and `best` at sound ones, and return the best."""
        best = self.best_of(newest)
        for path in filter(Path.exists, self.damaged):
            commit(path, path.with_name(f"{path.name}.damaged"))
            log.warning("Set %s aside as %s.damaged.", path, path.name)
        self.damaged.clear()
        for checkpoint in (newest, best):
            link(checkpoint.path, self.path(checkpoint.step))
        link(self.path(newest.step), self.last)
        link(self.path(best.step), self.best)
        return best

    def adopt(self, start: Checkpoint) -> Checkpoint:
        """Give a fork its own copies of its first checkpoint and of the best one before that."""
        old = Store(start.path.parent)
        best = [step for step in start.ranking()[:1] if start.run_folder and step in old.steps()]
        sources = {step: old.path(step) for step in best} | {start.step: start.path}
        for step, source in sources.items():
            with replacing(self.path(step)) as temporary:
                copy(source, temporary)
        first = Checkpoint(self.path(start.step), start.contents)
        self.repair(first)
        return first

    def settle(self, ranking: list[int], retention: Retention) -> None:
        """After a new step has been written and verified: move the aliases, then prune."""
        steps = self.steps()
        link(self.path(steps[-1]), self.last)
        link(self.path(next((step for step in ranking if step in steps), steps[-1])), self.best)
        for step in set(steps) - retention.keep(steps, ranking):
            if not self._pin_file(step).exists():
                remove(self.path(step))

    def pin(self, step: int) -> None:
        """Never prune this step."""
        self._pin_file(step).touch()

    def _pin_file(self, step: int) -> Path:
        return self.path(step).with_suffix(".keep")

    def _first_sound(self, paths: Iterable[Path]) -> Checkpoint | None:
        for path in paths:
            if path.exists() and path not in self.damaged:
                try:
                    return read_checkpoint(path)
                except DamagedCheckpoint as damage:
                    log.warning("%s", damage.cause)
                    self.damaged.append(path)
                except FileNotFoundError:
                    continue  # a live run pruned it just now
        return None


class CheckpointsGone(UserError):
    def __init__(self, run: Run) -> None:
        super().__init__(
            f"The checkpoints of {run.folder} are gone.",
            "Copy them back from a backup or a mirror, or start again in a new "
            f"{argument('default_root_dir')}.",
        )


def link(source: Path, alias: Path) -> None:
    """Give a checkpoint one more name, at no cost where the filesystem has hard links."""
    if not _is_same(source, alias):
        if is_foreign(alias):
            log.info("No run made %s, so it is kept as %s.", alias, set_aside(alias, "stock").name)
        with replacing(alias) as temporary:
            copy(source, temporary, _link_or_copy)


def _is_same(source: Path, alias: Path) -> bool:
    if source.is_dir():
        return all(_is_same(part, alias / part.name) for part in source.iterdir())
    return alias.is_file() and (alias.samefile(source) or filecmp.cmp(source, alias, shallow=False))


def _link_or_copy(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def named_run(ckpt_path: str, run_dir: str | None) -> Run | None:
    """The run that `ckpt_path` stands for; None if it names one checkpoint, or there is no run."""
    if ckpt_path in ALIASES:
        return Run(Path(run_dir)) if run_dir else Run.newest()
    given = argument("ckpt_path", ckpt_path if "://" in ckpt_path else Path(ckpt_path))
    if "://" in ckpt_path:
        raise UserError(
            f"{given} is a URL.",
            "Download the file first, or continue a mirrored run with "
            f"{argument('mirror', 'URL')} {argument('ckpt_path', 'last')}.",
        )
    path = Path(ckpt_path)
    if not path.exists():
        raise missing_path("ckpt_path", path, also=ALIASES)
    if _is_export(path):
        raise UserError(
            f"{given} is an export, and this needs a checkpoint.",
            "Name the run or its .ckpt file. predict, eval, inspect and serve take an export, and "
            "train can start from its tensors with model.weights.",
        )
    if not path.is_dir() or path.suffix == ".ckpt":  # a sharded checkpoint is a folder
        return None
    run = Run(path.parent if path.name == "checkpoints" else path)
    if not run.exists():
        raise UserError(
            f"{given} is a folder that holds no run.",
            f"Name a .ckpt file or a run folder, such as one under {RUNS}/.",
        )
    return run


def _is_export(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("model.*.json")) and not Run(path).exists()
    return path.suffix != ".ckpt" and path.with_name(f"{path.name}.json").is_file()


def open_checkpoint(ckpt_path: str, run_dir: str | None = None, prefer: str = "best") -> Checkpoint:
    """Find and verify a checkpoint without changing anything. `prefer` decides for a run folder."""
    run = named_run(ckpt_path, run_dir)
    if run is None and ckpt_path not in ALIASES:
        return read_checkpoint(Path(ckpt_path))
    store = Store(run.checkpoints) if run else None
    newest = store.newest() if store else None
    if store is None or newest is None:
        raise UserError(
            f"There is no checkpoint in {run.folder if run else RUNS}.",
            f"Train first, or point to a run with {argument('default_root_dir', 'FOLDER')} or to a "
            f"file with {argument('ckpt_path', 'FILE')}.",
        )
    wanted = ckpt_path if ckpt_path in ALIASES else prefer
    return store.best_of(newest) if wanted == "best" else newest

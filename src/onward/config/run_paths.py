"""Settings that name the run folder or the working folder, as `${run_dir}/samples` does.

They are stored as real paths, and `run_paths` lists how each was made. Settings are compared with
a stand-in for each folder, so a run that is forked, moved or fetched has not changed its course.
"""

import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from onward.config.tree import Tree, map_text

RUN_DIR, CWD = "/<run_dir>", "/<cwd>"  # absolute, like the folders that they stand for
PLACES = ("run_dir", "ckpt_path", "input", "output", "replay")
FIND_THE_RUN = (*PLACES, "checkpoint.mirror")
"""These are read before there is a run, so they never hold a stand-in."""


def with_folders(tree: Tree, run: Path | None = None) -> Tree:
    """The working folder is the one that the run began in, for as long as that exists."""
    tree, made = with_stand_ins(tree), {}
    began_in = tree.get("run_paths.cwd")
    cwd = began_in if isinstance(began_in, str) and Path(began_in).is_dir() else str(Path.cwd())

    def fill(pattern: str) -> str:
        text = pattern.replace(CWD, cwd).replace(RUN_DIR, str(run.absolute()) if run else RUN_DIR)
        if text != pattern:
            made[text] = pattern
        return text

    tree = Tree(map_text(tree.values, fill))
    if made:
        tree["run_paths"] = {"cwd": cwd, "made": [list(pair) for pair in made.items()]}
    return tree


def with_stand_ins(tree: Tree) -> Tree:
    """A path that was edited in config.yaml is no longer listed, so it stays as it is."""
    tree, made = Tree(tree.values), {}
    with suppress(TypeError, ValueError):  # a damaged list leaves the paths as they were stored
        made = dict(tree.pop("run_paths.made") or ())
    general = Tree(map_text(tree.values, lambda text: made.get(text, text)))
    for key in filter(tree.__contains__, (*FIND_THE_RUN, "run_paths")):
        general[key] = tree[key]
    return general


@cache
def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Stands in for a run that has no folder, as under `doctor`. It goes with this process."""
    return tempfile.TemporaryDirectory(prefix="onward-")

"""Every class, method and function that a release offered, at its path and with its arguments."""

import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

import onward

RELEASED = (Path(__file__).parent / "samples/released-api.txt").read_text().splitlines()
TASKS = Path(onward.__file__).parent / "tasks"
REMOVED = tuple(f"onward.tasks.{t}." for t in ("images", "tabular") if not (TASKS / t).is_dir())


def arguments(function):
    """As the list writes them: `name=` has a default."""
    return [
        {p.VAR_POSITIONAL: "*", p.VAR_KEYWORD: "**"}.get(p.kind, "")
        + p.name
        + "=" * (p.default is not p.empty)
        for p in inspect.signature(function).parameters.values()
    ]


def fault(line):
    path, has_arguments, listed = line.removesuffix(")").partition("(")
    try:
        found = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        return f"{path}: {error}"
    if not has_arguments:
        return None
    before, now = listed.split(", ") if listed else [], arguments(found)
    kept = len(now) >= len(before) and all(
        new in (old, f"{old}=") for old, new in zip(before, now, strict=False)
    )
    if not (kept and all(new.endswith("=") for new in now[len(before) :])):
        return f"{path} takes {now}, not {before}"
    return None


def test_every_released_name_takes_its_arguments():
    lines = [line for line in RELEASED if not line.startswith(REMOVED)]
    assert len(lines) > 300
    assert list(filter(None, map(fault, lines))) == []


def test_a_lost_name_or_argument_would_be_noticed():
    assert "no attribute" in fault("onward.engine.hardware.team:Crew")
    assert "takes" in fault("onward.engine.hardware.team:Team(rank=, count=)")


def test_a_program_written_for_the_release_runs():
    script = """
import onward.engine.hardware.team
from onward.engine.hardware.team import Team
from onward.engine.hardware.world import World
from onward.engine.spreadsheet import as_text
assert onward.engine.hardware.team.Team is Team is World
assert Team().is_first and Team().share(3) == 3 and as_text("=") == "'="
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_name_that_never_was_is_still_an_error():
    with pytest.raises(ImportError):
        from onward.engine.hardware.team import Crew  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        import onward.engine.hardware.crew  # noqa: F401

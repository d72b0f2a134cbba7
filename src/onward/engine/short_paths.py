"""Paths as a report or a tracker shows them, which other people read."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onward.engine.secrets import masked
from onward.engine.text import leaves, map_text


def shown(settings: dict[str, Any], run: Path) -> dict[str, Any]:
    """The settings, without secrets or a user's home."""
    settings = {key: value for key, value in masked(settings).items() if key != "run_paths"}
    return map_text(settings, shortener(settings, run))


def shortener(settings: dict[str, Any], run: Path | None = None) -> Callable[[str], str]:
    """A path starts at the data, the run or another place that the settings name, by its last
    name. Any other starts at the working folder, `.`, or at the home folder, `~`."""
    values = [one for v in leaves(settings).values() for one in (v if isinstance(v, list) else [v])]
    places = {Path(v) for v in values if isinstance(v, str) and os.path.isabs(v)}  # noqa: PTH117
    places |= {run.absolute(), run.resolve()} if run else set()
    around = {Path.cwd(): ".", Path.home(): "~"}
    places = {place for place in places if not any(p.is_relative_to(place) for p in around)}
    names = {place: place.name for place in places if places.isdisjoint(place.parents)} | around
    short = {str(place): name for place, name in names.items() if place.name}
    longest_first = "|".join(map(re.escape, sorted(short, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.-])({longest_first or '(?!)'})(?![\w-]|\.\w)")
    return lambda text: pattern.sub(lambda found: short[found[0]], text)

"""Where the configs are, and what they offer."""

from collections.abc import Iterable
from pathlib import Path

PACKAGE = Path(__file__).parents[2]
# A wheel carries conf/ inside the package; a checkout has it at the top.
CONF = PACKAGE / "conf" if (PACKAGE / "conf").is_dir() else PACKAGE.parent.parent / "conf"


def group_options(folders: Iterable[Path]) -> dict[str, list[str]]:
    groups: dict[str, set[str]] = {}
    for folder in folders:
        for file in folder.glob("*/**/*.yaml"):
            group, *option = file.relative_to(folder).with_suffix("").parts
            groups.setdefault(group, set()).add("/".join(option))
    return {group: sorted(options) for group, options in sorted(groups.items())}

"""`onward cache`: show what is kept on disk to save time, or clear it."""

from pathlib import Path

from onward.commands.usage import parts
from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.engine.errors import UserError
from onward.engine.files import cache_home, remove
from onward.engine.text import table


class CacheOptions(Section):
    clear: bool


def run(request: Request) -> None:
    clear = compose_options(CacheOptions, request).clear
    # Only these are ever removed: ONWARD_CACHE may name a folder that holds other things too.
    kinds = {name: holds for task in parts("cache", "folders") for name, holds in task.items()}
    folders = [folder for kind in kinds if (folder := cache_home() / kind).is_dir()]
    if not folders:
        print(f"Nothing is cached in {cache_home()}.")
        return
    rows = [(str(folder), kinds[folder.name], f"{_megabytes(folder):,.1f}") for folder in folders]
    print(table(("folder", "holds", "MB"), rows))
    if clear:
        for folder in folders:
            _clear(folder)
    print("Cleared." if clear else "To clear it: onward cache clear=true")


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 10**6


def _clear(folder: Path) -> None:
    # Renamed first, so that a kill cannot leave half of an entry looking like all of it.
    doomed = folder.with_name(f".{folder.name}.cleared")
    try:
        remove(doomed)
        remove(folder.rename(doomed))
    except OSError as error:
        raise UserError(
            f"{folder} cannot be cleared: {error.strerror}.",
            "Check its permissions, and wait for runs that are filling it.",
        ) from error

"""`onward cache`: show what is kept on disk to save time, or clear it."""

from contextlib import suppress
from pathlib import Path

from onward.commands.usage import parts
from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.engine.cache import entry_lock, is_ours, remove_unless_locked, size_of
from onward.engine.console import show
from onward.engine.errors import UserError
from onward.engine.files import cache_home, writing
from onward.engine.text import some, table


class CacheOptions(Section):
    clear: bool


def run(request: Request) -> None:
    clear = compose_options(CacheOptions, request).clear
    kinds = {name: holds for task in parts("cache", "folders") for name, holds in task.items()}
    found = [entry for kind in kinds for entry in sorted(cache_home().glob(f"{kind}/*/"))]
    ours = list(filter(is_ours, found))
    sizes = {entry.parent: 0 for entry in ours}
    for entry in ours:
        sizes[entry.parent] += size_of(entry)
    rows = [(folder, kinds[folder.name], f"{size / 1e6:,.1f}") for folder, size in sizes.items()]
    show(
        table(("folder", "holds", "MB"), rows) if ours else f"Nothing is cached in {cache_home()}."
    )
    if others := [entry for entry in found if entry not in ours]:
        show(f"Not marked as Onward's, and so left alone: {some(others)}.")
    if ours and clear:
        _clear(ours)
    if ours:
        show("Cleared." if clear else "To clear it: onward cache clear=true")


def _clear(entries: list[Path]) -> None:
    for entry in entries:
        with writing(entry, "Check its permissions."):
            remove_unless_locked(entry)
        if not entry.exists():
            with suppress(OSError):  # the folder may hold more
                Path(entry_lock(entry).lock_file).unlink(missing_ok=True)
                entry.parent.rmdir()
    if busy := list(filter(Path.exists, entries)):
        raise UserError(
            f"All is cleared but {some(busy)}, which a run is filling.", "Wait for it, and repeat."
        )

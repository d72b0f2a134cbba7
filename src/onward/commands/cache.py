"""`onward cache`: show what is kept on disk to save time, or clear it."""

from pathlib import Path

from onward.commands.config.compose import Request, compose
from onward.commands.config.validation import check, flag
from onward.engine.console import table
from onward.engine.errors import UserError
from onward.engine.files import cache_home, remove

# Only these are ever removed: ONWARD_CACHE may name a folder that holds other things too.
KINDS = {
    "pictures": "decoded pictures",
    "features": "outputs of frozen layers",
    "datasets": "torchvision data sets",
    "built-in": "the built-in digits",
}


def run(request: Request) -> None:
    settings = compose(request)
    check(settings, {"clear": flag})
    folders = [folder for kind in KINDS if (folder := cache_home() / kind).is_dir()]
    if not folders:
        print(f"Nothing is cached in {cache_home()}.")
        return
    rows = [(str(folder), KINDS[folder.name], f"{_megabytes(folder):,.1f}") for folder in folders]
    print(table(("folder", "holds", "MB"), rows))
    if settings["clear"]:
        for folder in folders:
            _clear(folder)
    print("Cleared." if settings["clear"] else "To clear it: onward cache clear=true")


def _megabytes(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) / 10**6


def _clear(folder: Path) -> None:
    # Renamed first, so that a kill cannot leave half of the digits looking like all of them.
    doomed = folder.with_name(f".{folder.name}.cleared")
    try:
        remove(doomed)
        remove(folder.rename(doomed))
    except OSError as error:
        raise UserError(
            f"{folder} cannot be cleared: {error.strerror}.",
            "Check its permissions, and wait for runs that are filling it.",
        ) from error

"""`onward new DIR`: write a project that uses Onward as a library."""

import logging
import os
import shlex
from pathlib import Path
from typing import Literal

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import Section
from onward.engine.errors import UserError
from onward.engine.files import writing
from onward.engine.text import some
from onward.new_project import STARTERS, project_files

log = logging.getLogger(__name__)


class NewOptions(Section):
    output: str | None
    task: Literal["images", "tabular"]


def run(request: Request) -> None:
    options = compose_options(NewOptions, request)
    if options.output is None:
        raise UserError("The project has no folder.", "Name one: onward new my-project")
    folder = Path(options.output)
    files = project_files(folder.resolve().name, STARTERS[options.task])
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} already has {some(taken)}.", "Name a new or an empty folder.")
    with writing(folder, "Name a folder that you can write to."):
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
    log.info("Made %s. Its model is src/model.py, and its data module is src/data.py.", folder)
    log.info("Next:\n  cd %s\n  make train", shlex.quote(str(folder)))

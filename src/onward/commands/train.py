"""`onward train`: finds or makes the run, then has every rank run src/train.py."""

import os
from pathlib import Path

from onward.child import FOLDER_NOTE
from onward.config.request import Request
from onward.config.run_plan import open_plan
from onward.engine.hardware.world import World
from onward.engine.resume.signals import die_with_parent


def run(request: Request) -> None:
    # The imports take seconds, so they wait until the typed settings are safe on disk.
    if (world := World.from_launcher()) and not world.is_rank_zero:
        from onward.program import follow

        follow()
        return
    if note := os.environ.pop(FOLDER_NOTE, None):  # from `onward.train`
        die_with_parent()
    with open_plan(request) as plan:
        if note:
            Path(note).write_bytes(bytes(plan.run.folder.absolute()))
        from onward.program import lead, mirroring

        with mirroring(plan):
            lead(plan)

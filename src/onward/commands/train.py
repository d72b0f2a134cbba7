"""`onward train`: finds or makes the run, then has every rank run src/train.py."""

from onward.config.request import Request
from onward.engine.hardware.world import World
from onward.launch.planning import open_plan


def run(request: Request) -> None:
    # The imports take seconds, so they wait until the typed settings are safe on disk.
    if (world := World.from_launcher()) and not world.is_rank_zero:
        from onward.launch.launch import follow

        follow()
        return
    with open_plan(request) as plan:
        from onward.launch.launch import lead
        from onward.launch.mirroring import mirroring

        with mirroring(plan):
            lead(plan)

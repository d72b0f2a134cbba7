"""`onward train`: finds or makes the run. The training itself is in launch/training.py."""

from onward.commands.config.request import Request
from onward.commands.launch.planning import open_plan
from onward.commands.launch.startup import import_torchmetrics
from onward.engine.hardware.world import World


def run(request: Request) -> None:
    # The imports take seconds, so they wait until the typed settings are safe on disk.
    if (team := World.from_launcher()) and not team.is_rank_zero:
        import_torchmetrics()
        from onward.commands.launch.training import follow

        follow()
        return
    with open_plan(request) as plan:
        import_torchmetrics()
        from onward.commands.launch.mirroring import mirroring
        from onward.commands.launch.training import lead

        with mirroring(plan.settings, plan.run):
            lead(plan)

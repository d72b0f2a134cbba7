"""Time from the launch to a validation accuracy, against the faster of timm and fastai."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median

from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from benchmarks.speed import peers
from benchmarks.speed.command import train
from benchmarks.speed.curves import Curve, fastest, our_curve
from benchmarks.speed.figures import Ratio, say, summary, turns
from benchmarks.speed.options import Options, leave_out


@dataclass(frozen=True)
class Goal:
    name: str
    settings: list[str]
    accuracy: float
    times_sooner: float | None
    best_accuracy: float | None = None


GOALS = {
    "photos": [Goal("defaults", [], 0.89, 4, 0.95), Goal("resnet18", ["model=resnet18"], 0.88, 5)],
    "tiles": [
        Goal("defaults", [], 0.90, 2),
        Goal("resnet18 at 64 px", ["model=resnet18", "data.image_size=64"], 0.90, None),
    ],
}
PEERS = "peers"


def measure(options: Options) -> Iterator[Ratio]:
    for kind, goals in GOALS.items():
        if (folder := getattr(options, kind)) is None:
            leave_out(f"time to accuracy on {kind}", f"--{kind}")
            continue
        download_weights()
        rivals = available_peers(options, folder, kind)
        ours, races = run_trials(options, folder, goals, rivals)
        for goal in goals:
            yield from ratios(f"{folder.name}, {goal.name}", goal, ours[goal.name], races)


def download_weights() -> None:
    from onward.tasks.images.defaults import BACKBONE

    disable_progress_bars()
    for name in (BACKBONE, f"timm/{peers.MODEL}"):
        snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])


def available_peers(options: Options, folder: Path, kind: str) -> dict[str, peers.Peer]:
    found = {}
    for name, make, path, option, typed in (
        ("timm", peers.timm, options.timm_script, "--timm-script", options.timm_args),
        ("fastai", peers.fastai, options.fastai_python, "--fastai-python", options.fastai_args),
    ):
        if path:
            recipe = peers.RECIPES[name, kind]
            size, epochs = options.peer_size or recipe.size, options.peer_epochs or recipe.epochs
            flags = recipe.flags.split() if typed is None else typed
            found[name] = make(path, folder, size, epochs, flags)
        else:
            leave_out(name, option)
    return found


def run_trials(
    options: Options, folder: Path, goals: list[Goal], rivals: dict[str, peers.Peer]
) -> tuple[dict[str, list[Curve]], list[dict[str, Curve]]]:
    """A trial's number is everybody's seed."""
    settings = {goal.name: goal.settings for goal in goals}
    ours, races = defaultdict(list), []
    for trial, name in turns([*settings, PEERS], options.trials):
        if name != PEERS:
            run = train([f"data.root={folder}", f"seed={trial}", *settings[name]], options.scratch)
            ours[name].append(our_curve(run.log, run.launched, run.seconds))
            say(trial, f"Onward, {name}", ours[name][-1])
        elif rivals and trial < (options.peer_trials or options.trials):
            races.append(race(options, rivals, trial, max(goal.accuracy for goal in goals)))
    return ours, races


def race(
    options: Options, rivals: dict[str, peers.Peer], trial: int, target: float
) -> dict[str, Curve]:
    """Only the faster peer counts, so none runs for longer than another needed."""
    cap, curves = options.peer_seconds, {}
    for name, peer in rivals.items():
        curves[name] = peer.run(trial, target, cap, options.scratch)
        cap = min(cap, curves[name].seconds_to(target))
        say(trial, name, curves[name])
    return curves


def ratios(
    title: str, goal: Goal, ours: list[Curve], races: list[dict[str, Curve]]
) -> Iterator[Ratio]:
    reached = [curve.seconds_to(goal.accuracy) for curve in ours]
    best = [curve.best for curve in ours]
    print(f"{title}: time to {goal.accuracy}: {summary(reached, 's')}")
    print(f"{title}: best validation: {summary(best, 'correct')}")
    if goal.best_accuracy:
        wanted = [goal.best_accuracy]
        yield Ratio(f"{title}, best accuracy / wanted", "correct", best, wanted, at_least=1)
    if not races:
        return
    theirs, bounds = zip(*(fastest([*r.values()], goal.accuracy) for r in races), strict=True)
    at_worst = [math.inf if bound else time for time, bound in zip(theirs, bounds, strict=True)]
    details = {
        "ours": [asdict(curve) for curve in ours],
        "peers": [{name: asdict(curve) for name, curve in r.items()} for r in races],
    }
    whole = [max(seconds, curve.seconds) for seconds, curve in zip(reached, ours, strict=True)]
    for what, seconds in (("ours", reached), ("our whole command", whole)):
        yield Ratio(
            f"{title}, the faster peer's time to {goal.accuracy} / {what}",
            "s",
            list(theirs),
            seconds,
            at_least=goal.times_sooner,
            cut_short=median(at_worst) > median(theirs),
            details=details,
        )

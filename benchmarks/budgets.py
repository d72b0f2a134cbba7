"""Runs the defaults and some budgets on image folders, and prints accuracy against time.

    python -m benchmarks.budgets FOLDER::BUDGET,BUDGET [FOLDER::BUDGET ...] [key=value ...]

Each run is the real command, timed from launch to exit with an empty cache of its own. The hub
weights are fetched beforehand. Keep the machine otherwise idle.
"""

import argparse
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.strategies import Result, train
from onward.tasks.images.defaults import DINOV2


def row(name: str, budget: str, result: Result) -> str:
    settings = result.settings
    model = f"{settings['model']['name'].rpartition('/')[2]} at {settings['data']['image_size']} px"
    if settings["finetune"]["strategy"] != "probe":
        model += f", fine-tuned for {settings['trainer']['max_epochs']} epochs"
    if settings["end_step"]:
        model += f", ended at step {settings['end_step']}"
    cells = name, budget or "none", f"{result.accuracy:.3f}", f"{result.seconds:.0f} s", model
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("words", nargs="+", help="folders, and settings for all of them")
    parser.add_argument("--only-budgets", action="store_true", help="leave out the defaults")
    options = parser.parse_intermixed_args()
    folders = [word for word in options.words if Path(word.partition("::")[0]).is_dir()]
    shared = [word for word in options.words if word not in folders]
    if not folders or not all("=" in word for word in shared):
        parser.error("give existing folders, and settings as key=value")
    for name in DINOV2:
        snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])

    print("| data | budget | val/acc | whole command | model |\n" + "| --- " * 5 + "|")
    for folder, _, budgets in (word.partition("::") for word in folders):
        for budget in [""] * (not options.only_budgets) + list(filter(None, budgets.split(","))):
            try:
                result = train([f"data.root={folder}", f"budget={budget or 'null'}", *shared])
            except SystemExit as failure:  # a budget may be too short for this machine
                print(failure, file=sys.stderr)
            else:
                print(row(Path(folder).name, budget, result), flush=True)


if __name__ == "__main__":
    main()

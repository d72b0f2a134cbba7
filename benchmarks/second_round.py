"""Measures `review`, `reject=` and retraining, with the real commands and default settings.

    python benchmarks/second_round.py review FOLDER [--seeds 0 1 2] [--flipped 0.1]
    python benchmarks/second_round.py reject FOLDER OTHER_DOMAIN [OTHER_DOMAIN ...]
    python benchmarks/second_round.py retrain FOLDER [FOLDER ...]

Each folder holds `train` and `val`, with class folders in them. Nothing in it is changed. With
cleanlab installed, `review` also scores `find_label_issues` on the same features. Onward's F1 is
that of the suspects that it calls likely.
"""

import argparse
import csv
import importlib.util
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

import onward

FLIPPED, CHANGED, REJECT, PHOTOS, MOST_HELD_OUT = 0.1, 0.05, 0.05, 2000, 5


def command(work: Path, *words: str, cache: str = "cache") -> float:
    """Its seconds."""
    start, environment = time.monotonic(), os.environ | {"ONWARD_CACHE": str(work / cache)}
    program = [sys.executable, "-m", "onward", *words]
    subprocess.run(program, cwd=work, env=environment, check=True, capture_output=True)
    return time.monotonic() - start


def images_in(*folders: Path) -> dict[Path, str]:
    return {file: file.parent.name for folder in folders for file in sorted(folder.glob("*/*"))}


def lay_out(root: Path, labels: dict[Path, str]) -> dict[Path, Path]:
    """Copies the files into class folders, and returns where each has gone."""
    shutil.rmtree(root, ignore_errors=True)
    places = {file: root / label / "-".join(file.parts[-4:]) for file, label in labels.items()}
    for file, place in places.items():
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, place)
    return places


def flipped(labels: dict[Path, str], share: float, draw: random.Random) -> dict[Path, str]:
    classes, chosen = sorted(set(labels.values())), draw.sample([*labels], int(share * len(labels)))
    return {file: draw.choice([c for c in classes if c != labels[file]]) for file in chosen}


def f1(found: set[Path], wrong: set[Path]) -> str:
    right = len(found & wrong)
    return f"F1 {2 * right / (len(found) + len(wrong)):.3f} ({right} of {len(found)} flagged)"


def review(
    work: Path, folders: list[Path], seeds: list[int], share: float = FLIPPED
) -> Iterator[str]:
    truth = images_in(folders[0] / "train", folders[0] / "val")
    for seed in seeds:
        flips = flipped(truth, share, random.Random(seed))
        places = lay_out(work / "photos", truth | flips)
        command(work, "train", "data.root=photos", f"run_dir=run{seed}")
        seconds = command(work, "review", f"ckpt_path=run{seed}", f"output=review{seed}")
        with (work / f"review{seed}" / "suspects.csv").open(encoding="utf-8") as table:
            verdicts = {Path(row["path"]): row["verdict"] for row in csv.DictReader(table)}
        found = {path for path, verdict in verdicts.items() if verdict == "likely"}
        doubtful = verdicts.keys() - found
        wrong = {places[file] for file in flips}
        yield f"seed {seed}, {len(wrong)} flipped: Onward {f1(found, wrong)} in {seconds:.0f} s"
        yield f"  doubtful: {len(doubtful & wrong)} more, of {len(doubtful)} flagged"
        if importlib.util.find_spec("cleanlab"):
            yield f"  cleanlab {f1(by_cleanlab(work / f'run{seed}', [*places.values()]), wrong)}"


def by_cleanlab(run: Path, files: list[Path]) -> set[Path]:
    """From the out-of-sample probabilities of a logistic regression."""
    from sklearn.linear_model import LogisticRegressionCV
    from sklearn.model_selection import cross_val_predict
    from sklearn.preprocessing import scale

    features = scale(onward.load(run).embed(files))
    classes = sorted({file.parent.name for file in files})
    labels = [classes.index(file.parent.name) for file in files]
    model = LogisticRegressionCV(Cs=[1e-4, 1e-3, 1e-2, 1e-1], cv=3, scoring="neg_log_loss")
    chances = cross_val_predict(model, features, labels, method="predict_proba")
    issues = importlib.import_module("cleanlab.filter").find_label_issues(labels, chances, n_jobs=1)
    return {file for file, is_issue in zip(files, issues, strict=True) if is_issue}


def reject(work: Path, folders: list[Path], seeds: list[int]) -> Iterator[str]:
    """Some classes are held out in turn. The threshold comes from `val`, or from part of `train`.

    Only in the second case are the familiar images, those of `val`, new to the threshold.
    """
    splits = {split: images_in(folders[0] / split) for split in ("train", "val")}
    every, classes = splits["train"] | splits["val"], sorted(set(splits["train"].values()))
    for used in (["train", "val"], ["train"]):
        for held in classes[:: -(-len(classes) // MOST_HELD_OUT)]:
            shutil.rmtree(work / "photos", ignore_errors=True)
            for split in used:
                kept = {file: label for file, label in splits[split].items() if label != held}
                lay_out(work / "photos" / split, kept)
            run = work / f"{'+'.join(used)} without {held}"
            command(work, "train", "data.root=photos", f"run_dir={run}")
            groups = {
                "familiar": [file for file, label in splits["val"].items() if label != held],
                "unseen class": [file for file, label in every.items() if label == held],
            } | {other.name: [*images_in(other / "val")] for other in folders[1:]}
            shares = (f"{name} {rejected(run, files):.2f}" for name, files in groups.items())
            yield f"{run.name}, rejected: {', '.join(shares)}"


def rejected(run: Path, files: list[Path]) -> float:
    answers = onward.load(run).predict(files[:: 1 + len(files) // 300], reject=REJECT)
    return fmean(not answer.known for answer in answers)


def retrain(work: Path, folders: list[Path], seeds: list[int]) -> Iterator[str]:
    """After adding some images and relabelling as many."""
    every = images_in(*(folder / split for folder in folders for split in ("train", "val")))
    draw, more = random.Random(seeds[0]), int(CHANGED * PHOTOS)
    files = draw.sample([*every], PHOTOS + more)
    before = {file: every[file] for file in files[:PHOTOS]}
    lay_out(work / "photos", before)
    words = ("train", "data.root=photos")
    yield f"first run: {command(work, *words, 'run_dir=first'):.0f} s"
    added = {file: every[file] for file in files[PHOTOS:]}
    lay_out(work / "photos", before | flipped(before, CHANGED, draw) | added)
    yield f"second run: {command(work, *words, 'run_dir=second'):.0f} s"
    yield f"from weights: {command(work, *words, 'run_dir=third', 'model.weights=second'):.0f} s"
    yield f"with a cold cache: {command(work, *words, 'run_dir=cold', cache='cold cache'):.0f} s"
    warm, cold = (
        torch.load(work / run / "checkpoints" / "last.ckpt")["state_dict"]
        for run in ("second", "cold")
    )
    yield f"the same bits: {all(value.equal(cold[name]) for name, value in warm.items())}"


def main() -> None:
    measures: dict[str, Callable[..., Iterator[str]]] = {
        "review": review,
        "reject": reject,
        "retrain": retrain,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--flipped", type=float, default=FLIPPED, help="the share, for review")
    options = parser.parse_args()
    measures["review"] = partial(review, share=options.flipped)
    folders = [folder.resolve() for folder in options.folders]
    with tempfile.TemporaryDirectory() as work:
        for line in measures[options.measure](Path(work).resolve(), folders, options.seeds):
            print(line, flush=True)


if __name__ == "__main__":
    main()

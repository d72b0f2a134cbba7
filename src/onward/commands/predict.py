"""`onward predict`: name the pictures in a file or a folder."""

import logging
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import torch

from onward.commands.config.compose import compose
from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.commands.config.validation import auto, check, text, whole
from onward.engine.console import track
from onward.engine.errors import UserError, missing_path
from onward.engine.files import replacing
from onward.engine.hardware.cores import available_cores
from onward.engine.hardware.devices import choose_accelerator, device_count
from onward.engine.hardware.world import World
from onward.inference.loading import load_classifier
from onward.inference.predict import classify_together, write_table
from onward.tasks.images.data.folders import walk_files

log = logging.getLogger(__name__)

RULES = {
    "ckpt_path": text,
    "top_k": whole(1),
    "data.batch_size": whole(1),
    "trainer.devices": whole(1) | auto,
}


def run(request: Request) -> None:
    settings = compose(request)
    check(settings, RULES)
    _check_paths(settings)
    accelerator = settings["trainer.accelerator"] = choose_accelerator(
        settings["trainer.accelerator"]
    )
    size = settings.resolve("trainer.devices", device_count(accelerator))
    if accelerator != "cpu" and size > device_count(accelerator):
        raise UserError(
            f"trainer.devices={size}, but {accelerator} has {device_count(accelerator)}.",
            "Use trainer.devices=auto.",
        )
    if size == 1 and not World.from_launcher():
        return _predict(World(), settings)
    from onward.engine.hardware.launch import run_together  # it takes seconds to import Lightning

    return run_together(_predict, settings, size)


def _predict(team: World, settings: Settings) -> None:
    torch.set_num_threads(
        max(1, min(torch.get_num_threads(), available_cores() // team.local_size))
    )
    device = settings["trainer.accelerator"]
    if device == "cuda":
        device = f"cuda:{team.local_rank}"
    classifier = load_classifier(settings["ckpt_path"], settings["run_dir"], device)
    top_k = min(settings["top_k"], len(classifier.classes))
    if top_k < settings["top_k"]:
        log.warning("top_k is %d, as there are no more classes.", top_k)
    output = Path(settings["output"]).resolve() if settings["output"] else None
    files = _files(Path(settings["input"]), output)
    outcomes = classify_together(classifier, files, team, settings["data.batch_size"], top_k)
    if not team.is_rank_zero:
        deque(outcomes, maxlen=0)
        return
    with _writing(output) as stream:
        # Printed rows may be on their way to another program, so nothing else is printed then.
        tally = write_table(track(outcomes, "Pictures") if output else outcomes, top_k, stream)
    if output:
        log.info("Named %d pictures on %s: %s", tally.named, device, settings["output"])
    if tally.unreadable:
        log.warning("%d of the files cannot be read; the error column says why.", tally.unreadable)


def _check_paths(settings: Settings) -> None:
    if settings["input"] is None:
        raise UserError("There is nothing to predict.", "Add input=PICTURE or input=FOLDER.")
    source = Path(settings["input"])
    if not source.exists():
        raise missing_path("input", source)
    if next(_files(source, None), None) is None:
        raise UserError(f"input={source} holds no files.", "Name a folder with pictures.")
    output = Path(settings["output"] or "")
    if settings["output"] and output.exists():
        inputs = (source.resolve(), Path(settings["ckpt_path"]).resolve())
        if not output.is_file() or output.resolve() in inputs:
            raise UserError(
                f"output={output} is {'an input' if output.is_file() else 'not a file'}.",
                "Name a CSV file, such as output=labels.csv, or leave it out to print the rows.",
            )


def _files(source: Path, output: Path | None) -> Iterator[str]:
    for path in walk_files(source) if source.is_dir() else [source]:
        if not (output and path.name == output.name and path.resolve() == output):
            yield str(path)


@contextmanager
def _writing(output: Path | None) -> Iterator[TextIO]:
    if output is None:
        yield sys.stdout
        return
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as partial, partial.open("w", encoding="utf-8", newline="") as file:
            yield file
    except OSError as error:
        raise UserError(
            f"Cannot write {output}: {error.strerror}.",
            "Choose an output in a folder that you can write to and that has free space.",
        ) from error

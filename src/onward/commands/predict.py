"""`onward predict`: name each file in a folder, or run a module's own `predict_step`."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TextIO

from pydantic import Field, PositiveInt

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import AUTO, Auto, Section
from onward.config.settings import CheckpointOptions, Recall
from onward.engine.console import aside, printing, track
from onward.engine.errors import UserError, missing_path
from onward.engine.hardware.cores import threads_from_environment
from onward.engine.hardware.world import World
from onward.engine.outputs import check_folder, check_output, paths_in, writing_output
from onward.engine.walk import walk_files
from onward.inference.answers import Value
from onward.inference.image_outputs import with_copies, with_overlays
from onward.inference.manifests import Export, files_of, manifest_of, name_of
from onward.inference.predictor import Predictor, classify_together, write_table
from onward.inference.without_torch import find_onnx, has_stand_in, onnx_predictor

if TYPE_CHECKING:  # an ONNX export answers in less time than torch takes to import
    from onward.engine.checkpoint.format import Checkpoint

log = logging.getLogger(__name__)
FOR_FILES = {
    "input": None,
    "top_k": 1,
    "reject": None,
    "recall": None,
    "explain": None,
    "sort": None,
}


class Batches(Section):
    batch_size: PositiveInt


class Devices(Section):
    accelerator: str
    devices: PositiveInt | Auto


class PredictOptions(CheckpointOptions):
    ckpt_path: str
    input: str | None
    top_k: PositiveInt
    reject: Annotated[float, Field(gt=0, lt=1)] | None = None
    recall: Recall = None
    explain: str | None = None
    sort: str | None = None
    threads: PositiveInt | Auto = AUTO
    data: Batches
    trainer: Devices


def run(request: Request) -> None:
    ours, rest = request.split(["ckpt_path", "run_dir", "output", *FOR_FILES])
    options = compose_options(PredictOptions, ours)
    if (export := find_onnx(Path(options.ckpt_path), "auto")) and _without_torch(export, request):
        return None
    from onward.engine.hardware import devices
    from onward.inference.loading import open_model, reads_files

    saved = open_model(options.ckpt_path, options.run_dir)
    if not reads_files(saved, request.trusted):
        return _predict_own_data(saved, options, replace(rest, verb="train"))
    options = compose_options(PredictOptions, request)
    _check_paths(options, saved)
    del saved  # each rank opens it for itself
    accelerator = devices.choose_accelerator(options.trainer.accelerator)
    size = options.trainer.devices
    size = devices.device_count(accelerator) if size == AUTO else size
    devices.require_devices(accelerator, size)
    job = options, accelerator, request
    if size == 1 and not World.from_launcher():
        return _with_torch(World(), job)
    from onward.engine.hardware.launch import run_together  # it takes seconds to import Lightning

    return run_together(_with_torch, job, size)


def _without_torch(export: Export, request: Request) -> bool:
    """False where torch is needed: for several processes, another device, or the user's code."""
    if World.from_launcher() or not has_stand_in(export):
        return False
    options = compose_options(PredictOptions, request)
    device, threads = options.trainer.accelerator, options.threads
    if options.trainer.devices != 1 or device not in (AUTO, "cpu"):
        return False
    _check_paths(options, export)
    threads = threads if isinstance(threads, int) else threads_from_environment()
    predictor = onnx_predictor(export, device, threads)
    device = "cuda" if predictor.forward.is_on_gpu else "cpu"
    _name_files(World(), options, predictor, name_of(export), device)
    return True


def _with_torch(world: World, job: tuple[PredictOptions, str, Request]) -> None:
    from onward.engine.hardware.devices import rank_device
    from onward.inference.loading import as_predictor, open_model, unmasked, use_threads

    options, accelerator, request = job
    use_threads(options.threads, world.local_size)
    device = str(rank_device(accelerator, world.local_rank))
    saved = unmasked(open_model(options.ckpt_path, options.run_dir), request)
    predictor, name = as_predictor(saved, device, request.trusted), name_of(saved)
    del saved  # with its optimizer's state
    _name_files(world, options, predictor, name, device)


def _predict_own_data(saved: "Export | Checkpoint", options: PredictOptions, rest: Request) -> None:
    from onward.config.checking import scoring_settings
    from onward.inference.predict_step import predict  # both import Lightning
    from onward.inference.prediction_files import write_csv, writer_for

    if isinstance(saved, tuple):
        raise UserError(
            f"{saved[0]} is an export, and predict_step needs the run's data module too.",
            "Give the run or its checkpoint as ckpt_path. In Python, onward.load opens the export.",
        )
    if unread := [key for key, unset in FOR_FILES.items() if getattr(options, key) != unset]:
        raise UserError(
            f"Nothing reads {unread[0]}=: this run is not a "
            "classifier of files, and predicts what its predict_dataloader gives.",
            "Leave it out. To choose the samples, type the data.* setting that the loader reads.",
        )
    config, path = scoring_settings(saved, rest), saved.path
    inputs = [str(path), *paths_in(saved.settings), *paths_in(config.to_dict())]
    output = check_output(options.output, inputs, "predictions.csv") if options.output else None
    write = writer_for(options.output or "rows.csv")
    if (loaders := predict(config, path)) is None:
        return
    if not loaders and output:
        raise UserError("predict_step returns None.", "Return predictions, or leave output= out.")
    if not loaders:
        log.warning("predict_step ran and returned None, so there are no rows.")
    elif output is None:
        aside(f"Model: {name_of(saved)}")
        with printing() as stream:
            write_csv(loaders, stream, escape=True)
    else:
        with writing_output(output) as temporary:
            write(loaders, temporary)
        count = sum(loader.count for loader in loaders)
        log.info("Predicted %d samples with %s: %s", count, path, options.output)


def _name_files(
    world: World, options: PredictOptions, predictor: Predictor, name: str, device: str
) -> None:
    if options.sort and predictor.answer is Value:
        raise UserError("sort= needs labels, and this model gives a number.", "Leave it out.")
    top_k = min(options.top_k, len(predictor.classes))
    if top_k < options.top_k:
        log.warning("top_k is %d, as there are no more classes.", top_k)
    predictor = predictor.with_recall(options.recall)
    if options.reject:
        predictor = predictor.rejecting(options.reject)
    output = Path(options.output).resolve() if options.output else None
    files = _files(Path(str(options.input)), output)
    outcomes = classify_together(predictor, files, world, options.data.batch_size, top_k)
    if not world.is_rank_zero:
        deque(outcomes, maxlen=0)
        return
    aside("\n".join([f"Model: {name}", *predictor.operating_point()]))
    if options.sort:
        outcomes = with_copies(outcomes, Path(options.sort))
    if options.explain:
        folders = Path(str(options.input)), Path(options.explain)
        outcomes = with_overlays(outcomes, predictor, *folders)
    with _opened(output) as stream:
        # Printed rows may be on their way to another program, so nothing else is printed then.
        shown = track(outcomes, "Predicting", unit="files") if output else outcomes
        tally = write_table(
            shown, top_k, stream, not output, predictor.answer, bool(options.reject)
        )
    if output:
        log.info("Predicted %d files on %s: %s", tally.named, device, options.output)
    if output and options.reject:
        log.info("%d of them are unlike the training data: known is false.", tally.rejected)
    if output and options.explain:
        log.info("Heat maps: %s", options.explain)
    if options.sort:
        aside(f"Copied {tally.named} files into {options.sort}, by label.")
    if tally.unreadable:
        log.warning("%d of the files cannot be read; the error column says why.", tally.unreadable)


def _check_paths(options: PredictOptions, saved: "Export | Checkpoint") -> None:
    if options.input is None:
        raise UserError("There is nothing to predict.", "Add input=FILE or input=FOLDER.")
    source = Path(options.input)
    if not source.exists():
        raise missing_path("input", source)
    if next(_files(source, None), None) is None:
        raise UserError(f"input={source} holds no files.", "Name another folder.")
    if options.output:
        check_output(options.output, _inputs(options, saved), "predictions.csv")
    for key, folder in {"explain": options.explain, "sort": options.sort}.items():
        if folder:
            check_folder(folder, _inputs(options, saved), key)
    if (
        options.sort
        and source.is_dir()
        and source.resolve().is_relative_to(Path(options.sort).resolve())
    ):
        raise UserError(f"sort={options.sort} holds the input.", "Give sort= a folder of its own.")


def _inputs(options: PredictOptions, saved: "Export | Checkpoint") -> Iterator[str | Path | None]:
    yield from (options.input, options.ckpt_path)
    if not isinstance(saved, tuple):
        yield from paths_in(saved.settings)
    else:
        yield from (*files_of(saved[0]), manifest_of(saved[0]))


def _files(source: Path, output: Path | None) -> Iterator[str]:
    for path in walk_files(source) if source.is_dir() else [source]:
        if not (output and path.name == output.name and path.resolve() == output):
            yield str(path)


@contextmanager
def _opened(output: Path | None) -> Iterator[TextIO]:
    with ExitStack() as held:
        if output is None:
            yield held.enter_context(printing())
        else:
            temporary = held.enter_context(writing_output(output))
            yield held.enter_context(temporary.open("w", encoding="utf-8", newline=""))

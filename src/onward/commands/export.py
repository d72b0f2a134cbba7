"""`onward export`: write a checkpoint's model for inference elsewhere."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Literal

from pydantic import PositiveInt

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.schema import AUTO, Auto
from onward.config.settings import CheckpointOptions, Recall
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError, require_choice
from onward.engine.files import writing
from onward.engine.outputs import check_output, paths_in
from onward.inference.export_checks import ExportData, ExportScores
from onward.inference.exporting import SCRIPT_NAME, export
from onward.inference.formats import FORMATS
from onward.inference.loading import is_own_module, unmasked, use_threads
from onward.inference.manifests import files_of, manifest_of

log = logging.getLogger(__name__)


class ExportOptions(CheckpointOptions):
    format: str | None
    quantize: Literal["int8", "fp16"] | None = None
    recall: Recall = None
    score: bool | Auto = AUTO
    threads: PositiveInt | Auto = AUTO


def run(request: Request) -> None:
    data, ours = request.split(["data"])
    options = compose_options(ExportOptions, ours)
    use_threads(options.threads)
    checkpoint = open_checkpoint(options.ckpt_path or "best", options.run_dir)
    format, is_own = _format(options, checkpoint), is_own_module(checkpoint)
    folder = Path(options.output or f"exports/{'-'.join(filter(None, (format, options.quantize)))}")
    is_program = bool(FORMATS[format].read_program)
    is_worth_scoring = bool(is_program or data.paths) and not is_own
    score = is_worth_scoring if options.score == AUTO else options.score is True
    vouching = ours.with_classes_only("train").overrides
    data = replace(data, verb="train", overrides=(*vouching, *data.overrides))
    with writing(folder):
        _check_files(folder / FORMATS[format].file_name, checkpoint)
        real = ExportData(checkpoint, data)
        scores = ExportScores(real, options.quantize, score)
        saved = unmasked(checkpoint, request)
        model, difference = export(
            saved, format, folder, request.trusted, real, scores.finish, options.recall
        )
    log.info("Exported %s (step %d) to", checkpoint.path, checkpoint.step)
    for file in files_of(model):
        log.info("  %s (%.1f MB)", file, file.stat().st_size / 1e6)
    log.info("  %s", manifest_of(model))
    if format == "onnx":
        log.info("  %s, which runs it without Onward or torch", folder / SCRIPT_NAME)
    if not options.quantize:
        result = f"Reloaded, its outputs differ from the checkpoint's by at most {difference:.2g}"
        log.info("%s%s", result, f" {real.coverage()}" if is_program else ".")
    scores.report()
    command = request.command("predict", f"ckpt_path={model}", "input=FILES")
    log.info("Try it: %s", f"onward.load({str(model)!r})" if is_own else command)


def _format(options: ExportOptions, checkpoint: Checkpoint) -> str:
    format = options.format or ("onnx" if options.quantize else "safetensors")
    require_choice("format", format, FORMATS)
    if options.quantize and format != "onnx":
        raise UserError(f"quantize= makes an ONNX file, and format={format}.", "Use format=onnx.")
    if (options.quantize or options.score is True or options.recall) and is_own_module(checkpoint):
        raise UserError(
            "recall=, quantize= and score= need a task that can score an export, such as "
            "ImageClassifier's.",
            "Leave them out. onnxruntime.quantization takes the file that format=onnx writes.",
        )
    return format


def _check_files(model: Path, checkpoint: Checkpoint) -> None:
    """The run may have begun from an export, or from another library's folder of weights."""
    inputs = [checkpoint.path, *map(Path, paths_in(checkpoint.settings.get("model", {})))]
    for file in (model, manifest_of(model)):
        check_output(str(file), inputs, "output=exports/new")

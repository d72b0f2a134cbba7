"""`onward export`: write a checkpoint's model for inference elsewhere."""

import logging
from pathlib import Path

from onward.config.compose import compose_options
from onward.config.request import Request
from onward.config.settings import CheckpointOptions
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import require_choice
from onward.engine.files import writing
from onward.engine.outputs import check_output, paths_in
from onward.inference.exports import export, is_own_module
from onward.inference.formats import FORMATS, manifest_of
from onward.launch.exporting import export_module

log = logging.getLogger(__name__)


class ExportOptions(CheckpointOptions):
    format: str


def run(request: Request) -> None:
    options = compose_options(ExportOptions, request)
    require_choice("format", options.format, FORMATS)
    checkpoint = open_checkpoint(options.ckpt_path or "best", options.run_dir)
    folder = Path(options.output or f"exports/{options.format}")
    is_own = is_own_module(checkpoint)
    with writing(folder):
        _check_files(folder / FORMATS[options.format].file_name, checkpoint)
        write = export_module if is_own else export
        model, difference = write(checkpoint, options.format, folder, request.trusted)
    log.info("Exported %s (step %d) to", checkpoint.path, checkpoint.step)
    log.info("  %s (%.1f MB)\n  %s", model, model.stat().st_size / 1e6, manifest_of(model))
    compared = "values" if is_own else "logits"
    log.info("Reloaded, its %s differ from the checkpoint's by at most %.2g.", compared, difference)
    command = request.command("predict", f"ckpt_path={model}", "input=FILES")
    log.info("Try it: %s", f"onward.load({str(model)!r})" if is_own else command)


def _check_files(model: Path, checkpoint: Checkpoint) -> None:
    """The run may have begun from an export, or from another library's folder of weights."""
    inputs = [checkpoint.path, *map(Path, paths_in(checkpoint.settings.get("model", {})))]
    for file in (model, manifest_of(model)):
        check_output(str(file), inputs, "output=exports/new")

"""`onward export`: write a checkpoint's model for inference elsewhere."""

import logging
import shlex
from pathlib import Path

from onward.commands.config.compose import compose
from onward.commands.config.request import Request
from onward.commands.config.validation import check, one_of, text
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError
from onward.inference.export import export
from onward.inference.formats import FORMATS
from onward.inference.manifest import manifest_of

log = logging.getLogger(__name__)

RULES = {"ckpt_path": text, "format": one_of(*FORMATS)}


def run(request: Request) -> None:
    settings = compose(request)
    check(settings, RULES)
    checkpoint = open_checkpoint(settings["ckpt_path"], settings["run_dir"])
    folder = Path(settings["output"] or f"exports/{settings['format']}")
    try:
        model, difference = export(checkpoint, settings["format"], folder)
    except OSError as error:
        raise UserError(
            f"Cannot write to the folder {folder}: {error.strerror}.",
            "Set output to a folder that you can write to and that has free space.",
        ) from error
    log.info("Exported %s (step %d) to", checkpoint.path, checkpoint.step)
    log.info("  %s (%.1f MB)\n  %s", model, model.stat().st_size / 1e6, manifest_of(model))
    log.info("Reloaded, its logits differ from the checkpoint's by at most %.2g.", difference)
    log.info("Try it: onward predict %s input=PICTURES", shlex.quote(f"ckpt_path={model}"))

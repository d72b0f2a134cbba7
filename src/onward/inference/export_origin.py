"""What `eval` scores an export on: the data of the run that it came from, or a named folder."""

import logging
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from onward.config.checking import checked, scoring_settings, task_class
from onward.config.compose import compose
from onward.config.hardware import resolve_hardware
from onward.config.request import Request
from onward.config.settings import Settings
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.checkpoint.renaming import uncompiled
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.errors import UserError
from onward.engine.run import RUNS, Run
from onward.inference.formats import FORMATS
from onward.inference.manifests import Export, ModuleManifest
from onward.task import Context, Task

log = logging.getLogger(__name__)
NAME_THE_RUN = "Name the run that it came from with run_dir=FOLDER"


def find_origin(export: Export, run_dir: str | None) -> Checkpoint | None:
    """The newest checkpoint of the export's run, which knows its data and its split."""
    model, manifest = export
    wanted = manifest.source.get("id")
    if run_dir:
        checkpoint = open_checkpoint("last", run_dir)
        is_same = checkpoint.task.get("classes") == _description(export).get("classes")
        if not is_same or wanted not in (None, checkpoint.settings.get("id")):
            raise UserError(f"{model} did not come from {run_dir}.", f"{NAME_THE_RUN}.")
        return checkpoint
    if not wanted:
        return None
    files = chain(RUNS.rglob("config.yaml"), Path().glob("*/config.yaml"))
    runs = map(Run, chain(model.absolute().parents, (file.parent for file in files)))
    run = next((run for run in runs if run.saved_id() == wanted), None)
    return open_checkpoint("last", str(run.folder)) if run else None


def task_for(export: Export, origin: Checkpoint | None, request: Request) -> Task[Any]:
    """One that has read nothing yet."""
    config: Settings
    if origin:
        config = scoring_settings(origin, request)
    elif request.paths or any(word.startswith("data.dataset=") for word in request.overrides):
        config = resolve_hardware(checked(compose(request), request))
        if "history" not in export[1].source:
            log.warning(
                "The export's run is not here, so images that it trained on are not noticed. %s.",
                NAME_THE_RUN,
            )
    else:
        raise UserError(
            f"{export[0]} is an export, which holds no data, and its run is not here.",
            f"{NAME_THE_RUN}, or the data with data.root=FOLDER.",
        )
    checkpoint_metadata = (origin.task if origin else export[1].source) | _description(export)
    folder = origin.run_folder if origin else None
    context = Context(training=False, origin=folder, checkpoint_metadata=checkpoint_metadata)
    return task_class(config.to_tree())(config, context)


def with_exported_weights(export: Export, origin: Checkpoint | None) -> Checkpoint:
    """For a module of the user's, which only its own `validation_step` can score."""
    model, manifest = export
    if not (read := FORMATS[manifest.format].read_tensors):
        raise UserError(
            f"{model} holds only `forward`, and scoring needs your validation_step.",
            "Score its checkpoint, with which the export was compared when it was written.",
        )
    if origin is None:
        raise UserError(f"{model} is scored on the data of its run.", f"{NAME_THE_RUN}.")
    names = {uncompiled(key): key for key in origin.contents["state_dict"]}
    weights = {names.get(key, key): value for key, value in read(model).items()}
    contents = origin.contents | {"state_dict": weights, "global_step": manifest.source["step"]}
    return replace(origin, contents=contents)


def _description(export: Export) -> dict[str, Any]:
    manifest = export[1]
    if isinstance(manifest, ModuleManifest):
        return manifest.task
    return {key: getattr(manifest, key) for key in ("classes", "preprocessing", "objective")}

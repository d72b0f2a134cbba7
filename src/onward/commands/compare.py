"""`onward compare A B`: two models on the images that neither has trained on."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from onward.building import bare_task
from onward.config.checking import scoring_settings
from onward.config.compose import split_options
from onward.config.hardware import claim_device
from onward.config.request import NAMED_CLASS, Request
from onward.config.schema import Section
from onward.engine.checkpoint.format import Checkpoint
from onward.engine.errors import UserError, missing_path
from onward.engine.hardware.world import World
from onward.engine.outputs import check_output, paths_in, write_output
from onward.engine.report.page import write_findings
from onward.engine.run import Run
from onward.inference.export_origin import find_origin, task_for
from onward.inference.loading import as_predictor, open_model, reads_files, unmasked
from onward.inference.manifests import Export
from onward.task import Rival, Task

log = logging.getLogger(__name__)
EXAMPLES = {"output": "change.json", "report": "change.html"}
Saved = Export | Checkpoint


class CompareOptions(Section):
    a: str | None
    b: str | None
    run_dir: str | None
    output: str | None
    report: str | None


def run(request: Request) -> None:
    options, rest = split_options(CompareOptions, request)
    if not (options.a and options.b):
        raise UserError("compare needs two models.", "Write: onward compare runs/old runs/new")
    names = {"A": options.a, "B": options.b}
    models = [_opened(key, name, request) for key, name in names.items()]
    origins = [_origin(one, options.run_dir) for one in models]
    is_first = origins[0] and not origins[1]
    task = _task(models[0 if is_first else 1], origins[0 if is_first else 1], rest)
    settings = task.config.to_dict()
    inputs = [*names.values(), *paths_in(settings)]
    files = {
        key: check_output(name, inputs, example, key)
        for key, example in EXAMPLES.items()
        if (name := getattr(options, key))
    }
    if len(set(files.values())) < len(files):
        raise UserError("output= and report= name one file.", "Give each its own.")
    claim_device(task.config.on_one_device(), World())
    rivals = []
    for name, saved, origin in zip(names.values(), models, origins, strict=True):
        is_onnx = not isinstance(saved, Checkpoint) and saved[1].format == "onnx"
        device = "cpu" if is_onnx else task.config.trainer.accelerator
        predictor = as_predictor(unmasked(saved, request), device, request.trusted)
        rivals.append(Rival(name, predictor, origin.path if origin else Path(name)))
    findings = task.compare(*rivals)
    log.info("%s", findings.summary)
    if "output" in files:
        write_output(files["output"], findings.facts)
    if "report" in files:
        write_findings(files["report"], "report", settings, **findings.page)
        log.info("Report: %s", options.report)


def _opened(key: str, name: str, request: Request) -> Saved:
    if name not in ("best", "last") and not Path(name).exists():
        raise missing_path(key, Path(name))
    if not reads_files(saved := open_model(name), request.trusted):
        raise UserError(
            f"{name} is not a classifier of files, so its answers cannot be paired with another's.",
            "`onward runs` sets the scores of any runs side by side.",
        )
    return saved


def _origin(saved: Saved, run_dir: str | None) -> Checkpoint | None:
    """`run_dir` may be the run of either export."""
    if isinstance(saved, Checkpoint):
        return saved
    is_its_run = run_dir and Run(Path(run_dir)).saved_id() == saved[1].source.get("id")
    return find_origin(saved, run_dir if is_its_run else None)


def _task(saved: Saved, origin: Checkpoint | None, request: Request) -> Task[Any]:
    """The one that reads the data. A typed class that is the other model's is left out."""
    own = str(origin.settings if origin else "")
    words = (w for w in request.overrides if all(name in own for name in NAMED_CLASS.findall(w)))
    request = replace(request, overrides=tuple(words))
    if isinstance(saved, Checkpoint):
        return bare_task(scoring_settings(saved, request), saved)
    return task_for(saved, origin, request)

"""Getting the report's picture sections from a run, with the least work that will do."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from onward.commands.config.request import Request
from onward.commands.config.settings import Settings
from onward.commands.wiring.parts import Parts
from onward.commands.wiring.restoring import scoring_context, settings_for_scoring
from onward.commands.wiring.task import build_parts
from onward.engine.checkpoint.store import open_checkpoint
from onward.engine.run import Run
from onward.tasks.images.data.datamodule import ImageData
from onward.tasks.images.report.predictions import Predictions, ValidationPredictions, score
from onward.tasks.images.report.sections import TEMPLATE, picture_sections


def sections_for(run: Run, parts: Parts | None, request: Request) -> dict[str, Any]:
    """Arguments for `write_page`; none if the run is not about pictures."""
    if parts is None or _is_sharded(parts):
        parts, settings, step = _rebuilt(run, request)
    else:
        settings, step = Settings(run.read_settings() or {}), run.summary["best_step"]
    if not isinstance(parts.data, ImageData):
        return {}
    device = torch.device(settings["trainer.accelerator"])
    answers = _remembered(parts, step) or score(parts.model, parts.data, device)
    sections = picture_sections(answers, parts.data.classes, parts.data.picture_sets)
    cached_views = settings.get("finetune.cache") is True and settings["finetune.views"]
    return sections | {"template": TEMPLATE, "step": step, "cached_views": cached_views}


def _remembered(parts: Parts, step: int) -> Predictions | None:
    kept = (c.by_step.get(step) for c in parts.callbacks if isinstance(c, ValidationPredictions))
    return next(kept, None)


def _is_sharded(parts: Parts) -> bool:
    """Such a model runs only if every rank takes part."""
    return any(isinstance(parameter, DTensor) for parameter in parts.model.parameters())


def _rebuilt(run: Run, request: Request) -> tuple[Parts, Settings, int]:
    checkpoint = open_checkpoint("best", str(run.folder))
    settings = settings_for_scoring(checkpoint, Request("eval", config_dirs=request.config_dirs))
    parts = build_parts(settings, scoring_context(settings, checkpoint))
    parts.model.load_state_dict(checkpoint.contents["state_dict"])
    return parts, settings, checkpoint.step

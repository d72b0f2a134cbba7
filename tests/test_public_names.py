"""The names that the docs have offered to users' code stay at their paths."""

import pkgutil

import pytest

NAMES = {
    "onward": "Trainer main instantiate Settings train load OnwardError UserError",
    "onward.cli": "main",
    "onward.engine.errors": "OnwardError UserError",
    "onward.task": "Task PlainTask Context Findings Recorder Holdout",
    "onward.config.settings": "Settings.resolve DataSettings ModelSettings",
    "onward.config.schema": "Section.updated Section.to_dict Auto PATH HARMLESS FIXED PER_MACHINE "
    "SOURCE Decides",
    "onward.inference.predictor": "Predictor Prediction",
    "onward.engine.recipe.schedule": "Schedule Cosine OneCycle Step Plateau",
    "onward.engine.recipe.ema": "WeightEma",
    "onward.engine.recipe.early_stopping": "EarlyStopping",
    "onward.engine.loggers.tracker": "Tracker",
    "onward.tasks.images.task": "ImageTask PictureTask",
    "onward.tasks.images.model.classifier": "ImageClassifier",
    "onward.tasks.images.model.building": "network_for preprocessing_of",
    "onward.tasks.images.model.freezing": "FreezeSchedule.of Caching",
    "onward.tasks.images.data.datamodule": "ImageData",
}


@pytest.mark.parametrize("module", NAMES)
def test_the_names_can_be_imported(module):
    for name in NAMES[module].split():
        pkgutil.resolve_name(f"{module}:{name}")

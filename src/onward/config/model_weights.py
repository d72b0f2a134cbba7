"""Whose `model.weights` is: the model's, if it has such an argument, and otherwise Onward's."""

from typing import Any

from onward.config.build import keywords_of, locate, parameters_of
from onward.config.settings import ModelSettings


def model_node(model: ModelSettings) -> dict[str, Any]:
    """What the model is built from."""
    node = model.to_dict()
    if starting_file(model) or (model.weights is None and not _takes_weights(model)):
        node.pop("weights", None)
    return node


def starting_file(model: ModelSettings) -> str | None:
    """The file that Onward loads into a new run's model."""
    return model.weights if isinstance(model.weights, str) and not _takes_weights(model) else None


def _takes_weights(model: ModelSettings) -> bool:
    target = locate(model.target, "model._target_")
    return "weights" in (keywords_of if isinstance(target, type) else parameters_of)(target)

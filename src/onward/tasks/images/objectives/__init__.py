"""One Objective for each `data.problem`."""

from typing import Any

from onward.tasks.images.objectives.classification import Classification
from onward.tasks.images.objectives.multiclass import Multiclass
from onward.tasks.images.objectives.multilabel import Multilabel
from onward.tasks.images.objectives.objective import Objective
from onward.tasks.images.objectives.regression import Regression

__all__ = [
    "OBJECTIVES",
    "Classification",
    "Multiclass",
    "Multilabel",
    "Objective",
    "Regression",
    "stored_objective",
]

OBJECTIVES: dict[str, type[Objective]] = {
    kind.problem: kind for kind in (Multiclass, Multilabel, Regression)
}


def stored_objective(description: dict[str, Any]) -> Objective:
    """That of a checkpoint or an export. One that names none is multiclass."""
    values = dict(description.get("objective") or {"problem": Multiclass.problem})
    return OBJECTIVES[values.pop("problem")](description["classes"], **values)

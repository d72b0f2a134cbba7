"""Metrics of a whole epoch, which neither the batch size nor the number of ranks can change."""

from collections.abc import Callable

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat


class Scores(Metric):
    """Loss, accuracy, balanced accuracy, macro F1, top-k, and each class's precision and recall.

    One metric instead of six: it shares their counts, and updates with no host sync.
    """

    full_state_update = False
    loss: Tensor
    in_top_k: Tensor
    actual: Tensor
    predicted: Tensor
    correct: Tensor

    def __init__(
        self, classes: list[str], top_k: int | None = None, per_class: bool = True
    ) -> None:
        super().__init__()
        self.classes, self.per_class = classes, per_class
        self.top_k = top_k if top_k and 1 < top_k < len(classes) else None
        self.add_state("loss", torch.zeros(()), "sum")
        self.add_state("in_top_k", torch.zeros((), dtype=torch.long), "sum")
        for name in ("actual", "predicted", "correct"):
            self.add_state(name, torch.zeros(len(classes), dtype=torch.long), "sum")

    def update(self, logits: Tensor, labels: Tensor, losses: Tensor) -> None:
        self.loss += losses.detach().sum(dtype=self.loss.dtype)
        self.count(logits, logits.argmax(1), labels)

    def count(self, logits: Tensor, predicted: Tensor, labels: Tensor) -> None:
        self.actual.index_add_(0, labels, torch.ones_like(labels))
        self.predicted.index_add_(0, predicted, torch.ones_like(labels))
        self.correct.index_add_(0, labels, (predicted == labels).long())
        if self.top_k:
            self.in_top_k += (logits.topk(self.top_k).indices == labels[:, None]).sum()

    def compute(self) -> dict[str, Tensor]:
        return {"loss": self.loss / self.actual.sum()} | self.from_counts()

    def from_counts(self) -> dict[str, Tensor]:
        """Means are over the classes that occur, as scikit-learn takes them."""
        count = self.actual.sum()
        precision = self.correct / self.predicted.clamp(min=1)
        recall = self.correct / self.actual.clamp(min=1)
        occurrences = self.actual + self.predicted
        scores = {
            "acc": self.correct.sum() / count,
            "balanced_acc": recall[self.actual > 0].mean(),
            "f1": (2 * self.correct / occurrences)[occurrences > 0].mean(),
        }
        if self.top_k:
            scores[f"top{self.top_k}_acc"] = self.in_top_k / count
        for kind, values in (
            (("precision", precision), ("recall", recall)) if self.per_class else ()
        ):
            scores |= {f"{kind}/{name}": v for name, v in zip(self.classes, values, strict=True)}
        return scores


class MeanLoss(Metric):
    full_state_update = False
    loss: Tensor
    count: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("loss", torch.zeros(()), "sum")
        self.add_state("count", torch.zeros((), dtype=torch.long), "sum")

    def update(self, outputs: Tensor, targets: Tensor, losses: Tensor) -> None:
        self.loss += losses.detach().sum(dtype=self.loss.dtype)
        self.count += len(losses)

    def compute(self) -> dict[str, Tensor]:
        return {"loss": self.loss / self.count}


class GatheredScores(MeanLoss):
    """Keeps every output, for scores such as AUROC that no running count can give."""

    outputs: list[Tensor]
    targets: list[Tensor]

    def __init__(
        self,
        scores: Callable[[Tensor, Tensor], dict[str, Tensor]],
        width: int,
        has_class_numbers: bool = False,
    ) -> None:
        super().__init__()
        self.scores, self.width, self.has_class_numbers = scores, width, has_class_numbers
        self.add_state("outputs", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, outputs: Tensor, targets: Tensor, losses: Tensor) -> None:
        super().update(outputs, targets, losses)
        # Flat, as a rank that got no image sends an empty vector.
        self.outputs.append(outputs.detach().float().flatten())
        self.targets.append(targets.float().flatten())

    def gathered(self) -> tuple[Tensor, Tensor]:
        """The outputs and the targets, on the CPU. Inside `sync_context`, those of all ranks."""
        outputs, targets = (dim_zero_cat(state).cpu() for state in (self.outputs, self.targets))
        targets = targets.long() if self.has_class_numbers else targets.view(-1, self.width)
        return outputs.view(-1, self.width), targets

    def compute(self) -> dict[str, Tensor]:
        scores = self.scores(*self.gathered())
        return super().compute() | {name: v.to(self.device) for name, v in scores.items()}

"""What a Predictor says of one input, and its cells in a table."""

from dataclasses import dataclass, field

from onward.engine.text import as_text


@dataclass(frozen=True)
class _Judged:
    known: bool | None = field(default=None, kw_only=True)
    """Whether the input is like those of training. None unless `reject` was given."""
    path: str | None = field(default=None, kw_only=True, compare=False)
    """Of the input, if it was a file."""


@dataclass(frozen=True)
class Prediction(_Judged):
    label: str
    confidence: float
    top: list[tuple[str, float]]
    """The `top_k` likeliest classes with their probabilities, `label` first."""

    @staticmethod
    def columns(top_k: int) -> list[str]:
        return ["label", "confidence", *_numbered(("label", "confidence"), 2, top_k)]

    def cells(self) -> list[str]:
        return _cells(self.top)


@dataclass(frozen=True)
class Labels(Prediction):
    """`label` joins the `labels`, and `confidence` is the chance that exactly those are right.

    `top` has the likeliest labels, whether or not they pass their thresholds.
    """

    labels: list[str]

    @staticmethod
    def columns(top_k: int) -> list[str]:
        ranked = _numbered(("top", "probability"), 1, top_k) if top_k > 1 else []
        return ["label", "confidence", *ranked]

    def cells(self) -> list[str]:
        return _cells([(self.label, self.confidence), *(self.top if len(self.top) > 1 else [])])


@dataclass(frozen=True)
class Value(_Judged):
    value: float

    @staticmethod
    def columns(top_k: int) -> list[str]:
        return ["value"]

    def cells(self) -> list[str]:
        return [f"{self.value:.7g}"]


Answer = Prediction | Value


def _numbered(names: tuple[str, ...], first: int, last: int) -> list[str]:
    return [f"{name}_{place}" for place in range(first, last + 1) for name in names]


def _cells(chances: list[tuple[str, float]]) -> list[str]:
    return [cell for name, chance in chances for cell in (as_text(name), f"{chance:.4f}")]

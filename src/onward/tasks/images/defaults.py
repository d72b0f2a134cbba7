"""What each `auto` of the image task becomes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from onward.config.settings import USUAL_BATCH
from onward.engine.budget import Trial
from onward.tasks.images.config import ImageConfig
from onward.tasks.images.model.backbones import BUILT_IN, SMALL_CNN, BackboneSpec
from onward.tasks.images.preprocessing import Size, each_side, mean_side, size_in_words

BACKBONE = "facebook/dinov2-small"
STRONGER_BACKBONE = "facebook/dinov2-base"
DINOV2 = (BACKBONE, STRONGER_BACKBONE)
MOBILENET = "timm/mobilenetv3_large_100.ra_in1k"
SMALL = (BACKBONE, SMALL_CNN)
TAPS = 3
TUNING_SMOOTHING, BATCHNORM_WARMUP = 0.1, 0.25
STUDENT_IMAGES = 7000  # in all its epochs
LEAST_STEPS_AN_EPOCH = 200
LARGER_SIZE = 224
SIZE_STEP = 1.25  # the least that is worth a trial
CANDIDATE_KEYS = ("model.name", "data.image_size", "data.fit", "model.crop")
GOOD_ENOUGH = 0.94
"""Above this accuracy, a few hundred images could not show a gain worth the time."""
USUAL_GAIN = 0.2
"""The share of the mistakes that a larger candidate removes."""


@dataclass(frozen=True)
class Situation:
    """All that the defaults may depend on."""

    count: int
    """Of training images."""
    side: int
    """A typical image's shorter side in pixels, or its mean side if all of it is kept."""
    device: str
    memory: int = 0
    """The bytes of one GPU."""
    problem: str = "multiclass"
    is_square: bool = False
    """Every image is, as a machine's tiles are. What matters may then lie at the edge."""

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    @property
    def details_count(self) -> bool:
        """A class is the image's subject. Labels and amounts may be small, or at its edge."""
        return self.problem != "multiclass"


class Candidate(NamedTuple):
    """A backbone at an image size, and perhaps with another `data.fit` than the usual one."""

    name: str
    size: Size
    fit: str | None = None
    crop: float | None = None

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Candidate":
        name, size, fit, crop = map(settings.get, CANDIDATE_KEYS)
        return cls(name, size if isinstance(size, int) else tuple(size), fit, crop)  # type: ignore[arg-type]

    @classmethod
    def of_run(cls, config: ImageConfig) -> "Candidate":
        return cls.of({"model.name": config.model.name, "data.image_size": config.data.image_size})

    def __str__(self) -> str:
        fit = f" with data.fit={self.fit}" if self.fit else ""
        return f"{self.name} at {size_in_words(self.size)}{fit}"

    @property
    def settings(self) -> dict[str, Any]:
        values = zip(CANDIDATE_KEYS, self._replace(size=each_side(self.size, int)), strict=True)
        return {key: value for key, value in values if value}

    @property
    def side(self) -> int:
        return mean_side(self.size)

    @property
    def work(self) -> float:
        """For comparing two candidates' times. Attention grows faster than the pixels do."""
        return self.side**2.2 * (3.4 if self.name == STRONGER_BACKBONE else 1)

    def repeats(self, trial: Trial) -> bool:
        """Whether that trial has settled this candidate. After a late one, a smaller may fit."""
        tried = Candidate.of(trial.settings)
        if trial.score is None:
            return self.name == tried.name and self.side >= tried.side
        return self.name == tried.name and self.side < SIZE_STEP * tried.side


def has_more_to_show(situation: Situation, candidate: Candidate) -> bool:
    """Whether a run with no budget tries larger images."""
    size = 14 * math.floor(min(situation.side, LARGER_SIZE) / 14)
    is_quick = candidate.name == BACKBONE and situation.on_cpu and not situation.details_count
    return is_quick and size >= SIZE_STEP * candidate.side


def backbones_from(name: str, is_open: bool) -> list[str]:
    return [name, STRONGER_BACKBONE] if is_open and name == BACKBONE else [name]


def larger_sizes(
    situation: Situation, candidate: Candidate, name: str, card: BackboneSpec
) -> list[Size]:
    """Largest first. More pixels beat a larger backbone, so that may give up only a few."""
    if card.fixed_size:
        return []
    native = LARGER_SIZE if name in DINOV2 else mean_side(card.preprocessing.size)
    most = min(native, situation.side)  # enlarging an image buys nothing
    least = SIZE_STEP * candidate.side if name == candidate.name else 0.75 * candidate.side
    stride = 14 if name in DINOV2 else card.stride
    return list(range(max(most, candidate.side) // stride * stride, math.ceil(least) - 1, -stride))


def model_name(own_images: bool) -> str:
    return BACKBONE if own_images else SMALL_CNN


def is_student(config: ImageConfig) -> bool:
    """A phone-sized network is quick to train, and its frozen features are weak."""
    is_small = bool(config.teacher) or (config.model.name == MOBILENET and config.model.pretrained)
    return is_small and config.finetune.strategy != "probe"


def teaching_size(name: str, own: Size, students: Size) -> Size:
    """DINOv2 holds up on half of the student's pixels, where it costs about as much as that."""
    half = each_side(students, lambda side: 14 * max(round(0.7 * side / 14), 1))
    return min(own, half, key=mean_side) if name in DINOV2 else own


def strategy(situation: Situation, hub_weights: bool, is_student: bool) -> str:
    """A frozen backbone sees each image once; training it costs three times that an epoch."""
    if not hub_weights:
        return "full"
    if is_student:
        return "partial"
    return "probe" if situation.on_cpu or situation.count < 1000 else "probe_then_full"


def taps(hub_weights: bool) -> int:
    """A weights file may bring a head of its own, which reads the last block only."""
    return TAPS if hub_weights else 0


def tap_spread(situation: Situation, name: str) -> bool:
    """An amount shows in how an image's parts differ. On a wide backbone the fit gets slow."""
    return situation.problem == "regression" and name == BACKBONE


def freeze_batchnorm(trained: bool, head_fitted: bool) -> bool:
    """A fitted head relies on the stored statistics, and a batch's own are far from them."""
    return trained and head_fitted


def image_size(
    situation: Situation, name: str, card: BackboneSpec, trained: bool, is_student: bool = False
) -> int:
    native = mean_side(card.preprocessing.size)
    if card.fixed_size:
        return native
    if name in BUILT_IN:
        wanted = _within(situation.side, 8, 64)
    elif not trained:
        wanted = _within(situation.side, 32, native)
    elif name == BACKBONE and situation.on_cpu:
        # It holds up well on few patches. Few images leave time for more of them.
        at_native = 2000 if situation.details_count else 100
        affordable = _within(native * math.sqrt(at_native / situation.count), 112, native)
        wanted = _within(1.25 * situation.side, 84, affordable)
    elif situation.on_cpu and not is_student:
        wanted = _within(2 * situation.side, 64, native * 5 // 7)  # half the pixels
    else:
        wanted = _within(2 * situation.side, 128, native)
    size = math.ceil(wanted / card.stride) * card.stride
    # The usual backbone is known to take any size, which saves it the trial.
    return size if wanted != native and (name in DINOV2 or card.takes_size(size)) else native


def margin(card: BackboneSpec) -> float:
    """The share of a resized image's side that the weights were scored on."""
    return mean_side(card.preprocessing.size) / mean_side(card.preprocessing.resize)


def crop(situation: Situation, card: BackboneSpec, size: int) -> float:
    """The weights' own margin, unless the images may have none to spare."""
    is_small = situation.side <= size and not card.fixed_size
    if situation.details_count or situation.is_square or is_small:
        return 1.0
    return margin(card)


def augmentation(situation: Situation, usual: str, size: int, trained: bool) -> str:
    """A crop of an image that has no pixels to spare is blurred, and validation's is not."""
    if trained and situation.on_cpu and situation.side <= size:
        return {"standard": "flip", "no_flip": "shift"}.get(usual, usual)
    return usual


def with_turns(preset: str) -> str | None:
    """For images that prove to have no up."""
    return {"standard": "overhead", "no_flip": "overhead", "flip": "turn", "shift": "turn"}.get(
        preset
    )


def blocks(strategy: str, block_count: int, is_student: bool) -> int:
    if is_student and strategy == "partial":  # the first blocks cost the most, and gain the least
        return math.ceil(0.6 * block_count)
    if strategy == "gradual":
        return math.ceil((block_count + 1) / 3)  # three unfreezes, the stem included
    return max(1, round(block_count / 5))


def epochs(
    situation: Situation, strategy: str, trained: bool, head_fitted: bool, last_unfreeze: int
) -> int:
    if not trained:
        if situation.side <= 16:
            return round(_within(9000 / situation.count, 6, 30))
        return 10 if situation.count > 20_000 else 30
    if strategy == "probe":
        return 1 if head_fitted else 20  # gradient descent adds next to nothing to the fit
    wanted = 5 if situation.on_cpu or situation.count > 50_000 else 15
    return max(wanted, last_unfreeze + wanted // 2 + 1)


def student_epochs(count: int) -> int:
    return round(_within(STUDENT_IMAGES / count, 6, 30))


def views(situation: Situation, strategy: str, augmentation_asked: bool) -> int:
    """A head alone gains little from augmentation; blocks that train need it."""
    if strategy != "partial" and not augmentation_asked:
        return 1
    return 3 if situation.on_cpu else 8


def batch_multiple(situation: Situation, size: int) -> int:
    """Of the usual batch. A larger one keeps a GPU busier, but leaves fewer steps to learn in."""
    room = situation.memory / 16e9 * min(1, (224 / size) ** 2)
    affordable = min(situation.count / (USUAL_BATCH * LEAST_STEPS_AN_EPOCH), room)
    return max(multiple for multiple in (1, 2, 4) if multiple <= max(affordable, 1))


def halves_batch(situation: Situation) -> bool:
    """In fine-tuning. Few images give few steps, and a CPU is no quicker on a large batch."""
    return situation.on_cpu and situation.count < USUAL_BATCH * LEAST_STEPS_AN_EPOCH // 2


def fits_on_device(situation: Situation, decoded_bytes: int) -> bool:
    return 4 * decoded_bytes <= situation.memory  # the rest is for training


def cache_batch_size(situation: Situation, size: int) -> int:
    if situation.device != "cuda":
        return 16
    return round(_within(128 * min(1, situation.memory / 8e9) * (224 / size) ** 2, 16, 128))


def worth_quantizing(situation: Situation, name: str) -> bool:
    """These backbones are known to lose nothing by it. An amount would feel the rounding."""
    return name in DINOV2 and situation.problem == "multiclass" and situation.count >= 200


def learning_rate(trained: bool, head_fitted: bool, adaptive: bool) -> float:
    """The head's rate. A fitted head is close to its optimum already."""
    if not trained:
        return 3e-3 if adaptive else 0.05
    if head_fitted:
        return 1e-4
    return 1e-3 if adaptive else 3e-3


def tuning_rates(
    weight_size: float, live_batchnorm: bool, is_student: bool
) -> tuple[float, float, float]:
    """The head's rate, `backbone_lr` and `layer_decay`, for fine-tuning hub weights with Adam.

    Its steps are as long whatever the size of the weights, and that differs fifteenfold between
    published backbones. So the backbone's rate is a share of that size.
    """
    head, decay = (1.5e-3, 1.0) if is_student else (3e-3, 0.9)
    backbone = weight_size * ((0.015 if is_student else 0.024) if live_batchnorm else 0.006)
    return head, float(f"{backbone / head:.2g}"), decay


def backbone_rates(
    strategy: str, trained: bool, head_fitted: bool, live_batchnorm: bool
) -> tuple[float, float]:
    """`backbone_lr` and `layer_decay`. Only live BatchNorm makes up for large steps."""
    if not trained:
        return 1.0, 1.0
    if strategy == "lora":
        return (2.0 if head_fitted else 0.3), 1.0
    if live_batchnorm:
        return 1.0, 0.9
    return (0.2 if head_fitted else 0.03), 0.85


def worth_compiling(situation: Situation, strategy: str, epochs: int) -> bool:
    """Compiling takes about a minute, which only a long run on CUDA wins back."""
    return situation.device == "cuda" and strategy != "probe" and situation.count * epochs > 1e6


def _within(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)

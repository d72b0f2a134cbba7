"""The image task's settings. conf/tasks/images/ explains each key.

Every command imports this file, so it must not import torch.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from onward.config.build import keywords_of, locate
from onward.config.inheritance import Inherited
from onward.config.schema import (
    AUTO,
    FIXED,
    HARMLESS,
    PATH,
    PER_MACHINE,
    SOURCE,
    Auto,
    Decides,
    Null,
    Section,
)
from onward.config.settings import DataSettings, ModelSettings, Settings, Share

# Far above any real use. Beyond them a typo would fill the memory, or hang, before any message.
Count = Annotated[int, Field(ge=1, le=1024)]
Index = Annotated[int, Field(ge=0, le=1024)]
Epochs = Annotated[int, Field(ge=0, le=100_000)]
Column = str | PositiveInt | None
SeveralColumns = Annotated[list[str | PositiveInt], Field(min_length=1)]
Gigabytes = Annotated[float, Field(ge=0, le=10**6)]
Rate = Annotated[float, Field(ge=0, le=0.99)]
Alpha = Annotated[float, Field(ge=0, le=100)]
Strategy = Literal["probe", "partial", "gradual", "probe_then_full", "full", "lora"]
STRATEGIES = get_args(Strategy)
Problem = Literal["multiclass", "multilabel", "regression"]
CachePrecision = Literal["32-true", "16-mixed", "bf16-mixed", "int8"]
IMAGE_DATA = "onward.tasks.images.data.datamodule.ImageData"
INHERITED = Inherited()
LABEL_SOURCE = Inherited(("data.labels", "data.labels_from", "data.name_pattern", "data.dataset"))
FOLDING = Inherited(("data.val_fraction", "data.folds"))
BACKBONE_RATES = ("finetune.backbone_lr", "finetune.layer_decay")
RECIPE = (
    *BACKBONE_RATES,
    "finetune.blocks",
    "finetune.cache",
    "finetune.views",
    "trainer.max_epochs",
)


def _rising(levels: list[float]) -> list[float]:
    if levels[0] >= levels[1]:
        raise ValueError("not rising")
    return levels


def _with_one_group(pattern: str) -> str:
    if re.compile(_compiles(pattern)).groups != 1:
        raise ValueError("not one group")
    return pattern


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(str(error)) from error
    return pattern


def _as_names(given: Any) -> Any:
    """Hydra reads `1` as a number, and takes other than ASCII keys only inside one quoted text."""
    if isinstance(given, str):
        with suppress(yaml.YAMLError):
            text = given if '"' in given else given.replace(":", ": ")
            given = yaml.load(text, yaml.BaseLoader)  # which leaves all values as text
    if not isinstance(given, dict):
        return given
    return {str(old): None if new in (None, "null") else str(new) for old, new in given.items()}


Split = Literal["train", "val", "test"]
Tables = str | list[str] | None
LabelsFrom = Literal["folders", "subfolders", "names", "literal"]
NamePattern = Annotated[
    str,
    Field(description="a regular expression with one group, such as '^([a-z]+)_'"),
    AfterValidator(_with_one_group),
]
Pattern = Annotated[str, Field(description="a regular expression"), AfterValidator(_compiles)]
LabelMap = Annotated[
    dict[str, str | None],
    Field(description="old and new names, such as {kitten:cat,blurred:null}"),
    BeforeValidator(_as_names),
]
Side = Annotated[int, Field(ge=4, le=4096)]
Shape = Annotated[
    list[Side],
    Field(min_length=2, max_length=2, description="a height and a width, such as [128,256]"),
]
Levels = Annotated[
    list[Annotated[float, Field(ge=-1e300, le=1e300)]],
    Field(min_length=2, max_length=2, description="black and a higher white, such as [0,4095]"),
    AfterValidator(_rising),
]
Bands = Annotated[
    list[PositiveInt],
    Field(min_length=3, max_length=3, description="three bands counted from 1, such as [4,3,2]"),
]


class ColumnSettings(Section):
    file: Annotated[Column, INHERITED]
    label: Annotated[Column | SeveralColumns, INHERITED]
    split: Annotated[Column, INHERITED]
    group: Annotated[Column, INHERITED]


class AugmentSettings(Section):
    min_area: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    shift: Share = 0.0
    flip: bool = False
    turn: bool = False
    colour: Share = 0.0
    erase: Share = 0.0


class ImageDataSettings(DataSettings):
    is_open = False
    target: Annotated[str, FIXED] = Field(IMAGE_DATA, alias="_target_")
    root: Annotated[str | None, PATH, HARMLESS]
    labels: Annotated[Tables | dict[Split, str | None], PATH, HARMLESS, SOURCE, LABEL_SOURCE]
    unlabeled: Annotated[str | None, PATH, HARMLESS] = None  # a resume checks its images
    corrections: Annotated[Tables, PATH, HARMLESS, SOURCE, INHERITED] = None
    labels_from: Annotated[LabelsFrom | None, SOURCE, LABEL_SOURCE]
    name_pattern: Annotated[NamePattern | None, SOURCE, LABEL_SOURCE] = None
    separator: Annotated[Annotated[str, Field(min_length=1)] | None, INHERITED] = None
    label_map: Annotated[LabelMap | None, INHERITED] = None
    stored_labels: Annotated[bool | None, SOURCE, HARMLESS] = None
    groups: Annotated[bool | Literal["named"], INHERITED] = True
    group_pattern: Annotated[Pattern | None, SOURCE, INHERITED] = None
    dataset: Annotated[str | None, SOURCE]
    columns: ColumnSettings
    problem: Annotated[Problem | Auto, FIXED, INHERITED]
    max_skipped: Annotated[Share, HARMLESS, INHERITED]
    val_fraction: Annotated[Annotated[float, Field(ge=0.001, le=0.9)] | Auto, FOLDING]
    split_seed: Annotated[NonNegativeInt | Auto, INHERITED]
    split_by: Annotated[Literal["content", "order"], INHERITED]
    folds: Annotated[Annotated[int, Field(ge=2, le=1000)] | None, FOLDING]
    fold: Annotated[NonNegativeInt | None, FOLDING]
    batch_size: Annotated[int, Field(ge=1, le=65_536)] | Auto
    num_workers: Annotated[NonNegativeInt | Auto, HARMLESS, PER_MACHINE]
    image_size: Side | Shape | Auto
    try_larger: bool
    fit: Annotated[Literal["crop", "pad", "squash"] | Auto, Decides(("model.crop",)), INHERITED] = (
        "crop"
    )
    levels: Annotated[Levels | Auto | None, Inherited(("data.bands",))]
    bands: Annotated[Bands | Auto | None, Decides(("data.levels",)), INHERITED] = None
    cache_gb: Annotated[Gigabytes, HARMLESS]
    decode_first: bool | Auto = AUTO
    shuffle: Literal["full", "blocks"] | Auto = AUTO
    augment: Annotated[str | AugmentSettings | Null, Decides(("finetune.views",))]
    augment_on: Literal["cpu", "device"] | Auto
    resident: bool | Auto
    transform: Annotated[dict[str, Any] | None, Decides(("finetune.views", "data.resident"))]
    balanced: bool
    grow_epochs: Epochs

    def extra_arguments(self) -> Collection[str]:
        """Those of the data module, and so any that the user adds to it."""
        return keywords_of(locate(self.target, "data._target_")) - {"splits"}

    @property
    def is_on_all_folds(self) -> bool:
        """The final model of a cross-validation, which has no validation split."""
        return bool(self.folds) and self.fold is None

    @property
    def cache_bytes(self) -> int:
        return int(self.cache_gb * 10**9)

    @property
    def correction_tables(self) -> list[str]:
        return [self.corrections] if isinstance(self.corrections, str) else self.corrections or []


class ClassifierSettings(ModelSettings):
    is_open = False
    name: Annotated[str, FIXED]
    revision: Annotated[str | None, FIXED]
    backbone: Annotated[dict[str, Any] | None, FIXED] = None
    pretrained: Annotated[bool | Auto, FIXED]
    weights: Annotated[str | None, PATH, FIXED]
    keep_strategy: Annotated[bool, FIXED]
    carry_over: Annotated[bool, FIXED]
    crop: Annotated[float, Field(ge=0.25, le=1)] | Auto
    taps: Index | Auto
    tap_spread: bool | Auto
    flip_average: Annotated[bool, FIXED] = False
    dropout: Rate
    label_smoothing: Rate | Auto
    mixup: Alpha
    cutmix: Alpha
    class_weights: Literal["balanced"] | list[Any] | None
    top_k: PositiveInt | None
    references: Annotated[int, Field(ge=0, le=16_384), HARMLESS]
    activation_checkpointing: bool
    compile: bool | Auto

    def extra_arguments(self) -> Collection[str]:
        """The classifier's own, and so any that a subclass adds."""
        given = {"network", "classes", "plan", "optimizer", "scheduler", "objective"}  # by the task
        return keywords_of(locate(self.target, "model._target_")) - given


class FinetuneSettings(Section):
    strategy: Annotated[Strategy | Auto, Decides(RECIPE)]
    blocks: Count | str | Annotated[list[Any], Field(min_length=1)] | Null
    probe_epochs: Epochs
    unfreeze_every: Annotated[int, Field(ge=1, le=100_000)]
    lora_rank: Count
    lora_alpha: Annotated[float, Field(ge=0.001, le=10**4)]
    backbone_lr: Annotated[float, Field(ge=1e-9, le=100)] | Auto
    layer_decay: Annotated[float, Field(ge=0.01, le=1)] | Auto
    freeze_batchnorm: Annotated[bool | Auto, Decides(BACKBONE_RATES)]
    fit_head: bool | Auto
    validate_first: bool | Auto
    cache: bool | Auto
    views: Count | Auto
    cache_batch_size: Count | Auto
    cache_precision: CachePrecision | Auto
    cache_gb: Annotated[Gigabytes, HARMLESS]  # where it turns the cache off, `cache` says so


class ImageDataConfig(Settings):
    """With a LightningModule of your own."""

    data: ImageDataSettings


class ImageConfig(ImageDataConfig):
    model: ClassifierSettings
    finetune: FinetuneSettings

    @property
    def starts_trained(self) -> bool:
        return bool(self.model.pretrained or self.model.weights)

    @property
    def is_debug_run(self) -> bool:
        """A debugging run, too short to repay a pass over all the data."""
        return bool(self.trainer.fast_dev_run or self.trainer.overfit_batches)

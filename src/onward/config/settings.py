"""The settings that every task has. conf/train.yaml and its groups explain each key."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
)

from onward.config.build import locate
from onward.config.run_paths import RUN_DIR, scratch_folder, with_folders, with_stand_ins
from onward.config.schema import (
    AUTO,
    FIXED,
    HARMLESS,
    PATH,
    PER_MACHINE,
    SOURCE,
    Auto,
    Decides,
    Section,
)
from onward.engine.secrets import redact

Share = Annotated[float, Field(ge=0, le=1)]
Fraction = Annotated[float, Field(gt=0, le=1, description="a fraction above 0.0, up to 1.0")]
LONGEST = timedelta(days=100_000)
Clock = Annotated[
    str,
    Field(pattern=r"^\d{1,5}(:\d{1,9}){3}$", description="DD:HH:MM:SS, under 100000 days"),
]
SPAN_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}
Span = Annotated[
    str,
    Field(
        pattern=r"^([0-9]{1,5}(\.[0-9]{1,9})?[smhd]){1,4}$",
        description="a time such as 90s, 10m or 2h",
    ),
]
Units = Annotated[
    dict[
        Literal["weeks", "days", "hours", "minutes", "seconds", "milliseconds", "microseconds"],
        NonNegativeFloat,
    ],
    Field(description="a group such as {hours: 2}"),
]
DeviceIds = Annotated[list[NonNegativeInt], Field(min_length=1, description="a list of devices")]
MODULE_DATA = "onward.engine.module_data.ModuleData"
USUAL_BATCH = 48
LARGEST_BATCH = 1_000_000
LossScale = Annotated[float, Field(ge=2**-64, le=2**64)]
Precision = Literal["32-true", "16-mixed", "bf16-mixed", "16-true", "bf16-true", "64-true"]
ShortPrecision = Literal[32, 16, 64, "bf16", "32", "16", "64"]
Mode = Literal["min", "max"]
Recall = (
    Annotated[str, Field(description="a class and a share such as defect:0.95")]
    | Annotated[list[str], Field(description="a list of those")]
    | Annotated[dict[str | int, float], Field(description="a group such as {defect:0.95}")]
    | Annotated[float, Field(gt=0, lt=1)]
    | Literal[False]
    | None
)


def _duration(span: str | Mapping[Any, float]) -> timedelta:
    if not isinstance(span, str):
        return timedelta(**span)
    if parts := re.findall(r"([\d.]+)([smhd])", span):
        return sum((timedelta(**{SPAN_UNITS[u]: float(n)}) for n, u in parts), timedelta())
    days, hours, minutes, seconds = map(int, span.split(":"))
    return timedelta(days, seconds, hours=hours, minutes=minutes)


class DataSettings(Section):
    is_open = True
    target: Annotated[str | None, FIXED] = Field(None, alias="_target_")
    task: Annotated[str | None, FIXED] = Field(None, alias="_task_")
    run_name: Annotated[str | None, HARMLESS] = Field(None, alias="_name_")
    # Harmless, as what counts is the content, which a task can check.
    root: Annotated[Any, PATH, HARMLESS] = None
    labels: Annotated[Any, PATH, HARMLESS, SOURCE] = None
    batch_size: PositiveInt | Auto | None = None
    num_workers: Annotated[NonNegativeInt | Auto, HARMLESS, PER_MACHINE] = 0


class ModelSettings(Section):
    is_open = True
    target: Annotated[str, FIXED] = Field(alias="_target_")
    predictor: Annotated[str | None, HARMLESS] = Field(None, alias="_predictor_")
    weights: Annotated[Any, PATH, FIXED] = None


class OptimizerSettings(Section):
    is_open = True
    target: str = Field(alias="_target_")
    lr: PositiveFloat | Auto | None
    weight_decay: NonNegativeFloat = 0
    momentum: Share = 0


class SchedulerSettings(Section):
    is_open = True
    target: str = Field(alias="_target_")
    warmup: Share | Auto = 0
    floor: Share = 0
    gamma: Share = 1
    every_n_epochs: PositiveInt = 1
    patience: NonNegativeInt = 0
    mode: Mode | Auto = AUTO


class TrainerSettings(Section):
    """Other keys are checked against Lightning's Trainer itself."""

    is_open = True
    accelerator: Annotated[Literal["cpu", "gpu", "cuda", "mps"] | Auto, PER_MACHINE]
    devices: Annotated[PositiveInt | DeviceIds | Literal[-1] | Auto, PER_MACHINE]
    num_nodes: Annotated[PositiveInt | Auto, PER_MACHINE]
    strategy: Literal["auto", "ddp", "dp", "fsdp"]
    strategy_options: dict[str, Any] | None = None
    precision: Annotated[Precision | ShortPrecision | Auto, PER_MACHINE]
    deterministic: bool | Literal["warn"] = False
    max_epochs: PositiveInt | Literal[-1] | Auto | None
    max_steps: PositiveInt | Literal[-1]
    max_time: Annotated[Clock | Span | Units | None, HARMLESS] = None
    accumulate_grad_batches: Annotated[int, Field(ge=1, le=LARGEST_BATCH)] | Auto
    split_batches: bool | Literal["unless_divided"] = False
    gradient_clip_val: NonNegativeFloat | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    check_val_every_n_epoch: PositiveInt | None = 1
    val_check_interval: PositiveInt | Fraction | None = None
    num_sanity_val_steps: int | None = None
    limit_train_batches: PositiveInt | Fraction | None = None
    limit_val_batches: NonNegativeInt | Fraction | None = None
    limit_test_batches: NonNegativeInt | Fraction | None = None
    overfit_batches: NonNegativeFloat = 0
    fast_dev_run: Annotated[NonNegativeInt | bool, FIXED] = False
    log_every_n_steps: Annotated[NonNegativeInt, HARMLESS] = 50
    enable_progress_bar: Annotated[bool | None, HARMLESS] = True
    enable_model_summary: Annotated[bool | None, HARMLESS] = True
    profiler: Annotated[Any, HARMLESS] = None

    @field_validator("max_time")
    @classmethod
    def _is_in_reach(cls, span: str | dict[str, float] | None) -> Any:
        with suppress(OverflowError):
            if span is None or _duration(span) < LONGEST:
                return span
        raise ValueError("too long")

    @property
    def local_size(self) -> int:
        """The processes on each node. While that is still open, the least that it can be."""
        if isinstance(self.devices, list):
            return len(self.devices)
        return 1 if self.devices in (AUTO, -1) else self.devices

    @property
    def world_size(self) -> int:
        return self.local_size * (1 if self.num_nodes == AUTO else self.num_nodes)

    @property
    def micro_batches(self) -> int:
        """Of each process in each step. While that is still open, the least that it can be."""
        return 1 if self.accumulate_grad_batches == AUTO else self.accumulate_grad_batches

    @property
    def max_seconds(self) -> float:
        return math.inf if self.max_time is None else _duration(self.max_time).total_seconds()

    @property
    def is_sharded(self) -> bool:
        return self.strategy == "fsdp" and self.world_size > 1


class CheckpointSettings(Section):
    every_n_steps: NonNegativeInt | None
    every_n_epochs: NonNegativeInt | None
    every_n_minutes: NonNegativeFloat | None
    keep_last: PositiveInt | Literal[-1]
    keep_best: NonNegativeInt | Literal[-1]
    monitor: Annotated[str, Decides(("checkpoint.mode",))]
    mode: Mode | Auto
    mirror: Annotated[str | None, PATH]
    sharded: bool = False

    @property
    def least_kept(self) -> int:
        return max(2, self.keep_last) + max(2, self.keep_best)


class GuardSettings(Section):
    enabled: bool = True
    every_n_steps: PositiveInt | Auto = AUTO
    preflight: bool = True


class AmpSettings(Section):
    force: bool
    tf32: bool
    init_scale: PositiveFloat
    growth_factor: Annotated[float, Field(gt=1)]
    backoff_factor: Annotated[float, Field(gt=0, lt=1)]
    growth_interval: PositiveInt
    min_scale: LossScale
    max_scale: LossScale


class CheckpointOptions(Section):
    """For the verbs that open a checkpoint and write something about it."""

    ckpt_path: str | None
    run_dir: str | None
    output: str | None


class Settings(Section):
    """A task with keys of its own subclasses this, and names the subclass as its `Config`."""

    format_version: Literal[2] = 2
    """First, so that a config.yaml that is cut short still has it. See migrations.py."""
    name: Annotated[str | float | None, HARMLESS]
    run_dir: Annotated[str | None, HARMLESS]
    ckpt_path: Annotated[str | None, HARMLESS]
    allow_data_change: Annotated[bool, HARMLESS]
    tags: Annotated[Any, HARMLESS] = None
    test: Annotated[bool, HARMLESS] = True
    budget: Annotated[Span | None, HARMLESS] = None  # what it chooses is stored as settings
    end_step: Annotated[PositiveInt | None, HARMLESS] = None
    recall: Annotated[Recall, FIXED] = None
    teacher: Annotated[str | None, PATH, HARMLESS] = None  # a resume checks its weights
    seed: NonNegativeInt
    threads: PositiveInt | Auto
    cuda_graph: Annotated[bool, HARMLESS] = False  # a replay is checked to give the same bits
    checkpoint: Annotated[CheckpointSettings, HARMLESS]
    guard: Annotated[GuardSettings, HARMLESS] = GuardSettings()
    amp: AmpSettings
    data: DataSettings
    model: ModelSettings
    optimizer: OptimizerSettings
    scheduler: SchedulerSettings
    trainer: TrainerSettings
    callbacks: dict[str, Any] | None = None
    logger: Annotated[dict[str, Any] | None, HARMLESS] = None
    program: str | None = None
    """The name of the file that `--program` gave. It is only compared, never run."""
    id: Annotated[str | None, HARMLESS] = None
    resolved: Annotated[list[str], HARMLESS] = Field(default_factory=list)
    """The keys that were left open, so that `auto` typed again on a resume changes nothing."""
    interpolated: Annotated[list[str], HARMLESS] = Field(default_factory=list)
    """The keys that an interpolation read. Among them, the user may have keys of their own."""
    secrets_from: Annotated[list[str], HARMLESS] = Field(default_factory=list)
    """If the run has secrets: the configs that were chosen, in which a resume looks for them."""
    run_paths: Annotated[dict[str, Any] | None, HARMLESS] = None
    """How the settings that name the run folder or the working folder were made."""

    @property
    def budget_seconds(self) -> float:
        return math.inf if self.budget is None else _duration(self.budget).total_seconds()

    @property
    def earlier_runs(self) -> list[str]:
        """Those whose training images this model learns from, though it may never read them."""
        return [path for path in (self.teacher, self.model.weights) if isinstance(path, str)]

    @property
    def divides_batch(self) -> bool:
        """Whether `data.batch_size` is that of a whole optimizer step, and not of a micro-batch."""
        data = self.data.target and locate(self.data.target, "data._target_")
        return getattr(data, "divides_batch", False) or bool(self.trainer.split_batches)

    @property
    def run_name(self) -> str:
        data = self.data
        kind = self.model.target if data.target == MODULE_DATA else data.target
        unnamed = (data.run_name or kind or str(data.task)).rpartition(".")[2]
        if data.run_name and data.labels:  # `_name_` stands for the built-in data
            unnamed = Path(data.labels).stem if isinstance(data.labels, str) else "labels"
        dataset = name if isinstance(name := getattr(data, "dataset", None), str) else None
        source = re.sub(r"(://.*?)\?.*", r"\1", redact(str(data.root or dataset or unnamed)))
        return str(self.name or source.rstrip("/").rpartition("/")[2])

    def in_folder(self, run: Path | None) -> Self:
        """A copy whose `${run_dir}`s name this folder; if None, the run's own or a scratch one."""
        tree = with_stand_ins(self.to_tree())
        if run is None and RUN_DIR in str(tree.values):
            is_there = self.run_dir and Path(self.run_dir).is_dir()
            run = Path(str(self.run_dir) if is_there else scratch_folder().name)
        return self.parse(with_folders(tree, run))

    def resolve(self, values: Mapping[str, Any]) -> Self:
        """A copy in which each of these keys that is open (`auto` or null) has its value."""
        tree = self.to_tree()
        chosen = {key: value for key, value in values.items() if tree.get(key, ...) in (AUTO, None)}
        return self.updated(chosen | {"resolved": sorted({*self.resolved, *chosen})})

    def reopen(self, key: str) -> Self:
        """Let an `auto` be resolved again, but keep a value that was typed."""
        return self.updated({key: AUTO}) if key in self.resolved else self

    def on_one_device(self, local_rank: int = 0) -> Self:
        """One process stands for all. It gets the micro-batch that each of them would get."""
        trainer, ids = self.trainer, self.trainer.devices
        return self.updated(
            {
                "trainer.accumulate_grad_batches": trainer.world_size * trainer.micro_batches,
                "trainer.devices": [ids[local_rank]] if isinstance(ids, list) else 1,
                "trainer.num_nodes": 1,
                "trainer.strategy": "auto",
            }
        )

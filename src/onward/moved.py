"""Released names that have moved. They stay importable at their old paths.

Only the imports of the modules named here pass through this file. A released function also keeps
the names of its arguments, such as `team` for a World.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

# `old module: new module`, `module:Old: New` (or `new module:New`), and `module:Class.old: new`.
MOVED = {
    "engine.checkpoint.locate": "engine.checkpoint.store",
    "engine.checkpoint.sharded": "engine.checkpoint.archive",
    "engine.checkpoint.writer:write_failure": "engine.errors:write_failure",
    "engine.console:duration": "engine.text:duration",
    "engine.console:figures": "engine.text:figures",
    "engine.console:table": "engine.text:table",
    "engine.diagnose.classics": "engine.diagnose.known_errors",
    "engine.diagnose.classics:CLASSICS": "KNOWN_ERRORS",
    "engine.diagnose.classics:Classic": "KnownError",
    "engine.diagnose.data_rungs": "engine.diagnose.data_checks",
    "engine.diagnose.data_rungs:RUNGS": "CHECKS",
    "engine.diagnose.doctor:Doctor.climb": "run",
    "engine.diagnose.doctor:Doctor.rung": "checking",
    "engine.diagnose.explain": "engine.diagnose.known_errors",
    "engine.diagnose.findings": "engine.diagnose.doctor",
    "engine.diagnose.guard:Step": "StepReadings",
    "engine.diagnose.keeper": "engine.diagnose.guard",
    "engine.diagnose.keeper:Keeper": "StepBackup",
    "engine.diagnose.ladder": "engine.diagnose.doctor",
    "engine.diagnose.ladder:Ladder": "Doctor",
    "engine.diagnose.ladder:Rungs": "Checks",
    "engine.diagnose.machine_rungs": "engine.diagnose.preflight",
    "engine.diagnose.model_rungs": "engine.diagnose.model_checks",
    "engine.diagnose.step_rungs": "engine.diagnose.step_checks",
    "engine.diagnose.steps": "engine.diagnose.bench",
    "engine.diagnose.steps:some": "engine.text:some",
    "engine.diagnose.trace": "engine.diagnose.incident",
    "engine.diagnose.vitals": "engine.progress",
    "engine.files:write_output": "engine.outputs:write_output",
    "engine.hardware.shared_memory": "engine.hardware.memory",
    "engine.hardware.strategies:DataParallel": "ResumableDDP",
    "engine.hardware.strategies:FullySharded": "ResumableFSDP",
    "engine.hardware.strategies:OneDevice": "ResumableSingleDevice",
    "engine.hardware.strategies:TeamEnvironment": "WorldEnvironment",
    "engine.hardware.team": "engine.hardware.world",
    "engine.hardware.team:Team": "World",
    "engine.hardware.world:World.gather": "all_gather",
    "engine.hardware.world:World.highest": "all_max",
    "engine.hardware.world:World.is_first": "is_rank_zero",
    "engine.hardware.world:World.share": "broadcast",
    "engine.hardware.world:World.wait": "barrier",
    "engine.recipe.range_test": "engine.recipe.lr_finder",
    "engine.recipe.range_test:RangeTest": "LrFinder",
    "engine.recipe.trial": "launch.trials",
    "engine.report.chart": "engine.report.page",
    "engine.report.curves": "engine.report.page",
    "engine.resume.fetching": "engine.resume.loader",
    "engine.resume.fetching:Ticket": "BatchIndices",
    "engine.resume.fetching:TicketDataset": "BatchDataset",
    "engine.resume.safe_points": "engine.checkpoint.checkpointer",
    "engine.spreadsheet": "engine.text",
    "tasks.class_rungs": "launch.examination",
    "tasks.images.data.audit": "tasks.images.checks",
    "tasks.images.data.augment:Change": "AugmentParams",
    "tasks.images.data.augment:change_batch": "augment_batch",
    "tasks.images.data.augment:change_picture": "augment_picture",
    "tasks.images.data.cache:entry_lock": "engine.cache:entry_lock",
    "tasks.images.data.cache:make_room": "engine.cache:make_room",
    "tasks.images.data.cache:size_of": "engine.cache:size_of",
    "tasks.images.data.dataset": "tasks.images.data.datamodule",
    "tasks.images.data.dataset:ChangedLater": "DeviceAugmentedSet",
    "tasks.images.data.dataset:Variation": "TrainTransform",
    "tasks.images.data.decode:TO_UPRIGHT": "moved:TO_UPRIGHT",
    "tasks.images.data.digits": "tasks.images.data.sources",
    "tasks.images.data.find": "engine.walk",
    "tasks.images.data.labels:Entry": "LabelRow",
    "tasks.images.data.listing:Store": "PictureStore",
    "tasks.images.data.manifest:Manifest": "SplitManifest",
    "tasks.images.data.reader": "tasks.images.data.cache",
    "tasks.images.diagnose.pictures": "tasks.images.checks",
    "tasks.images.inference.classifier": "tasks.images.predictor",
    "tasks.images.inference.classifier:Outcome": "inference.predictor:Outcome",
    "tasks.images.inference.classifier:Picture": "Source",
    "tasks.images.inference.classifier:in_batches": "inference.predictor:in_batches",
    "tasks.images.inference.exporting": "inference.exports",
    "tasks.images.inference.exporting:TOLERANCE": "inference.staging:TOLERANCE",
    "tasks.images.inference.formats": "inference.formats",
    "tasks.images.inference.loading": "inference.exports",
    "tasks.images.inference.loading:load_classifier": "load_predictor",
    "tasks.images.inference.manifest": "inference.manifests",
    "tasks.images.inference.manifest:Manifest": "ExportManifest",
    "tasks.images.inference.manifest:STEPS": "tasks.images.predictor:STEPS",
    "tasks.images.inference.sharing": "inference.predictor",
    "tasks.images.inference.table": "inference.predictor",
    "tasks.images.model.backbones.download": "tasks.images.model.backbones",
    "tasks.images.model.backbones:Card": "BackboneSpec",
    "tasks.images.model.defaults": "tasks.images.defaults",
    "tasks.images.model.execution": "tasks.images.model.layers",
    "tasks.images.model.feature_set": "tasks.images.model.feature_cache",
    "tasks.images.model.feature_cache:PART_BYTES": "tasks.images.model.encoding:PART_BYTES",
    "tasks.images.model.feature_cache:PART_CHUNKS": "tasks.images.model.encoding:PART_CHUNKS",
    "tasks.images.model.foreign_pickle": "engine.checkpoint.foreign_pickle",
    "tasks.images.model.head_start": "tasks.images.model.head_fit",
    "tasks.images.model.lora": "tasks.images.model.layers",
    "tasks.images.model.building:compiler": "tasks.images.model.compiling:compiler",
    "tasks.images.model.head_fit:JUDGED": "tasks.images.model.ridge:JUDGED",
    "tasks.images.model.head_fit:PENALTIES": "tasks.images.model.ridge:PENALTIES",
    "tasks.images.model.head_fit:TAP_SHARES": "tasks.images.model.ridge:TAP_SHARES",
    "tasks.images.model.head_fit:TEMPERATURES": "tasks.images.model.calibration:TEMPERATURES",
    "tasks.images.model.mixing": "tasks.images.data.augment",
    "tasks.images.model.plan": "tasks.images.model.freezing",
    "tasks.images.model.plan:Plan": "FreezeSchedule",
    "tasks.images.model.plan:STRATEGIES": "tasks.images.config:STRATEGIES",
    "tasks.images.model.prefix": "tasks.images.model.network",
    "tasks.images.model.weights_match": "tasks.images.model.weights",
    "tasks.images.predictor:Prediction": "inference.answers:Prediction",
    "tasks.images.report.answers": "tasks.images.report.predictions",
    "tasks.images.report.answers:Answers": "Predictions",
    "tasks.images.report.answers:ValidationAnswers": "ValidationPredictions",
    "tasks.images.report.drawing": "tasks.images.report.sections",
    "tasks.images.report.statistics": "tasks.images.report.predictions",
}
TO_UPRIGHT = {2: 0, 3: 3, 4: 1, 5: 5, 6: 4, 7: 6, 8: 2}  # EXIF orientation: Image.Transpose
_MODULES = {f"onward.{old.partition(':')[0]}" for old in MOVED}


class _Module(ModuleType):
    """Looks in the table for each name that it lacks."""

    def __getattr__(self, name: str) -> Any:
        own = self.__name__.removeprefix("onward.")
        home, _, new = MOVED.get(f"{own}:{name}", name).rpartition(":")
        home = home or MOVED.get(own, own)
        if name.startswith("__") or (home, new) == (own, name):
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"onward.{home}"), new)


class _Loader(SourceFileLoader):
    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if self.path:
            super().exec_module(module)
        for old, new in MOVED.items():
            home, _, member = old.partition(":")
            owner, dot, name = member.partition(".")
            if dot and module.__name__ == f"onward.{home}":
                setattr(vars(module)[owner], name, vars(vars(module)[owner])[new])


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        # Not a task's own package: once it is deleted, it should be missing.
        is_package = name.count(".") > 2 and any(old.startswith(f"{name}.") for old in _MODULES)
        if name not in _MODULES and not is_package:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is None or spec.origin is None:  # a folder may be left with only its bytecode
            spec = ModuleSpec(name, None, is_package=is_package)
        spec.loader = _Loader(name, spec.origin or "")
        return spec


def keep_importable() -> None:
    sys.meta_path.insert(0, _Finder())

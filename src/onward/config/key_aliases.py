"""What Lightning's Trainer and lightning-hydra-template are told, in Onward's keys."""

import re
from collections.abc import Collection

from onward.config.groups import say_once
from onward.config.run_paths import RUN_DIR
from onward.config.schema import AUTO, CLASS_KEYS
from onward.config.settings import MODULE_DATA
from onward.config.tree import Tree, is_under
from onward.engine.errors import UserError

STOCK_CLASS = re.compile(r"(?:lightning|pytorch_lightning)(?:\.\w+)*\.(\w+)")
DDP_NAME = re.compile(r"ddp(?:_(spawn|fork|notebook))?(?:_find_unused_parameters_(true|false))?")
STRATEGIES = {"DDPStrategy": "ddp", "FSDPStrategy": "fsdp"}
# For a trainer config that is not built on conf/trainer/default.yaml.
STOCK_TRAINER = dict.fromkeys(("accelerator", "devices", "num_nodes", "strategy"), AUTO) | {
    "precision": "32-true",
    "max_epochs": AUTO,
    "max_steps": -1,
    "accumulate_grad_batches": 1,
}
OWN_START = "Onward starts and connects the ranks itself"
FIXED_BUCKETS = "DDP always looks for unused parameters here, which keeps a resume exact"
UNUSED_DDP_OPTIONS = {
    "find_unused_parameters": FIXED_BUCKETS,
    "static_graph": FIXED_BUCKETS,
    "start_method": OWN_START,
    "process_group_backend": OWN_START,
    "timeout": OWN_START,
}
TEMPLATE_KEYS = {
    "extras": "--cfg job prints the settings, and each warning is shown once",
    "task_name": "`name` names the run folder",
    "optimized_metric": "a search looks for the best checkpoint.monitor",
}


def respell(tree: Tree, typed: Collection[str]) -> None:
    """What is not used is announced if it stands in a file. If typed, it stays to be refused."""

    def is_spare(key: str) -> bool:
        return not any(is_under(other, key) for other in (*typed, *tree.get("interpolated", [])))

    for key, instead in TEMPLATE_KEYS.items():
        if is_spare(key) and tree.pop(key) is not None:
            say_once(f"Not used: {key}; {instead}.")
    for name, node in dict(
        loggers if isinstance(loggers := tree.get("logger"), dict) else {}
    ).items():
        if (
            isinstance(node, dict)
            and node
            and "_target_" not in node
            and is_spare(f"logger.{name}")
        ):
            say_once(f"Not used: logger.{name}; it has no _target_.")
            del loggers[name]
    if "train" not in tree.get("interpolated", []) and isinstance(tree.get("train"), bool):
        _require_training(tree.pop("train"))
    if tree.get("seed", 0) is None:
        say_once("seed=null runs as seed=0: a resume needs a seed. Type others for other runs.")
        tree["seed"] = 0
    _respell_data(tree, is_spare("data.num_workers"))
    if (
        tree.get("data._target_") == MODULE_DATA
        and "model._target_" in typed
        and "model" not in typed
    ):
        _leave_default_model(tree, typed)
    if isinstance(tree.get("trainer"), dict):
        _respell_trainer(tree)


def _require_training(train: bool) -> None:
    if not train:
        raise UserError(
            "train=false is not possible.", "To score a checkpoint: onward eval ckpt_path=FILE."
        )


def _respell_data(tree: Tree, has_spare_workers: bool) -> None:
    """No data means the module's own loaders."""
    data = tree.get("data") or {}
    if isinstance(data, dict) and not data.keys() & set(CLASS_KEYS):
        tree["data"] = {"_target_": MODULE_DATA} | data
    if tree.get("data._target_") == MODULE_DATA and has_spare_workers:
        tree.pop("data.num_workers")  # as a debug preset sets it


def _leave_default_model(tree: Tree, typed: Collection[str]) -> None:
    """A module with its own loaders has no use for the keys of a task's model."""
    if "model._predictor_" in tree:
        kept = {key.split(".")[1] for key in typed if key.startswith("model.")}
        tree["model"] = {key: value for key, value in tree["model"].items() if key in kept}


def _respell_trainer(tree: Tree) -> None:
    trainer = tree["trainer"]
    trainer |= {key: value for key, value in STOCK_TRAINER.items() if key not in trainer}
    if (target := trainer.pop("_target_", None)) and _stock_class(target) != "Trainer":
        raise UserError(
            f"trainer._target_={target} is not Lightning's Trainer.",
            "Leave it out, and build your Trainer in a copy of src/train.py, given as --program.",
        )
    if trainer.get("default_root_dir", "") in (None, RUN_DIR, f"{RUN_DIR}/"):
        del trainer["default_root_dir"]
    name, options = trainer["strategy"], {}
    if isinstance(name, dict):
        options = dict(name)
        target = options.pop("_target_", "lightning.DDPStrategy")
        if not (name := STRATEGIES.get(_stock_class(target))):
            raise UserError(
                f"trainer.strategy._target_={target} could not resume exactly.",
                "Use Lightning's DDPStrategy, or trainer.strategy=ddp or fsdp.",
            )
    if found := DDP_NAME.fullmatch(str(name)):
        name = "ddp"
        options |= {"start_method": found[1], "find_unused_parameters": found[2] != "false"}
    options |= trainer.pop("strategy_options", None) or {}
    for option, reason in UNUSED_DDP_OPTIONS.items():
        usual = option == "find_unused_parameters"
        if bool(options.pop(option, usual)) != usual:
            say_once(f"Not used: the strategy's {option}; {reason}.")
    trainer |= {"strategy": name} | ({"strategy_options": options} if options else {})


def _stock_class(target: object) -> str:
    return found[1] if (found := STOCK_CLASS.fullmatch(str(target))) else ""

"""What earlier versions of Onward stored, turned into today's form as it is opened.

No other module knows that an older form existed. Nothing here writes a file. What is already in
today's form passes through unchanged.
"""

import copy
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

Stored = dict[str, Any]
MARK, FORMAT_VERSION = "format_version", 2
"""Of checkpoints, settings and sweeps. Settings and sweeps of format 1 have no such key."""

CLASSIFIER = "onward.tasks.images.predictor.Classifier"
IMAGE_TASK = "onward.tasks.images.task.ImageTask"
GONE = {"finetune": ("recipe", "cache_by")}
# The image settings that commit 707f3c5 lacked, at values with which its runs go on as they were.
ADDED: dict[str, Stored] = {
    "data": {"_name_": "digits", "split_by": "order", "try_larger": True, "fit": "crop"},
    "model": {"_predictor_": CLASSIFIER, "references": 0},
}
# These are `auto` today. They count as resolved, so they outlast a group that is typed again.
SETTLED: dict[str, Stored] = {
    "data": {"problem": "multiclass", "levels": None, "resident": False},
    "model": {"revision": None, "tap_spread": False},
    "finetune": {"validate_first": False, "cache_batch_size": 16, "cache_precision": "32-true"},
}
READ_WHOLE = {"decode_first": True, "shuffle": "full"}
"""How every set of images was read before these settings came."""


def checkpoint(contents: Any) -> Any:
    """Its own `format_version` stays as it was written, for `onward inspect` to show."""
    ours = contents.get("onward") if isinstance(contents, dict) else None
    if not isinstance(ours, dict):
        return contents
    if ours.get(MARK) != 1 or "found" in ours:
        if not (isinstance(stored := ours.get("settings"), dict) and MARK in stored):
            return contents
        return contents | {"onward": ours | {"settings": settings(stored)}}
    ours = ours | {"settings": settings(ours["settings"]), "found": _found_state(ours)}
    if (
        "architecture" in ours["task"]
        and _group(ours["settings"], "model").get("_predictor_") == CLASSIFIER
    ):
        ours["task"] = ours["task"] | {"network_only": ""}  # unknown, so its module is asked
    place = {"epoch": ours["position"]["epoch"], "batches_since": 0}
    ours["ranks"] = [
        rank | {"stream": rank["stream"] and place | {"state": rank["stream"]}}
        for rank in ours["ranks"]
    ]
    return contents | {"onward": ours}


def settings(stored: Stored) -> Stored:
    """Those of a config.yaml, a checkpoint or an export. They may be damaged or cut short."""
    new = _as_format_2(stored)
    if "split_by" not in (data := _group(new, "data")) or "shuffle" in data:
        return new
    new = new | {"data": data | READ_WHOLE}
    if isinstance(resolved := new.get("resolved"), list):
        new["resolved"] = [*resolved, *(f"data.{key}" for key in READ_WHOLE)]
    return new


def _as_format_2(stored: Stored) -> Stored:
    if stored.get(MARK, 1) != 1:
        is_current = "groups" in (data := _group(stored, "data")) or "split_by" not in data
        return stored if is_current else _as_it_read(copy.deepcopy(stored))
    new = {MARK: 1} | copy.deepcopy(stored) | {MARK: FORMAT_VERSION}
    for group, keys in GONE.items():
        for key in keys:
            _group(new, group).pop(key, None)
    data = _group(new, "data")
    if "root" in data and not data.keys() & {"_target_", "_task_"}:
        _add_image_settings(new)
    _keep_batches(new)
    if "split_by" in data:  # there was always one fold to validate on, and by default the first
        data["fold"] = (data.get("fold") or 0) if data.get("folds") else None
    if data.get("labels_from") == "format1":  # also once a5c0db3 had continued such a run
        data["labels_from"] = "literal"
        _group(new, "model")["keep_strategy"] = True
    return _as_it_read(new)


def export(manifest: Stored) -> Stored:
    if "settings" in manifest:
        return manifest | {"settings": settings(manifest["settings"])}
    return {"predictor": CLASSIFIER} | manifest


def splitter(header: Stored) -> Stored:
    """The first line of a split.jsonl."""
    return {"by": "content" if "history" in header else "order", "history": {}} | header


def sweep(record: Stored) -> Stored:
    """A job that has yet to start is composed as format 1, to be comparable with the others."""
    if MARK in record:
        return record
    gone = "|".join(rf"{group}\.{key}" for group, keys in GONE.items() for key in keys)
    words = {
        name: [word for word in record.get(name, ()) if not re.fullmatch(rf"({gone})=\w+", word)]
        for name in ("words", "changes")
    }
    is_forking = any(word.startswith("ckpt_path=") for word in record["words"])
    return record | words | {"implied": [] if is_forking else [f"++{MARK}=1"]}


def unmarked_secrets(
    stored: Stored, texts: Iterable[tuple[str, str]], command: list[str], variables: Iterable[str]
) -> Iterator[tuple[str, str, dict[str, str]]]:
    """Each of the settings' `texts` that came from the environment, with the variables in it.

    Settings without `secrets_from` hold such text unmasked. It is known by the run's first
    `command`, and by the `variables` that the user's configs name.
    """
    if "secrets_from" in stored:
        return
    typed = {str(word).partition("=")[0].lstrip("+"): str(word) for word in command}
    values = {name: value for name in variables if len(value := os.environ.get(name, "")) >= 6}
    for key, text in texts:
        read = dict.fromkeys(re.findall(r"oc\.env:\s*(\w+)", typed.get(key, "")), text)
        if read := read | {name: value for name, value in values.items() if value in text}:
            yield key, text, read


def _add_image_settings(new: Stored) -> None:
    """Commit 707f3c5 named no task: data without a `_target_` meant images."""
    new["data"] |= {"_task_": IMAGE_TASK, "labels_from": "format1"}
    for group, values in (*ADDED.items(), *SETTLED.items()):
        section = _group(new, group)
        section |= values | section
    if isinstance(resolved := new.get("resolved"), list):
        settled = {f"{group}.{key}" for group, values in SETTLED.items() for key in values}
        resolved += sorted(settled.difference(resolved))


def _as_it_read(new: Stored) -> Stored:
    """The rules for reading images have changed, so a run goes by its own record of them."""
    if "split_by" in (data := _group(new, "data")):
        data |= {"groups": "named", "stored_labels": True}
        data |= {"fit": "crop"} if data.get("fit") == "auto" else {}  # in a sweep's later job
        if isinstance(resolved := new.get("resolved"), list):  # these were not `auto` then
            usual = {"data.fit": data.get("fit") == "crop", "data.bands": not data.get("bands")}
            resolved += [key for key, is_usual in usual.items() if is_usual and key not in resolved]
    return new


def _keep_batches(new: Stored) -> None:
    """In format 1 a loader's batch was that of a whole step, and intervals counted such steps."""
    data, trainer = _group(new, "data"), _group(new, "trainer")
    if not str(data.get("_target_") or data.get("_task_")).startswith("onward.tasks."):
        # Commit 707f3c5, which had no `budget`, also divided a batch that the user had divided.
        trainer["split_batches"] = "unless_divided" if "budget" in new else True
    for key in ("val_check_interval", "limit_train_batches", "overfit_batches"):
        if type(trainer.get(key)) is type(trainer.get("accumulate_grad_batches")) is int:
            trainer[key] *= trainer["accumulate_grad_batches"]


def _found_state(ours: Stored) -> list[Stored]:
    """Format 1 kept flags, options, gradients and lists, each in a form of its own."""
    shared, changes = ours.get("training", {}), dict[tuple[str, str], Any]()
    for name, value in shared.get("requires_grad", {}).items():
        changes[f"module.{name}", "requires_grad"] = value
    for name, value in shared.get("gradients", {}).items():
        changes[f"module.{name}", "grad"] = _encoded(value, "device")
    for name, value in shared.get("options", {}).items():
        layer, _, option = name.rpartition(".")
        changes[f"module.{layer}".rstrip("."), option] = value
    found = []
    for rank in ours.get("ranks", ()):
        lists = {
            ("module", name): _encoded(kept["items"], "device" if kept["on_device"] else "cpu")
            for name, kept in rank.get("lists", {}).items()
        }
        found.append({"now": changes | lists})
    return found


def _encoded(value: Any, place: str) -> Any:
    def record(kind: str, content: Any) -> Stored:
        return {"<kind>": kind, "<content>": content}

    if isinstance(value, dict) and (array := value.get("numpy.ndarray")) is not None:
        data = array.numpy()
        return record("numpy:ndarray", (data.dtype.str, data.shape, data.tobytes().hex()))
    if isinstance(value, dict):
        return record("builtins:dict", (tuple(value), _encoded(tuple(value.values()), place)))
    if isinstance(value, list | tuple):
        items = tuple(_encoded(item, place) for item in value)
        return record("builtins:list", items) if isinstance(value, list) else items
    return record("torch:Tensor", (place, value)) if hasattr(value, "dtype") else value


def _group(settings: Stored, name: str) -> Stored:
    return group if isinstance(group := settings.get(name), dict) else {}

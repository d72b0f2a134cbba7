"""The `onward` command: finds the verb, and turns failures into messages and exit statuses."""

import atexit
import gc
import importlib
import inspect
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NoReturn

from onward.commands import usage
from onward.config.request import CONF, FLAG_VALUES, PROGRAMS, SHORT_FLAGS, Program, Request
from onward.engine import errors
from onward.engine.console import aside, show, start_console
from onward.engine.drill.course import Order
from onward.engine.errors import NotASetting, OnwardError, UserError, suggest
from onward.engine.hardware.world import World
from onward.engine.hub_kernels import turn_off_hub_kernels
from onward.engine.lightning_alias import alias_pytorch_lightning
from onward.engine.other_warnings import shared_among_children_of
from onward.engine.resume.signals import Stopped, die_with_parent, stop_request
from onward.engine.secrets import masked_word

log = logging.getLogger(__name__)
WITHOUT_KEYS = {"new": ["output"], "compare": ["a", "b"]}
"""What a verb's bare words stand for, in their order."""


def main(arguments: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if arguments is None else arguments)
    sys.argv[1:] = map(masked_word, sys.argv[1:])  # trackers record the command line
    _prepare_process()
    program = None
    if words[:1] == ["drill"] and "--" in words:  # all that follows is the drilled program's own
        words, program = words[: (end := words.index("--"))], words[end + 1 :]
    if words and words[0] in WITHOUT_KEYS:
        words[1:] = _with_keys(words[1:], WITHOUT_KEYS[words[0]])
    try:
        if "--version" in words:
            show(usage.versions())
        elif not words or {"-h", "--help"} & set(words) or words[0] == "help":
            verb = next((word for word in words if word in usage.VERBS), None)
            show(usage.text(verb, [word for word in words if word != verb]))
        elif words[0] not in usage.VERBS:
            raise UserError(
                f"{words[0]} is not a command of Onward.", suggest(words[0], usage.VERBS)
            )
        else:
            request = Request.parse(words)
            errors.typed_words = ["onward", *request.masked_words()]
            if request.program:  # as Python does for a script: its neighbours can be imported
                sys.path.insert(0, str(request.program.parent))
            if request.verb == "train" and (order := Order.given()):
                request = request.plus(*order.settings())
            verb = "show" if request.show_config else "sweep" if request.multirun else request.verb
            with shared_among_children_of(os.getppid() if World.from_launcher() else os.getpid()):
                if program is None:
                    importlib.import_module(f"onward.commands.{verb}").run(request)
                else:
                    importlib.import_module("onward.commands.drill").run(request, program)
    except OnwardError as error:
        if isinstance(error, NotASetting):
            error.fix = usage.fix_for(error, words)
        log.error("%s", error)
        return error.exit_status
    except Stopped as stop:
        stop_request.close()
        return stop.exit_status
    except Exception:
        aside(traceback.format_exc().rstrip())  # as Python would, but without secrets
        return 1
    return 0


def as_program(
    function: Callable[[Any], Any], config_path: str | None, config_name: str
) -> Callable[[], NoReturn]:
    """See `onward.main`. A copy of the file may lie where there is no `config_path`."""
    file = Path(inspect.getfile(inspect.unwrap(function))).resolve()
    configs = (file.parent / config_path).resolve() if config_path else None
    if configs and (configs == CONF.resolve() or not configs.is_dir()):
        configs = None
    PROGRAMS[file] = Program(function, configs, config_name)
    name = ["--config-name", config_name] if config_name != "train" else []
    folder = ["--config-dir", str(configs)] if configs else []
    return lambda: sys.exit(main(["train", "--program", str(file), *name, *sys.argv[1:], *folder]))


def _with_keys(words: list[str], keys: list[str]) -> list[str]:
    free, named = [key for key in keys if not any(w.startswith(f"{key}=") for w in words)], []
    for before, word in pairwise(["", *words]):
        is_bare = not (
            re.match(r"-|[+~]*[\w.]+=", word) or SHORT_FLAGS.get(before, before) in FLAG_VALUES
        )
        named.append(f"{free.pop(0)}={word}" if is_bare and free else word)
    return named


def _prepare_process() -> None:
    start_console()
    stop_request.listen()
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun's ranks would outlive a killed agent
        die_with_parent()
    sys.path.append(str(Path.cwd()))  # as `python -m` does: for `_target_`s
    alias_pytorch_lightning()
    turn_off_hub_kernels()
    # Read once, when torch is imported. Its C++ log would repeat each attempt to reach a rank.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if "MPLBACKEND" in os.environ:  # a notebook's works only in its kernel; ours draws to files
        os.environ["MPLBACKEND"] = "agg"
    # Collect garbage less often: walking the libraries' objects slows the imports and the exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)

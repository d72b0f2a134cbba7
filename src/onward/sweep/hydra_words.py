"""What Hydra's launchers and sweepers are told, in Onward's words."""

import logging
import re
import shlex
from dataclasses import replace

from onward.config.request import Request
from onward.engine.errors import UserError

log = logging.getLogger(__name__)

# The first pattern that matches a whole word counts.
EQUIVALENTS = {
    r"hydra\.mode=(?i:multirun)": "",
    r"hydra\.sweep\.dir=(['\"]?)((?!.*\$\{).+)\1": r"run_dir=\2",
    r"hydra/launcher=basic": "launcher=basic",
    r"hydra/launcher=(joblib|submitit_local)": "launcher=local",
    r"hydra/launcher=submitit_slurm": "launcher=slurm",
    r"hydra\.(launcher|sweeper)\.n_jobs=-1": "launcher.jobs=auto",
    r"hydra\.launcher\.(n_jobs|array_parallelism)=(.*)": r"launcher.jobs=\2",
    r"hydra\.launcher\.(?!submitit_folder)(.+=.*)": r"++launcher.\1",
    r"hydra/sweeper=basic": "search=grid",
    r"hydra/sweeper=optuna": "search=optuna",
    r"hydra/sweeper/sampler=tpe": "search=optuna",
    r"hydra\.sweeper\.n_trials=(.*)": r"search.trials=\1",
    r"hydra\.sweeper\.(n_jobs|max_batch_size)=(.*)": r"launcher.jobs=\2",
    r"hydra\.sweeper\.sampler\.seed=(.*)": r"search.seed=\1",
    r"hydra\.sweeper\.sampler\.(.+=.*)": r"++search.sampler.\1",
}
ADVICE = {
    r"hydra\.mode.*": "-m makes a sweep: leave out one of the two.",
    r"hydra\.(sweep|run)\.dir.*": "Give the sweep's folder as run_dir=FOLDER, with no ${...}.",
    r"hydra\.sweep\b.*": "Leave it out: job n is in the folder n of run_dir.",
    r"hydra\.launcher\.submitit_folder.*": "Leave it out: those files go to slurm/ in run_dir.",
    r"hydra[./]launcher.*": "Use launcher=local on one machine, or launcher=slurm on a cluster.",
    r"hydra\.sweeper\.direction=(?i:(min|max)imize)": (
        r"Use checkpoint.mode=\1, and name the metric with checkpoint.monitor."
    ),
    r"hydra\.sweeper\.params\.\+*(.+)=(.*)": r"Type it as a setting: \1='\2'.",
    r"hydra\.sweeper\.(params|search_space).*": (
        "Type each as a setting, such as optimizer.lr='interval(1e-4,1e-1)'."
    ),
    r"hydra\.sweeper\.(storage|study_name).*": (
        "Leave it out: the study is the sweep's folder, run_dir, and ckpt_path=last continues it."
    ),
    r"hydra/sweeper/sampler.*": (
        "Name its class: search=optuna '~search.sampler.n_startup_trials' "
        "search.sampler._target_=optuna.samplers.RandomSampler."
    ),
    r"hydra[./]sweeper.*": (
        "Use search=grid, or search=optuna with search.trials, search.seed and search.sampler."
    ),
}


def translated(request: Request) -> Request:
    """Each such word is replaced by its equivalent, or refused with what to type instead."""
    words = [ours for word in request.overrides if (ours := _equivalent(word))]
    return replace(request, overrides=()).plus(*words)


def _equivalent(word: str) -> str:
    for pattern, ours in EQUIVALENTS.items():
        if found := re.fullmatch(pattern, word.lstrip("+")):
            if equivalent := found.expand(ours):
                log.info("%s is taken as %s.", word, shlex.quote(equivalent.lstrip("+")))
            return equivalent
    for pattern, advice in ADVICE.items():
        if found := re.fullmatch(pattern, word.lstrip("+~")):
            raise UserError(f"Onward's sweeps do not take {word}.", found.expand(advice))
    return word

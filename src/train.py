"""The training program: data, model, Trainer, fit. Edit it freely.

`onward train` and `python src/train.py` both run `train` from this file, on every rank.
"""

import sys

if __name__ == "__main__":  # before the slow imports, so that a kill loses nothing that was typed
    try:
        from onward.cli import main
    except ModuleNotFoundError as error:
        sys.exit(f"Error: {error}.\nFix: run `make install`, then `source .venv/bin/activate`.")
    sys.exit(main(["train", "--program", __file__, *sys.argv[1:]]))

from lightning import Trainer

from onward.engine.checkpoint.checkpointer import Cadence, Checkpointer, SafePoints
from onward.engine.checkpoint.store import Retention
from onward.engine.checkpoint.writer import DurableWriter
from onward.engine.hardware.memory import DeviceReport
from onward.engine.progress import Progress, Vitals
from onward.engine.recipe.schedule import PlateauWatch
from onward.engine.resume.exact import ExactResume
from onward.engine.resume.metric_state import CountOnce
from onward.launch.launch import Launch


def train(launch: Launch) -> None:
    """`launch` has the task, the settings with every `auto` resolved, and where to resume."""
    task, config, world = launch.task, launch.config, launch.world

    data = task.build_data()
    model = task.build_model(data, launch.optimizer, launch.scheduler)
    launch.require_fit(model)

    resume = ExactResume(
        config.seed, world, launch.checkpoint, bool(launch.changes), launch.allows_other_data
    )
    saving = config.checkpoint
    checkpointer = Checkpointer(
        launch.run,
        DurableWriter(launch.checkpoint),
        Cadence(saving.every_n_steps, saving.every_n_epochs, saving.every_n_minutes),
        Retention(saving.keep_last, saving.keep_best),
        saving.monitor,
        saving.mode,
        launch.describe(data, model),
    )
    trainer = Trainer(
        **launch.trainer_arguments(),  # conf/trainer/
        strategy=launch.strategy(resume, checkpointer.writer),  # one device, DDP or FSDP
        callbacks=[
            resume,  # first: it seeds each step and restores what Lightning forgets
            SafePoints(checkpointer, world, launch.deadline),  # saves and stops between steps
            *task.callbacks(data, model),
            *launch.callbacks(),  # conf/callbacks/; yours can go here too
            *launch.guards(data, model),  # stop at the first non-finite value
            PlateauWatch(),
            Vitals(),  # logs the learning rate and the gradient norm
            Progress(saving.monitor, show_bar=bool(config.trainer.enable_progress_bar)),
            checkpointer,
            CountOnce(),  # each validation sample, on any number of ranks
            DeviceReport(world),
        ],
        logger=launch.loggers(),  # metrics.csv, and conf/logger/
    )

    launch.begin(data, model)
    if not launch.is_complete:  # it may have been stopped between its last step and its test
        with launch.running() as ckpt_path:
            trainer.fit(model, datamodule=data, ckpt_path=ckpt_path, weights_only=True)
    launch.finish(trainer, data, model)  # tests the best checkpoint, and writes the report

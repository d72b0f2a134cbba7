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

import onward
from onward.launch.launch import Launch


def train(launch: Launch) -> None:
    """`launch` has the task, the settings with every `auto` resolved, and where to resume."""
    task = launch.task

    data = task.build_data()
    model = task.build_model(data, launch.optimizer, launch.scheduler)
    launch.require_fit(model)

    trainer = onward.Trainer(
        **launch.trainer_arguments(),  # conf/trainer/
        callbacks=[*task.callbacks(data, model), *launch.callbacks()],  # yours can go here too
        logger=launch.loggers(),  # conf/logger/
    )

    run = launch.begin(data, model)
    if not launch.is_complete:  # it may have been stopped between its last step and its test
        trainer.fit(model, datamodule=data, ckpt_path=run)
    launch.finish(trainer, data, model)  # tests the best checkpoint, and writes the report

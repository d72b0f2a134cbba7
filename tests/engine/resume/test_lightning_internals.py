"""Each reliance on Lightning's private layout, against a stock Trainer."""

import signal
from contextlib import ExitStack

import pytest
import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from torch.utils.data import DataLoader

from onward.engine.resume import lightning_internals as internals

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.trained, self.validated = [], []

    def training_step(self, batch, batch_idx):
        self.trained.append((self.current_epoch, batch_idx, self.global_step))
        return self.weight.square()

    def validation_step(self, batch, batch_idx):
        self.validated.append(len(self.trained))
        self.log("mean", 2.0)
        self.log("each", 1.0, on_step=True, on_epoch=False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


@pytest.fixture
def fit(tmp_path):
    def run(hooks, max_epochs=1, **options):
        calls = {name: lambda trainer, *_, f=f, **__: f(trainer) for name, f in hooks.items()}
        trainer = Trainer(
            accelerator="cpu",
            callbacks=[LambdaCallback(**calls)],
            default_root_dir=tmp_path,
            enable_checkpointing=False,
            enable_progress_bar=False,
            logger=False,
            max_epochs=max_epochs,
            num_sanity_val_steps=0,
            **options,
        )
        trainer.fit(module := Module(), DataLoader(range(4)), DataLoader(range(1)))
        return module

    return run


def test_a_fit_begins_at_the_counters_and_the_batch_that_were_set(fit):
    def setup(trainer):
        internals.take_over_loop(trainer)
        internals.set_counters(trainer, epoch=1, global_step=6, logger_step=6)
        internals.skip_batches(trainer, 2)

    assert fit({"setup": setup}, 3).trained[:3] == [(1, 2, 6), (1, 3, 7), (2, 0, 8)]


def test_lightning_leaves_sigterm_alone(fit):
    before, seen = signal.getsignal(signal.SIGTERM), []
    look = {"on_train_end": lambda _: seen.append(signal.getsignal(signal.SIGTERM))}
    with ExitStack() as stack:
        fit(look | {"setup": lambda t: stack.enter_context(internals.leaving_signals_alone(t))})
    fit(look)
    assert seen[0] == before != seen[1]
    assert hasattr(internals.EpochLoop.__base__, "_broadcast_sigterm_tensor")


def test_the_quicker_log_gives_the_values_that_the_stock_one_does(fit):
    def logged(hooks):
        seen = []

        def log(trainer):
            for on_epoch in (False, True):
                value = float(trainer.global_step)
                trainer.lightning_module.log(f"{on_epoch}", value, on_step=True, on_epoch=on_epoch)
            seen.append({name: float(value) for name, value in trainer.callback_metrics.items()})

        def look(trainer):
            seen.append(float(trainer.callback_metrics["True_epoch"]))

        fit(hooks | {"on_train_batch_end": log, "on_train_end": look}, 2)
        return seen

    stock = logged({})
    assert stock[-1] == 6.5
    assert logged({"setup": internals.take_over_loop}) == stock


def test_the_loop_state_has_lightnings_keys():
    assert internals.loop_state(1, 2, 2, 1).keys() <= Trainer().fit_loop.state_dict().keys()


def test_a_fresh_fit_can_start_at_a_later_epoch(fit):
    hooks = {"on_fit_start": lambda trainer: internals.start_at(trainer, 2)}
    module = fit(hooks, 3, accumulate_grad_batches=2)
    assert module.trained[0] == (2, 0, 4) and internals.steps_per_epoch(module.trainer) == 2


def test_the_number_of_epochs_can_be_changed(fit):
    assert len(fit({"setup": lambda trainer: internals.set_max_epochs(trainer, 2)}).trained) == 8


def test_the_logger_step_counts_optimizer_steps(fit):
    seen = []

    def look(trainer):
        seen.append((internals.logger_step(trainer), internals.is_due_for_logging(trainer)))

    fit({"on_before_optimizer_step": look}, accumulate_grad_batches=2, log_every_n_steps=2)
    assert seen == [(0, False), (1, True)]


def test_validation_can_be_moved(fit):
    hooks = {"on_train_batch_end": internals.validate_after_this_batch}
    assert fit(hooks, check_val_every_n_epoch=5).validated == [1, 2, 3, 4]


def test_logged_averages_and_their_names_are_found(fit):
    found = []

    def look(trainer):
        found.append([name for name, _ in internals.logged_averages(trainer)])
        found.append(internals.logged_names(trainer))

    fit({"on_validation_epoch_end": look})
    assert found == [["mean"], ["mean"]]


def test_another_epoch_can_be_assumed_for_a_while(fit):
    epochs = []

    def look(trainer):
        with internals.as_if_in_epoch(trainer, 7):
            epochs.append(trainer.current_epoch)
        epochs.append(trainer.current_epoch)

    fit({"on_train_epoch_start": look}, max_epochs=2)
    assert epochs == [7, 0, 7, 1]


def test_persistent_workers_are_stopped():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    (worker,) = iter(loader)._workers
    internals.stop_workers(loader)
    assert not worker.is_alive()

import copy

import torch
from lightning import Callback, Trainer

from onward.building import ModelAndData
from onward.config.settings import Settings
from onward.task import Context, PlainTask
from tests.runs import TABULAR, load, summary


def test_the_tabular_task_learns_and_stock_lightning_resumes_its_checkpoint(onward, tmp_path):
    onward(*TABULAR, "trainer.max_epochs=8", "run_dir=run")
    assert summary(tmp_path / "run")["metrics"]["test/loss"] < 0.5  # the target's variance is 1
    saved = load(tmp_path / "run")
    parts = ModelAndData.of(
        PlainTask(Settings.model_validate(saved["onward"]["settings"]), Context())
    )
    first = {}

    class FirstBatch(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            if not first:
                first.update(step=trainer.global_step, epoch=trainer.current_epoch)
                first.update(weights=copy.deepcopy(module.state_dict()))
                first.update(moments=copy.deepcopy(trainer.optimizers[0].state_dict()["state"]))

    trainer = Trainer(max_epochs=9, barebones=True, accelerator="cpu", callbacks=[FirstBatch()])
    last = tmp_path / "run/checkpoints/last.ckpt"
    trainer.fit(parts.model, parts.data, ckpt_path=last, weights_only=True)
    assert (first["step"], first["epoch"], trainer.global_step) == (40, 8, 45)
    expected = saved["state_dict"], saved["optimizer_states"][0]["state"]
    torch.testing.assert_close((first["weights"], first["moments"]), expected, rtol=0, atol=0)

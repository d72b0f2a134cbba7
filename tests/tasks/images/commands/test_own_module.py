"""A LightningModule of the user's, on Onward's images."""

import pytest
from lightning import LightningModule

from onward import load
from tests.runs import summary

TARGET = "mine.Mine"
CODE = """
import torch
from lightning import LightningModule
from torch import nn

class Mine(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3))

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val/loss", self.training_step(batch))
        self.log("val/acc", (self(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.1)
"""


@pytest.mark.slow
def test_it_names_files_through_its_forward_and_so_do_its_exports(onward, images, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text(f"_target_: {TARGET}")
    (tmp_path / "mine.py").write_text(CODE)
    conf, words = "--config-dir=conf", (f"data.root={images}", "threads=1", "logger=csv")
    onward("train", conf, "model=mine", *words, "trainer.max_epochs=2", "run_dir=run")
    said = onward("export", conf, "run_dir=run", "format=torchscript", "output=program").output
    assert "on 15 samples of the run's data" in said
    from_run, from_program = (
        onward("predict", conf, f"ckpt_path={model}", f"input={images / 'val'}").rows
        for model in ("run", "program")
    )
    assert from_run == from_program
    right = [f"/{row['label']}/" in row["path"] for row in from_run]
    assert sum(right) / 15 == pytest.approx(summary(tmp_path / "run")["metrics"]["val/acc"])
    assert isinstance(load(tmp_path / "run", config_dir=tmp_path / "conf"), LightningModule)
